"""Regularised Gaussians for the classes, and the scorers that they give."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from skghofl._base.kernels import active
from skghofl._base.linalg import cholesky, whitener
from skghofl._base.types import FloatArray
from skghofl._heads.fisher import FisherSubspace, Typicality
from skghofl._heads.scorers import (
    DiagonalScorer,
    LinearScorer,
    LowRankScorer,
    QuadraticScorer,
    Scorer,
)
from skghofl._stats import covariances
from skghofl._stats.moments import Moments
from skghofl._stats.shrinkage import ShrinkageTarget

_LEAST_DIAGONAL_ALPHA = 0.05  # or one nearly dead feature would outweigh all the others


@dataclass(frozen=True, eq=False)
class GaussianClasses:
    """Each covariance is pooled, then cut to a rank if one is given, then shrunk."""

    moments: Moments
    target: ShrinkageTarget
    alpha: float
    pooling: float | FloatArray = 0.0  # for QDA, it may differ by class
    rank: int | None = None

    @cached_property
    def pooled(self) -> FloatArray:
        return self.target.shrink(self._unshrunk_pooled, self.alpha)

    @cached_property
    def subspace(self) -> FisherSubspace:
        """All directions that separate the classes; uncorrelated columns if no more is held."""
        if self.moments.pooled is not None:
            return FisherSubspace.of(self.moments, self.pooled, None)
        return FisherSubspace.of(self.moments, self._pooled_variances, None)

    def typicality(self) -> Typicality:
        return Typicality.within(self.subspace, self.moments, self._pooled_variances)

    @property
    def _pooled_variances(self) -> FloatArray:
        variances = covariances.pooled_variances(self.moments)
        return self.target.shrink_variances(variances, max(self.alpha, _LEAST_DIAGONAL_ALPHA))

    def covariance(self, c: int) -> FloatArray:
        if self._is_low_rank:
            variances, directions = self._low_rank(c)
            return np.diag(variances) + directions @ directions.T
        return self.target.shrink(self._blend(c), self.alpha)

    def lda(self) -> LinearScorer:
        return shared_covariance_scorer(self.moments.means, self.pooled, self.moments.overall_mean)

    def qda(self) -> Scorer:
        if self._is_low_rank:
            return self._low_rank_qda()
        moments, kept = self.moments.expanded(), 1 - self.alpha
        # A class of one row borrows the pooled covariance.
        shares = np.where(moments.counts > 1, self.pooling, 1.0)
        weights, pooled = (1 - shares) / np.maximum(moments.counts - 1, 1), self._unshrunk_pooled
        variances = weights[:, None] * moments.scatter("diag") + np.outer(shares, np.diag(pooled))
        diagonals = self.target.shrink_variances(variances, self.alpha)
        whiteners = active().whiteners(
            moments.scatter("full"), kept * weights, kept * shares, pooled, diagonals
        )
        return QuadraticScorer(moments.means, whiteners)

    def naive_bayes(self) -> DiagonalScorer:
        blend = (1 - self.pooling) * covariances.class_variances(self.moments)
        blend += self.pooling * covariances.pooled_variances(self.moments)
        return DiagonalScorer(self.moments.means, self.target.shrink_variances(blend, self.alpha))

    def projected(self, subspace: FisherSubspace) -> FloatArray:
        """The class covariances in the subspace, (C, k, k)."""
        return np.stack([subspace.project(self.covariance(c)) for c in self._codes])

    def projected_variances(self, subspace: FisherSubspace) -> FloatArray:
        """Their diagonals, (C, k): exact from full moments, and else estimated."""
        if self.moments.has_class_scatters:
            return np.einsum("cii->ci", self.projected(subspace)).copy()
        # Projecting variances ignores correlations, and so inflates them all; the pooled ones,
        # known to be 1 in the subspace, say by how much.
        squares = subspace.basis**2
        return (self.naive_bayes().variances @ squares) / (np.diag(self.pooled) @ squares)

    def within(self, subspace: FisherSubspace, kind: str) -> Scorer:
        """A head of this kind on rows in the subspace."""
        if kind == "lda":
            return subspace.lda()
        if kind == "nb":
            return DiagonalScorer(subspace.means, self.projected_variances(subspace))
        whiteners = np.stack([whitener(covariance) for covariance in self.projected(subspace)])
        return QuadraticScorer(subspace.means, whiteners)

    @property
    def _codes(self) -> range:
        return range(len(self.moments.counts))

    @property
    def _is_low_rank(self) -> bool:
        return self.rank is not None and self.rank < self.moments.means.shape[1]

    @cached_property
    def _unshrunk_pooled(self) -> FloatArray:
        return covariances.pooled_covariance(self.moments)

    def _blend(self, c: int) -> FloatArray:
        share = np.broadcast_to(self.pooling, len(self._codes))[c]
        covariance = covariances.class_covariance(self.moments, c)
        return (1 - share) * covariance + share * self._unshrunk_pooled

    def _low_rank(self, c: int) -> tuple[FloatArray, FloatArray]:
        """The diagonal of D, and U of shape (d, rank), in the shrunk D + UUᵀ."""
        blend = self._blend(c)
        size, rank = len(blend), self.rank or 0
        # Directions lead in the target's units, or the column with the largest unit would.
        units = self.target.units
        values, vectors = linalg.eigh(
            blend / np.outer(units, units), subset_by_index=(size - max(rank, 1), size - 1)
        )
        strengths = np.sqrt((1 - self.alpha) * np.maximum(values, 0))
        directions = (units[:, None] * vectors * strengths)[:, :rank]
        variances = self.target.shrink_variances(np.diag(blend), self.alpha)
        return np.maximum(variances - np.square(directions).sum(1), self.target.ridge), directions

    def _low_rank_qda(self) -> LowRankScorer:
        variances, corrections, bias = [], [], []
        for diagonal, directions in map(self._low_rank, self._codes):
            scaled = directions / diagonal[:, None]
            factor = np.linalg.cholesky(np.eye(directions.shape[1]) + directions.T @ scaled)
            variances.append(diagonal)
            corrections.append(np.linalg.solve(factor, scaled.T))
            bias.append(-np.log(np.diag(factor)).sum())
        diagonal_part = DiagonalScorer(self.moments.means, np.array(variances))
        return LowRankScorer(diagonal_part, np.array(corrections), np.array(bias))


def shared_covariance_scorer(
    means: FloatArray, covariance: FloatArray, centre: FloatArray
) -> LinearScorer:
    means = means - centre
    weights = linalg.cho_solve((cholesky(covariance), True), means.T, check_finite=False).T
    return LinearScorer(centre, weights, -0.5 * (weights * means).sum(1))
