"""From labelled rows to a summary: at once, or while they stream in."""

import zlib
from dataclasses import replace

import numpy as np

from skghofl._base.errors import InputError, setting
from skghofl._base.labels import unite
from skghofl._base.params import check_choice, check_count
from skghofl._base.rows import Sample
from skghofl._base.types import AnyArray, IntArray
from skghofl._spec.spec import Spec
from skghofl._stats import moments as arithmetic
from skghofl._stats.covariances import FourthMoment
from skghofl._stats.directions import USUAL_RANK
from skghofl._stats.scatters import Scatters
from skghofl._stats.summary import Contribution, Summary

OWN_RANK = 128  # for rows that are at hand, where no upload's size matters


def affordable_level(sample: Sample) -> str:
    """The most moments of these rows that are worth their memory."""
    shape = len(np.unique(sample.labels)), sample.values.shape[1]
    for level in reversed(arithmetic.LEVELS):
        most = min(arithmetic.LARGE_BYTES if level == "full" else np.inf, arithmetic.MAX_BYTES)
        if arithmetic.memory_bytes(level, *shape, OWN_RANK) <= most:
            break
    return level


def checked_rank(level: str, rank: int | None) -> int:
    check_choice("moments", level, arithmetic.LEVELS)
    check_count("rank", rank, optional=True)
    if rank is not None and level != "compact":
        raise InputError(
            f"{setting('rank')} counts the directions of {setting('moments', 'compact')}. "
            "Give that too, or leave it out."
        )
    return int(rank or USUAL_RANK)


def summarise(
    sample: Sample,
    level: str,
    *,
    contribution: Contribution | None = None,
    spec: Spec | None = None,
    max_bytes: float = arithmetic.MAX_BYTES,
    rank: int | None = None,
) -> Summary:
    """Summarise a client's first rows."""
    rank = checked_rank(level, rank)
    if not len(sample.values):
        raise InputError("Every sample weight is zero. Give some rows a positive weight.")
    classes, codes = np.unique(sample.labels, return_inverse=True)
    arithmetic.check_size(level, len(classes), sample.values.shape[1], max_bytes, rank)
    return Summary(
        classes,
        arithmetic.of_rows(sample.values, sample.weights, codes, level, rank),
        sample.feature_names,
        spec or Spec(),
        (contribution or Contribution.new(),),
        sample.labelled,
    )


def extend(summary: Summary, sample: Sample, max_bytes: float = arithmetic.MAX_BYTES) -> Summary:
    """Add further rows of the same contributors, which may bring new classes."""
    if not len(sample.values):
        return summary
    if summary.moments.noise is not None:
        raise InputError(
            "These statistics carry noise, which new rows would lack. Release them apart."
        )
    earlier = summary.moments
    classes, positions, codes = _joined(summary.classes, sample.labels)
    shape, rank = (len(classes), summary.n_features), arithmetic.rank_of(earlier)
    arithmetic.check_size(earlier.level, *shape, max_bytes, rank)
    sums = Scatters(earlier.level, *shape, rank, is_sum=len(summary.contributions) > 1)
    arithmetic.add_parts(sums, [earlier], positions)
    arithmetic.add_rows(sums, sample.values, sample.weights, codes)
    moments = arithmetic.finished(sums).but(has_class_variances=earlier.has_class_variances)
    return replace(summary, classes=classes, moments=moments)


def _joined(earlier: AnyArray, labels: AnyArray) -> tuple[AnyArray, IntArray, IntArray]:
    """All the classes, the positions of the earlier ones among them, and those of the labels."""
    own, codes = np.unique(labels, return_inverse=True)
    classes, positions = unite([earlier, own])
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
        subsets: int,
        max_bytes: float,
        rank: int | None = None,
        *,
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
        arithmetic.check_size(self._level, len(classes), width, self._max_bytes, self._rank)
        sums = sums or Scatters(self._level, 0, width, self._rank)
        sums.widen(positions, len(classes))
        arithmetic.add_rows(sums, rows.values, rows.weights, codes)
        self._held[subset] = classes, sums
        if self._fourth is not None:
            self._fourth.add(rows.values, rows.weights)

    def summaries(self) -> list[Summary]:
        """Hand over the statistics of each subset that got any rows, and start again."""
        # All subsets carry the one contribution, so a second upload of these rows is refused.
        origin = self._names, self._spec, (self._contribution,), self._labelled
        held = (self._held.pop(subset) for subset in sorted(self._held))
        found = [Summary(classes, arithmetic.finished(sums), *origin) for classes, sums in held]
        if self._fourth is None:
            return found
        fourth, self._fourth = self._fourth, FourthMoment()
        return [replace(own, moments=fourth.added_to(own.moments)) for own in found]
