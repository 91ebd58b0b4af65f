import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics import roc_auc_score

from skghofl import AutoHeadClassifier, GaussianHeadClassifier, load_model, save_model
from tests.helpers import leads, stats_of

HEADS = [*map(GaussianHeadClassifier, ("lda", "qda", "nb")), AutoHeadClassifier(temperature=1)]


@pytest.mark.parametrize("head", HEADS)
def test_the_temperature_divides_the_likelihood_and_not_the_prior(data, head):
    priors = np.array([0.7, 0.2, 0.1])
    cold, warm = (clone(head).set_params(priors=priors, temperature=t).fit(*data) for t in (1, 4))
    expected = (cold.decision_function(data[0]) - np.log(priors)) / 4 + np.log(priors)
    assert_allclose(leads(warm.decision_function(data[0])), leads(expected))


def test_coefficients_include_the_temperature_and_the_correction(data):
    X, y = data[0][5:], data[1][5:]
    head = GaussianHeadClassifier(temperature=3, debias=True).fit(X, y)
    assert_allclose(X @ head.coef_.T + head.intercept_, head.decision_function(X))


@pytest.mark.parametrize("head", HEADS)
def test_a_site_applies_its_own_priors_to_an_opened_model(data, head, tmp_path):
    X, y = data
    save_model(clone(head).fit(X, y), tmp_path / "m")
    model = load_model(tmp_path / "m")
    before = model.predict_proba(X)
    own = model.with_priors(stats_of(X[y > 0], y[y > 0]))
    refitted = clone(head).set_params(priors=[0.5, 20.5, 20.5]).fit(X, y)
    save_model(own, tmp_path / "own")
    assert_allclose(load_model(tmp_path / "own").predict_proba(X), refitted.predict_proba(X))
    assert_array_equal(model.predict_proba(X), before)
    with pytest.raises(ValueError, match="have '3'"):
        model.with_priors(stats_of(X, y + 1))


@pytest.mark.parametrize("head", HEADS)
def test_rows_of_an_unknown_class_and_outliers_are_less_typical(head):
    y = np.arange(1000) % 5
    X = np.random.default_rng(0).normal(size=(1000, 10)) + 5 * np.eye(10)[y]
    fitted = clone(head).fit(X[y < 4], y[y < 4])
    scores = fitted.score_samples(X)
    assert roc_auc_score(y < 4, scores) > 0.95
    far_off_the_class_means = X[y < 4] + 30 * np.eye(10)[9]
    assert fitted.score_samples(far_off_the_class_means).max() < scores[y < 4].min()


def test_typicality_is_the_relative_mahalanobis_distance(data):
    X, y = data
    stats = stats_of(X, y)
    within = stats.covariance()

    def distances(centre, covariance):
        return np.einsum("ij,ij->i", X - centre, np.linalg.solve(covariance, (X - centre).T).T)

    nearest = np.min([distances(mean, within) for mean in stats.means], axis=0)
    expected = distances(X.mean(0), within + np.cov(stats.means.T, bias=True)) - nearest
    assert_allclose(GaussianHeadClassifier(alpha=0).fit(X, y).score_samples(X), expected, atol=1e-7)


@pytest.mark.parametrize("params", [{"temperature": 0}, {"temperature": "auto"}, {"debias": 1}])
def test_bad_parameters_are_named(data, params):
    with pytest.raises(ValueError, match=next(iter(params))):
        GaussianHeadClassifier(**params).fit(*data)
