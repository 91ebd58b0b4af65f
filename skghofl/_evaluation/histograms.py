"""Histograms of scores, and the AUROC from them. The bins are part of the file format.

A label's *positives* are the rows that have it, and its *negatives* are the others. A table of
histograms has a line for each label's negatives, and then a line for each label's positives.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils import gen_batches

from skghofl._base.types import BoolArray, FloatArray, IntArray

N_BINS = 4096
BLOCK_VALUES = 2**19  # of an array of rows by labels, to work on at once


class Scale(NamedTuple):
    """Bins are even in asinh(gain · value), so their width is a fixed share of a large value."""

    gain: float
    reach: float

    def bins(self, values: FloatArray) -> IntArray:
        places = (np.arcsinh(self.gain * values) / self.reach + 1) * (N_BINS / 2)
        return np.clip(places, 0, N_BINS - 1).astype(np.uint16)

    @property
    def edges(self) -> FloatArray:
        """The least value of each bin, and the end of the last."""
        return np.sinh((2 * np.arange(N_BINS + 1) / N_BINS - 1) * self.reach) / self.gain


LOG_ODDS, ANY_SCALE = Scale(1.0, 7.5), Scale(1e3, 24.0)


def count_cells(
    weights: FloatArray, lines: IntArray, columns: IntArray, shape: tuple[int, int]
) -> sparse.csr_array:
    size = shape[0] * shape[1]
    if size > 16 * len(weights):
        return sparse.csr_array((weights, (lines, columns)), shape)
    # With so many rows, counting in a full table is quicker than sorting them.
    return sparse.csr_array(np.bincount(lines * shape[1] + columns, weights, size).reshape(shape))


def histograms(bins: IntArray, is_positive: BoolArray, weights: FloatArray) -> sparse.csr_array:
    """From arrays of (rows, labels)."""
    tables = []
    for is_counted in (~is_positive, is_positive):
        for block in gen_batches(bins.shape[1], max(BLOCK_VALUES // len(bins), 1)):
            rows, labels = np.nonzero(is_counted[:, block])
            shape = block.stop - block.start, N_BINS
            tables.append(count_cells(weights[rows], labels, bins[:, block][rows, labels], shape))
    return sparse.vstack(tables, format="csr")


def histograms_of(table: sparse.csr_array, column: int) -> FloatArray:
    """One label's negatives and positives, as (2, N_BINS)."""
    return table[[column, table.shape[0] // 2 + column]].toarray()


def placements(negatives: FloatArray, positives: FloatArray) -> tuple[FloatArray, FloatArray]:
    """The AUROC, and how far a negative and a positive in each bin lie from it (DeLong).

    A positive's placement is the share of negatives under it, and a negative's the share of
    positives over it. Ties count half. The mean placement of either kind is the AUROC.
    """
    negatives, positives = (h / h.sum(-1, keepdims=True) for h in (negatives, positives))
    of_negatives = 1 - positives.cumsum(-1) + positives / 2
    of_positives = negatives.cumsum(-1) - negatives / 2
    auroc = (positives * of_positives).sum(-1)
    return auroc, np.array([of_negatives, of_positives]) - auroc[..., None]


def delong(negatives: FloatArray, positives: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Each label's AUROC, and its variance for independent rows."""
    counts, (auroc, gaps) = np.array([negatives, positives]), placements(negatives, positives)
    sizes = counts.sum(-1)
    variance = ((counts * gaps**2).sum(-1) / sizes / np.maximum(sizes - 1, 1)).sum(0)
    # With no overlap at all that variance is zero; allow for one row that might have had some.
    return auroc, np.maximum(variance, (0.5 / (sizes.min(0) + 1)) ** 2)


def influence_values(
    bins: IntArray, is_positive: BoolArray, weights: FloatArray
) -> tuple[FloatArray, float]:
    """How far each row moves one label's AUROC at this site, and the label's balance there.

    The balance is the share of positives times that of negatives. The influence values are
    multiplied by it, so that a lopsided site gets little say.
    """
    side = is_positive.astype(int)
    counts = np.bincount(side * N_BINS + bins, weights, 2 * N_BINS).reshape(2, N_BINS)
    shares = counts.sum(1) / counts.sum()
    if not shares.all():
        return np.zeros(len(bins)), 0.0
    return placements(*counts)[1][side, bins] * shares[1 - side], float(shares.prod())
