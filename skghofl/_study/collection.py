"""A site's run: the survey, the checks, and the stream into statistics."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from skghofl._base.errors import listing, warn
from skghofl._base.labels import lookalikes
from skghofl._base.params import check_choice
from skghofl._base.provenance import as_provenance
from skghofl._io.source import Source
from skghofl._stats.accumulate import UNLABELLED, Sample
from skghofl._stats.accumulator import read_bare_rows
from skghofl._stats.contribution import Contribution
from skghofl._stats.moments import LEVELS, check_size
from skghofl._stats.running import RunningStatistics
from skghofl._stats.summary import Summary
from skghofl._study.steps import Steps
from skghofl._study.stream import LeftOut, Survey, check_kind, embedded

_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}
# Each update copies the scatters, so small batches wait for company.
_ROWS_PER_UPDATE, _ROWS_PER_FULL_UPDATE = 512, 4096


class Collection:
    """A site's run, checked and sized before any input is embedded."""

    def __init__(
        self,
        steps: Steps,
        source: Source,
        name: str,
        contribution: Contribution,
        level: str,
        declared: Mapping[str, str] | None,
        max_bytes: float,
        labelled: bool,
    ) -> None:
        check_choice("moments", level, LEVELS)
        check_kind(steps.kind, source, name)
        self._steps, self._source, self._name = steps, source, name
        self._contribution, self._level, self._max_bytes = contribution, level, max_bytes
        self._labelled = labelled
        self.survey = Survey.of(source, name)
        self._warn_of_surprises()
        if steps.embedder is None:
            probe = next(iter(source.batches(1))).inputs
        else:
            probe = steps.embedder._encoder().probe_row
        client = contribution.client or min(self.survey.clients, default=None)
        self._provenance, self.n_features = steps.trace(probe, client, as_provenance(declared))
        check_size(level, len(self.survey.labels) if labelled else 1, self.n_features, max_bytes)

    def _warn_of_surprises(self) -> None:
        labels = list(self.survey.labels) if self._labelled else []
        for spellings in lookalikes(labels):
            warn(
                f"{self._name} has the labels {listing(spellings)}, which count as different "
                "classes. If they are one, relabel them (--relabel)."
            )
        if len(labels) > 1 and {label.lower() for label in labels} <= _SPLIT_NAMES:
            warn(f"The classes are {listing(labels)}. Did you mean a folder inside {self._name}?")
        if len(self.survey.clients) > 1:
            clients = listing(sorted(self.survey.clients))
            warn(f"{self._name} has rows of the clients {clients}; they all go into one upload.")

    def run(self, *, skip_unreadable: bool, subsets: int = 1) -> list[Summary]:
        """Return the statistics of each subset that got any rows."""
        running = RunningStatistics(
            self._contribution, self._level, self._provenance, subsets, self._max_bytes
        )
        left_out = LeftOut()
        least = _ROWS_PER_FULL_UPDATE if self._level == "full" else _ROWS_PER_UPDATE
        for sample in _gathered(self._samples(left_out, skip_unreadable), least):
            running.add(sample)
        if left_out.count:
            warn(str(left_out))
        return running.summaries()

    def _samples(self, left_out: LeftOut, skip_unreadable: bool) -> Iterator[Sample]:
        start = 0
        for batch, kept, rows in embedded(
            self._source,
            self._steps.embedder,
            self.survey.n_rows,
            left_out,
            skip_unreadable=skip_unreadable,
        ):
            if len(kept):
                own = None if batch.clients is None else batch.clients[kept]
                mapped = self._steps.transform(rows, self._contribution.client or own)
                checked = read_bare_rows(mapped, first_row=start)
                weights = None if batch.weights is None else batch.weights[kept]
                has_labels = self._labelled and batch.labels is not None
                yield Sample.of(
                    checked, np.asarray(batch.labels)[kept] if has_labels else UNLABELLED, weights
                )
            start += len(batch.names)


def _gathered(samples: Iterator[Sample], least: int) -> Iterator[Sample]:
    waiting: list[Sample] = []
    for sample in samples:
        waiting += [sample] * bool(len(sample.values))
        if sum(len(part.values) for part in waiting) >= least:
            yield _joined(waiting)
            waiting = []
    if waiting:
        yield _joined(waiting)


def _joined(samples: list[Sample]) -> Sample:
    if len(samples) == 1:
        return samples[0]
    values, labels, weights = (
        np.concatenate([getattr(part, name) for part in samples])
        for name in ("values", "labels", "weights")
    )
    return replace(samples[0], values=values, labels=labels, weights=weights, clients=None)
