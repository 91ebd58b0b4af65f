"""Drafting a study's columns from an example of a site's table."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from skghofl._base.clients import CLIENT
from skghofl._base.errors import warn
from skghofl._base.labels import as_number, marks_a_gap, words_of
from skghofl._base.names import as_name, folded
from skghofl._io.columns import is_id, is_person_id
from skghofl._io.schema import WITH_UNIT, is_gap, spelling
from skghofl._io.source import ReadOptions

_PERSONAL = re.compile(
    r"\b((first|last|sur|fore|given|family|full|patient) ?name|^name$|born|birth ?(date|day)"
    r"|dob|date|address|street|e ?mail|(tele)?phone|mobile|post ?code|zip ?code|iban)\b"
)
_DATE = re.compile(
    r"\d{1,4}([-/. ])(\d{1,2}|[^\W\d]{3,9})\1\d{1,4}([T ].*)?|[^\W\d]{3,9}\.? \d\d?,? \d{4}"
)
_LONG_NUMBER = re.compile(r"\d{8,}")
_PUBLIC_WORDS = {"yes", "no", "y", "n", "true", "false", "male", "female", "m", "f", "none"}
_FEWEST_SUBJECTS = 3  # who share a text that is copied
_LEADING_ZERO = re.compile(r"0\d")
_NINES = re.compile(r"-9+|99+")
_MOSTLY = 0.8
_MOST_CATEGORIES = 100
_LEAST_ROWS = 10  # before distinct texts are taken for ids


def draft(
    table: Iterable[tuple[str, Sequence[str]]], options: ReadOptions, targets: Iterable[str] = ()
) -> dict[str, dict[str, Any]]:
    """From each column's name and cells. It goes to every site, so it copies no one's own value."""
    named = {
        "label": options.label_column,
        "subject": options.subject_column,
        "image": options.path_column,
        "text": options.text_column,
    }
    roles = {folded(name or role.replace("image", "path")): role for role, name in named.items()}
    roles |= {folded(name): "ignore" for name in (*options.ignore, options.weight_column or "")}
    table, targets = list(table), {*map(folded, targets)}
    codes = {
        name: draft_column(own, set()).get("missing")
        for name, own in table
        if folded(name) in targets
    }
    skipped = {"", CLIENT, *targets}
    cells = {name: own for name, own in table if folded(name) not in skipped}
    if not any(roles.get(folded(name)) == "subject" for name in cells):
        roles.setdefault(folded(next(filter(is_person_id, cells), "")), "subject")
    subjects = next((own for n, own in cells.items() if roles.get(folded(n)) == "subject"), None)
    return {
        name: {"type": roles.get(folded(name), "ignore")}
        if folded(name) in roles or is_id(name) or _is_personal(name, cells)
        else _shared_draft(name, own, subjects)
        for name, own in cells.items()
    } | {name: {"type": "target", "missing": own} for name, own in codes.items() if own}


def _shared_draft(
    name: str, cells: Sequence[str], subjects: Sequence[str] | None
) -> dict[str, Any]:
    found = draft_column(cells, _shared(cells, subjects))
    if found["type"] == "ignore" and draft_column(cells)["type"] != "ignore":
        warn(
            f"No {_FEWEST_SUBJECTS} subjects of the example share a value of {name!r}, so the "
            "draft ignores that column. If its values name no one, list them as its categories."
        )
    return found


def _shared(cells: Sequence[str], subjects: Sequence[str] | None) -> set[object]:
    """The spellings that enough subjects have."""
    pairs = set(zip(cells, map(folded, subjects) if subjects else range(len(cells)), strict=True))
    spellings = {cell: spelling(as_name(cell).strip()) for cell in set(cells)}
    counts = Counter(text for text, _ in {(spellings[cell], owner) for cell, owner in pairs})
    return {
        text for text, n_subjects in counts.items() if n_subjects >= _FEWEST_SUBJECTS
    } | _PUBLIC_WORDS


def _is_personal(name: str, table: Mapping[str, Sequence[str]]) -> bool:
    """Whether it holds dates, or names or numbers of people, who may have many rows each."""
    texts = {text for cell in set(table[name]) if not marks_a_gap(text := as_name(cell).strip())}
    if not texts:
        return False
    if sum(bool(_DATE.fullmatch(text)) for text in texts) >= _MOSTLY * len(texts):
        return True
    if all(map(_LONG_NUMBER.fullmatch, texts)) and len({*map(len, texts)}) == 1:
        return len(texts) > 1 and not all(text.endswith("0") for text in texts)
    if (
        sum(as_number(text) is None and not WITH_UNIT.fullmatch(text) for text in texts)
        < len(texts) / 2
    ):
        return False
    if _PERSONAL.search(" ".join(words_of(name))):
        return not {*map(folded, texts)} <= _PUBLIC_WORDS
    # Only a person has one age, one height or one number in all their rows.
    n_distinct = len(set(table[name]))
    return len(texts) >= _LEAST_ROWS and any(
        len(set(other)) > n_distinct / 2
        and len(set(zip(table[name], other, strict=True))) == n_distinct
        for own, other in table.items()
        if own != name and any(as_number(cell) is not None for cell in other[:100])
    )


def draft_column(cells: Sequence[str], shared: Collection[object] | None = None) -> dict[str, Any]:
    """Of its texts, it copies only those that are shared, if it is told which."""
    texts = Counter(as_name(cell).strip() for cell in cells)
    given = Counter({text: n for text, n in texts.items() if not marks_a_gap(text)})
    parts = {text: found for text in given if (found := WITH_UNIT.fullmatch(text))}
    units = {found[2] for text, found in parts.items() if as_number(text) is None}
    unit = units.pop() if len(units) == 1 and len(parts) >= _MOSTLY * len(given) else None
    numbers = {
        text: as_number(parts[text][1] if unit and text in parts else text) for text in given
    }
    words = [text for text, number in numbers.items() if number is None]
    is_numeric = sum(given[word] for word in words) <= (1 - _MOSTLY) * given.total()
    if is_numeric or len(words) <= (1 - _MOSTLY) * len(given):
        values = [number for text, number in numbers.items() if number is not None]
        codes = _codes(values)
        words = [word for word in words if shared is None or spelling(word) in shared]
        return {
            "type": "number",
            "range": _plausible([v for v in values if v not in codes], given.total()),
            "unit": unit,
            "missing": [*(f"{code:.0f}" for code in codes), *filter(str.isalpha, words)],
        }
    categories: dict[tuple[object, bool], str] = {}
    for text, _ in texts.most_common():
        if not is_gap(text) or (text == "-" and "+" in texts):
            # A code's leading zero may be what tells it from another.
            categories.setdefault((spelling(text), bool(_LEADING_ZERO.match(text))), text)
    is_id_like = given.total() >= _LEAST_ROWS and len(categories) > given.total() / 2
    listed = sorted(text for key, text in categories.items() if shared is None or key[0] in shared)
    if is_id_like or len(categories) > _MOST_CATEGORIES or not listed:
        return {"type": "ignore"}
    return {
        "type": "category",
        "categories": listed,
        "others_missing": len(listed) < len(categories),
    }


def _codes(values: list[float]) -> list[float]:
    """Numbers such as -9 and 999 that lie further from the rest than those do from each other."""
    nines = {v for v in values if v % 1 == 0 and _NINES.fullmatch(f"{v:.0f}")}
    if len(rest := [value for value in values if value not in nines]) < 2:
        return []
    low, high = min(rest), max(rest)
    return sorted(v for v in nines if v < 0 <= low or max(low - v, v - high) > 2 * (high - low))


def _plausible(values: list[float], n_rows: int) -> list[float] | None:
    """Wide enough for other sites' patients, and narrow enough to catch most wrong units."""
    if not values:
        return None
    low, high, n_distinct = min(values), max(values), len(set(values))
    if set(values) == {0, 1} and n_rows >= 2 * _LEAST_ROWS:
        return [0, 1]
    reach = (high - low) * (1 + _LEAST_ROWS / n_rows) if n_distinct > 2 else max(10, high, -low)
    is_positive = low > 0 and n_distinct >= _LEAST_ROWS
    least = max(low - reach, low / 3) if is_positive else low - reach
    return [_rounded(least, reach, math.floor), _rounded(high + reach, reach, math.ceil)]


def _rounded(value: float, reach: float, way: Any) -> float:
    """To a round number, which also hides the example's own extremes."""
    digits = -int(np.floor(np.log10(min(abs(value), reach) or reach)))
    return round(way(value * 10.0**digits) / 10.0**digits, digits)
