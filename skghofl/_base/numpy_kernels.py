"""The heavy linear algebra in NumPy."""

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike
from scipy.linalg import get_blas_funcs, lapack

from skghofl._base.linalg import whitener
from skghofl._base.types import FloatArray

Distances = Callable[[FloatArray], FloatArray]


class Kernels:
    """NumPy's. `TorchKernels` has the same methods; all take and return NumPy arrays."""

    device = "numpy"

    def eigh(self, matrix: FloatArray) -> tuple[FloatArray, FloatArray]:
        return np.linalg.eigh(matrix)

    def mean_power(
        self, factor: FloatArray, matrices: FloatArray, weights: FloatArray, exponent: float
    ) -> FloatArray:
        """Σ_k w_k (Lᵀ M_k L) ** exponent, for positive definite M_k."""
        total = np.zeros_like(factor)
        for weight, matrix in zip(weights, matrices, strict=True):
            values, vectors = np.linalg.eigh(factor.T @ matrix @ factor)
            vectors *= np.maximum(values, np.finfo(np.float64).eps * values[-1]) ** (exponent / 2)
            total += weight * (vectors @ vectors.T)
        return total

    def whiteners(
        self,
        scatters: FloatArray,
        own: FloatArray,
        shared: FloatArray,
        pooled: FloatArray,
        diagonals: FloatArray,
    ) -> FloatArray:
        """Whiten each own[c] · scatters[c] + shared[c] · pooled, whose diagonal is diagonals[c]."""
        whiteners, draft = np.empty(scatters.shape), np.empty_like(pooled)

        def blend(c: int) -> FloatArray:
            covariance = np.multiply(scatters[c], own[c], out=whiteners[c])
            covariance += np.multiply(pooled, shared[c], out=draft)
            np.fill_diagonal(covariance, diagonals[c])
            return covariance

        for c in range(len(scatters)):
            # The transpose is in LAPACK's column order, so both steps work in place.
            upper, failed = lapack.dpotrf(blend(c).T, overwrite_a=True)
            if failed:
                whiteners[c] = whitener(blend(c))
            else:
                lapack.dtrtri(upper, overwrite_c=True)
        return whiteners

    def distances(self, means: FloatArray, whiteners: FloatArray, dtype: DTypeLike) -> Distances:
        """A function from rows to |W_c (x - m_c)|² for each class, computed in ``dtype``."""
        centre = means.mean(0)
        offsets, factors = (means - centre).astype(dtype), whiteners.astype(dtype, copy=False)
        multiply = get_blas_funcs("trmm", dtype=dtype)

        def distances(rows: FloatArray) -> FloatArray:
            centred = (rows - centre).astype(dtype, copy=False)
            found, buffer = np.empty((len(means), len(rows))), np.empty(rows.shape, dtype)
            for c, (offset, factor) in enumerate(zip(offsets, factors, strict=True)):
                np.subtract(centred, offset, out=buffer)
                # Transposed views are in BLAS's column order, so nothing is copied.
                white = multiply(1.0, factor.T, buffer.T, trans_a=True, overwrite_b=True).T
                found[c] = np.vecdot(white, white)
            return found.T

        return distances
