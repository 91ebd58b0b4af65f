"""Keeping a table's subjects from being singled out.

A column that is not zero for one subject alone gives that subject's whole row, as its products with
the others. So does any such combination of columns and classes. The cell that stands out is given
its column's usual value, which loses less than the row would.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from skghofl._base.errors import counted, listing
from skghofl._base.rows import Sample
from skghofl._base.types import AnyArray, FloatArray, IntArray
from skghofl._io.targets import Targets
from skghofl._privacy.waiting import standardised
from skghofl._stats.coding import Coding

_SUBJECTS_A_COLUMN = 2  # with fewer, the products of 0/1 columns are apt to fix the rows
_ALONE = 0.99  # the leverage at which a combination is as good as one subject's
_MOST_CHANGES = 3  # of a row's cells; past that the row stays at the site
_MINOR_SHARE = 0.25
_GAP, _USUAL, _OTHER = -1, 0, 1


class Variable(NamedTuple):
    """One column of a site's table, or one target, and the coded columns that hold it."""

    name: str
    kind: Literal["number", "category", "target"]
    columns: IntArray  # a listed number has its value, and then its gap

    def states(self, own: FloatArray, least: int) -> IntArray:
        """The groups of rows that a linear function of its columns tells apart."""
        if self.kind == "category":
            return np.where(own.any(1), own.argmax(1), _GAP)
        is_gap = own[:, 1:].any(1)
        distinct, counts = np.unique(own[~is_gap, 0], return_counts=True)
        if len(distinct) < 2 or (
            len(distinct) > 2 and not counts.sum() - least < counts.max() >= least
        ):
            return np.where(is_gap, _GAP, _USUAL)
        return np.where(
            is_gap, _GAP, np.where(own[:, 0] == distinct[counts.argmax()], _USUAL, _OTHER)
        )


def _typical(own: FloatArray) -> FloatArray:
    """The median of rows that share a state."""
    return np.quantile(own, 0.5, 0, method="lower")


def variables_of(
    coding: Coding | None, targets: Targets | None, names: Sequence[str] | None, judged: range
) -> list[Variable]:
    n_features = judged.stop - len(targets.names if targets else ())
    if coding is None:
        own = range(judged.start, n_features)
        found = [
            Variable(str(names[at]) if names is not None else f"x{at}", "number", np.array([at]))
            for at in own
        ]
    else:
        found, gaps = [], iter(range(coding.n_embedded + coding.n_values, coding.width))
        for at, column in enumerate(coding.schema.features):
            columns = (coding.n_embedded + np.flatnonzero(coding.owners == at)).tolist()
            is_number = column.type == "number"
            columns += [next(gaps)] if is_number else []
            found.append(
                Variable(column.name, "number" if is_number else "category", np.array(columns))
            )
    for at, name in enumerate(targets.names if targets else (), n_features):
        found.append(
            Variable(name, "number" if targets and targets.are_labels else "target", np.array([at]))
        )
    return found


def columns_of(variables: Sequence[Variable]) -> IntArray:
    return np.array([at for variable in variables for at in variable.columns], int)


@dataclass
class Cells:
    """A site's rows while the guard evens them out."""

    sample: Sample  # its values are changed in place
    owners: IntArray
    variables: list[Variable]
    is_kept: AnyArray = field(init=False)
    _changed: set[tuple[int, str]] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.sample = replace(self.sample, values=self.sample.values.copy())
        self.is_kept = np.ones(len(self.owners), bool)

    @property
    def n_changes(self) -> int:
        return len(self._changed) + int(np.sum(~self.is_kept))

    def rows_of(self, label: object = None) -> IntArray:
        return np.flatnonzero(self.is_kept & (label is None or self.sample.labels == label))

    def n_subjects(self, rows: IntArray) -> int:
        return len(np.unique(self.owners[rows]))

    def _set(self, rows: IntArray, variable: Variable, value: FloatArray) -> None:
        at = np.ix_(rows, variable.columns)
        differing = rows[(self.sample.values[at] != value).any(1)]
        self._changed.update((row, variable.name) for row in differing.tolist())
        self.sample.values[at] = value

    def even_rare_values(
        self, rows: IntArray, least: int, *, numbers_only: bool = False, unbiased: bool = False
    ) -> None:
        """Move each value or gap that too few of these rows' subjects have to the commonest."""
        for variable in self.variables:
            while variable.kind != "target" and len(rows):
                values = self.sample.values[np.ix_(rows, variable.columns)]
                states = variable.states(values, least)
                sizes = {
                    state: self.n_subjects(rows[states == state]) for state in np.unique(states)
                }
                order = sorted(sizes, key=lambda state: (sizes[state], -state))
                if len(order) < 2 or sizes[rarest := order[0]] >= least:
                    break
                if numbers_only and (rarest == _GAP or not self._is_measured(variable)):
                    break
                # "Not known" is true, where any other value would be false.
                common = _GAP if rarest != _GAP and sizes.get(_GAP, 0) >= least else order[-1]
                moved = rows[states == rarest]
                if unbiased and rarest != _GAP:
                    moved = self._alike(moved, variable, len(moved) / len(rows))
                self._set(moved, variable, _typical(values[states == common]))

    def _alike(self, rows: IntArray, variable: Variable, share: float) -> IntArray:
        """To take a value from one class alone would make it a false sign of the others.

        So it goes from all, unless it is common, or truly such a sign.
        """
        own, kept = self.sample.values[:, variable.columns], self.rows_of()
        alike = kept[(own[kept] == own[rows[0]]).all(1)]
        is_minor = len(alike) / len(kept) < min(_MINOR_SHARE, share / _MINOR_SHARE)
        return np.union1d(rows, alike) if is_minor else rows

    def _is_measured(self, variable: Variable) -> bool:
        own = self.sample.values[:, variable.columns[0]]
        return variable.kind == "number" and len(np.unique(own)) > 2

    def even_lone_rows(self, rows: IntArray, variables: Sequence[Variable]) -> bool:
        """Return whether these rows are enough for their products to be shown."""
        columns = columns_of(variables)
        before = self.sample.values[rows], self.is_kept.copy(), set(self._changed)
        while len(columns) and len(kept := rows[self.is_kept[rows]]):
            labels = self.sample.labels[kept]
            classes = (labels[:, None] == np.unique(labels)).astype(float)
            design = np.c_[standardised(self.sample.values[np.ix_(kept, columns)]), classes]
            values, vectors = np.linalg.eigh(design.T @ design)
            is_used = values > 1e-10 * values[-1]
            n_columns = is_used.sum() - classes.shape[1]
            if self.n_subjects(kept) - classes.shape[1] < _SUBJECTS_A_COLUMN * n_columns:
                break
            is_alone = _alone(
                design @ (vectors[:, is_used] / np.sqrt(values[is_used])), self.owners[kept]
            )
            if not is_alone.any():
                return True
            if is_alone.all():
                break
            self._hide(kept, is_alone, classes, variables)
        self.sample.values[rows], self.is_kept, self._changed = before
        return not len(columns)

    def _hide(
        self, rows: IntArray, is_alone: AnyArray, classes: FloatArray, variables: Sequence[Variable]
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
        choices = [
            (variable, _typical(others[np.ix_(states == state, variable.columns)]))
            for variable in variables
            if variable.kind != "target"
            for states in [variable.states(others[:, variable.columns], 0)]
            for state in {_GAP, Counter(states.tolist()).most_common(1)[0][0]} & set(states)
        ]

        def odds(candidates: FloatArray, own_class: FloatArray) -> FloatArray:
            """Of a leverage, were each candidate to join the others."""
            own = np.tile(own_class, (len(candidates), 1))
            own = np.c_[(candidates[:, columns] - centre) / spreads, own]
            return np.vecdot(own @ inverse, own)

        most, n_changes = _ALONE / (1 - _ALONE), self.n_changes
        for row, own_class in zip(rows[is_alone], classes[is_alone], strict=True):
            best, steps = values[[row]].astype(float), list[int]()
            while odds(best, own_class)[0] >= most and choices and len(steps) < _MOST_CHANGES:
                candidates = np.repeat(best, len(choices), 0)
                for candidate, (variable, value) in zip(candidates, choices, strict=True):
                    candidate[variable.columns] = value
                steps.append(int(odds(candidates, own_class).argmin()))
                best = candidates[steps[-1:]]
            self.is_kept[row] = odds(best, own_class)[0] < most
            for step in steps if self.is_kept[row] else ():
                self._set(np.array([row]), *choices[step])
        if self.n_changes == n_changes:  # no row stands out, but a subject's many do together
            self.is_kept[rows[is_alone]] = False

    def describe(self) -> str:
        """What was done, in true counts."""
        columns = Counter(name for row, name in self._changed if self.is_kept[row])
        names = listing([name for name, _ in columns.most_common()])
        done = [f"{counted(columns.total(), 'cell')} of {names} got a gap or the usual value"]
        n_rows = int(np.sum(~self.is_kept))
        return ", and ".join(
            done * bool(columns) + [f"{counted(n_rows, 'row')} stayed"] * bool(n_rows)
        )


def _alone(whitened: FloatArray, owners: IntArray) -> AnyArray:
    """The rows of each subject to whom some combination of the columns is as good as confined."""
    codes = np.unique(owners, return_inverse=True)[1]
    leverages = np.bincount(codes, np.vecdot(whitened, whitened))
    for subject in np.flatnonzero(leverages > _ALONE):
        leverages[subject] = np.linalg.norm(whitened[codes == subject], 2) ** 2
    return leverages[codes] > _ALONE
