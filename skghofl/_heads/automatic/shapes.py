"""Which columns show a class by their spread, beyond what their means show."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import chdtri, fdtri, stdtr

from skghofl._base.linalg import whitener
from skghofl._base.types import BoolArray, FloatArray
from skghofl._stats.covariances import ShrinkageTarget
from skghofl._stats.moments import Moments

_CHANCE = 4.0  # deviations, by which correlations must differ beyond sampling
_LEAST_SHARE = 0.5  # of the variances' differences, which those of the correlations must reach
_QUIET, _CLEAR = 2.0, 8.0  # differences in variance, as multiples of what Gaussian rows give
_TAILS = 2.5  # times the cube root of a class's rows: the multiple that heavy tails stay under
_MOST_SKEW = 12.0  # of a column; a variance follows its mean in proportion to that
_MANY, _MOST = 0.25, 0.8
_LEVEL, _SIZE_LEVEL = 0.01, 1e-4
_ROUNDING = 1e-5


@dataclass(frozen=True, eq=False)
class Shapes:
    """How the classes of two rows or more differ in their spread, beyond what their means show.

    A 0/1 column, a count or an amount varies more in the class where its mean is higher, and a
    stray row widens whichever class it falls in. A model with a covariance for each class reads
    both as strong evidence, which they are not. Uploads hold no fourth moments, so both are told
    by signs.
    """

    moments: Moments

    def own_covariances(
        self, target: ShrinkageTarget, alpha: float, *, is_table: bool
    ) -> BoolArray:
        """The columns in which each class should have its own covariance, from full moments."""
        n_features = self.moments.means.shape[1]
        if len(self._dof) < 2:
            return np.zeros(n_features, bool)
        excess, noise, variances = self._differences(target, alpha)
        n_terms = (len(self._dof) - 1) * max(n_features - 1, 1)

        # Two-valued columns never have one, though an embedding may hold a few by chance.
        flags = self._two_valued & self._variances.any(0)
        columns = ~flags if is_table or flags.mean() >= _MANY else np.ones(n_features, bool)
        sums = excess @ columns, noise @ columns, variances @ columns
        if columns.any() and _stands_out(*sums, n_terms * columns.sum() / 2):
            return columns
        # One column's terms are few, and far from normal where two rare values can coincide.
        alone = _stands_out(excess, noise, variances, n_terms / 4)
        return alone & ~self._two_valued & ~self._amounts | self.own_variances()

    def own_variances(self) -> BoolArray:
        """The columns whose variances differ by class, and not for their means or their tails."""
        free = self._variances.any(0) & ~self._two_valued
        if len(self._dof) < 2:
            return np.zeros_like(free)
        widths, gaps = self._departures
        sizes = np.square(widths).sum(0) / (len(self._dof) - 1)
        if not (clear := free & (sizes > _CLEAR)).any():
            return clear
        if self._amounts[clear].mean() >= _MOST:
            return np.zeros_like(free)
        if np.square(widths[:, free].mean(1)).mean() > _MOST * np.square(widths[:, free]).mean():
            return free  # the classes differ in size
        if _rise_together(widths[:, clear], gaps[:, clear]):
            return np.zeros_like(free)
        typical = np.median(sizes[free])
        if typical > _TAILS * np.cbrt(self._dof.mean()):
            return free
        return clear & (typical < _QUIET)

    def may_mislead(self, pooled: FloatArray) -> bool:
        """Whether stray rows could have made the shapes, and these drown what the means show.

        Each stray row widens one class in one direction. They seldom widen one in all directions.
        """
        white, n_free = whitener(pooled), len(self._dof) - 1
        n_features = len(white)
        separation = np.square(self.moments.between @ white.T).sum()
        if separation < chdtri(n_free * n_features, _LEVEL):
            return False
        scatters = white @ self.moments.scatter("full")[self._held] @ white.T
        gaps = scatters / self._dof[:, None, None] - scatters.sum(0) / self._dof.sum()
        in_size = self._dof @ np.square(np.einsum("cii->c", gaps)) / n_features
        in_shape = self._dof @ np.square(gaps).sum((1, 2)) - in_size
        by_chance = fdtri(n_free, n_free * max(n_features - 1, 1), 1 - _SIZE_LEVEL)
        return bool(in_size * (n_features - 1) <= by_chance * max(in_shape, 0))

    @cached_property
    def _held(self) -> BoolArray:
        return self.moments.counts >= 2

    @cached_property
    def _dof(self) -> FloatArray:
        return self.moments.counts[self._held] - 1

    @cached_property
    def _variances(self) -> FloatArray:
        return self.moments.scatter("diag")[self._held] / self._dof[:, None]

    @cached_property
    def _departures(self) -> tuple[FloatArray, FloatArray]:
        """Of each class's variances and means from those of all, in Gaussian standard errors."""
        means, roots = self.moments.means[self._held], np.sqrt(self._dof)[:, None]
        pooled = np.average(self._variances, 0, self._dof)
        units = np.where(pooled > 0, pooled, 1)
        widths = roots * (self._variances - pooled) / (np.sqrt(2) * units)
        return widths, roots * (means - np.average(means, 0, self._dof)) / np.sqrt(units)

    @cached_property
    def _amounts(self) -> BoolArray:
        """Columns that seem to start at zero, and are wider where they are higher."""
        means, deviations = self.moments.means[self._held], np.sqrt(self._variances)
        positive = np.mean(np.sqrt(self._dof)[:, None] * means >= 2 * deviations, axis=0) >= _MOST
        near_zero = (means >= 0).all(0) & (means < 3 * deviations).any(0)
        return positive & near_zero & (np.multiply(*self._departures).sum(0) > 0)

    @cached_property
    @np.errstate(divide="ignore", invalid="ignore", over="ignore")
    def _two_valued(self) -> BoolArray:
        """Columns of 0 and 1, or of any two values of which each class has whole numbers."""
        counts, means = self.moments.counts, self.moments.means
        variances = self.moments.scatter("diag") / counts[:, None]
        zero_one = np.abs(variances - means * (1 - means)) <= _ROUNDING * np.abs(means)
        # For the values a and b about the overall mean, a mean square is (a + b) mean - a b.
        gaps = means - self.moments.overall_mean
        squares = variances + gaps**2
        total = counts @ (squares * gaps) / (counts @ gaps**2)
        apart = np.sqrt(total**2 + 4 * np.average(squares, 0, counts))
        shares = (gaps - (total - apart) / 2) / apart
        rows = counts[:, None] * shares
        fits = np.abs(variances / apart**2 - shares * (1 - shares)) < _ROUNDING
        whole = (np.abs(rows - np.rint(rows)) < 100 * _ROUNDING) & (rows.max(0) > 0.5)
        return zero_one.all(0) | (fits & whole).all(0)

    def _differences(self, target: ShrinkageTarget, alpha: float) -> tuple[FloatArray, ...]:
        """By column, once shrunk: of correlations beyond their noise, that noise, of variances."""
        weights = self._dof / self._dof.sum()
        shrunk = target.shrink_variances(self._variances, alpha)
        scales = np.sqrt((1 - alpha) / (shrunk * self._dof[:, None]))
        mean, squares = np.zeros_like(self.moments.scatter("pooled")), np.zeros(shrunk.shape[1])
        for c, weight, scale in zip(np.flatnonzero(self._held), weights, scales, strict=True):
            correlations = self.moments.scatter("full")[c] * np.outer(scale, scale)
            np.fill_diagonal(correlations, 0)
            squares += weight * np.vecdot(correlations, correlations)
            mean += weight * correlations
        kept = (1 - alpha) * self._variances / shrunk
        noise = (1 - weights) @ (kept * (kept.sum(1, keepdims=True) - kept)) / self._dof.sum()
        variances = weights @ np.square(shrunk / (weights @ shrunk) - 1)
        return squares - np.vecdot(mean, mean) - noise, noise, variances


def _stands_out(
    excess: FloatArray, noise: FloatArray, variances: FloatArray, n_terms: float
) -> BoolArray:
    by_chance = _CHANCE * np.sqrt(2 / n_terms) * noise
    return excess > np.maximum(by_chance, _LEAST_SHARE * variances) + 1e-12


def _rise_together(widths: FloatArray, gaps: FloatArray) -> bool:
    """Whether classes are wider where their means are higher, by more than chance."""
    dof = (len(widths) - 1) * widths.shape[1] - 1
    width, gap = np.linalg.norm(widths), np.linalg.norm(gaps)
    if dof < 1 or np.sqrt(2) * width > _MOST_SKEW * gap:
        return False
    cosine = np.vdot(widths, gaps) / (width * gap)
    t = cosine * np.sqrt(dof / max(1 - cosine**2, 1e-12))
    return bool(stdtr(dof, -t) < _LEVEL)
