"""The disclosure guard: rows pass through it into an upload, from which none can be read back."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from skghofl._base.errors import setting, warn
from skghofl._base.rows import Sample
from skghofl._base.types import IntArray
from skghofl._privacy.disclosure.cells import Cells, Variable, Waiting, columns_of
from skghofl._privacy.disclosure.rules import FEWEST_SUBJECTS, Rules
from skghofl._privacy.disclosure.scatters import ScatterCut, SubjectSums
from skghofl._stats.moments import covers
from skghofl._stats.summary import Summary


class Guard:
    """Judges a table's cells, and cuts the scatter of few subjects.

    The variables are a table's columns and any targets. The columns before them are embedded.
    """

    def __init__(
        self, rules: Rules, level: str, rank: int, n_features: int, variables: Sequence[Variable]
    ) -> None:
        self.rules, self.level, self.variables = rules, level, variables
        self._least = rules.least
        if rules.is_masked and not (rules.exact or rules.max_norm):
            self._least = FEWEST_SUBJECTS  # as if no other site had the like
        if rules.is_aligned:
            self._least = max(self._least, rules.min_count or 0)
        self._n_embedded = n_features - len(columns_of(variables))
        self.subjects = SubjectSums(level if rules.cuts_scatters else "means", rank, n_features)
        self.waiting = Waiting(self._n_embedded, max(8, 2 * self._least))
        self._cleared: Sequence[Variable] = ()
        self._cleared_classes: list[str] | None = None  # None is all
        self._done = ""

    def passed(self, sample: Sample, subjects: IntArray | None) -> Sample:
        """The rows that may go into the upload at once."""
        self.subjects.add(sample, subjects)
        return self.waiting.add(sample, subjects) if self.variables and self._least else sample

    def thinned(self) -> list[Sample]:
        """As many of the waiting rows as may go on, so that a worker hands back few."""
        return [self.waiting.thin()] if self.waiting.samples else []

    def absorb(self, other: "Guard") -> None:
        self.subjects.absorb(other.subjects)
        self.waiting.absorb(other.waiting)

    def evened(self) -> list[Sample]:
        """The rows that waited, with no cell that singles a subject out."""
        if not self.waiting.samples:
            return []
        cells, n_changes = Cells(*self.waiting.held(), list(self.variables)), -1
        while n_changes < cells.n_changes:  # each change may bring another
            n_changes = cells.n_changes
            self._even(cells)
        self._done = cells.describe()
        return [cells.sample.take(cells.is_kept)]

    def report(self, name: str) -> None:
        if self._done:
            text = f"Rare values or gaps would single out subjects of {name}, so {self._done}."
            if self.rules.is_masked and not (self.rules.is_counted or self.rules.is_aligned):
                text += f" A study with {setting('count_first', True)} keeps what sites share."
            warn(text)

    def _even(self, cells: Cells) -> None:
        rules, least, labels = self.rules, self._least, np.unique(cells.sample.labels)
        is_by_class = covers(self.level, "compact")
        if rules.is_masked:
            if rules.is_aligned:
                cells.even_rare_values(cells.rows_of(), least)
            # Counts are of rows, and so miss a value that one subject has in many.
            if not rules.is_counted or cells.n_subjects(cells.rows_of()) < len(cells.rows_of()):
                cells.even_lone_rows(cells.rows_of(), self.variables)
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
