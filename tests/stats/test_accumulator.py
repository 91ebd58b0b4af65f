import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from skghofl import StatsAccumulator, collect_stats
from skghofl._stats.statistics import summary_of
from tests.helpers import LEVELS, assert_same_stats, check_all, stats_of


@pytest.mark.parametrize("moments", LEVELS)
def test_passes_scikit_learn_checks(moments):
    check_all(StatsAccumulator(moments))


def test_passes_rows_through_a_pipeline(data):
    X, y = data
    frame = pd.DataFrame(X, columns=list("abcd")).assign(client="oslo")
    pipe = make_pipeline(StatsAccumulator(), LogisticRegression()).fit(frame, y)
    assert_same_stats(pipe[0].stats_, stats_of(X, y))
    assert_array_equal(pipe[0].transform(frame), X)
    assert pipe[0].transform(frame).index.get_level_values("client")[0] == "oslo"


def test_a_sum_of_accumulators_goes_on_accumulating(data):
    X, y = data
    one, other = StatsAccumulator().fit(X[:20], y[:20]), StatsAccumulator().fit(X[20:40], y[20:40])
    total = (one + other).partial_fit(X[40:], y[40:])
    assert_same_stats(total, stats_of(X, y))
    assert one.stats_.counts.sum() == 20


def test_two_snapshots_of_one_accumulator_do_not_add(data):
    accumulator = StatsAccumulator().fit(*data)
    earlier = accumulator.stats_
    with pytest.raises(ValueError, match="count twice"):
        earlier + accumulator.partial_fit(*data).stats_


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_a_non_finite_value_is_located_and_changes_nothing(data, value, word, method):
    X, y = data
    frame = pd.DataFrame(X, columns=list("abcd"))
    accumulator = StatsAccumulator().fit(frame, y)
    before = dict(vars(accumulator))
    frame.iloc[7, 2] = value
    with pytest.raises(ValueError, match=f"{word} in row 7, column 'c'"):
        getattr(accumulator, method)(frame, y)
    assert all(vars(accumulator)[name] is value for name, value in before.items())


def test_overflow_is_an_error(data):
    X, y = data
    with pytest.raises(ValueError, match="overflow"):
        stats_of(X * 1e200, y)


def test_rows_that_weigh_nothing_are_absent(data):
    X, y = data
    assert_same_stats(stats_of(X, y, "full", y != 1), stats_of(X[y != 1], y[y != 1], "full"))
    accumulator = StatsAccumulator().fit(X, y).partial_fit(X, y + 5, np.zeros(60))
    assert_same_stats(accumulator.stats_, stats_of(X, y))


def test_a_negative_weight_is_refused(data):
    with pytest.raises(ValueError, match=r"-1\.0 in row 0"):
        stats_of(*data, weights=np.arange(60) - 1)


def test_too_large_statistics_are_refused_with_size_cures_and_override():
    with pytest.raises(ValueError, match=r"31\.3 GiB.* 8\.0 GiB.*moments='pooled'.*max_bytes"):
        stats_of(np.zeros((1000, 2048)), np.arange(1000), "full")


def test_new_classes_cannot_grow_past_the_limit(data):
    X, y = data
    accumulator = StatsAccumulator("full", max_bytes=1000).fit(X, y)
    with pytest.raises(ValueError, match="6 classes"):
        accumulator.partial_fit(X, y + 3)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_constant_column_has_exactly_no_spread(dtype, weighted):
    rng = np.random.default_rng(0)
    X = np.tile(rng.uniform(1, 1000, 50).astype(dtype), (5003, 1))
    weights = rng.uniform(1, 3, len(X)) if weighted else None
    stats = StatsAccumulator().fit(X, np.arange(len(X)) < 7, weights).stats_
    assert_array_equal(stats.means, X[:2])
    assert not stats.covariance().any()


def test_further_rows_keep_what_the_guard_withheld():
    X, y = np.random.default_rng(0).normal(size=(60, 130)), np.arange(60) % 2
    accumulator = StatsAccumulator().fit(X, y)
    accumulator.stats_ = guarded = collect_stats(None, X, y)
    before, after = (
        summary_of(stats).moments.withheld
        for stats in (guarded, accumulator.partial_fit(X, y).stats_)
    )
    assert before.variances.any()
    assert_array_equal(after.variances, before.variances)
