"""Tables of other formats than CSV as rows of text, so that one set of rules reads them all."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from skghofl._base.caller import setting
from skghofl._base.errors import InputError, listing
from skghofl._base.extras import require_extra
from skghofl._base.names import as_name, folded
from skghofl._io.excel import Marks, marks_of
from skghofl._io.records import MAX_TITLE_LINES
from skghofl._io.source import ReadOptions

_CELLS_AT_ONCE = 2**18
PACKAGE_READERS = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}


class Parquet:
    """Read a few rows at a time."""

    unit, separator = "row", ","
    decimal: str | None = "."

    def __init__(self, path: Path, options: ReadOptions) -> None:
        require_extra("tables", "Reading Parquet")
        import pyarrow

        self._path, ignored = path, {*map(folded, options.ignore)}
        listed = options.columns.columns if options.columns else ()
        ignored |= {folded(column.name) for column in listed if column.type == "ignore"}
        with self._open() as file:
            fields = [own for own in file.schema_arrow if not own.name.startswith("__index_level_")]
        self.header = [as_name(own.name).strip() for own in fields]
        self._read = [None if folded(own.name) in ignored else own.name for own in fields]
        for own in fields:
            # The bare ticks of a duration or a period have another unit in each file.
            is_ticks = pyarrow.types.is_duration(own.type) or "period" in str(own.type) + str(
                own.metadata
            )
            if own.name in self._read and (is_ticks or pyarrow.types.is_nested(own.type)):
                raise InputError(
                    f"{path}, column {own.name!r}: its cells are of the type {own.type}. Give "
                    f"plain numbers or texts, or leave it out with {setting('ignore', own.name)}."
                )
        self.sample = [cells for _, cells in islice(self, MAX_TITLE_LINES)]

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        size, names, line = max(_CELLS_AT_ONCE // len(self.header), 1), self._read, 1
        with self._open() as file:
            for batch in file.iter_batches(size, columns=[*filter(None, names)], use_threads=False):
                columns = [_as_texts(batch[name]) if name else [""] * len(batch) for name in names]
                yield from enumerate(map(list, zip(*columns, strict=True)), line)
                line += len(batch)

    @contextmanager
    def _open(self) -> Iterator[Any]:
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


def _as_texts(values: Any) -> list[str]:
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


class StatisticsPackage:
    """A file of Stata, SPSS or SAS, with its value labels, and its missing codes as gaps."""

    unit, separator = "row", ","
    decimal: str | None = "."

    def __init__(self, path: Path) -> None:
        require_extra("tables", "Reading a file of Stata, SPSS or SAS")
        import pyreadstat

        read = getattr(pyreadstat, PACKAGE_READERS[path.suffix.lower()])
        try:
            columns, facts = read(str(path), output_format="dict")
        except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
            raise InputError(f"{path} cannot be read ({error}). Export it again.") from error
        self.header = [as_name(name).strip() for name in columns]
        self._columns = [
            [_labelled(value, facts.variable_value_labels.get(name, {})) for value in values]
            for name, values in columns.items()
        ]
        self.sample = [cells for _, cells in islice(self, MAX_TITLE_LINES)]

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        return enumerate(map(list, zip(*self._columns, strict=True)), 1)


def _labelled(value: Any, labels: Mapping[Any, str]) -> str:
    if pd.isna(value):
        return ""
    if isinstance(value, float) and value not in labels:
        # Stata's usual type is float32, whose 0.1 arrives as 0.10000000149.
        narrow = np.float32(value) if abs(value) < 2**24 else value
        return str(narrow if float(narrow) == value else value).removesuffix(".0")
    return str(labels.get(value, value))


class Workbook:
    """The one sheet that has the header."""

    unit, separator = "row", ","
    decimal = None

    def __init__(
        self, path: Path, options: ReadOptions, rank: Callable[[Sequence[str]], float], wanted: str
    ) -> None:
        require_extra("tables", "Reading a spreadsheet")
        self._mark = options.decimal or "."
        found = []
        for name, sheet in _sheets(path, options.sheet).items():
            head = sheet.to_python(skip_empty_area=False, nrows=MAX_TITLE_LINES)
            ranks = [rank([*map(self._as_text, row)]) for row in head]
            if any(ranks):
                found.append((max(ranks), name, sheet, ranks.index(max(ranks))))
        if not found:
            raise InputError(f"{path} has no sheet with {wanted}.")
        # A sheet of notes may name a column or two, but a second sheet of rows must not be lost.
        found = [own for own in found if own[0] >= max(found)[0] / 2]
        if len(found) > 1:
            raise InputError(
                f"{path} has tables in the sheets {listing(own[1] for own in found)}. Choose one "
                f"with {setting('sheet')}, or put their rows together."
            )
        ((_, name, sheet, self._start),) = found
        for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
            if bottom > self._start:
                raise InputError(
                    f"{path}, row {top + 1}, column {left + 1}: cells are merged, so all but the "
                    "first would be gaps. Unmerge them, and fill in each."
                )
        self._rows = sheet.to_python(skip_empty_area=False)
        self.header = [as_name(self._as_text(cell)).strip() for cell in self._rows[self._start]]
        self._apply(marks_of(path, name), path, {*map(folded, options.ignore)})
        self.sample = [cells for _, cells in islice(self, MAX_TITLE_LINES)]

    def _apply(self, marks: Marks, path: Path, ignored: set[str]) -> None:
        """Read the cells as a CSV export would have them."""
        for row, column in marks.uncalculated:
            is_read = column < len(self.header) and folded(self.header[column]) not in ignored
            if row > self._start and is_read:
                raise InputError(
                    f"{path}, row {row + 1}, column {self.header[column]!r}: its formula has never "
                    "been calculated. Open the file in a spreadsheet program, and save it."
                )
        for row, column in marks.percents:
            cells = self._rows[row] if self._start < row < len(self._rows) else []
            if column < len(cells) and isinstance(cells[column], float):
                cells[column] = self._as_text(float(f"{100 * cells[column]:.15g}")) + "%"
        for (top, first), row in marks.totals.items():
            if top == self._start and first in self.header and row < len(self._rows):
                self._rows[row] = []

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        for line, row in islice(enumerate(self._rows, 1), self._start + 1, None):
            cells = [*map(self._as_text, row)]
            if any(map(str.strip, cells)) and row != self._rows[self._start]:
                yield line, cells

    def _as_text(self, cell: Any) -> str:
        if isinstance(cell, float):
            return repr(cell).removesuffix(".0").replace(".", self._mark)
        return str(cell)


def _sheets(path: Path, chosen: str | None) -> dict[str, Any]:
    import python_calamine

    try:
        with python_calamine.CalamineWorkbook.from_path(path) as book:
            if chosen not in (None, *book.sheet_names):
                raise InputError(
                    f"{path} has no sheet {chosen!r}, only {listing(book.sheet_names)}."
                )
            names = [chosen] if chosen else book.sheet_names
            return {name: book.get_sheet_by_name(name) for name in names}
    except python_calamine.CalamineError as error:
        raise InputError(
            f"{path} cannot be read as a spreadsheet ({error}). Save it again, with no password."
        ) from error
