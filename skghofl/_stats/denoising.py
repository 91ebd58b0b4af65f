"""Estimating the true moments from those that noise or the disclosure guard has blurred.

This only processes what was released, so it costs no privacy. The floors were chosen on held-out
training rows.
"""

from dataclasses import replace

import numpy as np
from sklearn.isotonic import isotonic_regression

from skghofl._base.provenance import BOUNDS
from skghofl._base.types import FloatArray
from skghofl._stats.moments import Moments, Noise, Withheld
from skghofl._stats.summary import Summary

_RELATIVE_FLOOR = 0.3  # under an eigenvalue, of their mean; never above half the noise's radius
_NOISE_FLOOR = 0.02  # added to that floor, of the radius
_LEAST_SIGNAL = 1e-3  # the classes' share of a direction's variance
_RIDGE = 0.05  # added to every within-class eigenvalue, of the radius
_TRUSTED_SHARE, _TEMPERING = 1 / 3, 0.75  # of the directions shown; a power of their variances


def denoised(summary: Summary) -> Summary:
    """What a head should read. Exact statistics, and those with no scatter, stay as they are."""
    moments = summary.moments
    if moments.withheld is not None:
        return replace(summary, moments=_completed(moments, moments.withheld))
    if moments.noise is None and BOUNDS in summary.provenance and moments.pooled is not None:
        # A small masked file's rounding can take a variance of zero below it.
        pooled = moments.pooled + np.diag(np.maximum(-np.diag(moments.pooled), 0))
        return replace(summary, moments=moments.but(pooled=pooled))
    if moments.noise is None or moments.pooled is None:
        return summary
    means, covariance = _estimates(moments, moments.noise)
    return replace(
        summary, moments=Moments.from_pooled(moments.counts, means, moments.dof * covariance)
    )


def as_fewer_rows(summary: Summary) -> Summary:
    """For comparing clients: unbiased means, counted as the fewer rows that would be as noisy."""
    moments = summary.moments
    if moments.noise is None or moments.pooled is None:
        return summary
    _, covariance = _estimates(moments, moments.noise)
    mean_noise = moments.noise.sums / (moments.counts**2 * np.diag(covariance).mean())
    counts = 1 / (1 / moments.counts + mean_noise)
    scatter = max(np.maximum(counts - 1, 0).sum(), 1) * covariance
    return replace(summary, moments=Moments.from_pooled(counts, moments.means, scatter))


def _completed(moments: Moments, withheld: Withheld) -> Moments:
    """Give what was withheld the correlations of what was shown.

    As a bare diagonal it would drown the narrow directions, in which features that share a large
    common part keep their signal.
    """
    at = np.flatnonzero(withheld.variances)
    if not (len(at) and withheld.n_shown):
        return moments.but(withheld=None)
    pooled = moments.scatter("pooled").copy()
    shown = pooled[np.ix_(at, at)] - np.diag(withheld.variances[at])
    spreads = np.sqrt(np.maximum(np.diag(shown), 1e-3 * withheld.variances[at]))
    values, vectors = np.linalg.eigh(shown / np.outer(spreads, spreads))
    floor = values[::-1][min(int(_TRUSTED_SHARE * withheld.n_shown), len(at) - 1)]
    shape = vectors * np.maximum(values, max(floor, 1e-6)) ** _TEMPERING @ vectors.T
    scales = np.sqrt(withheld.variances[at] / np.diag(shape))
    pooled[np.ix_(at, at)] = shown + (shape + shape.T) / 2 * np.outer(scales, scales)
    return moments.but(pooled=pooled, withheld=None)


def _estimates(moments: Moments, noise: Noise) -> tuple[FloatArray, FloatArray]:
    """The class means and the within-class covariance."""
    n_rows, between, centre = moments.counts.sum(), moments.between, moments.overall_mean
    # The total scatter has the noise of the outer products alone, and none of the means'.
    values, vectors = np.linalg.eigh((moments.scatter("pooled") + between.T @ between) / n_rows)
    radius = np.sqrt(noise.scatter * len(values)) / n_rows  # half that of the noise's spectrum
    values = _cleaned(values, radius)
    floor = min(_RELATIVE_FLOOR * max(values.mean(), 0), radius / 2) + _NOISE_FLOOR * radius
    values = np.maximum(values, floor)

    # A Wiener filter: classes differ most where all rows do, and the rest is mostly noise.
    offsets = (moments.means - centre) @ vectors
    mean_noise = noise.sums[:, None] / moments.counts[:, None] ** 2
    most = mean_noise.max()
    trust = (most / (mean_noise + np.median(mean_noise) + 1e-12 * most)).ravel() ** 2
    signal = isotonic_regression(trust @ (offsets**2 - mean_noise) / trust.sum())
    signal = np.maximum(signal, _LEAST_SIGNAL * values)
    offsets *= signal / (signal + mean_noise)

    spreads, axes = np.linalg.eigh(np.diag(values) - offsets.T * moments.counts @ offsets / n_rows)
    half = vectors @ axes * np.sqrt(np.maximum(spreads, floor) + _RIDGE * radius)
    return centre + offsets @ vectors.T, half @ half.T


def _cleaned(values: FloatArray, radius: float) -> FloatArray:
    """Undo the spreading of eigenvalues by additive noise (Bun, Bouchaud and Potters, 2017)."""
    gaps = (values[:, None] - values) / radius
    repulsion = (gaps / (gaps**2 + 4 / len(values))).mean(1)
    return isotonic_regression(values - 2 * radius * repulsion)
