"""A table's file as rows of text, so that one set of rules reads every format."""

import codecs
import csv
import gzip
import io
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import pandas as pd
import webencodings
from numpy.typing import ArrayLike

from skghofl._base.errors import InputError, listing, require_extra, setting
from skghofl._base.labels import as_name, locate

if TYPE_CHECKING:
    import pyarrow.parquet

MAX_TITLE_LINES = 100
CELLS_AT_ONCE = 2**18  # as Python strings, they are bulky
PACKAGE_SUFFIXES = (".dta", ".sav", ".zsav", ".sas7bdat", ".xpt")

Row: TypeAlias = tuple[int, list[str]]  # its line or number in the file, and its cells
_SEPARATORS = ",;\t|"
_SPACED_NAMES = re.compile(r'("[^"]*" )+"[^"]*"\s*')  # the header of R's write.table
_MAX_LINE = 2**24  # characters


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


class CsvFile(Sheet):
    """Its header is the first line with the most known columns, and fixes the separator."""

    unit, decimal = "line", None

    def __init__(self, path: Path, encoding: str, test: HeaderTest) -> None:
        self._path, self._encoding = path, encoding
        head = list(islice(_lines(path, encoding), MAX_TITLE_LINES))
        self._start, self._separator = self._find_header(head, test)
        self.usual_mark = "," if self._separator == ";" else "."
        head = head[self._start :]
        self._names = _first_row(head, self._separator)
        self._is_quoted = head[0].startswith('"') and head[0].rstrip().endswith('"')
        # R's write.table starts each row with a quoted name, for which the header has no cell.
        has_row_names = (
            self._is_quoted
            and len(first := _first_row(head[1:], self._separator)) == len(self._names) + 1
            and head[1].startswith('"')
            and bool(first[-1].strip())
        )
        self.header = [""] * has_row_names + as_header(self._names)

    def _find_header(self, head: Sequence[str], test: HeaderTest) -> tuple[int, str]:
        # A header of one column fits any separator, so the suffix decides.
        name = self._path.name.lower().removesuffix(".gz")
        usual, ranked = "\t" if name.endswith((".tsv", ".tab")) else ",", []
        for start, text in enumerate(head):
            for separator in _SEPARATORS + " " * bool(_SPACED_NAMES.fullmatch(text)):
                header = as_header(_first_row(head[start:], separator))
                if rank := test.rank(header):
                    ranked.append(((rank, -start, len(header), separator == usual), separator))
        if ranked:
            (_, before, _, _), separator = max(ranked, key=lambda each: each[0])
            return -before, separator
        first = next((line.strip() for line in head if line.strip()), None)
        if first is None:
            raise InputError(f"{self._path} is empty. Export the table again.")
        if "\0" in first:
            raise InputError(
                f"{self._path} is not {self._encoding} text. Export it as CSV, or give "
                f"{setting('encoding')}."
            )
        raise InputError(
            f"{self._path} has no header with {test.wanted}. It begins {listing([first[:80]])}."
        )

    def rows(self, used: Collection[int]) -> Iterator[Row]:
        width, names = len(self.header), set(_bare(self._names))
        # One cell tells most rows from a repeated header. A header of numbers could be a row.
        worded = [at for at, name in enumerate(self.header) if name[:1].isalpha()]
        telling = worded[-1] if worded and width > 1 else None
        for line, cells in islice(self._records(), 1, None):
            if not (cells and cells[0].strip()) and not any(map(str.strip, cells)):
                continue
            is_ragged = len(cells) != width
            is_odd = is_ragged or (telling is not None and cells[telling].strip().lower() in names)
            if is_odd and self._repeats_header(line, cells):
                continue
            if is_ragged:
                raise InputError(
                    f"{self._path}, line {line}: {len(cells)} cells, but the header has {width}. "
                    "Fix or remove the line, and put quotes around any cell that holds a "
                    f"{self._separator!r}. If each row starts with a row name, start the header "
                    "with a separator."
                )
            yield line, cells

    def _records(self) -> Iterator[Row]:
        csv.field_size_limit(max(csv.field_size_limit(), _MAX_LINE))  # a long text is one cell
        reader = csv.reader(
            self._from_header(), delimiter=self._separator, strict=True, skipinitialspace=True
        )
        line = self._start + 1
        try:
            for cells in reader:
                if (last := self._start + reader.line_num) > line and self._has_a_row_a_line:
                    raise csv.Error(f"quotation marks join the rows up to line {last}")
                yield line, cells
                line = last + 1
        except csv.Error as error:
            raise InputError(
                f"{self._path}, line {line}: {error}. Export the table with quotes around every "
                "text and name, and with the marks within them doubled."
            ) from None

    @cached_property
    def _has_a_row_a_line(self) -> bool:
        """If so, a cell of several lines is a pair of stray marks, which would swallow rows."""
        n_separators = len(self.header) - 1
        if self._is_quoted or (not n_separators and self._separator == ","):
            return False
        lines = filter(str.strip, self._from_header())
        return all(text.count(self._separator) == n_separators for text in lines)

    def _from_header(self) -> Iterator[str]:
        return islice(_lines(self._path, self._encoding), self._start, None)

    def _repeats_header(self, line: int, cells: list[str]) -> bool:
        """Files that were joined end to end keep their headers."""
        found, names = _bare(cells), _bare(self._names)
        if found != names and sorted(found) == sorted(names):
            raise InputError(
                f"{self._path}, line {line}: the header is repeated with its columns in another "
                "order. Put the rows below it in the first order, and remove the line."
            )
        return found == names


def _first_row(lines: Sequence[str], separator: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader(lines, delimiter=separator, skipinitialspace=True), [])
    return []


def _bare(cells: Sequence[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _lines(path: Path, encoding: str) -> Iterator[str]:
    try:
        "".encode(encoding)
    except (LookupError, UnicodeError):
        raise InputError(
            f"{setting('encoding', encoding)} is unknown. Try cp1252 or utf-16."
        ) from None
    named = webencodings.Encoding(encoding, codecs.lookup(encoding))
    try:
        with gzip.GzipFile(path) if path.suffix.lower() == ".gz" else open(path, "rb") as file:
            _, found = webencodings.decode(file.read(4), named)  # a byte-order mark comes first
            file.seek(0)
            text = io.TextIOWrapper(file, found.codec_info.name, newline="")
            while line := text.readline(_MAX_LINE + 1):
                if len(line) > _MAX_LINE:
                    raise InputError(
                        f"{path} has a line of over {_MAX_LINE:,} characters. Is it a CSV?"
                    )
                yield line.removeprefix("\ufeff")
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise InputError(f"{path} is damaged, or is not gzip ({error}). Copy it again.") from error
    except UnicodeError as error:
        raise InputError(
            f"{path} is not valid {encoding} text. Name its encoding with {setting('encoding')} "
            "(often cp1252, from Excel on Windows), or export it as CSV in UTF-8."
        ) from error
