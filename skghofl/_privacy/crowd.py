"""The first subjects of each class, by which the guard judges what a scatter would show."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from skghofl._base.rows import EMBEDDING_WIDTH, Sample
from skghofl._base.types import AnyArray, FloatArray, IntArray
from skghofl._privacy.census import row_numbers
from skghofl._stats.moments import covers

_SPARE_SUBJECTS, _SUBJECTS_A_DIRECTION = 10, 4
_NO_ONE = 2**32  # above every subject's number


def allowed_directions(n_subjects: int) -> int:
    return max(n_subjects - _SPARE_SUBJECTS, 0) // _SUBJECTS_A_DIRECTION


@dataclass(frozen=True, eq=False)
class Block:
    """The subjects behind the joint scatter of some classes."""

    sums: list[dict[int, AnyArray]]  # of each class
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
        for own, mean in zip(self.sums, self.means, strict=True):
            sums = np.array([*own.values()], float)
            points.append((sums[:, :-1] / sums[:, -1:] - mean) * np.sqrt(sums[:, -1:]))
        return np.concatenate(points)


@dataclass
class Crowd:
    """The sum of each subject's rows in each class, until there are enough to hide among."""

    level: str
    rank: int
    sums: dict[str, dict[int, AnyArray]] = field(default_factory=dict)  # each ends in its weight
    everyone: set[int] = field(default_factory=set)
    # The least and greatest subject, in each class, whose value in a column is not zero.
    holders: dict[str, IntArray] = field(default_factory=dict)

    def add(self, sample: Sample, subjects: IntArray | None) -> None:
        if not covers(self.level, "pooled"):
            return
        values, width = sample.values, sample.values.shape[1]

        def owners(at: IntArray) -> IntArray:
            return row_numbers(values[at]) if subjects is None else subjects[at]

        for label in np.unique(sample.labels).tolist():
            at, own = np.flatnonzero(sample.labels == label), self.sums.setdefault(str(label), {})
            key = str(label) if self.level == "full" else ""
            ends = self.holders.setdefault(key, np.repeat([[_NO_ONE], [-1]], width, 1))
            unshared = np.flatnonzero(ends[0] >= ends[1])
            rows, columns = np.nonzero(values[np.ix_(at, unshared)])
            rows, inverse = np.unique(rows, return_inverse=True)
            found = owners(at[rows])[inverse]
            np.minimum.at(ends[0], unshared[columns], found)
            np.maximum.at(ends[1], unshared[columns], found)
            if self._has_enough(own, width):
                continue
            for row, owner in zip(at.tolist(), owners(at).tolist(), strict=True):
                if owner in own or not self._has_enough(own, width):
                    point = (np.append(values[row], 1) * sample.weights[row]).astype(np.float32)
                    own[owner] = own.get(owner, 0) + point
                    self.everyone.add(owner)

    def _has_enough(self, own: dict[int, AnyArray], width: int) -> bool:
        width *= _SUBJECTS_A_DIRECTION if width < EMBEDDING_WIDTH else 1
        if self.level == "full" or (self.level == "compact" and self.rank >= width):
            return len(own) > width + _SPARE_SUBJECTS
        is_large = len(self.everyone) > width + 2 * len(self.sums) + _SPARE_SUBJECTS
        return is_large and (self.level == "pooled" or allowed_directions(len(own)) >= self.rank)

    def absorb(self, other: "Crowd") -> None:
        for label, theirs in other.sums.items():
            own = self.sums.setdefault(label, {})
            for owner, point in theirs.items():
                if owner in own or not self._has_enough(own, len(point) - 1):
                    own[owner] = own.get(owner, 0) + point
                    self.everyone.add(owner)
        for key, others in other.holders.items():
            ends = self.holders.get(key, others)
            self.holders[key] = np.array(
                [np.minimum(ends[0], others[0]), np.maximum(ends[1], others[1])]
            )

    def lone_columns(self, labels: Sequence[str]) -> AnyArray:
        """Those that one subject alone fills. Their products with the others are its row."""
        ends = np.array([self.holders[key] for key in (labels if self.level == "full" else [""])])
        return ends[:, 0].min(0) == ends[:, 1].max(0)
