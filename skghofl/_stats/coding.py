"""A table's rows as a site uploads them, and the imputation that the server then works out.

A number is coded as (its value or 0, whether it is missing), and a category as one 0 or 1 for each.
Filling in a mean is then an affine map, which statistics go through exactly.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.linalg import block_diag

from skghofl._base.errors import InputError, listing, setting, warn
from skghofl._base.types import BoolArray, FloatArray, IntArray
from skghofl._io.schema import Schema
from skghofl._spec.spec import CodingRecord, Spec
from skghofl._stats.maps import AffineMap
from skghofl._stats.moments import Moments

_ROUNDING = 1e-12  # of a scatter that is a difference of larger ones


class Coding:
    """Its values are the numbers and the categories' 0 or 1; the numbers' gaps come after them.

    With ``max_norm``, each column gets an equal share of a row's length. ``n_embedded`` features
    stand before the columns, and pass through.
    """

    def __init__(self, schema: Schema, max_norm: float | None = None, n_embedded: int = 0) -> None:
        unbounded = [c.name for c in schema.features if c.type == "number" and not c.range]
        if max_norm and unbounded:
            raise InputError(
                f"Differential privacy scales numbers by their ranges, but {listing(unbounded)} "
                f"has none. Give each a range, or leave {setting('epsilon')} out until it has."
            )
        self.schema, self.max_norm, self.n_embedded = schema, max_norm, n_embedded
        counts = np.array([len(column.categories) or 1 for column in schema.features])  # of values
        self.is_number = np.array([column.type == "number" for column in schema.features])
        self.firsts = counts.cumsum() - counts  # the position of each column's first value
        self.owners = np.repeat(np.arange(len(counts)), counts)  # the column of each value
        self.first_categories = self.firsts[(counts > 1) & (not max_norm)]  # of those with several
        self.n_values, n_numbers = len(self.owners), int(self.is_number.sum())
        self.width = n_embedded + self.n_values + n_numbers

        # The bound on the columns, and on any embedding, which then gets half of the square.
        self.block_norm = max_norm and max_norm / math.sqrt(2 if n_embedded else 1)
        share = self.block_norm / math.sqrt(len(counts)) if self.block_norm else 1.0
        # Under a bound, categories are centred. They are then shorter, and so can be scaled up.
        centres = (counts > 1) / counts * bool(max_norm)
        self.sizes = share / np.sqrt(1 - centres)  # what each column is multiplied by
        self.shifts = np.pad((centres * self.sizes)[self.owners], (0, n_numbers))  # then taken off

    @classmethod
    def of(cls, spec: Spec) -> Self | None:
        """That of rows which are coded, and not yet imputed."""
        if (record := spec.coding) is None:
            return None
        # Versions of the rules differ only in how cells are read.
        return cls(spec.columns[0], record.max_norm, record.n_embedded)

    @property
    def record(self) -> CodingRecord:
        digest = self.schema.digest(with_ranges=bool(self.max_norm))
        return CodingRecord(digest, self.max_norm, self.n_embedded)

    @property
    def indicators(self) -> IntArray:
        """The positions of the coded columns that are no numbers."""
        return np.delete(np.arange(self.n_embedded, self.width), self.firsts[self.is_number])

    @cached_property
    def names(self) -> list[str]:
        """Of the coded columns."""
        values = [
            name
            for column in self.schema.features
            for name in [f"{column.name}={category}" for category in column.categories]
            or [column.name]
        ]
        return values + _gap_names(np.array(self.schema.names)[self.is_number])

    def code(self, table: pd.DataFrame) -> FloatArray:
        """The columns of a table that its schema has read."""
        values, gaps = [], []
        for column, size in zip(self.schema.features, self.sizes, strict=True):
            cells = table[column.name]
            if column.type == "category":
                codes = cells.cat.codes.to_numpy()
                values.append(size * (codes[:, None] == np.arange(len(column.categories))))
                continue
            if self.max_norm and column.range:
                cells = 2 * (cells - column.range[0]) / np.ptp(column.range) - 1
            values.append(size * cells.fillna(0))
            gaps.append(size * cells.isna())
        return np.column_stack([*values, *gaps]) - self.shifts

    def beside(self, embedded: ArrayLike, table: pd.DataFrame) -> FloatArray:
        """Embedded rows, followed by the coded columns of their table."""
        rows = np.asarray(embedded, np.float64)
        if self.max_norm and self.block_norm:
            lengths = np.linalg.norm(rows, axis=1, keepdims=True)
            rows = rows * self.block_norm / np.maximum(lengths, self.max_norm)
        return np.c_[rows, self.code(table)]

    @cached_property
    def gap_map(self) -> tuple[FloatArray, FloatArray]:
        """The matrix and offset from coded columns, unshifted, to whether each column is a gap."""
        columns = np.arange(len(self.is_number))
        of_categories = (self.owners[:, None] == columns) & ~self.is_number
        of_numbers = columns[self.is_number, None] == columns
        return np.r_[-1.0 * of_categories, of_numbers] / self.sizes, 1.0 - self.is_number

    def parts(self, coded: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The values in coded rows or means, and the share of gaps in each."""
        columns = coded[..., self.n_embedded : self.width] + self.shifts
        matrix, offset = self.gap_map
        return columns[..., : self.n_values], (columns @ matrix + offset)[..., self.owners]

    @np.errstate(all="ignore")
    def as_observed(self, moments: Moments) -> tuple[FloatArray, FloatArray]:
        """Class means and the scatter as if no row had a gap; NaN where too few have a value."""
        values, gaps = self.parts(moments.means)
        counts, means = moments.counts[:, None] * (1 - gaps), moments.means.copy()
        scatter = np.full(means.shape[1], np.nan) if moments.diag is None else moments.diag.sum(0)
        at = slice(self.n_embedded, self.n_embedded + self.n_values)
        means[:, at.stop : self.width] = scatter[at.stop : self.width] = 0
        known = np.where(gaps < 0.5, values / (1 - gaps), np.nan)
        lost = np.nansum(counts * gaps * (values / (1 - gaps)) ** 2, 0, where=counts > 1e-6)
        shares = counts.sum(0) / moments.counts.sum()
        means[:, at] = known
        scatter[at] = np.where(shares > 0.5, np.maximum(scatter[at] - lost, 0) / shares, 0)
        return means, scatter


@dataclass(frozen=True, eq=False)
class Imputation:
    """From coded columns to the values with their gaps filled, and flags for those gaps."""

    coding: Coding
    fills: FloatArray  # of each value
    flagged: IntArray  # the positions of those columns
    references: IntArray  # the values that the other categories are set against
    unused: IntArray  # the columns in which no row had a value

    @classmethod
    def of(cls, coding: Coding, mean: FloatArray, n_rows: float, *, is_noised: bool) -> Self:
        """From the mean of the coded rows."""
        (values, gaps), least = coding.parts(mean), min(1e-6, 0.5 / n_rows)
        is_known = 1 - gaps > least
        unused = np.arange(0) if is_noised else np.flatnonzero(~is_known[coding.firsts])
        if len(unused):
            unknown = np.array(coding.schema.names)[unused]
            warn(f"No row has a value in {listing(unknown)}, so the model makes no use of it.")
        fills = np.divide(values, 1 - gaps, np.zeros_like(values), where=is_known)
        if coding.max_norm:  # noise would drown a flag, and can take a mean out of its range
            ends = (coding.sizes * coding.is_number)[coding.owners], coding.sizes[coding.owners]
            return cls(coding, fills.clip(-ends[0], ends[1]), np.arange(0), np.arange(0), unused)
        is_wanted = [column.flag_gaps for column in coding.schema.features]
        flagged = np.flatnonzero(((gaps > least) & is_known)[coding.firsts] & is_wanted)
        # Against a category with no rows, no other would have an estimate.
        held = [
            first + np.argmax(fills[coding.owners == coding.owners[first]] > least)
            for first in coding.first_categories
        ]
        return cls(coding, fills, flagged, np.array(held, int), unused)

    @property
    def used_columns(self) -> list[str]:
        return np.delete(self.coding.schema.names, self.unused).tolist()

    @property
    def complete_columns(self) -> list[str]:
        """Those in which every row is known to have had a value, so that no site lacks them."""
        if self.coding.max_norm:
            return []
        features, with_gaps = self.coding.schema.features, {*self.flagged, *self.unused}
        return [c.name for at, c in enumerate(features) if c.flag_gaps and at not in with_gaps]

    @cached_property
    def kept(self) -> IntArray:
        """Of the values. Noise calls for them all, and so for no references."""
        return np.delete(np.arange(self.coding.n_values), self.references)

    @cached_property
    def names(self) -> list[str]:
        coding = self.coding
        return [
            *(f"embedding{number}" for number in range(coding.n_embedded)),
            *(coding.names[at] for at in self.kept),
            *_gap_names(coding.schema.names[at] for at in self.flagged),
        ]

    def __call__(self, coded: FloatArray) -> FloatArray:
        values, gaps = self.coding.parts(coded)
        filled, flags = np.where(gaps > 0.5, self.fills, values), self._of_flags(gaps) > 0.5
        return np.c_[coded[:, : self.coding.n_embedded], filled[:, self.kept], flags]

    def _of_flags(self, by_value: FloatArray) -> FloatArray:
        return by_value[:, self.coding.firsts[self.flagged]]

    def push(self, moments: Moments, is_constant: BoolArray) -> Moments:
        """The moments of the imputed rows. Any targets after the coded columns pass through."""
        coding, (to_gaps, of_gaps) = self.coding, self.coding.gap_map
        matrix = np.eye(len(to_gaps), coding.n_values) + to_gaps[:, coding.owners] * self.fills
        # Rounding would give a constant column a spread, which a head would take for signal.
        offset = np.where(is_constant, 1, of_gaps[coding.owners]) * self.fills
        matrix = np.c_[(matrix * ~is_constant)[:, self.kept], to_gaps[:, self.flagged]]
        offset = np.r_[offset[self.kept], of_gaps[self.flagged]]
        ends = coding.n_embedded, moments.means.shape[1] - coding.width
        whole = block_diag(np.eye(ends[0]), matrix, np.eye(ends[1]))
        pushed = AffineMap(np.pad(-coding.shifts, ends), whole, np.pad(offset, ends)).push(moments)
        if moments.level in ("means", "full") or not moments.has_class_variances:
            return pushed
        # A general map loses the classes' variances, but this one's follow from those before it.
        diag = moments.scatter("diag")
        gaps = self._of_flags(coding.parts(moments.means)[1]).clip(0, 1)
        values = (self._scatters(moments) * ~is_constant)[:, self.kept]
        flags = moments.counts[:, None] * gaps * (1 - gaps)
        diag = np.c_[diag[:, : ends[0]], values, flags, diag[:, coding.width :]]
        return pushed.but(diag=diag, has_class_variances=True)

    def _scatters(self, moments: Moments) -> FloatArray:
        """Each class's, of the imputed values. No row has both a value and its gap."""
        (values, gaps), fills = self.coding.parts(moments.means), self.fills
        coded = moments.scatter("diag")[:, self.coding.n_embedded :][:, : len(fills)]
        added = moments.counts[:, None] * gaps * fills * (fills * (1 - gaps) - 2 * values)
        return np.maximum(coded + added, 0)

    def constants(self, total: Moments) -> BoolArray:
        """Which values are the same in every row that has them."""
        if total.diag is None or total.noise is not None:
            return np.zeros(len(self.fills), dtype=bool)
        values, gaps = self.coding.parts(total.means)
        between = total.counts @ (values + (gaps - 1) * self.fills) ** 2
        scatter = self._scatters(total).sum(0) + between
        return scatter <= _ROUNDING * (total.counts @ gaps) * self.fills**2


def _gap_names(columns: Iterable[str]) -> list[str]:
    return [f"{name} is missing" for name in columns]
