"""Keeping a table's subjects from being singled out.

A column that is not zero for one subject alone gives that subject's whole row, as its products with
the others. So does any such combination of columns and classes, and nearly so a value that holds
most of its column's variance. The cell that stands out is given a value that others have, which
loses less than the row would.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from skghofl._base.errors import counted, listing
from skghofl._base.labels import label_codes
from skghofl._base.rows import Sample, joined_samples
from skghofl._base.types import AnyArray, BoolArray, FloatArray, IntArray
from skghofl._privacy.disclosure.variables import MISSING, Variable, columns_of

_SUBJECTS_A_COLUMN = 2  # with fewer, the products of 0/1 columns are apt to fix the rows
_ALONE = 0.99  # the leverage at which a combination is as good as one subject's
_FAR_SHARE = 0.8  # of a column's variance; its products then give a row to half a deviation
_FAR_DEVIATIONS = 10  # of the other rows; at a small site an ordinary value may have that share
_LEAST_ROWS, _LEAST_OF_CLASS = 10, 3  # among fewer, the deviation is unsure
_MOST_CHANGES = 3  # of a row's cells; past that the row stays at the site
_MINOR_SHARE = 0.25
_OFF_SPAN = 1e-4  # in standard units
_SPARSE = 0.05  # the share of cells that are not zero, below which sparse products are quicker
_MOST_ROWS = 20_000  # that wait as a matter of course
_USUAL, _KNOT = "became a typical or missing value", "moved to a knot"
_CLIPPED = "became the next most extreme value"


@dataclass
class Cells:
    """A site's rows while the guard evens them out."""

    sample: Sample  # its values are changed in place
    owners: IntArray
    variables: list[Variable]
    is_kept: BoolArray = field(init=False)
    _changed: set[tuple[int, str, str, bytes]] = field(default_factory=set)  # where, how, to what

    def __post_init__(self) -> None:
        self.sample = replace(self.sample, values=np.array(self.sample.values, order="F"))
        self.is_kept = np.ones(len(self.owners), bool)
        distinct, self.owners = np.unique(self.owners, return_inverse=True)
        self._has_repeats = len(distinct) < len(self.owners)

    @property
    def n_changes(self) -> int:
        return len(self._changed) + int(np.sum(~self.is_kept))

    def rows_of(self, label: object = None) -> IntArray:
        return np.flatnonzero(self.is_kept & (label is None or self.sample.labels == label))

    def n_subjects(self, rows: IntArray) -> int:
        return len(np.unique(self.owners[rows])) if self._has_repeats else len(rows)

    def _sizes(self, rows: IntArray, n_states: int, states: IntArray) -> IntArray:
        """The subjects in each state, with those that lack a value last."""
        states = states % (n_states + 1)
        if self._has_repeats:
            states = np.unique(self.owners[rows] * (n_states + 1) + states) % (n_states + 1)
        return np.bincount(states, minlength=n_states + 1)

    def _coded(self, rows: IntArray, columns: IntArray) -> FloatArray:
        return self.sample.values.T[np.ix_(columns, rows)].T

    def _set(
        self, rows: IntArray, variable: Variable, value: FloatArray, how: str = _USUAL
    ) -> None:
        values = self.sample.values
        rows = rows[(values[np.ix_(rows, variable.columns)] != value).any(1)]
        change = variable.name, how, value.tobytes()
        self._changed.update((row, *change) for row in rows.tolist())
        values[rows] = _with_cell(values[rows], variable, value)

    def even_rare_values(
        self, rows: IntArray, least: int, *, numbers_only: bool = False, unbiased: bool = False
    ) -> None:
        """Move each value, known or missing, that too few of these subjects have to a usual one."""
        for variable in self.variables if len(rows) else ():
            if variable.kind == "number" or (variable.kind == "category" and not numbers_only):
                self._even_states(rows, variable, least, numbers_only, unbiased)
            if variable.knots:
                self._even_pieces(rows, variable, least)

    def _even_states(
        self, rows: IntArray, variable: Variable, least: int, numbers_only: bool, unbiased: bool
    ) -> None:
        coded, n_states = self._coded(rows, variable.columns), len(variable.categories) or 2
        states = variable.states(coded, least)
        while True:
            sizes = self._sizes(rows, n_states, states)
            held = np.arange(MISSING, n_states)[::-1]  # of equally rare states, the last goes first
            held = held[sizes[held] > 0]
            order = held[sizes[held].argsort(kind="stable")]
            if len(order) < 2 or sizes[rarest := order[0]] >= least:
                return
            if numbers_only and (rarest == MISSING or not self._is_measured(variable)):
                return
            # "Not known" is true, where any other value would be false.
            common = MISSING if rarest != MISSING and sizes[MISSING] >= least else order[-1]
            value, at = variable.typical(coded, np.flatnonzero(states == common)), states == rarest
            moved = rows[at]
            if unbiased and rarest != MISSING:
                moved = self._alike(moved, variable, len(moved) / len(rows))
            self._set(moved, variable, value)
            coded[at], states[at] = value, common
            if variable.kind == "number":  # whose states depend on all its values
                states = variable.states(coded, least)

    def _even_pieces(self, rows: IntArray, variable: Variable, least: int) -> None:
        numbers = variable.numbers(self._coded(rows, variable.columns))
        count = partial(self._sizes, rows, len(variable.knots) + 1)
        knots = variable.at_common_knots(numbers, count, least)
        for knot in np.unique(knots[is_moved := abs(knots - numbers) > 0]):
            self._set(rows[is_moved & (knots == knot)], variable, variable.coded(knot), _KNOT)

    def _alike(self, rows: IntArray, variable: Variable, share: float) -> IntArray:
        """To take a value from one class alone would make it a false sign of the others.

        So it goes from all, unless it is common, or truly such a sign.
        """
        values, kept, columns = self.sample.values, self.rows_of(), variable.columns
        if variable.kind == "category":
            columns = columns[values[rows[0], columns] > 0]
        alike = kept[(values[np.ix_(kept, columns)] == values[rows[0], columns]).all(1)]
        is_minor = len(alike) / len(kept) < min(_MINOR_SHARE, share / _MINOR_SHARE)
        return np.union1d(rows, alike) if is_minor else rows

    def _is_measured(self, variable: Variable) -> bool:
        values = variable.numbers(self.sample.values[:, variable.columns])
        return len(np.unique(np.nan_to_num(values))) > 2

    def even_far_values(
        self, rows: IntArray, variables: Sequence[Variable], *, may_change: bool
    ) -> None:
        """Clip a subject who holds most of a column's variance, or else keep that subject back."""
        classes, owners = label_codes(self.sample.labels[rows])[1], self.owners[rows]
        for variable in variables:
            coded = self._coded(rows, variable.columns).astype(float)
            numbers = variable.numbers(coded)
            known = np.flatnonzero(~np.isnan(numbers) & self.is_kept[rows])
            for piece in coded.T[: len(variable.knots) + 1] if len(known) >= _LEAST_ROWS else ():
                is_far = _dominant(piece[known], classes[known], owners[known])
                if not (is_far.any() and self._is_measured(variable)):
                    continue
                if not may_change:
                    self.is_kept[rows[known[is_far]]] = False
                    break
                others = known[~is_far]
                for at in known[is_far]:
                    if len(alike := numbers[others[classes[others] == classes[at]]]):
                        clipped = numbers[at].clip(alike.min(), alike.max())
                        if clipped != numbers[at]:
                            self._set(rows[[at]], variable, variable.coded(clipped), _CLIPPED)

    def even_lone_rows(self, rows: IntArray, variables: Sequence[Variable]) -> bool:
        """Return whether these rows are enough for their products to be shown."""
        columns = columns_of(variables)
        before = self.sample.values[rows], self.is_kept.copy(), set(self._changed)
        while len(columns) and len(kept := rows[self.is_kept[rows]]):
            labels = self.sample.labels[kept]
            classes = (labels[:, None] == np.unique(labels)).astype(float)
            design = sparse_if_quicker(np.c_[_standardised(self._coded(kept, columns))[0], classes])
            values, vectors = np.linalg.eigh(design.T @ design + np.zeros(design.shape[1]))
            is_used = values > 1e-10 * values[-1]
            n_columns = is_used.sum() - classes.shape[1]
            if self.n_subjects(kept) - classes.shape[1] < _SUBJECTS_A_COLUMN * n_columns:
                break
            whitened = design @ (vectors[:, is_used] / np.sqrt(values[is_used]))
            is_alone = _alone(whitened, self.owners[kept])
            if not is_alone.any():
                return True
            if is_alone.all():
                break
            self._hide(kept, is_alone, classes, variables)
        self.sample.values[rows], self.is_kept, self._changed = before
        return not len(columns)

    def _hide(
        self,
        rows: IntArray,
        is_alone: BoolArray,
        classes: FloatArray,
        variables: Sequence[Variable],
    ) -> None:
        """Change as few cells as bring each lone row among the others."""
        columns = columns_of(variables)
        values = self.sample.values
        others = values[rows[~is_alone]].astype(float)
        centre, is_varied = others[:, columns].mean(0), np.ptp(others[:, columns], 0) > 0
        spreads = np.where(is_varied, others.std(0)[columns], values[rows].std(0, float)[columns])
        spreads[spreads == 0] = 1
        design = np.c_[(others[:, columns] - centre) / spreads, classes[~is_alone]]
        inverse = np.linalg.inv(design.T @ design + 1e-8 * np.eye(design.shape[1]))
        choices = [choice for variable in variables for choice in _usual_cells(variable, others)]

        def odds(candidates: FloatArray, of_class: FloatArray) -> FloatArray:
            """Of a leverage, were each candidate to join the others."""
            scaled = (candidates[:, columns] - centre) / spreads
            points = np.c_[scaled, np.tile(of_class, (len(candidates), 1))]
            return np.vecdot(points @ inverse, points)

        most, n_changes = _ALONE / (1 - _ALONE), self.n_changes
        for row, of_class in zip(rows[is_alone], classes[is_alone], strict=True):
            best, steps = values[[row]].astype(float), list[int]()
            while odds(best, of_class)[0] >= most and choices and len(steps) < _MOST_CHANGES:
                candidates = np.concatenate([_with_cell(best.copy(), *each) for each in choices])
                steps.append(int(odds(candidates, of_class).argmin()))
                best = candidates[steps[-1:]]
            self.is_kept[row] = odds(best, of_class)[0] < most
            if self.is_kept[row]:
                for step in steps:
                    self._set(np.array([row]), *choices[step])
        if self.n_changes == n_changes:  # no row stands out, but a subject's many do together
            self.is_kept[rows[is_alone]] = False

    @property
    def has_rare_values(self) -> bool:
        """As opposed to far ones, which no count of other sites' values would excuse."""
        return any(change[2] != _CLIPPED for change in self._changed)

    def describe(self) -> str:
        """What was done, in true counts."""
        cells, done = sorted({change[:3] for change in self._changed}), []
        for how in (_USUAL, _KNOT, _CLIPPED):
            columns = Counter(name for row, name, way in cells if way == how and self.is_kept[row])
            if columns:
                names = listing(name for name, _ in columns.most_common())
                done.append(f"{counted(columns.total(), 'cell')} of {names} {how}")
        if n_rows := int(np.sum(~self.is_kept)):
            done.append(f"{counted(n_rows, 'row')} stayed at the site")
        return ", and ".join(done)


def sparse_if_quicker(rows: FloatArray) -> FloatArray | sparse.csr_array:
    """For products of the columns of many rare categories."""
    return sparse.csr_array(rows) if np.count_nonzero(rows) < _SPARSE * rows.size else rows


def _with_cell(rows: FloatArray, variable: Variable, value: FloatArray) -> FloatArray:
    rows[:, variable.columns] = value
    if variable.interact is not None:
        variable.interact(rows)
    return rows


def _usual_cells(variable: Variable, rows: FloatArray) -> Iterator[tuple[Variable, FloatArray]]:
    """What a cell may become: these rows' commonest value, or missing if any of theirs is."""
    if variable.is_cell:
        coded = rows[:, variable.columns]
        states = variable.states(coded, 0)
        for state in {MISSING, Counter(states.tolist()).most_common(1)[0][0]} & set(states):
            yield variable, variable.typical(coded, np.flatnonzero(states == state))


def _dominant(values: FloatArray, classes: IntArray, owners: IntArray) -> BoolArray:
    """The rows of a subject without whom most of the scatter within classes would be gone."""
    sizes = np.bincount(classes)[classes]
    squares = np.square(values - np.bincount(classes, values)[classes] / sizes)
    drops = squares * (sizes >= _LEAST_OF_CLASS) * sizes / np.maximum(sizes - 1, 1)
    shares = np.bincount(owners, drops)
    freedom = max(len(values) - len(np.unique(classes)) - 1, 0)
    far_share = max(_FAR_SHARE, _FAR_DEVIATIONS**2 / (_FAR_DEVIATIONS**2 + freedom))
    # What is left of a constant column is rounding.
    least = max(far_share * squares.sum(), 1e-20 * np.square(values).max())
    return (owners == shares.argmax()) & (shares.max() > least)


def _alone(whitened: FloatArray, owners: IntArray) -> BoolArray:
    """The rows of each subject to whom some combination of the columns is as good as confined."""
    codes = np.unique(owners, return_inverse=True)[1]
    leverages = np.bincount(codes, np.vecdot(whitened, whitened))
    for subject in np.flatnonzero(leverages > _ALONE):
        leverages[subject] = np.linalg.norm(whitened[codes == subject], 2) ** 2
    return leverages[codes] > _ALONE


class _Span(NamedTuple):
    """What each fold of a class's waiting rows spans."""

    # A row lies in the spans if it is orthogonal to a few random vectors that are so to them.
    probes: FloatArray  # (d, 4)
    offsets: FloatArray  # (4,)
    ends: FloatArray  # (2, d); a value beyond them makes its column nearly one row's own

    def holds(self, values: FloatArray) -> BoolArray:
        is_inside = abs(self.probes.T @ values.T + self.offsets[:, None]).max(0) < _OFF_SPAN
        low, high = self.ends
        for at in np.flatnonzero((values.min(0) < low) | (values.max(0) > high)):
            is_inside &= (low[at] <= values[:, at]) & (values[:, at] <= high[at])
        return is_inside


@dataclass
class Waiting:
    """A table's rows wait here until it is certain that they are in no small group.

    The subjects of a class are dealt into folds, and some rows that span each fold stay. A row goes
    on once it lies in the span of every fold. Any combination of columns that is not zero for it is
    then not zero for a subject who stays in each fold. So the few rows that stay hold every small
    group whole, and memory does not grow with the table.
    """

    first_column: int  # of those that are judged
    variables: Sequence[Variable]
    n_folds: int
    has_events: bool  # in the last column; they then stand for the classes
    samples: list[Sample] = field(default_factory=list)
    is_whole: bool = True  # whether no row has gone on
    _n_needed: int = 0  # at the last thinning
    _spans: dict[object, _Span] = field(default_factory=dict)  # of each class, as it was then

    def classes_of(self, sample: Sample) -> AnyArray:
        return sample.values[:, -1] > 0 if self.has_events else sample.labels

    def _judged(self, values: FloatArray) -> FloatArray:
        """With whether each value lies inside each piece of a curve, which no column tells."""
        inside = [each.inside_pieces(values) for each in self.variables if each.knots]
        judged = values[:, self.first_column :]
        return np.vstack([judged.T, *inside]).T if inside else judged

    def add(self, sample: Sample, subjects: IntArray | None) -> Sample:
        """Return the rows that need wait no longer."""
        sample, is_free = replace(sample, subjects=subjects), np.zeros(len(sample.values), bool)
        for label, span in self._spans.items():
            if (is_member := self.classes_of(sample) == label).any():
                # To gather most of the rows would take longer than to test all.
                rows = slice(None) if is_member.mean() > 0.3 else is_member
                is_free[rows] |= is_member[rows] & span.holds(self._judged(sample.values[rows]))
        if is_free.all():
            return sample
        self.samples.append(sample.take(~is_free) if is_free.any() else sample)
        if sum(len(held.values) for held in self.samples) <= _MOST_ROWS + 2 * self._n_needed:
            return sample.take(is_free)
        return joined_samples([sample.take(is_free), self.thin()])

    def absorb(self, other: "Waiting") -> None:
        self.samples = self.samples + other.samples
        self.is_whole &= other.is_whole

    def held(self) -> tuple[Sample, IntArray]:
        sample = joined_samples(self.samples)
        return sample, np.arange(len(sample.values)) if sample.subjects is None else sample.subjects

    def thin(self) -> Sample:
        sample, owners = self.held()
        is_held, (labels, codes) = np.ones(len(owners), bool), label_codes(self.classes_of(sample))
        for code, label in enumerate(labels):
            rows = np.flatnonzero(codes == code)
            values = self._judged(sample.values.T.take(rows, 1).T)
            folds = np.unique(owners[rows], return_inverse=True)[1] % self.n_folds
            n_varied = np.count_nonzero(np.ptp(values, 0))
            if np.bincount(folds, minlength=self.n_folds).min() > 2 * n_varied + 20:
                self._spans[label], is_spanning = _span_of(values, folds)
                is_held[rows] = is_spanning | ~self._spans[label].holds(values)
                self.is_whole = False
        self.samples, self._n_needed = [sample.take(is_held)], int(is_held.sum())
        return sample.take(~is_held)


def _standardised(values: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """The columns that vary, in standard units; and every column's centre and standard deviation.

    A column that is mostly constant is left mostly zero, for sparse products.
    """
    is_varied = (values != values[0]).any(0)
    centres, spreads = values[0].astype(float), np.zeros(len(is_varied))
    columns = values.T[is_varied] - centres[is_varied, None]
    shifts = columns.mean(1) * (np.count_nonzero(columns, axis=1) > _SPARSE * len(values))
    columns -= shifts[:, None]
    centres[is_varied] += shifts
    spreads[is_varied] = np.sqrt(np.vecdot(columns, columns) / len(values))
    columns /= spreads[is_varied, None]
    return columns.T, centres, spreads


def _span_of(values: FloatArray, folds: IntArray) -> tuple[_Span, BoolArray]:
    """With the rows that span each fold."""
    (columns, centres, spreads), n_folds = _standardised(values), folds.max() + 1
    is_spanning, step = np.zeros(len(values), bool), 2 * columns.shape[1] + 20
    mixings = np.random.default_rng(0).normal(size=(n_folds, 1 + columns.shape[1], 4))
    means, deviations = np.empty((2, n_folds, columns.shape[1]))
    for fold, mixing in enumerate(mixings):
        left = np.flatnonzero(folds == fold)
        design, products = np.c_[np.ones(len(left)), columns.T.take(left, 1).T], 0.0
        means[fold], deviations[fold] = design[:, 1:].mean(0), design[:, 1:].std(0)
        while len(left):
            is_spanning[left[:step]] = True
            sizes, vectors = np.linalg.eigh(products := products + design[:step].T @ design[:step])
            probes = vectors * (sizes < 1e-10 * sizes[-1]) @ mixing
            outside = step + np.flatnonzero((abs(design[step:] @ probes) >= _OFF_SPAN).any(1))
            left, design = left[outside], design[outside]
        mixing[:] = probes
    slopes, probes = np.zeros((len(spreads), 4)), mixings.sum(0)
    slopes[spreads > 0] = probes[1:] / spreads[spreads > 0, None]
    # By each column's calmest fold, or one far value would widen the ends for the next.
    calmest, ends = (deviations.argmin(0), np.arange(columns.shape[1])), np.array([centres] * 2)
    reach = deviations[calmest] * np.sqrt(len(values) / n_folds) + _OFF_SPAN
    ends[:, spreads > 0] += spreads[spreads > 0] * (means[calmest] + np.outer([-1, 1], reach))
    return _Span(slopes, probes[0] - centres @ slopes, ends), is_spanning
