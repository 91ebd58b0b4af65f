"""One pass over a table's cells: the numbers that they spell, and all that is wrong with them."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import repeat

from skghofl._base.errors import InputError, by_caller, counted, listing, setting, warn
from skghofl._base.labels import as_number, marks_a_gap

_TRUTHS = {"true": 1.0, "false": 0.0}
_COULD_BE_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*")
_INFINITE = re.compile(r"[-+\u2212]?(inf|infinity|nan|[\d.,]+e\+?\d{3,})", re.IGNORECASE)
_MARK_NAMES = {".": "point", ",": "comma"}
_EXAMPLES_A_COLUMN, _MOST_COLUMNS_SHOWN = 3, 40
_ENOUGH_FAULTS = 100_000  # reading on would only delay the message
_COMMON_ROWS, _COMMON_SHARE = 10, 0.2  # an unknown category of so many would be a loss as a gap


class CellError(InputError):
    """What is wrong with a cell. Whoever reads it knows where it stands."""


def are_numbers(cells: Iterable[str]) -> bool:
    """Whether a column could be a feature: it has numbers, and besides them only gaps."""
    texts = [cell.strip() for cell in cells if not marks_a_gap(cell)]
    return bool(texts) and all(
        text.casefold() in _TRUTHS or as_number(text) is not None for text in texts
    )


class CellReader:
    """It gathers the faults, and `finish` names them all at once.

    The first decimal mark that it meets binds the rest, unless ``decimal`` has fixed one.
    """

    def __init__(
        self,
        name: object,
        unit: str = "row",
        decimal: str | None = ".",
        usual_mark: str = ".",
        *,
        drop_incomplete: bool | None = None,  # None where no such option applies
    ) -> None:
        self._name, self._unit, self._drop_incomplete = name, unit, drop_incomplete
        self._mark, self._usual_mark = decimal, usual_mark
        self._mark_origin = "the table is read with"
        self._is_settled = decimal is not None
        self._doubt: str | None = None
        self._faults = defaultdict[str, list[str]](list)  # the first few of each column
        self._n_faulty = Counter[str]()
        self._unknown: dict[tuple[str, str], tuple[int, str]] = {}  # the first line and the problem
        self._n_unknown = Counter[tuple[str, str]]()
        self.dropped: dict[int, str] = {}  # the reason, by line

    def _where(self, line: int, column: str = "") -> str:
        return f"{self._name}, {self._unit} {line}" + (f", column {column!r}" if column else "")

    @property
    def has_faults(self) -> bool:
        return bool(self._faults)

    @property
    def has_enough_faults(self) -> bool:
        return self._n_faulty.total() >= _ENOUGH_FAULTS

    def refuse(self, line: int, column: str, problem: str, n_rows: int = 1) -> None:
        if line not in self.dropped:
            self._n_faulty[column] += n_rows
            if len(self._faults[column]) < _EXAMPLES_A_COLUMN:
                self._faults[column].append(f"{self._where(line, column)}: {problem}")

    def lacks(self, line: int, column: str, problem: str) -> None:
        """Note an incomplete row, which is a fault unless such rows are dropped."""
        if self._drop_incomplete:
            self.dropped.setdefault(line, f"{self._where(line, column)}: {problem}")
            return
        how = "" if self._drop_incomplete is None else f" with {setting('drop_incomplete', True)}"
        self.refuse(line, column, f"{problem}. Fill it in, or drop such rows{how}.")

    def count_unknown(self, line: int, column: str, text: str, problem: str, n_rows: int) -> None:
        """Note a category that is read as a gap. Unless it is rare, `finish` refuses it."""
        self._n_unknown[column, text] += n_rows
        self._unknown.setdefault((column, text), (line, problem))

    def number(self, text: str, line: int, column: str) -> float:
        """The finite number that a text spells, or NaN if it spells none."""
        text = text.strip().replace("\N{MINUS SIGN}", "-")
        if (value := as_number(text)) is None:
            return _TRUTHS.get(text.casefold(), math.nan)
        if (mark := "." if "." in text else "," if "," in text else None) is None:
            return value
        if self._mark is None:
            self._mark, self._mark_origin = mark, f"{self._unit} {line} has"
        if mark != self._mark:
            raise CellError(
                f"{text!r} has a decimal {_MARK_NAMES[mark]}, but {self._mark_origin} a decimal "
                f"{_MARK_NAMES[self._mark]}. Use one mark, and no thousands marks."
            )
        if mark == self._usual_mark or not _COULD_BE_THOUSANDS.fullmatch(text):
            self._is_settled = True
        elif self._doubt is None:
            self._doubt = f"{self._where(line, column)}: {text!r}"
        return value

    def numbers(self, texts: Sequence[str], line: int, columns: Sequence[str]) -> list[float]:
        """A row's cells that must all be numbers. Any that is not is noted, and read as 0."""
        joined = "".join(texts)
        other_mark = "," if self._mark == "." else "."
        if self._is_settled and other_mark not in joined and "_" not in joined:
            with suppress(ValueError):  # the common case, without a Python call for each cell
                pointed = texts if self._mark == "." else [t.replace(",", ".") for t in texts]
                if math.isfinite(sum(values := list(map(float, pointed)))):
                    return values
        return [*map(self.needed_number, texts, repeat(line), columns)]

    def needed_number(self, text: str, line: int, column: str) -> float:
        try:
            if not math.isnan(value := self.number(text, line, column)):
                return value
            if not (marks_a_gap(text := text.strip()) or _INFINITE.fullmatch(text)):
                drafter = by_caller(python="draft_columns", command="init --columns-from")
                raise CellError(
                    f"{text[:40]!r} is not a number. Write plain numbers, with no thousands marks "
                    f"or units. Categories and gaps need a study's columns ({drafter}); if the "
                    f"column is no feature, use {setting('ignore', column)}."
                )
            self.lacks(line, column, f"{text!r} is no value" if text else "empty")
        except CellError as error:
            self.refuse(line, column, str(error))
        return 0.0

    def finish(self, n_rows: int) -> None:
        """Refuse the table if it has any fault, of which some show only in all of its rows."""
        rare = defaultdict[str, list[str]](list)
        for (column, text), (line, problem) in self._unknown.items():
            count = self._n_unknown[column, text]
            if count < _COMMON_ROWS <= n_rows and count <= _COMMON_SHARE * n_rows:
                rare[column].append(text[:40])
            else:
                problem += f" In {count:,} of {n_rows:,} rows, it is too common to count as a gap."
                self.refuse(line, column, problem, count)
        if self._faults:
            raise InputError(self._all_faults())
        if self._doubt and not self._is_settled:
            raise InputError(
                f"{self._doubt} could have a decimal mark or a thousands mark. If it is decimal, "
                f"say {setting('decimal', self._mark)}; if not, export without thousands marks."
            )
        for column, texts in rare.items():
            warn(
                f"{listing(texts)} is none of the categories of {column!r}, so it counts as a gap. "
                "If it names no one, have it listed as a category or an alias."
            )

    def _all_faults(self) -> str:
        columns = list(self._faults)[:_MOST_COLUMNS_SHOWN]
        lines = [message for name in columns for message in self._faults[name]]
        if (total := self._n_faulty.total()) == 1:
            return lines[0]
        counts = (f"{self._n_faulty[c]:,} in {repr(c) if c else 'whole rows'}" for c in columns)
        size = "at least " * self.has_enough_faults + counted(total, "fault")
        return "\n  ".join([f"{self._name} has {size} ({', '.join(counts)}):", *lines])
