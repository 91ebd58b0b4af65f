"""Estimating the true moments from those that differential privacy has noised.

This only processes what was released, so it costs no privacy. The floors were chosen on held-out
training rows.
"""

from dataclasses import replace

import numpy as np
from sklearn.isotonic import isotonic_regression

from skghofl._base.types import FloatArray
from skghofl._stats.moments import Moments, Noise
from skghofl._stats.summary import Summary


def denoised(summary: Summary) -> Summary:
    """What a head should read. Statistics with no noise, or no scatter, stay as they are."""
    moments = summary.moments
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
    doubts = moments.noise.sums / (moments.counts**2 * np.diag(covariance).mean())
    counts = 1 / (1 / moments.counts + doubts)
    scatter = max(np.maximum(counts - 1, 0).sum(), 1) * covariance
    return replace(summary, moments=Moments.from_pooled(counts, moments.means, scatter))


def _estimates(moments: Moments, noise: Noise) -> tuple[FloatArray, FloatArray]:
    """The class means and the within-class covariance."""
    n_rows, between, centre = moments.counts.sum(), moments.between, moments.overall_mean
    # The total scatter has the noise of the outer products alone, and none of the means'.
    values, vectors = np.linalg.eigh((moments.scatter("pooled") + between.T @ between) / n_rows)
    radius = np.sqrt(noise.scatter * len(values)) / n_rows  # half that of the noise's spectrum
    values = _cleaned(values, radius)
    floor = min(0.3 * max(values.mean(), 0), radius / 2) + 0.02 * radius
    values = np.maximum(values, floor)

    # A Wiener filter: classes differ most where all rows do, and the rest is mostly noise.
    offsets, doubts = (
        (moments.means - centre) @ vectors,
        noise.sums[:, None] / moments.counts[:, None] ** 2,
    )
    trust = (doubts.max() / (doubts + np.median(doubts) + 1e-12 * doubts.max())).ravel() ** 2
    signal = isotonic_regression(trust @ (offsets**2 - doubts) / trust.sum())
    signal = np.maximum(signal, 1e-3 * values)
    offsets *= signal / (signal + doubts)

    spreads, axes = np.linalg.eigh(np.diag(values) - offsets.T * moments.counts @ offsets / n_rows)
    half = vectors @ axes * np.sqrt(np.maximum(spreads, floor) + 0.05 * radius)
    return centre + offsets @ vectors.T, half @ half.T


def _cleaned(values: FloatArray, radius: float) -> FloatArray:
    """Undo the spreading of eigenvalues by additive noise (Bun, Bouchaud and Potters, 2017)."""
    gaps = (values[:, None] - values) / radius
    repulsion = (gaps / (gaps**2 + 4 / len(values))).mean(1)
    return isotonic_regression(values - 2 * radius * repulsion)
