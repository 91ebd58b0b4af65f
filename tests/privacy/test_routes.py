"""Each guarantee, by every public route to it."""

import tempfile
import warnings
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose
from typer.testing import CliRunner

from skghofl import (
    ClassStatistics,
    FeatureMap,
    Federation,
    OTAligner,
    SkghoflWarning,
    Study,
    add_noise,
    collect_stats,
    create_key,
    private_stats,
)
from skghofl._cli.app import app
from skghofl._features.feature_map import linear_map
from skghofl._privacy.masking.uploads import MaskedUpload
from skghofl._privacy.noise import noising
from skghofl._stats.federation import as_stats, uploads_of
from skghofl._study.roster import binding_of

pytest.importorskip("opendp")
LABELS, SITES = ["a", "b"], ["lima", "oslo", "pune"]
BUDGET = {"classes": LABELS, "epsilon": 1, "delta": 1e-5}
FEW = settings(max_examples=4, suppress_health_check=[HealthCheck.function_scoped_fixture])
ROWS = arrays(
    float, (9, 2), elements=st.floats(-50, 50).map(lambda x: round(x, 3)), fill=st.nothing()
)
SUBJECTS = st.lists(st.sampled_from(["aB", "Ab", "c", "d"]), min_size=8, max_size=8)


def table_of(X, subjects):
    return pd.DataFrame(X, columns=["u", "v"]).assign(
        label=np.resize(LABELS, len(X)), subject=subjects
    )


def command(*args):
    result = CliRunner().invoke(app, [str(arg) for arg in args], catch_exceptions=False)
    if result.exit_code:
        raise ValueError(" ".join(result.output.split()))


def flags(settings):
    return [
        each
        for name, value in settings.items()
        if value
        for each in (f"--{name.replace('_', '-')}", value)
    ]


def by_python(study, site, table):
    stats = study.collect(table[["u", "v"]], table["label"], client=site, subjects=table["subject"])
    study.mask(stats, site, key=f"{site}.key") if study.secure_sum else stats.save(site)


def by_command(study, site, table):
    table.to_csv("rows.csv", index=False)
    own = {"study": "study.toml", "client": site, "key": study.secure_sum and f"{site}.key"}
    command("stats", "rows.csv", "-o", site, *flags(own))


def by_flower(study, site, table):
    pytest.importorskip("flwr")
    from skghofl._engines.flower_apps import file_for

    table.to_csv("rows.csv", index=False)
    config = {"study": "study.toml", "client": site, "input": "rows.csv", "key": f"{site}.key"}
    Path(site).write_bytes(file_for(config, binding_of(study), "upload", {}))


def by_dask(study, site, table):
    frames = pytest.importorskip("dask.dataframe")
    if study.epsilon:
        table = table.groupby("subject").head(study.max_rows_per_subject or 1)
    frame = frames.from_pandas(table, npartitions=3)
    stats = study.collect(frame[["u", "v"]], frame["label"], client=site, subjects=frame["subject"])
    study.mask(stats, site, key=f"{site}.key") if study.secure_sum else stats.save(site)


FRONT_ENDS = [by_python, by_command, by_flower, by_dask]
OTHERS = table_of(np.arange(8.0).reshape(4, 2) ** 2, list("wxyz"))


def run_study(front_end, table, **settings):
    """Oslo holds the table. Under a secure sum, two more sites hold rows that never change."""
    sites = SITES if settings.get("secure_sum") else ["oslo"]
    study = Study(labels=LABELS, sites={s: create_key(f"{s}.key") for s in sites}, **settings)
    study.save("study.toml")
    for site in sites:
        front_end(study, site, table) if site == "oslo" else by_python(study, site, OTHERS)
    return study.total(sites)


def without_study(route, table, bounds):
    columns = {"subjects": table["subject"], **bounds}
    table.to_csv("rows.csv", index=False)
    if route == "private_stats":
        private_stats(table[["u", "v"]], table["label"], **columns, **BUDGET)
    elif route == "add_noise":
        add_noise(
            collect_stats(
                FeatureMap(n_random_features=3), table[["u", "v"]], table["label"], **columns
            ),
            **BUDGET,
        )
    elif route == "stats":
        command("stats", "rows.csv", "--classes", "a,b", "--epsilon", 1, "-o", "s", *flags(bounds))
    else:
        command("stats", "rows.csv", "--sketch", 3, "-o", "s", *flags(bounds))
        command("merge", "s", "--sum", "--classes", "a,b", "--epsilon", 1, "-o", "t")


def in_scratch(work):
    with tempfile.TemporaryDirectory() as folder, chdir(folder), warnings.catch_warnings():
        warnings.simplefilter("ignore", SkghoflWarning)
        return work()


@pytest.fixture
def releases(monkeypatch):
    """Each exact vector that reaches the mechanism, and the sensitivity assumed for it."""
    seen, vector = [], noising.Layout.vector
    monkeypatch.setattr(noising.Layout, "vector", lambda *a: seen.append(v := vector(*a)) or v)
    added_to = noising.SharedNoise.added_to
    monkeypatch.setattr(
        noising.SharedNoise, "added_to", lambda *a: seen.append(a[0].sensitivity) or added_to(*a)
    )
    return seen


ROUTES = [
    *(("private_stats", {}), ("add_noise", {}), ("stats", {}), ("merge", {})),
    *(
        (front_end, own)
        for front_end in FRONT_ENDS
        for own in ({}, {"noise": "server"}, {"secure_sum": True})
    ),
]


@pytest.mark.parametrize(("route", "settings"), ROUTES)
@FEW
@given(
    X=ROWS, subjects=SUBJECTS, cap=st.sampled_from([2, None]), max_norm=st.sampled_from([3, 0.5])
)
def test_a_neighbour_moves_the_release_by_at_most_what_the_noise_hides(
    releases, route, settings, X, subjects, cap, max_norm
):
    X[0] += 100  # a row that is cut to length, so the bound is reached
    table = table_of(X, ["ab", *map(str.lower, subjects[:-1]), "z"])
    neighbour = table[table["subject"] != "ab"]
    bounds = {"max_norm": max_norm, "max_rows_per_subject": cap}
    releases.clear()
    for own in (table, neighbour):
        if callable(route):
            in_scratch(lambda own=own: run_study(route, own, epsilon=1, **bounds, **settings))
        else:
            in_scratch(lambda own=own: without_study(route, own, bounds))
    whole, assumed, without, again = releases
    assert assumed == again == pytest.approx(cap or 1, rel=0.002)
    assert 0.1 < np.linalg.norm(whole - without) <= assumed


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@FEW
@given(X=ROWS, subjects=SUBJECTS)
def test_no_class_of_too_few_subjects_leaves(front_end, X, subjects):
    table = table_of(np.r_[X, X[:6]], ["c", *subjects, *"pqrstu"])
    table["label"] = ["a"] * 9 + ["b"] * 6
    guard = {"min_count": 3, "small_classes": "drop", "moments": "diag"}
    total = in_scratch(lambda: run_study(front_end, table, **guard))
    is_enough = table["subject"][:9].str.lower().nunique() >= 3
    assert total.classes.tolist() == (["a", "b"] if is_enough else ["b"])


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@FEW
@given(X=ROWS)
def test_masked_files_show_nothing_alone_and_add_up(front_end, X):
    table = table_of(X, list("abcdefghi"))

    def work():
        return run_study(front_end, table, secure_sum=True), MaskedUpload.load("oslo").segments

    total, segments = in_scratch(work)
    pooled = pd.concat([table, OTHERS, OTHERS]).groupby("label")[["u", "v"]].mean()
    assert_allclose(total.means, pooled, atol=1e-9)
    words = np.concatenate(segments)
    assert len(np.unique(words)) >= words.size - 1  # bare integers would repeat their sign's words


def test_no_noise_is_added_after_a_step_that_voids_the_bound(data):
    X, y = data
    bounded = Federation(
        collect_stats(None, X[n::2] / 20 + n / 4, y[n::2] % 2, client=n, max_norm=1) for n in (0, 1)
    )
    aligner = OTAligner(1.0, method="marginal").fit_stats(bounded)
    sketched = as_stats(linear_map(n_components=9).fit_push(uploads_of(bounded)))
    for stats in (aligner.transform_stats(bounded), sketched):
        with pytest.raises(ValueError, match="aligned or sketched after its rows were bounded"):
            add_noise(stats, classes=[0, 1], epsilon=1, delta=1e-5)


@pytest.mark.filterwarnings("ignore:.*were scaled down")
def test_a_declared_map_does_not_stand_in_for_the_bound():
    X, y = np.full((4, 2), 9.0), ["a"] * 4
    claimed = collect_stats(FeatureMap(normalize=True), X, y).provenance
    stats = collect_stats(None, X, y, provenance=claimed, max_norm=1)
    assert np.linalg.norm(stats.means) == pytest.approx(1)


def test_one_noised_upload_does_not_stop_the_servers_noise(data, tmp_path):
    study, files = Study(labels=range(3), epsilon=1, noise="server"), [tmp_path / s for s in SITES]
    uploads = [
        study.collect(data[0][n::3] / 20, np.arange(20) % 3, client=site)
        for n, site in enumerate(SITES)
    ]
    for stats, file in zip(uploads, files, strict=True):
        stats.save(file)
    study.total(files).save(tmp_path / "total")
    assert study.total([tmp_path / "total"]) == ClassStatistics.load(tmp_path / "total")
    for epsilon, message in [
        (1, "upload of 'oslo' has noise already"),
        (9, "oslo has noise .* weaker"),
    ]:
        add_noise(uploads[1], classes=range(3), epsilon=epsilon, delta=1e-5).save(files[1])
        with pytest.raises(ValueError, match=message):
            study.fit(files)


def test_dask_checks_the_cap_across_partitions():
    frames = pytest.importorskip("dask.dataframe")
    frame = frames.from_pandas(table_of(np.zeros((6, 2)), list("abcabc")), npartitions=2)
    with pytest.raises(ValueError, match="'a', 'b', 'c' have more than 1 rows"):
        collect_stats(
            None,
            frame[["u", "v"]],
            frame["label"],
            subjects=frame["subject"],
            max_norm=1,
            max_rows_per_subject=1,
        )


def test_alike_subjects_under_a_cap_are_refused():
    with pytest.raises(ValueError, match="'Ann' and 'ann'"):
        collect_stats(
            None,
            np.zeros((2, 1)),
            ["a", "a"],
            subjects=["Ann", "ann"],
            max_norm=1,
            max_rows_per_subject=1,
        )
