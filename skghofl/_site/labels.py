"""Labels that are most likely a mistake."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from skghofl._base.errors import InputError, by_caller, counted, listing, setting, warn
from skghofl._base.labels import as_number, folded, lookalikes, marks_a_gap, words_of

_SPLIT = re.compile(
    r"\b(train(?:ing)?|trainval|trn|test(?:ing)?|tst|val|valid|validate|validation|dev|development"
    r"|eval|evaluation|tune|tuning|hold ?out|held ?out|(?:fold|split) (?:\d+|[a-z]))(?:set|data)?\b"
)
_NO_LABEL = frozenset({"missing", "unlabeled", "unlabelled", "not available"})
_BETWEEN_PARTS = re.compile(r"[|;,]|(?<!\d)[+&/]")  # 3+4 and 4+3 are different grades


def usual_spellings(name: str, counts: Counter[str]) -> dict[str, str]:
    """For each label that differs from a commoner one only in letter case or spacing, that one."""
    firsts: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        firsts.setdefault(folded(label), label)
    usual = {label: firsts[folded(label)] for label in counts if len(label) > 1}
    if joined := {label: first for label, first in usual.items() if label != first}:
        warn(f"The labels {listing(joined)} of {name} count as {listing(joined.values())}.")
    return joined


def check_labels(
    name: str, counts: Counter[str], public: Collection[str], *, is_folder: bool
) -> None:
    """Those that a study lists are meant as they stand."""
    labels = list(counts)
    for spellings in (*lookalikes(labels), *_reorderings(labels)):
        # The letters a and A may well be two classes.
        if not set(spellings) <= set(public) and max(map(len, spellings)) > 1:
            raise InputError(
                f"{name} has the labels {listing(spellings)}, which would count as different "
                f"classes. Join them with {setting('relabel')}; if they do differ, list both as "
                "a study's labels."
            )
    if is_folder:
        _warn_of_folders(name, labels)
        return
    if gaps := [label for label in _gaps(labels) if label not in public]:
        rows = counted(sum(counts[label] for label in gaps), "row")
        cure = f"empty those cells and use {setting('drop_incomplete', True)}"
        raise InputError(
            f"{name} has {rows} labelled {listing(gaps)}, which would count as a class. Remove "
            f"those rows{by_caller(python='', command=f', or {cure}')}. If it is a class, give it "
            f"another name with {setting('relabel')}."
        )
    if _are_measurements(labels, counts.total()):
        warn(
            f"The labels of {name} look like measurements ({listing(labels, 3)}), but each counts "
            "as a class. Group them into ranges, or check which column holds the labels."
        )


def _reorderings(labels: Sequence[str]) -> list[list[str]]:
    """Group the labels that list the same parts in different orders."""
    groups: dict[frozenset[str], list[str]] = {}
    for label in labels:
        parts = frozenset(folded(part.strip(" []()'\"")) for part in _BETWEEN_PARTS.split(label))
        if len(parts - {""}) > 1 and as_number(label) is None:
            groups.setdefault(parts - {""}, []).append(label)
    return [group for group in groups.values() if len(group) > 1 and group not in lookalikes(group)]


def _gaps(labels: Sequence[str]) -> list[str]:
    classes = {"none", "-"} if "+" in labels else {"none"}  # as in none, mild and severe
    gaps = (label for label in labels if marks_a_gap(label) or folded(label) in _NO_LABEL)
    return [label for label in gaps if folded(label) not in classes]


def _are_measurements(labels: Sequence[str], n_rows: int) -> bool:
    numbers = [number for number in map(as_number, labels) if number is not None]
    if len(numbers) < max(len(labels), 5):
        return False
    seldom_repeat = len(numbers) > n_rows / 2
    if not all(number.is_integer() for number in numbers):
        return seldom_repeat or len(numbers) > 10  # half stars out of five are still classes
    # Whole numbers with few gaps between them are the codes of many classes.
    return seldom_repeat and 20 < len(numbers) < (max(numbers) - min(numbers)) / 2


def _warn_of_folders(name: str, labels: Sequence[str]) -> None:
    splits = [found[1] for label in labels if (found := _SPLIT.search(" ".join(words_of(label))))]
    if len(labels) == 1:
        warn(
            f"{name} has one class, {listing(labels)}, as each top folder is a class. If the "
            "classes lie inside that folder, give it instead."
        )
    # A train may be one class among vehicles, and a freight train another.
    elif len(set(splits)) > 1 and len(splits) >= len(labels) / 2:
        warn(f"The classes are {listing(labels)}. Did you mean a folder inside {name}?")
