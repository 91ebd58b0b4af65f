"""Histograms of scores, with the AUROC, and of confidences at every temperature.

A label's *positives* are the rows that have it, and its *negatives* are the others. A table of
histograms has a line for each label's negatives, and then a line for each label's positives. The
bins and the temperatures are part of the file format.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils import gen_batches

from skghofl._base.types import BoolArray, FloatArray, IntArray
from skghofl._evaluation.record import Array

N_BINS = 4096
BLOCK_VALUES = 2**19  # of an array of rows by labels, to work on at once
_STEPS = 8  # from one temperature to its double
TEMPERATURES = 2.0 ** (np.arange(-24, 81) / _STEPS)  # as multiples of the model's own
AS_IT_IS = 24  # the position of 1 among them
N_CONFIDENCES = 15
_CACHED_VALUES = 2**16
_LEAST_OFFSET = -300.0  # below the greatest; a smaller prior's square would underflow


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


def calibration_sums(
    evidence: FloatArray, offsets: FloatArray, truth: IntArray, weights: FloatArray
) -> dict[str, Array]:
    """Those arrays of `ClassTask.layout` that have a temperature for an axis."""
    confidence, hits, brier = _at_temperatures(evidence, offsets, truth)
    bins = np.minimum((confidence * N_CONFIDENCES).astype(int), N_CONFIDENCES - 1)
    bins += N_CONFIDENCES * np.arange(len(bins))[:, None]
    values = np.tile(weights, len(bins)), weights * confidence, weights * hits
    sums = [np.bincount(bins.ravel(), each.ravel(), len(bins) * N_CONFIDENCES) for each in values]
    return {"calibration": np.reshape(sums, (3, -1, N_CONFIDENCES)), "brier": brier @ weights}


def calibration_errors(calibration: FloatArray) -> FloatArray:
    """The expected calibration error at each temperature; NaN with no probabilities."""
    rows, confidence, hits = calibration
    with np.errstate(invalid="ignore"):
        return np.abs(confidence - hits).sum(1) / rows.sum(1)


def _at_temperatures(
    evidence: FloatArray, offsets: FloatArray, truth: IntArray
) -> tuple[FloatArray, BoolArray, FloatArray]:
    """The confidence, whether it is right, and the Brier score, each as (temperatures, rows).

    The chances are softmax(evidence / temperature + offsets), with one offset a class.
    """
    is_possible, is_known = offsets > -np.inf, truth < len(offsets)
    evidence = np.where(is_possible, evidence, -np.inf)
    evidence -= evidence.max(1, keepdims=True)
    priors = np.exp(np.maximum(offsets - offsets.max(), _LEAST_OFFSET))
    priors *= 1 - 1e-15 * np.arange(len(priors))  # so that the first of tied classes wins
    truth = np.where(is_known, truth, 0)

    # Of each class's term, prior · exp(evidence / temperature): the sum, the sum of the squares,
    # the greatest, and that of the true class.
    totals, squares, best, true = np.empty((4, len(TEMPERATURES), len(truth)))
    for block in gen_batches(len(truth), max(_CACHED_VALUES // len(priors), 1)):
        # NumPy is quickest where the longer axis is the contiguous one.
        n_rows = block.stop - block.start
        by_class = np.array(evidence[block].T, order="C" if n_rows > len(priors) else "F")
        at_truth = truth[block], np.arange(n_rows)
        # Halving a temperature squares the exponentials, so only the highest few need computing.
        for highest in range(len(TEMPERATURES) - _STEPS, len(TEMPERATURES)):
            powers = np.exp(by_class / TEMPERATURES[highest])
            for step in range(highest, -1, -_STEPS):
                terms = priors[:, None] * powers
                best[step, block], true[step, block] = terms.max(0), terms[at_truth]
                totals[step, block] = priors @ powers
                squares[step, block] = priors**2 @ np.square(powers, out=powers)
    true *= is_known
    brier = squares / totals**2 - 2 * true / totals + is_known
    return np.minimum(best / totals, 1), true == best, np.maximum(brier, 0)
