"""A table of image paths, texts or features, as a source of batches."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from skghofl._base.caller import setting
from skghofl._base.clients import as_subjects
from skghofl._base.errors import InputError, listing, warn
from skghofl._base.labels import as_labels
from skghofl._base.names import as_name
from skghofl._base.types import AnyArray
from skghofl._io.columns import assign_roles, header_test
from skghofl._io.dicom import is_dicom, patients
from skghofl._io.numbers import IncompleteRowError, NumberReader
from skghofl._io.records import find_header
from skghofl._io.schema import Column, Schema
from skghofl._io.sheets import PACKAGE_READERS, Parquet, StatisticsPackage, Workbook
from skghofl._io.source import Batch, ReadOptions, Source
from skghofl._io.targets import ALL_ROWS

_Chunk = list[tuple[int, list[str]]]  # each row's line and cells
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def open_records(path: Path, options: ReadOptions) -> Any:
    """The header and the rows of a table in any format, as text."""
    suffix = path.suffix.lower()
    if suffix in _WORKBOOKS:
        return Workbook(path, options, *header_test(options))
    if options.sheet is not None:
        raise InputError(f"{path} is no spreadsheet. Leave {setting('sheet')} out.")
    if suffix in (".parquet", ".pq"):
        return Parquet(path, options)
    if suffix in PACKAGE_READERS:
        return StatisticsPackage(path)
    return find_header(path, options.encoding, *header_test(options))


class Table(Source):
    """Rows of a table. Cells lose their outer spaces, and labels stay text."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self._path = path
        self._options = options
        self._records = open_records(path, options)
        self._columns = assign_roles(path, self._records.header, self._records.sample, options)
        self.kind, self.targets = self._columns.kind, self._columns.targets
        self.feature_names = self._columns.input_names if self.kind == "features" else None
        self.n_features = None if self.feature_names is None else len(self.feature_names)
        self._said: set[str] = set()

    def batches(self, size: int, *, survey: bool = False) -> Iterator[Batch]:
        records, start = iter(self._records), 0
        numbers = NumberReader(self._path, self._records, self._options.decimal)
        if self.n_features:  # cells as Python strings are bulky
            size = min(size, max(2**18 // len(self._records.header), 1))
        empty = self._present_columns()
        while chunk := list(islice(records, size)):
            batch = self._batch(chunk, start, numbers, survey)
            if batch.table is not None:
                empty = [name for name in empty if batch.table[name].isna().all()]
            yield batch
            start += len(chunk)
        numbers.finish()
        if empty and start > 1 and self._options.labelled and not self._said:
            self._said.update(empty)
            warn(f"{self._path} has no value in {listing(empty)}: a gap in every row.")

    def _present_columns(self) -> list[str]:
        names = () if self._options.columns is None else self._options.columns.names
        return [
            name for name, at in zip(names, self._columns.listed, strict=True) if at is not None
        ]

    def _where(self, line: int, column: int | None = None) -> str:
        where = f"{self._path}, {self._records.unit} {line}"
        return where if column is None else f"{where}, column {self._records.header[column]!r}"

    def _batch(self, chunk: _Chunk, start: int, numbers: NumberReader, survey: bool) -> Batch:
        columns, schema = self._columns, self._options.columns
        inputs: Any = (
            np.zeros((len(chunk), self.n_features)) if self.n_features else [""] * len(chunk)
        )
        weights = np.ones(len(chunk))
        targets = self.targets and np.zeros((len(chunk), len(self.targets.names)))
        dropped = {}
        for position, (line, cells) in enumerate(chunk):
            try:
                self._check_cells(cells, line)
                if columns.weight is not None:
                    weights[position] = self._weight(cells, line, numbers)
                if targets is not None:
                    targets[position] = self._targets(cells, line, numbers)
                if self.kind == "image":
                    inputs[position] = self._image_path(cells[columns.inputs[0]].strip())
                elif self.kind == "text":
                    inputs[position] = cells[columns.inputs[0]]
                elif schema is None and not survey:
                    values = [cells[column] for column in columns.inputs]
                    inputs[position] = numbers.read(values, columns.input_names, line)
            except IncompleteRowError as error:
                if not self._options.drop_incomplete:
                    cure = f"Fill it in, or drop such rows with {setting('drop_incomplete', True)}."
                    raise InputError(f"{error}. {cure}") from None
                dropped[position] = str(error)

        def texts(column: int) -> list[str]:
            return [cells[column].strip() for _, cells in chunk]

        names = [str(row) for row in range(start, start + len(chunk))]
        table = schema and self._table(schema, chunk, dropped, numbers)
        if self.kind == "image":
            names = texts(columns.inputs[0])
        elif table is None and self.kind == "features":
            inputs = pd.DataFrame(inputs, columns=columns.input_names, copy=False)
        batch = Batch(
            names,
            table if table is not None and self.kind == "features" else inputs,
            None if columns.label is None else as_labels(texts(columns.label)),
            weights,
            None if columns.client is None else np.array([*map(as_name, texts(columns.client))]),
            dropped,
            None if columns.subject is None else as_subjects(texts(columns.subject)),
            table,
            targets,
        )
        if targets is not None:
            batch = replace(batch, labels=np.full(len(chunk), ALL_ROWS))
        return replace(batch, subjects=patients(inputs)) if self._has_patients else batch

    @cached_property
    def _has_patients(self) -> bool:
        """Whether DICOM headers name the subjects, as no column does."""
        if self.kind != "image" or self._columns.subject is not None:
            return False
        paths = (cells[self._columns.inputs[0]].strip() for _, cells in self._records)
        return any(is_dicom(self._image_path(path)) for path in paths)

    def _table(
        self, schema: Schema, chunk: _Chunk, dropped: dict[int, str], numbers: NumberReader
    ) -> pd.DataFrame:
        def cells_of(column: int) -> AnyArray:
            cells = np.array([cells[column] for _, cells in chunk], dtype=object)
            cells[list(dropped)] = None
            return cells

        def reader(column: Column) -> Any:
            return lambda text, row: numbers.read_listed(text, column.name, chunk[row][0])

        cells = [None if at is None else cells_of(at) for at in self._columns.listed]
        return schema.table(cells, len(chunk), reader, lambda row: self._where(chunk[row][0]))

    def _check_cells(self, cells: list[str], line: int) -> None:
        columns = self._columns
        for column in columns.unnamed:
            if cells[column].strip():
                raise InputError(
                    f"{self._where(line)}: {cells[column][:40]!r} stands in column "
                    f"{column + 1}, which has no name. Name the column, or mend the line."
                )
        needed = [columns.label] if self._options.labelled and not self.targets else []
        if self.kind != "features":
            needed += columns.inputs
        for required in needed:
            if required is not None and not cells[required].strip():
                raise IncompleteRowError(f"{self._where(line, required)}: empty")

    def _targets(self, cells: list[str], line: int, numbers: NumberReader) -> list[float]:
        positions, read = self._columns.target_reader
        names = [self._records.header[at] for at in positions]
        schema = self._options.columns
        for at, name in zip(positions, names, strict=True):
            if schema and schema.lacks_target(name, cells[at]):
                raise IncompleteRowError(f"{self._where(line, at)}: {cells[at]!r} is no value")
        return read(
            [cells[at] for at in positions],
            lambda texts: numbers.read(texts, names, line),
            lambda number: self._where(line, positions[number]),
        )

    def _weight(self, cells: list[str], line: int, numbers: NumberReader) -> float:
        column = self._columns.weight or 0
        (weight,) = numbers.read([cells[column]], [self._records.header[column]], line)
        if weight < 0:
            raise InputError(f"{self._where(line)}: a weight of {weight:g}. Use zero or more.")
        return weight

    def _image_path(self, cell: str) -> str:
        return os.path.join(self._path.parent, cell.replace("\\", "/"))
