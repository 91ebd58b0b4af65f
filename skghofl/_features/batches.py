"""Embedding batches of inputs: from the cache where possible, and else through the encoder."""

import hashlib
import os
import secrets
import threading
import time
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from skghofl._base.errors import InputError, setting
from skghofl._base.types import FloatArray, PathLike

T = TypeVar("T")
Tag = TypeVar("Tag")
Prepared = TypeVar("Prepared")
# A batch's tag, its rows, and by position the reason why any of them is missing.
Embedded = tuple[Tag, FloatArray, dict[int, str]]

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


class Remarks:
    """How many inputs of a run drew each remark, and the first that did."""

    def __init__(self) -> None:
        self.n_inputs = 0
        self.counts = Counter[str]()
        self.examples: dict[str, object] = {}

    def add(self, item: Input) -> None:
        self.n_inputs += 1
        for remark in item.remarks:
            self.counts[remark] += 1
            self.examples.setdefault(remark, item.value)


class EmbeddingCache:
    """Rows keyed by the input's content, in a folder for each encoder.

    Processes can share it without locks: an entry appears whole, by renaming, and one that
    fails its CRC counts as absent. That also spares an fsync for every row. A process
    claims the rows that it is making, so that a grid search's workers share the work out.
    """

    def __init__(self, folder: PathLike, fingerprint: str) -> None:
        name = hashlib.sha256(fingerprint.encode()).hexdigest()[:24]
        self._folder = Path(folder).expanduser() / name

    def fill(self, inputs: Iterable[Input]) -> list[Input]:
        """Give inputs their rows and remarks, and return those that are not in the cache."""
        missing = []
        for item in inputs:
            try:
                entry = self._path(item.key).read_bytes()
            except FileNotFoundError:
                entry = b""
            body = entry[:-4]
            if len(body) < item.row.nbytes or entry != _with_crc(body):
                missing.append(item)
            else:
                item.row[:] = np.frombuffer(body, "<f4", len(item.row))
                item.remarks.update(body[item.row.nbytes :].decode().split())
        return missing

    def put(self, key: str, row: FloatArray, remarks: Iterable[str]) -> None:
        path = self._path(key)
        draft = path.with_suffix(f".{secrets.token_hex(8)}.tmp")
        with self._writing(path):
            try:
                body = row.astype("<f4").tobytes() + " ".join(remarks).encode()
                draft.write_bytes(_with_crc(body))
                os.replace(draft, path)
            finally:
                draft.unlink(missing_ok=True)

    def claim(self, key: str) -> bool:
        """Announce that this process is making a row; False if another already is."""
        path = self._claim_path(key)
        with self._writing(path):
            try:
                path.touch(exist_ok=False)
            except FileExistsError:
                return False
        return True

    @contextmanager
    def _writing(self, path: Path) -> Iterator[None]:
        """Make the path's folder. A failed write names no file, so name the cache."""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            cure = f"Make room for the cache there, or give another {setting('cache')}"
            raise OSError(
                error.errno, f"{error.strerror}. {cure}", str(self._folder.parent)
            ) from error

    def release(self, key: str) -> None:
        self._claim_path(key).unlink(missing_ok=True)

    def wait(self, keys: Iterable[str]) -> None:
        """Wait until others' claims are gone, or so old that their process has probably died."""
        deadline = time.monotonic() + _CLAIM_SECONDS  # a shared disk may keep another clock
        for key in keys:
            with suppress(FileNotFoundError):
                while time.monotonic() < deadline:
                    if time.time() - self._claim_path(key).stat().st_mtime > _CLAIM_SECONDS:
                        break
                    time.sleep(0.02)
                self.release(key)

    def _claim_path(self, key: str) -> Path:
        return self._path(key).with_suffix(".claim")

    def _path(self, key: str) -> Path:
        return self._folder / key[:2] / key[2:]


def _with_crc(body: bytes) -> bytes:
    return body + zlib.crc32(body).to_bytes(4, "little")


@dataclass
class EmbeddingRun(Generic[Prepared]):
    """Embeds batches in order. It uses threads, as workers of joblib and Dask may not fork."""

    content_key: Callable[[object], str]
    prepare: Callable[[Input], Prepared]
    forward: Callable[[Sequence[Prepared]], FloatArray]
    n_features: int
    n_threads: int
    cache: EmbeddingCache | None
    remarks: Remarks = field(default_factory=Remarks, init=False)

    def __post_init__(self) -> None:
        self._device_lock = threading.Lock()  # MPS takes work from one thread at a time

    def in_turn(self, batches: Iterable[tuple[Tag, Iterable[object]]]) -> Iterator[Embedded[Tag]]:
        """For a CPU, where decoding ahead would only take cores from the network."""
        for tag, values in batches:
            yield self._finished(tag, *self._embed(values))

    def ahead(self, batches: Iterable[tuple[Tag, Iterable[object]]]) -> Iterator[Embedded[Tag]]:
        """For a GPU, which embeds one batch while the next is decoded.

        At most two batches are decoded at any time. The caller's thread alone reads the inputs, so
        a data set need not be safe for threads.
        """
        waiting: deque[tuple[Tag, Future[tuple[FloatArray, list[Input]]]]] = deque()
        workers = ThreadPoolExecutor(2)
        try:
            for tag, batch in batches:
                values = list(batch)
                waiting.append((tag, workers.submit(copy_context().run, self._embed, values)))
                while len(waiting) > _batches_ahead(values):
                    tag, work = waiting.popleft()
                    yield self._finished(tag, *work.result())
            for tag, work in waiting:
                yield self._finished(tag, *work.result())
        finally:
            workers.shutdown(cancel_futures=True)

    def _finished(self, tag: Tag, rows: FloatArray, inputs: list[Input]) -> Embedded[Tag]:
        problems = {}
        for position, item in enumerate(inputs):
            if item.problem is None:
                self.remarks.add(item)
            else:
                problems[position] = item.problem
        return tag, rows, problems

    def _embed(self, batch: Iterable[object]) -> tuple[FloatArray, list[Input]]:
        values = list(batch)
        rows = np.full((len(values), self.n_features), np.nan, dtype=np.float32)
        inputs = [Input(value, row) for value, row in zip(values, rows, strict=True)]
        if self.cache is None:
            self._compute(inputs)
        else:
            self._through_cache(self.cache, inputs)
        return rows, inputs

    def _through_cache(self, cache: EmbeddingCache, inputs: list[Input]) -> None:
        for item, key in self._in_threads(lambda item: self.content_key(item.value), inputs):
            item.key = key
        claimed: list[Input] = []
        left_to_others: list[Input] = []
        try:
            for item in cache.fill(item for item in inputs if item.problem is None):
                (claimed if cache.claim(item.key) else left_to_others).append(item)
            self._compute(cache.fill(claimed))  # some were finished in the meantime
        finally:
            for item in claimed:
                cache.release(item.key)
        cache.wait(item.key for item in left_to_others)
        self._compute(cache.fill(left_to_others))

    def _compute(self, inputs: list[Input]) -> None:
        if not (ready := self._in_threads(self.prepare, inputs)):
            return
        with self._device_lock:
            rows = self.forward([prepared for _, prepared in ready])
        for (item, _), row in zip(ready, rows, strict=True):
            item.row[:] = row
            if not np.isfinite(row).all():
                item.problem = "the encoder gives NaN or infinity for it, even in float32"
            elif self.cache is not None:
                self.cache.put(item.key, row, item.remarks)

    def _in_threads(self, work: Callable[[Input], T], inputs: list[Input]) -> list[tuple[Input, T]]:
        """Pair the inputs with their results. One that fails is left out, and keeps the reason."""
        with ThreadPoolExecutor(self.n_threads) as threads:
            tasks = [threads.submit(copy_context().run, work, item) for item in inputs]
        results = []
        for item, task in zip(inputs, tasks, strict=True):
            try:
                results.append((item, task.result()))
            except InputError as reason:
                item.problem = str(reason)
        return results


def _batches_ahead(values: Sequence[object]) -> int:
    """Paths and texts are small, but a data set's images may take megabytes each."""
    is_small = values and all(isinstance(value, str | os.PathLike) for value in values)
    return 2 + _PATHS_AHEAD // len(values) if is_small else 2
