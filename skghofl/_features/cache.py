"""Embeddings on disk, one small file an input."""

import hashlib
import os
import secrets
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from skghofl._base.types import FloatArray, PathLike

_CLAIM_SECONDS = 30


class EmbeddingCache:
    """Rows keyed by the input's content, in a folder for each encoder.

    Processes can share it without locks: an entry appears whole, by renaming, and one that
    fails its CRC counts as absent. That also spares an fsync for every row. A process
    claims the rows that it is making, so that a grid search's workers share the work out.
    """

    def __init__(self, folder: PathLike, fingerprint: str, n_features: int) -> None:
        self._folder = (
            Path(folder).expanduser() / hashlib.sha256(fingerprint.encode()).hexdigest()[:24]
        )
        self._n_bytes = 4 * n_features

    def get(self, key: str) -> FloatArray | None:
        try:
            entry = self._path(key).read_bytes()
        except FileNotFoundError:
            return None
        row = entry[: self._n_bytes]
        whole = len(row) == self._n_bytes and entry == _with_crc(row)
        return np.frombuffer(row, "<f4") if whole else None

    def put(self, key: str, row: FloatArray) -> None:
        path = self._path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{secrets.token_hex(8)}.tmp")
        draft.write_bytes(_with_crc(row.astype("<f4").tobytes()))
        os.replace(draft, path)

    def claim(self, key: str) -> bool:
        """Announce that this process is making a row; False if another already is."""
        path = self._claim_path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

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


def _with_crc(row: bytes) -> bytes:
    return row + zlib.crc32(row).to_bytes(4, "little")
