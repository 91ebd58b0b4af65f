"""A model's temperature, operating point and threshold for rejecting, from its evaluation."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter1d

from skghofl._base.errors import InputError, by_caller, counted, listing, setting, warn
from skghofl._base.labels import as_name
from skghofl._base.params import check_number, check_positive
from skghofl._base.types import FloatArray
from skghofl._evaluation.entries import Entry, require_exact
from skghofl._evaluation.histograms import (
    ANY_SCALE,
    AS_IT_IS,
    LOG_ODDS,
    TEMPERATURES,
    calibration_errors,
    histograms_of,
)
from skghofl._evaluation.intervals import OUTCOME_SHARES, Scores, wilson
from skghofl._evaluation.record import total
from skghofl._evaluation.tasks.class_scores import Aurocs
from skghofl._heads.fitted import FittedHead, OperatingPoint

Rates = Mapping[Hashable, float]

_LEAST_ROWS = 100  # below which a temperature or a threshold is mostly chance
_LEAST_RATE_ROWS = 20  # and a sensitivity or a specificity
_NOTABLE_EXCESS = 0.02  # over a target rate
_SURE, _RULED_OUT = 36.0, -700.0  # log-odds past which a probability is 1, or 0, in float64
_HAIR = 1e-9  # so that a lead on a bin's very edge is over the threshold, as it was counted


class TargetRate(NamedTuple):
    """A sensitivity or a specificity that the user wants of one class."""

    score: str
    label: str
    share: float

    @classmethod
    def of(cls, sensitivity: Rates | None, specificity: Rates | None) -> Self | None:
        if sensitivity is None and specificity is None:
            return None
        rates = specificity if sensitivity is None else sensitivity
        is_both = sensitivity is not None and specificity is not None
        if is_both or not isinstance(rates, Mapping) or len(rates) != 1:
            form = by_caller(python="{class: share}", command="CLASS=SHARE")
            raise InputError(
                f"A model has one operating point. Give {setting('sensitivity')} or "
                f"{setting('specificity')}, as {form} for one class."
            )
        score, ((label, share),) = "sensitivity" if sensitivity else "specificity", rates.items()
        if share != 1:
            check_positive(f"The {score}", share, 1)
        return cls(score, as_name(label), float(share))


class Calibration:
    """What the sites counted of one head."""

    def __init__(self, entries: Sequence[Entry], head: FittedHead) -> None:
        head.check_classes()
        head_id = head.id  # a hash of all its numbers
        if not (found := [entry for entry in entries if entry.model.id == head_id]):
            raise InputError(
                f"The sites evaluated {listing(dict.fromkeys(e.model.name for e in entries))}, but "
                "not this very model. Give the one that they had, or have them evaluate this one."
            )
        require_exact(found, "Calibration")
        self._head, self._record = head, total(entry.record for entry in found)
        self._edges = (LOG_ODDS if head.probabilistic else ANY_SCALE).edges
        self.n_rows = self._record.table("confusion").sum()

    def apply(self, reject_rate: float, rate: TargetRate | None) -> None:
        """Set what was found on the head's estimator."""
        check_number("reject_rate", reject_rate, 0, 0.5)
        head, point = self._head, self._head.operating_point
        if (n_known := self._record.table("confusion")[:-1].sum()) == 0:
            raise InputError("No evaluated row is of a class that the model has. Check the labels.")
        if n_known < _LEAST_ROWS:
            warn(f"With only {n_known:g} rows, the temperature and the threshold are rough.")
        if rate is not None:
            point = self._operating_point(rate)
        # Only then do log-odds keep their order at any temperature, so a threshold can follow.
        keeps_order = not head.personal_offsets and np.isfinite(head.offsets).tolist() == [True] * 2
        if head.probabilistic and (point is None or keeps_order):
            factor = self._best_temperature()
            head.estimator.temperature_ = head.temperature * factor
            if point is not None:  # the same decisions, as a temperature leaves the priors alone
                column = head.column_of(point.label)
                prior = head.offsets[column] - head.offsets[1 - column]
                point = point._replace(threshold=float((point.threshold - prior) / factor + prior))
        if point is not None:
            head.estimator.operating_point_ = point
        head.estimator.reject_threshold_ = self.reject_threshold(reject_rate)[0]

    def _best_temperature(self) -> float:
        """As a multiple of the model's own. Smoothing keeps the bins' noise from choosing it."""
        measured = calibration_errors(self._record["calibration"])
        errors = gaussian_filter1d(measured, 1, mode="nearest")
        errors[measured > measured[AS_IT_IS]] = np.inf
        # So high a temperature that only the priors are left is well calibrated too, and useless.
        errors[max(2 * TEMPERATURES[self._record["brier"].argmin()], 1) < TEMPERATURES] = np.inf
        # Where the rows cannot tell, as when none is wrong, the nearest to the model's own wins.
        distances = np.abs(np.log2(TEMPERATURES))
        return float(TEMPERATURES[np.argmin(errors + 0.1 / np.sqrt(self.n_rows) * distances)])

    def errors_with(self, factor: float) -> FloatArray:
        """The calibration error as it is, and at this multiple of the model's temperature."""
        steps = [AS_IT_IS, int(np.argmin(np.abs(TEMPERATURES - factor)))]
        return calibration_errors(self._record["calibration"])[steps]

    def reject_threshold(self, rate: float) -> tuple[float, FloatArray]:
        """The highest that rejects at most this share of known rows, and the shares it rejects."""
        below = np.pad(self._record["typicality"].cumsum(1), ((0, 0), (1, 0)))
        edge = int(np.searchsorted(below[0], rate * below[0, -1], side="right")) - 1
        with np.errstate(invalid="ignore"):
            return float(ANY_SCALE.edges[edge]), below[:, edge] / below[:, -1]

    def _edge_for(self, rate: TargetRate) -> tuple[int, FloatArray]:
        """The edge that meets the rate at least cost to the other, and the four outcomes there."""
        if rate.label not in (labels := self._head.names):
            raise InputError(f"The model has no class {rate.label!r}, only {listing(labels)}.")
        counts = histograms_of(self._record.table("scores"), labels.index(rate.label))
        if not (counts.sum(1).all() and len(labels) > 1):
            raise InputError(
                f"A threshold needs evaluated rows of {rate.label!r} and of other classes."
            )
        passes, misses = np.pad(counts.cumsum(1), ((0, 0), (1, 0)))  # the rows under each edge
        outcomes = np.c_[misses[-1] - misses, misses, passes[-1] - passes, passes]
        hits, rows = OUTCOME_SHARES[rate.score]
        is_met = outcomes @ hits / (outcomes @ rows) >= rate.share - 1e-12
        if self._head.probabilistic:
            is_met &= (self._edges > _RULED_OUT) & (self._edges < _SURE)
        if not is_met.any():
            raise InputError(
                f"No threshold gives {rate.label!r} a {rate.score} of {rate.share:.1%}, as the "
                "model is wholly sure of too many mistakes. Calibrate it without one, have the "
                "sites evaluate that model, and ask again."
            )
        edge = int(np.flatnonzero(is_met)[-1 if rate.score == "sensitivity" else 0])
        return edge, outcomes[edge]

    def _operating_point(self, rate: TargetRate) -> OperatingPoint:
        edge, outcomes = self._edge_for(rate)
        n_hits, n_rows = np.dot(OUTCOME_SHARES[rate.score], outcomes)
        if n_rows < _LEAST_RATE_ROWS:
            warn(f"The {rate.score} rests on only {counted(n_rows, 'row')}, so it is rough.")
        elif n_hits - 1 > (rate.share + _NOTABLE_EXCESS) * n_rows:
            warn(
                f"The {rate.score} is {n_hits / n_rows:.1%}, as many rows have one score. If the "
                "model is too sure of them, calibrate it without a threshold, and evaluate that."
            )
        return OperatingPoint(rate.label, float(self._edges[edge]) - _HAIR)

    @np.errstate(divide="ignore", invalid="ignore")
    def scores_at(self, rate: TargetRate) -> pd.DataFrame:
        """The class's scores on the evaluated rows, at the operating point for this rate."""
        _, outcomes = self._edge_for(rate)
        inflation = Aurocs([self._record]).inflation[self._head.column_of(rate.label)]
        intervals = {
            name: wilson(outcomes @ hits / (outcomes @ rows), outcomes @ rows / inflation)
            for name, (hits, rows) in OUTCOME_SHARES.items()
        }
        columns = Scores(outcomes[:2].sum(), intervals).columns()
        return pd.DataFrame(columns, pd.Index([rate.label], name="class"))
