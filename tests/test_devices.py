"""Estimators agree on every device. torch.device("cpu") runs the GPU's code without one."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.base import clone

from skghofl import AutoHeadClassifier, GaussianHeadClassifier, OTAligner, load_model, save_model
from skghofl._stats import moments
from tests.helpers import DEVICES, LEVELS, assert_same_stats, shifted_sites, stats_of

pytestmark = pytest.mark.parametrize("device", [torch.device("cpu"), *DEVICES[1:]], ids=str)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("block", [2**26, 50])
def test_accumulation(data, device, level, block, monkeypatch):
    monkeypatch.setattr(moments, "_DEVICE_VALUES", block)
    X, y = np.c_[data[0] + 1e6, np.full(60, 0.1)], data[1]
    weights = np.arange(60) % 4
    found = stats_of(X, y, level, weights, device=device)
    assert_same_stats(found, stats_of(X, y, level, weights))
    assert (found.means[:, -1] == 0.1).all()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-8), ("float32", 1e-2)])
@pytest.mark.parametrize("head", [GaussianHeadClassifier("qda"), AutoHeadClassifier()], ids=repr)
def test_heads(device, head, dtype, tolerance, tmp_path):
    y = np.arange(1500) % 3
    X = np.random.default_rng(0).normal(y[:, None] / 4, 1 + y[:, None], (1500, 130)).astype(dtype)
    expected = clone(head).fit(X, y).decision_function(X)
    fitted = clone(head).set_params(device=device).fit(X, y)
    assert_allclose(fitted.decision_function(X), expected, atol=tolerance)
    save_model(fitted, tmp_path / "m")
    unpickled = pickle.loads(pickle.dumps(fitted)).set_params(device="cpu")
    for portable in (load_model(tmp_path / "m"), unpickled):
        assert_allclose(portable.decision_function(X), expected, atol=tolerance)


@pytest.mark.parametrize("method", ["marginal", "site-effect"])
def test_alignment(device, method):
    X, y = shifted_sites()
    aligned, expected = (
        OTAligner(1, method=method, device=each).fit_transform(X, y) for each in (device, "cpu")
    )
    assert_allclose(aligned, expected, atol=1e-6)
