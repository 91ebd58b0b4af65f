"""The Fisher subspace, in which class means lie furthest apart for their spread."""

from dataclasses import dataclass
from numbers import Integral
from typing import Annotated, Self

import numpy as np
from scipy import linalg

from skghofl._base.errors import InputError
from skghofl._base.linalg import cholesky
from skghofl._base.params import check_count
from skghofl._base.types import FloatArray
from skghofl._heads.scorers import LinearScorer, Scorer, SubspaceScorer
from skghofl._io.container import Shape, Stored
from skghofl._stats.moments import Moments

_RANK_TOLERANCE = 1e-6
_FAR = 4.0  # a mean squared z-score: every column two deviations out


@dataclass(frozen=True, eq=False)
class FisherSubspace(Stored):
    """z = (x - centre) V, where V solves S_B v = λ Σ v and Vᵀ Σ V = I."""

    centre: Annotated[FloatArray, Shape("d")]
    basis: Annotated[FloatArray, Shape("d", "k")]
    means: Annotated[FloatArray, Shape("C", "k")]

    @classmethod
    def of(cls, moments: Moments, covariance: FloatArray, n_components: float | None) -> Self:
        """Keep a number of directions, or a share of Σλ, or (None) all that separate classes.

        A ``covariance`` of shape (d,) stands for a diagonal one.
        """
        factor = cholesky(covariance) if covariance.ndim == 2 else np.sqrt(covariance)

        def solve(columns: FloatArray, trans: str) -> FloatArray:
            if factor.ndim == 1:
                return columns / factor[:, None]
            return linalg.solve_triangular(factor, columns, trans, lower=True, check_finite=False)

        between = solve(moments.between.T, "N")
        directions, strengths, _ = linalg.svd(between, full_matrices=False)
        # Past the between-class rank the directions are rounding noise.
        size = min(np.sum(strengths > _RANK_TOLERANCE * strengths[0]), len(moments.counts) - 1)
        if isinstance(n_components, Integral):
            size = min(size, n_components)
        elif n_components is not None:
            energy = np.cumsum(strengths**2)
            size = min(size, np.searchsorted(energy, n_components * energy[-1]) + 1)
        # In a model file's order, or BLAS would round differently once the model is opened again.
        basis = np.ascontiguousarray(solve(directions[:, : max(size, 1)], "T"))
        centre = moments.overall_mean
        means = (moments.means - centre) @ basis
        # An eigenvector's sign is arbitrary, and the synthetic draws would follow it.
        first_far = np.argmax(np.abs(means) > 0.4 * np.abs(means).max(0), axis=0)
        signs = np.where(means[first_far, np.arange(means.shape[1])] < 0, -1, 1)
        return cls(centre, basis * signs, means * signs)

    @property
    def size(self) -> int:
        return self.basis.shape[1]

    def first(self, size: int | None) -> "FisherSubspace":
        return FisherSubspace(self.centre, self.basis[:, :size], self.means[:, :size])

    def project(self, covariance: FloatArray) -> FloatArray:
        return self.basis.T @ covariance @ self.basis

    def lda(self) -> LinearScorer:
        """LDA within the subspace, where the pooled covariance is the identity."""
        return LinearScorer(np.zeros(self.size), self.means, -0.5 * np.square(self.means).sum(1))

    def lift(self, *scorers: Scorer) -> Scorer:
        """Turn the sum of scorers of z into a scorer of x; a linear one stays linear."""
        linear = [scorer for scorer in scorers if isinstance(scorer, LinearScorer)]
        if len(linear) < len(scorers):
            return SubspaceScorer(self.centre, self.basis, scorers)
        weights = np.sum([scorer.weights for scorer in linear], axis=0)
        bias = np.sum([scorer.bias - scorer.weights @ scorer.centre for scorer in linear], axis=0)
        return LinearScorer(self.centre, weights @ self.basis.T, bias)


@dataclass(frozen=True, eq=False)
class Typicality(FisherSubspace):
    """Minus the relative Mahalanobis distance (Ren et al., 2021), and a guard against outliers.

    That distance is the one to the nearest class less the one to a Gaussian of all rows. The two
    differ only in the Fisher subspace, so it overlooks a row that is far out in any other
    direction; the guard counts the columns' mean squared z-score, where that is very large.
    """

    spreads: Annotated[FloatArray, Shape("k")]  # of all rows in the subspace
    precisions: Annotated[FloatArray, Shape("d")]  # of all rows' columns

    @classmethod
    def within(cls, subspace: FisherSubspace, moments: Moments, variances: FloatArray) -> Self:
        shares = moments.counts / moments.counts.sum()
        spreads = 1 + shares @ np.square(subspace.means)
        precisions = 1 / (variances + shares @ np.square(moments.means - subspace.centre))
        return cls(subspace.centre, subspace.basis, subspace.means, spreads, precisions)

    def __call__(self, rows: FloatArray) -> FloatArray:
        centred = rows - self.centre
        projected = centred @ self.basis
        nearest = self.lda()(projected).max(1)
        relative = np.square(projected) @ (1 - 1 / self.spreads) - 2 * nearest
        far_out = np.square(centred) @ self.precisions - _FAR * len(self.precisions)
        return -relative - np.maximum(far_out, 0)


def check_n_components(n_components: object) -> None:
    if isinstance(n_components, float | np.floating):
        if not 0 < n_components < 1:
            raise InputError(
                f"n_components must be a whole number, or a share between 0 and 1, "
                f"not {n_components!r}."
            )
    else:
        check_count("n_components", n_components, optional=True)
