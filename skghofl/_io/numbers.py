"""One pass over a table's cells: the numbers that they spell, and all that is wrong with them."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

from skghofl._base.caller import by_caller, setting
from skghofl._base.errors import InputError, counted, listing, warn
from skghofl._base.labels import as_number, marks_a_gap

_TRUTHS = {"true": 1.0, "false": 0.0}
_COULD_BE_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*")
_MARK_NAMES = {".": "point", ",": "comma"}
_EXAMPLES_A_COLUMN, _MOST_COLUMNS_SHOWN = 3, 40
_ENOUGH_FAULTS = 100_000  # reading on would only delay the message
_COMMON_ROWS, _COMMON_SHARE = 10, 0.2  # an unknown category of so many would be a loss as a gap


class CellError(InputError):
    """What is wrong with a cell. Whoever reads it knows where it stands."""


class IncompleteRowError(InputError):
    """A row lacks a value, and ``drop_incomplete`` would drop it."""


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
        self._unknown = Counter[tuple[str, str]]()  # the rows of each column's unknown categories
        self._first_lines: dict[tuple[str, str], int] = {}
        self.dropped: dict[int, str] = {}  # the reason, by line

    def where(self, line: int, column: str = "") -> str:
        return f"{self._name}, {self._unit} {line}" + (f", column {column!r}" if column else "")

    @property
    def has_faults(self) -> bool:
        return bool(self._faults)

    @property
    def has_enough_faults(self) -> bool:
        return self._n_faulty.total() >= _ENOUGH_FAULTS

    def refuse(self, line: int, column: str, problem: str, n_rows: int = 1) -> None:
        self.add(InputError(f"{self.where(line, column)}: {problem}"), line, column, n_rows)

    def lacks(self, line: int, column: str, problem: str) -> None:
        self.add(IncompleteRowError(f"{self.where(line, column)}: {problem}"), line, column)

    def add(self, error: InputError, line: int, column: str, n_rows: int = 1) -> None:
        """Note an error that says where it is. A row that is dropped has no further faults."""
        if line in self.dropped:
            return
        message = str(error)
        if isinstance(error, IncompleteRowError):
            if self._drop_incomplete:
                self.dropped[line] = message
                return
            option = f" with {setting('drop_incomplete', True)}"
            message += (
                f". Fill it in, or drop such rows{'' if self._drop_incomplete is None else option}."
            )
        self._n_faulty[column] += n_rows
        if len(self._faults[column]) < _EXAMPLES_A_COLUMN:
            self._faults[column].append(message)

    def count_unknown(self, line: int, column: str, text: str, n_rows: int) -> None:
        """Note a category that is read as a gap, which `finish` allows only if it is rare."""
        self._unknown[column, text] += n_rows
        self._first_lines.setdefault((column, text), line)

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
            self._doubt = f"{self.where(line, column)}: {text!r}"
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
        return [self._needed(text, line, name) for text, name in zip(texts, columns, strict=True)]

    def _needed(self, text: str, line: int, column: str) -> float:
        try:
            if not math.isnan(value := self.number(text, line, column)):
                return value
            if not (marks_a_gap(text := text.strip()) or _is_infinite(text)):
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
        for (column, text), count in self._unknown.items():
            if count < _COMMON_ROWS <= n_rows and count <= _COMMON_SHARE * n_rows:
                rare[column].append(text[:40])
                continue
            problem = (
                f"{text[:40]!r} is none of its categories, and {count:,} of {n_rows:,} rows are "
                "too many to pass for gaps. Fix it, empty the cell, or have it listed as a "
                "category, an alias or a code for missing."
            )
            self.refuse(self._first_lines[column, text], column, problem, count)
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
        columns = list(self._faults)
        lines = [
            message for name in columns[:_MOST_COLUMNS_SHOWN] for message in self._faults[name]
        ]
        if self._n_faulty.total() == 1:
            return lines[0]
        counts = ", ".join(
            f"{self._n_faulty[name]:,} in {name!r}"
            for name in columns[:_MOST_COLUMNS_SHOWN]
            if name
        )
        total = "at least " * self.has_enough_faults + counted(self._n_faulty.total(), "fault")
        return "\n  ".join([f"{self._name} has {total}{counts and f' ({counts})'}:", *lines])


def _is_infinite(text: str) -> bool:
    with suppress(ValueError):
        return not math.isfinite(float(text.replace("\N{MINUS SIGN}", "-")))
    return False
