"""Calibrating log-odds by a logistic regression on their histograms: two classes, and labels."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit

from skghofl._base.types import FloatArray
from skghofl._evaluation.histograms import LOG_ODDS, TEMPERATURES, histograms_of
from skghofl._evaluation.record import Record
from skghofl._heads.fitted import FittedHead
from skghofl._heads.scorers import BetaScorer, LinearScorer

_LEAST_SLOPE = 1 / TEMPERATURES[-1]
# Precisions of the priors on slopes and on an intercept: about the model's own, and for one label
# about those of all labels together.
_LOOSE, _LIKE_THE_REST = np.array([4.0, 4.0, 1.0]), np.array([25.0, 50.0, 4.0])
_OWN_SAY = 0.75  # of the rarest label in its threshold


def _regression(
    terms: FloatArray,
    counts: FloatArray,
    prior: FloatArray,
    precisions: FloatArray,
    offsets: FloatArray | float = 0.0,
) -> FloatArray:
    """From terms (bins, k) of which the last is 1, and the bins' negatives and positives."""
    negatives, positives = counts
    scales = np.sqrt(counts.sum(0) @ terms**2 + precisions)  # for the optimiser alone

    def loss(scaled: FloatArray) -> tuple[float, FloatArray]:
        odds, gaps = terms @ (scaled / scales) + offsets, scaled / scales - prior
        value = (
            precisions @ gaps**2 / 2 - positives @ log_expit(odds) - negatives @ log_expit(-odds)
        )
        slopes = (counts.sum(0) * expit(odds) - positives) @ terms + precisions * gaps
        return value, slopes / scales

    bounds = [*((_LEAST_SLOPE * scale, None) for scale in scales[:-1]), (None, None)]
    options = {"ftol": 1e-14, "gtol": 1e-9}
    return minimize(loss, prior * scales, jac=True, bounds=bounds, options=options).x / scales


def slope_and_intercept(record: Record) -> tuple[float, float]:
    """For the second of two classes: its log-odds times the one, plus the other."""
    counts = histograms_of(record.table("scores"), 1)
    if not counts.sum(1).all():
        return 1.0, 0.0
    terms = np.c_[LOG_ODDS.middles, np.ones(counts.shape[1])]
    slope, intercept = _regression(terms, counts, np.array([1.0, 0.0]), _LOOSE[1:])
    return float(slope), float(intercept)


def calibrated_labels(record: Record, head: FittedHead) -> tuple[BetaScorer, FloatArray]:
    """The scorer, and the probability over which each label is predicted."""
    scorer, table, size = head.scorer, record.table("scores"), len(head.names)
    assert isinstance(scorer, LinearScorer | BetaScorer)
    grid, terms, counts = LOG_ODDS.middles, [], []
    for label, threshold in enumerate(np.broadcast_to(head.label_thresholds, size)):
        both = histograms_of(table, label)
        used = both.any(0)
        odds = grid[used] + threshold
        if isinstance(scorer, BetaScorer):  # calibrating starts again from the linear scores
            bent = _beta_terms(grid) @ [scorer.low[label], scorer.high[label], scorer.bias[label]]
            odds = np.interp(odds, bent, grid)
        terms.append(_beta_terms(odds))
        counts.append(both[:, used])

    # Labels share a calibration about their own base rates. Each departs from it as its rows allow.
    n_negatives, n_positives = np.transpose([each.sum(1) for each in counts])
    bases = np.log((n_positives + 0.5) / (n_negatives + 0.5))
    of_bins = np.repeat(bases, [len(each) for each in terms])
    about_bases = np.vstack(terms) - np.outer(of_bins, [1, 0, 0])
    shared = _regression(about_bases, np.hstack(counts), np.array([1.0, 1, 0]), _LOOSE, of_bins)
    fits = [
        _regression(own - [base, 0, 0], both, shared, _LIKE_THE_REST, base)
        for own, both, base in zip(terms, counts, bases, strict=True)
    ]
    found = np.array(fits)
    found[:, 2] += bases * (1 - found[:, 0])

    # The threshold with the best F1 is half that F1 (Lipton et al., 2014). A common label takes
    # that of all labels' pooled F1, which it decides, and a rare one leans toward its own.
    odds_of = [own @ weights for own, weights in zip(terms, found, strict=True)]
    own_f1 = np.array([*map(_best_f1, odds_of, counts)])
    pooled_f1 = _best_f1(np.concatenate(odds_of), np.hstack(counts))
    say = _OWN_SAY * (n_positives > 0) / (1 + n_positives / max(n_positives.mean(), 1))
    thresholds = (say * own_f1 + (1 - say) * (pooled_f1 or 1)) / 2
    linear = scorer.linear if isinstance(scorer, BetaScorer) else scorer
    return BetaScorer(linear, *np.ascontiguousarray(found.T)), thresholds


def _beta_terms(log_odds: FloatArray) -> FloatArray:
    return np.c_[*BetaScorer.terms(log_odds), np.ones(len(log_odds))]


def _best_f1(scores: FloatArray, counts: FloatArray) -> float:
    """At any threshold on the bins' scores."""
    alarms, hits = counts[:, np.argsort(-scores)].cumsum(1)
    return float(np.max(2 * hits / (hits + alarms + hits[-1])))
