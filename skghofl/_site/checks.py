"""What a site can see and the server cannot: odd labels, wild values and weights, and cut rows."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from skghofl._base.errors import InputError, by_caller, counted, listing, setting, warn
from skghofl._base.labels import as_number, folded, lookalikes, marks_a_gap, words_of
from skghofl._base.types import AnyArray, FloatArray
from skghofl._privacy.disclosure.rules import Rules
from skghofl._privacy.noise.forecast import check_spread
from skghofl._stats.coding import Coding
from skghofl._stats.summary import Summary

_SPLIT = re.compile(
    r"\b(train(?:ing)?|trainval|trn|test(?:ing)?|tst|val|valid|validate|validation|dev|development"
    r"|eval|evaluation|tune|tuning|hold ?out|held ?out|(?:fold|split) (?:\d+|[a-z]))(?:set|data)?\b"
)
_NO_LABEL = frozenset({"missing", "unlabeled", "unlabelled", "not available"})
_BETWEEN_PARTS = re.compile(r"[|;,]|(?<!\d)[+&/]")  # 3+4 and 4+3 are different grades
_LEAST_ROWS, _LEAST_ORDINARY = 20, 5
_WILD_DEVIATIONS, _WILD_SHARE = 20, 0.9  # of the other rows; of the column's scatter
_CODE = re.compile(r"-?9{2,}(\.9+)?")  # for a missing value
_WILD_WEIGHT = 1e4  # as a mean
_MOST_CUT = 0.1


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
        _check_folders(name, labels, are_listed=bool(public))
        return
    if gaps := [label for label in _gaps(labels) if label not in public]:
        rows = counted(sum(counts[label] for label in gaps), "row")
        cure = f"empty those cells and use {setting('drop_incomplete', True)}"
        raise InputError(
            f"{name} has {rows} labelled {listing(gaps)}, which would count as a class. Remove "
            f"those rows{by_caller(python='', command=f', or {cure}')}. If it is a class, give it "
            f"another name with {setting('relabel')}."
        )
    if not public and _are_measurements(labels, counts.total()):
        raise InputError(
            f"The labels of {name} look like measurements ({listing(labels, 3)}), but each would "
            f"count as a class. To predict numbers, give {setting('task', 'regression')}; if they "
            "are classes, list them as a study's labels."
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
    # scikit-learn's mark for no label. Beside 0 and 1 alone, it may well be a sentiment.
    is_mark = {"-1", "0", "1", "2"} <= {*labels} and "-2" not in labels
    return [label for label in gaps if folded(label) not in classes] + ["-1"] * is_mark


def _are_measurements(labels: Sequence[str], n_rows: int) -> bool:
    numbers = [number for number in map(as_number, labels) if number is not None]
    if len(numbers) < max(len(labels), 5):
        return False
    seldom_repeat = len(numbers) > n_rows / 2
    if not all(number.is_integer() for number in numbers):
        return seldom_repeat or len(numbers) > 10  # half stars out of five are still classes
    # Whole numbers with few gaps between them are the codes of many classes.
    return seldom_repeat and 20 < len(numbers) < (max(numbers) - min(numbers)) / 2


def _check_folders(name: str, labels: Sequence[str], *, are_listed: bool) -> None:
    splits = [found[1] for label in labels if (found := _SPLIT.search(" ".join(words_of(label))))]
    if len(labels) == 1:
        warn(
            f"{name} has one class, {listing(labels)}, as each top folder is a class. If the "
            "classes lie inside that folder, give it instead."
        )
    # A train may be one class among vehicles, and a freight train another.
    elif len(set(splits)) > 1 and len(splits) >= len(labels) / 2 and not are_listed:
        raise InputError(
            f"The classes of {name} would be {listing(labels)}. Give the folder inside it that "
            "holds the classes; if these are classes, list them as a study's labels."
        )


@dataclass(frozen=True, eq=False)
class OutlierMonitor:
    """The weights of some rows, and the spread and ends of each column, or else of their lengths.

    Its defaults are those of no rows, and broadcast to any number of columns.
    """

    n_rows: int = 0
    n_cut: int = 0  # rows longer than the bound
    n_clipped: int = 0  # targets outside their range
    weight: float = 0
    heaviest: tuple[float, str] = (0, "")
    by_column: bool = False
    means: Any = 0.0  # (d,)
    scatters: Any = 0.0  # (d,)
    ends: Any = -np.inf  # (2, d): minus the least value, and the greatest
    ties: Any = 0  # (2, d): the rows that have them
    holders: Any = ""  # (2, d): the name of one such row

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, values: FloatArray, weights: FloatArray, names: AnyArray, by_column: bool) -> Self:
        if not by_column:
            values = np.sqrt(np.einsum("ij,ij->i", values, values, dtype=float))[:, None]
        means, ends = values.mean(0, dtype=float), np.array([values.min(0), values.max(0)])
        centred, is_end = values - means, [values == end for end in ends]
        return cls(
            n_rows=len(values),
            weight=weights.sum(),
            heaviest=(weights.max(), str(names[weights.argmax()])),
            by_column=by_column,
            means=means,
            scatters=np.einsum("ij,ij->j", centred, centred),
            ends=ends * [[-1.0], [1.0]],
            ties=np.array([[*map(np.count_nonzero, marks.T)] for marks in is_end]),
            holders=names[[marks.argmax(0) for marks in is_end]].astype(str),
        )

    @np.errstate(all="ignore")
    def __add__(self, other: "OutlierMonitor") -> "OutlierMonitor":
        n_rows, gaps = self.n_rows + other.n_rows, other.means - self.means
        share, ends = other.n_rows / max(n_rows, 1), np.maximum(self.ends, other.ends)
        return OutlierMonitor(
            n_rows,
            self.n_cut + other.n_cut,
            self.n_clipped + other.n_clipped,
            self.weight + other.weight,
            max(self.heaviest, other.heaviest),
            self.by_column or other.by_column,
            self.means + gaps * share,
            self.scatters + other.scatters + gaps**2 * self.n_rows * share,
            ends,
            self.ties * (self.ends == ends) + other.ties * (other.ends == ends),
            np.where(self.ends == ends, self.holders, other.holders),
        )

    @np.errstate(all="ignore")
    def report(self, name: str, upload: Summary, rules: Rules) -> None:
        if self.n_clipped > _MOST_CUT * self.n_rows:
            raise InputError(
                f"{counted(self.n_clipped, 'target')} in the {self.n_rows:,} rows of {name} lie "
                f"outside {setting('target_range')}, and would be clipped to it. Check their unit, "
                "or widen the range."
            )
        if rules.is_noised:
            check_spread(name, upload, is_cut_table=self.by_column and 2 * self.n_cut > self.n_rows)
        if rules.max_norm is None:
            self._warn_of_weights(name)
            self._warn_of_wild_values(name, upload)
        elif self.by_column and self.n_cut > _MOST_CUT * self.n_rows:
            warn(
                f"{self.n_cut / self.n_rows:.0%} of the rows of {name} are longer than "
                f"{rules.max_norm:g}, and were scaled down to that, which distorts a table. Have "
                "every site centre and scale its columns by the same public constants, and set "
                f"{setting('max_norm')} to a length that most rows then have."
            )

    def _warn_of_weights(self, name: str) -> None:
        (weight, row), others = self.heaviest, self.weight - self.heaviest[0]
        if self.n_rows >= _LEAST_ROWS and weight > others:
            found = f"Row {row} of {name} weighs {weight:.3g}, more than all the others together."
        elif self.weight > _WILD_WEIGHT * self.n_rows:
            found = f"The rows of {name} weigh {self.weight / self.n_rows:.3g} on average."
        else:
            return
        warn(f"{found} Weights are frequencies, so that would outvote every other row. Check them.")

    def _warn_of_wild_values(self, name: str, upload: Summary) -> None:
        """Judge the rows at each end of a column by the mean and spread of the rest."""
        values, n_rest = self.ends * [[-1], [1]], self.n_rows - self.ties
        gaps = (values - self.means) * self.n_rows / n_rest
        theirs = gaps**2 * self.ties * n_rest / self.n_rows
        is_wild = (theirs > _WILD_SHARE * self.scatters) & (n_rest > self.ties)
        is_wild &= gaps**2 > _WILD_DEVIATIONS**2 * (self.scatters - theirs) / n_rest
        # A rare value in a column that is otherwise constant is no sign of a mistake.
        is_wild &= (n_rest - self.ties[::-1] >= _LEAST_ORDINARY) & (self.n_rows >= _LEAST_ROWS)
        if upload.spec.columns:  # a missing value is coded as 0
            is_wild &= (values != 0) & self.by_column
        if not self.by_column:  # an encoder's rows may all have one length, but for rounding
            is_wild &= np.abs(gaps) > values - gaps
        if not is_wild.any():
            return
        column, end = np.argwhere(is_wild.T)[0]
        at, names = (end, column), np.array(upload.feature_names or range(upload.n_features))
        if upload.feature_names and (coding := Coding.of(upload.spec)):  # and not a curve's piece
            names[coding.firsts[coding.is_number]] = np.array(coding.schema.names)[coding.is_number]
        where = (
            f"in column {listing(names[is_wild.any(0)], 4)}" if self.by_column else "as a length"
        )
        found = (
            f"{name} has extreme values {where}: {values[at]:.4g} in "
            f"{counted(self.ties[at], 'row')}, such as row {self.holders[at]}, where the rest have "
            f"about {values[at] - gaps[at]:.4g}. They would swamp the study's statistics."
        )
        if self.by_column and _CODE.fullmatch(f"{values[at]:.12g}"):
            raise InputError(
                f"{found} Such a value is usually a code for a missing one. Drop those rows, "
                "or list it as missing among a study's columns."
            )
        warn(f"{found} If they are mistakes, fix or drop those rows.")
