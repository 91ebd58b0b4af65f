import numpy as np
import pytest
from numpy.testing import assert_allclose

from skghofl import (
    FedCOFClassifier,
    Federation,
    SkghoflWarning,
    collect_subset_means,
    dirichlet_clients,
    with_clients,
)
from skghofl._heads.gaussians.fedcof import MeansEstimate
from skghofl._stats.federation import uploads_of
from tests.helpers import check_all


def correlated(seed=0, n_rows=1200):
    """Classes that a nearest-mean rule confuses, because the noise is long in one direction."""
    rng = np.random.default_rng(seed)
    y = np.arange(n_rows) % 3
    return rng.normal(size=(n_rows, 6)) * [8, 1, 1, 1, 1, 1] + 3 * np.eye(6)[y + 1] + 3 * y[
        :, None
    ] * np.eye(6)[0], y


def test_passes_scikit_learn_checks():
    check_all(FedCOFClassifier())


def test_the_weights_follow_the_papers_formula(data):
    X, y = data
    clients = np.where(y == 2, 0, np.arange(60) // 14)  # one client alone has class 2
    gram = 60 * np.outer(X.mean(0), X.mean(0))
    for c in range(3):
        cells = [X[(y == c) & (clients == k)] for k in np.unique(clients[y == c])]
        gaps = [np.sqrt(len(cell)) * (cell.mean(0) - X[y == c].mean(0)) for cell in cells]
        spread = sum(np.outer(gap, gap) for gap in gaps) / max(len(cells) - 1, 1)
        gram += 19 * (spread + 0.1 * np.eye(4))
    expected = np.linalg.solve(gram, np.array([X[y == c].sum(0) for c in range(3)]).T).T
    head = FedCOFClassifier(gamma=0.1).fit(with_clients(X, clients), y)
    assert_allclose(
        head.coef_, expected / np.linalg.norm(expected, axis=1, keepdims=True), atol=1e-8
    )
    assert not head.intercept_.any()
    assert not hasattr(head, "predict_proba")


def test_the_covariance_estimate_is_unbiased():
    rng, truth = np.random.default_rng(0), np.array([[2.0, 0.8], [0.8, 1.0]])
    clients = np.repeat(range(3), [2, 8, 30])
    estimates = []
    for _ in range(600):
        X = with_clients(rng.multivariate_normal([5, -3], truth, 40), clients)
        federation = Federation.from_data(X, np.arange(40) % 2, moments="means")
        estimate = MeansEstimate.of(uploads_of(federation).summaries)
        estimates.append(estimate.scatter / estimate.weight)
    # Dividing by K in place of K - 1 would be off by a third, some ten standard errors.
    errors = np.std(estimates, axis=0) / np.sqrt(len(estimates))
    assert (np.abs(np.mean(estimates, axis=0) - truth) < 3 * errors).all()


def test_the_automatic_gamma_follows_the_unit_and_beats_no_covariance():
    X, y = correlated()
    X = with_clients(X, dirichlet_clients(y, 60, alpha=0.5))
    head, scaled = FedCOFClassifier().fit(X, y), FedCOFClassifier().fit(X / 1000, y)
    assert scaled.gamma_ == pytest.approx(head.gamma_ / 1e6)
    assert head.score(X, y) > FedCOFClassifier(gamma=1e9).fit(X, y).score(X, y) + 0.15


def test_clients_may_arrive_over_rounds_but_each_once(data):
    X, y = data
    X = with_clients(X, np.arange(60) // 10)
    federation = Federation.from_data(X, y, moments="means")
    head = FedCOFClassifier().partial_fit_stats(federation.without(4, 5))
    head.partial_fit_stats(federation["4"]).partial_fit_stats(federation.without(0, 1, 2, 3, 4))
    by_rows = FedCOFClassifier().partial_fit(X[:25], y[:25]).partial_fit(X[25:], y[25:])
    for other in (head, by_rows):
        assert_allclose(other.coef_, FedCOFClassifier().fit_stats(federation).coef_)
    with pytest.raises(ValueError, match="same upload"):
        head.partial_fit_stats(federation["4"])


def test_subset_means_stand_in_for_more_clients(tmp_path):
    X, y = correlated()
    upload = collect_subset_means(None, X, y, subsets=20, client="oslo")
    upload.save(tmp_path / "oslo")
    head = FedCOFClassifier().fit_stats(Federation.load(tmp_path / "oslo"))
    simulated = Federation.from_data(with_clients(X, "oslo"), y, moments="means", subsets=20)
    assert_allclose(head.coef_, FedCOFClassifier().fit_stats(simulated).coef_)
    with pytest.warns(SkghoflWarning, match="cannot estimate a covariance"):
        assert head.score(X, y) > FedCOFClassifier().fit(X, y).score(X, y) + 0.15
    with pytest.raises(ValueError, match="both hold an upload from oslo"):
        upload + collect_subset_means(None, X, y, subsets=2, client="oslo")


def test_a_sum_of_clients_is_refused(data):
    X, y = data
    with pytest.raises(ValueError, match="Federation"):
        FedCOFClassifier().fit_stats(Federation.from_data(with_clients(X, y), y).merged())


@pytest.mark.parametrize("gamma", ["auto", 0])
def test_far_more_features_than_means_give_finite_scores(gamma):
    X = with_clients(np.random.default_rng(0).normal(size=(20, 128)), np.arange(20) // 10)
    head = FedCOFClassifier(gamma).fit(X, np.arange(20) % 3)
    assert_allclose(np.linalg.norm(head.coef_, axis=1), 1)
