"""Telling a client's domain from its class mix, by a model of each client's class means.

A cell is one client's rows of one class. Its mean is class + site + interaction + noise, where
all are independent, isotropic and Gaussian once the within-class covariance is whitened. The
coordinates are replicates, so the three variances are well determined even by a few clients.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Self

import numpy as np
from scipy import linalg, optimize, sparse, special
from sklearn.utils import gen_batches

from skghofl._base.labels import unite
from skghofl._base.linalg import whitener
from skghofl._base.types import AnyArray, FloatArray, IntArray
from skghofl._stats.covariances import ShrinkageTarget
from skghofl._stats.moments import Moments, merge
from skghofl._stats.summary import Summary

# Sites differ most where rows vary most, so whitening all the way hides their differences.
_WHITENING_ALPHA = 0.8
_LEAST_RESIDUAL = 1e-3
_LOG_BOUNDS = (-18.0, 18.0)
_USUAL_SHARE = 0.25  # of the classes' variance; sites get no more unless the means demand it
_TEST_LEVEL = 0.05  # of the test for a shift
_BLOCK = 1024  # cells
_NO_SHIFT, _CLEAR_SHIFT = 0.02, 0.2  # the sites' share of the variance between cells
_NARROWER = 4  # a class varies in fewer directions than all classes together, by up to this factor
_UNKNOWN_SPREAD = 0.1  # the relative variance of a cell's spread, where only its site's is known
_COMMON_SHARE = 0.8  # of the test's level; the rest is for differences that cancel over the classes


@dataclass(frozen=True, eq=False)
class Cells:
    """Every client's class means, laid end to end."""

    classes: AnyArray
    sites: IntArray  # (n_cells,)
    codes: IntArray  # (n_cells,), of the classes
    counts: FloatArray  # (n_cells,)
    means: FloatArray  # (n_cells, d)

    @classmethod
    def of(cls, clients: Sequence[Summary]) -> Self:
        classes, codes = unite([client.classes for client in clients])
        sites = np.repeat(np.arange(len(clients)), [len(client.classes) for client in clients])
        counts = np.concatenate([client.moments.counts for client in clients])
        means = np.concatenate([client.moments.means for client in clients])
        return cls(classes, sites, codes, counts, means)

    def table(self, values: FloatArray) -> FloatArray:
        """One value a cell, as (n_sites, n_classes), with zero where a site lacks a class."""
        return sparse.coo_array((values, (self.sites, self.codes))).toarray()

    def mix_distances(self) -> FloatArray:
        """The share of each site's rows that would have to change class to give the overall mix."""
        counts = self.table(self.counts)
        mixes, overall = counts / counts.sum(1, keepdims=True), counts.sum(0) / counts.sum()
        return 0.5 * np.abs(mixes - overall).sum(1)

    def skew(self) -> float:
        """How well a row's class tells its client, from 0 to 1 (Goodman and Kruskal's tau)."""
        table = self.table(self.counts / self.counts.sum())
        baseline = np.square(table.sum(1)).sum()
        return float((np.sum(table**2 / table.sum(0)) - baseline) / max(1 - baseline, 1e-12))


@dataclass(frozen=True, eq=False)
class Effects:
    """The posterior means of the effects, at given variances."""

    variances: FloatArray  # of class, site and interaction, where one row's noise has 1
    of_classes: FloatArray  # (C, d), with the overall mean
    of_sites: FloatArray  # (K, d)
    of_cells: FloatArray  # (n_cells, d)
    deviance: float  # -2 log-likelihood of one coordinate, up to a constant
    gradient: FloatArray  # its derivatives by the log-variances

    @classmethod
    def of(cls, cells: Cells, variances: FloatArray) -> Self:
        """Solve for the sites or the classes, whichever are fewer.

        The two play the same part, and the block of the more numerous is diagonal.
        """
        if cells.codes.max() <= cells.sites.max():
            return cls._solved_for_classes(cells, variances)
        swap = [1, 0, 2]
        found = cls._solved_for_classes(
            replace(cells, sites=cells.codes, codes=cells.sites), variances[swap]
        )
        mean = found.of_classes.mean(0)
        effects = found.of_sites + mean, found.of_classes - mean, found.of_cells
        return cls(variances, *effects, found.deviance, found.gradient[swap])

    @classmethod
    def _solved_for_classes(cls, cells: Cells, variances: FloatArray) -> Self:
        class_variance, site_variance, cell_variance = variances
        weights, centre = 1 / (cell_variance + 1 / cells.counts), cells.means.mean(0)
        table = sparse.csr_array((weights, (cells.sites, cells.codes)))
        values, (n_sites, n_classes) = cells.means - centre, table.shape
        class_sums, site_sums = (
            sparse.csr_array((weights, (index, np.arange(len(index))))) @ values
            for index in (cells.codes, cells.sites)
        )
        site_precisions = np.bincount(cells.sites, weights) + 1 / site_variance
        cell_shares = weights / site_precisions[cells.sites]
        shares = sparse.csr_array((cell_shares, (cells.sites, cells.codes)))
        centring = np.eye(n_classes) - 1 / n_classes  # the overall mean is free
        schur = np.diag(np.bincount(cells.codes, weights)) + centring / class_variance
        schur -= (table.T @ shares).toarray()
        class_covariance = np.linalg.inv(schur)
        of_classes = class_covariance @ (class_sums - shares.T @ site_sums)
        of_sites = (site_sums - table @ of_classes) / site_precisions[:, None]
        for block in gen_batches(len(values), _BLOCK):
            values[block] -= of_classes[cells.codes[block]] + of_sites[cells.sites[block]]

        squared_errors = np.einsum("ij,ij->i", values, values) / values.shape[1]
        class_penalty = of_classes.var(0).mean() * n_classes / class_variance
        site_penalty = np.square(of_sites).mean() * n_sites / site_variance
        sizes = np.array([n_classes - 1, n_sites, 0])
        deviance = (
            weights @ squared_errors + class_penalty + site_penalty + sizes @ np.log(variances)
        )
        deviance += np.linalg.slogdet(schur)[1] + np.log(site_precisions).sum()
        deviance -= np.log(weights).sum()

        cross = (shares @ class_covariance)[cells.sites, cells.codes]
        site_posteriors = 1 / site_precisions + np.bincount(cells.sites, cross * cell_shares)
        cell_posteriors = site_posteriors[cells.sites] + np.diag(class_covariance)[cells.codes]
        cell_posteriors -= 2 * cross
        gradient = sizes - [
            class_penalty + np.sum(centring * class_covariance) / class_variance,
            site_penalty + site_posteriors.sum() / site_variance,
            cell_variance * (weights**2 @ (squared_errors + cell_posteriors) - weights.sum()),
        ]
        values *= cell_variance * weights[:, None]
        return cls(variances, of_classes + centre, of_sites, values, float(deviance), gradient)


@dataclass(frozen=True, eq=False)
class SiteModel:
    """The model, fitted by restricted maximum likelihood."""

    cells: Cells
    within: Moments  # the sum, with the scatter within cells in place of that within classes
    dof: float  # of that scatter
    variances: FloatArray
    p_value: float  # of the differences between sites, against rows dealt at random

    @classmethod
    def of(cls, clients: Sequence[Summary]) -> Self:
        cells = Cells.of(clients)
        parts = [client.moments.reduced("pooled") for client in clients]
        total = merge(parts, cells.codes)
        dof = float(np.maximum(cells.counts - 1, 0).sum())
        scatter = reduce(np.add, (client.moments.scatter("pooled") for client in clients))
        scatter = scatter * (total.dof / max(dof, 1))
        within = Moments.from_pooled(total.counts, total.means, scatter)
        if len(clients) < 2 or not scatter.any():
            return cls(cells, within, dof, np.array([1, 1e-8, 1e-8]), 1.0)
        p_value = _shift_p_value(cells, parts, total)
        return cls(cells, within, dof, _reml_variances(*_whitened(cells, within, dof)), p_value)

    @property
    def shift(self) -> float:
        """How clearly the sites differ beyond their class mixes, from 0 to 1."""
        if self.p_value > _TEST_LEVEL:
            return 0.0
        share = self.variances[1:].sum() / self.variances.sum()
        return float(np.clip((share - _NO_SHIFT) / (_CLEAR_SHIFT - _NO_SHIFT), 0, 1))

    @cached_property
    def effects(self) -> Effects:
        # They are weighted sums of cells, so they need no whitening.
        return Effects.of(self.cells, self.variances)


def _whitened(cells: Cells, within: Moments, dof: float) -> tuple[Cells, float]:
    """Cells where a row's noise has a mean variance of 1, and their independent coordinates."""
    covariance = within.scatter("pooled") / within.dof
    matrix = whitener(ShrinkageTarget.of(within, "auto").shrink(covariance, _WHITENING_ALPHA))
    noise = matrix @ covariance @ matrix.T
    # The whitener damps the rows that it was made from. A cell's mean is as noisy as a row that
    # was left out, whose distance Sherman and Morrison's formula gives.
    leverage = (1 - _WHITENING_ALPHA) * np.trace(noise) / max(dof, 1)
    variance = np.diag(noise).mean() / max(1 - leverage, _LEAST_RESIDUAL)
    means = (cells.means - within.overall_mean) @ (matrix.T / np.sqrt(variance))
    return replace(cells, means=means), float((np.trace(noise) / linalg.norm(noise)) ** 2)


def _reml_variances(cells: Cells, n_replicates: float) -> FloatArray:
    def objective(logs: FloatArray) -> tuple[float, FloatArray]:
        effects = Effects.of(cells, np.exp(logs))
        # Where no two clients share a class, the means cannot tell a class from its site. This
        # weak prior then credits the class.
        excess = np.maximum(logs[1:] - logs[0] - np.log(_USUAL_SHARE), 0)
        penalty = np.r_[-excess.sum(), excess] / n_replicates
        value = effects.deviance + excess @ excess / (2 * n_replicates)
        return value / len(cells.counts), (effects.gradient + penalty) / len(cells.counts)

    start = np.log(max(cells.means.var(0).mean(), 1e-6) * np.array([1, 0.1, 0.1]))
    start, bounds = np.clip(start, *_LOG_BOUNDS), [_LOG_BOUNDS] * 3
    return np.exp(optimize.minimize(objective, start, jac=True, bounds=bounds, method="L-BFGS-B").x)


def _shift_p_value(cells: Cells, parts: Sequence[Moments], total: Moments) -> float:
    """Test whether the sites' class means differ by more than dealing rows at random would give.

    Whitening by a covariance of these same rows would make them look less noisy than their means
    are, so columns are only scaled. No row is multiplied by itself, so heavy tails do not count.
    """
    sites, codes, counts = cells.sites, cells.codes, cells.counts
    units = ShrinkageTarget.of(total, "auto").units
    residuals = cells.means - total.means[codes]
    residuals *= np.sqrt(counts)[:, None] / units
    squared_norms = np.vecdot(residuals, residuals)
    scatters = np.concatenate([_cell_scatters(part, units) for part in parts])

    # Each class is measured in its own spread. One that a single site holds says nothing.
    spreads = np.bincount(codes, scatters + squared_norms) / np.maximum(total.counts - 1, 1e-12)
    shared = ((np.bincount(codes) > 1) & (total.counts >= 2) & (spreads > 0))[codes]
    if not shared.any():
        return 1.0
    scales = np.divide(1, spreads[codes], out=np.zeros(len(codes)), where=shared)
    shares, index = counts / total.counts[codes], np.arange(len(codes))
    scaled_scatter = total.scatter("pooled") / np.outer(units, units)
    inverse_rank = _inverse_effective_rank(scaled_scatter, total.dof)

    # Do a site's classes lie off to the same side?
    sums = sparse.csr_array((np.sqrt(scales), (sites, index))) @ residuals
    across = np.vdot(sums, sums) - scales @ squared_norms
    overlap = _class_overlap(sites[shared], codes[shared], shares[shared])
    across_variance = 2 * inverse_rank * overlap

    # Is a cell further off than its own rows' spread explains?
    several = shared & (counts >= 2)
    free, dof = 1 - shares[several], counts[several] - 1
    within = scales[several] @ (squared_norms[several] - free * scatters[several] / dof)
    held = np.bincount(codes[several], shares[several])
    terms = float(np.sum(2 * free - 1 + free**2 / dof) + held @ held)
    within_variance = 2 * min(_NARROWER * inverse_rank, 1) * terms
    exact = np.array([part.has_class_variances for part in parts])[sites[several]]
    within_variance += _UNKNOWN_SPREAD * np.square(free[~exact]).sum()

    size = np.sum(1 - shares[shared])
    common = _chi_square_tail(across + within, across_variance + within_variance, size)
    alone = _chi_square_tail(within, within_variance, free.sum())
    return min(common / _COMMON_SHARE, alone / (1 - _COMMON_SHARE), 1.0)


def _cell_scatters(part: Moments, units: FloatArray) -> FloatArray:
    """The trace of each class's scatter, or its share of the site's where that alone is known."""
    traces = part.scatter("diag") @ units**-2.0
    if part.has_class_variances:
        return traces
    return traces.sum() * np.maximum(part.counts - 1, 0) / max(part.cell_dof, 1e-12)


def _inverse_effective_rank(scatter: FloatArray, dof: float) -> float:
    """tr(Σ²) / tr(Σ)², less what sampling adds: 1 over the number of directions that count."""
    if dof < 2:
        return 1.0
    seen = np.square(scatter / np.trace(scatter)).sum()
    return float(max((dof * seen - 1) / (dof - 1), 1 / len(scatter)))


def _class_overlap(sites: IntArray, codes: IntArray, shares: FloatArray) -> float:
    """Σ tr(P_c P_c') over pairs of classes, where P_c centres a class over its sites."""
    roots = sparse.csr_array((np.sqrt(shares), (sites, codes)))
    products = roots.T @ roots if roots.shape[0] > roots.shape[1] else roots @ roots.T
    n_held = np.bincount(sites)
    with_themselves = np.sum(1 - shares)
    whole = n_held @ (n_held - 2 * np.bincount(sites, shares)) + products.data @ products.data
    return max(float(whole - with_themselves), 0)


def _chi_square_tail(excess: float, variance: float, size: float) -> float:
    """The chance that a scaled chi-square of this mean size and variance has such an excess."""
    if min(excess, variance, size) <= 1e-9:
        return 1.0
    dof = 2 * size**2 / variance
    return float(special.chdtrc(dof, dof * (1 + excess / size)))
