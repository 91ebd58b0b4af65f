import numpy as np
import pytest
from numpy.testing import assert_allclose

from skghofl import AutoHeadClassifier, GaussianHeadClassifier
from skghofl._heads.classes import LeaveOneOut
from skghofl._stats.covariances import ShrinkageTarget
from tests.helpers import stats_of


def correlated(counts, seed, n_features=80):
    """Rows of fixed classes, whose covariance has a decaying spectrum in a random basis."""
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(n_features, n_features)))[0]
    colour = basis * np.arange(1, n_features + 1) ** -0.5
    means = 0.07 * rng.normal(size=(len(counts), n_features))
    y = np.repeat(np.arange(len(counts)), counts)
    return means[y] + np.random.default_rng(seed).normal(size=(len(y), n_features)) @ colour.T, y


@pytest.mark.parametrize("per_class", [6, 20, 200])
def test_the_automatic_alpha_is_near_the_best(per_class):
    train, test = correlated([per_class] * 8, 1), correlated([400] * 8, 2)
    auto, *fixed = (
        GaussianHeadClassifier(alpha=alpha).fit(*train).score(*test)
        for alpha in ("auto", 0.001, 0.01, 0.1, 0.3, 0.6, 0.9, 1)
    )
    assert auto > max(fixed) - 0.015
    assert max(fixed) - min(fixed) > 0.05


def test_the_left_out_distance_is_that_of_new_rows():
    X, y = correlated([15] * 8, 1)
    stats = stats_of(X, y)
    moments = stats._summary.moments
    target = ShrinkageTarget.of(moments, "sphere")
    new, _ = correlated([4000], 2)
    precision = np.linalg.inv(target.shrink(stats.covariance(), 0.1))
    expected = np.trace(precision @ np.cov(new.T))
    assert_allclose(LeaveOneOut(moments, target, moments.dof).typical_distance(0.1), expected, 0.08)


def test_qda_pools_classes_that_differ_only_by_chance():
    y = np.arange(3000) % 3
    X = np.random.default_rng(0).normal(size=(3000, 10))
    assert GaussianHeadClassifier("qda").fit(X, y).pooling_ > 0.7
    assert GaussianHeadClassifier("qda").fit(X * (1 + y[:, None]), y).pooling_ < 0.1


@pytest.mark.parametrize(
    "fair",
    [
        GaussianHeadClassifier("lda", priors="uniform", debias=True),
        GaussianHeadClassifier("qda", priors="uniform", debias=True),
        AutoHeadClassifier(priors="uniform"),
    ],
)
def test_rare_classes_get_a_fair_chance(fair):
    train, (X, y) = correlated([200] * 6 + [5] * 2, 1), correlated([300] * 8, 2)
    before, after = (
        head.fit(*train).predict(X) == y
        for head in (GaussianHeadClassifier(priors="uniform"), fair)
    )
    assert after[y >= 6].mean() > before[y >= 6].mean() + 0.15
    assert after.mean() > before.mean()
