"""The one fourth moment that Ledoit and Wolf's shrinkage needs, gathered in a single pass."""

import numpy as np

from skghofl._base.types import FloatArray
from skghofl._stats.covariances import total_scatter
from skghofl._stats.moments import Moments


class FourthMoment:
    """Its sums are about the first rows' mean, so that an offset costs no digits."""

    def __init__(self) -> None:
        self._centre: FloatArray = np.zeros(0)
        self._third: FloatArray | float = 0.0
        self._fourth = 0.0

    def add(self, rows: FloatArray, weights: FloatArray) -> None:
        if not self._centre.size:
            self._centre = np.average(rows, 0, weights.astype(np.float64))
        squares = np.square(gaps := rows - self._centre).sum(1)
        self._third += (weights * squares) @ gaps
        self._fourth += weights @ squares**2

    def added_to(self, moments: Moments) -> Moments:
        """The moments must be of the same rows, and at least pooled."""
        scatter, shift = total_scatter(moments), moments.overall_mean - self._centre
        size, n_rows = shift @ shift, moments.counts.sum()
        fourth = self._fourth + 4 * shift @ (scatter @ shift - self._third)
        fourth += size * (2 * np.trace(scatter) + 3 * n_rows * size)
        return moments.but(fourth=max(float(fourth), 0.0))


def ledoit_wolf(moments: Moments, fourth: float) -> tuple[FloatArray, float]:
    """The covariance of all rows, divided by their number, and its shrinkage toward the sphere."""
    covariance = total_scatter(moments) / (n_rows := moments.counts.sum())
    squares = np.square(covariance).sum()
    distance = squares - np.trace(covariance) ** 2 / len(covariance)
    error = max(fourth / n_rows - squares, 0) / n_rows
    return covariance, float(error / distance) if error < distance else 1.0
