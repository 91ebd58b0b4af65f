"""Regularising covariances: the target, the intensity and the floors."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from skghofl._base.linalg import oas_intensity
from skghofl._base.types import FloatArray
from skghofl._stats.covariances import class_variances, pooled_variances
from skghofl._stats.moments import Moments

TARGETS = ("auto", "sphere", "diag")

# Both floors are fractions of the data's own variance, so no result depends on its unit.
_TARGET_FLOOR = 1e-6
_RIDGE = 1e-10

# The sphere drowns a column whose variance is this far below the mean, and gives way to the
# diagonal once such columns carry this share of the signal. Nearly dead ReLU features do not.
_DROWNED = ((1e-1, 0.25), (1e-2, 0.05), (1e-3, 0.01))


@dataclass(frozen=True, eq=False)
class ShrinkageTarget:
    """The diagonal matrix toward which covariances shrink, scaled to each one's size.

    ``"sphere"`` is the identity. ``"diag"`` is the pooled variances, which is the sphere once
    every column is measured in its own within-class deviation.
    """

    name: str
    diagonal: FloatArray  # (d,), zero in a column that shrinkage leaves alone
    floor: float  # under the multiple of the diagonal, for a class of identical rows
    ridge: FloatArray  # (d,), keeps even an unshrunk covariance invertible

    @classmethod
    def of(cls, moments: Moments, name: str) -> Self:
        within, total = pooled_variances(moments), total_variances(moments)
        live = total > 0
        typical = total.mean() if live.any() else 1.0
        if name == "auto":
            name = "diag" if _units_differ(within[live], total[live]) else "sphere"
        if name == "sphere" or not live.any():
            ridge = _RIDGE * np.where(live, total, typical)
            size = within.mean() if within.any() else typical
            return cls(name, np.ones_like(total), _TARGET_FLOOR * size, ridge)
        # A constant column gets one variance in every class, so it never sways a prediction.
        ridge = np.where(live, _RIDGE * total, typical)
        diagonal = np.where(live, np.maximum(within, _TARGET_FLOOR * total), 0)
        return cls(name, diagonal, _TARGET_FLOOR, ridge)

    @property
    def units(self) -> FloatArray:
        """Each column's deviation under the target; 1 where shrinkage leaves it alone."""
        return np.sqrt(np.where(self.diagonal > 0, self.diagonal, 1))

    def shrink(self, covariance: FloatArray, alpha: float) -> FloatArray:
        """Pull a covariance of shape (d, d) toward the target of equal trace."""
        shrunk = (1 - alpha) * covariance
        np.fill_diagonal(shrunk, self.shrink_variances(np.diag(covariance), alpha))
        return shrunk

    def shrink_variances(self, variances: FloatArray, alpha: float) -> FloatArray:
        """The same for diagonal covariances, of shape (..., d)."""
        used = self.diagonal > 0
        size = np.mean(variances[..., used] / self.diagonal[used], axis=-1, keepdims=True)
        return (
            (1 - alpha) * variances
            + alpha * np.maximum(size, self.floor) * self.diagonal
            + self.ridge
        )

    def intensity(self, covariance: FloatArray, dof: float) -> float:
        """The OAS intensity of a covariance, in the target's units."""
        used = np.flatnonzero(self.diagonal)
        deviations = self.units[used]
        return oas_intensity(covariance[np.ix_(used, used)] / np.outer(deviations, deviations), dof)

    def diagonal_intensity(self, moments: Moments) -> float:
        """The share of the class variances' spread about the target that is sampling noise."""
        used = self.diagonal > 0
        variances = class_variances(moments)[:, used] / self.diagonal[used]
        dof = np.maximum(moments.counts - 1, 1)
        noise = moments.counts @ (2 * np.mean(variances**2, axis=1) / (dof + 2))
        spread = moments.counts @ variances.var(axis=1)
        return float(noise / spread) if noise < spread else 1.0


def total_variances(moments: Moments) -> FloatArray:
    """Each column's variance over all rows; zero where it is mere rounding of a constant."""
    scatter = moments.scatter("diag").sum(0) + np.square(moments.between).sum(0)
    variances = scatter / max(moments.counts.sum() - 1, 1)
    resolution = 4 * np.finfo(np.float64).eps * np.abs(moments.means).max(0)
    return np.where(np.sqrt(variances) > resolution, variances, 0.0)


def _units_differ(within: FloatArray, total: FloatArray) -> bool:
    if not within.any():
        return False
    # The share of a column's variance that the classes explain; every column counts a little.
    signal = np.maximum(1 - within / total, 0) + 0.01
    return any(
        signal[(within > 0) & (within < ratio * within.mean())].sum() > share * signal.sum()
        for ratio, share in _DROWNED
    )


Target = ShrinkageTarget  # TRANSITIONAL
