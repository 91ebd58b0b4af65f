"""An evaluation passes the same disclosure guard as an upload."""

import numpy as np
import pandas as pd
import pytest

from skghofl import Evaluation, Study


@pytest.fixture
def table(cli):
    """The class 'rare' has twelve rows, of two patients."""
    table = pd.DataFrame({"x": np.arange(36.0), "label": np.repeat(["a", "b", "rare"], 12)})
    table["mrn"] = [f"p{n}" if n < 24 else f"q{n % 2}" for n in range(36)]
    table.to_csv("rows.csv", index=False)
    cli("stats", "rows.csv", "--ignore", "mrn", "-o", "s")
    cli("fit", "s", "-o", "m")
    return table


def test_the_flags_and_the_refusal_are_those_of_stats(cli, table):
    guard = "rows.csv", "--min-count", "5", "--subject-column", "mrn"
    said = cli("evaluate", "m", *guard, "--small-classes", "refuse", "-o", "e", status=1)
    assert "fewer than 5 subjects of 'rare'" in said
    assert said == cli("stats", *guard, "--small-classes", "refuse", "-o", "other", status=1)
    cli("evaluate", "m", *guard, "-o", "e")
    assert Evaluation.load("e").confusion("m").to_numpy().sum(1)[:3].tolist() == [12, 12, 0]
    Study().save("study.toml")
    assert "fixes --min-count" in cli("evaluate", "m", *guard, "--study", "study.toml", status=1)


def test_each_client_of_a_table_must_pass(cli, table):
    table.assign(client=["lima"] + ["oslo"] * 29 + ["lima"] * 6).to_csv("two.csv", index=False)
    command = (
        "evaluate",
        "m",
        "two.csv",
        "--ignore",
        "mrn",
        "--min-count",
        "5",
        "--small-classes",
        "refuse",
    )
    assert "client 'lima' of two.csv has fewer than 5 rows of 'a'" in cli(*command, status=1)
    cli(*command, "--client", "both")
