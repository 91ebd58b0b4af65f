"""More moments do not harm the automatic head, and still help where classes differ in shape."""

from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import scale

from skghofl import AutoHeadClassifier, FeatureMap, fit_from_stats, load_model, save_model, to_torch
from skghofl._heads.scorers import BlendScorer, MixtureScorer
from tests.helpers import stats_of

N_TRAIN, N_ROWS = 3000, 6000


def table(kind, n_classes):
    rng = np.random.default_rng(n_classes)
    y = rng.integers(n_classes, size=N_ROWS)
    effects, noise = 0.4 * rng.normal(size=(n_classes, 40))[y], rng.normal(size=(N_ROWS, 40))
    logits = rng.normal(size=40) + effects + rng.gumbel(size=noise.shape)
    one_hot = np.eye(10)[logits.reshape(-1, 4, 10).argmax(2)].reshape(-1, 40)
    twins = np.c_[noise[:, 0], noise[:, 0] * np.linspace(-1, 1, n_classes)[y] + noise[:, 1]]
    answers = logits.reshape(-1, 8, 5).argmax(2)
    answers[rng.random(N_ROWS) < np.where(y == 0, 0.1, 0.01)] = 5  # "cannot assess", in all eight
    unassessed = np.eye(6)[answers].reshape(-1, 48)
    strays = np.where(rng.random((N_ROWS, 1)) < 0.005, 30, 1)
    rows = {
        "one-hot with a rare answer": unassessed,
        "one-hot with a rare answer, beside numbers": np.c_[(noise + effects)[:, :9], unassessed],
        "stray rows": (1.5 * effects + strays * noise)[:, :8],
        "stray rows in many columns": effects + strays * noise,
        "one-hot": np.c_[50 + 10 * noise[:, :3], one_hot],
        "standardised": scale(one_hot),
        "rare": np.c_[noise[:, :2] + effects[:, :2], noise > 2.2 + effects],
        "counts": rng.poisson(0.2 * np.exp(effects)),
        "standardised amounts": scale(np.exp(noise + effects)[:, :12]),
        "heavy tails": (rng.standard_t(3, noise.shape) + effects)[:, :20],
        "variances": (noise * np.exp(effects))[:, :10],
        "one variance": np.c_[noise[:, 0] * 3.0**y, noise[:, 1:9]],
        "sizes": noise[:, :8] * (1 + y[:, None]) + y[:, None],
        "correlations beside one-hot": np.c_[twins, scale(one_hot)],
    }
    return rows[kind], y


def accuracy(level, X, y):
    head = AutoHeadClassifier(max_moments=level).fit(X[:N_TRAIN], y[:N_TRAIN])
    return head.score(X[N_TRAIN:], y[N_TRAIN:])


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize(
    "kind", ["one-hot", "standardised", "rare", "counts", "standardised amounts", "heavy tails"]
)
def test_more_moments_cost_under_a_point(kind, n_classes):
    X, y = table(kind, n_classes)
    pooled = accuracy("pooled", X, y)
    assert accuracy("full", X, y) > pooled - 0.01
    if "one-hot" not in kind and kind != "standardised":  # variances cannot show their exclusion
        assert accuracy("diag", X, y) > pooled - 0.01


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize(
    "kind", ["variances", "one variance", "sizes", "correlations beside one-hot"]
)
def test_classes_of_their_own_shape_still_gain(kind, n_classes):
    X, y = table(kind, n_classes)
    assert accuracy("full", X, y) > accuracy("pooled", X, y) + 0.03


@pytest.mark.parametrize("level", ["compact", "full"])
@pytest.mark.parametrize("n_classes", [2, 3, 4])
@pytest.mark.parametrize(
    "kind",
    [
        "one-hot with a rare answer",
        "one-hot with a rare answer, beside numbers",
        "stray rows",
        "stray rows in many columns",
    ],
)
def test_a_few_rows_that_widen_one_class_cost_under_a_point(kind, n_classes, level):
    X, y = table(kind, n_classes)
    assert accuracy(level, X, y) > accuracy("pooled", X, y) - 0.01


def test_classes_that_differ_in_size_and_mean_keep_the_whole_gain():
    y = np.arange(N_ROWS) % 2  # Breiman's ringnorm, whose least error is 1.5%
    noise = np.random.default_rng(0).normal(size=(N_ROWS, 20))
    assert accuracy("full", np.where(y[:, None], 2 * noise, noise + 20**-0.5), y) > 0.975


def test_a_head_with_a_core_is_stored_and_exported(tmp_path):
    X, y = table("stray rows", 3)
    head = AutoHeadClassifier().fit(X, y)
    assert isinstance(head.fitted.scorer, MixtureScorer)
    save_model(head, tmp_path / "m")
    scores = head.decision_function(X)
    assert_array_equal(load_model(tmp_path / "m").decision_function(X), scores)
    assert_allclose(to_torch(head)(torch.tensor(X).float()), scores, atol=1e-3)


def test_a_head_with_a_shape_in_some_columns_says_so_and_saves(tmp_path):
    X, y = table("one variance", 2)
    head = AutoHeadClassifier().fit(X, y)
    assert "1 of the 9 columns" in head.reason_
    save_model(head, tmp_path / "m")
    assert_array_equal(load_model(tmp_path / "m").predict_proba(X), head.predict_proba(X))


def test_a_stored_head_with_a_core_opens():
    """It was fitted to the table of stray rows in three classes. Never regenerate it."""
    head = load_model(Path(__file__).parents[1] / "fixtures" / "v3" / "core.model")
    assert_allclose(head.predict_proba(np.eye(8)[:1]), [[0.251159, 0.208101, 0.54074]], atol=1e-6)


def test_a_narrow_sketch_of_embeddings_gets_no_core_from_rows_or_from_uploads():
    rng, y = np.random.default_rng(0), np.arange(1500) % 3
    along = np.einsum("ik,ikj->ij", rng.normal(size=(1500, 3)), rng.normal(size=(3, 3, 128))[y])
    X = rng.normal(size=(1500, 128)) + along + rng.normal(size=(3, 128))[y]
    on_rows = make_pipeline(
        FeatureMap(power=1, normalize=False, n_components=8), AutoHeadClassifier()
    )
    at_server = fit_from_stats(clone(on_rows), stats_of(X, y, "full"))
    assert isinstance(on_rows.fit(X, y)[-1].fitted.scorer, BlendScorer)
    assert_allclose(on_rows.predict_proba(X), at_server.predict_proba(X), atol=1e-7)
    as_table = AutoHeadClassifier().fit(on_rows[0].transform(X), y)
    assert isinstance(as_table.fitted.scorer, MixtureScorer)
