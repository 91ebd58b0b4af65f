"""Writing CSV files that are safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from skghofl._base.types import PathLike
from skghofl._io.atomic import replacing

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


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
