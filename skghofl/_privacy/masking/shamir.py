"""Shamir's secret sharing (1979), which `cryptography` lacks."""

import math
import secrets
from collections.abc import Mapping, Sequence

PRIME = 2**128 - 159
BYTES = 16


def split(secret: int, needed: int, n_shares: int) -> list[int]:
    """A random polynomial's values at 1, 2, and so on. Fewer than are needed tell nothing."""
    coefficients = [*(secrets.randbelow(PRIME) for _ in range(needed - 1)), secret]

    def at(x: int) -> int:
        value = 0
        for coefficient in coefficients:
            value = (value * x + coefficient) % PRIME
        return value

    return [at(x) for x in range(1, n_shares + 1)]


def combine(shares: Mapping[int, Sequence[int]]) -> list[int]:
    """Several secrets, from each holder's shares of them, by the holder's position from 0."""
    points = [position + 1 for position in shares]
    weights = [
        math.prod(z * pow(z - x, -1, PRIME) for z in points if z != x) % PRIME for x in points
    ]
    return [
        sum(weight * share for weight, share in zip(weights, of_secret, strict=True)) % PRIME
        for of_secret in zip(*shares.values(), strict=True)
    ]


def to_bytes(numbers: Sequence[int]) -> bytes:
    return b"".join(number.to_bytes(BYTES, "little") for number in numbers)


def from_bytes(raw: bytes) -> list[int]:
    return [int.from_bytes(raw[at : at + BYTES], "little") for at in range(0, len(raw), BYTES)]
