import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

from skghofl import (
    AutoHeadClassifier,
    FeatureMap,
    Federation,
    FisherMixClassifier,
    GaussianHeadClassifier,
    OTAligner,
    PersonalizedClassifier,
    ProtoHyperClassifier,
    fit_from_stats,
    load_model,
    save_model,
    to_torch,
    with_clients,
)
from skghofl._heads.automatic.student import SpikedClasses
from skghofl._stats import moments
from tests.helpers import stats_of

WIDTH, CLASSES = 160, 6


def draw(n_rows, seed):
    """Classes that differ more in their shapes than in their means."""
    fixed, rng = np.random.default_rng(0), np.random.default_rng(seed)
    means, shapes = (
        fixed.normal(0, 0.1, (CLASSES, WIDTH)),
        fixed.normal(0, 0.4, (CLASSES, 4, WIDTH)),
    )
    y = np.arange(n_rows) % CLASSES
    along = np.einsum("ik,ikj->ij", rng.normal(size=(n_rows, 4)), shapes[y])
    return rng.normal(size=(n_rows, WIDTH)) + along + means[y], y


(X, y), (TEST, TRUTH) = draw(1800, 1), draw(600, 2)


@pytest.fixture(scope="module")
def small():
    return AutoHeadClassifier().fit_stats(stats_of(X, y, "compact"))


def test_it_gains_what_full_moments_do(small):
    pooled, full = (AutoHeadClassifier().fit_stats(stats_of(X, y, m)) for m in ("pooled", "full"))
    assert small.choice_ == "blend"
    assert (
        small.score(TEST, TRUTH) > full.score(TEST, TRUTH) - 0.02 > pooled.score(TEST, TRUTH) + 0.2
    )


def test_its_distances_are_those_of_the_covariances_that_it_stands_for():
    rng = np.random.default_rng(0)
    means, spikes = rng.normal(size=(3, 9)), rng.normal(size=(3, 2, 9)).astype(np.float32)
    spheres, rows = np.array([0.5, 1, 2]), rng.normal(size=(20, 9))
    scores = SpikedClasses(np.eye(9), means, spheres, spikes).scorer()(rows)
    for mean, sphere, own, ours in zip(means, spheres, spikes, scores.T, strict=True):
        expected = multivariate_normal(mean, sphere * np.eye(9) + own.T @ own).logpdf(rows)
        assert_allclose(ours - 4.5 * np.log(2 * np.pi), expected, rtol=2e-3)


def test_it_is_stored_and_exported_whole(small, tmp_path):
    torch = pytest.importorskip("torch")
    save_model(small, tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < 8 * CLASSES * WIDTH**2 / 3
    expected = small.decision_function(TEST)
    assert np.array_equal(load_model(tmp_path / "model").decision_function(TEST), expected)
    exported = to_torch(small)(torch.tensor(TEST, dtype=torch.float32)).numpy()
    assert_allclose(exported, expected, rtol=1e-4, atol=1e-3)


def test_no_scatter_of_every_class_is_made(monkeypatch):
    monkeypatch.setattr(moments.Moments, "expanded", None)
    monkeypatch.setattr(moments.Moments, "from_triangles", None)
    monkeypatch.setattr("skghofl._stats.summary.LARGE_BYTES", 8 * CLASSES * WIDTH**2 / 2)
    head = AutoHeadClassifier().fit(X, y)
    assert "compact" in head.reason_
    assert head.partial_fit(*draw(60, 3)).score(TEST, TRUTH) > 0.8


@pytest.mark.parametrize("width", [12, 150])
def test_a_one_hot_table_is_not_harmed_through_a_file(width, tmp_path):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=3000)
    table = (rng.random((3000, width)) < rng.uniform(0.003, 0.1, (2, width))[labels]) * 1.0
    stats_of(table, labels, "compact").save(tmp_path / "s")
    ours = AutoHeadClassifier().fit_stats(Federation.load(tmp_path / "s"))
    pooled = AutoHeadClassifier(max_moments="pooled").fit(table, labels)
    assert ours.score(table, labels) == pytest.approx(pooled.score(table, labels), abs=0.01)


@pytest.mark.parametrize(
    "model",
    [
        GaussianHeadClassifier("qda"),
        GaussianHeadClassifier("qda", rank=3),
        GaussianHeadClassifier("nb"),
        GaussianHeadClassifier("nb", n_components=3),
        FisherMixClassifier(covariance="full", n_steps=5),
        ProtoHyperClassifier(covariance="full", n_steps=5),
        PersonalizedClassifier(),
        make_pipeline(OTAligner(0.5, method="marginal"), GaussianHeadClassifier("qda")),
        make_pipeline(
            FeatureMap(power=1, normalize=False, n_components=5), GaussianHeadClassifier("qda")
        ),
    ],
    ids=str,
)
def test_other_heads_take_compact_moments_as_full_ones(model):
    rows = with_clients(X[:240, :12], np.arange(240) // 120)
    ours, full = (
        fit_from_stats(clone(model), Federation.from_data(rows, y[:240], moments=level))
        for level in ("compact", "full")
    )
    assert_allclose(ours.decision_function(rows), full.decision_function(rows), atol=1e-3)


@pytest.mark.parametrize("width", [60, 200])
def test_classes_of_one_shape_get_none_from_the_cut(width):
    rng, labels = np.random.default_rng(0), np.arange(12_000) % 3
    rows = rng.normal(size=(12_000, width)) + rng.normal(0, width**-0.5, (3, width))[labels]
    pooled, compact = (
        AutoHeadClassifier().fit_stats(stats_of(rows[:9000], labels[:9000], level))
        for level in ("pooled", "compact")
    )
    held_out = rows[9000:], labels[9000:]
    assert compact.score(*held_out) > pooled.score(*held_out) - 0.01
