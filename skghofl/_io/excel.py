"""What an .xlsx file shows that its bare values do not tell."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from skghofl._base.errors import InputError

_LITERAL = re.compile(r'"[^"]*"|\\.')  # text in a number format
Place = tuple[int, int]  # a row and a column, from 0


class Marks(NamedTuple):
    percents: frozenset[Place]  # 0.45 is shown as 45%
    uncalculated: list[Place]  # formulas with no stored result
    # A table's row of totals, by its header's row and first name.
    totals: dict[tuple[int, str], int]


def marks_of(path: Path, sheet: str) -> Marks:
    if path.suffix.lower() not in (".xlsx", ".xlsm"):
        return Marks(frozenset(), [], {})
    try:
        return _marks_of(path.resolve(), sheet, path.stat().st_mtime_ns)
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is no whole .xlsx file ({error}). Save it again.") from error


@lru_cache(1)  # a run opens its input several times
def _marks_of(path: Path, sheet: str, _modified: int) -> Marks:
    percents, formulas = set(), set()
    for place, cell in _cells(path, sheet, results=False):
        if "%" in _LITERAL.sub("", cell.number_format or ""):
            percents.add(place)
        if cell.data_type == "f":
            formulas.add(place)
    results = _cells(path, sheet, results=True) if formulas else []
    empty = {place for place, cell in results if cell.value is None and cell.data_type == "n"}
    return Marks(frozenset(percents), sorted(empty & formulas), _totals(path))


def _cells(path: Path, sheet: str, *, results: bool) -> Iterator[tuple[Place, Any]]:
    import openpyxl

    with warnings.catch_warnings(), open(path, "rb") as file:
        warnings.filterwarnings("ignore", module="openpyxl")  # of styles that it would not save
        rows = openpyxl.load_workbook(file, read_only=True, data_only=results)[sheet]
        rows.reset_dimensions()
        for row, cells in enumerate(rows.iter_rows()):
            yield from (((row, column), cell) for column, cell in enumerate(cells))


def _totals(path: Path) -> dict[tuple[int, str], int]:
    from openpyxl.utils import range_boundaries
    from openpyxl.worksheet.table import Table
    from openpyxl.xml.functions import fromstring

    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if re.fullmatch(r"xl/tables/[^/]+", name)]
        tables = [Table.from_tree(fromstring(archive.read(name))) for name in names]
    found = {}
    for table in (table for table in tables if table.totalsRowCount):
        _, top, _, bottom = range_boundaries(table.ref)
        found[top - 1, table.tableColumns[0].name.strip()] = bottom - 1
    return found
