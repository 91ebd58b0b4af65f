"""The one way from a table's columns to batches, for files, arrays and data sets alike."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice, repeat
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from skghofl._base.errors import InputError, listing, setting
from skghofl._base.labels import as_labels, folded, marks_a_gap
from skghofl._base.rows import as_subjects, read_weights
from skghofl._base.types import FloatArray
from skghofl._io.cells import CellReader
from skghofl._io.roles import Roles
from skghofl._io.schema import spelling
from skghofl._io.sheets import as_texts
from skghofl._io.source import Batch, ReadOptions
from skghofl._io.targets import ALL_ROWS, Targets

_FLAGS = {
    **dict.fromkeys((1.0, "true", "yes", "y", "checked", "present", "positive"), 1),
    **dict.fromkeys((0.0, "false", "no", "n", "unchecked", "absent", "negative"), 0),
}
_NO_LABEL = ("", "none", "no finding", "no findings")

_Row = TypeVar("_Row")


class Given(NamedTuple):
    """What is known of some rows apart from their columns, by position. It goes before those."""

    y: ArrayLike | None = None
    sample_weight: ArrayLike | None = None
    subjects: ArrayLike | None = None


def in_blocks(rows: Iterator[_Row], size: int) -> Iterator[tuple[range, list[_Row]]]:
    """Yield so many rows at a time, after their numbers."""
    start = 0
    while block := list(islice(rows, size)):
        yield range(start, start + len(block)), block
        start += len(block)


class BatchReader:
    """One pass over the rows of a table."""

    def __init__(self, roles: Roles, options: ReadOptions, cells: CellReader) -> None:
        self._roles, self._options, self.cells = roles, options, cells

    def checked(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """After a fault it reads on only to name them all."""
        n_rows = 0
        for batch in batches:
            n_rows += len(batch.names)
            if self.cells.has_enough_faults:
                break
            if not self.cells.has_faults:
                yield batch
        self.cells.finish(n_rows)

    def read(self, column: Callable[[int], ArrayLike], lines: Sequence[int], given: Given) -> Batch:
        """All that is known of some rows but their names, clients and unlisted inputs."""
        roles, options, n_rows = self._roles, self._options, len(lines)

        def values_of(role: str, apart: ArrayLike | None) -> ArrayLike | None:
            return column(roles.named[role]) if apart is None and role in roles.named else apart

        labels = targets = table = None
        if roles.targets is not None:
            targets = self._targets(roles.targets, column, lines, given.y)
            labels = np.full(len(targets), ALL_ROWS)
        elif options.labels == "ignored":
            labels = np.full(n_rows, "")
        elif options.labelled or "label" in roles.named:
            labels = as_labels(values_of("label", given.y))
        subjects = values_of("subject", given.subjects)
        ids = None if subjects is None else as_subjects(subjects)
        for name, values in (("labels", labels), ("subjects", ids)):
            if values is not None and len(values) != n_rows:
                raise InputError(f"X has {n_rows} rows but there are {len(values)} {name}.")
        if options.columns is not None:
            listed = [None if at is None else column(at) for at in roles.listed]
            table = options.columns.table(listed, lines, self.cells, options.needs_values)
        weights = read_weights(values_of("weight", given.sample_weight), n_rows)
        return Batch([""] * n_rows, table, labels, weights, None, {}, ids, table, targets)

    def _targets(
        self,
        targets: Targets,
        column: Callable[[int], ArrayLike],
        lines: Sequence[int],
        y: ArrayLike | None,
    ) -> FloatArray:
        roles, read_cell = self._roles, self._flag if targets.are_labels else self._number
        if not roles.target_columns:
            return self._without_codes(*targets.read(y))
        if targets.are_labels and roles.target_columns == [roles.named.get("label")]:
            read_cell = _LabelLists(targets, self.cells).read
        values = [
            np.array(
                [*map(read_cell, as_texts(column(at)), lines, repeat(roles.header[at]))], float
            )
            for at in roles.target_columns
        ]
        return np.column_stack(values)

    def _without_codes(self, targets: Targets, values: FloatArray) -> FloatArray:
        if (schema := self._options.columns) is None:
            return values
        for name, numbers in zip(targets.names, values.T, strict=True):
            for code in filter(partial(schema.lacks_target, name), np.unique(numbers)):
                raise InputError(f"y has {code:g} in {name!r}, which is no value. Drop those rows.")
        return values

    def _number(self, text: str, line: int, column: str) -> ArrayLike:
        if (schema := self._options.columns) and schema.lacks_target(column, text):
            self.cells.lacks(line, column, f"{text!r} is no value")
        return self.cells.needed_number(text, line, column)

    def _flag(self, text: str, line: int, column: str) -> ArrayLike:
        if (flag := _FLAGS.get(spelling(text))) is not None:
            return flag
        if marks_a_gap(text):
            # A check box is often left blank for no, and dropping those rows would leave the yeses.
            problem = "neither 0 nor 1. If that means no, write 0: only unknown ones may be dropped"
            self.cells.lacks(line, column, problem)
        else:
            problem = f"{text[:40]!r} is neither 0 nor 1. Write 1 and 0, or yes and no."
            self.cells.refuse(line, column, problem)
        return 0


class _LabelLists:
    """Reads cells such as ``cough|fever``."""

    def __init__(self, targets: Targets, cells: CellReader) -> None:
        self._names, self._cells = targets.names, cells
        spellings = {**targets.aliases, **{name: name for name in targets.names}}
        self._known = {folded(text): name for text, name in spellings.items()}

    def read(self, text: str, line: int, column: str) -> ArrayLike:
        known, parts = self._known, [folded(text)]
        for separator in ("[|;]", ","):  # a label may itself have a comma
            split = ([part] if part in known else re.split(separator, part) for part in parts)
            parts = [part.strip(" []'\"") for pieces in split for part in pieces]
        if strays := [part for part in parts if part not in known and part not in _NO_LABEL]:
            problem = (
                f"{listing(strays)} is none of {listing(self._names)}. Part labels by | or ;, and "
                f"list them all in {setting('targets')}."
            )
            self._cells.refuse(line, column, problem)
        held = {known.get(part) for part in parts}
        return [name in held for name in self._names]
