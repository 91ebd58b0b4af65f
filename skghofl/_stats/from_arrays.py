"""Moments from the counts, means and covariances that another program worked out."""

import numpy as np
from numpy.typing import ArrayLike

from skghofl._base.errors import InputError
from skghofl._base.params import check_choice
from skghofl._base.types import FloatArray, IntArray
from skghofl._stats.moments import Moments

_ROUNDING = 1e-4  # of a correlation; arrays may have been through float32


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
        scatters = [_definite(own, own) for own in covariance[order]]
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
