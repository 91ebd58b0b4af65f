"""A table's file of image paths, texts or features, as a source of batches."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from skghofl._base.errors import InputError, setting
from skghofl._base.labels import as_name, marks_a_gap
from skghofl._base.types import FloatArray, PathLike
from skghofl._io.arrays import ArrayFile
from skghofl._io.folders import (
    IMAGE_SUFFIXES,
    IS_A_VOLUME,
    VOLUME_SUFFIXES,
    ImageFolder,
    is_dicom,
    patients,
)
from skghofl._io.roles import BatchReader, Given, find_roles, header_test, in_blocks, kind_of
from skghofl._io.schema import CellReader
from skghofl._io.sheets import (
    CELLS_AT_ONCE,
    PACKAGE_SUFFIXES,
    CsvFile,
    Parquet,
    Row,
    Sheet,
    StatisticsPackage,
)
from skghofl._io.source import Batch, ReadOptions, Source
from skghofl._io.workbook import WORKBOOK_SUFFIXES, Workbook

_SAMPLED_ROWS = 100
_NOT_TEXT = (".npy", ".zip", ".tar.gz", ".stats", ".model")
_KINDS = "Give a folder of images, an .npz, or a table: CSV, Excel or Parquet."


def open_sheet(path: Path, options: ReadOptions) -> Sheet:
    suffix = path.suffix.lower()
    if suffix in WORKBOOK_SUFFIXES:
        return Workbook(path, options, header_test(options))
    if options.sheet is not None:
        raise InputError(f"{path} is no spreadsheet. Leave {setting('sheet')} out.")
    if suffix in (".parquet", ".pq"):
        return Parquet(path)
    if suffix in PACKAGE_SUFFIXES:
        return StatisticsPackage(path)
    return CsvFile(path, options.encoding, header_test(options))


class Table(Source):
    """Rows of a table. Cells lose their outer spaces, and labels stay text."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self._path, self._options, self._sheet = path, options, open_sheet(path, options)
        header = self._sheet.header
        self._roles = roles = find_roles(path, header, options, self._holds_numbers)
        self.kind, self.feature_names = roles.kind, roles.feature_names
        self.n_features = None if self.feature_names is None else len(self.feature_names)
        self.targets = roles.targets
        # An unnamed first column is the row index that pandas and R write.
        self._unnamed = [at for at, name in enumerate(header) if at and not name]

    def _holds_numbers(self, column: int) -> bool:
        """Whether a column could be a feature: it has numbers, and besides them only gaps."""
        number = CellReader(self._path, decimal=None).number
        try:
            texts = (
                cells[column] for _, cells in islice(self._sheet.rows([column]), _SAMPLED_ROWS)
            )
            values = [number(text, 0, "") for text in texts if not marks_a_gap(text)]
        except InputError:  # if that matters, reading the rows will say it
            return False
        return bool(values) and not np.isnan(values).any()

    def batches(self, size: int, *, survey: bool = False) -> Iterator[Batch]:
        sheet, options, roles = self._sheet, self._options, self._roles
        cells = CellReader(
            self._path,
            sheet.unit,
            sheet.decimal or options.decimal,
            sheet.usual_mark,
            drop_incomplete=options.drop_incomplete,
        )
        if self.n_features:
            size = min(size, max(CELLS_AT_ONCE // len(sheet.header), 1))
        # A file's labels are read even where none are needed, as predictions show them.
        reading = options if options.labelled else replace(options, labels="optional")
        reader = BatchReader(roles, reading, cells)
        blocks = in_blocks(sheet.rows({*roles.surveyed, *roles.inputs}), size)
        return reader.checked(self._batch(*block, reader, survey) for block in blocks)

    def _batch(self, rows: range, chunk: list[Row], reader: BatchReader, survey: bool) -> Batch:
        roles, cells, lines = self._roles, reader.cells, [line for line, _ in chunk]

        def texts(column: int) -> list[str]:
            return [row[column].strip() for _, row in chunk]

        self._check_cells(chunk, cells)
        batch = reader.read(texts, lines, Given(sample_weight=self._weights(chunk, cells)))
        batch = replace(batch, names=rows)
        if "client" in roles.named:
            batch = replace(batch, clients=np.array([*map(as_name, texts(roles.named["client"]))]))
        if self.kind == "image":
            paths = [*map(self._image_path, names := texts(roles.inputs[0]))]
            subjects = patients(paths) if self._has_patients else batch.subjects
            batch = replace(batch, names=names, inputs=paths, subjects=subjects)
        elif self.kind == "text":
            batch = replace(batch, inputs=[row[roles.inputs[0]] for _, row in chunk])
        elif batch.table is None and not survey:
            batch = replace(batch, inputs=self._features(chunk, cells))
        dropped = {at: cells.dropped.pop(n) for at, n in enumerate(lines) if n in cells.dropped}
        return replace(batch, dropped=dropped)

    def _check_cells(self, chunk: list[Row], reader: CellReader) -> None:
        roles = self._roles
        needed = [roles.named["label"]] if self._options.labelled and not roles.targets else []
        needed += [] if self.kind == "features" else roles.inputs
        for line, cells in chunk:
            for at in self._unnamed:  # a value there shows that the row has slipped sideways
                if cells[at].strip():
                    problem = f"{cells[at][:40]!r} stands in column {at + 1}, which has no name."
                    reader.refuse(line, "", f"{problem} Name the column, or fix the line.")
            for at in needed:
                if not cells[at].strip():
                    reader.lacks(line, roles.header[at], "empty")

    def _weights(self, chunk: list[Row], reader: CellReader) -> FloatArray | None:
        if (at := self._roles.named.get("weight")) is None:
            return None
        name = self._roles.header[at]
        weights = np.array([reader.needed_number(cells[at], line, name) for line, cells in chunk])
        for row in np.flatnonzero(weights < 0):
            reader.refuse(chunk[row][0], name, f"a weight of {weights[row]:g}. Use zero or more.")
        return weights.clip(0)

    def _features(self, chunk: list[Row], reader: CellReader) -> pd.DataFrame:
        columns, names = self._roles.inputs, self.feature_names or ()
        values = np.empty((len(chunk), len(columns)))
        for row, (line, cells) in enumerate(chunk):
            values[row] = reader.numbers([cells[at] for at in columns], line, names)
        return pd.DataFrame(values, columns=names, copy=False)

    @cached_property
    def _has_patients(self) -> bool:
        """Whether DICOM headers name the subjects, as no column does."""
        (column,) = self._roles.inputs
        paths = (cells[column].strip() for _, cells in self._sheet.rows([column]))
        has_subjects = "subject" in self._roles.named
        return not has_subjects and any(is_dicom(self._image_path(path)) for path in paths)

    def _image_path(self, cell: str) -> str:
        return os.path.join(self._path.parent, cell.replace("\\", "/"))


def open_source(path: PathLike, options: ReadOptions) -> Source:
    return _reader_of(Path(path))(Path(path), options)


def kind_at(path: Path, options: ReadOptions) -> str:
    """What an input holds. If it cannot be read, `open_source` will say why."""
    if (reader := _reader_of(path)) is not Table:
        return "image" if reader is ImageFolder else "features"
    for labels in (options.labels, "optional"):  # its labels may be targets
        with suppress(InputError):
            return kind_of(path, open_sheet(path, replace(options, labels=labels)).header, options)
    return "features"


def _reader_of(path: Path) -> type[ImageFolder | ArrayFile | Table]:
    suffix = path.suffix.lower()
    if path.is_dir() or is_dicom(str(check_is_file(path))) or suffix in IMAGE_SUFFIXES:
        return ImageFolder
    return ArrayFile if suffix == ".npz" else Table


def check_is_file(path: Path) -> Path:
    if not path.exists():
        raise InputError(f"{path} does not exist. {_KINDS}")
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give a table's file.")
    if not path.is_file():
        raise InputError(f"{path} is a pipe or a device, but is read twice. Save it to a file.")
    if path.name.lower().endswith(VOLUME_SUFFIXES):
        raise InputError(f"{path} {IS_A_VOLUME}.")
    if suffix := next((end for end in _NOT_TEXT if path.name.lower().endswith(end)), None):
        raise InputError(f"{path} is a {suffix} file, which is not read. {_KINDS}")
    return path
