"""The ways to name one encoder."""

import shutil

import pytest
import timm
from numpy.testing import assert_array_equal
from sklearn.pipeline import make_pipeline

from skghofl import (
    GaussianHeadClassifier,
    TimmEmbedder,
    collect_stats,
    fit_from_stats,
    load_model,
    save_model,
)
from tests.helpers import TINY, picture


@pytest.fixture
def offline(monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError("there is no network")

    monkeypatch.setattr("timm.models._hub.hf_hub_download", refuse)


def model_folder(folder, weights, **changes):
    network = timm.create_model(TINY, checkpoint_path=weights, pretrained_cfg_overlay=changes)
    timm.models._hub.save_for_hf(network, folder, safe_serialization=True)
    return folder


def test_every_name_is_one_encoder_with_no_network(offline, embedder, weights, site, tmp_path):
    folder = model_folder(tmp_path / "copy", weights)
    expected = embedder.transform([picture()])
    total = collect_stats(embedder, site[0])
    for name, local in [
        (f"timm/{TINY}", weights),
        (f"hf-hub:timm/{TINY}", weights),
        (f"local-dir:{folder}", None),
        (str(folder), None),
        ("test_resnet", folder),
    ]:
        other = TimmEmbedder(name, weights=local, device="cpu")
        assert_array_equal(other.transform([picture()]), expected)
        total += collect_stats(other, site[0])
    model = fit_from_stats(make_pipeline(embedder, GaussianHeadClassifier()), total)
    save_model(model, tmp_path / "model")
    assert load_model(tmp_path / "model").predict(site[1]).tolist() == site[2]


def test_sites_that_name_the_encoder_differently_make_one_model(offline, cli, weights, site):
    for client, name in {"a": TINY, "b": f"hf-hub:timm/{TINY}"}.items():
        flags = ["--encoder", name, "--weights", weights, "--client", client]
        cli("stats", site[0], *flags, "-o", client)
    assert (
        "hf-hub" not in cli("fit", "a", "b", "--keep", "b", "-o", "model").partition("Warning")[2]
    )
    assert "100.0%" in cli("predict", "model", site[0], "--weights", weights, "-o", "p.csv")


@pytest.mark.parametrize("name", ["local-dir:own", "someone/own", "hf-hub:someone/own"])
def test_a_folder_with_its_own_configuration_reopens(offline, cli, weights, site, tmp_path, name):
    model_folder(tmp_path / "own", weights, tag="tuned", crop_pct=0.5)
    local = [] if name.startswith("local-dir:") else ["--weights", "own"]
    cli("stats", site[0], "--encoder", name, *local, "-o", "s")
    cli("fit", "s", "-o", "model")
    shutil.move("own", "moved")
    assert "--weights" in cli("predict", "model", site[0], "-o", "p.csv", status=1)
    assert "100.0%" in cli("predict", "model", site[0], "--weights", "moved", "-o", "p.csv")


def test_a_saved_model_finds_its_folder_again(offline, weights, site, tmp_path):
    folder = model_folder(tmp_path / "own", weights, tag="tuned", crop_pct=0.5)
    model = make_pipeline(TimmEmbedder(f"local-dir:{folder}"), GaussianHeadClassifier())
    save_model(model.fit(*site[1:]), tmp_path / "model")
    assert load_model(tmp_path / "model").predict(site[1]).tolist() == site[2]
    with pytest.raises(ValueError, match=r"holds weights of test_resnet\.tuned, not resnet18"):
        TimmEmbedder("resnet18", weights=folder).transform([picture()])
