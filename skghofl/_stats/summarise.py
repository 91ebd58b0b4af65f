"""From labelled rows to a summary, while they stream in."""

import zlib
from dataclasses import replace

import numpy as np

from skghofl._base.errors import InputError, setting
from skghofl._base.labels import unite
from skghofl._base.params import check_choice, check_count
from skghofl._base.rows import Sample
from skghofl._base.types import AnyArray, IntArray
from skghofl._spec.spec import Spec
from skghofl._stats.covariances import FourthMoment
from skghofl._stats.directions import USUAL_RANK
from skghofl._stats.moments import (
    LARGE_BYTES,
    LEVELS,
    MAX_BYTES,
    Scatters,
    check_size,
    memory_bytes,
)
from skghofl._stats.summary import Contribution, Summary

OWN_RANK = 128  # for rows that are at hand, where no upload's size matters


def affordable_level(sample: Sample) -> str:
    """The most moments of these rows that are worth their memory."""
    shape = len(np.unique(sample.labels)), sample.values.shape[1]
    for level in reversed(LEVELS):
        most = min(LARGE_BYTES if level == "full" else np.inf, MAX_BYTES)
        if memory_bytes(level, *shape, OWN_RANK) <= most:
            break
    return level


def checked_rank(level: str, rank: int | None) -> int:
    check_choice("moments", level, LEVELS)
    check_count("rank", rank, optional=True)
    if rank is not None and level != "compact":
        raise InputError(
            f"{setting('rank')} counts the directions of {setting('moments', 'compact')}. "
            "Give that too, or leave it out."
        )
    return int(rank or USUAL_RANK)


def extend(summary: Summary, sample: Sample, max_bytes: float = MAX_BYTES) -> Summary:
    """Add further rows of the same contributors, which may bring new classes."""
    if not len(sample.values):
        return summary
    if summary.moments.noise is not None:
        raise InputError(
            "These statistics carry noise, which new rows would lack. Release them apart."
        )
    earlier = summary.moments
    classes, positions, codes = _joined(summary.classes, sample.labels)
    shape, rank = (len(classes), summary.n_features), earlier.rank
    check_size(earlier.level, *shape, max_bytes, rank)
    sums = Scatters(earlier.level, *shape, rank, is_sum=len(summary.contributions) > 1)
    sums.add_parts([earlier], positions)
    sums.add_rows(sample.values, sample.weights, codes)
    kept = {"has_class_variances": earlier.has_class_variances, "withheld": earlier.withheld}
    return replace(summary, classes=classes, moments=sums.finished().but(**kept))


def _joined(earlier: AnyArray, labels: AnyArray) -> tuple[AnyArray, IntArray, IntArray]:
    """All the classes, the positions of the earlier ones among them, and those of the labels."""
    distinct, codes = np.unique(labels, return_inverse=True)
    classes, positions = unite([earlier, distinct])
    return classes, positions[: len(earlier)], positions[len(earlier) :][codes]


class RunningStatistics:
    """Rows are added in place, so the statistics are never held twice.

    Subsets depend on the client's name and the order of its rows, never on the batches.
    """

    def __init__(
        self,
        contribution: Contribution,
        level: str,
        spec: Spec,
        subsets: int = 1,
        max_bytes: float = MAX_BYTES,
        rank: int | None = None,
        with_fourth: bool = False,  # for a single subset
    ) -> None:
        self._fourth = FourthMoment() if with_fourth else None
        self._rank = checked_rank(level, rank)
        check_count("subsets", subsets)
        self._contribution, self._level, self._spec = contribution, level, spec
        self._subsets, self._max_bytes = subsets, max_bytes
        self._rng = np.random.default_rng(zlib.crc32(ascii(contribution.client).encode()))
        self._held: dict[int, tuple[AnyArray, Scatters]] = {}  # each subset's classes and sums
        self._names: tuple[str, ...] | None = None
        self._labelled = True

    def add(self, sample: Sample) -> None:
        if not self._held:
            self._names, self._labelled = sample.feature_names, sample.labelled
        draws = (self._rng.random(len(sample.values)) * self._subsets).astype(int)
        for subset in np.unique(draws).tolist():
            self._add_to(subset, sample if self._subsets == 1 else sample.take(draws == subset))

    def _add_to(self, subset: int, rows: Sample) -> None:
        width = rows.values.shape[1]
        earlier, sums = self._held.get(subset, (rows.labels[:0], None))
        classes, positions, codes = _joined(earlier, rows.labels)
        check_size(self._level, len(classes), width, self._max_bytes, self._rank)
        sums = sums or Scatters(self._level, 0, width, self._rank)
        sums.widen(positions, len(classes))
        sums.add_rows(rows.values, rows.weights, codes)
        self._held[subset] = classes, sums
        if self._fourth is not None:
            self._fourth.add(rows.values, rows.weights)

    def summaries(self) -> list[Summary]:
        """Hand over the statistics of each subset that got any rows. No rows may follow."""
        # All subsets carry the one contribution, so a second upload of these rows is refused.
        origin = self._names, self._spec, (self._contribution,), self._labelled
        found = []
        for subset in sorted(self._held):
            classes, sums = self._held.pop(subset)
            moments = self._fourth.added_to(sums.finished()) if self._fourth else sums.finished()
            found.append(Summary(classes, moments, *origin))
        return found
