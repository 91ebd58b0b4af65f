"""The disclosure guard: rows pass through it into an upload, from which none can be read back.

Under a secure sum it judges what all sites have together, and merges what too few have into what
most have. That is an affine map, so the server can do it as it opens the sum, or each site
beforehand, once an exchange of masked counts has settled what.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from skghofl._base.errors import InputError, setting, warn
from skghofl._base.rows import Sample
from skghofl._base.types import BoolArray, FloatArray, IntArray
from skghofl._privacy.disclosure.cells import Cells, Waiting
from skghofl._privacy.disclosure.lengths import Lengths
from skghofl._privacy.disclosure.rules import FEWEST_SUBJECTS, Rules
from skghofl._privacy.disclosure.scatters import (
    ScatterCut,
    SubjectSums,
    cut_without_rows,
)
from skghofl._privacy.disclosure.variables import Variable, columns_of, variables_of
from skghofl._stats.coding import Coding
from skghofl._stats.curves import piece_names
from skghofl._stats.directions import allowed_directions
from skghofl._stats.life_table import TIMES, grouped
from skghofl._stats.maps import AffineMap
from skghofl._stats.moments import Moments, covers, merge
from skghofl._stats.summary import Summary

COUNTS = "(counts)"  # the class of a first exchange that holds the columns' totals
_FEW_EVENTS = 20
GAP, ANY_VALUE = "", "any value"


class Guard:
    """Judges a table's cells, and cuts the scatter of few subjects.

    The variables are a table's columns and any targets. The columns before them are embedded.
    """

    def __init__(
        self, rules: Rules, level: str, rank: int, n_features: int, variables: Sequence[Variable]
    ) -> None:
        self.rules, self.level, self.variables = rules, level, variables
        self._least = rules.least
        if rules.is_masked and rules.is_guarded:
            self._least = FEWEST_SUBJECTS  # as if no other site had the like
        if rules.is_aligned:
            self._least = max(self._least, rules.min_count or 0)
        self._n_embedded = n_features - len(columns_of(variables))
        self.subjects = SubjectSums(level if rules.cuts_scatters else "means", rank, n_features)
        self.lengths = Lengths()
        self._has_times = rules.targets is not None and rules.targets.task == "survival"
        n_folds = max(8, 2 * self._least)
        self.waiting = Waiting(self._n_embedded, variables, n_folds, self._has_times)
        self._cleared: Sequence[Variable] = ()
        self._cleared_classes: list[str] | None = None  # None is all
        self._done, self.n_held_back, self._has_rare_values = "", 0, False

    def near(self, rows: FloatArray, limit: float) -> IntArray:
        """The positions of the rows whose embeddings are not too long to go on."""
        if not (self._n_embedded and self.rules.is_guarded):
            return np.arange(len(rows))
        return self.lengths.within(rows[:, : self._n_embedded], limit)

    def passed(self, sample: Sample, subjects: IntArray | None) -> Sample:
        """The rows that may go into the upload at once."""
        self.subjects.add(self.without_times(sample), subjects)
        return self.waiting.add(sample, subjects) if self.variables and self._least else sample

    def without_times(self, sample: Sample) -> Sample:
        """For the moments. Those of a time and its event would show a late event's time."""
        if not self._has_times:
            return sample
        return replace(
            sample, values=sample.values * np.r_[np.ones(sample.values.shape[1] - 2), 0, 1]
        )

    def thinned(self) -> list[Sample]:
        """As many of the waiting rows as may go on, so that a worker hands back few."""
        return [self.waiting.thin()] if self.waiting.samples else []

    def absorb(self, other: "Guard") -> None:
        self.subjects.absorb(other.subjects)
        self.lengths.absorb(other.lengths)
        self.waiting.absorb(other.waiting)

    def evened(self) -> list[Sample]:
        """The rows that waited, with no cell that singles a subject out."""
        if not self.waiting.samples:
            return []
        cells, n_changes = Cells(*self.waiting.held(), list(self.variables)), -1
        labels = cells.sample.labels
        if self._has_times and self.rules.cuts_scatters and self.waiting.is_whole:
            _censor_lone_event(cells)
        cells.sample = replace(cells.sample, labels=self.waiting.classes_of(cells.sample))
        while n_changes < cells.n_changes:  # each change may bring another
            n_changes = cells.n_changes
            self._even(cells)
        self._done, self.n_held_back = cells.describe(), int(np.sum(~cells.is_kept))
        self._has_rare_values = cells.has_rare_values
        return [replace(cells.sample, labels=labels).take(cells.is_kept)]

    def report(self, name: str) -> None:
        if self._done:
            text = f"Rare values would single out subjects of {name}, so {self._done}."
            may_count = not (self.rules.is_counted or self.rules.is_aligned)
            if self.rules.is_masked and may_count and self._has_rare_values:
                text += (
                    f" With {setting('count_first', True)}, values that other sites have are kept."
                )
            warn(text)

    def _even(self, cells: Cells) -> None:
        rules, least, labels = self.rules, self._least, np.unique(cells.sample.labels)
        is_by_class = covers(self.level, "compact")
        if rules.is_guarded and covers(self.level, "pooled"):
            self._even_far_values(cells, [None, *labels] if is_by_class else [None])
        if rules.is_masked:
            if rules.is_aligned:
                cells.even_rare_values(cells.rows_of(), least)
            # Counts are of rows, and so miss a value that one subject has in many.
            if not rules.is_counted or cells.n_subjects(cells.rows_of()) < len(cells.rows_of()):
                cells.even_lone_rows(cells.rows_of(), self.variables)
            else:  # they also miss a pair of common values that an interaction singles out
                crossed = [v for v in self.variables if v.interact or v.kind == "interaction"]
                cells.even_lone_rows(cells.rows_of(), crossed)
            return
        for label in labels:
            if cells.n_subjects(rows := cells.rows_of(label)) < least:
                cells.is_kept[rows] = False
            elif is_by_class or rules.min_count:
                unbiased = self.waiting.is_whole and bool(rules.min_count)
                cells.even_rare_values(rows, least, unbiased=unbiased)
            else:  # a class's mean of one subject's value is that value
                cells.even_rare_values(rows, 2, numbers_only=True)
        cells.even_rare_values(cells.rows_of(), least)
        # Where the rows are too few for all products, they may be enough for the targets'.
        n_columns = len(self.variables) - (len(rules.targets.names) if rules.targets else 0)
        for variables in (self.variables, self.variables[n_columns:], []):
            if cells.even_lone_rows(cells.rows_of(), variables):
                self._cleared = variables
                break
        if is_by_class:
            self._cleared_classes = [
                str(label)
                for label in labels
                if cells.even_lone_rows(cells.rows_of(label), self.variables)
            ]

    def _even_far_values(self, cells: Cells, labels: Sequence[object]) -> None:
        numbers = [each for each in self.variables if each.kind in ("number", "target")]
        if self._has_times:  # which are in no moment
            numbers = numbers[:-2]
        # A changed cell would leave a large residual, and so tilt a regression.
        may_change = not any(each.kind == "target" for each in numbers)
        for label in labels:
            cells.even_far_values(cells.rows_of(label), numbers, may_change=may_change)

    def shown(self, summary: Summary) -> Summary:
        """The upload, with no more of its scatters than its subjects are enough for."""
        if not self.rules.cuts_scatters:
            return summary
        groups, labels = np.arange(summary.n_features), [*map(str, summary.classes.tolist())]
        for variable in self.variables:
            groups[variable.columns] = variable.columns[0]
        classes = labels if self._cleared_classes is None else self._cleared_classes
        moments, cleared = summary.moments, columns_of(self._cleared)
        cut = ScatterCut(moments, labels, self.subjects, self._n_embedded, groups, cleared, classes)
        return replace(summary, moments=cut.shown())


def _censor_lone_event(cells: Cells) -> None:
    """An event with no one else at risk adds nothing to a Cox model's sums.

    It does add to the sum of the rows with events, so among few, the difference would be its row.
    """
    times, events = cells.sample.values[:, -2:].T
    is_last = times == times.max()
    if cells.n_subjects(np.flatnonzero(is_last)) == 1 and events.sum() < _FEW_EVENTS:
        events[is_last] = 0


class Merge(NamedTuple):
    """A rare value of a column, and what it becomes. With no column, a class that stays."""

    column: str
    rare: str | float
    common: str | float

    def __str__(self) -> str:
        if not self.column:
            return f"the class {self.rare!r}"
        words: dict[str | float, str] = {GAP: "a missing value", ANY_VALUE: ANY_VALUE}
        return f"{words.get(self.rare, repr(self.rare))} in {self.column!r}"


def as_counts(summary: Summary) -> Summary:
    """For the first exchange: each class's rows, and each column's total over all classes."""
    moments, none = summary.moments.reduced("diag"), np.zeros_like(summary.moments.means)
    total = merge([moments], np.zeros(len(moments.counts), int))
    by_class = Moments(moments.counts, moments.n_rows, none, none)
    classes, codes = np.unique([COUNTS, *map(str, summary.classes)], return_inverse=True)
    return replace(summary.moments_only(), classes=classes, moments=merge([total, by_class], codes))


def rare_in(summary: Summary, least: int) -> list[Merge]:
    """Of a sum of uploads, or of counts. Weights that are no whole numbers hide the rows."""
    moments, is_counts = summary.moments, summary.classes == COUNTS
    if np.abs(moments.counts - moments.counts.round()).max() > 1e-4:
        return []
    is_small = (moments.counts < least - 0.5) & ~is_counts
    if (is_small | is_counts).all():
        raise InputError(f"All sites together have fewer than {least} rows in every class.")
    rows = is_counts if is_counts.any() else ~is_small
    sums, n_rows = moments.counts[rows] @ moments.means[rows], moments.counts[rows].sum()
    squares = _squares(moments)[rows].sum(0)
    found = [Merge("", str(label), GAP) for label in summary.classes[is_small]]
    for variable in _variables(summary):
        totals = sums[variable.columns]
        sizes = _sizes(variable, totals, squares[variable.columns[0]], n_rows)
        common = max(sizes, key=sizes.__getitem__)
        for state, size in sizes.items():
            if 0.5 < size < least - 0.5 and state != common:
                usual = (
                    variable.usual_number(totals, sizes[common]) if common == ANY_VALUE else common
                )
                found.append(Merge(variable.name, state, usual))
        if variable.knots:
            names = piece_names(variable.name, variable.knots)
            rare = variable.rare_pieces(totals, squares[variable.columns], n_rows, least)
            found += [Merge(variable.name, names[piece], earlier) for piece, earlier in rare]
    return found


def _squares(moments: Moments) -> FloatArray:
    """Each class's sum of squares in each column; NaN where the moments are means alone."""
    scatters = np.nan if moments.diag is None else moments.diag
    return scatters + moments.counts[:, None] * moments.means**2


def _variables(summary: Summary) -> list[Variable]:
    """Those of a table and its labels."""
    coding, targets = Coding.of(summary.spec), summary.spec.targets
    variables = variables_of(coding, targets, summary.feature_names, range(summary.n_features))
    return [variable for variable in variables if variable.kind != "target"]


def _sizes(
    variable: Variable, sums: FloatArray, square: float, n_rows: float
) -> dict[str | float, float]:
    """The rows of each value that the sums tell apart."""
    if variable.kind == "category":
        return {**dict(zip(variable.categories, sums, strict=True)), GAP: n_rows - sums.sum()}
    if variable.kind == "interaction":  # it is never over 1, so it has at least so many rows
        return {GAP: np.inf, ANY_VALUE: max(square, square > 1e-12)}
    n_gaps, ones = sums[len(variable.knots) + 1 :].sum(), sums[0]
    if not variable.knots and abs(square - ones) < 1e-6 and abs(ones - round(ones)) < 1e-6:
        return {0.0: n_rows - n_gaps - ones, 1.0: ones, GAP: n_gaps}
    return {ANY_VALUE: n_rows - n_gaps, GAP: n_gaps}


def merge_map(summary: Summary, merges: Sequence[Merge]) -> tuple[AffineMap, FloatArray]:
    """The map of rows that merges these values, and each class's sums of squares after it."""
    width, moments = summary.n_features, summary.moments
    # With a last column of ones, every row of a value is marked by a linear function.
    matrix, unit, squares = np.eye(width + 1), np.eye(width + 1), _squares(moments)
    sums = moments.counts[:, None] * np.c_[moments.means, np.ones(len(moments.counts))]
    variables = {variable.name: variable for variable in _variables(summary)}
    for column, rare, common in merges:
        if (variable := variables.get(column)) is None:
            continue
        at, step = variable.columns, unit.copy()
        old, new = variable.coded(rare), variable.coded(common)
        if variable.knots and rare in (names := piece_names(column, variable.knots)):
            # The piece becomes as full as the earlier one, or wholly full, or empty.
            piece, earlier, fulls = names.index(rare), int(common), np.diff([0, *variable.knots])
            if earlier == piece:
                step[:, at[piece]] = squares[:, at[piece]] = 0
            elif earlier < 0:
                step[:, at[piece]] = fulls[piece] * (unit[-1] - unit[at[-1]])
                squares[:, at[piece]] = fulls[piece] * sums @ matrix @ step[:, at[piece]]
            else:
                gain = fulls[piece] / fulls[earlier]
                step[:, at[piece]] = gain * unit[at[earlier]]
                squares[:, at[piece]] = gain**2 * squares[:, at[earlier]]
        elif rare == ANY_VALUE:
            step[:, at] = np.outer(unit[-1], new)
            squares[:, at] = np.outer(moments.counts, new**2)
        else:
            marks = _marks(unit, variable, rare)
            step[:, at] += np.outer(marks, new - old)
            squares[:, at] += np.outer(sums @ matrix @ marks, new**2 - old**2)
        matrix = matrix @ step
    return AffineMap(np.zeros(width), matrix[:-1, :-1], matrix[-1, :-1]), squares


def merged(summary: Summary, merges: Sequence[Merge]) -> Summary:
    """The statistics of the rows with these values merged."""
    if not (merges := [each for each in merges if each.column]):
        return summary
    moments, (affine, squares) = summary.moments, merge_map(summary, merges)
    is_changed = (affine.matrix != np.eye(summary.n_features)).any(0) | (affine.destination != 0)
    if not is_changed.any():
        return summary
    pushed = affine.push(moments)
    if moments.diag is not None and moments.full is None:
        diag = squares - moments.counts[:, None] * pushed.means**2
        rounding = 1e-12 * np.maximum(abs(squares), _squares(moments))
        diag = np.where(is_changed, np.where(diag > rounding, diag, 0), moments.diag)
        pushed = pushed.but(diag=diag, has_class_variances=moments.has_class_variances)
    if summary.spec.marks:  # a refinement must score its rows as they are here
        summary = summary.with_spec(replace(summary.spec, merges=(*summary.spec.merges, *merges)))
    return replace(summary, moments=pushed, likelihood=affine.carry(summary.likelihood))


def _marks(unit: FloatArray, variable: Variable, value: str | float) -> FloatArray:
    """The function of a row that is 1 where it has this value, and else 0."""
    columns = unit[variable.columns]
    if value == GAP:
        return unit[-1] - columns.sum(0) if variable.kind == "category" else columns[-1]
    if variable.kind == "category":
        return columns[variable.categories.index(value)]
    return columns[0] if value == 1 else unit[-1] - columns.sum(0)


def guarded_sum(summary: Summary) -> Summary:
    """What the server may keep of a sum that it has opened."""
    spec, protection = summary.spec, summary.spec.protection
    least = max(protection.min_count or 0, FEWEST_SUBJECTS if protection.guarded else 0)
    if not least or (spec.bound and protection.noise):
        return summary
    if spec.task == "survival":
        summary = _without_rare_intervals(summary, least)
    merges = rare_in(summary, least)
    small = [each for each in merges if not each.column]
    if spec.bound:  # its columns are scaled
        merges = small
    if merges:
        warn(
            f"All sites together have fewer than {least} rows of {listing_of(merges)}. A rare "
            "class is left out of the sum, and a rare value counts as a more common one."
        )
    is_kept = ~np.isin(summary.classes.astype(str), [each.rare for each in small])
    summary = merged(_of_classes(summary, is_kept), merges)
    n_rows = int(summary.moments.counts.sum())
    is_large = n_rows - len(summary.classes) >= summary.n_features
    if not protection.guarded or is_large or spec.coding:
        return summary
    return replace(summary, moments=cut_without_rows(summary.moments, allowed_directions(n_rows)))


def _without_rare_intervals(summary: Summary, least: int) -> Summary:
    """Sites join such intervals themselves, but one with only a few events has too few to join."""
    if summary.moments.counts @ summary.moments.means[:, -1] < least - 0.5:
        raise InputError(f"All sites together have fewer than {least} events.")
    if (likelihood := summary.likelihood) is None or likelihood.life is None:
        return summary
    events, at_risk, risks = likelihood.life
    if abs(events - events.round()).max() > 1e-4:  # such weights hide the rows
        return summary
    times = np.repeat(TIMES, events.round().astype(int))
    times = grouped(times, np.arange(len(times)), least)
    joined = np.bincount(TIMES.searchsorted(times), minlength=len(TIMES))
    left = at_risk + (joined - events)[::-1].cumsum()[::-1]
    life = np.array([joined, left, risks * left / np.maximum(at_risk, 1e-9)])
    return replace(summary, likelihood=replace(likelihood, life=life))


def listing_of(merges: Sequence[Merge]) -> str:
    return "; ".join(map(str, merges[:8])) + ("; and more" if merges[8:] else "")


def _of_classes(summary: Summary, is_kept: BoolArray) -> Summary:
    """A pooled scatter cannot give up a class's part, so the other classes share that."""
    if is_kept.all():
        return summary
    moments = summary.moments
    counts, n_rows, means = moments.counts[is_kept], moments.n_rows[is_kept], moments.means[is_kept]
    if moments.level == "full":
        kept = Moments.from_triangles(counts, n_rows, means, moments.triangles("full", is_kept))
    else:
        kept = moments.but(counts=counts, n_rows=n_rows, means=means)
        if (diag := moments.diag) is not None:
            shares = counts / counts.sum() * (moments.level == "pooled")
            kept = kept.but(diag=diag[is_kept] + np.outer(shares, diag[~is_kept].sum(0)))
    return replace(summary.moments_only(), classes=summary.classes[is_kept], moments=kept)
