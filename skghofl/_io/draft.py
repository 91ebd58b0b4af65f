"""Drafting a study's columns from an example of a site's table."""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path

import pandas as pd

from skghofl._base.errors import InputError, listing, setting, warn
from skghofl._base.labels import as_name, as_number, folded, marks_a_gap, words_of
from skghofl._base.types import PathLike
from skghofl._io.roles import INPUT_NAMES, is_id, named_columns, no_column
from skghofl._io.schema import WITH_UNIT, ColumnSettings, Schema, is_gap, spelling
from skghofl._io.sheets import as_header, as_texts
from skghofl._io.source import ReadOptions
from skghofl._io.tables import check_is_file, open_sheet

_MOST_CELLS = 2**23  # of an example; a draft needs no more
_SITE = re.compile(r"\b(site|cent(re|er)|hospital|clinic|institution|region|country)\b")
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
_CODES = [sign * (10**digits - 1) for digits in range(1, 10) for sign in (-1, 1)]  # -9, 9, -99
_FAR = 1.75  # a code so many times an example's extreme is no value of another site's
_MOSTLY = 0.8
_MOST_CATEGORIES = 100
_LEAST_ROWS = 10  # before distinct texts are taken for ids


def draft_columns(
    example: pd.DataFrame | PathLike,
    *,
    targets: str | Iterable[str] | None = (),
    keep: str | Iterable[str] | None = None,
    **read_options: object,
) -> dict[str, ColumnSettings]:
    """Draft a study's columns from an example table, as ``skghofl init --columns-from`` does.

    The draft shows the example's categories, and roughly its ranges, to all who get the study.
    Read it before you hand it out, or draft from made-up rows.

    Parameters
    ----------
    example : DataFrame, str or path-like
        A table with a site's columns, or the path of one.
    targets : sequence of str, default=()
        Columns that hold a study's targets, and so are no features.
    keep : sequence of str, default=None
        The only columns that become features, or are embedded; None keeps all that can be. The
        label and the subject need not be named.
    **read_options : dict
        The keywords that `collect_stats` lists for reading a file, such as ``label_column``.

    Returns
    -------
    dict
        Each column's settings, for `Study` or `TableEncoder`.

    See Also
    --------
    TableEncoder : Applies the columns.

    Examples
    --------
    >>> import pandas as pd
    >>> draft_columns(pd.DataFrame({"patient": [1, 2], "sex": ["F", "M"]}))
    {'patient': {'type': 'subject'}, 'sex': {'type': 'category', 'categories': ['F', 'M']}}
    """
    options = ReadOptions.of(read_options, labels="optional")
    if isinstance(example, str | os.PathLike):
        sheet = open_sheet(check_is_file(Path(example)), options)
        header = sheet.header
    elif hasattr(example, "columns"):
        header = as_header(example.columns)
    else:
        raise InputError("The example must be a table with named columns, or the path of one.")
    kept = None if keep is None else _names(keep)
    types = _types_by_name(header, options, _names(targets or ()), kept)
    read = [at for at, kind in enumerate(types) if kind in (None, "subject", "target")]
    if isinstance(example, str | os.PathLike):
        rows = [cells for _, cells in islice(sheet.rows(read), _MOST_CELLS // len(header))]
        table = {header[at]: [cells[at] for cells in rows] for at in read}
    else:
        names = list(example.columns)
        table = {header[at]: as_texts(example[names[at]]) for at in read}
    if not all(table.values()):
        raise InputError("The example has no rows. Give one with some.")

    subjects = table.get(header[types.index("subject")]) if "subject" in types else None
    columns: dict[str, ColumnSettings] = {}
    for name, kind in zip(header, types, strict=True):
        if kind is None:
            columns[name] = _feature(name, table, subjects)
            if kept is not None and columns[name]["type"] == "ignore":
                raise InputError(
                    f"{name!r} looks like dates, names, ids or a site's code, or its values are "
                    f"too rare to copy. Leave it out of {setting('keep')}, and list it by hand."
                )
        elif kind == "target" and (codes := draft_column(table[name], set()).get("missing")):
            columns[name] = {"type": kind, "missing": codes}
        elif name and kind not in ("target", "client"):
            columns[name] = {"type": kind}
    return Schema(columns).settings


def _names(names: str | Iterable[str]) -> list[str]:
    return as_header([names] if isinstance(names, str) else names)


def _types_by_name(
    header: Sequence[str], options: ReadOptions, targets: Sequence[str], keep: Sequence[str] | None
) -> list[str | None]:
    """Each column's type, or None where its cells must tell."""
    names = [*map(folded, header)]
    if repeated := [name for name, count in Counter(filter(None, header)).items() if count > 1]:
        raise InputError(f"The example has several {listing(repeated)} columns. Rename them.")
    if absent := [name for name in keep or () if folded(name) not in names]:
        raise no_column("The example", header, absent)
    unwanted = {at for at, name in enumerate(header) if is_id(name)}
    if keep is not None:
        unwanted = {at for at, name in enumerate(names) if name not in map(folded, keep)}
    unwanted |= {at for at, name in enumerate(names) if name in ("", *map(folded, options.ignore))}
    types: list[str | None] = ["ignore" if at in unwanted else None for at in range(len(header))]
    for role, at in named_columns("The example", header, options).items():
        if role not in INPUT_NAMES or at not in unwanted or options.named_columns[role]:
            types[at] = "ignore" if role == "weight" else role
    wanted = {*map(folded, targets)}
    return ["target" if name in wanted else kind for name, kind in zip(names, types, strict=True)]


def _feature(
    name: str, table: Mapping[str, Sequence[str]], subjects: Sequence[str] | None
) -> ColumnSettings:
    """The draft goes to every site, so it copies no one's own value."""
    cells = table[name]
    is_sites_code = len(set(cells)) == 1 and _SITE.search(" ".join(words_of(name)))
    if is_sites_code or _is_personal(name, table):
        return {"type": "ignore"}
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
    return {*_PUBLIC_WORDS, *(text for text, count in counts.items() if count >= _FEWEST_SUBJECTS)}


def _is_personal(name: str, table: Mapping[str, Sequence[str]]) -> bool:
    """Whether it holds dates, or names or numbers of people, who may have many rows each."""
    texts = {text for cell in set(table[name]) if not marks_a_gap(text := as_name(cell).strip())}
    if not texts:
        return False
    if sum(bool(_DATE.fullmatch(text)) for text in texts) >= _MOSTLY * len(texts):
        return True
    if all(map(_LONG_NUMBER.fullmatch, texts)) and len({*map(len, texts)}) == 1:
        return len(texts) > 1 and not all(text.endswith("0") for text in texts)
    n_words = sum(as_number(text) is None and not WITH_UNIT.fullmatch(text) for text in texts)
    if n_words < len(texts) / 2:
        return False
    if _PERSONAL.search(" ".join(words_of(name))):
        return not {*map(folded, texts)} <= _PUBLIC_WORDS
    # Only a person has one age, one height or one number in all their rows.
    n_distinct = len(set(table[name]))
    return len(texts) >= _LEAST_ROWS and any(
        len(set(other)) > n_distinct / 2
        and len(set(zip(table[name], other, strict=True))) == n_distinct
        for other_name, other in table.items()
        if other_name != name and any(as_number(cell) is not None for cell in other[:100])
    )


def draft_column(cells: Sequence[str], shared: Collection[object] | None = None) -> ColumnSettings:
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
    nines = {*values} & {*_CODES}
    if len({*values} - nines) > 2:  # beside more than a yes and a no, 9 may be a count
        nines.discard(9)
    if len(rest := [value for value in values if value not in nines]) < 2:
        return []
    low, high = min(rest), max(rest)
    return sorted(v for v in nines if v < 0 <= low or max(low - v, v - high) > 2 * (high - low))


def _plausible(values: list[float], n_rows: int) -> list[float] | None:
    """Wide enough for other sites' patients, and narrow enough to catch most codes and units."""
    if not (distinct := set(values)):
        return None
    low, high, are_whole = min(distinct), max(distinct), all(v % 1 == 0 for v in distinct)
    if distinct == {0, 1} and n_rows >= 2 * _LEAST_ROWS:
        return [0, 1]
    reach = (high - low) * (1 + _LEAST_ROWS / n_rows) if len(distinct) > 2 else max(10, high, -low)
    is_positive = low > 0 and len(distinct) >= _LEAST_ROWS
    least = _rounded(max(low - reach, low / 3) if is_positive else low - reach, reach, math.floor)
    most = _rounded(high + reach, reach, math.ceil)
    below = max((code + 1 for code in _CODES if code < min(_FAR * low, 0)), default=least)
    above = min((code - 1 for code in _CODES if code > max(_FAR * high, 0)), default=most)
    if not are_whole:  # such measurements are seldom coded as 9 or 99, but often reach that
        return [max(least, below), most]
    if low == high > 0:  # perhaps the site's own code, of which the example tells nothing more
        return [0, max(above, 98)]
    return [max(least, 0 if low >= 0 and n_rows >= _LEAST_ROWS else below), min(most, above)]


def _rounded(value: float, reach: float, way: Callable[[float], int]) -> float:
    """To a round number, which also hides the example's own extremes."""
    digits = -math.floor(math.log10(min(abs(value), reach) or reach))
    return round(way(value * 10.0**digits) / 10.0**digits, digits)
