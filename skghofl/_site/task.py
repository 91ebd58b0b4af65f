"""Streaming some of a site's inputs into statistics: all of them, or one Dask task's share."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from skghofl._base.errors import Caller
from skghofl._base.rows import UNLABELLED, Rows, Sample, joined_samples
from skghofl._io.source import ReadOptions, Source
from skghofl._model.chain import Chain
from skghofl._model.run import LeftOut, embedded
from skghofl._privacy.disclosure.cells import Variable
from skghofl._privacy.disclosure.guard import Guard
from skghofl._privacy.disclosure.rules import Rules
from skghofl._privacy.disclosure.subjects import GroupCounts, subject_numbers
from skghofl._site.watch import OutlierMonitor
from skghofl._spec.spec import Spec
from skghofl._stats.accumulator import read_bare_rows
from skghofl._stats.maps import with_targets
from skghofl._stats.scatters import buffer_rows
from skghofl._stats.summarise import RunningStatistics, checked_rank
from skghofl._stats.summary import Contribution, Summary

# Each update passes over the scatters, so small batches wait for company.
_ROWS_PER_UPDATE, _ROWS_PER_FULL_UPDATE = 512, 4096


@dataclass(frozen=True)
class Outcome:
    summaries: list[Summary]  # one for each subset that got any rows
    left_out: LeftOut
    census: GroupCounts
    watch: OutlierMonitor
    guard: Guard


@dataclass(frozen=True, kw_only=True)
class Task:
    """All that a worker needs."""

    chain: Chain
    bound: Chain  # what shortens rows after that, for differential privacy
    contribution: Contribution
    level: str
    rank: int | None
    n_features: int
    is_table: bool
    variables: Sequence[Variable]  # the columns that are a table's, or targets
    spec: Spec
    rules: Rules
    reading: ReadOptions
    subsets: int
    with_fourth: bool
    max_bytes: float
    caller: Caller

    def run(self, source: Source, n_rows: int, start: int = 0, *, is_all: bool = False) -> Outcome:
        """Unless these are all of the site's rows, some go on waiting in the guard."""
        outcome = self.begun()

        def samples() -> Iterator[Sample]:
            yield from self._samples(source, n_rows, start, outcome)
            yield from outcome.guard.evened() if is_all else outcome.guard.thinned()

        return replace(outcome, summaries=self.summarised(samples()))

    def watches_columns(self, rows: Rows) -> bool:
        """Whether a wild value is looked for in each column, or only in a row's length."""
        return self.is_table or rows.feature_names is not None

    def begun(self) -> Outcome:
        rank = checked_rank(self.level, self.rank)
        guard = Guard(self.rules, self.level, rank, self.n_features, self.variables)
        return Outcome([], LeftOut(), GroupCounts(self.rules.least), OutlierMonitor(), guard)

    def summarised(self, samples: Iterable[Sample]) -> list[Summary]:
        running = RunningStatistics(
            self.contribution,
            self.level,
            self.spec,
            self.subsets,
            self.max_bytes,
            self.rank,
            with_fourth=self.with_fourth,
        )
        least = _ROWS_PER_FULL_UPDATE if self.level == "full" else _ROWS_PER_UPDATE
        for sample in _gathered(samples, least):
            running.add(sample)
        return running.summaries()

    def _samples(
        self, source: Source, n_rows: int, start: int, outcome: Outcome
    ) -> Iterator[Sample]:
        for batch, kept, rows in embedded(
            source,
            self.chain.embedder,
            n_rows,
            outcome.left_out,
            skip_unreadable=self.reading.skip_unreadable,
            start=start,
        ):
            if len(kept):
                own = None if batch.clients is None else batch.clients[kept]
                mapped = self.chain.transform(
                    rows, self.contribution.client or own, batch.table_at(kept)
                )
                weights = None if batch.weights is None else batch.weights[kept]
                labels = np.asarray(batch.labels)[kept] if self.reading.labelled else UNLABELLED
                checked = read_bare_rows(mapped, first_row=start)
                bounded = replace(checked, values=self.bound.transform(checked.values))
                outcome.watch.count_cut(checked.values, self.rules.max_norm)
                if (targets := self.spec.targets) is not None and batch.targets is not None:
                    values = batch.targets[kept]
                    clipped = targets.clipped(values)
                    outcome.watch.n_clipped += int((clipped != values).sum())
                    checked, bounded = (
                        with_targets(x, targets, clipped) for x in (checked, bounded)
                    )
                outcome.watch.add(checked, batch, kept, by_column=self.watches_columns(checked))
                outcome.census.add(batch, kept, None if self.is_table else checked.values)
                counted = kept if weights is None else kept[weights > 0]
                subjects = (
                    None
                    if batch.subjects is None
                    else subject_numbers(np.asarray(batch.subjects)[counted])
                )
                if len(counted):
                    yield outcome.guard.passed(Sample.of(bounded, labels, weights), subjects)
            start += len(batch.names)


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
