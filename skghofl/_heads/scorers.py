"""The functions from rows to class scores that fitted heads hold, and their stored form."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg.blas import dtrmm

from skghofl._base.linalg import pack_triangle, unpack_triangle
from skghofl._base.types import FloatArray, State
from skghofl._io.container import NewerVersionError, stored_array


@dataclass(frozen=True, eq=False)
class LinearScorer:
    """weights · (x - centre) + bias. Centring first keeps a large offset from costing digits."""

    centre: FloatArray  # (d,)
    weights: FloatArray  # (C, d)
    bias: FloatArray  # (C,)

    def __call__(self, rows: FloatArray) -> FloatArray:
        return (rows - self.centre) @ self.weights.T + self.bias

    def to_state(self) -> State:
        return {"form": "linear", **vars(self)}

    @classmethod
    def from_state(cls, state: State, n_classes: int, n_features: int) -> Self:
        return cls(
            stored_array(state, "centre", n_features),
            stored_array(state, "weights", n_classes, n_features),
            stored_array(state, "bias", n_classes),
        )


@dataclass(frozen=True, eq=False)
class DiagonalScorer:
    """Log-likelihoods of Gaussians with diagonal covariances, up to a constant."""

    means: FloatArray  # (C, d)
    variances: FloatArray  # (C, d)

    def __call__(self, rows: FloatArray) -> FloatArray:
        centre = self.means.mean(0)
        rows, means = rows - centre, self.means - centre
        precisions = 1 / self.variances
        bias = -0.5 * (means**2 * precisions + np.log(self.variances)).sum(1)
        return rows @ (means * precisions).T - rows**2 @ (0.5 * precisions).T + bias

    def to_state(self) -> State:
        return {"form": "diagonal", **vars(self)}

    @classmethod
    def from_state(cls, state: State, n_classes: int, n_features: int) -> Self:
        return cls(*(stored_array(state, k, n_classes, n_features) for k in ("means", "variances")))


@dataclass(frozen=True, eq=False)
class QuadraticScorer:
    """Log-likelihoods of Gaussians with full covariances, up to a constant."""

    means: FloatArray  # (C, d)
    whiteners: FloatArray  # (C, d, d), lower triangular

    def __call__(self, rows: FloatArray) -> FloatArray:
        scores = np.empty((len(rows), len(self.means)))
        for c, (mean, whitener) in enumerate(zip(self.means, self.whiteners, strict=True)):
            # Transposed views are in BLAS's column order, so nothing is copied.
            white = dtrmm(1.0, whitener.T, (rows - mean).T, trans_a=True, overwrite_b=True)
            distances = np.einsum("ij,ij->j", white, white)
            scores[:, c] = np.log(np.diag(whitener)).sum() - 0.5 * distances
        return scores

    def to_state(self) -> State:
        return {
            "form": "quadratic",
            "means": self.means,
            "whiteners": pack_triangle(self.whiteners),
        }

    @classmethod
    def from_state(cls, state: State, n_classes: int, n_features: int) -> Self:
        packed = stored_array(state, "whiteners", n_classes, n_features * (n_features + 1) // 2)
        means = stored_array(state, "means", n_classes, n_features)
        return cls(means, unpack_triangle(packed, symmetric=False))


Scorer = LinearScorer | DiagonalScorer | QuadraticScorer

_FORMS: dict[str, type[Scorer]] = {
    "linear": LinearScorer,
    "diagonal": DiagonalScorer,
    "quadratic": QuadraticScorer,
}


def scorer_from_state(state: State, n_classes: int, n_features: int) -> Scorer:
    if state["form"] not in _FORMS:
        raise NewerVersionError
    return _FORMS[state["form"]].from_state(state, n_classes, n_features)
