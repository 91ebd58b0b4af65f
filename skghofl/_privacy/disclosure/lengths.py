"""Holding back an embedding that is far longer than the others.

It would be the leading direction of the covariance, and so could be read from an upload or a model.
"""

import heapq
from dataclasses import dataclass, field

import numpy as np

from skghofl._base.errors import counted, warn
from skghofl._base.types import FloatArray, IntArray

_FAR, _MOST_FAR = 3, 10  # times the mean length; more such rows are a group of their own
_LEAST_ROWS = 20


@dataclass
class Lengths:
    """Of the embeddings that were let through in one pass over a site's rows."""

    n_rows: int = 0
    total: float = 0
    longest: list[float] = field(default_factory=list)
    n_held_back: int = 0

    def within(self, embeddings: FloatArray, limit: float) -> IntArray:
        """Count these rows, and return the positions of those that may go on."""
        lengths = np.sqrt(np.einsum("ij,ij->i", embeddings, embeddings, dtype=float))
        near = np.flatnonzero(lengths <= limit)
        kept = lengths[near]
        self.absorb(Lengths(len(kept), kept.sum(), kept.tolist(), len(lengths) - len(kept)))
        return near

    def absorb(self, other: "Lengths") -> None:
        self.n_rows += other.n_rows
        self.total += other.total
        self.longest = heapq.nlargest(_MOST_FAR + 1, self.longest + other.longest)
        self.n_held_back += other.n_held_back

    @property
    def limit(self) -> float | None:
        """For another pass, if a few rows exceed it."""
        if self.n_rows < _LEAST_ROWS:
            return None
        limit = _FAR * self.total / self.n_rows
        return limit if 0 < sum(length > limit for length in self.longest) <= _MOST_FAR else None

    def report(self, name: str, limit: float) -> None:
        if self.n_held_back:
            warn(
                f"Held back {counted(self.n_held_back, 'row')} of {name} with a length of over "
                f"{limit:.4g}, where the rest have about {self.total / self.n_rows:.4g}. "
                "Such a row could be read from the covariance. Check the scale of its values."
            )
