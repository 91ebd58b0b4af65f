"""A site's run on a Dask cluster.

Every task returns the statistics of its own rows and changes nothing else. So Dask can redo the
tasks of a worker that dies, and no row counts twice.
"""

import copy
import os
import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from skghofl._base.errors import (
    InputError,
    SkghoflWarning,
    called_from,
    listing,
    require_extra,
    warn,
)
from skghofl._base.progress import progress_bar
from skghofl._base.types import RowsLike
from skghofl._features.base import Embedder
from skghofl._io.source import Batch, Source
from skghofl._io.targets import Targets
from skghofl._model.chain import Chain
from skghofl._model.data import Data
from skghofl._model.run import unit_of
from skghofl._privacy.disclosure.rules import FilteredSource, check_subject_spellings
from skghofl._site.task import Outcome, Task
from skghofl._stats.summary import Summary, add

_INPUTS_PER_TASK, _VALUES_PER_TASK = 512, 2**21
_TASKS_PER_THREAD = 16  # in one wave, which bounds the inputs that the scheduler holds
_FAN_IN = 4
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
    import dask

    sent, cap = _Sent(task), task.rules.cap
    tasks = [dask.delayed(_of_partition)(sent, n, *part) for n, part in enumerate(source.parts)]
    with _connected(scheduler) as client:
        result = _compute(_tree(tasks), scheduler=client)
    if cap and (over := [subject for subject, n_rows in result.taken.items() if n_rows > cap]):
        raise InputError(
            f"The subjects {listing(over, 3)} have more than {cap} rows, which may lie in any "
            "partition. Keep each subject's first ones in Dask beforehand."
        )
    check_subject_spellings("X", result.taken)
    return _finished(task, result)


def run_source(task: Task, source: Source, n_rows: int, scheduler: object) -> Outcome:
    with _connected(scheduler) as client, progress_bar(n_rows, unit_of(source), "auto") as advance:
        import dask

        sent, n_threads = _Sent(task), max(sum(client.nthreads().values()), 1)
        most = _VALUES_PER_TASK // source.n_features if source.n_features else _INPUTS_PER_TASK
        chunks = _chunks(source, max(min(most, n_rows // (4 * n_threads)), 1))
        total: list[_Result] = []
        while wave := list(islice(chunks, _TASKS_PER_THREAD * n_threads)):
            tasks = [dask.delayed(_of_chunk)(sent, chunk) for chunk in wave]
            total = [_joined(*total, _compute(_tree(tasks), scheduler=client))]
            advance(sum(len(chunk.batch.names) for chunk in wave))
    return _finished(task, total[0])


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


def _tree(tasks: list[object]) -> object:
    import dask

    while len(tasks) > 1:
        starts = range(0, len(tasks), _FAN_IN)
        tasks = [dask.delayed(_joined)(*tasks[start : start + _FAN_IN]) for start in starts]
    return tasks[0]


class _Sent:
    """A task for other machines. Dask would take a dataclass apart, and hash all that it holds."""

    def __init__(self, task: Task) -> None:
        embedder = task.chain.embedder and task.chain.embedder.for_workers(task.spec)
        self.task = replace(task, chain=Chain(embedder, task.chain.steps))


class _Chunk(Source):
    """One batch as a source."""

    def __init__(self, source: Source, batch: Batch, start: int) -> None:
        self.kind, self.n_features, self.start = source.kind, source.n_features, start
        if source.kind == "image" and all(isinstance(i, str | os.PathLike) for i in batch.inputs):
            # A worker has another working folder.
            batch = replace(batch, inputs=[os.path.abspath(path) for path in batch.inputs])
        self.batch = batch

    def batches(self, size: int, *, survey: bool = False) -> Iterator[Batch]:
        return self.batch.split(size)


def _chunks(source: Source, size: int) -> Iterator[_Chunk]:
    start = 0
    for batch in source.batches(size):
        yield _Chunk(source, batch, start)
        start += len(batch.names)


@dataclass(frozen=True)
class _Result:
    outcome: Outcome
    warnings: list[str]
    taken: Counter[str] = field(default_factory=Counter)  # each subject's rows, under a cap


def _of_chunk(sent: _Sent, chunk: _Chunk) -> _Result:
    with called_from(sent.task.caller):
        return _run(sent.task, chunk, len(chunk.batch.names), chunk.start)


def _of_partition(sent: _Sent, number: int, X: RowsLike, *given: ArrayLike | None) -> _Result:
    task, labelled = sent.task, sent.task.reading.labelled
    if not len(X):
        return _Result(task.begun(), [])
    try:
        data = Data(task.reading, X, *given)
        source = data.open_for_upload(task.chain, task.spec.targets, is_part=True)
        screened = FilteredSource(source, task.rules, "X", labelled=labelled)
        return replace(_run(task, screened, len(X), 0), taken=screened.taken)
    except InputError as error:
        raise InputError(f"In partition {number}: {error}") from None


def _run(task: Task, source: Source, n_rows: int, start: int) -> _Result:
    if task.chain.embedder is None:
        return _Result(task.run(source, n_rows, start), [])
    with _one_at_a_time, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SkghoflWarning)
        if task.contribution.id not in _worker_embedder:
            _worker_embedder.clear()
            _worker_embedder[task.contribution.id] = task.chain.embedder
        embedder = _worker_embedder[task.contribution.id]
        precisions = embedder.precisions()
        spec = replace(task.spec, precisions=precisions)
        task = replace(task, chain=Chain(embedder, task.chain.steps), spec=spec)
        outcome = task.run(source, n_rows, start)
    return _Result(outcome, [str(w.message) for w in caught if w.category is SkghoflWarning])


def _joined(*results: _Result) -> _Result:
    outcomes = [result.outcome for result in results]
    summaries = [summary for outcome in outcomes for summary in outcome.summaries]
    total, taken = copy.deepcopy(replace(outcomes[0], summaries=[])), Counter[str]()
    for outcome in outcomes[1:]:
        total.left_out.absorb(outcome.left_out)
        total.census.absorb(outcome.census)
        total.watch.absorb(outcome.watch)
        total.guard.absorb(outcome.guard)
    for result in results:
        taken.update(result.taken)
    messages = list(dict.fromkeys(text for result in results for text in result.warnings))[:5]
    return _Result(replace(total, summaries=[add(summaries)] if summaries else []), messages, taken)


def _finished(task: Task, result: _Result) -> Outcome:
    for message in result.warnings:
        warn(f"In one of the cluster's tasks: {message}")
    summaries = result.outcome.summaries + task.summarised(result.outcome.guard.evened())
    return replace(result.outcome, summaries=[_within_rank(add(summaries))] if summaries else [])


def _within_rank(summary: Summary) -> Summary:
    """The tasks' directions add up to more than a site uploads."""
    if (held := summary.moments.compact) is None:
        return summary
    compact = held.cut(summary.moments.scatter("diag"))
    return replace(summary, moments=summary.moments.but(compact=compact))
