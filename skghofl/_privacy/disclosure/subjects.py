"""The subjects behind an upload: how many each class has, and what each adds to its scatter."""

import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from skghofl._base.errors import InputError, counted, listing, setting, warn
from skghofl._base.labels import folded
from skghofl._base.rows import EMBEDDING_WIDTH, Sample
from skghofl._base.types import AnyArray, BoolArray, FloatArray, IntArray
from skghofl._io.source import Batch
from skghofl._privacy.disclosure.rules import Rules
from skghofl._stats.moments import covers

_MOST_SHARE = 0.8
_SPARE_SUBJECTS, _SUBJECTS_A_DIRECTION = 10, 4
_NO_ONE = 2**32  # above every subject's number


def subject_numbers(subjects: AnyArray) -> IntArray:
    """A number for each subject, which is the same on every worker. A row with none is its own."""
    names, codes = np.unique(subjects, return_inverse=True)
    numbers = np.array([zlib.crc32(folded(name).encode()) for name in names], np.int64)
    fresh = np.random.default_rng().integers(_NO_ONE, size=len(codes))
    return np.where(subjects == "", fresh, numbers[codes])


def _row_numbers(rows: FloatArray) -> IntArray:
    """Copies of one picture or text hide it no better than one does."""
    return np.array([zlib.crc32(row) for row in np.ascontiguousarray(rows)], np.int64)


def allowed_directions(n_subjects: int) -> int:
    return max(n_subjects - _SPARE_SUBJECTS, 0) // _SUBJECTS_A_DIRECTION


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
                seen.update(_row_numbers(embeddings[of_class]).tolist())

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


@dataclass(frozen=True, eq=False)
class Block:
    """The subjects behind the joint scatter of some classes."""

    sums: list[dict[int, AnyArray]]  # of each class, by subject; each ends in its weight
    means: FloatArray

    @cached_property
    def _n_subjects(self) -> int:
        return len(set().union(*self.sums))

    @property
    def n_directions(self) -> int:
        """That may be shown."""
        return allowed_directions(self._n_subjects)

    @property
    def is_large(self) -> bool:
        """With no fewer rows than features, their span no longer tells who is among them."""
        return self._n_subjects - len(self.sums) >= self.means.shape[1]

    @property
    def points(self) -> FloatArray:
        """Each subject's part of the scatter, as a row."""
        points = []
        for by_subject, mean in zip(self.sums, self.means, strict=True):
            sums, weights = np.hsplit(np.array([*by_subject.values()], float), [-1])
            points.append((sums / weights - mean) * np.sqrt(weights))
        return np.concatenate(points)


@dataclass
class SubjectSums:
    """The sum of each subject's rows in each class, until there are enough to hide among."""

    level: str
    rank: int
    n_features: int
    sums: dict[str, dict[int, AnyArray]] = field(default_factory=dict)
    everyone: set[int] = field(default_factory=set)
    # The least and the greatest subject whose value in each column is not zero: in each class for
    # full moments, and else in all, under the name "".
    holders: dict[str, IntArray] = field(default_factory=dict)

    def add(self, sample: Sample, subjects: IntArray | None) -> None:
        if not covers(self.level, "pooled"):
            return
        values = sample.values

        def owners(at: IntArray) -> IntArray:
            return _row_numbers(values[at]) if subjects is None else subjects[at]

        for label in np.unique(sample.labels).tolist():
            at = np.flatnonzero(sample.labels == label)
            least, greatest = self._holders_in(str(label))
            unshared = np.flatnonzero(least >= greatest)
            rows, columns = np.nonzero(values[np.ix_(at, unshared)])
            rows, inverse = np.unique(rows, return_inverse=True)
            found = owners(at[rows])[inverse]
            np.minimum.at(least, unshared[columns], found)
            np.maximum.at(greatest, unshared[columns], found)
            if not self._has_enough(str(label)):
                points = np.c_[values[at], np.ones(len(at))] * sample.weights[at, None]
                self._take(str(label), zip(owners(at).tolist(), points, strict=True))

    def absorb(self, other: "SubjectSums") -> None:
        for label, by_subject in other.sums.items():
            self._take(label, by_subject.items())
        for label, (their_least, their_greatest) in other.holders.items():
            least, greatest = self._holders_in(label)
            np.minimum(least, their_least, out=least)
            np.maximum(greatest, their_greatest, out=greatest)

    def _take(self, label: str, points: Iterable[tuple[int, AnyArray]]) -> None:
        sums = self.sums.setdefault(label, {})
        for subject, point in points:
            if subject in sums or not self._has_enough(label):
                sums[subject] = sums.get(subject, 0) + point.astype(np.float32)
                self.everyone.add(subject)

    def _has_enough(self, label: str) -> bool:
        n_subjects, width = len(self.sums.setdefault(label, {})), self.n_features
        width *= _SUBJECTS_A_DIRECTION if width < EMBEDDING_WIDTH else 1
        if self.level == "full" or (self.level == "compact" and self.rank >= width):
            return n_subjects > width + _SPARE_SUBJECTS
        is_large = len(self.everyone) > width + 2 * len(self.sums) + _SPARE_SUBJECTS
        return is_large and (self.level == "pooled" or allowed_directions(n_subjects) >= self.rank)

    def _holders_in(self, label: str) -> IntArray:
        no_one = np.repeat([[_NO_ONE], [-1]], self.n_features, 1)
        return self.holders.setdefault(label if self.level == "full" else "", no_one)

    def lone_columns(self, labels: Sequence[str]) -> BoolArray:
        """Those that one subject alone fills. Their products with the others are its row."""
        ends = np.array([self._holders_in(label) for label in labels])
        return ends[:, 0].min(0) == ends[:, 1].max(0)
