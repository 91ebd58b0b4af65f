"""The Bures-Wasserstein geometry of positive definite covariances."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from skghofl._base.errors import warn
from skghofl._base.kernels import active
from skghofl._base.linalg import cholesky
from skghofl._base.types import FloatArray

_MAX_STEPS = 200
_MEMORY = 6  # the steps that Anderson's extrapolation looks back on


def barycenter(
    covariances: Sequence[FloatArray], weights: FloatArray, tolerance: float = 1e-7
) -> FloatArray:
    """The fixed point of Álvarez-Esteban et al. (2016), with a Cholesky factor for Σ^½.

    With Σ = LLᵀ and M = Σ_k w_k (Lᵀ Σ_k L)^½, the next Σ is L⁻ᵀ M² L⁻¹.
    """
    if len(covariances) == 1:
        return covariances[0]
    kernels, matrices, weights = active(), np.array(covariances), weights / weights.sum()
    root = kernels.mean_power(np.eye(matrices.shape[1]), matrices, weights, 0.5)
    centre: FloatArray = root @ root.T  # exact where the covariances commute
    factor = cholesky(centre)
    history: deque[tuple[FloatArray, FloatArray]] = deque(maxlen=_MEMORY)
    for _ in range(_MAX_STEPS):
        half = np.linalg.solve(factor.T, kernels.mean_power(factor, matrices, weights, 0.5))
        stepped = half @ half.T
        if np.linalg.norm(stepped - centre) <= tolerance * np.linalg.norm(stepped):
            break
        history.append((stepped, (stepped - centre).ravel()))
        centre = _extrapolated(history)
        try:
            factor = np.linalg.cholesky(centre)
        except np.linalg.LinAlgError:  # it overshot, whereas a plain step is always safe
            history.clear()
            factor = cholesky(centre := stepped)
    else:
        warn(f"The barycenter did not settle in {_MAX_STEPS} steps. Raise shrinkage.")
    return stepped


def _extrapolated(history: Sequence[tuple[FloatArray, FloatArray]]) -> FloatArray:
    """The blend of recent steps whose changes cancel best."""
    points, changes = (np.array(each) for each in zip(*history, strict=True))
    lengths = np.linalg.norm(changes, axis=1)
    changes /= lengths[:, None]
    products = changes @ changes.T + 1e-10 * np.eye(len(changes))
    shares = np.linalg.solve(products, lengths.min() / lengths) / lengths
    return np.tensordot(shares / shares.sum(), points, 1)


def transport(source: FloatArray, destination: FloatArray) -> FloatArray:
    """The symmetric A of least cost with A Σ_source A = Σ_destination."""
    factor = cholesky(destination)
    matrix = factor @ active().mean_power(factor, source[None], np.ones(1), -0.5) @ factor.T
    return (matrix + matrix.T) / 2
