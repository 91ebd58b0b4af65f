"""Arrays, DataFrames and data sets as sources. Their columns have the roles of a file's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from skghofl._base.clients import as_client_ids, as_subjects, split_clients
from skghofl._base.errors import InputError, listing
from skghofl._base.labels import as_labels
from skghofl._base.names import locate
from skghofl._base.rows import read_weights
from skghofl._base.types import AnyArray, FloatArray
from skghofl._io.numbers import CellReader
from skghofl._io.records import INPUT, Record, Records
from skghofl._io.roles import Roles, find_roles
from skghofl._io.schema import Schema
from skghofl._io.sheets import as_header, as_texts
from skghofl._io.source import Batch, ReadOptions, Source, row_names
from skghofl._io.targets import ALL_ROWS, Targets

# An embedder's check of its inputs, which returns them as it takes them.
Prepare: TypeAlias = Callable[[Any], Sequence[object]]


class Given(NamedTuple):
    """What a caller gave beside X, by position. It goes before any column of X."""

    y: ArrayLike | None = None
    sample_weight: ArrayLike | None = None
    subjects: ArrayLike | None = None


class _InMemory(Source):
    """What turns columns into a batch, whether they are all of the rows or a block of them."""

    def __init__(self, options: ReadOptions, given: Given) -> None:
        self._options, self._roles, self.kind = options, Roles(), options.kind or "features"
        self._y = given.y if options.labels != "ignored" else None
        self.targets = options.targets if options.labelled else None
        if self.targets and self._y is not None:
            self.targets, self._y = self.targets.read(self._y)

    def _find_roles(
        self, header: Sequence[str], holds_numbers: Callable[[int], bool], *, has_y: bool
    ) -> None:
        options = replace(self._options, targets=self.targets or self._options.targets)
        if has_y:
            options = replace(options, labels="ignored")
        if not any(at is not None for at in locate(options.feature_names or (), header)):
            options = replace(options, feature_names=None)  # the model judges what it is given
        self._roles = find_roles("X", header, options, holds_numbers, in_memory=True)
        if self._roles.targets is not None:
            self.targets = self._roles.targets.targets

    def _described(
        self, column: Callable[[int], ArrayLike], given: Given, rows: range, reader: CellReader
    ) -> Batch:
        """All of a batch but its names and inputs."""
        roles, options, schema = self._roles, self._options, self._options.columns

        def values(role: str, apart: ArrayLike | None = None) -> ArrayLike | None:
            return column(roles.named[role]) if apart is None and role in roles.named else apart

        targets = table = None
        if roles.targets is not None:
            texts = [as_texts(column(at)) for at in roles.targets.positions]
            targets = roles.targets.read(texts, rows, reader)
        elif self.targets is not None:
            _, targets = self.targets.read(given.y)
            _check_codes(schema, self.targets, targets)
        if targets is not None:
            labels = np.full(len(targets), ALL_ROWS)
        elif options.labels == "ignored":
            labels = np.full(len(rows), "")
        else:
            labels = as_labels(values("label", given.y))
        if len(labels) != len(rows):
            raise InputError(
                f"X has {len(rows)} rows but y has {len(labels)} labels. Give one a row."
            )
        subjects = None if (ids := values("subject", given.subjects)) is None else as_subjects(ids)
        if subjects is not None and len(subjects) != len(rows):
            raise InputError(f"X has {len(rows)} rows but there are {len(subjects)} subjects.")
        if schema is not None:
            columns = [None if at is None else column(at) for at in roles.listed]
            table = schema.table(columns, rows, reader, needs_values=options.needs_values)
        weights = read_weights(values("weight", given.sample_weight), len(rows))
        clients = None if (ids := values("client")) is None else as_client_ids(ids)
        return Batch([""] * len(rows), None, labels, weights, clients, {}, subjects, table, targets)


def _check_codes(schema: Schema | None, targets: Targets, values: FloatArray) -> None:
    if schema is None:
        return
    for name, column in zip(targets.names, values.T, strict=True):
        if codes := [value for value in np.unique(column) if schema.lacks_target(name, value)]:
            raise InputError(f"y has {codes[0]:g} in {name!r}, which is no value. Drop those rows.")


class Arrays(_InMemory):
    """An array, a DataFrame or a list of inputs. It is checked once, as a whole."""

    def __init__(self, X: Any, given: Given, options: ReadOptions, prepare: Prepare | None) -> None:
        super().__init__(options, given)
        X, clients = split_clients(X)
        inputs, reader = X, CellReader("X")
        if isinstance(X, pd.DataFrame):
            is_numeric = [dtype.kind in "biuf" for dtype in X.dtypes]
            self._find_roles(
                as_header(X.columns), is_numeric.__getitem__, has_y=given.y is not None
            )
            inputs = self._input_columns(X)
        elif options.columns is not None:
            raise InputError(
                f"X must be a table with the columns {listing(options.columns.names)}."
            )
        inputs = inputs if prepare is None else prepare(inputs)
        shape: tuple[int, ...] = getattr(inputs, "shape", None) or (len(inputs),)
        whole = self._described(
            lambda at: X.iloc[:, at], given._replace(y=self._y), range(shape[0]), reader
        )
        reader.finish(shape[0])
        if whole.table is not None and self.kind == "features":
            inputs, shape = whole.table, whole.table.shape
        self._inputs = inputs
        self._whole = whole if clients is None else replace(whole, clients=clients)
        self.n_features = shape[1] if prepare is None and len(shape) == 2 else None

    def _input_columns(self, X: pd.DataFrame) -> pd.DataFrame | pd.Series:
        roles = self._roles
        if self.kind != "features" and len(roles.inputs) == 1:
            return X.iloc[:, roles.inputs[0]]
        inputs = X if list(roles.inputs) == [*range(X.shape[1])] else X.iloc[:, [*roles.inputs]]
        if ticks := [name for name, dtype in inputs.dtypes.items() if dtype.kind == "m"]:
            raise InputError(
                f"{listing(ticks)} in X holds durations, whose unit would differ between sites. "
                "Give plain numbers, such as days, or leave it out with ignore."
            )
        is_expected = roles.inputs and roles.feature_names == self._options.feature_names
        return inputs.set_axis(roles.feature_names, axis=1) if is_expected else inputs

    def batches(self, size: int, *, survey: bool = False) -> Iterator[Batch]:
        whole, start = self._whole if survey else replace(self._whole, inputs=self._inputs), 0
        for batch in whole.split(size):
            yield replace(batch, names=row_names(range(start, start + len(batch.names))))
            start += size


class DataSet(_InMemory):
    """A data set, a loader or any iterable, checked a block at a time."""

    def __init__(
        self, records: Records, given: Given, options: ReadOptions, prepare: Prepare | None
    ) -> None:
        super().__init__(options := records.options_for(options), given)
        self._records, self._prepare, self._header = records, prepare, records.header
        y = self._y if self.targets or self._y is None else as_labels(self._y)
        self._given = {
            role: np.asarray(values)
            for role, values in zip(("labels", "weights", "subjects"), (y, *given[1:]), strict=True)
            if values is not None
        }
        if any(values.ndim for values in self._given.values()) and not records.keeps_order:
            raise InputError(
                "X is a loader that shuffles or samples, so y, sample_weight and subjects cannot "
                "be matched to its rows. Leave them out, or give the loader's data set."
            )
        # Targets that are one vector a row are read as a y would be.
        self._vectors = None
        if self.targets and y is None and (label := options.label_column) in self._header:
            if names := self.targets.are_labels and records.class_names(label):
                self.targets = replace(self.targets, names=self.targets.names or tuple(names))
            elif records.holds_numbers(label):
                self._vectors = label
        has_y = y is not None or self._vectors is not None
        self._find_roles(self._header, lambda at: False, has_y=has_y)
        self._inputs = [self._header[at] for at in self._roles.inputs]
        if self.kind != "features" and len(self._inputs) > 1:
            option = "path_column" if self.kind == "image" else "text_column"
            raise InputError(
                f"X has the columns {listing(self._header)}. Say which holds the {self.kind}s, "
                f"with {option}."
            )
        self._n_rows: int | None = None
        self._telling = self._telling_field()
        first = [next(records.rows(*self._telling))]
        if self.targets and self._vectors:
            self.targets, _ = self.targets.read([first[0][self._vectors]])
        self.n_features = None
        if self.kind == "features":
            self.n_features = len(self._roles.listed) or np.size(self._stacked(first))

    def _telling_field(self) -> tuple[str, str]:
        """The field that tells a batch from a row, and the kind of input that a row has there."""
        roles = self._roles
        if self.kind != "features" or self._inputs == [INPUT]:
            return self.kind, self._inputs[0]
        # A list of numbers may be one row or a column, so a field of single values tells better.
        singles = roles.surveyed - {roles.named.get("label") if self._options.targets else None}
        singles |= {*roles.inputs} if len(roles.inputs) > 1 else set()
        if not singles:
            return self.kind, self._inputs[0]
        names, first = [self._header[at] for at in sorted(singles)], self._records.first
        return "text", min(names, key=lambda name: np.ndim(first[name]))

    def batches(self, size: int, *, survey: bool = False) -> Iterator[Batch]:
        start, rows, reader = 0, self._records.rows(*self._telling), CellReader("X")
        if survey:
            names = {self._header[at] for at in self._roles.surveyed}
            rows = iter(self._records.without_inputs(*self._telling, names))
        while not reader.has_enough_faults and (block := list(islice(rows, size))):
            batch = self._batch(block, range(start, start + len(block)), reader)
            start += len(block)
            if not reader.has_faults:  # else it reads on only to name them all
                is_table = batch.table is not None and self.kind == "features"
                inputs = None if survey else batch.table if is_table else self._stacked(block)
                yield replace(batch, inputs=inputs)
        reader.finish(start)
        self._check_count(start)

    def _batch(self, block: Sequence[Record], rows: range, reader: CellReader) -> Batch:
        y, weights, subjects = (
            self._slice(role, rows) for role in ("labels", "weights", "subjects")
        )
        if self._vectors is not None:
            y = _stack([row[self._vectors] for row in block], "targets")
        batch = self._described(
            lambda at: self._column(at, block, rows), Given(y, weights, subjects), rows, reader
        )
        return replace(batch, names=row_names(rows))

    def _slice(self, role: str, rows: range) -> AnyArray | None:
        if (given := self._given.get(role)) is None:
            return None
        if given.ndim and len(given) < rows.stop:
            raise InputError(f"X has more rows than the {len(given)} {role}. Give one a row.")
        return given[rows.start : rows.stop] if given.ndim else np.full(len(rows), given)

    def _column(self, at: int, block: Sequence[Record], rows: range) -> list[Any]:
        """One value a row. Where the data set names its classes, they go by those names."""
        name, is_label = self._header[at], at == self._roles.named.get("label")
        are_labels = is_label and self.targets is not None and self.targets.are_labels
        is_category = (is_label and (are_labels or not self.targets)) or at in self._roles.listed
        classes = self._records.class_names(name) if is_category else None

        def named(value: object) -> object:
            if classes and isinstance(value, Integral):
                return classes[int(value)] if 0 <= int(value) < len(classes) else None
            return value

        if are_labels:
            return ["|".join(str(named(v)) for v in np.ravel(row[name]).tolist()) for row in block]
        values = [named(_scalar(row[name], name, n)) for n, row in zip(rows, block, strict=True)]
        if is_label and (unlabelled := np.flatnonzero(pd.isna(values)).tolist()):
            raise InputError(f"Row {rows[unlabelled[0]]} of X has no label. Label it, or drop it.")
        return values

    def _stacked(self, block: Sequence[Record]) -> Any:
        columns = {name: [row[name] for row in block] for name in self._inputs}
        inputs = columns[self._inputs[0]]
        if self.kind != "features":
            return inputs if self._prepare is None else self._prepare(inputs)
        if not (vectors := [name for name, values in columns.items() if np.ndim(values[0])]):
            if INPUT in columns:
                return inputs
            return pd.DataFrame(columns).set_axis(self._roles.feature_names, axis=1)
        if len(columns) > 1:
            raise InputError(
                f"X has features in {vectors[0]!r}, beside other columns ({listing(columns)}). "
                "Leave all but one out, with ignore."
            )
        return _stack(inputs, "features")

    def _check_count(self, n_rows: int) -> None:
        for role, given in self._given.items():
            if given.ndim and len(given) != n_rows:
                raise InputError(
                    f"X has {n_rows} rows but there are {len(given)} {role}. Give one a row."
                )
        if self._n_rows not in (None, n_rows):
            raise InputError(
                f"X gave {self._n_rows} rows when it was first read, and then {n_rows}. "
                "If it can be read only once, give iter(X)."
            )
        self._n_rows = n_rows


def _stack(rows: Sequence[ArrayLike], what: str) -> AnyArray:
    if len({np.shape(row) for row in rows}) > 1:
        raise InputError(f"The rows of X differ in length. Give each the same {what}.")
    return np.array(rows)


def _scalar(value: object, column: str, row: int) -> object:
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        return value.item()
    if not (value is None or np.isscalar(value) or value is pd.NA):
        raise InputError(
            f"The {column} in row {row} of X is not one value, but {value!r:.40}. Give one a row, "
            "or give y; use_labels=False makes a label-free upload."
        )
    return value
