"""Public random matrices that every site derives alike, in any library version."""

import hashlib
from functools import lru_cache

import numpy as np
from scipy.special import ndtri

from skghofl._base.errors import InputError, byte_size
from skghofl._base.types import FloatArray

_MAX_BYTES = 2**31


@lru_cache(maxsize=4)
def public_gaussian(purpose: str, seed: int, n_rows: int, n_columns: int) -> tuple[FloatArray, str]:
    """Entries from N(0, 1 / n_columns), and the hash of the bits that they come from.

    NumPy does not promise that a Generator's stream stays the same; SHAKE-128 is a standard.
    """
    if 8 * n_rows * n_columns > _MAX_BYTES:
        raise InputError(
            f"A {purpose} from {n_rows:,} to {n_columns:,} features is over the limit of "
            f"{byte_size(_MAX_BYTES)} for its matrix. Ask for fewer features."
        )
    stream = hashlib.shake_128(f"skghofl {purpose} {seed} {n_rows}x{n_columns}".encode())
    bits = stream.digest(4 * n_rows * n_columns)
    uniform = (np.frombuffer(bits, "<u4") + 0.5) / 2**32
    matrix = ndtri(uniform).reshape(n_rows, n_columns) / np.sqrt(n_columns)
    matrix.flags.writeable = False
    return matrix, hashlib.sha256(bits).hexdigest()[:32]
