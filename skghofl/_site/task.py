"""Streaming some of a site's inputs into statistics: all of them, or one Dask task's share."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from skghofl._base.rows import UNLABELLED, Sample, joined_samples
from skghofl._base.types import RowsLike
from skghofl._io.source import Batch, ReadOptions, Source
from skghofl._model.chain import Chain
from skghofl._model.run import LeftOut, embedded
from skghofl._privacy.disclosure.guard import Guard
from skghofl._privacy.disclosure.held import HeldRows
from skghofl._privacy.disclosure.rules import Rules
from skghofl._privacy.disclosure.subjects import GroupCounts, subject_numbers
from skghofl._site.checks import OutlierMonitor
from skghofl._spec.spec import Spec
from skghofl._stats.accumulator import read_bare_rows
from skghofl._stats.coding import Coding
from skghofl._stats.maps import with_targets
from skghofl._stats.moments import buffer_rows
from skghofl._stats.summary import Contribution, RunningStatistics, Summary

# Each update passes over the scatters, so small batches wait for company.
_ROWS_PER_UPDATE, _ROWS_PER_FULL_UPDATE = 512, 4096


@dataclass
class Outcome:
    """What streaming some rows gave."""

    guard: Guard
    groups: GroupCounts
    left_out: LeftOut = field(default_factory=LeftOut)
    monitor: OutlierMonitor = field(default_factory=OutlierMonitor)
    summaries: list[Summary] = field(default_factory=list)  # of each subset that got any rows
    rows: HeldRows | None = None  # those in the summaries, where a likelihood is to follow
    # What only a cluster's tasks hand back.
    warnings: list[str] = field(default_factory=list)
    taken: Counter[str] = field(default_factory=Counter)  # each subject's rows, under a cap


@dataclass(frozen=True)
class Task:
    """All that a worker needs."""

    chain: Chain
    bound: Chain  # what shortens rows after that, for differential privacy
    spec: Spec
    contribution: Contribution
    rules: Rules
    reading: ReadOptions
    is_table: bool
    # These two stay empty, as each run fills its own copies.
    guard: Guard
    statistics: RunningStatistics

    def run(
        self, source: Source, n_rows: int = 0, rows: HeldRows | None = None, *, is_all: bool = False
    ) -> Outcome:
        """Unless these are all of the site's rows, some go on waiting in the guard."""
        outcome, embedder = replace(self.begun(), rows=rows), self.chain.embedder
        if is_all and self.chain.columns and embedder is None:
            outcome.groups = GroupCounts()  # the survey has counted these very rows

        def samples() -> Iterator[Sample]:
            stream = embedded(source, embedder, n_rows, outcome.left_out, self.reading)
            for batch, kept, values in stream:
                if len(kept):
                    yield from self._passed(batch.without_inputs().take(kept), values, outcome)
            yield from outcome.guard.evened() if is_all else outcome.guard.thinned()

        outcome.summaries = self.summarised(samples(), rows)
        return outcome

    @cached_property
    def _coding(self) -> Coding | None:
        return Coding.of(self.spec) if self.chain.columns else None

    def begun(self) -> Outcome:
        return Outcome(copy.deepcopy(self.guard), GroupCounts(self.rules.least))

    def summarised(self, samples: Iterable[Sample], rows: HeldRows | None = None) -> list[Summary]:
        running = copy.deepcopy(self.statistics)
        least = _ROWS_PER_FULL_UPDATE if self.guard.level == "full" else _ROWS_PER_UPDATE
        for sample in _gathered(samples, least):
            running.add(self.guard.without_times(sample))
            if rows is not None:
                rows.add(sample)
        return [replace(summary, spec=self.spec) for summary in running.summaries()]

    def _passed(self, batch: Batch, embeddings: RowsLike, outcome: Outcome) -> Iterator[Sample]:
        """Send usable rows through the steps, the bound and the guard."""
        clients = self.contribution.client or batch.clients
        mapped = self.chain.transform(embeddings, clients, batch.table)
        rows, n_cut, n_clipped = read_bare_rows(mapped, first_row=batch.number(0)), 0, 0
        if (max_norm := self.rules.max_norm) is not None:
            with np.errstate(over="ignore"):
                n_cut = np.sum(np.linalg.norm(rows.values, axis=1) > 1.001 * max_norm)
            rows = replace(rows, values=self.bound.transform(rows.values))
        if self.spec.targets is not None and batch.targets is not None:
            clipped = self.spec.targets.clipped(batch.targets)
            n_clipped = np.sum(clipped != batch.targets)
            rows = with_targets(rows, self.spec.targets, clipped)
        if len(near := outcome.guard.near(rows.values, self.rules.far_length)) < len(rows.values):
            if not len(near):
                return
            batch, rows = batch.take(near), rows.take(near)
        labels = batch.labels if self.reading.labelled else UNLABELLED
        sample = Sample.of(rows, labels, batch.weights)
        if not len(sample.values):
            return
        outcome.groups.add(batch, batch.usable, None if self.is_table else rows.values)
        weighs = slice(None) if batch.weights is None else batch.weights > 0
        by_column = self.is_table or rows.feature_names is not None
        names = np.asarray(batch.names)[weighs]
        values = self._coding.whole(sample.values) if self._coding else sample.values
        monitor = OutlierMonitor.of(values, sample.weights, names, by_column)
        outcome.monitor += replace(monitor, n_cut=int(n_cut), n_clipped=int(n_clipped))
        if batch.subjects is not None:
            sample = replace(sample, subjects=subject_numbers(batch.subjects, batch.names)[weighs])
        yield outcome.guard.passed(sample, sample.subjects)


def _gathered(samples: Iterable[Sample], least: int) -> Iterator[Sample]:
    waiting: list[Sample] = []
    for sample in samples:
        if len(sample.values):
            waiting.append(sample)
        if sum(len(part.values) for part in waiting) >= buffer_rows(sample.values.shape[1], least):
            joined, waiting = joined_samples(waiting), []
            yield joined
    if waiting:
        yield joined_samples(waiting)
