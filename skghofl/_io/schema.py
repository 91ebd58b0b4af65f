"""A study's columns: what each may hold, and what a cell of it means."""

import hashlib
import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd

from skghofl._base.caller import setting
from skghofl._base.clients import CLIENT
from skghofl._base.errors import InputError, listing, warn
from skghofl._base.labels import as_number, marks_a_gap
from skghofl._base.names import as_name, folded, locate
from skghofl._base.params import check_flag
from skghofl._base.types import AnyArray

_KEYS = {
    "number": ("range", "unit", "missing", "flag_gaps"),
    "category": ("categories", "missing", "others_missing", "flag_gaps"),
}
_TARGET_KEYS = {"target": ("missing",)}
_ROLES = ("label", "subject", "image", "text")
WITH_UNIT = re.compile(r"([-+\u2212]?[\d.,]*\d)\s*([^\d\s.,:/+-][^\d]*\d?)")
_HEADED_UNIT = re.compile(r"(.*?)\s*[(\[](.+)[)\]]")
_MOST_FEATURES = 20_000  # their scatter then takes 3 GiB
_COMMON_ROWS = 10  # an unknown category of so many would be a loss as a gap


class CellError(InputError):
    """What is wrong with a cell. Whoever reads it knows where it stands."""


def spelling(value: object) -> str | float:
    """Equal for spellings that differ in case, spacing or a number's form, such as 1 and 1.0."""
    number = as_number(text := folded(str(value)).replace("\N{MINUS SIGN}", "-"))
    return text if number is None else number


def plain_number(text: str) -> float:
    if "," in text or (number := as_number(text)) is None:
        raise CellError(f"{text[:40]!r} is not a number. Mend it, or list it as missing.")
    return number


@dataclass(frozen=True)
class Column:
    name: str
    type: str
    range: tuple[float, float] | None = None
    unit: str | None = None
    categories: Mapping[str, Sequence[str]] = field(default_factory=dict)  # with their aliases
    missing: Sequence[str] = ()
    flag_gaps: bool = True
    others_missing: bool = False  # as a draft lists no category of very few subjects

    @classmethod
    def of(cls, name: str, given: Any) -> Self:
        given = {"type": given} if isinstance(given, str) else given
        kind, types = (
            isinstance(given, Mapping) and given.get("type"),
            (*_KEYS, *_ROLES, *_TARGET_KEYS, "ignore"),
        )
        if kind not in types:
            raise InputError(f"The column {name!r} needs a type: {', '.join(types)}.")
        known = ("type", *(_KEYS | _TARGET_KEYS).get(kind, ()))
        if strays := [key for key in given if key not in known]:
            raise InputError(
                f"The column {name!r} has {listing(strays)}, but its type takes {', '.join(known)}."
            )
        categories = given.get("categories", {})
        if not isinstance(categories, Mapping):
            categories = dict.fromkeys(_texts(name, "categories", categories), ())
        column = cls(
            name,
            str(kind),
            _range(name, given.get("range")),
            given.get("unit") and as_name(given["unit"]),
            {as_name(key): _texts(name, "aliases", own) for key, own in categories.items()},
            _texts(name, "missing", given.get("missing", ())),
            given.get("flag_gaps", True),
            given.get("others_missing", False),
        )
        check_flag(f"others_missing of {name!r}", column.others_missing)
        check_flag(f"flag_gaps of {name!r}", column.flag_gaps)
        if kind == "category" and not all(map(str.strip, column.categories or [""])):
            raise InputError(f"The column {name!r} needs categories, such as ['F', 'M'].")
        return column

    def __post_init__(self) -> None:
        meanings: dict[str, str | None] = {}
        for text, meaning in self._spellings:
            if meanings.setdefault(text, meaning) != meaning:
                raise InputError(f"In the column {self.name!r}, {text!r} has two meanings.")

    def __str__(self) -> str:
        parts = [self.type, f"from {self.range[0]:g} to {self.range[1]:g}" if self.range else ""]
        parts += [self.unit or "", listing(self.categories, len(self.categories))]
        parts += [f"(missing: {listing(self.missing)})" if self.missing else ""]
        parts += ["(a rare other is missing)" if self.others_missing else ""]
        return " ".join(filter(None, parts))

    @property
    def settings(self) -> dict[str, Any]:
        """As the study's file has them."""
        aliased = {name: list(aliases) for name, aliases in self.categories.items()}
        found = {
            "type": self.type,
            "range": self.range
            and [int(e) if e % 1 == 0 and abs(e) < 1e15 else e for e in self.range],
            "unit": self.unit,
            "categories": aliased if any(aliased.values()) else list(aliased),
            "missing": list(self.missing),
            "others_missing": self.others_missing,
        }
        given = {key: value for key, value in found.items() if value}
        return given | ({} if self.flag_gaps else {"flag_gaps": False})

    @cached_property
    def _spellings(self) -> list[tuple[str, str | None]]:
        """Each listed text with its category, or with None for a gap."""
        named = [(text, name) for name, own in self.categories.items() for text in (name, *own)]
        return [*named, *((code, None) for code in self.missing)]

    @cached_property
    def _meanings(self) -> dict[str | float, set[str | None]]:
        meanings: dict[str | float, set[str | None]] = {}
        for text, meaning in self._spellings:
            meanings.setdefault(spelling(text), set()).add(meaning)
        return meanings

    def read(self, cells: Any, number: Callable[[str, int], float], where: Any) -> Any:
        """Numbers with NaN for a gap, or a Categorical. ``where`` names a position in an error."""
        if self.type == "number" and cells.dtype.kind in "biuf" and not self.missing:
            low, high = self.range or (-sys.float_info.max, sys.float_info.max)
            if not (((numbers := cells.astype(np.float64)) < low) | (numbers > high)).any():
                return numbers
        codes, distinct = pd.factorize(cells)
        firsts = np.flatnonzero(~pd.Series(codes).duplicated() & (codes >= 0)).tolist()
        values: list[Any] = []
        sizes = np.bincount(codes[codes >= 0]).tolist()
        for cell, position, n_rows in zip(distinct.tolist(), firsts, sizes, strict=True):
            try:
                if self.type == "category":
                    values.append(self._category(as_name(cell).strip(), n_rows))
                else:
                    values.append(self._number(cell, number, position))
            except CellError as error:
                raise InputError(f"{where(position)}, column {self.name!r}: {error}") from None
        if self.type == "number":
            return np.array([*values, np.nan])[codes]
        names = pd.Index(list(self.categories))
        return pd.Categorical.from_codes(np.append(names.get_indexer(values), -1)[codes], names)

    def _category(self, text: str, n_rows: int) -> str | None:
        meanings = self._meanings.get(spelling(text), set())
        if len(meanings) > 1:
            meanings = {meaning for listed, meaning in self._spellings if listed == text}
        if meanings:
            return next(iter(meanings))
        if is_gap(text):
            return None
        if self.others_missing and n_rows < _COMMON_ROWS:
            warn(
                f"{text[:40]!r} is none of the categories of {self.name!r}, so it counts as a gap. "
                "If it names no one, have it listed as a category or an alias."
            )
            return None
        raise CellError(
            f"{text[:40]!r} is none of {listing(self.categories)}. Mend it, or have it listed as a "
            "category, an alias or a code for missing."
        )

    def _number(self, cell: Any, number: Callable[[str, int], float], position: int) -> float:
        if self.missing and spelling(cell) in self._meanings:
            return math.nan
        if isinstance(cell, Real | np.bool_):
            value = float(cell)
        elif marks_a_gap(text := str(cell).strip()):
            return math.nan
        else:
            if self.unit and (found := WITH_UNIT.fullmatch(text)) and as_number(text) is None:
                if spelling(found[2]) != spelling(self.unit):
                    raise CellError(f"{text[:40]!r} is not in {self.unit}. Convert it.")
                text = found[1]
            value = number(text, position)
        low, high = self.range or (-math.inf, math.inf)
        if not math.isfinite(value):
            raise CellError("infinity is no value. Mend it, or empty the cell.")
        if not low <= value <= high:
            raise CellError(
                f"{value:.10g} is outside {low:g} to {high:g}{f' {self.unit}' if self.unit else ''}"
                ". Check the unit. If it stands for a gap, have it listed as missing; if it is "
                "right, have the range widened."
            )
        return value


def is_gap(text: str) -> bool:
    """Among categories, none is as likely to be one, as in none, mild and severe."""
    return marks_a_gap(text) and folded(text) != "none"


class Schema:
    """All of a study's columns. The numbers and categories among them are its features."""

    def __init__(self, columns: Any) -> None:
        if not isinstance(columns, Mapping):
            raise InputError(
                "columns must map names to settings, as in {'age': {'type': 'number'}}, not "
                f"{columns!r:.60}."
            )
        self.columns = [Column.of(as_name(name).strip(), own) for name, own in columns.items()]
        self.features = [column for column in self.columns if column.type in _KEYS]
        self.names = [column.name for column in self.features]
        if not self.features:
            raise InputError("No column is a number or a category, so there are no features.")
        if len({folded(column.name) for column in self.columns} - {""}) < len(self.columns):
            raise InputError("Each column needs a name, which differs by more than letter case.")
        if CLIENT in map(folded, self.names):
            raise InputError(f"A column named {CLIENT!r} is never a feature. Rename it.")
        for roles in (["label"], ["subject"], ["image", "text"]):
            if len(found := [c.name for c in self.columns if c.type in roles]) > 1:
                raise InputError(f"Only one of {listing(found)} can be the {' or '.join(roles)}.")
        if sum(len(column.categories) or 2 for column in self.features) > _MOST_FEATURES:
            raise InputError(
                f"The columns come to over {_MOST_FEATURES:,} features. Join rare categories."
            )

    def __repr__(self) -> str:
        return json.dumps(self.settings)

    @property
    def settings(self) -> dict[str, dict[str, Any]]:
        return {column.name: column.settings for column in self.columns}

    def digest(self, *, with_ranges: bool) -> str:
        """A hash of what decides a row's features, which aliases and codes for missing do not."""
        facts = [
            [c.name, c.unit, list(c.categories), c.range if with_ranges else None]
            for c in self.features
        ]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]

    @cached_property
    def _target_codes(self) -> dict[str, set[str | float]]:
        targets = (column for column in self.columns if column.type == "target")
        return {folded(column.name): {*map(spelling, column.missing)} for column in targets}

    def lacks_target(self, name: str, cell: object) -> bool:
        """Whether this is a code for no value, in a number that is to be predicted."""
        codes = self._target_codes.get(folded(name))
        return codes is not None and spelling(cell) in codes

    def role(self, kind: str) -> str | None:
        return next((column.name for column in self.columns if column.type == kind), None)

    def find(self, name: object, header: Sequence[str], others: Iterable[str]) -> list[int | None]:
        """Each feature's position in a header, where ``others`` are the names of no feature."""
        header, others = [*map(self._as_listed, header)], {*map(folded, others)}
        for column in self.features:
            if sum(folded(own) == folded(column.name) for own in header) > 1:
                raise InputError(f"{name} has several {column.name!r} columns. Rename them.")
        found = locate(self.names, header)
        known = {"", CLIENT, *others, *(folded(column.name) for column in self.columns)}
        strays = [own for own in header if folded(own) not in known]
        absent = [own for own, at in zip(self.names, found, strict=True) if at is None]
        if len(absent) == len(found):
            raise InputError(f"{name} has none of the columns {listing(absent)}.")
        if ignored := [own for own in absent if folded(own) in others]:
            warn(f"The listed column {listing(ignored)} is left out, so it is a gap in every row.")
        absent = [own for own in absent if own not in ignored]
        if absent and strays:
            raise InputError(
                f"{name} lacks the column {listing(absent)}, and has the unknown {listing(strays)}"
                ". If that is the same, give it the listed name and unit; if not, leave it out "
                f"({setting('ignore', strays[0])} for a file)."
            )
        if absent:
            warn(f"{name} has no column {listing(absent)}, which counts as a gap in every row.")
        if strays:
            warn(f"{listing(strays)} in {name} is not among the listed columns, so it is not used.")
        return found

    def _as_listed(self, name: str) -> str:
        """The feature that a header names with spaces for underscores, or with its unit."""
        if folded(name) in (folded(column.name) for column in self.columns):
            return name
        found = _HEADED_UNIT.fullmatch(name)
        for column in self.features:
            has_unit = found and column.unit and spelling(found[2]) == spelling(column.unit)
            if _spaced(found[1] if found and has_unit else name) == _spaced(column.name):
                return column.name
        return name

    def read(self, X: Any, others: Iterable[str] = ()) -> pd.DataFrame:
        """Check a table that is in memory, and return its features, cleaned."""
        if not hasattr(X, "columns"):
            raise InputError(f"X must be a table with the columns {listing(self.names)}.")
        header = list(X.columns)
        found = self.find("X", [as_name(name).strip() for name in header], ["label", *others])
        cells = [None if at is None else _cells(X[header[at]]) for at in found]
        return self.table(
            cells, len(X), lambda _: lambda text, _: plain_number(text), "Row {} of X".format
        )

    def gaps(self) -> pd.DataFrame:
        """One row that has no value."""
        return self.table([None] * len(self.features), 1, lambda _: None, None)

    def table(
        self, cells: Sequence[AnyArray | None], n_rows: int, numbers: Any, where: Any
    ) -> pd.DataFrame:
        """From each feature's cells, or None for a column that is absent."""
        gaps = np.full(n_rows, np.nan)
        return pd.DataFrame(
            {
                column.name: column.read(gaps if own is None else own, numbers(column), where)
                for column, own in zip(self.features, cells, strict=True)
            }
        )


def _spaced(name: str) -> str:
    return folded(name.replace("_", " "))


def _cells(column: Any) -> AnyArray:
    cells = np.asarray(column)
    return cells.astype(str) if cells.dtype.kind in "mM" else cells  # else nanoseconds


def _texts(name: str, key: str, values: Any) -> list[str]:
    if not isinstance(values, list | tuple) or not all(np.isscalar(value) for value in values):
        raise InputError(f"The column {name!r} needs a list as its {key}, not {values!r:.60}.")
    return [as_name(value).strip() for value in values]


def _range(name: str, ends: Any) -> tuple[float, float] | None:
    if ends is None:
        return None
    is_pair = isinstance(ends, list | tuple) and [isinstance(e, Real) for e in ends] == [True] * 2
    if not (is_pair and -1e300 < ends[0] < ends[1] < 1e300):
        raise InputError(f"The range of {name!r} must be [least, most], not {ends!r:.60}.")
    return float(ends[0]), float(ends[1])
