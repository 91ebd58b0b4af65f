"""Measure what noise costs a regression, and several labels a row, with noise added once."""

import argparse
import os
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score
from tables import markdown

from skghofl import (
    ClassStatistics,
    MultiLabelHeadClassifier,
    RidgeHeadRegressor,
    add_noise,
    collect_stats,
)

DELTA, N_ROWS = 1e-5, 20_000
Case = tuple[ClassStatistics, ClassStatistics, Callable[[ClassStatistics], float]]


def regression() -> Case:
    """Five features in a ball of radius 1, and a target between -1 and 1."""
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (N_ROWS, 5)) / np.sqrt(5)
    y = (X @ [0.5, -0.3, 0.2, 0, 0.4] + rng.normal(0, 0.1, N_ROWS)).clip(-1, 1)
    exact = collect_stats(None, X, y, task="regression", exact=True)
    slopes = RidgeHeadRegressor(alpha=0).fit_stats(exact).coef_

    def error(stats: ClassStatistics) -> float:
        return np.abs(RidgeHeadRegressor(alpha=0).fit_stats(stats).coef_ - slopes).max()

    bounded = collect_stats(None, X, y, task="regression", target_range=(-1, 1), max_norm=1)
    return exact, bounded, error


def emotions(path: Path) -> Case:
    with np.load(path) as arrays:
        X, Y, is_train = arrays["X"].astype(float), arrays["Y"], arrays["train"].astype(bool)
    X /= np.linalg.norm(X, axis=1, keepdims=True)

    def auroc(stats: ClassStatistics) -> float:
        scores = MultiLabelHeadClassifier().fit_stats(stats).decision_function(X[~is_train])
        return roc_auc_score(Y[~is_train], scores)

    rows = X[is_train], Y[is_train]
    exact = collect_stats(None, *rows, task="multilabel", exact=True)
    return exact, collect_stats(None, *rows, task="multilabel", max_norm=1), auroc


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=os.environ.get("SKGHOFL_DATA"))
    parser.add_argument("--epsilons", type=float, nargs="+", default=[1, 4, 8])
    parser.add_argument("--draws", type=int, default=2, help="times 25 for the regression")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", ".*no standard errors")
    cases = {"Regression: the greatest error of a coefficient": (regression(), 25 * args.draws)}
    if args.folder and (path := args.folder / "goemotions.npz").exists():
        cases["GoEmotions: the mean AUROC of 28 labels"] = emotions(path), args.draws
    rows = []
    for name, ((exact, bounded, score), n_draws) in cases.items():
        scores = [
            np.mean([score(add_noise(bounded, epsilon=e, delta=DELTA)) for _ in range(n_draws)])
            for e in args.epsilons
        ]
        rows.append([name, *(f"{value:.3f}" for value in (*scores, score(exact)))])
    header = ["ε", *(f"{epsilon:g}" for epsilon in args.epsilons), "no noise"]
    print(markdown(f"{N_ROWS:,} training rows, at δ = {DELTA:g}.", header, rows))


if __name__ == "__main__":
    main()
