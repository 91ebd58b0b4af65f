"""Counting the subjects behind an upload, so that no class of too few leaves a site."""

import zlib
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from skghofl._base.caller import setting
from skghofl._base.errors import InputError, counted, listing, warn
from skghofl._base.names import folded
from skghofl._base.types import AnyArray, FloatArray, IntArray
from skghofl._io.source import Batch
from skghofl._privacy.rules import Rules


def subject_numbers(subjects: AnyArray) -> IntArray:
    """A number for each subject, which is the same on every worker. A row with none is its own."""
    names, codes = np.unique(subjects, return_inverse=True)
    numbers = np.array([zlib.crc32(folded(name).encode()) for name in names], np.int64)[codes]
    return np.where(
        subjects == "", np.random.default_rng().integers(2**32, size=len(codes)), numbers
    )


def row_numbers(rows: FloatArray) -> IntArray:
    """Copies of one picture or text hide it no better than one does."""
    return np.array([zlib.crc32(row) for row in np.ascontiguousarray(rows)], np.int64)


@dataclass
class Census:
    """Each class's rows, and as many of its subjects as the guard needs to see."""

    enough: int = 0
    rows: Counter[str] = field(default_factory=Counter)
    subjects: dict[str, set[int]] = field(default_factory=dict)

    def add(self, batch: Batch, kept: IntArray, embeddings: FloatArray | None = None) -> None:
        """Where no subjects are named, each distinct embedding is one, or else each row."""
        if not self.enough or batch.labels is None:
            return
        at = np.arange(len(kept)) if batch.weights is None else np.flatnonzero(batch.weights[kept])
        labels = np.asarray(batch.labels)[kept[at]]
        for label in np.unique(labels).tolist():
            own = at[labels == label]
            self.rows[str(label)] += len(own)
            if batch.subjects is None and embeddings is None:
                continue
            if len(seen := self.subjects.setdefault(str(label), set())) >= self.enough:
                continue
            if batch.subjects is not None:
                seen.update(subject_numbers(np.asarray(batch.subjects)[kept[own]]).tolist())
            elif embeddings is not None:
                seen.update(row_numbers(embeddings[own]).tolist())

    def absorb(self, other: "Census") -> None:
        self.rows.update(other.rows)
        for label, subjects in other.subjects.items():
            self.subjects.setdefault(label, set()).update(subjects)

    def to_leave_out(self, rules: Rules, name: object, unit: str) -> frozenset[str]:
        """The small classes, if the rules let the rest go on without them."""
        counts = {label: len(own) for label, own in self.subjects.items()} or self.rows
        small = sorted(label for label, count in counts.items() if count < self.enough)
        if not small:
            return frozenset()
        found = f"{name} has fewer than {self.enough} {unit}s"
        if len(small) == len(counts):
            exact = f", or {setting('exact', True)} if it trusts the server" * (not rules.min_count)
            raise InputError(
                f"{found} in every class, so nothing may leave the site. It can take part with "
                f"more {unit}s, or in a study with a secure sum{exact}."
            )
        if rules.small_classes == "refuse":
            raise InputError(
                f"{found} of {listing(small)}, which {setting('small_classes', 'refuse')} refuses. "
                f"Add more, take those rows out, or join classes with {setting('relabel')}."
            )
        n_rows = counted(sum(self.rows[label] for label in small), "row")
        warn(f"{found} of {listing(small)}. Their statistics would show them, so {n_rows} stayed.")
        return frozenset(small)
