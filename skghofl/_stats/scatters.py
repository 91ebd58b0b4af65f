"""Summing the scatters of points about their class means, without copying all the points."""

import numpy as np

from skghofl._base.types import FloatArray, IntArray

_BUFFER_ROWS = 2048  # enough for BLAS's full speed, and few enough to stay in the CPU's cache
_POOLED_ROWS = 3 * _BUFFER_ROWS  # a product also costs a pass over the scatter, so make fewer


class Scatters:
    """Points pass through one float64 buffer, a piece of a class at a time."""

    def __init__(self, level: str, n_classes: int, n_features: int, n_points: int) -> None:
        self._level = level
        shape = {"means": (0,), "full": (n_features, n_features)}.get(level, (n_features,))
        self.per_class = np.zeros((n_classes, *shape))
        self._pooled = np.zeros((n_features, n_features) if level == "pooled" else 0)
        n_rows = min(n_points, _POOLED_ROWS if level == "pooled" else _BUFFER_ROWS)
        self._buffer, self._filled = np.empty((n_rows, n_features)), 0
        self._last_class = -1

    def add_points(self, points: FloatArray, weights: FloatArray, codes: IntArray) -> FloatArray:
        """Add the scatter of each class's points, and return their means."""
        members = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
        means = np.empty((len(members), points.shape[1]))
        for c, rows in enumerate(members):
            means[c] = self._add_class(c, points, weights, rows)
        return means

    def pooled(self) -> FloatArray:
        if self._level == "pooled":
            waiting = self._buffer[: self._filled]
            self._pooled += waiting.T @ waiting
        self._filled = 0
        return self._pooled

    def _add_class(
        self, c: int, points: FloatArray, weights: FloatArray, rows: IntArray
    ) -> FloatArray:
        if len(rows) <= _BUFFER_ROWS:
            return self._add_piece(c, points[rows], weights[rows])
        # Chan's formula: the pieces' own scatters, and then that of their means.
        pieces = np.array_split(rows, -(-len(rows) // _BUFFER_ROWS))
        means = np.array([self._add_piece(c, points[piece], weights[piece]) for piece in pieces])
        totals = np.array([weights[piece].sum() for piece in pieces])
        return self._add_class(c, means, totals, np.arange(len(pieces)))

    def _add_piece(self, c: int, points: FloatArray, weights: FloatArray) -> FloatArray:
        if self._level != "pooled" or self._filled + len(points) > len(self._buffer):
            self.pooled()
        block = self._buffer[self._filled : self._filled + len(points)]
        self._filled += len(points)
        is_weighted = (weights != 1).any()
        if is_weighted or points.itemsize == 8:
            # Measuring from a member keeps a constant column exactly constant.
            anchor = points[0].astype(np.float64)
            np.subtract(points, anchor, out=block)
        else:  # float64 sums so few equal float32 values exactly, and a plain copy is quicker
            anchor = np.zeros(points.shape[1])
            block[:] = points
        shift = weights @ block / weights.sum()
        if self._level != "means":
            block -= shift
            if is_weighted:
                block *= np.sqrt(weights)[:, None]
            if self._level != "full":
                self.per_class[c] += np.einsum("ij,ij->j", block, block)
            elif c == self._last_class:
                self.per_class[c] += block.T @ block
            else:
                np.matmul(block.T, block, out=self.per_class[c])
        self._last_class = c
        return anchor + shift
