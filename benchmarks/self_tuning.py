"""The tables of accuracy.py that judge the automatic choices."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from sklearn.base import clone
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from tables import Split, load, markdown

from skghofl import AutoHeadClassifier, FeatureMap, GaussianHeadClassifier, collect_stats

ALPHAS = (1e-4, 1e-3, 0.003, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1)
ROWS_A_CLASS = (5, 20, 100, None)
MAPPED = {
    "FeatureMap, AutoHead, full": make_pipeline(FeatureMap(), AutoHeadClassifier()),
    "FeatureMap, AutoHead, pooled": make_pipeline(
        FeatureMap(), AutoHeadClassifier(max_moments="pooled")
    ),
}


def calibration_error(probabilities: np.ndarray, right: np.ndarray, n_bins: int = 15) -> float:
    confidence = probabilities.max(1)
    bins = np.minimum((confidence * n_bins).astype(int), n_bins - 1)
    return float(np.abs(np.bincount(bins, confidence - right)).sum() / len(right))


def thinned(train: Split, limits: dict, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """At most so many random rows of each class that has a limit."""
    order = np.random.default_rng(seed).permutation(len(train.y))
    kept = [order[train.y[order] == label][: limits.get(label)] for label in np.unique(train.y)]
    return train.X[np.concatenate(kept)], train.y[np.concatenate(kept)]


def automatic_table(files: Sequence[Path]) -> str:
    models = {
        **MAPPED,
        "AutoHead": AutoHeadClassifier(),
        "AutoHead, pooled": AutoHeadClassifier(max_moments="pooled"),
        "LDA": GaussianHeadClassifier(),
    }
    rows = defaultdict(list)
    for train, test in map(load, files):
        for name, model in models.items():
            fitted = clone(model).fit(train.X, train.y)
            probabilities = fitted.predict_proba(test.X)
            right = fitted.classes_[probabilities.argmax(1)] == test.y
            error = calibration_error(probabilities, right)
            rows[name] += [f"{100 * right.mean():.2f}", f"{error:.3f}"]
    return markdown(
        "Accuracy, and the expected calibration error in 15 bins.",
        ["Model", *(title for path in files for title in (path.stem, "error"))],
        ([name, *cells] for name, cells in rows.items()),
    )


def alpha_table(files: Sequence[Path], seeds: int = 3) -> str:
    losses = defaultdict(list)
    for path in files:
        train, test = load(path)
        for limit in ROWS_A_CLASS:
            draws = []
            for seed in range(1 if limit is None else seeds):
                stats = collect_stats(
                    None, *thinned(train, dict.fromkeys(train.y, limit), seed), exact=True
                )
                auto, *fixed = (
                    GaussianHeadClassifier(alpha=alpha).fit_stats(stats).score(test.X, test.y)
                    for alpha in ("auto", *ALPHAS)
                )
                draws.append(100 * (max(auto, *fixed) - auto))
            losses[path.stem].append(np.mean(draws))
    every = np.ravel(list(losses.values()))
    return markdown(
        f"Points that LDA's automatic alpha loses against the best on the test rows, over {seeds} "
        f"draws. The mean is {every.mean():.2f} and the worst {every.max():.2f}.",
        ["Rows a class", *(str(limit or "all") for limit in ROWS_A_CLASS)],
        ([name, *(f"{loss:.2f}" for loss in own)] for name, own in losses.items()),
    )


def unusual_classes_table(files: Sequence[Path]) -> str:
    """Every fourth class is cut to five rows, or left out."""
    heads = {
        "LDA": GaussianHeadClassifier(priors="uniform"),
        "LDA, debiased": GaussianHeadClassifier(priors="uniform", debias=True),
        "AutoHead, pooled": AutoHeadClassifier(priors="uniform", max_moments="pooled"),
    }
    rows = defaultdict(list)
    for train, test in map(load, files):
        unusual = np.unique(train.y)[1::4]
        is_unusual = np.isin(test.y, unusual)
        for name, head in heads.items():
            head.fit(*thinned(train, dict.fromkeys(unusual, 5), 0))
            right = head.predict(test.X) == test.y
            recalls = f"{100 * right[is_unusual].mean():.0f} / {100 * right.mean():.0f}"
            rows[f"{name}: accuracy on five-row classes / on all"].append(recalls)
        head = AutoHeadClassifier(max_moments="pooled")
        head.fit(*thinned(train, dict.fromkeys(unusual, 0), 0))
        area = roc_auc_score(~is_unusual, head.score_samples(test.X))
        rows["score_samples: AUROC for classes left out"].append(f"{area:.2f}")
    return markdown(
        "Every fourth class is cut to five rows, or left out; priors are uniform.",
        ["", *(path.stem for path in files)],
        ([name, *cells] for name, cells in rows.items()),
    )
