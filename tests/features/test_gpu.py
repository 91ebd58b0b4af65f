"""A GPU must agree with the CPU. Each test also runs on the CPU, so only the device is new."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

from skghofl import GaussianHeadClassifier, collect_stats, fit_from_stats, load_model, save_model
from tests.helpers import DEVICES

pytestmark = pytest.mark.parametrize("device", DEVICES)


# CUDA's float32 convolutions round to TensorFloat-32, which has the digits of float16.
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 0.01), ("float16", 0.02)])
def test_embeddings_agree_with_the_cpu(embedder, site, device, precision, tolerance):
    expected = embedder.transform(site[1])
    rows = clone(embedder).set_params(device=device, precision=precision).transform(site[1])
    errors = np.linalg.norm(rows - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < tolerance


def test_sites_on_different_devices_merge_into_a_portable_model(embedder, site, device, tmp_path):
    _, paths, labels = site
    on_device = clone(embedder).set_params(device=device)
    total = collect_stats(embedder, paths[::2], labels[::2], exact=True)
    total += collect_stats(on_device, paths[1::2], labels[1::2], exact=True)
    model = fit_from_stats(make_pipeline(on_device, GaussianHeadClassifier()), total)
    save_model(model, tmp_path / "m")
    assert load_model(tmp_path / "m", device="cpu").predict(paths).tolist() == labels
