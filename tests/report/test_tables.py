"""What the report says of a table's columns."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from skghofl import Study, TableEncoder, collect_stats, write_report
from skghofl._report.page import table_sections
from skghofl._stats.federation import uploads_of
from tests.model.test_columns import COLUMNS, SITES, by_hand, federation, patients


@pytest.fixture(scope="module")
def study():
    table, y = patients()
    table.loc[60:119, "heat"] = np.nan
    sites = uploads_of(federation(table, y, TableEncoder(COLUMNS))).by_client()
    return table, y, [section.blocks[0] for section in table_sections(sites)]


def test_each_sites_description_is_that_of_its_rows(study):
    table, _, (block,) = study
    found = {
        name.strip(): dict(zip(block["header"][1:], own, strict=True))
        for name, *own in block["rows"]
    }
    for site, rows in {**SITES, "All": slice(None)}.items():
        age, pain = table["age"][rows], table["pain"][rows]
        assert found["age"][site] == f"{age.mean():.4g} ({age.std():.3g})"
        assert found["age is missing"][site] == f"{age.isna().mean():.1%}"
        assert found["pain=mild"][site] == f"{(pain.dropna() == 'mild').mean():.1%}"
    assert (found["heat"]["lima"], found["heat is missing"]["lima"]) == ("-", "100.0%")


@pytest.mark.parametrize("rows_a_subject", [1, 2])
def test_the_coefficients_of_numbers_are_those_of_least_squares(rows_a_subject):
    OLS = pytest.importorskip("statsmodels.regression.linear_model").OLS
    table, _ = patients()
    X, subjects = by_hand(table), np.arange(len(table)) // rows_a_subject
    y = X[:, 0] + np.random.default_rng(0).normal(size=len(X))
    encoder = TableEncoder(COLUMNS)
    stats = collect_stats(encoder, table, y, task="regression", subjects=subjects, exact=True)
    rows = table_sections({"oslo": uploads_of(stats).first})[1].blocks[0]["rows"]
    _, estimates, errors, *_ = np.transpose(rows)
    expected = OLS(y, np.c_[np.ones(len(X)), X]).fit()
    assert_allclose(estimates.astype(float), expected.params, rtol=1e-3)
    if rows_a_subject == 1:
        assert_allclose(errors.astype(float), expected.bse, rtol=1e-3)
    else:
        assert set(errors) == {"-"}


def test_rows_that_were_scaled_for_noise_are_not_described(tmp_path):
    X = pd.DataFrame(np.random.default_rng(0).normal(0, 0.1, (200, 2)), columns=["age", "dose"])
    settings = {"targets": ["y"], "target_range": [-1, 1], "max_norm": 1}
    study = Study(task="regression", epsilon=1, noise="server", **settings)
    stats = study.collect(X, X["dose"].rename("y"), client="oslo")
    write_report(tmp_path / "r", stats)
    page = (tmp_path / "r").read_text("utf-8")
    assert "this page has no guarantee" in page
    assert "What do the sites hold?" not in page
