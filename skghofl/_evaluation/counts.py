"""What one model did on some rows, as counts that add. The bins are part of the file format."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.special import logit, softmax
from sklearn.utils import gen_batches

from skghofl._base.types import AnyArray, FloatArray, IntArray, State
from skghofl._evaluation.temperatures import TEMPERATURES, at_temperatures
from skghofl._io.container import stored_array

N_BINS = 4096
N_CONFIDENCES = 15
OWN_TEMPERATURE = 24  # the position of 1 among the temperatures
_BLOCK_ROWS = 2048  # each has a few numbers at every temperature
# Bins are even in asinh(gain · value), so their width is a fixed share of a large value.
_LOG_ODDS, _ANY_SCALE = (1.0, 7.5), (1e3, 24.0)


def _binned(values: FloatArray, gain: float, reach: float) -> IntArray:
    places = (np.arcsinh(gain * values) / reach + 1) * (N_BINS / 2)
    return np.clip(places, 0, N_BINS - 1).astype(np.int64)


def _edge(bin_: Any, gain: float, reach: float) -> Any:
    return np.sinh((2 * bin_ / N_BINS - 1) * reach) / gain


def typicality_edge(bin_: int) -> float:
    """The least value that falls in this bin of `Counts.typicality`."""
    return float(_edge(bin_, *_ANY_SCALE))


def score_bins(scores: FloatArray, *, probabilistic: bool) -> IntArray:
    if probabilistic:
        return _binned(logit(softmax(scores, axis=1)), *_LOG_ODDS)
    return _binned(_leads(scores), *_ANY_SCALE)


def log_odds_bins(log_odds: FloatArray) -> IntArray:
    """Those that are positive, and no others, fall in the upper half."""
    bins = _binned(log_odds, *_LOG_ODDS)
    return np.where(log_odds > 0, bins, np.minimum(bins, N_BINS // 2 - 1))


def score_edge(bin_: Any, *, probabilistic: bool) -> Any:
    """The least log-odds, or else lead, that falls in this bin of `Counts.scores`."""
    return _edge(bin_, *(_LOG_ODDS if probabilistic else _ANY_SCALE))


def placements(others: FloatArray, own: FloatArray) -> tuple[Any, FloatArray, FloatArray]:
    """From histograms of shares: the AUROC, the others under each bin, and the own over it."""
    beaten, beating = others.cumsum(-1) - others / 2, 1 - own.cumsum(-1) + own / 2
    return (own * beaten).sum(-1), beaten, beating


def table_state(table: Any) -> State:
    table = sparse.coo_array(table)
    return {"cells": table.row.astype(np.int64) * table.shape[1] + table.col, "counts": table.data}


def stored_table(state: State, *shape: int) -> Any:
    counts = stored_array(state, "counts", len(state["cells"]))
    return sparse.csr_array((counts, np.unravel_index(state["cells"], shape)), shape)


@dataclass(frozen=True, eq=False)
class Counts:
    """The truth C, past the last class, stands for any class that the model lacks."""

    outcomes: Any  # sparse (C + 1, C): truth by prediction
    scores: Any  # sparse (2C, N_BINS): a class's score in other rows, and then in its own
    typicality: Any  # sparse (2, N_BINS): rows of known classes, and then the rest
    calibration: FloatArray  # (3, temperatures, confidences): rows, confidence and hits; or zeros
    brier: FloatArray  # (temperatures,), the sums of the rows' Brier scores; or zeros

    @classmethod
    def of(
        cls,
        evidence: FloatArray,
        offsets: FloatArray,
        typicality: FloatArray,
        truth: IntArray,
        weights: FloatArray,
        *,
        probabilistic: bool,
        predictions: IntArray | None = None,  # by default, the highest scores
        bins: AnyArray | None = None,  # by default, those of the scores
    ) -> Self:
        """A row's scores are its evidence, which a temperature would divide, plus the offsets."""
        scores, n_classes = evidence + offsets, evidence.shape[1]
        is_own = truth[:, None] == np.arange(n_classes)
        calibration = np.zeros((3, len(TEMPERATURES), N_CONFIDENCES))
        brier = np.zeros(len(TEMPERATURES))
        bins = score_bins(scores, probabilistic=probabilistic) if bins is None else bins
        predictions = scores.argmax(1) if predictions is None else predictions
        if probabilistic:
            for rows in sharing_offsets(offsets):
                confidence, hits, briers = at_temperatures(
                    evidence[rows], offsets[rows[0]], truth[rows]
                )
                calibration += _reliability(confidence, hits, weights[rows])
                brier += briers @ weights[rows]
        lines = np.arange(n_classes) + np.where(is_own, n_classes, 0)
        typical = _binned(typicality, *_ANY_SCALE)
        return cls(
            _tally(weights, truth, predictions, (n_classes + 1, n_classes)),
            _tally(
                np.repeat(weights, n_classes), lines.ravel(), bins.ravel(), (2 * n_classes, N_BINS)
            ),
            _tally(weights, truth // n_classes, typical, (2, N_BINS)),
            calibration,
            brier,
        )

    @property
    def confusion(self) -> FloatArray:
        """Made anew each time, as one for each site would take the classes squared."""
        return self.outcomes.toarray()

    def __add__(self, other: Self) -> Self:
        return type(self)(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))

    def to_state(self) -> State:
        state: State = {"calibration": self.calibration, "brier": self.brier}
        stored = {
            "confusion": self.outcomes,
            "scores": self.scores,
            "familiarity": self.typicality,
        }
        return state | {name: table_state(counts) for name, counts in stored.items()}

    @classmethod
    def from_state(cls, state: State, n_classes: int) -> Self:
        is_noised = "tallies" in state.get("cover", ())

        def table(name: str, *shape: int) -> Any:
            counts = stored_table(state[name], *shape)
            if not (counts.sum() > 0 or is_noised) or counts.min() < 0:
                raise ValueError(f"{name} should be counts")
            return counts

        return cls(
            table("confusion", n_classes + 1, n_classes),
            table("scores", 2 * n_classes, N_BINS),
            table("familiarity", 2, N_BINS),
            stored_array(state, "calibration", 3, len(TEMPERATURES), N_CONFIDENCES),
            stored_array(state, "brier", len(TEMPERATURES)),
        )


def _tally(weights: FloatArray, rows: IntArray, columns: IntArray, shape: tuple[int, int]) -> Any:
    size = shape[0] * shape[1]
    if size > 16 * len(weights):
        table = sparse.csr_array((weights, (rows, columns)), shape)
        table.eliminate_zeros()
        return table
    # With so many entries, counting in a full table is quicker than sorting them.
    return sparse.csr_array(np.bincount(rows * shape[1] + columns, weights, size).reshape(shape))


def sharing_offsets(offsets: FloatArray) -> Iterator[IntArray]:
    """Blocks of rows with the same offsets. Only a personalized head has several."""
    rest = np.arange(len(offsets))
    while len(rest):
        is_alike = (offsets[rest] == offsets[rest[0]]).all(1)
        alike, rest = rest[is_alike], rest[~is_alike]
        yield from (alike[block] for block in gen_batches(len(alike), _BLOCK_ROWS))


def _leads(scores: FloatArray) -> FloatArray:
    """Each class's score less the best of the others'."""
    ranked = np.sort(np.c_[scores, scores.min(1)], axis=1)
    return scores - np.where(scores == ranked[:, -1:], ranked[:, -2:-1], ranked[:, -1:])


def _reliability(confidence: FloatArray, hits: FloatArray, weights: FloatArray) -> FloatArray:
    bins = np.minimum((confidence * N_CONFIDENCES).astype(int), N_CONFIDENCES - 1)
    bins += N_CONFIDENCES * np.arange(len(bins))[:, None]
    values = (np.tile(weights, len(bins)), weights * confidence, weights * hits)
    sums = [np.bincount(bins.ravel(), own.ravel(), len(bins) * N_CONFIDENCES) for own in values]
    return np.reshape(sums, (3, len(bins), N_CONFIDENCES))
