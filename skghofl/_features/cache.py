"""Embeddings on disk, one small file an input."""

import hashlib
import os
import secrets
import zlib
from pathlib import Path

import numpy as np

from skghofl._base.types import FloatArray, PathLike


class EmbeddingCache:
    """Rows keyed by the input's content, in a folder for each encoder.

    Processes can share it without locks: an entry appears whole, by renaming, and one that
    fails its CRC counts as absent. That also spares an fsync for every row.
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

    def _path(self, key: str) -> Path:
        return self._folder / key[:2] / key[2:]


def _with_crc(row: bytes) -> bytes:
    return row + zlib.crc32(row).to_bytes(4, "little")
