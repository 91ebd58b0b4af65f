"""The table that `skghofl predict` writes."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    ill = np.arange(200) % 2
    age, ward = (50 + 20 * ill + rng.normal(0, 4, 200)).round(), rng.choice([*"ab"], 200)
    return pd.DataFrame({"age": age, "ward": ward, "label": ill})


def predicted(cli, table, test):
    table.to_csv("a.csv", index=False)
    test.to_csv("test.csv", index=False)
    cli("init", "--columns-from", "a.csv")
    cli("stats", "a.csv", "--study", "study.toml", "--client", "a", "-o", "a.stats")
    cli("fit", "a.stats", "--study", "study.toml", "-o", "model")
    cli("predict", "model", "test.csv", "-o", "out.csv")
    return pd.read_csv("out.csv")


@pytest.mark.parametrize("spelling", [{}, {0: "no", 1: "yes"}])
def test_listed_columns_keep_the_label_even_if_it_is_no_class(cli, table, spelling):
    test = table.replace({"label": spelling})
    found = predicted(cli, table, test)
    assert_array_equal(found["label"], test["label"])
    assert (found["prediction"] == table["label"]).mean() > 0.95


def test_rows_without_labels_have_no_such_column(cli, table):
    assert list(predicted(cli, table, table.drop(columns="label"))) == ["row", "prediction"]
