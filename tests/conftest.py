import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from typer.testing import CliRunner

from skghofl import TimmEmbedder
from skghofl._cli.app import app
from tests.helpers import TINY, write_images, write_weights

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def same_on_every_cpu(monkeypatch):
    monkeypatch.setattr("skghofl._features.networks.image_encoder.has_bfloat16", lambda: False)


@pytest.fixture
def data():
    y = np.arange(60) % 3
    return np.random.default_rng(0).normal(size=(60, 4)) + y[:, None], y


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    return write_weights(tmp_path_factory.mktemp("weights") / "tiny.safetensors")


@pytest.fixture
def embedder(weights):
    return TimmEmbedder(TINY, weights=weights, device="cpu")


@pytest.fixture
def site(tmp_path):
    """A folder of class folders, with its images' paths and labels."""
    return tmp_path / "site", *write_images(tmp_path / "site")


@pytest.fixture(scope="session")
def real_data():
    if "SKGHOFL_DATA" not in os.environ:
        pytest.skip("SKGHOFL_DATA does not name the folder of real data")
    return Path(os.environ["SKGHOFL_DATA"]).resolve()


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Run a command in a scratch folder and return its output, on one line."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")

    def run(*args, status=0):
        result = CliRunner().invoke(app, [str(arg) for arg in args], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return " ".join(result.output.split())

    return run
