"""Choosing the reader for an input."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from skghofl._base.errors import InputError
from skghofl._base.types import PathLike
from skghofl._io.arrays import ArrayFile
from skghofl._io.dicom import is_dicom
from skghofl._io.folders import IMAGE_SUFFIXES, IS_A_VOLUME, VOLUME_SUFFIXES, ImageFolder
from skghofl._io.roles import kind_of
from skghofl._io.source import ReadOptions, Source
from skghofl._io.tables import Table, open_sheet

_NOT_TEXT = (".npy", ".zip", ".tar.gz", ".stats", ".model")
_KINDS = "Give a folder of images, an .npz, or a table: CSV, Excel or Parquet."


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
