import re

import numpy as np
import pytest

from skghofl import SkghoflWarning, collect_stats
from tests.helpers import picture


def collect(labels, **options):
    labels = [str(label) for label in labels]
    return collect_stats(
        None, np.arange(len(labels), dtype=float)[:, None], labels, **options, exact=True
    )


@pytest.mark.parametrize("gap", ["NA", "?", "n/a", "NULL", "nan", "-", "#N/A", "#REF!"])
def test_a_label_that_marks_a_gap_is_refused(gap):
    with pytest.raises(ValueError, match=re.escape(f"2 rows labelled {gap!r}")):
        collect(["ill", gap, "well", gap])
    assert "other" in collect(["ill", gap], relabel={gap: "other"}).classes


@pytest.mark.parametrize("pair", [("a|b", "b|a"), ("cat; dog", "dog;cat"), ("['a', 'b']", "b,a")])
def test_the_same_parts_in_another_order_are_named_and_can_be_joined(pair):
    with pytest.raises(ValueError, match="relabel") as caught:
        collect([*pair, "a"])
    assert all(label in str(caught.value) for label in pair)
    assert len(collect([*pair, "a"], relabel=dict([pair])).classes) == 2


@pytest.mark.parametrize(
    "labels",
    [
        np.arange(8) * 1.37,
        np.arange(400) % 40 / 10,
        np.arange(30) * 1250,
        [f"{n},5" for n in range(9)],
    ],
)
def test_measurements_as_labels_are_named(labels):
    with pytest.raises(ValueError, match="look like measurements"):
        collect(labels)


@pytest.mark.parametrize(
    "labels",
    [
        ["None", "mild", "severe"],
        ["+", "-"],
        [-1, 0, 1],
        ["3+4", "4+3"],
        ["a|b", "a|c", "a"],
        np.arange(100),
        np.arange(100) % 10 / 2,
    ],
)
def test_sound_labels_raise_no_warning(labels):
    assert len(collect(labels).classes) == len(set(labels))


def test_the_mark_for_no_label_is_no_class():
    with pytest.raises(ValueError, match="labelled '-1'"):
        collect([-1, 0, 1, 2])


def test_spellings_are_joined_after_relabelling():
    with pytest.warns(SkghoflWarning, match="'Cat' of X count as 'cat'"):
        found = collect(["cat", "cat", "puss", "dog"], relabel={"puss": "Cat"})
    assert dict(zip(found.classes, found.counts, strict=True)) == {"cat": 3, "dog": 1}


def folder_of(root, names):
    for name in names:
        (root / name).mkdir(parents=True)
        picture().save(root / name / "0.png")
    return root


@pytest.mark.parametrize(
    "names",
    [
        ["train", "dev", "test"],
        ["seg_train", "seg_test", "seg_pred"],
        ["TrainingSet", "Hold-out"],
        ["train2017", "val2017"],
        ["fold1", "fold2"],
        ["images"],
    ],
)
def test_folders_that_are_no_classes_are_named(embedder, tmp_path, names):
    is_told = pytest.raises if len(names) > 1 else pytest.warns
    with is_told(ValueError if len(names) > 1 else SkghoflWarning, match=f"{names[0]}.*inside"):
        collect_stats(embedder, folder_of(tmp_path, names), exact=True)


def test_trains_may_be_classes(embedder, tmp_path):
    names = ["bus", "freight_train", "train"]
    assert collect_stats(embedder, folder_of(tmp_path, names), exact=True).classes.tolist() == names
