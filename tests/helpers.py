import csv
import warnings

import numpy as np
import pytest
import timm
import torch
from huggingface_hub import hf_hub_download
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from safetensors.torch import save_file
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.pipeline import Pipeline
from sklearn.utils import estimator_checks

from skghofl import (
    FisherMixClassifier,
    OTAligner,
    StatsAccumulator,
    TimmEmbedder,
    domain_label_skew,
    with_clients,
)

TINY = "test_resnet.r160_in1k"
COLOURS = {"blue": (30, 40, 200), "green": (30, 190, 40), "red": (200, 30, 30)}
LEVELS = ["means", "diag", "pooled", "full"]
needs_qda_solvers = pytest.mark.skipif(
    not hasattr(QuadraticDiscriminantAnalysis(), "solver"), reason="the peer needs scikit-learn 1.8"
)


def _gpu(device, present):
    skip = pytest.mark.skipif(not present, reason=f"there is no {device} device")
    return pytest.param(device, marks=[pytest.mark.gpu, skip])


DEVICES = [
    "cpu",
    _gpu("cuda", torch.cuda.is_available()),
    _gpu("mps", torch.backends.mps.is_available()),
]


def downloaded(repository):
    try:
        hf_hub_download(repository, "model.safetensors")
    except OSError:
        pytest.skip(f"{repository} cannot be downloaded")
    return repository


def stats_of(X, y, moments="pooled", weights=None, **params):
    return StatsAccumulator(moments, **params).fit(X, y, weights).stats_


def leads(scores):
    """Each class's score over the first's, which no offset of a row changes."""
    return scores - scores[:, :1]


def assert_same_stats(ours, theirs, tolerance=1e-9):
    assert ours.moments == theirs.moments
    assert_array_equal(ours.classes, theirs.classes)
    pairs = [(ours.counts, theirs.counts), (ours.means, theirs.means)]
    for kind in LEVELS[1 : LEVELS.index(ours.moments) + 1]:
        pairs.append((ours.covariance(kind), theirs.covariance(kind)))
    for one, other in pairs:
        assert_allclose(one, other, rtol=tolerance, atol=tolerance)


def write_weights(path, name=TINY, seed=0):
    """Seeded random weights for a real timm architecture, so that no download is needed."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        save_file(timm.create_model(name).state_dict(), path)
    return path


def picture(seed=0, size=(48, 32), colour=(120, 120, 120)):
    noise = np.random.default_rng(seed).integers(-30, 30, (size[1], size[0], 3))
    return Image.fromarray((noise + colour).astype(np.uint8))


def write_images(folder, per_class=4, seed=0):
    paths, labels = [], []
    for label, colour in COLOURS.items():
        (folder / label).mkdir(parents=True)
        for number in range(per_class):
            paths.append(folder / label / f"{number}.png")
            picture((seed, len(paths)), colour=colour).save(paths[-1])
            labels.append(label)
    return paths, labels


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def check_all(estimator):
    """Run check_estimator, and the checks of names and output types that it leaves out."""
    name = type(estimator).__name__
    extra = [estimator_checks.check_dataframe_column_names_consistency]
    if hasattr(estimator, "transform"):
        extra += [
            estimator_checks.check_set_output_transform,
            estimator_checks.check_set_output_transform_pandas,
            estimator_checks.check_global_output_transform_pandas,
            estimator_checks.check_transformer_get_feature_names_out,
            estimator_checks.check_transformer_get_feature_names_out_pandas,
            estimator_checks.check_get_feature_names_out_error,
        ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        results = estimator_checks.check_estimator(estimator, on_fail=None)
        for check in extra:
            check(name, estimator)
    failed = [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"]
    assert not failed, failed
    assert sum(result["status"] == "passed" for result in results) >= 40


def shifted_sites():
    """Three classes at three clients of different sizes, each with its own affine distortion."""
    rng = np.random.default_rng(0)
    y = np.arange(360) % 3
    X = rng.normal(size=(360, 4)) + 2 * np.eye(4)[y]
    clients = np.repeat(["lima", "oslo", "pune"], [90, 120, 150])
    for name in np.unique(clients):
        distortion = np.eye(4) + 0.15 * rng.normal(size=(4, 4))
        X[clients == name] = X[clients == name] @ distortion + 2 * rng.normal(size=4)
    return with_clients(X, clients), y


def design_card_search(embedder, images, labels, folder):
    """Search from an empty cache, and count the images that reach the network in any process."""
    log = folder / "embedded"

    class Counting(TimmEmbedder):
        def _prepare(self, item):
            with open(log, "a") as file:
                file.write(".")
            return super()._prepare(item)

    embed = Counting(**embedder.get_params() | {"cache": folder / "cache"})
    pipe = Pipeline([("embed", embed), ("aligner", OTAligner()), ("clf", FisherMixClassifier())])
    grid = {"aligner__tau": [0, 0.4], "clf__alpha": [0.05, 0.3], "clf__tau": [0.75, 1.0]}
    folds = StratifiedKFold(3, shuffle=True, random_state=0)
    search = GridSearchCV(pipe, grid, scoring="accuracy", n_jobs=2, cv=folds, error_score="raise")
    return search.fit(images, labels), len(log.read_text())


def sites_with(shift, *, skew=None, n_sites=4, n_classes=5, n_features=12, per_cell=40, seed=0):
    """Training and test rows of sites that are offset by ``shift``; only the former are skewed."""
    rng = np.random.default_rng(seed)
    classes, offsets = (rng.normal(size=(n, n_features)) for n in (n_classes, n_sites))
    sites, y = np.indices((n_sites, n_classes, per_cell))[:2].reshape(2, -1)
    train, test = (
        with_clients(
            0.8 * classes[y] + shift * offsets[sites] + rng.normal(size=(len(y), n_features)), sites
        )
        for _ in range(2)
    )
    kept = slice(None) if skew is None else domain_label_skew(y, sites, alpha=skew)
    return train[kept], y[kept], test, y


def calibration_error(probabilities, truth):
    confidence, right = probabilities.max(1), probabilities.argmax(1) == truth
    bins = np.minimum((confidence * 15).astype(int), 14)
    return np.abs(np.bincount(bins, confidence - right)).sum() / len(truth)
