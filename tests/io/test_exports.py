"""A table is the same table, whichever program has written it."""

import uuid

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import skghofl as sk
from skghofl import SkghoflWarning, Study, collect_stats
from tests.helpers import assert_same_stats

openpyxl, pyreadstat = pytest.importorskip("openpyxl"), pytest.importorskip("pyreadstat")
RNG = np.random.default_rng(0)
ROWS = pd.DataFrame(
    {
        "patient": 1001 + np.arange(60),
        "age": RNG.integers(30, 85, 60) * 1.0,
        "ef": RNG.integers(20, 70, 60) * 1.0,
        "dose": np.resize([0.1, 0.3, 0.3], 60),
        "sex": RNG.choice(["F", "M"], 60),
        "label": np.resize(["ill", "well"], 60),
    }
)
COLUMNS = {
    "patient": "subject",
    "age": "number",
    "ef": {"type": "number", "unit": "%"},
    "dose": {"type": "category", "categories": ["0.1", "0.3"]},
    "sex": {"type": "category", "categories": ["F", "M"]},
    "visit": "ignore",
}


@pytest.fixture(autouse=True)
def scratch(cli):
    ROWS.to_csv("rows.csv", index=False)


def collected(given, **options):
    return Study(id="", columns=COLUMNS).collect(given, client="a", exact=True, **options)


def workbook(table, change):
    table.to_excel("rows.xlsx", index=False)
    change((book := openpyxl.load_workbook("rows.xlsx")).active)
    book.save("rows.xlsx")
    return "rows.xlsx"


@pytest.mark.parametrize(("form", "scale"), [("0.0%", 100), ('0"%"', 1)])
def test_excel_cells_read_as_they_are_shown_without_the_totals(form, scale):
    def change(sheet):
        for cell in sheet["C"][1:]:
            cell.number_format = form
        sheet.append(["Total", 50, 50, 0.1, "F", "ill"])
        sheet.add_table(openpyxl.worksheet.table.Table(1, "T", ref="A1:F62", totalsRowCount=1))

    path = workbook(ROWS.assign(ef=ROWS["ef"] / scale), change)
    assert_same_stats(collected(path), collected("rows.csv"))


def test_a_formula_with_no_result_and_merged_cells_are_refused():
    with pytest.raises(ValueError, match="row 3, column 'age': its formula has never been"):
        collected(workbook(ROWS, lambda sheet: sheet.cell(3, 2, "=25*2")))
    with pytest.raises(ValueError, match="row 3, column 2: cells are merged"):
        collected(workbook(ROWS, lambda sheet: sheet.merge_cells("B3:C3")))


def test_parquet_keeps_short_spellings_and_skips_what_the_study_ignores():
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    visits = pyarrow.array([uuid.UUID(int=2**127 + n).bytes for n in range(60)], pyarrow.binary(16))
    table = pyarrow.Table.from_pandas(ROWS.astype({"dose": "f4"})).append_column("visit", visits)
    parquet.write_table(table, "rows.parquet")
    assert_same_stats(collected("rows.parquet"), collected("rows.csv"))
    for ticks in (
        pd.to_timedelta(ROWS["age"], "D"),
        pd.period_range("2020-01", periods=60, freq="M"),
    ):
        ROWS.assign(age=ticks).to_parquet("rows.parquet")
        with pytest.raises(ValueError, match="column 'age': its cells are of the type"):
            collected("rows.parquet")


@pytest.mark.parametrize("suffix", ["dta", "sav", "xpt"])
def test_statistics_packages_give_their_labels_and_gaps(suffix):
    gaps = ROWS.assign(age=ROWS["age"].mask(ROWS.index < 5))
    coded, labels = gaps.assign(sex=1 + (ROWS["sex"] == "M")), {"sex": {1: "F", 2: "M"}}
    if suffix == "dta":
        coded.astype({"dose": "f4"}).to_stata("rows.dta", write_index=False, value_labels=labels)
    elif suffix == "sav":
        own = {"variable_value_labels": labels, "missing_ranges": {"age": [999]}}
        pyreadstat.write_sav(coded.fillna(999), "rows.sav", **own)
    else:
        pyreadstat.write_xport(gaps, "rows.xpt")
    assert_same_stats(collected(f"rows.{suffix}"), collected(gaps))


def test_a_subject_is_the_same_as_a_float_and_na_is_none():
    ROWS.astype({"patient": float}).to_csv("again.csv", index=False)
    assert_same_stats(collected("again.csv", holdout=0.3), collected("rows.csv", holdout=0.3))
    ROWS.assign(patient="NA").to_csv("again.csv", index=False)
    with pytest.raises(ValueError, match="has no subject"):
        collected("again.csv", holdout=0.3)


def test_an_id_is_no_feature_and_a_patients_is_the_subject():
    table = ROWS.drop(columns="sex").assign(visit_id=range(60))
    table.to_csv("plain.csv", index=False)
    for given in (table, "plain.csv"):
        with pytest.warns(SkghoflWarning, match="'visit_id' in .* is taken for an id"):
            found = collect_stats(None, given, holdout=0.3)
        assert found.feature_names == ("age", "ef", "dose")
        assert_allclose(found.counts, collected("rows.csv", holdout=0.3).counts)


def test_a_draft_keeps_codes_apart_and_finds_a_targets_code_for_missing():
    table = ROWS[["age"]].assign(dx=np.resize(["414", "0414", "V30", "E84", "V45"], 60))
    table["score"] = np.where(table.index % 8, table.index % 27, -9)
    table.to_csv("scores.csv", index=False)
    columns = sk.draft_columns("scores.csv", targets="score")
    assert columns["dx"]["categories"] == ["0414", "414", "E84", "V30", "V45"]
    study = Study(columns=columns, task="regression", targets=["score"])
    with pytest.raises(ValueError, match="line 2, column 'score': '-9' is no value"):
        study.collect("scores.csv", client="a")
    with pytest.raises(ValueError, match="y has -9 in 'score'"):
        study.collect(table[["age", "dx"]], table[["score"]], client="a")
    with pytest.warns(SkghoflWarning, match="Skipped 8"):
        found = study.collect("scores.csv", client="a", drop_incomplete=True)
    assert_allclose(found.means[0, -1], table["score"][table["score"] >= 0].mean())


def test_check_boxes_are_labels():
    boxes = np.where(ROWS["age"] > 55, "Checked", "Unchecked")
    ROWS[["ef"]].assign(old=boxes).to_csv("boxes.csv", index=False)
    found = collect_stats(None, "boxes.csv", task="multilabel", targets=["old"])
    assert_allclose(found.means[0, -1], np.mean(ROWS["age"] > 55))
