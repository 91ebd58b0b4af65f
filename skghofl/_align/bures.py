"""The Bures-Wasserstein geometry of positive definite covariances."""

from collections.abc import Sequence

import numpy as np

from skghofl._base.errors import warn
from skghofl._base.linalg import cholesky
from skghofl._base.types import FloatArray

_TOLERANCE = 1e-7
_MAX_STEPS = 200


def _power(matrix: FloatArray, exponent: float) -> FloatArray:
    values, vectors = np.linalg.eigh(matrix)
    half = vectors * np.maximum(values, np.finfo(np.float64).eps * values[-1]) ** (exponent / 2)
    return half @ half.T


def barycenter(covariances: Sequence[FloatArray], weights: FloatArray) -> FloatArray:
    """The fixed point of Álvarez-Esteban et al. (2016), with a Cholesky factor for Σ^½.

    With Σ = LLᵀ and M = Σ_k w_k (Lᵀ Σ_k L)^½, the next Σ is L⁻ᵀ M² L⁻¹.
    """
    pairs = list(zip(weights / weights.sum(), covariances, strict=True))
    root = np.sum([weight * _power(own, 0.5) for weight, own in pairs], axis=0)
    centre = root @ root.T  # exact where the covariances commute
    for _ in range(_MAX_STEPS):
        factor = cholesky(centre)
        mean_root = sum(weight * _power(factor.T @ own @ factor, 0.5) for weight, own in pairs)
        half = np.linalg.solve(factor.T, mean_root)
        previous, centre = centre, half @ half.T
        if np.linalg.norm(centre - previous) <= _TOLERANCE * np.linalg.norm(centre):
            break
    else:
        warn(f"The barycenter did not settle in {_MAX_STEPS} steps. Raise shrinkage.")
    return centre


def transport(source: FloatArray, destination: FloatArray) -> FloatArray:
    """The symmetric A of least cost with A Σ_source A = Σ_destination."""
    factor = cholesky(destination)
    matrix = factor @ _power(factor.T @ source @ factor, -0.5) @ factor.T
    return (matrix + matrix.T) / 2
