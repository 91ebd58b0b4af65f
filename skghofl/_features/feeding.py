"""Batches of inputs on their way to an encoder: the threads that feed it, and the cache of rows.

They are threads and not processes, as workers of joblib and Dask may not fork.
"""

import hashlib
import os
import secrets
import time
import zlib
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np

from skghofl._base.errors import InputError, setting
from skghofl._base.types import FloatArray, PathLike

T = TypeVar("T")
Tag = TypeVar("Tag")
Batches = Iterable[tuple[Tag, Iterable[object]]]

_CLAIM_SECONDS = 30
_PATHS_AHEAD = 2048  # enough for a GPU to go on while the caller updates the statistics


@dataclass
class Input:
    """One image or text on its way through a batch."""

    value: object
    row: FloatArray  # a view of the batch's rows, which stays NaN if there is a problem
    remarks: set[str] = field(default_factory=set)  # noted as it is prepared
    key: str = ""  # in the cache
    problem: str | None = None


@dataclass
class Remarks:
    """How many inputs of a run drew each remark, and the first that did."""

    n_inputs: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, object] = field(default_factory=dict)

    def add(self, inputs: Iterable[Input]) -> None:
        for item in inputs:
            self.n_inputs += 1
            self.counts.update(item.remarks)
            for remark in item.remarks:
                self.examples.setdefault(remark, item.value)


def in_turn(embed: Callable[[list[object]], T], batches: Batches[Tag]) -> Generator[tuple[Tag, T]]:
    """For a CPU, where decoding ahead would only take cores from the network."""
    for tag, batch in batches:
        yield tag, embed(list(batch))


def ahead(embed: Callable[[list[object]], T], batches: Batches[Tag]) -> Generator[tuple[Tag, T]]:
    """For a GPU, which embeds one batch while the next is decoded.

    At most two batches are decoded at any time. The caller's thread alone reads the inputs, so
    a data set need not be safe for threads.
    """
    waiting: deque[tuple[Tag, Future[T]]] = deque()
    workers = ThreadPoolExecutor(2)
    try:
        for tag, batch in batches:
            values = list(batch)
            waiting.append((tag, workers.submit(copy_context().run, embed, values)))
            # Paths and texts are small, but a data set's images may take megabytes each.
            is_small = values and all(isinstance(value, str | os.PathLike) for value in values)
            n_ahead = 2 + _PATHS_AHEAD // len(values) if is_small else 2
            while len(waiting) > n_ahead:
                tag, work = waiting.popleft()
                yield tag, work.result()
        for tag, work in waiting:
            yield tag, work.result()
    finally:
        workers.shutdown(cancel_futures=True)


def in_threads(
    work: Callable[[Input], T], inputs: list[Input], n_threads: int
) -> list[tuple[Input, T]]:
    """Pair the inputs with their results. One that fails is left out, and keeps the reason."""
    with ThreadPoolExecutor(n_threads) as threads:
        tasks = [threads.submit(copy_context().run, work, item) for item in inputs]
    results = []
    for item, task in zip(inputs, tasks, strict=True):
        try:
            results.append((item, task.result()))
        except InputError as reason:
            item.problem = str(reason)
    return results


class EmbeddingCache:
    """Rows keyed by the input's content, in a folder for each encoder.

    Processes can share it without locks: an entry appears whole, by renaming, and one that
    fails its CRC counts as absent. That also spares an fsync for every row. A process
    claims the rows that it is making, so that a grid search's workers share the work out.
    """

    def __init__(self, folder: PathLike, fingerprint: str) -> None:
        name = hashlib.sha256(fingerprint.encode()).hexdigest()[:24]
        self._folder = Path(folder).expanduser() / name

    def fill(self, keyed: list[tuple[Input, str]], compute: Callable[[list[Input]], None]) -> None:
        """Give the inputs their rows and remarks, and compute those that no process has."""
        claimed: list[Input] = []
        left_to_others: list[Input] = []
        try:
            for item, key in keyed:
                item.key = key
                if not self._read(item):
                    (claimed if self._claim(item) else left_to_others).append(item)
            self._compute_missing(claimed, compute)  # some were finished in the meantime
        finally:
            for item in claimed:
                self._path(item, ".claim").unlink(missing_ok=True)
        for item in left_to_others:
            _outwait(self._path(item, ".claim"))
        self._compute_missing(left_to_others, compute)

    def _compute_missing(self, inputs: list[Input], compute: Callable[[list[Input]], None]) -> None:
        missing = [item for item in inputs if not self._read(item)]
        compute(missing)
        for item in missing:
            if item.problem is None:
                self._write(item)

    def _read(self, item: Input) -> bool:
        try:
            entry = self._path(item).read_bytes()
        except FileNotFoundError:
            return False
        body = entry[:-4]
        if len(body) < item.row.nbytes or entry != _with_crc(body):
            return False
        item.row[:] = np.frombuffer(body, "<f4", len(item.row))
        item.remarks.update(body[item.row.nbytes :].decode().split())
        return True

    def _write(self, item: Input) -> None:
        draft = self._path(item, f".{secrets.token_hex(8)}.tmp")
        body = item.row.astype("<f4").tobytes() + " ".join(item.remarks).encode()
        try:
            draft.write_bytes(_with_crc(body))
            os.replace(draft, self._path(item))
        except OSError as error:
            raise self._unwritable(error) from error
        finally:
            draft.unlink(missing_ok=True)

    def _claim(self, item: Input) -> bool:
        """Announce that this process is making a row; False if another already is."""
        claim = self._path(item, ".claim")
        try:
            claim.parent.mkdir(parents=True, exist_ok=True)
            claim.touch(exist_ok=False)
        except FileExistsError:
            return False
        except OSError as error:
            raise self._unwritable(error) from error
        return True

    def _unwritable(self, error: OSError) -> OSError:
        """A failed write names no file, so name the cache."""
        cure = f"Make room for the cache there, or give another {setting('cache')}"
        return OSError(error.errno, f"{error.strerror}. {cure}", str(self._folder.parent))

    def _path(self, item: Input, suffix: str = "") -> Path:
        return self._folder / item.key[:2] / (item.key[2:] + suffix)


def _outwait(claim: Path) -> None:
    """Wait until another's claim is gone, or so old that its process has probably died."""
    with suppress(FileNotFoundError):
        # A shared disk's clock may run ahead, so a claim can lie in the future.
        while abs(time.time() - claim.stat().st_mtime) < _CLAIM_SECONDS:
            time.sleep(0.02)
        claim.unlink()


def _with_crc(body: bytes) -> bytes:
    return body + zlib.crc32(body).to_bytes(4, "little")
