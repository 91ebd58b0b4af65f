import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_t
from sklearn.datasets import load_digits, load_iris, load_wine
from sklearn.model_selection import cross_val_score

from skghofl import (
    AutoHeadClassifier,
    Federation,
    GaussianHeadClassifier,
    SkghoflWarning,
    load_model,
    save_model,
    with_clients,
)
from skghofl._base.linalg import whitener
from skghofl._heads.scorers import QuadraticScorer, StretchedScorer, StudentScorer
from tests.helpers import LEVELS, check_all, stats_of

DIGITS = load_digits(return_X_y=True)


@pytest.mark.parametrize("level", LEVELS)
def test_passes_scikit_learn_checks(level):
    check_all(AutoHeadClassifier(max_moments=level))


def test_student_scores_are_scipys_densities():
    rng = np.random.default_rng(0)
    means, rows = rng.normal(size=(3, 4)), rng.normal(size=(9, 4))
    shapes = [np.eye(4) + 0.3 * np.outer(mean, mean) for mean in means]
    expected = [
        multivariate_t(*pair, df=7).logpdf(rows) for pair in zip(means, shapes, strict=True)
    ]
    quadratic = QuadraticScorer(means, np.array([whitener(shape) for shape in shapes]))
    for gaussians in (quadratic, StretchedScorer(means, 0.3)):
        assert np.ptp(StudentScorer(gaussians, 7)(rows) - np.transpose(expected)) < 1e-10


@pytest.mark.parametrize(
    ("level", "n_clients", "choice", "least"),
    [
        ("means", 1, "nearest mean", 0.88),
        ("diag", 1, "diagonal", 0.89),
        ("means", 30, "from means", 0.92),
        ("diag", 30, "from means", 0.92),
        ("pooled", 30, "shared", 0.93),
        ("full", 30, "blend", 0.97),
    ],
)
def test_every_upload_gets_a_head_that_saves(tmp_path, level, n_clients, choice, least):
    X, y = DIGITS
    train = with_clients(X[::2], np.arange(len(y[::2])) % n_clients)
    head = AutoHeadClassifier().fit_stats(Federation.from_data(train, y[::2], moments=level))
    assert head.choice_ == choice
    assert head.score(X[1::2], y[1::2]) > least
    from_rows = AutoHeadClassifier(max_moments=level).fit(train, y[::2])
    assert_allclose(from_rows.predict_proba(X), head.predict_proba(X), atol=1e-7)
    save_model(head, tmp_path / "m")
    opened = load_model(tmp_path / "m")
    assert_array_equal(opened.predict_proba(X), head.predict_proba(X))
    assert_array_equal(opened.score_samples(X), head.score_samples(X))
    assert opened.reason_ == head.reason_


def test_mixed_uploads_serve_at_the_lowest_level():
    X, y = DIGITS
    uploads = {"a": stats_of(X[::2], y[::2], "full"), "b": stats_of(X[1::2], y[1::2], "pooled")}
    assert AutoHeadClassifier().fit_stats(uploads).choice_ == "shared"


def test_fit_gathers_less_where_full_moments_pass_the_limit(monkeypatch):
    monkeypatch.setattr("skghofl._stats.summary.MAX_BYTES", 100_000)
    head = AutoHeadClassifier().fit(*DIGITS)
    assert head.choice_ == head.partial_fit(*DIGITS).choice_ == "shared"


def test_classes_that_differ_only_in_spread_are_told_apart():
    y = np.arange(2000) % 2
    X = np.random.default_rng(0).normal(size=(2000, 6)) * (1 + 2 * y[:, None])
    assert cross_val_score(AutoHeadClassifier(), X, y).mean() > 0.93


@pytest.mark.parametrize("load", [load_iris, load_wine])
def test_a_small_table_keeps_its_accuracy_and_a_temperature_near_one(load):
    X, y = load(return_X_y=True)
    assert 1 <= AutoHeadClassifier().fit(X, y).temperature_ < 1.3
    assert cross_val_score(AutoHeadClassifier(), X, y).mean() > 0.96


def test_the_temperature_calibrates_digits():
    X, y = DIGITS

    def loss(head):
        return -cross_val_score(head, X, y, scoring="neg_log_loss").mean()

    assert loss(AutoHeadClassifier()) < 0.8 * loss(AutoHeadClassifier(temperature=1))
    assert loss(AutoHeadClassifier()) < 0.5 * loss(GaussianHeadClassifier())


@pytest.mark.parametrize("level", LEVELS)
def test_awkward_numbers_give_finite_probabilities(data, level):
    X, y = data
    head = AutoHeadClassifier(max_moments=level)
    wide = np.random.default_rng(0).normal(size=(60, 300))
    for rows in (np.c_[X, X[:, 0]], np.c_[X, np.ones(60)], wide, X * 1e-30):
        assert np.isfinite(head.fit(rows, y).predict_proba(rows)).all()
        assert np.isfinite(head.score_samples(rows)).all()
    assert_array_equal(head.fit(X + 1e8, y).predict(X + 1e8), head.fit(X, y).predict(X))


def test_a_columns_unit_costs_no_accuracy(data):
    X, y = data
    plain, scaled = (AutoHeadClassifier().fit(r, y).score(r, y) for r in (X, X * [1000, 1, 1, 1]))
    assert scaled >= plain - 0.04


def test_one_row_a_class_gives_the_nearest_mean(data):
    X, y = data
    with pytest.warns(SkghoflWarning, match="nearest class mean"):
        head = AutoHeadClassifier().fit(X[:3], y[:3])
    assert_array_equal(head.predict(X), np.linalg.norm(X[:, None] - X[:3], axis=2).argmin(1))
