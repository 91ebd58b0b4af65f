import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from skghofl import ClassStatistics, Federation, GaussianHeadClassifier, Study, load_model
from tests.helpers import (
    TINY,
    assert_same_stats,
    picture,
    read_csv,
    stats_of,
    write_images,
    write_weights,
)
from tests.manual.inputs import patients


@pytest.fixture
def tables(cli, data):
    """Two sites' tables, the second as a German Excel saves it, and their uploads."""
    X, y = data
    frame = pd.DataFrame(X, columns=list("abcd")).assign(label=np.array(["x", "y", "z"])[y])
    frame[:30].to_csv("oslo.csv", index=False)
    frame[30:].iloc[:, ::-1].to_csv("lima.csv", index=False, sep=";", decimal=",")
    for name in ("oslo", "lima"):
        cli("stats", f"{name}.csv", "--client", name, "--moments", "full", "-o", f"{name}.stats")
    return frame


@pytest.fixture
def image_model(cli, weights, tmp_path):
    pooled = ["--moments", "pooled"]
    for seed, name in enumerate(["oslo", "lima"]):
        write_images(tmp_path / name, seed=seed)
        cli("stats", name, "--encoder", TINY, "--weights", weights, *pooled, "-o", f"{name}.stats")
    cli("fit", "oslo.stats", "lima.stats", "-o", "m")
    return ["predict", "m", "--weights", weights, "-o", "out.csv"]


@pytest.mark.parametrize("head", ["lda", "qda", "nb"])
@pytest.mark.parametrize("merge", [None, [], ["--sum"]])
def test_tables_give_the_pooled_model(cli, tables, head, merge):
    files = ["oslo.stats", "lima.stats"]
    if merge is not None:
        cli("merge", *files, *merge, "-o", "all")
        files = ["all"]
    cli("fit", *files, "--head", head, "-o", "m")
    assert "Accuracy" in cli("predict", "m", "lima.csv", "--probabilities", "-o", "out.csv")
    X, out = tables[list("abcd")], pd.read_csv("out.csv")
    pooled = GaussianHeadClassifier(head).fit(X, tables["label"])
    assert out["prediction"].tolist() == pooled.predict(X[30:]).tolist()
    assert np.allclose(out.filter(like="probability"), pooled.predict_proba(X[30:]), atol=1e-5)


def test_arrays_go_through_and_the_size_is_said_first(cli):
    X, y = np.random.default_rng(0).normal(size=(300, 200)), np.arange(300) % 3
    np.savez("a.npz", X=X, y=y)
    np.savez("new.npz", X=X)
    for moments, size in [("means", "5."), ("pooled", "167."), ("full", "476.")]:
        said, wrote = cli("stats", "a.npz", "--moments", moments, "-o", "s", "--exact").split(
            "Wrote"
        )
        assert f"about {size}" in said
        assert f"({size}" in wrote
    assert_same_stats(ClassStatistics.load("s"), stats_of(X, y, "full"))
    cli("fit", "s", "--head", "lda", "--alpha", "0.3", "--priors", "uniform", "-o", "m")
    cli("predict", "m", "new.npz", "-o", "out.csv")
    expected = GaussianHeadClassifier(alpha=0.3).fit(X, y).predict(X)
    assert [int(row["prediction"]) for row in read_csv("out.csv")] == expected.tolist()


def test_images_from_a_folder_a_table_or_one_file(cli, image_model, tmp_path):
    paths, labels = write_images(tmp_path / "new", seed=5)
    assert "Accuracy: 100.0%" in cli(*image_model, "new")
    assert read_csv("out.csv")[0] == {"path": "blue/0.png", "label": "blue", "prediction": "blue"}
    Path("new/list.csv").write_text("path\nred\\1.png\ngreen/0.png\n")
    assert "Accuracy" not in cli(*image_model, "new/list.csv")
    assert [row["prediction"] for row in read_csv("out.csv")] == ["red", "green"]
    cli(*image_model, paths[-1])
    assert read_csv("out.csv") == [{"path": "3.png", "prediction": labels[-1]}]


def test_a_skipped_image_keeps_its_row(cli, image_model, tmp_path):
    (tmp_path / "loose").mkdir()
    Path("loose/a.jpg").write_bytes(b"\xff\xd8\xff")
    picture(colour=(200, 30, 30)).save("loose/b.png")
    assert "a.jpg" in cli(*image_model, "loose", status=1)
    assert not Path("out.csv").exists()
    assert "Skipped 1 input" in cli(*image_model, "loose", "--skip-unreadable")
    assert [row["prediction"] for row in read_csv("out.csv")] == ["", "red"]


def test_a_table_of_paths_equals_the_folder(cli, weights, site):
    _, paths, labels = site
    pd.DataFrame({"File": [*paths, "gone.png"], "label": [*labels, "red"]}).to_csv("t.csv")
    flags = ["--encoder", TINY, "--weights", weights, "--skip-unreadable", "--moments", "pooled"]
    assert "gone.png" in cli("stats", "t.csv", "--path-column", "file", *flags, "-o", "a")
    cli("stats", "site", *flags, "-o", "b")
    assert_same_stats(ClassStatistics.load("a"), ClassStatistics.load("b"), 1e-6)


def test_dropped_rows_are_counted_and_keep_their_place(cli, tables):
    Path("t.csv").write_text("label,a,b,c,d\nx,0,0,0,0\nx,?,0,0,0\nz,2,2,2,2\n")
    assert "Skipped 1 input" in cli("stats", "t.csv", "--drop-incomplete", "-o", "s", "--exact")
    assert ClassStatistics.load("s").counts.tolist() == [1, 1]
    cli("fit", "oslo.stats", "-o", "m")
    cli("predict", "m", "t.csv", "--drop-incomplete", "-o", "out.csv")
    assert [row["prediction"] for row in read_csv("out.csv")] == ["x", "", "z"]


def test_a_repeated_upload_is_refused_naming_both_files(cli, tables):
    shutil.copy("oslo.stats", "copy.stats")
    cli("merge", "oslo.stats", "lima.stats", "-o", "all")
    cli("merge", "oslo.stats", "lima.stats", "--sum", "-o", "total")
    for first in ("oslo.stats", "all", "total"):
        for command in ("fit", "merge"):
            output = cli(command, first, "copy.stats", "-o", "out", status=1)
            assert f"{first} and copy.stats hold the same upload" in output
    assert not Path("out").exists()


def test_the_same_rows_under_another_name_are_refused(cli, tables):
    cli("stats", "oslo.csv", "-o", "again.stats")
    output = cli("fit", "oslo.stats", "again.stats", "-o", "m", status=1)
    assert "oslo.stats and again.stats have the very same means" in output


def test_a_dropped_first_row_does_not_stop_a_sketch(cli, data):
    X, y = data
    X[0, 0] = np.nan
    np.savez("a.npz", X=X, y=y)
    cli("stats", "a.npz", "--drop-incomplete", "--sketch", "2", "-o", "s")
    assert ClassStatistics.load("s").counts.tolist() == [19, 20, 20]


def test_a_federation_can_grow_in_place(cli, tables):
    cli("merge", "oslo.stats", "-o", "all")
    cli("stats", "oslo.csv", "--client", "oslo", "--part", "may", "-o", "may.stats")
    assert "very same means" in cli("merge", "all", "may.stats", "-o", "all", status=1)
    cli("merge", "all", "lima.stats", "may.stats", "--keep", "oslo", "-o", "all")
    assert {k: v.counts.sum() for k, v in Federation.load("all").items()} == {
        "oslo": 60,
        "lima": 30,
    }


def test_lookalike_labels_are_refused_until_mapped(cli, tables):
    tables.replace({"x": "X"}).to_csv("pune.csv", index=False)
    cli("stats", "pune.csv", "-o", "pune.stats")
    assert "--relabel 'X=x'" in cli("fit", "oslo.stats", "pune.stats", "-o", "m", status=1)
    cli("fit", "oslo.stats", "pune.stats", "--relabel", "X=x", "-o", "m")
    assert load_model("m").classes_.tolist() == ["x", "y", "z"]


def test_a_total_row_is_named_unless_silenced(cli, tables):
    Path("t.csv").write_text(Path("oslo.csv").read_text() + "9,9,9,9,Total\n")
    assert "one or two rows of 'Total'" in cli("stats", "t.csv", "-o", "s", "--exact")
    assert "Warning" not in cli("stats", "t.csv", "--allow-small-classes", "-o", "s", "--exact")
    assert "'Total'" in cli("fit", "s", "-o", "m")


def test_labels_stay_text_in_spreadsheets_and_terminals(cli):
    labels = ["=1+1", "[/bold]<b>", "-1", "@x", "\x1b[2J"]
    rows = [f"{label},{10 * i + j}\n" for i, label in enumerate(labels) for j in range(3)]
    Path("t.csv").write_text("label,a\n" + "".join(rows))
    cli("stats", "t.csv", "-o", "s")
    shown = cli("inspect", "s")
    assert "[/bold]<b>" in shown
    assert "\\x1b[2J" in shown
    cli("fit", "s", "-o", "m")
    cli("predict", "m", "t.csv", "-o", "out.csv")
    written = [row["prediction"] for row in read_csv("out.csv")][::3]
    assert written == ["'=1+1", "[/bold]<b>", "-1", "'@x", "\x1b[2J"]


def test_inspect_shows_all_that_leaves_the_site(cli, image_model, tmp_path):
    shown = cli("inspect", "oslo.stats")
    for expected in (TINY, "blue 4", "(all) 12", "pooled_scatter", "fewer rows than features"):
        assert expected in shown
    assert "withheld.variances how much" in shown
    content = Path("oslo.stats").read_bytes()
    assert b".png" not in content
    assert str(tmp_path.parent).encode() not in content
    cli("merge", "oslo.stats", "lima.stats", "-o", "all")
    assert cli("inspect", "all").count("pooled_scatter") == 2
    assert "blue, green, red" in cli("inspect", "m")


@pytest.mark.parametrize("exact", [False, True])
def test_inspect_names_the_classes_whose_whole_covariance_a_compact_file_gives(cli, exact):
    X, y = np.random.default_rng(0).normal(size=(70, 130)), np.repeat(["few", "many"], [10, 60])
    Study(moments="compact").collect(X, y, client="a", exact=exact).save("s")
    assert ("gives the whole covariance of 'few', so" in cli("inspect", "s")) == exact


def test_inspect_counts_the_rows_of_a_regression_once(cli, tables):
    cli(
        "stats",
        "oslo.csv",
        "--task",
        "regression",
        "--targets",
        "a",
        "--ignore",
        "label",
        "-o",
        "s",
    )
    assert "Class Rows (all) 30 " in " ".join(cli("inspect", "s").replace("─", "").split())


def test_the_default_head_suits_the_uploads(cli, tables):
    cli("stats", "oslo.csv", "--moments", "diag", "-o", "diag.stats")
    assert "hold each class's covariance" in cli("fit", "lima.stats", "-o", "m")
    assert "naive Bayes" in cli("fit", "lima.stats", "diag.stats", "-o", "m")
    assert "diag.stats holds" in cli("fit", "diag.stats", "--head", "lda", "-o", "m", status=1)


def test_only_images_get_a_feature_map_by_default(cli, site):
    weights = write_weights("wide.safetensors", "resnet10t")
    cli("stats", site[0], "--encoder", "resnet10t", "--weights", weights, "-o", "s")
    assert (
        '"power": "auto", "normalize": true'
        in ClassStatistics.load("s").provenance["feature_map_1"]
    )
    np.savez("wide.npz", X=np.random.default_rng(0).random((9, 200)), y=np.arange(9) % 3)
    cli("stats", "wide.npz", "-o", "s")
    assert not ClassStatistics.load("s").provenance


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("stats absent -o out", "absent does not exist"),
        ("stats oslo.csv", "Give -o"),
        ("stats . -o out", "holds no images"),
        ("stats oslo.csv -o no/such/out", "folder does not exist"),
        ("stats oslo.csv -o .", "is a folder"),
        ("stats oslo.csv -o oslo.csv", "would be lost"),
        ("stats oslo.csv -o out --part b", "--client"),
        ("stats oslo.csv -o out --relabel x", "OLD=NEW"),
        ("stats oslo.csv -o out --relabel q=x", "but the labels are"),
        ("stats oslo.csv -o out --encoding klingon", "unknown"),
        ("stats oslo.csv -o out --max-gib 0", "over the limit"),
        ("stats oslo.csv -o out --weights w", "does not apply"),
        ("stats oslo.stats -o out", "is a .stats file"),
        ("inspect oslo.csv", "not a skghofl file"),
        ("inspect absent", "absent: No such file"),
        ("fit oslo.stats -o oslo.stats", "would be lost"),
        ("fit oslo.stats -o out --alpha much", "or auto, not"),
        ("fit oslo.stats -o out --alpha 2", "from 0 to 1"),
        ("fit m -o out", "holds a model"),
        ("merge oslo.stats lima.stats --sum -o oslo.stats", "would be lost"),
        ("predict oslo.stats oslo.csv -o out", "holds statistics"),
        ("predict m . -o out", "takes rows of features"),
        ("predict m oslo.csv --ignore a -o out", "no column 'a'"),
        ("demo --keep .", "new or empty"),
    ],
)
def test_a_mistake_gives_one_message_and_writes_nothing(cli, tables, command, message):
    cli("fit", "oslo.stats", "-o", "m")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    output = cli(*command.split(), status=1)
    assert output.count("Error:") == 1
    assert message in output
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_site_checks_its_file_and_releases_nothing(cli, tables):
    cli("init", "--classes", "x,y,z", "--epsilon", 1)
    cli("ledger", "spent", "--budget", 1)
    Path("bad.csv").write_text(Path("oslo.csv").read_text().replace(",z", ",q"))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    flags = ["--study", "study.toml", "--ledger", "spent", "--check"]
    assert "30 rows in 3 classes" in cli("stats", "oslo.csv", *flags)
    assert "passes the checks" in cli("stats", "oslo.csv", *flags, "-o", "out")
    assert "'q'" in cli("stats", "bad.csv", *flags, status=1)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_init_keeps_a_few_columns(cli, tables):
    assert "--keep says how" in cli("init", "--keep", "a", status=1)
    cli("init", "--columns-from", "oslo.csv", "--keep", "a", "--keep", "c")
    columns = Study.load("study.toml").columns
    assert [name for name in columns if columns[name]["type"] == "number"] == ["a", "c"]


def test_auto_names_the_automatic_head_where_the_default_is_logistic(cli):
    patients("oslo.csv")
    cli("init", "--columns-from", "oslo.csv", "--holdout", 0.25)
    cli("stats", "oslo.csv", "--study", "study.toml", "--client", "oslo", "-o", "s")
    assert "m: logistic for" in cli("fit", "s", "-o", "m")
    assert "m: auto for" in cli("fit", "s", "--head", "auto", "-o", "m")
    assert "m: auto for" in cli("fit", "s", "--priors", "uniform", "-o", "m")
    study = Study.load("study.toml")
    assert type(study.fit(["s"])[-1]).__name__ == "LogisticHeadClassifier"
    assert type(study.fit(["s"], "auto")[-1]).__name__ == "AutoHeadClassifier"
    shown = cli("inspect", "study.toml")
    assert "holdout 0.25" in shown
    assert "sex category 'female', 'male'" in shown
