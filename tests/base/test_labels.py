import unicodedata

import numpy as np
import pandas as pd
import pytest

from skghofl import Federation, GaussianHeadClassifier, with_clients
from tests.helpers import assert_same_stats, stats_of


def site(labels, client=None):
    return stats_of(np.arange(len(labels), dtype=float)[:, None], labels, client=client)


def test_classes_merge_by_name():
    total = site(["cat", "dog"]) + site(["dog", "fox"])
    assert total.classes.tolist() == ["cat", "dog", "fox"]
    assert total.means.ravel().tolist() == [0, 0.5, 1]


def test_composed_and_decomposed_accents_are_one_class():
    decomposed = unicodedata.normalize("NFD", "café")
    assert (site(["café"]) + site([decomposed])).classes.tolist() == ["café"]
    X, y = [[0], [1], [8], [9]], [decomposed, decomposed, "tea", "tea"]
    assert GaussianHeadClassifier().fit(X, y).score(X, y) == 1


def test_a_number_meets_its_own_text():
    total = site([2, 10]) + site(["10", "2"])
    assert dict(zip(total.classes, total.means.ravel(), strict=True)) == {"2": 0.5, "10": 0.5}


@pytest.mark.parametrize(
    ("one", "other"),
    [("Cat", "cat "), (1, "01"), ("1", "1.0"), ("a b", "a_b"), ("cat", "cat."), ("cat", "ｃat")],
)
def test_lookalikes_across_sites_are_refused_with_the_cure(one, other):
    oslo, lima = site([one], "oslo"), site([other], "lima")
    with pytest.raises(ValueError, match="relabel") as error:
        oslo + lima
    assert f"oslo has the label {str(one)!r} and lima has {other!r}" in str(error.value)
    assert (oslo + lima.relabel({other: one})).counts.tolist() == [2]


def test_a_site_that_holds_both_spellings_tells_them_apart():
    federation = Federation([site(["a"]), site(["A"]), site(["a", "A"])])
    assert federation.merged().classes.tolist() == ["A", "a"]


def test_pooled_data_may_deal_lookalikes_to_different_clients(tmp_path):
    federation = Federation.from_data(with_clients(np.eye(2), [1, 2]), ["a", "A"])
    federation.save(tmp_path / "f", warn_small_classes=False)
    assert Federation.load(tmp_path / "f").merged().classes.tolist() == ["A", "a"]


@pytest.mark.parametrize("moments", ["means", "diag", "pooled", "full"])
def test_relabelling_equals_collecting_with_the_new_labels(data, moments):
    X, y = data
    joined = stats_of(X, y, moments).relabel({0: "odd", "2": "odd", "absent": "x"})
    assert_same_stats(joined, stats_of(X, np.where(y == 1, "1", "odd"), moments))


@pytest.mark.parametrize(
    "y", [["a", None], ["a", np.nan], [0, np.nan], pd.Series(["a", None], dtype="string")]
)
def test_a_missing_label_is_no_class(y):
    with pytest.raises(ValueError, match=r"no label .* in row 1"):
        site(y)


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        ([True, False], [False, True]),
        (np.array([1, 0], dtype=object), [0, 1]),
        (pd.Categorical(["b", "a"]), ["a", "b"]),
        (np.array([b"b", b"a"]), ["a", "b"]),
        ([1.0, 0.0], [0, 1]),
    ],
)
def test_label_types(y, expected):
    assert list(map(repr, site(y).classes.tolist())) == list(map(repr, expected))
