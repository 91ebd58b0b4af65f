"""Keeping a GPU fed: workers decode the coming batches while it embeds this one."""

import gc
import mmap
import multiprocessing
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from skghofl._base.errors import InputError
from skghofl._base.types import AnyArray

T = TypeVar("T")

_TASK_SIZE = 16  # pictures
_LEAST_FOR_PROCESSES = 2000  # fewer pictures do not repay starting them


@dataclass(frozen=True)
class _Slots:
    """Room for the batches under way, in memory that forked workers share. /dev/shm may be tiny."""

    pixels: AnyArray  # (slot, position, ...)
    prepare: Callable[[Any], AnyArray]

    def fill(self, slot: int, start: int, items: Sequence[Any]) -> dict[int, str]:
        problems = {}
        for position, item in enumerate(items, start):
            try:
                self.pixels[slot, position] = self.prepare(item)
            except InputError as reason:
                problems[position] = str(reason)
        return problems


_inherited: list[_Slots] = []


def _start_worker(slots: _Slots) -> None:
    gc.freeze()  # freeing an inherited GPU tensor would crash the worker
    torch.set_num_threads(1)
    _inherited.append(slots)


def _fill_inherited(slot: int, start: int, items: Sequence[Any]) -> dict[int, str]:
    return _inherited[0].fill(slot, start, items)


def _may_fork(n_inputs: int, items: Sequence[Any]) -> bool:
    return (
        sys.platform == "linux"
        and multiprocessing.parent_process() is None  # joblib's and Dask's workers may not
        and n_inputs >= _LEAST_FOR_PROCESSES
        and all(isinstance(item, str | os.PathLike) for item in items)
    )


def staged_batches(
    batches: Iterable[tuple[T, Sequence[Any]]],
    prepare: Callable[[Any], AnyArray],
    stage: Callable[[AnyArray], Any],
    *,
    batch_shape: tuple[int, ...],
    n_inputs: int,
    n_workers: int,
) -> Iterator[tuple[T, Any, dict[int, str]]]:
    """Yield each batch's tag, its pictures on the device, and why any of them are not real."""
    depth = 2 + 2 * n_workers * _TASK_SIZE // batch_shape[0]
    shape = (depth, *batch_shape)
    slots = _Slots(np.ndarray(shape, np.uint8, mmap.mmap(-1, int(np.prod(shape)))), prepare)

    def gather(slot: int, size: int, tasks: list[Future[dict[int, str]]]) -> Any:
        problems = {position: why for task in tasks for position, why in task.result().items()}
        return stage(slots.pixels[slot, :size]), problems

    waiting: deque[tuple[T, Future[tuple[Any, dict[int, str]]]]] = deque()
    pools: list[Executor] = []
    try:
        for number, (tag, items) in enumerate(batches):
            if not pools:
                decoders, fill = _decoders(slots, n_workers, fork=_may_fork(n_inputs, items))
                pools = [decoders, ThreadPoolExecutor(1)]
            if len(waiting) == depth:  # its slot is free once it has been staged
                earliest, staged = waiting.popleft()
                yield earliest, *staged.result()
            slot, starts = number % depth, range(0, len(items), _TASK_SIZE)
            tasks = [pools[0].submit(fill, slot, at, items[at : at + _TASK_SIZE]) for at in starts]
            waiting.append((tag, pools[1].submit(partial(gather, slot, len(items), tasks))))
        while waiting:
            earliest, staged = waiting.popleft()
            yield earliest, *staged.result()
    finally:
        for pool in pools:
            pool.shutdown(cancel_futures=True)


def _decoders(slots: _Slots, n_workers: int, *, fork: bool) -> tuple[Executor, Any]:
    if not fork:
        return ThreadPoolExecutor(n_workers), slots.fill
    context = multiprocessing.get_context("fork")
    return ProcessPoolExecutor(n_workers, context, _start_worker, (slots,)), _fill_inherited
