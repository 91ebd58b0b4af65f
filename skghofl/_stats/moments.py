"""The arithmetic of centred class moments, with no labels or bookkeeping."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np
from sklearn.utils import gen_batches

from skghofl._base.errors import InputError, by_caller, byte_size, counted, setting
from skghofl._base.kernels import active
from skghofl._base.linalg import (
    Symmetric,
    Triangles,
    reorder_triangle,
    triangle_diagonal,
    triangle_size,
    unpack_triangle,
)
from skghofl._base.types import BoolArray, FloatArray, IntArray
from skghofl._stats.directions import (
    USUAL_RANK,
    Directions,
    column_units,
    cut,
    is_narrow,
    limits,
    stacked,
    top_eigen,
)
from skghofl._stats.scatters import Scatters

Level = Literal["means", "diag", "pooled", "compact", "full"]
LEVELS: tuple[str, ...] = get_args(Level)
MAX_BYTES = 8 * 2**30
LARGE_BYTES = 384 * 2**20  # of full moments; past that, compact ones serve as well and far sooner
_DEVICE_VALUES = 2**26  # of rows on a device at once
_NARROW_ROUNDING = 0.01  # of a class's scatter


def covers(level: str, needed: str) -> bool:
    return LEVELS.index(level) >= LEVELS.index(needed)


@dataclass(frozen=True, eq=False)
class Noise:
    """The variances of the noise that differential privacy has left in the raw sums."""

    sums: FloatArray  # (C,), of each coordinate of a class's sum of rows
    scatter: float  # of each entry off the diagonal of the sum of outer products


@dataclass(frozen=True, eq=False)
class Withheld:
    """The part of the pooled scatter of which small sites showed only the diagonal."""

    variances: FloatArray  # (d,)
    n_shown: int  # the directions that they showed beside it


@dataclass(frozen=True, eq=False)
class Moments:
    """Counts, means and scatters (weighted sums of products about the class mean), in float64.

    Raw sums of squares would lose every digit to an offset of 1e8; centred ones lose none.
    """

    counts: FloatArray  # (C,), sums of weights
    n_rows: FloatArray  # (C,), for the warning on small classes; never uploaded
    means: FloatArray  # (C, d)
    diag: FloatArray | None = None  # (C, d)
    pooled: Symmetric = Symmetric()  # (d, d)  # noqa: RUF009 (a descriptor)
    full: Symmetric = Symmetric()  # (C, d, d)  # noqa: RUF009 (a descriptor)
    has_class_variances: bool = True  # if not, only the sum of diag over the classes is right
    noise: Noise | None = None  # with it, the scatter may have negative eigenvalues
    compact: Directions | None = None  # beside diag and pooled, which are whole
    fourth: float | None = None  # Σ‖x - mean‖⁴ over all rows; a sum or a map loses it
    withheld: Withheld | None = None

    @classmethod
    def from_full(
        cls, counts: FloatArray, n_rows: FloatArray, means: FloatArray, full: FloatArray
    ) -> "Moments":
        return cls(counts, n_rows, means, np.einsum("cii->ci", full).copy(), full.sum(0), full)

    @classmethod
    @np.errstate(over="ignore", invalid="ignore")
    def from_triangles(
        cls, counts: FloatArray, n_rows: FloatArray, means: FloatArray, packed: FloatArray
    ) -> "Moments":
        """`from_full`, of the class scatters' lower triangles."""
        diag = triangle_diagonal(packed)
        return cls(counts, n_rows, means, diag, Triangles(packed.sum(0)), Triangles(packed))

    @classmethod
    def from_pooled(
        cls, counts: FloatArray, means: FloatArray, pooled: FloatArray, noise: Noise | None = None
    ) -> "Moments":
        """The classes' own variances are unknown; their sum is not, and is all that LDA reads."""
        diag = np.outer(counts / counts.sum(), np.diag(pooled))
        return cls(counts, counts, means, diag, pooled, None, False, noise)

    @property
    def level(self) -> str:
        return next(level for level in reversed(LEVELS) if vars(self).get(level) is not None)

    @property
    def dof(self) -> float:
        """Within-class degrees of freedom, floored at one."""
        return max(float(self.counts.sum()) - len(self.counts), 1.0)

    @property
    def cell_dof(self) -> float:
        """The same with no floor, where a class that weighs under one row counts for none."""
        return float(np.maximum(self.counts - 1, 0).sum())

    @property
    def overall_mean(self) -> FloatArray:
        return self.means[0] + self.counts @ (self.means - self.means[0]) / self.counts.sum()

    @property
    def between(self) -> FloatArray:
        """Rows B of shape (C, d) whose product BᵀB is the between-class scatter."""
        return np.sqrt(self.counts)[:, None] * (self.means - self.overall_mean)

    def scatter(self, level: str) -> FloatArray:
        """The scatter that ``level`` adds; the caller has checked that it is held."""
        return getattr(self, level)

    @property
    def has_class_scatters(self) -> bool:
        return covers(self.level, "compact")

    def class_scatter(self, c: int) -> FloatArray:
        """Compact moments give a class's directions, and its share of what all leave out."""
        if self.compact is None:
            return self.scatter("full")[c]
        own, (rest, shares) = self.compact[c], self.left_out
        return own.T @ own + shares[c] * rest

    @cached_property
    def left_out(self) -> tuple[FloatArray, FloatArray]:
        """The part of the pooled scatter that is in no direction, and each class's share of it."""
        assert self.compact is not None
        held, diag = np.zeros_like(self.triangles("pooled")), self.scatter("diag")
        weights = column_units(diag) ** -2
        sizes = (diag - self.compact.add_to(held)) @ weights
        # What rounding left over belongs to every class.
        rounding = _NARROW_ROUNDING if any(map(is_narrow, self.compact.stacks)) else 1e-12
        sizes = np.maximum(sizes, rounding * (diag @ weights))
        rest = unpack_triangle(self.triangles("pooled") - held, symmetric=True)
        return rest, sizes / (sizes.sum() or 1)

    def expanded(self) -> "Moments":
        """Full moments, which compact ones give as an estimate."""
        if self.compact is None:
            return self
        full = np.empty((*self.means.shape, self.means.shape[1]))
        for c, variances in enumerate(self.scatter("diag")):
            # The correlations are estimated, and the variances known.
            found = np.diag(scatter := self.class_scatter(c))
            scales = np.sqrt(np.divide(variances, found, np.zeros_like(found), where=found > 0))
            full[c] = scatter * np.outer(scales, scales)
            np.fill_diagonal(full[c], variances)
        return self.but(full=full, compact=None)

    @property
    def indicators(self) -> BoolArray:
        """Which columns hold only 0 and 1, as far as the variances tell."""
        if self.diag is None:
            return np.zeros(self.means.shape[1], bool)
        scatter, means = self.diag.sum(0), self.means
        return np.abs(scatter - self.counts @ (means * (1 - means))) < 1e-6 * scatter

    def triangles(self, level: str, index: int | BoolArray | tuple[()] = ()) -> FloatArray:
        """The lower triangles of the pooled or the full scatter, or of one class's."""
        return vars(self)[level].packed(index)

    def but(self, **changes: Any) -> "Moments":
        """`dataclasses.replace`, without unpacking the scatters."""
        held = {f.name: vars(self)[f.name] for f in fields(self)}
        return Moments(**held | changes)

    def reduced(self, level: str) -> "Moments":
        dropped: dict[str, Any] = dict.fromkeys(LEVELS[LEVELS.index(level) + 1 :])
        if (level, self.level) == ("compact", "full"):
            dropped["compact"] = self._as_directions()
        if not covers(level, "pooled"):
            dropped["withheld"] = None
        return self.but(**dropped, has_class_variances=self.has_class_variances or level == "means")

    def _as_directions(self) -> Directions:
        n_features, units = self.means.shape[1], column_units(self.scatter("diag"))
        stacks, (_, kept) = [], limits(USUAL_RANK, n_features, is_sum=True)
        for c in range(len(self.counts)):
            scatter = unpack_triangle(self.triangles("full", c), symmetric=True)
            values, vectors = top_eigen(scatter / np.outer(units, units), n_features)
            stacks.append(cut(stacked(np.sqrt(values)[:, None] * vectors * units), kept, units))
        return Directions(USUAL_RANK, n_features, stacks)

    def reordered(self, columns: Sequence[int]) -> "Moments":
        order = np.array(columns)
        if np.array_equal(order, np.arange(self.means.shape[1])):
            return self
        diag = None if self.diag is None else self.diag[:, order]
        scatters = {
            level: Triangles(reorder_triangle(self.triangles(level), order))
            for level in ("pooled", "full")
            if covers(self.level, level)
        }
        compact = self.compact and self.compact.mapped(lambda rows: rows[:, order])
        withheld = self.withheld and Withheld(self.withheld.variances[order], self.withheld.n_shown)
        means = self.means[:, order]
        return self.but(means=means, diag=diag, compact=compact, withheld=withheld, **scatters)


def of_rows(
    rows: FloatArray, weights: FloatArray, codes: IntArray, level: str, rank: int = USUAL_RANK
) -> Moments:
    """Moments of rows with positive weights, whose classes are numbered 0 to C - 1."""
    sums = Scatters(level, codes.max() + 1, rows.shape[1], rank)
    add_rows(sums, rows, weights, codes)
    return finished(sums)


def merge(parts: Sequence[Moments], codes: IntArray) -> Moments:
    """Add moments, where ``codes`` gives the new class of each part's classes, laid end to end."""
    level = min((part.level for part in parts), key=LEVELS.index)
    parts = [part.reduced(level) for part in parts] if level == "compact" else parts
    rank = max(map(rank_of, parts))
    sums = Scatters(level, codes.max() + 1, parts[0].means.shape[1], rank, is_sum=True)
    add_parts(sums, parts, codes)
    exact = level == "means" or all(part.has_class_variances for part in parts)
    withheld = _joint_withheld(parts) if covers(level, "pooled") else None
    noise = _joint_noise(parts, codes)
    return finished(sums).but(has_class_variances=exact, noise=noise, withheld=withheld)


def rank_of(moments: Moments) -> int:
    return USUAL_RANK if moments.compact is None else moments.compact.rank


def add_rows(sums: Scatters, rows: FloatArray, weights: FloatArray, codes: IntArray) -> None:
    kernels: Any = active()
    if kernels.device == "numpy" or sums.level == "compact":
        return sums.add_points(rows, weights, np.ones(len(rows)), codes)
    from skghofl._stats.torch_moments import means_and_scatters

    for block in gen_batches(len(rows), max(_DEVICE_VALUES // rows.shape[1], 1)):
        held, own = np.unique(codes[block], return_inverse=True)
        arrays: Any = means_and_scatters(kernels, rows[block], weights[block], own, sums.level)
        counts: Any = np.bincount(own, weights[block])
        add_parts(sums, [Moments(counts, np.bincount(own) * 1.0, *arrays)], held)


@np.errstate(over="ignore", invalid="ignore")
def add_parts(sums: Scatters, parts: Sequence[Moments], codes: IntArray) -> None:
    """This is Chan's formula: the scatter of the parts' means, plus the parts' own scatters."""
    means, counts, n_rows = (
        np.concatenate([getattr(part, name) for part in parts])
        for name in ("means", "counts", "n_rows")
    )
    cells = ((part, c) for part in parts for c in range(len(part.counts)))
    for code, (part, c) in zip(codes, cells, strict=True) if sums.level != "means" else ():
        own = part.triangles("full", c) if sums.level == "full" else part.scatter("diag")[c]
        sums.per_class[code] += own
        if sums.level == "compact" and part.compact is not None:
            sums.stacks[code] += part.compact.stacks[c]
    for part in parts if sums.pooled.size else ():
        sums.pooled += part.triangles("pooled")
    sums.add_points(means, counts, n_rows, codes)


def finished(sums: Scatters) -> Moments:
    """The moments take over the arrays, so nothing may be added afterwards."""
    first = sums.counts, sums.n_rows, sums.means
    if sums.level == "full":
        moments = Moments.from_triangles(*first, sums.per_class)
    else:
        moments = Moments(*first, sums.per_class, Triangles(sums.pooled)).reduced(sums.level)
    arrays = [moments.counts, moments.means, moments.diag]
    if covers(sums.level, "pooled"):
        arrays.append(moments.triangles("pooled"))
    if not all(np.isfinite([a.min(), a.max()]).all() for a in arrays if a is not None):
        raise InputError("The statistics overflow float64. Scale the features or weights down.")
    if sums.level != "compact":
        return moments
    directions = Directions(sums.rank, sums.means.shape[1], sums.stacks)
    return moments.but(compact=directions if sums.is_sum else directions.cut(sums.per_class))


def _joint_noise(parts: Sequence[Moments], codes: IntArray) -> Noise | None:
    if all(part.noise is None for part in parts):
        return None
    noises = [part.noise or Noise(np.zeros(len(part.counts)), 0.0) for part in parts]
    sums: Any = np.bincount(codes, np.concatenate([noise.sums for noise in noises]))
    return Noise(sums, sum(noise.scatter for noise in noises))


def _joint_withheld(parts: Sequence[Moments]) -> Withheld | None:
    if not (cut := [part.withheld for part in parts if part.withheld]):
        return None
    variances = np.sum([own.variances for own in cut], 0)
    return Withheld(variances, sum(own.n_shown for own in cut))


def upload_bytes(
    level: str,
    rows: Sequence[float] | FloatArray,
    n_features: int,
    itemsize: int | None,
    rank: int = USUAL_RANK,
) -> int:
    """About the size of a file's numbers, for classes of so many rows; None is the usual type."""
    n_classes, triangle = len(rows), triangle_size(n_features)
    table = n_classes * n_features
    scatter = {"means": 0, "diag": table, "full": n_classes * triangle}.get(level, table + triangle)
    if level != "compact":
        return 8 * n_classes + (itemsize or 8) * (table + scatter)
    every = np.clip(np.subtract(rows, 1), 0, n_features)
    kept = np.minimum(every, rank)
    if itemsize:
        return int(8 * n_classes + itemsize * (table + scatter + kept.sum() * n_features))
    as_rows = kept.sum() + every[kept < every].sum()  # what a cut leaves may have the whole rank
    spread = min(kept.sum() * n_features + 2 * triangle, 2 * as_rows * n_features)
    return int(12 * n_classes + 2 * (table + (1 + np.sum(kept < every)) * n_features) + spread)


def memory_bytes(level: str, n_classes: int, n_features: int, rank: int = USUAL_RANK) -> int:
    matrices = {"means": 0, "diag": 0, "full": n_classes + 1}.get(level, 1)
    room, _ = limits(min(rank, n_features), n_features, is_sum=False)
    tables = {"means": 1, "compact": 2 + room}.get(level, 2)
    return 8 * n_features * (tables * n_classes + matrices * n_features)


def check_size(
    level: str,
    n_classes: int,
    n_features: int,
    max_bytes: float,
    rank: int = USUAL_RANK,
    *,
    masked_itemsize: int = 0,
) -> None:
    """Refuse statistics that would take more memory than ``max_bytes``, with any masked copy."""
    size = memory_bytes(level, n_classes, n_features, rank)
    if masked_itemsize:
        size += upload_bytes(level, np.ones(n_classes), n_features, masked_itemsize)
    if size > max_bytes:
        lower = "pooled" if level == "full" else LEVELS[max(LEVELS.index(level) - 1, 0)]
        raise InputError(
            f"{setting('moments', level)} for {counted(n_classes, 'class', 'classes')} of "
            f"{counted(n_features, 'feature')} would take {byte_size(size)}, over the limit of "
            f"{byte_size(max_bytes)}. "
            + (f"Collect {setting('moments', lower)}, use" if lower != level else "Use")
            + f" fewer features, or raise {by_caller(python='max_bytes', command='--max-gib')}."
        )
