"""The work of a site: from inputs to the statistics that it uploads."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from skghofl._base.errors import InputError, listing, warn
from skghofl._base.labels import lookalikes
from skghofl._base.params import check_choice
from skghofl._base.provenance import as_provenance, first_difference
from skghofl._base.rows import read_rows
from skghofl._io.inputs import open_source
from skghofl._io.source import ReadOptions, Source
from skghofl._stats.accumulate import Sample, extend, summarise
from skghofl._stats.accumulator import StatsAccumulator
from skghofl._stats.contribution import Contribution
from skghofl._stats.moments import LEVELS, MAX_BYTES, check_size
from skghofl._stats.statistics import ClassStatistics
from skghofl._study.memory import InMemory
from skghofl._study.steps import Steps, named_steps
from skghofl._study.stream import LeftOut, Survey, embedded, unit_of

_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}
_ROWS_PER_UPDATE = 256  # each update copies the scatters, so small batches wait for company


def collect_stats(
    embed: Any,
    X: Any,
    y: Any = None,
    *,
    client: Any = None,
    part: Any = None,
    moments: str = "pooled",
    sample_weight: Any = None,
    provenance: Mapping[str, str] | None = None,
    skip_unreadable: bool = False,
    max_bytes: float = MAX_BYTES,
) -> ClassStatistics:
    """Stream a site's data through an embedder into statistics that record how they were made.

    Parameters
    ----------
    embed : embedder, Pipeline or None
        What turns ``X`` into rows; None if it is features already. Nothing is fitted here, so
        a Pipeline's other steps must be stateless, or fitted beforehand on shared data.
    X : inputs, or path
        Whatever ``embed`` takes; or, without ``y``, the path of a folder of class folders,
        a CSV file or an ``.npz``, read as ``skghofl stats`` reads it.
    y : array-like of shape (n_samples,), default=None
    client, part, moments, max_bytes
        As for `StatsAccumulator`. The size is checked before anything is embedded.
    sample_weight : array-like of shape (n_samples,), default=None
        Frequencies.
    provenance : mapping of str to str, default=None
        Further facts that must agree across sites, such as the encoder of ready-made rows.
    skip_unreadable : bool, default=False
        Leave out inputs that cannot be embedded, and list them in a warning.

    Returns
    -------
    ClassStatistics

    Examples
    --------
    >>> collect_stats(None, [[0.0], [2.0], [9.0]], ["cat", "cat", "dog"], client="oslo")
    <ClassStatistics of oslo: 3 rows, 2 classes, 1 features, moments='pooled'>
    """
    steps = Steps.of([step for _, step in named_steps(embed)])
    source: Source
    if isinstance(X, str | os.PathLike):
        if y is not None or sample_weight is not None:
            raise InputError(f"{X} holds its own labels. Leave y out, or give a list of inputs.")
        source, name = open_source(X, ReadOptions()), os.fspath(X)
    else:
        source, name = InMemory(steps.embedder, X, y, sample_weight), "X"
    contribution = Contribution.new(client, part)
    collection = Collection(steps, source, name, contribution, moments, provenance, max_bytes)
    return collection.run(skip_unreadable=skip_unreadable)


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
    ) -> None:
        check_choice("moments", level, LEVELS)
        check_kind(steps, source, name)
        self._steps, self._source, self._name = steps, source, name
        self._contribution, self._level, self._max_bytes = contribution, level, max_bytes
        self.survey = Survey.of(source, name)
        self._warn_of_surprises()
        declared, own = as_provenance(declared), steps.provenance()
        if key := first_difference({**own, **declared}, {**declared, **own}):
            raise InputError(f"provenance declares {key} {declared[key]}, but it is {own[key]}.")
        self._provenance = own | declared
        self.n_features = self._width()
        check_size(level, len(self.survey.labels), self.n_features, max_bytes)

    def _warn_of_surprises(self) -> None:
        labels = self.survey.labels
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

    def _width(self) -> int:
        if self._steps.embedder is not None:
            probe = self._steps.embedder._encoder().probe_row
        elif self._source.n_features is not None and not self._steps.transformers:
            return self._source.n_features
        else:
            probe = next(iter(self._source.batches(1))).inputs
        rows = self._steps.transform(probe)
        return read_rows(StatsAccumulator(), rows, reset=True).values.shape[1]

    def run(self, *, skip_unreadable: bool) -> ClassStatistics:
        left_out, summary = LeftOut(), None
        for sample in _gathered(self._samples(left_out, skip_unreadable)):
            if summary is None:
                summary = summarise(
                    sample,
                    self._level,
                    contribution=self._contribution,
                    provenance=self._provenance,
                    max_bytes=self._max_bytes,
                )
            else:
                summary = extend(summary, sample, self._max_bytes)
        if left_out.count:
            warn(str(left_out))
        if summary is None:
            raise InputError(
                f"Every {unit_of(self._source)} of {self._name} is skipped or weighs zero."
            )
        return ClassStatistics(summary)

    def _samples(self, left_out: LeftOut, skip_unreadable: bool) -> Iterator[Sample]:
        start = 0
        for batch, kept, rows in embedded(
            self._source,
            self._steps.embedder,
            self.survey.n_rows,
            left_out,
            skip_unreadable=skip_unreadable,
        ):
            if len(kept) and batch.labels is not None:
                mapped = self._steps.transform(rows)
                checked = read_rows(StatsAccumulator(), mapped, reset=True, first_row=start)
                weights = None if batch.weights is None else batch.weights[kept]
                yield Sample.of(checked, batch.labels[kept], weights)
            start += len(batch.names)


def check_kind(steps: Steps, source: Source, name: object) -> None:
    expected = "features" if steps.embedder is None else steps.embedder._kind
    if source.kind != expected:
        takes = "rows of features" if steps.embedder is None else f"{expected}s"
        holds = "rows of features" if source.kind == "features" else f"{source.kind}s"
        raise InputError(f"{name} holds {holds}, but the model or embedder takes {takes}.")


def _gathered(samples: Iterator[Sample]) -> Iterator[Sample]:
    waiting: list[Sample] = []
    for sample in samples:
        waiting += [sample] * bool(len(sample.values))
        if sum(len(part.values) for part in waiting) >= _ROWS_PER_UPDATE:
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
    return Sample(values, labels, weights, None, samples[0].feature_names)
