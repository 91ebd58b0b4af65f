"""Properties that hold for any rows, weights and split."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose

from skghofl import ClassStatistics, Federation, StatsAccumulator
from tests.helpers import LEVELS, assert_same_stats, stats_of

levels = st.sampled_from(LEVELS)


@st.composite
def three_sites(draw):
    width = draw(st.integers(1, 4))
    sites = []
    for n_rows in draw(st.tuples(*[st.integers(1, 8)] * 3)):
        X = draw(arrays(float, (n_rows, width), elements=st.floats(-100, 100)))
        y = draw(arrays("U3", n_rows, elements=st.sampled_from(["cat", "dog", "fox", "é"])))
        weights = draw(arrays(float, n_rows, elements=st.sampled_from([0.25, 1.0, 3.0])))
        sites.append((X, y, weights))
    return sites


def uploads(sites, moments):
    return [stats_of(X, y, moments, weights) for X, y, weights in sites]


@given(three_sites(), levels)
def test_merge_is_commutative(sites, moments):
    a, b, _ = uploads(sites, moments)
    assert_same_stats(a + b, b + a)


@given(three_sites(), levels)
def test_merge_is_associative(sites, moments):
    a, b, c = uploads(sites, moments)
    assert_same_stats((a + b) + c, a + (b + c))


@given(three_sites(), levels)
def test_every_way_of_merging_equals_one_pass(sites, moments):
    X, y, weights = map(np.concatenate, zip(*sites, strict=True))
    one_pass, streamed = stats_of(X, y, moments, weights), StatsAccumulator(moments)
    for site in sites:
        streamed.partial_fit(*site)
    assert_same_stats(sum(uploads(sites, moments)), one_pass)
    assert_same_stats(Federation(uploads(sites, moments)).merged(), one_pass)
    assert_same_stats(streamed.stats_, one_pass)
    assert_same_stats(sum(StatsAccumulator(moments).fit(*site) for site in sites).stats_, one_pass)


@given(three_sites(), levels)
def test_a_file_round_trip_is_exact(tmp_path_factory, sites, moments):
    path = tmp_path_factory.getbasetemp() / "round-trip"
    federation = Federation(uploads(sites, moments))
    federation.save(path, warn_small_classes=False)
    assert Federation.load(path) == federation
    federation.merged().save(path, warn_small_classes=False)
    assert_same_stats(ClassStatistics.load(path), federation.merged(), tolerance=0)
    assert ClassStatistics.load(path) == federation.merged() != sum(uploads(sites, moments))


@given(three_sites(), levels, st.data())
def test_weights_are_frequencies(sites, moments, data):
    X, y, _ = sites[0]
    repeats = data.draw(arrays(int, len(y), elements=st.integers(0, 3)).filter(np.any))
    repeated = stats_of(X.repeat(repeats, axis=0), y.repeat(repeats), moments)
    assert_same_stats(stats_of(X, y, moments, repeats), repeated)


@given(three_sites())
def test_an_offset_changes_no_covariance(sites):
    near = sum(uploads(sites, "pooled"))
    far = sum(uploads([(X + 1e8, y, weights) for X, y, weights in sites], "pooled"))
    assert_allclose(far.covariance(), near.covariance(), atol=1e-4)
