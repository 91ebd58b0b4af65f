"""A table is the same table, whichever program has written it."""

import uuid
import zipfile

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


def ods(*rows):
    """Write rows of cells, each given as its attributes and text, under the names age and ef."""
    names = [('office:value-type="string"', name) for name in ("age", "ef", "label")]
    cell = "<table:table-cell {}><text:p>{}</text:p></table:table-cell>".format
    body = "".join(
        f'<table:table-row table:number-rows-repeated="{times}">'
        + "".join(each if isinstance(each, str) else cell(*each) for each in cells)
        + "</table:table-row>"
        for times, *cells in [(1, *names), *rows]
    )
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    with zipfile.ZipFile("rows.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {spaces}><office:body><office:spreadsheet>"
            f'<table:table table:name="a">{body}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    return collect_stats(
        sk.TableEncoder({n: COLUMNS[n] for n in ("age", "ef")}), "rows.ods", exact=True
    )


def test_an_ods_file_reads_as_it_is_shown_or_is_refused():
    def number(value, kind="float", more=""):
        return f'office:value-type="{kind}" office:value="{value}" {more}', ""

    ill = ('office:value-type="string"', "ill")
    found = ods((3, number(60), number(0.45, "percentage"), ill), (1, number(40), number(65), ill))
    assert_allclose(found.means[0, :2], [55, 50])
    merged = number(60, more='table:number-columns-spanned="2"'), "<table:covered-table-cell/>"
    with pytest.raises(ValueError, match="row 4, column 1: cells are merged"):
        ods((2, number(60), number(45), ill), (1, *merged, ill))
    with pytest.raises(ValueError, match="row 2, column 'ef': its formula has never been"):
        ods((1, number(60), '<table:table-cell table:formula="of:=25*2"/>', ill))


@pytest.mark.parametrize(("suffix", "cause"), [("xls", "45% from 0.45"), ("xlsb", "merged cells")])
def test_a_binary_spreadsheet_is_refused_where_its_bare_values_would_mislead(suffix, cause):
    open(f"rows.{suffix}", "w").close()
    with pytest.raises(ValueError, match=f"{cause}.*Save it as .xlsx"):
        collected(f"rows.{suffix}")


@pytest.mark.parametrize("unit", ["s", "ms", "ns"])
def test_durations_are_never_read_as_their_ticks(unit):
    table = ROWS[["ef", "label"]].assign(stay=pd.to_timedelta(ROWS["age"], "D").dt.as_unit(unit))
    table.to_parquet("rows.parquet")
    for given in (table, "rows.parquet"):
        for step in (None, sk.TableEncoder({"ef": "number", "stay": "number"})):
            with pytest.raises(ValueError, match=r"'stay'.*(duration|is not a number)"):
                collect_stats(step, given)
        assert collect_stats(None, given, ignore="stay").feature_names == ("ef",)


def test_a_frames_columns_have_the_roles_of_a_files():
    table = ROWS.drop(columns=["sex", "label"]).assign(old=np.where(ROWS["age"] > 55, "yes", "no"))
    table.to_csv("plain.csv", index=False)
    for task, targets, ignore in (("regression", ["ef"], "old"), ("multilabel", ["old"], "age")):
        study = Study(id="", task=task, targets=targets)
        found, expected = (
            study.collect(given, client="a", ignore=ignore, holdout=0.3)
            for given in (table, "plain.csv")
        )
        assert_same_stats(found, expected)
        assert targets[0] not in found.feature_names


def test_a_polars_frame_reads_as_its_file():
    frame = pytest.importorskip("polars").read_csv("rows.csv")
    assert_same_stats(collected(frame, holdout=0.3), collected("rows.csv", holdout=0.3))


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


def test_a_blank_check_box_is_not_simply_dropped():
    ROWS[["ef"]].assign(old=np.where(ROWS["age"] > 55, "1", "")).to_csv("boxes.csv", index=False)
    with pytest.raises(
        ValueError, match=r"column 'old': neither 0 nor 1. If that means no, write 0"
    ):
        collect_stats(None, "boxes.csv", task="multilabel", targets=["old"])


def test_labels_in_lists_are_relabelled_as_columns_are():
    rows = ROWS[["ef"]].assign(label=np.resize(["a", "a|b", "a"], 60))
    options = {"task": "multilabel", "targets": ["a", "b"], "relabel": {"a": "b", "b": "a"}}
    for table in (rows, ROWS[["ef"]].assign(a=1, b=np.resize([0, 1, 0], 60))):
        assert_allclose(collect_stats(None, table, **options, exact=True).means[0, 1:], [1 / 3, 1])
    with pytest.raises(ValueError, match="row 0, column 'label': 'c' is none of 'a', 'b'"):
        collect_stats(None, rows.assign(label="a; c"), **options)
