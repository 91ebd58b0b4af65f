"""A user's own head is saved, opened and exported as numbers."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import softmax
from scipy.stats import multivariate_normal
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

from skghofl import BaseHead, FeatureMap, evaluate, load_model, save_model, to_torch
from skghofl._heads.registry import HEADS


class NearestMean(BaseHead):
    moments = "means"
    probabilistic = False

    def build(self, stats):
        return stats.means, -0.5 * np.square(stats.means).sum(1)


class PlainQDA(BaseHead):
    moments = "full"

    def build(self, stats):
        precisions = np.linalg.inv(stats.covariance("full"))
        coef = np.einsum("cij,cj->ci", precisions, stats.means)
        intercept = np.linalg.slogdet(precisions)[1] - (coef * stats.means).sum(1)
        return coef, intercept / 2, -precisions / 2


class ByFunction(BaseHead):
    def build(self, stats):
        return lambda rows: rows @ stats.means.T


class Overruling(NearestMean):
    def predict(self, X):
        return np.zeros(len(X))


def test_a_quadratic_head_gives_the_gaussian_densities(data):
    X, y = data
    densities = [
        multivariate_normal(X[y == c].mean(0), np.cov(X[y == c].T)).logpdf(X) for c in range(3)
    ]
    assert_allclose(PlainQDA().fit(X, y).predict_proba(X), softmax(densities, axis=0).T)


@pytest.mark.parametrize("head", [NearestMean, PlainQDA])
def test_it_is_saved_opened_and_exported(cli, data, head):
    X, y = data
    model = make_pipeline(FeatureMap(power=0.5), head()).fit(X, y)
    save_model(model, "model")
    opened, expected = load_model("model"), model.decision_function(X)
    assert not isinstance(opened[-1], head)
    assert_allclose(opened.decision_function(X), expected)
    assert hasattr(opened, "predict_proba") == head.probabilistic
    for each in (model, opened):
        assert_allclose(to_torch(each)(torch.tensor(X).float()).numpy(), expected, atol=1e-3)
    both = evaluate(model, X, y, client="oslo") + evaluate(opened, X, y, client="lima")
    assert len(both.models) == 1

    np.savez("rows.npz", X=X, y=y)
    assert f"{model.score(X, y):.1%}" in cli("predict", "model", "rows.npz", "-o", "out.csv")
    assert head.__name__ in cli("inspect", "model")
    with pytest.raises(ValueError, match=f"a saved {head.__name__}, without its code"):
        opened.fit(X, y)
    pytest.importorskip("onnxruntime")
    assert "model's own scores" in cli("export", "model", "-o", "model.onnx")


def test_code_is_never_stored(data, tmp_path):
    with pytest.raises(ValueError, match="no ByFunction, whose build returns a function"):
        save_model(ByFunction().fit(*data), tmp_path / "model")
    with pytest.raises(ValueError, match="no ByFunction, whose build returns a function"):
        to_torch(ByFunction().fit(*data))
    with pytest.raises(ValueError, match="no Overruling, which has its own way to predict"):
        save_model(Overruling().fit(*data), tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", HEADS)
def test_parameters_are_checked_before_any_statistics_are_gathered(data, name, monkeypatch):
    monkeypatch.delattr("skghofl._stats.moments.Scatters.add_rows")
    head = clone(HEADS[name])
    wrong = next(key for key in ("alpha", "gamma", "temperature") if key in head.get_params())
    with pytest.raises(ValueError, match=f"{wrong} must be a number"):
        head.set_params(**{wrong: -1}).fit(*data)
