"""The subjects behind an upload, and how many each class has."""

import zlib
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from skghofl._base.errors import InputError, counted, listing, setting, warn
from skghofl._base.labels import folded
from skghofl._base.types import AnyArray, FloatArray, IntArray
from skghofl._io.source import Batch
from skghofl._privacy.disclosure.rules import Rules

_MOST_SHARE = 0.8
NO_ONE = 2**32  # above every subject's number


def subject_numbers(subjects: AnyArray) -> IntArray:
    """A number for each subject, which is the same on every worker. A row with none is its own."""
    names, codes = np.unique(subjects, return_inverse=True)
    numbers = np.array([zlib.crc32(folded(name).encode()) for name in names], np.int64)
    fresh = np.random.default_rng().integers(NO_ONE, size=len(codes))
    return np.where(subjects == "", fresh, numbers[codes])


def row_numbers(rows: FloatArray) -> IntArray:
    """Copies of one picture or text hide it no better than one does."""
    return np.array([zlib.crc32(row) for row in np.ascontiguousarray(rows)], np.int64)


@dataclass
class GroupCounts:
    """Each class's rows, and its named subjects or else as many distinct rows as are enough."""

    enough: int = 0
    rows: Counter[str] = field(default_factory=Counter)
    subjects: dict[str, Counter[int]] = field(default_factory=dict)  # with their rows
    are_named: bool = False

    def add(self, batch: Batch, kept: IntArray, embeddings: FloatArray | None = None) -> None:
        """Where no subjects are named, each distinct embedding is one, or else each row."""
        if not self.enough or batch.labels is None:
            return
        at = np.arange(len(kept)) if batch.weights is None else np.flatnonzero(batch.weights[kept])
        labels = np.asarray(batch.labels)[kept[at]]
        for label in np.unique(labels).tolist():
            of_class = at[labels == label]
            self.rows[str(label)] += len(of_class)
            if batch.subjects is None and embeddings is None:
                continue
            seen = self.subjects.setdefault(str(label), Counter())
            if batch.subjects is not None:
                self.are_named = True
                seen.update(subject_numbers(np.asarray(batch.subjects)[kept[of_class]]).tolist())
            elif embeddings is not None and len(seen) < self.enough:
                seen.update(row_numbers(embeddings[of_class]).tolist())

    def absorb(self, other: "GroupCounts") -> None:
        self.rows.update(other.rows)
        self.are_named |= other.are_named
        for label, subjects in other.subjects.items():
            self.subjects.setdefault(label, Counter()).update(subjects)

    def _n_subjects(self, label: str) -> int:
        """Where one has nearly all the rows, the class's mean is that one's."""
        if (subjects := self.subjects.get(label)) is None:
            return self.rows[label]
        is_dominated = self.are_named and max(subjects.values()) > _MOST_SHARE * subjects.total()
        return 1 if is_dominated else len(subjects)

    def to_leave_out(self, rules: Rules, name: object, unit: str) -> frozenset[str]:
        """The small classes, if the rules let the rest go on without them."""
        counts = {label: self._n_subjects(label) for label in self.rows}
        small = sorted(label for label, count in counts.items() if count < self.enough)
        if not small:
            return frozenset()
        found = f"{name} has fewer than {self.enough} {unit}s"
        if any(len(self.subjects.get(label, ())) >= self.enough for label in small):
            found += f", or one with over {_MOST_SHARE:.0%} of the rows,"
        if len(small) == len(counts):
            exact = f", or {setting('exact', True)} if it trusts the server"
            raise InputError(
                f"{found} in every class, so nothing may leave the site. It can take part with "
                f"more {unit}s, or in a study with a secure sum{'' if rules.min_count else exact}."
            )
        if rules.small_classes == "refuse":
            raise InputError(
                f"{found} of {listing(small)}, which {setting('small_classes', 'refuse')} refuses. "
                f"Add more, take those rows out, or join classes with {setting('relabel')}."
            )
        n_rows = counted(sum(self.rows[label] for label in small), "row")
        warn(f"{found} of {listing(small)}. Their statistics would show them, so {n_rows} stayed.")
        return frozenset(small)
