"""An ``.npz`` of features, read a block at a time."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from skghofl._base.errors import InputError, listing, setting
from skghofl._base.labels import as_name
from skghofl._base.rows import as_client_ids, check_finite
from skghofl._base.types import AnyArray
from skghofl._io.batches import BatchReader, Given
from skghofl._io.cells import CellReader
from skghofl._io.roles import Roles
from skghofl._io.source import Batch, ReadOptions, Source, row_names

_ROLES = {"y": "label", "sample_weight": "weight", "client": "client", "subject": "subject"}


class ArrayFile(Source):
    """Arrays ``X`` and ``y``, and optionally ``sample_weight``, ``client`` and ``subject``."""

    kind = "features"

    def __init__(self, path: Path, options: ReadOptions) -> None:
        if options.columns is not None:
            raise InputError(f"{path} has no named columns, which are needed here. Give a table.")
        self._path, self._drop_incomplete = path, options.drop_incomplete
        with self._open() as archive:
            self._headers = {
                name.removesuffix(".npy"): _header(archive.open(name))
                for name in archive.namelist()
            }
        names = [name for name in self._headers if name not in options.ignore]
        self._y = "Y" if options.targets and "Y" in names else "y"
        if missing := [n for n in ["X", self._y][: 1 + options.labelled] if n not in names]:
            raise InputError(
                f"{path} has no array {listing(missing)}, only {listing(names)}. "
                "Write it with numpy.savez(path, X=features, y=labels)."
            )
        if len(shape := self._shape("X", is_numeric=True)) != 2 or not shape[1]:
            raise InputError(f"X in {path} has shape {shape}. It must be rows by features.")
        self._n_rows, self.n_features = shape
        of_targets = ("y", "Y", "labels") if options.targets else ()
        self._columns = [name for name in _ROLES if name in names and name not in of_targets]
        for name in self._columns:
            shape = self._shape(name, is_numeric=name == "sample_weight")
            if shape not in ((self._n_rows,), (self._n_rows, 1)):
                raise InputError(
                    f"{name} in {path} has shape {shape}. "
                    f"It must hold one value for each of the {self._n_rows} rows of X."
                )
        if options.targets and options.labelled:
            self.targets, self._order = options.targets.among(
                *self._target_names(is_named="labels" in names), f"{self._y} in {path}"
            )
        named = {_ROLES[name]: at for at, name in enumerate(self._columns)}
        self._reader = BatchReader(
            Roles(named=named, targets=self.targets), options, CellReader(path)
        )
        self._check_unread([n for n in names if n not in ("X", "name", *_ROLES, *of_targets)])

    def _target_names(self, *, is_named: bool) -> tuple[list[str] | None, int]:
        shape = self._shape(self._y, is_numeric=True)
        if shape[:1] != (self._n_rows,) or len(shape) > 2 or 0 in shape[1:]:
            raise InputError(
                f"{self._y} in {self._path} has shape {shape}. It must have a row for each of X."
            )
        width = math.prod(shape[1:])
        if not is_named:
            return None, width
        if self._shape("labels", is_numeric=False) != (width,):
            raise InputError(f"labels in {self._path} must name the {width} columns of {self._y}.")
        with self._open() as archive:
            return [*map(as_name, next(_blocks(archive, "labels", width)).tolist())], width

    def _check_unread(self, names: list[str]) -> None:
        """A mask, a list of positions or a name for each row may be meant to choose among them."""
        for name in names:
            shape, _, dtype = self._headers[name]
            if shape and (shape[0] == self._n_rows or dtype.kind in "biu"):
                raise InputError(
                    f"{self._path} has the array {name!r}, which is not read, so every row would "
                    "be used. If it marks rows for training or testing, save those rows alone. If "
                    f"not, leave it out with {setting('ignore', name)}."
                )

    def batches(self, size: int, *, survey: bool = False) -> Iterator[Batch]:
        names = [*self._columns, *([] if survey else ["X"]), *([self._y] if self.targets else [])]
        with self._open() as archive:
            streams = {name: _blocks(archive, name, size) for name in names}
            for start in range(0, self._n_rows, size):
                rows = range(start, min(start + size, self._n_rows))
                yield self._batch(rows, {name: next(streams[name]) for name in names})

    def _batch(self, rows: range, blocks: dict[str, AnyArray]) -> Batch:
        X, dropped = blocks.pop("X", None), {}
        if X is not None and self._drop_incomplete:
            for at in np.flatnonzero(~np.isfinite(X).all(1)).tolist():
                dropped[at] = f"row {rows[at]} of {self._path}: NaN or infinity"
            X = np.nan_to_num(X)  # a dropped row may still serve to probe the width
        elif X is not None:
            try:
                check_finite(X, first_row=rows.start, of=f"X in {self._path}")
            except InputError as error:
                cure = f"{setting('drop_incomplete', True)} drops such rows."
                raise InputError(f"{error} {cure}") from None
        y = blocks[self._y].reshape(len(rows), -1)[:, self._order] if self.targets else None
        try:
            batch = self._reader.read(lambda at: blocks[self._columns[at]].ravel(), rows, Given(y))
            clients = as_client_ids(blocks["client"].ravel()) if "client" in blocks else None
        except InputError as error:
            raise InputError(f"{self._path}, counting rows from {rows.start}: {error}") from None
        return replace(batch, names=row_names(rows), inputs=X, clients=clients, dropped=dropped)

    def _shape(self, name: str, *, is_numeric: bool) -> tuple[int, ...]:
        shape, _, dtype = self._headers[name]
        if dtype.kind not in ("biuf" if is_numeric else "biufUS"):
            raise InputError(
                f"{name} in {self._path} has type {dtype}, which is not read (objects would need "
                f"pickle). Save it as {name}.astype({'float' if is_numeric else 'str'})."
            )
        return shape

    @contextmanager
    def _open(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self._path) as archive:
                yield archive
        except InputError:
            raise
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, KeyError) as error:
            raise InputError(
                f"{self._path} is damaged, or is no .npz ({error}). Write it with numpy.savez."
            ) from error


def _header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[np.generic]]:
    """The shape, whether it is stored by column, and the type."""
    is_first_version = npy.read_magic(member) == (1, 0)
    return (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(member)


def _blocks(archive: zipfile.ZipFile, name: str, size: int) -> Iterator[AnyArray]:
    with archive.open(f"{name}.npy") as member:
        shape, by_column, dtype = _header(member)
        row_bytes = dtype.itemsize * math.prod(shape[1:])
        if by_column:  # no row is complete until the last column has been read
            whole = np.frombuffer(member.read(), dtype).reshape(shape, order="F")
            yield from (whole[start : start + size] for start in range(0, shape[0], size))
            return
        for start in range(0, shape[0], size):
            n_rows = min(size, shape[0] - start)
            yield np.frombuffer(member.read(n_rows * row_bytes), dtype).reshape(n_rows, *shape[1:])
