"""Arrays, DataFrames and data sets as sources. Their columns have the roles of a file's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from skghofl._base.errors import InputError, listing
from skghofl._base.labels import as_labels, locate
from skghofl._base.rows import as_client_ids, split_clients
from skghofl._base.types import AnyArray
from skghofl._io.batches import BatchReader, Given, in_blocks
from skghofl._io.cells import CellReader
from skghofl._io.records import INPUT, Record, Records
from skghofl._io.roles import INPUT_NAMES, Roles, find_roles
from skghofl._io.sheets import as_header
from skghofl._io.source import Batch, ReadOptions, Source, row_names

# An embedder's check of its inputs, which returns them as it takes them.
Prepare: TypeAlias = Callable[[Any], Sequence[object]]
_GIVEN = ("labels", "weights", "subjects")  # what messages call the fields of `Given`


def _roles_of(
    header: Sequence[str] | None,
    options: ReadOptions,
    y: ArrayLike | None,
    holds_numbers: Callable[[int], bool] = lambda at: False,
) -> Roles:
    """Where y is given, no column need hold labels, and y names any targets."""
    targets = options.targets if options.labelled else None
    if targets is not None and (y is not None or header is None):
        targets, _ = targets.read(y)
    if header is None:
        if options.columns is not None:
            raise InputError(
                f"X must be a table with the columns {listing(options.columns.names)}."
            )
        return Roles(targets=targets)
    if not any(at is not None for at in locate(options.feature_names or (), header)):
        options = replace(options, feature_names=None)  # the model judges what it is given
    if y is None:
        return find_roles("X", header, options, holds_numbers, in_memory=True)
    options = replace(options, labels="ignored", targets=targets or options.targets)
    return replace(find_roles("X", header, options, holds_numbers, in_memory=True), targets=targets)


class Arrays(Source):
    """An array, a DataFrame or a list of inputs. It is checked once, as a whole."""

    def __init__(self, X: Any, given: Given, options: ReadOptions, prepare: Prepare | None) -> None:
        X, clients = split_clients(X)
        header = as_header(X.columns) if isinstance(X, pd.DataFrame) else None
        if header is not None:
            options = replace(options, ignore=(*options.ignore, *_copies_of(given.y, X)))
        roles = _roles_of(header, options, given.y, lambda at: X.dtypes.iloc[at].kind in "biuf")
        inputs = X if header is None else _input_columns(X, roles, options)
        inputs = inputs if prepare is None else prepare(inputs)
        shape: tuple[int, ...] = getattr(inputs, "shape", None) or (len(inputs),)
        reader = BatchReader(roles, options, CellReader("X"))
        (whole,) = reader.checked([reader.read(lambda at: X.iloc[:, at], range(shape[0]), given)])
        if "client" in roles.named:  # in another letter case
            clients = as_client_ids(X.iloc[:, roles.named["client"]])
        self.kind, self.targets = options.kind or "features", roles.targets
        if whole.table is not None and self.kind == "features":
            inputs, shape = whole.table, whole.table.shape
        self._whole = replace(whole, inputs=inputs, clients=clients)
        self._n_rows = shape[0]
        self.n_features = shape[1] if prepare is None and len(shape) == 2 else None

    def batches(self, size: int, *, survey: bool = False) -> Iterator[Batch]:
        whole = replace(self._whole, inputs=None) if survey else self._whole
        for start in range(0, self._n_rows, size):
            rows = range(start, min(start + size, self._n_rows))
            yield replace(whole.take(np.arange(rows.start, rows.stop)), names=row_names(rows))


def _copies_of(y: object, X: pd.DataFrame) -> list[str]:
    """The columns that y was taken from. As features they would give the answer away."""
    if not isinstance(y, pd.Series | pd.DataFrame):
        return []
    columns = pd.DataFrame(y).items() if getattr(y, "name", "") is not None else ()
    return [str(name) for name, cells in columns if np.array_equal(X.get(name), cells)]


def _input_columns(X: pd.DataFrame, roles: Roles, options: ReadOptions) -> pd.DataFrame | pd.Series:
    if roles.kind != "features" and len(roles.inputs) == 1:
        return X.iloc[:, roles.inputs[0]]
    inputs = X if list(roles.inputs) == [*range(X.shape[1])] else X.iloc[:, [*roles.inputs]]
    if ticks := [name for name, dtype in inputs.dtypes.items() if dtype.kind == "m"]:
        raise InputError(
            f"{listing(ticks)} in X holds durations, whose unit would differ between sites. "
            "Give plain numbers, such as days, or leave it out with ignore."
        )
    is_expected = roles.inputs and roles.feature_names == options.feature_names
    return inputs.set_axis(roles.feature_names, axis=1) if is_expected else inputs


class DataSet(Source):
    """A data set, a loader or any iterable, checked a block at a time."""

    def __init__(
        self, records: Records, given: Given, options: ReadOptions, prepare: Prepare | None
    ) -> None:
        if options.columns is not None:
            records.spread_inputs()
        options, header = records.options_for(options), records.header
        y = given.y if options.labelled else None
        by_position = [values for values in (y, *given[1:]) if values is not None]
        if any(map(np.ndim, by_position)) and not records.keeps_order:
            raise InputError(
                "X is a loader that shuffles or samples, so y, sample_weight and subjects cannot "
                "be matched to its rows. Leave them out, or give the loader's data set."
            )
        self._records, self._prepare, self.kind = records, prepare, options.kind or "features"
        self._options = options
        self._n_rows: int | None = None
        # A label that is a number or a vector holds targets as y would, unless it numbers classes.
        targets, label, self._vectors = options.targets, options.label_column, None
        if targets and label and options.labelled and y is None:
            if names := targets.are_labels and records.class_names(label):
                options = replace(
                    options, targets=replace(targets, names=targets.names or (*names,))
                )
            elif records.holds_numbers(label):
                self._vectors, options = label, replace(options, labels="ignored")
        self._roles = _roles_of(header, options, y)
        self._inputs = [header[at] for at in self._roles.inputs]
        if self.kind != "features" and len(self._inputs) > 1:
            raise InputError(
                f"X has the columns {listing(header)}. Say which holds the {self.kind}s, with "
                f"{INPUT_NAMES[self.kind]}_column."
            )
        self._telling = self._telling_field()
        first = next(records.rows(*self._telling))
        if targets and self._vectors:
            self._roles = replace(self._roles, targets=targets.read([first[self._vectors]])[0])
        self.targets, self.n_features = self._roles.targets, None
        if self.kind == "features":
            self.n_features = len(self._roles.listed) or np.size(self._stacked([first]))
        if y is not None:
            y = self.targets.read(y)[1] if self.targets else as_labels(y)
        self._given = {
            role: np.asarray(values)
            for role, values in zip(_GIVEN, (y, *given[1:]), strict=True)
            if values is not None
        }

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
        names, first = [roles.header[at] for at in sorted(singles)], self._records.first
        return "text", min(names, key=lambda name: np.ndim(first[name]))

    def batches(self, size: int, *, survey: bool = False) -> Iterator[Batch]:
        reader = BatchReader(self._roles, self._options, CellReader("X"))
        rows = self._records.rows(*self._telling)
        if survey:
            # With no field to read, it need not decode any picture to count the rows.
            needs_label = self._options.labelled and "labels" not in self._given
            unread = {None if needs_label else self._roles.named.get("label")}
            names = {self._roles.header[at] for at in self._roles.surveyed if at not in unread}
            rows = iter(self._records.without_inputs(*self._telling, names))
        blocks, n_rows = in_blocks(rows, size), 0
        for batch in reader.checked(self._batch(*block, reader, survey) for block in blocks):
            n_rows += len(batch.names)
            yield batch
        self._check_count(n_rows)

    def _batch(self, rows: range, block: list[Record], reader: BatchReader, survey: bool) -> Batch:
        named = self._roles.named
        given = Given(*(self._slice(role, rows) for role in _GIVEN))
        if self._vectors is not None:
            given = given._replace(y=_stack([row[self._vectors] for row in block], "targets"))
        column = partial(self._column, block, rows)
        batch = replace(reader.read(column, rows, given), names=row_names(rows))
        if "client" in named:
            batch = replace(batch, clients=as_client_ids(column(named["client"])))
        return replace(batch, inputs=self._stacked(block)) if self._inputs and not survey else batch

    def _slice(self, role: str, rows: range) -> AnyArray | None:
        if (given := self._given.get(role)) is None:
            return None
        if given.ndim and len(given) < rows.stop:
            raise InputError(f"X has more rows than the {len(given)} {role}. Give one a row.")
        return given[rows.start : rows.stop] if given.ndim else np.full(len(rows), given)

    def _column(self, block: Sequence[Record], rows: range, at: int) -> list[Any]:
        """One value a row. Where the data set names its classes, they go by those names."""
        name, is_label = self._roles.header[at], at == self._roles.named.get("label")
        are_labels = is_label and self.targets is not None and self.targets.are_labels
        is_category = (is_label and (are_labels or not self.targets)) or at in self._roles.listed
        classes = self._records.class_names(name) if is_category else None

        def named(value: object) -> object:
            if classes and isinstance(value, Integral):
                return classes[int(value)] if 0 <= int(value) < len(classes) else None
            return value

        if are_labels:
            return ["|".join(str(named(v)) for v in np.ravel(row[name]).tolist()) for row in block]
        values = [_scalar(row[name], name, n) for n, row in zip(rows, block, strict=True)]
        values = [*map(named, values)] if classes else values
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
