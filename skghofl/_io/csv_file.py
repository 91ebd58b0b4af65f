"""A CSV file as a sheet. One whose rows or quotation marks are broken is refused by line."""

import codecs
import csv
import gzip
import io
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

import webencodings

from skghofl._base.errors import InputError, listing, setting
from skghofl._base.types import PathLike
from skghofl._io.atomic import replacing
from skghofl._io.sheets import MAX_TITLE_LINES, HeaderTest, Row, Sheet, as_header

_SEPARATORS = ",;\t|"
_SPACED_NAMES = re.compile(r'("[^"]*" )+"[^"]*"\s*')  # the header of R's write.table
_MAX_LINE = 2**24  # characters
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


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


@contextmanager
def csv_rows(path: PathLike) -> Iterator[Callable[[Iterable[object]], object]]:
    """Yield a function that writes one row; the file appears only if all goes well."""
    with replacing(path) as file:
        text = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="")
        writer = csv.writer(text)
        try:
            yield lambda cells: writer.writerow([_as_text(str(cell)) for cell in cells])
        finally:
            text.detach()


def _as_text(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
