"""Covariances from scatters and back, and their regularisation."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from skghofl._base.errors import InputError
from skghofl._base.linalg import oas_intensity
from skghofl._base.params import check_choice
from skghofl._base.types import FloatArray, IntArray
from skghofl._stats.moments import Moments

TARGETS = ("auto", "sphere", "diag")
# Both floors are fractions of the data's own variance, so no result depends on its unit.
_TARGET_FLOOR = 1e-6
_RIDGE = 1e-10
# The sphere drowns a column whose variance is this far below the mean, and gives way to the
# diagonal once such columns carry this share of the signal. Nearly dead ReLU features do not.
_DROWNED = ((1e-1, 0.25), (1e-2, 0.05), (1e-3, 0.01))
_ROUNDING = 1e-4  # of a correlation; arrays may have been through float32


def pooled_covariance(moments: Moments) -> FloatArray:
    return moments.scatter("pooled") / moments.dof


def total_scatter(moments: Moments) -> FloatArray:
    between = moments.between
    return moments.scatter("pooled") + between.T @ between


def total_covariance(moments: Moments) -> FloatArray:
    return total_scatter(moments) / max(moments.counts.sum() - 1, 1)


def class_covariance(moments: Moments, c: int) -> FloatArray:
    """One class's covariance; a class of one row borrows the pooled one."""
    if moments.counts[c] <= 1:
        return pooled_covariance(moments)
    return moments.class_scatter(c) / max(moments.counts[c] - 1, 1)


def pooled_variances(moments: Moments) -> FloatArray:
    return moments.scatter("diag").sum(0) / moments.dof


def class_variances(moments: Moments) -> FloatArray:
    """Every class's variances; a class of one row borrows the pooled ones."""
    counts = moments.counts[:, None]
    return np.where(counts > 1, moments.scatter("diag") / counts, pooled_variances(moments))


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


def moments_of(
    order: IntArray, counts: ArrayLike, means: ArrayLike, covariance: ArrayLike | None, kind: str
) -> Moments:
    """The inverse of `ClassStatistics.covariance`, with the classes put in this order."""
    check_choice("kind", kind, ("pooled", "full", "diag", "total"))
    n_classes, size = len(order), max(np.shape(means)[-1:] or (1,))
    counts = _checked("counts", counts, n_classes)[order]
    means = _checked("means", means, n_classes, max(size, 1))[order]
    if counts.min() <= 0:
        raise InputError("Every count must be above 0. Leave out a class that has no rows.")
    bare = Moments(counts, counts, means)
    if covariance is None:
        return bare
    shape = {"full": (n_classes, size, size), "diag": (n_classes, size)}.get(kind, (size, size))
    covariance = _checked(f"A covariance of the kind {kind!r}", covariance, *shape)
    if kind == "diag":
        if covariance.min() < 0:
            raise InputError("A variance is negative. Give the classes' variances.")
        return bare.but(diag=covariance[order] * np.where(counts > 1, counts, 0)[:, None])
    if kind == "full":
        scatters = [_definite(matrix, matrix) for matrix in covariance[order]]
        return Moments.from_full(
            counts, counts, means, np.maximum(counts - 1, 0)[:, None, None] * scatters
        )
    whole = covariance * (bare.dof if kind == "pooled" else max(counts.sum() - 1, 1))
    within = whole if kind == "pooled" else whole - bare.between.T @ bare.between
    return Moments.from_pooled(counts, means, _definite(within, whole))


def _checked(name: str, values: ArrayLike, *shape: int) -> FloatArray:
    array = np.asarray(values, np.float64)
    if array.shape != shape or not np.isfinite(array).all():
        raise InputError(f"{name} must be finite and of shape {shape}. It has {array.shape}.")
    return array


def _definite(matrix: FloatArray, whole: FloatArray) -> FloatArray:
    """Refuse what no rows could give, in the units of the matrix that it is a part of."""
    units = np.sqrt(np.where(np.diag(whole) == 0, 1, np.abs(np.diag(whole))))
    scaled = matrix / np.outer(units, units)
    if np.abs(scaled - scaled.T).max() > _ROUNDING or np.linalg.eigvalsh(scaled)[0] < -_ROUNDING:
        raise InputError(
            "No rows have this covariance: it is not symmetric, or gives a direction a negative "
            "variance within the classes. Check it, and its kind."
        )
    symmetric = (matrix + matrix.T) / 2
    np.fill_diagonal(symmetric, np.maximum(np.diag(symmetric), 0))
    return symmetric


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
