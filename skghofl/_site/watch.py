"""What a site can see in its rows and the server cannot: wild values, wild weights and cut rows."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from skghofl._base.errors import InputError, counted, listing, setting, warn
from skghofl._base.rows import Rows
from skghofl._base.types import AnyArray, FloatArray, IntArray
from skghofl._io.source import Batch
from skghofl._privacy.disclosure.rules import Rules
from skghofl._stats.summary import Summary

_LEAST_ROWS, _LEAST_ORDINARY = 20, 5
_WILD_DEVIATIONS, _WILD_SHARE = 20, 0.9  # of the other rows; of the column's scatter
_WILD_WEIGHT = 1e4  # as a mean
_MOST_CUT = 0.1


@dataclass(frozen=True, eq=False)
class _Columns:
    """Each column's spread, and its least and greatest values."""

    n_rows: int
    means: FloatArray  # (d,)
    scatters: FloatArray  # (d,)
    ends: FloatArray  # (2, d): minus the least, and the greatest
    ties: IntArray  # (2, d): the rows that have them
    holders: AnyArray  # (2, d): the name of one such row

    @classmethod
    def of(cls, values: FloatArray, names: AnyArray) -> Self:
        means, where = values.mean(0, dtype=float), np.array([values.argmin(0), values.argmax(0)])
        ends = np.take_along_axis(values, where, 0)
        ties = np.array([np.count_nonzero(values == end, axis=0) for end in ends])
        scatters = np.square(values - means).sum(0)
        return cls(len(values), means, scatters, ends * [[-1.0], [1.0]], ties, names[where])

    def joined(self, other: "_Columns | None") -> "_Columns":
        if other is None:
            return self
        n_rows, gaps = self.n_rows + other.n_rows, other.means - self.means
        ends = np.maximum(self.ends, other.ends)
        return _Columns(
            n_rows,
            self.means + gaps * other.n_rows / n_rows,
            self.scatters + other.scatters + gaps**2 * self.n_rows * other.n_rows / n_rows,
            ends,
            np.where(self.ends == ends, self.ties, 0) + np.where(other.ends == ends, other.ties, 0),
            np.where(other.ends == ends, other.holders, self.holders),
        )


@dataclass
class OutlierMonitor:
    n_rows: int = 0
    n_cut: int = 0  # rows longer than the bound
    n_clipped: int = 0  # targets outside their range
    weight: float = 0
    heaviest: tuple[float, str] = (0, "")
    is_table: bool = False
    overall: _Columns | None = None  # of a table's columns, or else of the rows' lengths

    @np.errstate(all="ignore")
    def count_cut(self, features: FloatArray, max_norm: float | None) -> None:
        if max_norm is not None:
            self.n_cut += int(np.sum(np.linalg.norm(features, axis=1) > 1.001 * max_norm))

    @np.errstate(all="ignore")
    def add(self, rows: Rows, batch: Batch, kept: IntArray, *, by_column: bool) -> None:
        weights = np.ones(len(kept)) if batch.weights is None else batch.weights[kept]
        if not (counts := weights > 0).any():
            return
        values = rows.values if counts.all() else rows.values[counts]
        names = np.asarray(batch.names)[kept[counts]]
        if not by_column:
            values = np.sqrt(np.einsum("ij,ij->i", values, values, dtype=float))[:, None]
        self.absorb(
            OutlierMonitor(
                n_rows=len(values),
                weight=weights.sum(),
                heaviest=(weights.max(), batch.names[kept[weights.argmax()]]),
                is_table=by_column,
                overall=_Columns.of(values, names),
            )
        )

    @np.errstate(all="ignore")
    def absorb(self, other: "OutlierMonitor") -> None:
        if other.overall is None:
            return
        self.n_rows, self.n_cut = self.n_rows + other.n_rows, self.n_cut + other.n_cut
        self.n_clipped += other.n_clipped
        self.weight, self.heaviest = self.weight + other.weight, max(self.heaviest, other.heaviest)
        self.is_table, self.overall = other.is_table, other.overall.joined(self.overall)

    @np.errstate(all="ignore")
    def report(self, name: str, upload: Summary, rules: Rules) -> None:
        if self.n_clipped > _MOST_CUT * self.n_rows:
            raise InputError(
                f"{counted(self.n_clipped, 'target')} in the {self.n_rows:,} rows of {name} lie "
                f"outside {setting('target_range')}, and would be clipped to it. Check their unit, "
                "or widen the range."
            )
        if rules.max_norm is None:
            self._warn_of_weights(name)
            self._warn_of_wild_values(name, upload)
        elif self.is_table and self.n_cut > _MOST_CUT * self.n_rows:
            warn(
                f"{self.n_cut / self.n_rows:.0%} of the rows of {name} are longer than "
                f"{rules.max_norm:g}, and were scaled down to that, which distorts a table. Have "
                "every site centre and scale its columns by the same public constants, and set "
                f"{setting('max_norm')} to a length that most rows then have."
            )

    def _warn_of_weights(self, name: str) -> None:
        (weight, row), others = self.heaviest, self.weight - self.heaviest[0]
        if self.n_rows >= _LEAST_ROWS and weight > others:
            found = f"Row {row} of {name} weighs {weight:.3g}, more than all the others together."
        elif self.weight > _WILD_WEIGHT * self.n_rows:
            found = f"The rows of {name} weigh {self.weight / self.n_rows:.3g} on average."
        else:
            return
        warn(f"{found} Weights are frequencies, so that would outvote every other row. Check them.")

    def _warn_of_wild_values(self, name: str, upload: Summary) -> None:
        """Judge the rows at each end of a column by the mean and spread of the rest."""
        own = self.overall
        assert own is not None
        values, n_rest = own.ends * [[-1], [1]], own.n_rows - own.ties
        gaps = (values - own.means) * own.n_rows / n_rest
        theirs = gaps**2 * own.ties * n_rest / own.n_rows
        is_wild = (theirs > _WILD_SHARE * own.scatters) & (n_rest > own.ties)
        is_wild &= gaps**2 > _WILD_DEVIATIONS**2 * (own.scatters - theirs) / n_rest
        # A rare value in a column that is otherwise constant is no sign of a mistake.
        is_wild &= (n_rest - own.ties[::-1] >= _LEAST_ORDINARY) & (own.n_rows >= _LEAST_ROWS)
        if upload.spec.columns:  # a gap is coded as 0
            is_wild &= (values != 0) & self.is_table
        if not self.is_table:  # an encoder's rows may all have one length, but for rounding
            is_wild &= np.abs(gaps) > values - gaps
        if not is_wild.any():
            return
        columns, ends = np.nonzero(is_wild.T)
        at, names = (
            (ends[0], columns[0]),
            np.array(upload.feature_names or range(upload.n_features)),
        )
        where = f"in column {listing(names[is_wild.any(0)], 4)}" if self.is_table else "as a length"
        warn(
            f"{name} has wild values {where}: {values[at]:.4g} in {counted(own.ties[at], 'row')}, "
            f"such as row {own.holders[at]}, where the rest have about "
            f"{values[at] - gaps[at]:.4g}. They would swamp the study's statistics. If they stand "
            "for missing values, mend or drop those rows."
        )
