"""Estimating the true moments from those that noise or the disclosure guard has blurred.

This only processes what was released, so it costs no privacy. The floors were chosen on held-out
training rows.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from sklearn.isotonic import isotonic_regression

from skghofl._base.types import FloatArray
from skghofl._io.targets import Targets
from skghofl._stats.moments import Moments, Noise, Withheld
from skghofl._stats.summary import Summary

_RELATIVE_FLOOR = 0.3  # under an eigenvalue, of their mean; never above half the noise's radius
_NOISE_FLOOR = 0.02  # added to that floor, of the radius
_LEAST_SIGNAL = 1e-3  # the classes' share of a direction's variance
_LEAST_EXPLAINED = 0.01  # the share of a target's variance that all directions explain
_RIDGE = 0.05  # added to every within-class eigenvalue, of the radius
_TRUSTED_SHARE, _TEMPERING = 1 / 3, 0.75  # of the directions shown; a power of their variances


class Shares(NamedTuple):
    """Of a release's squared sensitivity. They add up to 1, and stored files rely on them."""

    counts: float
    sums: float
    products: float
    target_sums: float = 0.0
    cross_products: float = 0.0  # of features with targets
    target_products: float = 0.0


CLASS_SHARES = Shares(0.02, 0.73, 0.25)
TARGET_SHARES = Shares(0.02, 0.1, 0.3, 0.05, 0.5, 0.03)


def ranges_of(targets: Targets | None) -> FloatArray:
    """The low and the high end of each target, of shape (2, T)."""
    if targets is None or targets.are_labels:
        return np.repeat([[0.0], [1.0]], len(targets.names) if targets else 0, 1)
    return np.reshape(targets.ranges or (), (-1, 2)).T


def denoised(summary: Summary) -> Summary:
    """What a head should read. Exact statistics, and those with no scatter, stay as they are."""
    moments = summary.moments
    if moments.withheld is not None:
        return replace(summary, moments=_completed(moments, moments.withheld))
    if moments.noise is None and summary.spec.bound and moments.pooled is not None:
        # A small masked file's rounding can take a variance of zero below it.
        pooled = moments.pooled + np.diag(np.maximum(-np.diag(moments.pooled), 0))
        return replace(summary, moments=moments.but(pooled=pooled))
    if moments.noise is None or moments.pooled is None:
        return summary
    means, covariance = _estimates(summary, moments.noise)
    return replace(
        summary, moments=Moments.from_pooled(moments.counts, means, moments.dof * covariance)
    )


def as_fewer_rows(summary: Summary) -> Summary:
    """For comparing clients: unbiased means, counted as the fewer rows that would be as noisy."""
    moments = summary.moments
    if moments.noise is None or moments.pooled is None:
        return summary
    _, covariance = _estimates(summary, moments.noise)
    variance = np.diag(covariance)[: summary.n_features - summary.spec.n_targets].mean()
    counts = 1 / (1 / moments.counts + moments.noise.sums / (moments.counts**2 * variance))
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


def _estimates(summary: Summary, noise: Noise) -> tuple[FloatArray, FloatArray]:
    """The class means and the within-class covariance."""
    moments = summary.moments
    if summary.spec.targets is not None:
        return _with_targets(moments, noise, summary.spec.targets)
    n_rows, between, centre = moments.counts.sum(), moments.between, moments.overall_mean
    # The total scatter has the noise of the outer products alone, and none of the means'.
    total = (moments.scatter("pooled") + between.T @ between) / n_rows
    values, vectors, floor, ridge = _cleaned(total, noise.scatter / n_rows**2)
    offsets = (moments.means - centre) @ vectors
    offsets *= _gains(offsets, noise.sums / moments.counts**2, _LEAST_SIGNAL * values)
    spreads, axes = np.linalg.eigh(np.diag(values) - offsets.T * moments.counts @ offsets / n_rows)
    half = vectors @ axes * np.sqrt(np.maximum(spreads, floor) + ridge)
    return centre + offsets @ vectors.T, half @ half.T


def _with_targets(
    moments: Moments, noise: Noise, targets: Targets
) -> tuple[FloatArray, FloatArray]:
    """Each target's covariance with the features is filtered as a class's mean is."""
    (low, high), n_rows = ranges_of(targets), moments.counts.sum()
    covariance, d = moments.scatter("pooled") / n_rows, moments.means.shape[1] - len(low)
    values, vectors, _, ridge = _cleaned(covariance[:d, :d], noise.scatter / n_rows**2)
    values += ridge

    margin = (high - low) * 0.5 / n_rows
    means = moments.means[0, d:].clip(low + margin, high - margin)
    most = (high - means) * (means - low)  # a label's variance, and the greatest of a number
    variances = most if targets.are_labels else np.diag(covariance)[d:].clip(1e-3 * most, most)

    # The noise of the released products, and what centring them takes from the features' sums.
    of_products = len(low) * (high - low) ** 2 / 4 * TARGET_SHARES.sums
    of_products /= TARGET_SHARES.cross_products
    errors = (of_products + (means - (low + high) / 2) ** 2) * noise.sums / n_rows**2
    cross = covariance[d:, :d] @ vectors
    gains = _gains(
        cross / np.sqrt(variances)[:, None], errors / variances, _LEAST_EXPLAINED * values / d
    )
    cross *= gains

    # No target is taken to be explained better than the noise lets one know.
    explained, doubt = cross / values @ cross.T, errors * (gains / values).sum(1)
    of_targets = explained + np.diag(np.maximum(variances - np.diag(explained), doubt))
    cross = cross @ vectors.T
    whole = np.block([[vectors * values @ vectors.T, cross.T], [cross, of_targets]])
    return np.r_[moments.means[0, :d], means][None], (whole + whole.T) / 2


def _gains(offsets: FloatArray, errors: FloatArray, least: FloatArray) -> FloatArray:
    """A Wiener filter for rows of offsets along rising eigenvalues, with their noise's variances.

    The signal is taken to be greatest where all rows differ most, and the rest is mostly noise.
    """
    most = errors.max()
    trust = (most / (errors + np.median(errors) + 1e-12 * most)) ** 2
    signal = isotonic_regression(trust @ (offsets**2 - errors[:, None]) / trust.sum())
    signal = np.maximum(signal, least)
    return signal / (signal + errors[:, None])


def _cleaned(covariance: FloatArray, error: float) -> tuple[FloatArray, FloatArray, float, float]:
    """Undo the spreading of eigenvalues by additive noise (Bun, Bouchaud and Potters, 2017).

    Return them with their vectors, the floor under them, and a ridge to add.
    """
    values, vectors = np.linalg.eigh(covariance)
    radius = np.sqrt(error * len(values))  # half that of the noise's spectrum
    gaps = (values[:, None] - values) / radius
    repulsion = (gaps / (gaps**2 + 4 / len(values))).mean(1)
    values = isotonic_regression(values - 2 * radius * repulsion)
    floor = min(_RELATIVE_FLOOR * max(values.mean(), 0), radius / 2) + _NOISE_FLOOR * radius
    return np.maximum(values, floor), vectors, floor, _RIDGE * radius
