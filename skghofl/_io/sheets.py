"""A table's file as rows of text, so that one set of rules reads every format."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from skghofl._base.errors import InputError, require_extra, setting
from skghofl._base.labels import as_name, locate

if TYPE_CHECKING:
    import pyarrow.parquet

MAX_TITLE_LINES = 100
CELLS_AT_ONCE = 2**18  # as Python strings, they are bulky
PACKAGE_SUFFIXES = (".dta", ".sav", ".zsav", ".sas7bdat", ".xpt")

Row: TypeAlias = tuple[int, list[str]]  # its line or number in the file, and its cells


class Sheet(ABC):
    header: list[str]
    unit = "row"  # what messages call a row
    decimal: str | None = "."  # where the format fixes the mark
    usual_mark = "."

    @abstractmethod
    def rows(self, used: Collection[int]) -> Iterator[Row]:
        """The rows that are not blank. Only the columns that are used need be readable."""


@dataclass(frozen=True)
class HeaderTest:
    """What tells the header from a title above it."""

    known: Sequence[str]
    wanted: str  # as a message names them
    takes_any_words: bool = False  # bare features have no known column

    def rank(self, cells: Sequence[str]) -> float:
        """The number of known columns; else under one, and the more the more words it has."""
        n_known = sum(position is not None for position in locate(self.known, cells))
        if n_known or not self.takes_any_words:
            return n_known
        n_words = sum(cell[:1].isalpha() for cell in cells)
        return n_words / (n_words + 1)


def as_header(names: Iterable[object]) -> list[str]:
    return [as_name(name).strip() for name in names]


def as_texts(cells: ArrayLike) -> list[str]:
    """A column that is in memory, as a file would spell it."""
    return pd.Series(cells, dtype=object).fillna("").map(str).tolist()


class Parquet(Sheet):
    """Read a few rows at a time."""

    def __init__(self, path: Path) -> None:
        require_extra("tables", "Reading Parquet")
        self._path = path
        with self._open() as file:
            self._fields = [f for f in file.schema_arrow if not f.name.startswith("__index_level_")]
        self.header = as_header(field.name for field in self._fields)

    def rows(self, used: Collection[int]) -> Iterator[Row]:
        names = {at: self._checked_name(self._fields[at]) for at in used}
        size, number = max(CELLS_AT_ONCE // len(self.header), 1), 1
        with self._open() as file:
            for batch in file.iter_batches(size, columns=[*names.values()], use_threads=False):
                columns = [
                    _arrow_texts(batch[names[at]]) if at in names else [""] * len(batch)
                    for at in range(len(self.header))
                ]
                yield from enumerate(map(list, zip(*columns, strict=True)), number)
                number += len(batch)

    def _checked_name(self, field: "pyarrow.Field") -> str:
        import pyarrow

        # The bare ticks of a duration or a period have another unit in each file.
        is_ticks = any(
            word in f"{field.type} {field.metadata}" for word in ("duration[", ".period")
        )
        if is_ticks or pyarrow.types.is_nested(field.type):
            ignoring = setting("ignore", field.name)
            raise InputError(
                f"{self._path}, column {field.name!r}: its cells are of the type {field.type}. "
                f"Give plain numbers or texts, or leave it out with {ignoring}."
            )
        return field.name

    @contextmanager
    def _open(self) -> Iterator["pyarrow.parquet.ParquetFile"]:
        import pyarrow.parquet

        try:
            with pyarrow.parquet.ParquetFile(
                self._path, buffer_size=2**16, pre_buffer=False
            ) as file:
                yield file
        except (pyarrow.ArrowException, OSError, KeyError) as error:
            raise InputError(
                f"{self._path} cannot be read as a Parquet table ({error}). Export it again, with "
                "columns of numbers and texts."
            ) from error


def _arrow_texts(values: "pyarrow.Array") -> list[str]:
    import pyarrow
    from pyarrow import compute

    if pyarrow.types.is_floating(values.type):
        # A float32 keeps its own shortest spelling, 0.1 and not 0.10000000149.
        values = values.cast("float32") if pyarrow.types.is_float16(values.type) else values
        values = compute.if_else(compute.is_nan(values), None, values)
    texts = values.cast("large_string")
    if pyarrow.types.is_boolean(values.type):  # as pandas and Excel spell them
        texts = compute.utf8_capitalize(texts)
    return texts.fill_null("").to_pylist()


class StatisticsPackage(Sheet):
    """A file of Stata, SPSS or SAS, with its value labels, and its missing codes as gaps."""

    def __init__(self, path: Path) -> None:
        require_extra("tables", "Reading a file of Stata, SPSS or SAS")
        import pyreadstat

        read = {
            ".dta": pyreadstat.read_dta,
            ".sas7bdat": pyreadstat.read_sas7bdat,
            ".xpt": pyreadstat.read_xport,
        }.get(path.suffix.lower(), pyreadstat.read_sav)
        try:
            columns, facts = read(str(path), output_format="dict")
        except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
            raise InputError(f"{path} cannot be read ({error}). Export it again.") from error
        self.header = as_header(columns)
        self._columns = [
            [_labelled(value, facts.variable_value_labels.get(name, {})) for value in values]
            for name, values in columns.items()
        ]

    def rows(self, used: Collection[int]) -> Iterator[Row]:
        return enumerate(map(list, zip(*self._columns, strict=True)), 1)


def _labelled(value: object, labels: Mapping[object, str]) -> str:
    if pd.isna(value):
        return ""
    if isinstance(value, float) and value not in labels:
        # Stata's usual type is float32, whose 0.1 arrives as 0.10000000149.
        narrow = np.float32(value) if abs(value) < 2**24 else value
        return str(narrow if float(narrow) == value else value).removesuffix(".0")
    return str(labels.get(value, value))
