"""Label-aware alignment: each client loses its site effect, and is reshaped toward the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np
from scipy import linalg

from skghofl._align.marginal import SymmetricMatrix, toward_sphere, transport
from skghofl._base.labels import unite
from skghofl._base.linalg import cholesky, oas_intensity
from skghofl._base.types import AnyArray, FloatArray, State
from skghofl._io.container import Shape, Sizes, Stored
from skghofl._stats.covariances import ShrinkageTarget
from skghofl._stats.maps import AffineMap
from skghofl._stats.moments import Moments
from skghofl._stats.site_effects import SiteModel
from skghofl._stats.state import stored_classes
from skghofl._stats.summary import Summary

# All were chosen on held-out training rows.
_RESHAPING = 0.4  # of the way along the optimal map; a client's size is matched in full
_LEAST_SHRINKAGE = 0.05
_PRIOR_ROWS_FOR_SIZE = 10
_MIX_VARIANCE = 0.25  # of the between-class covariance, in the mean of a client without labels


class _Classes:
    """How the labels are stored."""

    def write(self, value: AnyArray) -> list[object]:
        return value.tolist()

    def read(self, state: State, name: str, sizes: Sizes) -> AnyArray:
        sizes["C"] = len(state[name])
        return stored_classes(state)


@dataclass(frozen=True, eq=False)
class SiteReference(Stored):
    """The classes as they would be with no site effect. Matrices are in ``units``."""

    classes: Annotated[AnyArray, _Classes()]
    class_means: Annotated[FloatArray, Shape("C", "d")]
    mean: Annotated[FloatArray, Shape("d")]
    units: Annotated[FloatArray, Shape("d")]  # all 1 unless the columns' units differ
    within: SymmetricMatrix  # the clients' pooled within-class covariance, shrunk
    shape: SymmetricMatrix  # toward which each client's is moved
    variances: Annotated[FloatArray, Shape(3)]  # of class, site and interaction
    intensity: float  # of the shrinkage
    shift: float
    skew: float

    @classmethod
    def of(cls, clients: Sequence[Summary], shrinkage: float | str) -> Self:
        model = SiteModel.of(clients)
        units = ShrinkageTarget.of(model.within, "auto").units
        within = model.within.scatter("pooled") / (model.within.dof * np.outer(units, units))
        intensity = oas_intensity(within, model.dof) if isinstance(shrinkage, str) else shrinkage
        if shrinkage == "auto":
            intensity = max(intensity, _LEAST_SHRINKAGE)
        within = toward_sphere(within, intensity) if within.any() else np.eye(len(units))
        reference = cls(
            model.cells.classes,
            model.effects.of_classes,
            model.within.overall_mean,
            units,
            within,
            within,
            model.variances,
            intensity,
            model.shift,
            model.cells.skew(),
        )
        if not reference.shift:
            return reference
        total, shape = model.cells.counts.sum(), np.zeros_like(within)
        for client in clients:
            shape += client.moments.counts.sum() / total * reference.shape_of(client.moments)[1]
        return replace(reference, shape=shape)

    def refitted(self, clients: Sequence[Summary], matrices: Sequence[FloatArray]) -> Self:
        """Estimate the effects again, now that each client's rows are reshaped."""
        reshaped = []
        for client, matrix in zip(clients, matrices, strict=True):
            centre = client.moments.overall_mean
            means = AffineMap(centre, matrix, centre)(client.moments.means)
            reshaped.append(replace(client, moments=replace(client.moments, means=means)))
        model = SiteModel.of(reshaped)
        return replace(self, class_means=model.effects.of_classes, variances=model.variances)

    @property
    def covariance(self) -> FloatArray:
        return self.within * np.outer(self.units, self.units)

    def matrix_of(self, client: Summary) -> FloatArray:
        """What reshapes the client's rows about their mean."""
        identity = np.eye(len(self.units))
        if not (self.shift and client.labelled):  # without labels, a spread may be the class mix's
            return identity
        size, shape = self.shape_of(client.moments)
        step = self.shift * _RESHAPING * (transport(shape, self.shape) - identity)
        return size ** (-self.shift / 2) * (identity + step) * self.units / self.units[:, None]

    def map_of(self, client: Summary, matrix: FloatArray, tau: float) -> AffineMap:
        centre = client.moments.overall_mean
        offset = self._offset(client, matrix) if client.labelled else self._blind_offset(client)
        return AffineMap(
            centre, tau * matrix + (1 - tau) * np.eye(len(centre)), centre - tau * offset
        )

    def shape_of(self, moments: Moments) -> tuple[float, FloatArray]:
        """A client's size against the reference's, and its covariance at the reference's size."""
        scatter = moments.scatter("pooled") / np.outer(self.units, self.units)
        dof, n_features = moments.cell_dof, len(scatter)
        size = np.trace(scatter) / np.trace(self.within) + _PRIOR_ROWS_FOR_SIZE
        size /= dof + _PRIOR_ROWS_FOR_SIZE
        # The more a client alone teaches its classes, the more of its domain passes for their
        # differences. Counting these as spread makes the map damp them.
        between = moments.between / self.units
        spread = toward_sphere(scatter, self.intensity)
        spread += self.skew * dof / moments.counts.sum() * (between.T @ between)
        return float(size), (spread / size + n_features * self.within) / (dof + n_features)

    def _offset(self, client: Summary, matrix: FloatArray) -> FloatArray:
        """The posterior mean of the site effect. Classes unknown to the reference say nothing."""
        moments, n_known = client.moments, len(self.classes)
        united, codes = unite([self.classes, client.classes])
        positions = np.full(len(united), -1)
        positions[codes[:n_known]] = np.arange(n_known)
        known = positions[codes[n_known:]]
        _, by_site, by_cell = self.variances
        weights = np.where(known >= 0, 1 / (by_cell + 1 / moments.counts), 0)
        means = AffineMap(moments.overall_mean, matrix, moments.overall_mean)(moments.means)
        return weights @ (means - self.class_means[known]) / (weights.sum() + 1 / by_site)

    def _blind_offset(self, client: Summary) -> FloatArray:
        """The same with no labels: a difference along the class means may be the class mix."""
        classes = (self.class_means - self.class_means.mean(0)) / self.units
        _, by_site, by_cell = self.variances
        noise = by_cell / len(classes) + 1 / client.moments.counts.sum()
        by_mix = _MIX_VARIANCE * classes.T @ classes / len(classes)
        spread = (by_site + noise) * self.within + by_mix
        difference = (client.moments.overall_mean - self.mean) / self.units
        solved = linalg.cho_solve((cholesky(spread), True), difference)
        return by_site * (self.within @ solved) * self.units
