"""The one-shot baselines that the papers compare with, as far as they are made from statistics.

Each is a head like the others, with ``fit``, ``fit_stats``, model files and export.
"""

import numpy as np
from numpy.typing import ArrayLike
from sklearn.preprocessing import normalize

from skghofl._base.params import check_number
from skghofl._base.types import FloatArray
from skghofl._heads.base import BaseHead
from skghofl._stats.statistics import ClassStatistics

__all__ = ["AFL", "Fed3R", "FedCGS", "FedNCM"]


class FedNCM(BaseHead):
    """Score a row by its product with each class's mean, scaled to unit length."""

    moments, probabilistic = "means", False

    def build(self, stats: ClassStatistics) -> tuple[FloatArray, ArrayLike]:
        return normalize(stats.means), 0


class Fed3R(BaseHead):
    """Ridge regression onto one-hot labels, with each class's weights at unit length.

    Parameters
    ----------
    penalty : float, default=0.01
        What is added to the diagonal of the rows' sum of outer products.
    """

    probabilistic = False

    def __init__(self, penalty: float = 0.01) -> None:
        self.penalty = penalty

    def build(self, stats: ClassStatistics) -> tuple[FloatArray, ArrayLike]:
        check_number("penalty", self.penalty)
        return normalize(_ridge_regression(stats, self.penalty)), 0


class AFL(BaseHead):
    """Plain least squares onto one-hot labels."""

    probabilistic = False

    def build(self, stats: ClassStatistics) -> tuple[FloatArray, ArrayLike]:
        return _ridge_regression(stats, 0), 0


class FedCGS(BaseHead):
    """LDA with the total covariance in place of the within-class one."""

    def build(self, stats: ClassStatistics) -> tuple[FloatArray, ArrayLike]:
        weights = stats.means @ np.linalg.pinv(stats.covariance("total"), hermitian=True)
        return weights, np.log(stats.counts) - 0.5 * (weights * stats.means).sum(1)


def _ridge_regression(stats: ClassStatistics, penalty: float) -> FloatArray:
    """From the raw sums Σxxᵀ, and Σx of each class."""
    n_rows, sums = stats.counts.sum(), stats.counts[:, None] * stats.means
    scatter = max(n_rows - 1, 1) * stats.covariance("total")
    gram = scatter + np.outer(sums.sum(0), sums.sum(0)) / n_rows
    return sums @ np.linalg.pinv(gram + penalty * np.eye(stats.n_features), hermitian=True)
