"""A site's run on a Dask cluster.

Every task returns the statistics of its own rows and changes nothing else. So Dask can redo the
tasks of a worker that dies, and no row counts twice.
"""

import copy
import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from skghofl._base.errors import (
    InputError,
    SkghoflWarning,
    called_from,
    current_caller,
    listing,
    require_extra,
    warn,
)
from skghofl._base.progress import progress_bar
from skghofl._features.base import Embedder
from skghofl._io.source import Batch, Source
from skghofl._io.targets import Targets
from skghofl._model.chain import Chain
from skghofl._model.data import Data
from skghofl._model.run import unit_of
from skghofl._privacy.disclosure.rules import FilteredSource, check_subject_spellings
from skghofl._site.checks import check_labels
from skghofl._site.task import Outcome, Task
from skghofl._stats.summary import Summary, add

_INPUTS_PER_TASK, _VALUES_PER_TASK = 512, 2**21
_TASKS_PER_THREAD = 16  # in one wave, which bounds the inputs that the scheduler holds
_FAN_IN, _MOST_WARNINGS = 4, 5
_CONNECT_SECONDS = 10

_one_at_a_time = threading.Lock()  # an encoder uses all of its worker's cores
_worker_embedder: dict[str, Embedder] = {}


def is_dask(value: object) -> bool:
    return hasattr(value, "__dask_graph__")


class Partitions(Source):
    """A Dask array or DataFrame with its labels. As a source, it has just its first row."""

    def __init__(self, chain: Chain, data: Data, targets: Targets | None) -> None:
        X = data.X
        if hasattr(X, "chunks") and X.ndim > 1:
            X = X.rechunk(dict.fromkeys(range(1, X.ndim), -1))
        self.parts = list(zip(_pieces(X), *(_beside(X, each) for each in data.given), strict=True))
        first = next((part for part in map(_compute, self.parts) if len(part[0])), None)
        if first is None:
            raise InputError("X holds no rows. Check that it is the right input.")
        row = (None if column is None else column[:1] for column in first)
        reading = replace(data.options, holdout=None)
        self._first = Data(reading, *row).open_for_upload(chain, targets)
        self.kind, self.n_features = self._first.kind, self._first.n_features
        self.targets = self._first.targets

    def batches(self, size: int, *, survey: bool = False) -> Iterator[Batch]:
        return (replace(batch, labels=None) for batch in self._first.batches(size, survey=survey))


def _pieces(collection: Any) -> list[object]:
    # Unoptimised, X and y share the tasks that they come from, so a shuffle orders both alike.
    pieces = collection.to_delayed(optimize_graph=False)
    return pieces.ravel().tolist() if isinstance(pieces, np.ndarray) else pieces


def _beside(X: Any, column: Any) -> list[object]:
    """Labels, weights or subjects, in the pieces that X is in."""
    import dask.array

    if column is None:
        return [None] * X.npartitions
    sizes = X.chunks[0] if hasattr(X, "chunks") else (np.nan,)
    if not np.isnan(sizes).any() and not hasattr(column, "divisions"):
        column = dask.array.asarray(column if is_dask(column) else np.asarray(column))
        if column.shape[0] != sum(sizes):
            raise InputError(
                f"X has {sum(sizes)} rows but y has {column.shape[0]}. Give one a row."
            )
        column = column.rechunk({0: sizes} | dict.fromkeys(range(1, column.ndim), -1))
    if not is_dask(column) or column.npartitions != X.npartitions:
        raise InputError(
            "Labels, weights and subjects must be partitioned as X is. Take them from the same "
            "Dask DataFrame, as in X=frame[features], y=frame['label']."
        )
    return _pieces(column)


def run_partitions(task: Task, source: Partitions, scheduler: object) -> Outcome:
    sent, cap = _Sent(task), task.rules.cap
    calls = [(sent, number, part) for number, part in enumerate(source.parts)]
    with _connected(scheduler) as client:
        outcome = _sum_of(_of_partition, calls, client)
    if cap and (over := [subject for subject, n_rows in outcome.taken.items() if n_rows > cap]):
        raise InputError(
            f"The subjects {listing(over, 3)} have more than {cap} rows, which may lie in any "
            "partition. Keep each subject's first ones in Dask beforehand."
        )
    check_subject_spellings("X", outcome.taken)
    outcome = _finished(task, outcome)
    if outcome.summaries and task.reading.labelled and task.spec.targets is None:
        (total,) = outcome.summaries  # no first pass has seen the labels
        counts = Counter(dict(zip(map(str, total.classes), total.moments.n_rows, strict=True)))
        check_labels("X", counts, task.rules.public_labels or (), is_folder=False)
    return outcome


def run_source(task: Task, source: Source, n_rows: int, scheduler: object) -> Outcome:
    with _connected(scheduler) as client, progress_bar(n_rows, unit_of(source), "auto") as advance:
        sent, n_threads = _Sent(task), max(sum(client.nthreads().values()), 1)
        most = _VALUES_PER_TASK // source.n_features if source.n_features else _INPUTS_PER_TASK
        batches, total = source.batches(max(min(most, n_rows // (4 * n_threads)), 1)), task.begun()
        while wave := list(islice(batches, _TASKS_PER_THREAD * n_threads)):
            chunks = [(sent, _Chunk(source, batch)) for batch in wave]
            total = _joined(total, _sum_of(_run, chunks, client))
            advance(sum(len(batch.names) for batch in wave))
    return _finished(task, total)


@contextmanager
def _connected(scheduler: Any) -> Iterator[Any]:
    require_extra("dask", "Collecting on a cluster")
    from distributed import Client

    if not isinstance(scheduler, str):
        yield scheduler.get_client() if hasattr(scheduler, "get_client") else scheduler
        return
    try:
        client = Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {scheduler} ({error}). Give the address that "
            "`dask scheduler` prints."
        ) from error
    with client:
        yield client


def _compute(task: object, scheduler: object = None) -> Any:
    import dask

    return dask.compute(task, scheduler=scheduler)[0]


def _sum_of(
    work: Callable[..., Outcome], calls: Sequence[tuple[object, ...]], client: object
) -> Any:
    """Make each call on a worker, and add the outcomes up as a tree."""
    import dask

    tasks = [dask.delayed(work)(*arguments) for arguments in calls]
    while len(tasks) > 1:
        starts = range(0, len(tasks), _FAN_IN)
        tasks = [dask.delayed(_joined)(*tasks[start : start + _FAN_IN]) for start in starts]
    return _compute(tasks[0], client)


class _Sent:
    """A task for other machines. Dask would take a dataclass apart, and hash all that it holds."""

    def __init__(self, task: Task) -> None:
        embedder = task.chain.embedder and task.chain.embedder.for_workers(task.spec)
        self.task = replace(task, chain=Chain(embedder, task.chain.steps))
        self.caller = current_caller()


class _Chunk(Source):
    """One batch as a source."""

    def __init__(self, source: Source, batch: Batch) -> None:
        if source.kind == "image" and all(isinstance(i, str | os.PathLike) for i in batch.inputs):
            # A worker has another working folder.
            batch = replace(batch, inputs=[os.path.abspath(path) for path in batch.inputs])
        self.kind, self.n_features, self._batch = source.kind, source.n_features, batch

    def batches(self, size: int, *, survey: bool = False) -> Iterator[Batch]:
        return self._batch.split(size)


def _of_partition(sent: _Sent, number: int, part: Sequence[Any]) -> Outcome:
    task = sent.task
    if not len(part[0]):
        return task.begun()
    try:
        data = Data(task.reading, *part)
        source = data.open_for_upload(task.chain, task.spec.targets, is_part=True)
        filtered = FilteredSource(source, task.rules, "X", labelled=task.reading.labelled)
        return replace(_run(sent, filtered), taken=filtered.taken)
    except InputError as error:
        raise InputError(f"In partition {number}: {error}") from None


def _run(sent: _Sent, source: Source) -> Outcome:
    task = sent.task
    with called_from(sent.caller):
        if task.chain.embedder is None:
            return task.run(source)
        with _one_at_a_time, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", SkghoflWarning)
            if task.contribution.id not in _worker_embedder:
                _worker_embedder.clear()
            embedder = _worker_embedder.setdefault(task.contribution.id, task.chain.embedder)
            spec = replace(task.spec, precisions=embedder.precisions())
            task = replace(task, chain=Chain(embedder, task.chain.steps), spec=spec)
            outcome = task.run(source)
    outcome.warnings = [str(each.message) for each in caught if each.category is SkghoflWarning]
    return outcome


def _joined(first: Outcome, *others: Outcome) -> Outcome:
    total = copy.deepcopy(replace(first, summaries=[]))
    for outcome in others:
        total.guard.absorb(outcome.guard)
        total.groups.absorb(outcome.groups)
        total.left_out.add(outcome.left_out.reasons, outcome.left_out.count)
        total.monitor += outcome.monitor
        total.taken.update(outcome.taken)
        total.warnings = list(dict.fromkeys(total.warnings + outcome.warnings))[:_MOST_WARNINGS]
    summaries = [summary for outcome in (first, *others) for summary in outcome.summaries]
    return replace(total, summaries=[add(summaries)] if summaries else [])


def _finished(task: Task, outcome: Outcome) -> Outcome:
    for message in outcome.warnings:
        warn(f"In one of the cluster's tasks: {message}")
    summaries = outcome.summaries + task.summarised(outcome.guard.evened())
    return replace(outcome, summaries=[_within_rank(add(summaries))] if summaries else [])


def _within_rank(summary: Summary) -> Summary:
    """The tasks' directions add up to more than a site uploads."""
    if (held := summary.moments.compact) is None:
        return summary
    compact = held.cut(summary.moments.scatter("diag"))
    return replace(summary, moments=summary.moments.but(compact=compact))
