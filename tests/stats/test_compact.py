import pickle
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from skghofl import (
    ClassStatistics,
    Federation,
    StatsAccumulator,
    Study,
    add_noise,
    collect_stats,
    with_clients,
)
from skghofl._stats.moments import upload_bytes
from skghofl._stats.statistics import summary_of
from tests.helpers import stats_of

pytestmark = pytest.mark.filterwarnings("ignore:.*only one or two rows")
FEW = settings(max_examples=15)
SEEDS, WIDTHS = st.integers(0, 10**6), st.sampled_from([1, 5, 40, 130])


def draw(seed, n_rows, width, n_classes=3):
    rng = np.random.default_rng(seed)
    y, shapes = rng.integers(n_classes, size=n_rows), rng.normal(size=(n_classes, 3, width))
    along = np.einsum("ik,ikj->ij", rng.normal(size=(n_rows, 3)), shapes[y])
    return rng.normal(size=(n_rows, width)) + along + y[:, None], y


def reopened(stats, **options):
    with tempfile.TemporaryDirectory() as folder:
        stats.save(path := Path(folder, "stats"), **options)
        return ClassStatistics.load(path), path.stat().st_size


def error(ours, theirs, kind):
    """In units of each column's deviation."""
    units = np.sqrt(np.diag(theirs.covariance("total")))
    units = units**2 if kind == "diag" else np.outer(units, units)
    return np.abs((ours.covariance(kind) - theirs.covariance(kind)) / units).max()


def directions(stats):
    return summary_of(stats).moments.compact


@FEW
@given(SEEDS, st.integers(10, 300), WIDTHS, st.integers(1, 40), st.sampled_from([0, 6, 40]))
def test_the_pooled_scatter_survives_to_the_rounding(seed, n_rows, width, rank, decades):
    X, y = draw(seed, n_rows, width)
    X = (X + 100 * decades) * np.logspace(-decades, decades, width)
    compact, pooled = stats_of(X, y, "compact", rank=rank), stats_of(X, y)
    assert error(compact, pooled, "pooled") < 1e-12
    assert reopened(compact, dtype="float64")[0] == compact
    narrow, _ = reopened(compact)
    assert error(narrow, pooled, "pooled") < 2e-3
    assert error(narrow, pooled, "diag") < 0.05
    assert np.abs((narrow.means - pooled.means) / X.std(0)).max() < 0.05
    moments = summary_of(narrow).moments
    shared_out = sum(moments.class_scatter(c) for c in range(len(narrow.classes)))
    assert_allclose(np.diag(shared_out), np.diag(moments.pooled), rtol=1e-9)


@FEW
@given(SEEDS, WIDTHS, st.integers(1, 8), st.permutations(range(5)), st.booleans())
def test_the_order_of_merging_does_not_matter(seed, width, rank, order, is_saved):
    X, y = draw(seed, 200, width)
    parts = [stats_of(X[k::5], y[k::5], "compact", client=k, rank=rank) for k in range(5)]
    parts = [reopened(part)[0] for part in parts] if is_saved else parts
    a, b, *rest = (parts[k] for k in order)
    for total in (sum(rest) + (a + b), Federation([a, b, *rest]).merged()):
        assert error(total, sum(parts), "full") < (1e-5 if is_saved else 1e-10)


@FEW
@given(SEEDS, WIDTHS, st.integers(1, 4), st.booleans())
def test_a_rank_above_the_rows_gives_the_full_moments(seed, width, n_sites, is_weighted):
    X, y = draw(seed, 60, width)
    weights = np.random.default_rng(seed).uniform(1, 3, 60) if is_weighted else np.ones(60)
    parts = [
        stats_of(X[own], y[own], "compact", weights[own], client=k, rank=60)
        for k, own in enumerate(np.array_split(np.arange(60), n_sites))
    ]
    full = stats_of(X, y, "full", weights)
    assert error(sum(parts), full, "full") < 1e-9
    assert error(sum(reopened(part)[0] for part in parts), full, "full") < 0.05


def test_streamed_directions_are_nearly_the_leading_ones():
    X, y = draw(0, 3000, 40)
    streamed = StatsAccumulator("compact", rank=4)
    for rows in np.array_split(np.arange(len(y)), 30):
        streamed.partial_fit(X[rows], y[rows])
    full = stats_of(X, y, "full")
    at_once = error(stats_of(X, y, "compact", rank=4), full, "full")
    assert [len(own) for own in map(directions(streamed.stats_).__getitem__, range(3))] == [4] * 3
    assert error(streamed.stats_, full, "full") < 1.2 * at_once


def test_a_site_never_holds_a_scatter_for_each_class():
    X, y = draw(0, 12_000, 400, n_classes=150)
    tracemalloc.start()
    collect_stats(None, X, y, moments="compact", rank=4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 150 * 400 * 400 * 8 / 3


def test_a_sum_of_many_keeps_a_bounded_number_of_directions():
    parts = [stats_of(*draw(k, 70, 30, 2), "compact", client=k, rank=30) for k in range(25)]
    X, y = map(np.concatenate, zip(*(draw(k, 70, 30, 2) for k in range(25)), strict=True))
    assert directions(total := sum(parts)).most <= 512
    assert error(total, stats_of(X, y, "full"), "full") < 1e-9


def test_a_saved_sum_shows_no_sites_own_directions():
    X, y = draw(0, 40, 50, 1)
    first, second = (
        sum(stats_of(X[own], y[own], "compact", client=k) for k, own in enumerate(halves))
        for halves in (np.arange(40).reshape(2, -1), np.arange(40).reshape(-1, 2).T)
    )
    saved = (directions(reopened(total, dtype="float64")[0])[0] for total in (first, second))
    assert_allclose(*saved, atol=1e-6)


@pytest.mark.parametrize("level", ["means", "diag", "pooled", "full"])
def test_it_merges_with_the_other_levels(level):
    X, y = draw(0, 60, 5)
    total = stats_of(X[:30], y[:30], "compact") + stats_of(X[30:], y[30:], level)
    assert total.moments == ("compact" if level == "full" else level)
    assert_allclose(total.means, stats_of(X, y).means)
    if level != "means":
        assert error(total, stats_of(X, y, "full"), level) < 1e-9


def test_columns_meet_by_name_and_classes_can_be_joined():
    X, y = draw(0, 60, 5)
    X = pd.DataFrame(X, columns=[*"abcde"])
    total = stats_of(X[:30], y[:30], "compact") + stats_of(X[30:][[*"edcab"]], y[30:], "compact")
    assert error(total.relabel({2: 1}), stats_of(X, np.minimum(y, 1), "full"), "full") < 1e-9
    assert pickle.loads(pickle.dumps(total)) == total


@pytest.mark.parametrize("n_rows", [3, 40, 150, 900])
def test_files_are_narrow_and_about_as_large_as_announced(n_rows):
    stats = stats_of(*draw(0, n_rows, 200), "compact")
    size, announced = reopened(stats)[1], upload_bytes("compact", stats.counts, 200, None)
    assert size < reopened(stats_of(*draw(0, n_rows, 200)))[1] / 2
    assert size - 1500 == pytest.approx(announced, rel=0.15, abs=500)


def test_a_federation_keeps_each_rank(tmp_path):
    X, y = draw(0, 200, 20)
    federation = Federation.from_data(
        with_clients(X, np.arange(200) % 2), y, moments="compact", rank=3
    )
    federation.save(tmp_path / "all")
    assert [directions(own).most for own in Federation.load(tmp_path / "all").values()] == [3, 3]


def test_dask_uploads_no_more_than_the_rank():
    array = pytest.importorskip("dask.array")
    X, y = draw(0, 900, 20)
    stats = collect_stats(None, array.from_array(X, (100, 20)), y, moments="compact", rank=4)
    assert directions(stats).most == 4
    assert error(stats, stats_of(X, y), "pooled") < 1e-12
    assert error(stats, stats_of(X, y, "full"), "full") < 0.4


def test_masks_and_noise_refuse_it_and_name_what_to_use(data):
    compact = stats_of(*data, "compact")
    for refused in (
        lambda: Study(labels=["abc"], moments="compact", secure_sum=True),
        lambda: Study(labels=["a"], moments="compact", epsilon=1),
        lambda: collect_stats(None, *data, moments="compact", max_norm=1),
        lambda: add_noise(compact, classes=range(3), epsilon=1, delta=1e-5),
    ):
        with pytest.raises(ValueError, match=r"neither masked nor noised. Use pooled moments"):
            refused()


def test_a_rank_needs_compact_moments(data):
    with pytest.raises(ValueError, match="rank counts the directions of moments='compact'"):
        collect_stats(None, *data, rank=4)
    with pytest.raises(ValueError, match="rank"):
        Study(moments="compact", rank=0)


def test_the_commands_write_and_show_it(cli):
    X, y = draw(0, 200, 130)
    np.savez("rows.npz", X=X, y=y)
    cli(
        "stats",
        "rows.npz",
        "--moments",
        "compact",
        "--rank",
        5,
        "--client",
        "oslo",
        "-o",
        "s",
        "--exact",
    )
    shown = cli("inspect", "s")
    assert "directions in which each class varies most 15 x 130 I8" in shown
    assert "gives the whole covariance" not in shown  # each class has more rows than directions
    assert "leading directions" in cli("fit", "s", "-o", "m")
