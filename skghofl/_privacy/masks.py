"""Whole numbers modulo 2**192, and the pairwise masks of Bonawitz et al. (2017)."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from skghofl._base.errors import InputError
from skghofl._base.types import AnyArray
from skghofl._privacy.keys import Key, parse_public_key

WORDS = 6  # of 32 bits in a number, the lowest first
_BYTES = 4 * WORDS


def to_words(numbers: AnyArray) -> AnyArray:
    raw = b"".join(n.to_bytes(_BYTES, "little", signed=True) for n in numbers.ravel().tolist())
    return np.frombuffer(raw, "<u4").reshape(-1, WORDS)


def from_words(words: AnyArray) -> AnyArray:
    chunks = np.ascontiguousarray(words, "<u4").view(f"V{_BYTES}").ravel().tolist()
    return np.array([int.from_bytes(c, "little", signed=True) for c in chunks], dtype=object)


def ring_sum(terms: Iterable[tuple[int, AnyArray]]) -> AnyArray:
    """Add numbers that are given in words, each with its sign."""
    total = np.asarray(sum(sign * words.astype(np.int64) for sign, words in terms))
    for word in range(WORDS - 1):
        total[:, word + 1] += total[:, word] >> 32
    return total.astype("<u4")


@dataclass(frozen=True)
class Round:
    """All that the masks are bound to."""

    study: str  # its name and fingerprint
    number: int
    roster: Mapping[str, str]  # each site's public key

    @cached_property
    def binding(self) -> str:
        facts = ["skghofl secure sum 1", self.study, self.number, sorted(self.roster.items())]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


class Masks:
    """Of each pair of sites, one adds their shared stream and the other subtracts it."""

    def __init__(self, round_: Round, client: str, key: Key) -> None:
        self._streams = []
        for other, public in round_.roster.items():
            if other == client:
                continue
            try:
                secret = key.private.exchange(parse_public_key(public))
            except ValueError:
                raise InputError(
                    f"The public key of {other!r} is unsafe. Ask for a new one."
                ) from None
            purpose = json.dumps([round_.binding, *sorted([client, other])]).encode()
            stream_key = HKDF(hashes.SHA256(), 32, salt=None, info=purpose).derive(secret)
            self._streams.append((1 if client < other else -1, stream_key))

    def apply(self, words: AnyArray, segment: int) -> AnyArray:
        nonce = bytes(4) + segment.to_bytes(12, "little")  # the block counter comes first

        def stream(key: bytes) -> AnyArray:
            cipher = Cipher(algorithms.ChaCha20(key, nonce), mode=None).encryptor()
            return np.frombuffer(cipher.update(bytes(words.nbytes)), "<u4").reshape(words.shape)

        masks = ((sign, stream(key)) for sign, key in self._streams)
        return ring_sum([(1, words), (1, ring_sum(masks))])
