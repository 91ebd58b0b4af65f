"""A value far from all others makes its column's products one subject's row."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import skghofl as sk
from skghofl import SkghoflWarning, Study, collect_stats
from skghofl._privacy.disclosure import cells
from tests.helpers import assert_same_stats
from tests.privacy.test_disclosure import COLUMNS, SITES, embeddings, masked_files, patients

pytestmark = pytest.mark.filterwarnings("ignore:.*extreme values")


def error_of_reading(stats, table, y, row):
    """In years, where a patient's age is taken from its products with their far pressure."""
    age, bp = (stats.feature_names.index(name) for name in ("age", "bp"))
    alike = table[y == y[row]]
    slope = stats.covariance()[age, bp] / stats.covariance()[bp, bp]
    offsets = table.loc[row, ["age", "bp"]] - alike[["age", "bp"]].mean()
    return abs(slope * offsets["bp"] - offsets["age"])


def clipped(table, y, row):
    table = table.copy()
    alike = table["bp"][y == y[table.index.get_loc(row)]]
    table.loc[row, "bp"] = alike.drop(row).max()
    return table


@pytest.mark.parametrize("room", [20_000, 100])
def test_a_far_value_is_clipped_and_its_row_still_counts(room, monkeypatch):
    monkeypatch.setattr(cells, "_MOST_ROWS", room)
    monkeypatch.setattr("skghofl._model.run.VALUES_PER_BATCH", 2000)
    (table, y), study = patients(3000), Study(columns=COLUMNS)
    table.loc[2500, ["age", "bp"]] = 95, 4000
    assert error_of_reading(study.collect(table, y, client="a", exact=True), table, y, 2500) < 3
    with pytest.warns(SkghoflWarning, match="1 cell of 'bp' became the next most extreme value"):
        found = study.collect(table, y, client="a")
    expected = study.collect(clipped(table, y, 2500), y, client="a", exact=True)
    assert_allclose(found.covariance(), expected.covariance(), atol=0.3)
    assert found.counts.sum() == 3000


def test_all_visits_of_a_far_subject_are_clipped():
    (table, y), visits = patients(), np.repeat(range(120), 4)
    table.loc[17, "bp"] = 600
    with pytest.warns(SkghoflWarning, match="4 cells of 'bp' became the next most extreme"):
        Study(columns=COLUMNS).collect(table.iloc[visits], y[visits], client="a", subjects=visits)


def test_far_values_that_hide_each_other_stay():
    (table, y), study = patients(), Study(columns=COLUMNS)
    table.loc[[17, 18, 19], "bp"] = 600, 620, 640
    found, exact = (study.collect(table, y, client="a", exact=exact) for exact in (False, True))
    assert_allclose(found.covariance(), exact.covariance())


def test_ordinary_values_of_small_sites_stay():
    rng, y = np.random.default_rng(0), np.arange(12) % 2
    for X in rng.normal(size=(100, 12, 3)):
        assert_allclose(collect_stats(None, X, y).means, [X[::2].mean(0), X[1::2].mean(0)])


def test_a_value_that_is_far_only_within_its_class_is_clipped_where_classes_are_shown():
    table, y = patients(2000)[0], np.repeat([0, 1], [40, 1960])
    table.loc[17, "bp"] = 400
    Study(columns=COLUMNS).collect(table, y, client="a")
    with pytest.warns(SkghoflWarning, match="1 cell of 'bp' became the next most extreme"):
        Study(columns=COLUMNS, moments="full").collect(table, y, client="a")


def test_a_regression_keeps_the_row_back_since_a_changed_cell_would_tilt_it():
    table = patients()[0][["age", "bp", "weight"]]
    table.loc[17, "bp"] = 900
    target = table["age"] + np.random.default_rng(1).normal(size=120)
    with pytest.warns(SkghoflWarning, match="1 row"):
        found = collect_stats(None, table, target, task="regression")
    rest = collect_stats(None, table.drop(17), target.drop(17), task="regression")
    assert_allclose(found.covariance(), rest.covariance())


def masked_study(**settings):
    keys = {site: sk.create_key(f"{site}.key") for site in SITES}
    return Study(sites=keys, secure_sum=True, **settings)


def test_a_secure_sum_does_not_show_a_far_value(cli):
    (table, y), study = patients(300), masked_study(columns=COLUMNS, labels=["ill", "well"])
    table.loc[15, ["age", "bp"]] = 95, 4000
    with pytest.warns(SkghoflWarning, match="became the next most extreme value.$"):
        files = masked_files(study, [(table[n::3], y[n::3]) for n in range(3)])
    table[::3] = clipped(table[::3], y[::3], 15)
    expected = Study(columns=COLUMNS).collect(table, y, client="all", exact=True)
    assert_allclose(study.total(files).covariance(), expected.covariance(), atol=1e-6)


def test_a_secure_sum_does_not_show_a_long_embedding(cli):
    (X, y), study = embeddings(600), masked_study(labels=range(2))
    X[6] *= 8
    with pytest.warns(SkghoflWarning, match="Held back 1 row"):
        files = masked_files(study, [(X[n::3], y[n::3]) for n in range(3)])
    rest = collect_stats(None, np.delete(X, 6, 0), np.delete(y, 6))
    assert_allclose(study.total(files).covariance(), rest.covariance(), atol=1e-6)


def test_a_long_embedding_is_judged_without_its_target():
    X, target = embeddings(600)[0], np.random.default_rng(0).lognormal(5, size=600)
    X[6] *= 8
    with pytest.warns(SkghoflWarning, match="Held back 1 row"):
        found = collect_stats(None, X, target, task="regression")
    rest = collect_stats(None, np.delete(X, 6, 0), np.delete(target, 6), task="regression")
    assert_same_stats(found, rest)
