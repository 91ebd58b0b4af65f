import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer
from torchvision import transforms

from skghofl import (
    Federation,
    GaussianHeadClassifier,
    SkghoflWarning,
    TimmEmbedder,
    collect_stats,
    fit_from_stats,
    load_model,
    save_model,
)
from skghofl._io import container
from tests.helpers import TINY, stats_of, write_weights


@pytest.fixture
def path(tmp_path):
    return tmp_path / "study.model"


@pytest.mark.parametrize("kind", ["lda", "qda", "nb"])
def test_fitting_from_uploads_equals_fitting_on_images(embedder, site, path, kind):
    _, paths, labels = site
    pipe = make_pipeline(embedder, GaussianHeadClassifier(kind))
    federation = Federation(
        collect_stats(embedder, paths[i::2], labels[i::2], client=i, moments="full", exact=True)
        for i in (0, 1)
    )
    save_model(fit_from_stats(clone(pipe), federation), path)
    expected = pipe.fit(paths, labels).decision_function(paths)
    assert_allclose(load_model(path).decision_function(paths), expected, rtol=1e-3)


@pytest.mark.parametrize("kind", ["lda", "qda", "nb"])
@pytest.mark.parametrize("labels", [[0, 1, 2], ["a", "é", "=1"], [True, False, True]])
def test_a_head_survives_its_file_exactly(data, path, kind, labels):
    X, y = pd.DataFrame(data[0], columns=list("abcd")), np.array(labels)[data[1]]
    priors = {label: 1 + i for i, label in enumerate(labels)}
    head = GaussianHeadClassifier(kind, alpha=np.float32(0.25), priors=priors).fit(X, y)
    save_model(head, path)
    loaded = load_model(path)
    assert_array_equal(loaded.predict_proba(X), head.predict_proba(X))
    assert_array_equal(loaded.predict(X), head.predict(X), strict=True)
    assert (loaded.alpha_, loaded.feature_names_in_.tolist()) == (0.25, list("abcd"))
    assert_allclose(clone(loaded).fit(X, y).predict_proba(X), head.predict_proba(X))


def test_a_model_file_holds_no_upload(data, path):
    save_model(GaussianHeadClassifier().fit_stats(stats_of(*data, client="oslo")), path)
    assert b"oslo" not in path.read_bytes()
    assert {key.split(".")[-1] for key in load_file(path) if "typicality" not in key} == {
        "centre",
        "weights",
        "bias",
        "priors_",
    }
    with pytest.raises(ValueError, match="holds no statistics"):
        load_model(path).partial_fit(*data)


def test_a_model_refuses_other_weights(site, path, tmp_path):
    _, paths, labels = site
    weights = write_weights(tmp_path / "w.safetensors")
    pipe = make_pipeline(TimmEmbedder(TINY, weights=weights), GaussianHeadClassifier())
    save_model(pipe.fit(paths, labels), path)
    write_weights(weights, seed=1)
    with pytest.raises(ValueError, match="made with weights sha256"):
        load_model(path).predict(paths)
    with pytest.raises(ValueError, match="made with weights sha256"):
        load_model(path, weights=weights)
    with pytest.raises(ValueError, match="made with weights sha256"):
        pickle.loads(pickle.dumps(pipe)).predict(paths)
    same = write_weights(tmp_path / "same.safetensors")
    assert load_model(path, weights=same).predict(paths).tolist() == labels


def test_an_own_module_is_handed_in_again(site, path):
    _, paths, labels = site
    module = torch.nn.Flatten()
    resize = transforms.Compose([transforms.Resize((2, 2)), transforms.ToTensor()])
    pipe = make_pipeline(TimmEmbedder(module, preprocess=resize), GaussianHeadClassifier())
    save_model(pipe.fit(paths, labels), path)
    with pytest.raises(ValueError, match="encoder=module"):
        load_model(path).predict(paths)
    assert load_model(path, encoder=module, preprocess=resize).score(paths, labels) == 1
    with pytest.raises(ValueError, match="preprocessing"):
        load_model(path, encoder=module, preprocess=lambda image: resize(image) * 2)


def test_the_command_fits_uploads_of_an_own_module_without_it(cli, site):
    _, paths, labels = site
    own = {"preprocess": transforms.Compose([transforms.Resize((2, 2)), transforms.ToTensor()])}
    collect_stats(TimmEmbedder(torch.nn.Flatten(), **own), paths, labels).save("s")
    cli("fit", "s", "-o", "m")
    assert load_model("m", encoder=torch.nn.Flatten(), **own).score(paths, labels) == 1


def test_a_fitted_embedder_is_not_saved_with_another_encoders_head(embedder, site, path):
    head = GaussianHeadClassifier().fit_stats(collect_stats(embedder, site[0]))
    other = clone(embedder).set_params(resize="pad").fit(site[1])
    with pytest.raises(ValueError, match="made with resize checkpoint"):
        save_model(make_pipeline(other, head), path)


def test_a_model_of_flat_pixel_rows_keeps_their_shape(embedder, path):
    X, y = np.random.default_rng(0).uniform(0, 16, (12, 64)), np.arange(12) % 2
    embedder.set_params(image_shape=(8, 8), pixel_range=(0, 16))
    pipe = make_pipeline(embedder, GaussianHeadClassifier()).fit(X, y)
    save_model(pipe, path)
    assert_allclose(load_model(path).predict_proba(X), pipe.predict_proba(X))


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([TimmEmbedder("resnet50.a1_in1k")], "encoder test_resnet.* but this .* encoder resnet50"),
        ([TimmEmbedder(TINY, resize="pad")], "resize checkpoint"),
        ([TimmEmbedder(TINY), Normalizer()], "did not run Normalizer"),
    ],
)
def test_steps_that_the_sites_did_not_run_are_refused(embedder, site, path, steps, message):
    stats = collect_stats(embedder, site[0])
    with pytest.raises(ValueError, match=message):
        fit_from_stats(make_pipeline(*steps, GaussianHeadClassifier()), stats)
    with pytest.raises(ValueError, match=f"{message}|no Normalizer"):
        save_model(make_pipeline(*steps, GaussianHeadClassifier().fit_stats(stats)), path)


def test_a_step_that_the_sites_ran_must_be_in_the_model(embedder, site):
    _, paths, labels = site
    stats = collect_stats(make_pipeline(embedder, Normalizer()), paths, labels)
    with pytest.raises(ValueError, match="sites transformed their rows by 'Normalizer"):
        fit_from_stats(make_pipeline(embedder, GaussianHeadClassifier()), stats)
    pipe = fit_from_stats(make_pipeline(embedder, Normalizer(), GaussianHeadClassifier()), stats)
    assert pipe.score(paths, labels) == 1


def test_statistics_of_bare_rows_are_checked_as_far_as_they_can_be(embedder, site, data):
    _, paths, labels = site
    pipe = make_pipeline(embedder, GaussianHeadClassifier())
    with pytest.warns(SkghoflWarning, match="cannot be checked"):
        fit_from_stats(pipe, stats_of(embedder.transform(paths), labels))
    assert pipe.score(paths, labels) == 1
    with pytest.raises(ValueError, match="width of 4"):
        fit_from_stats(pipe, stats_of(*data))


def test_a_foreign_classifier_cannot_be_fitted_from_statistics(data):
    with pytest.raises(ValueError, match="not built from statistics"):
        fit_from_stats(LogisticRegression(), stats_of(*data))


def test_a_file_cannot_name_a_class_to_run(path):
    step = {"name": "x", "class": "os.system", "state": {"params": {}}}
    container.write_file(path, "model", {"version": 1, "pipeline": False, "steps": [step]})
    with pytest.raises(ValueError, match="newer format"):
        load_model(path)
