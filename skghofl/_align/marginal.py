"""SLOT-Align (Berardini et al., 2026): each client is one Gaussian, whatever its labels."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np

from skghofl._base.errors import InputError, listing, setting, warn
from skghofl._base.kernels import active
from skghofl._base.linalg import cholesky, oas_intensity
from skghofl._base.types import FloatArray
from skghofl._io.container import Shape, Stored, Triangle
from skghofl._stats.covariances import ledoit_wolf, total_covariance
from skghofl._stats.maps import AffineMap
from skghofl._stats.moments import Moments, merge
from skghofl._stats.site_effects import Cells
from skghofl._stats.summary import Summary

LEDOIT_WOLF = "ledoit-wolf"
MIN_ROWS = 4
USUAL_TAU = 0.4  # the paper's
_RIDGE = 1e-6  # of the mean variance; square roots of products halve the digits of less
_MIX_LIMIT = 0.25  # the share of rows that would have to change class, beyond chance
_TARGET_LIMIT = 0.1  # the share of a target's variance that lies between clients, likewise

SymmetricMatrix = Annotated[FloatArray, Triangle("d", "d", symmetric=True)]
_MAX_STEPS = 200
_MEMORY = 6  # the steps that Anderson's extrapolation looks back on


@dataclass(frozen=True, eq=False)
class Reference(Stored):
    """The Gaussian that every client is moved toward."""

    mean: Annotated[FloatArray, Shape("d")]
    covariance: SymmetricMatrix
    typical: SymmetricMatrix  # the clients' mean covariance, on which a small client falls back

    @classmethod
    def of(cls, clients: list[Moments], shrinkage: float | str) -> Self:
        sizes = np.array([moments.counts.sum() for moments in clients])
        weights = sizes / sizes.sum()
        typical: FloatArray = np.zeros((clients[0].means.shape[1],) * 2)
        for weight, moments in zip(weights, clients, strict=True):
            typical += weight * total_covariance(moments)
        typical = toward_sphere(typical, oas_intensity(typical, sizes.sum() - len(sizes)))
        means = np.array([moments.overall_mean for moments in clients])
        covariances = [shrunk_covariance(moments, shrinkage, typical) for moments in clients]
        mean = means[0] + weights @ (means - means[0])
        return cls(mean, barycenter(covariances, weights), typical)

    def map_of(self, moments: Moments, shrinkage: float | str, tau: float) -> AffineMap:
        """x ↦ (1 - τ)x + τ(A(x - m) + m_b), which cuts the W₂ distance to here by (1 - τ)."""
        matrix = tau * transport(
            shrunk_covariance(moments, shrinkage, self.typical), self.covariance
        )
        matrix[np.diag_indices_from(matrix)] += 1 - tau
        mean = moments.overall_mean
        return AffineMap(mean, matrix, mean + tau * (self.mean - mean))


def is_mappable(moments: Moments) -> bool:
    has_spread = moments.scatter("pooled").any() or moments.between.any()
    return bool(moments.counts.sum() >= MIN_ROWS and has_spread)


def shrunk_covariance(moments: Moments, shrinkage: float | str, typical: FloatArray) -> FloatArray:
    if shrinkage == LEDOIT_WOLF:
        if moments.fourth is None:
            raise InputError(
                f"Ledoit and Wolf's shrinkage needs {setting('fourth_moment', True)} at every "
                "site, each in a single upload that the server has not mapped. Or use "
                f"{setting('shrinkage', 'oas')}."
            )
        return toward_sphere(*ledoit_wolf(moments, moments.fourth))
    covariance, n_rows = total_covariance(moments), moments.counts.sum()
    if not isinstance(shrinkage, str):
        return toward_sphere(covariance, shrinkage)
    shrunk = toward_sphere(covariance, oas_intensity(covariance, n_rows - 1))
    if shrinkage == "oas":
        return shrunk
    # With far fewer rows than features, a covariance's shape is mostly noise, but its size is not.
    trust = min(2 * n_rows / len(covariance), 1) ** 2
    return trust * shrunk + (1 - trust) * typical * (np.trace(shrunk) / np.trace(typical))


def toward_sphere(covariance: FloatArray, intensity: float) -> FloatArray:
    shrunk = (1 - intensity) * covariance
    shrunk[np.diag_indices_from(shrunk)] += max(intensity, _RIDGE) * np.diag(covariance).mean()
    return shrunk


def warn_of_label_skew(clients: Mapping[str, Summary]) -> None:
    """Warn where class mixes differ by more than chance, since the map takes that for shift."""
    cells = Cells.of(list(clients.values()))
    counts = cells.table(cells.counts)
    sizes = counts.sum(1)
    overall = counts.sum(0) / sizes.sum()
    by_chance = np.sqrt(overall * (1 - overall) / (2 * np.pi * sizes[:, None])).sum(1)
    excess = cells.mix_distances() - by_chance
    if excess @ sizes / sizes.sum() > _MIX_LIMIT:
        worst = [list(clients)[k] for k in np.argsort(-excess)[:3]]
        warn(
            f"The clients' class mixes differ much, most at {listing(worst)}. method='marginal' "
            "takes that for domain shift, which can cost accuracy. "
            "Use method='site-effect', or compare with tau=0."
        )


def check_target_skew(clients: Mapping[str, Summary], *, is_chosen: bool) -> None:
    """Where the targets' means differ by client, the map removes what in the features shows that.

    It is refused, unless the user has chosen this method by name.
    """
    parts = [summary.moments for summary in clients.values()]
    total = merge(parts, np.arange(len(parts)))  # with the clients for classes
    between = np.square(total.between).sum(0)
    within = total.scatter("diag").sum(0)
    excess = between - 2 * (len(parts) - 1) * within / total.dof
    targets = next(iter(clients.values())).spec.targets
    assert targets is not None
    is_skewed = (excess > _TARGET_LIMIT * (between + within))[-len(targets.names) :]
    if not is_skewed.any():
        return
    found = (
        f"The clients' means of {listing(np.array(targets.names)[is_skewed])} differ much. "
        "Alignment takes that for domain shift, which can cost accuracy."
    )
    if not is_chosen:
        raise InputError(f"{found} Leave it out, or insist with {setting('method', 'marginal')}.")
    warn(f"{found} Compare with a model that has none.")


def barycenter(
    covariances: Sequence[FloatArray], weights: FloatArray, tolerance: float = 1e-7
) -> FloatArray:
    """The fixed point of Álvarez-Esteban et al. (2016), with a Cholesky factor for Σ^½.

    With Σ = LLᵀ and M = Σ_k w_k (Lᵀ Σ_k L)^½, the next Σ is L⁻ᵀ M² L⁻¹.
    """
    if len(covariances) == 1:
        return covariances[0]
    kernels, matrices, weights = active(), np.array(covariances), weights / weights.sum()
    root = kernels.mean_power(np.eye(matrices.shape[1]), matrices, weights, 0.5)
    centre: FloatArray = root @ root.T  # exact where the covariances commute
    factor = cholesky(centre)
    history: deque[tuple[FloatArray, FloatArray]] = deque(maxlen=_MEMORY)
    for _ in range(_MAX_STEPS):
        half = np.linalg.solve(factor.T, kernels.mean_power(factor, matrices, weights, 0.5))
        stepped = half @ half.T
        if np.linalg.norm(stepped - centre) <= tolerance * np.linalg.norm(stepped):
            break
        history.append((stepped, (stepped - centre).ravel()))
        centre = _extrapolated(history)
        try:
            factor = np.linalg.cholesky(centre)
        except np.linalg.LinAlgError:  # it overshot, whereas a plain step is always safe
            history.clear()
            factor = cholesky(centre := stepped)
    else:
        warn(f"The barycenter did not settle in {_MAX_STEPS} steps. Raise shrinkage.")
    return stepped


def _extrapolated(history: Sequence[tuple[FloatArray, FloatArray]]) -> FloatArray:
    """The blend of recent steps whose changes cancel best."""
    points, changes = (np.array(each) for each in zip(*history, strict=True))
    lengths = np.linalg.norm(changes, axis=1)
    changes /= lengths[:, None]
    products = changes @ changes.T + 1e-10 * np.eye(len(changes))
    shares = np.linalg.solve(products, lengths.min() / lengths) / lengths
    return np.tensordot(shares / shares.sum(), points, 1)


def transport(source: FloatArray, destination: FloatArray) -> FloatArray:
    """The symmetric A of least cost with A Σ_source A = Σ_destination."""
    factor = cholesky(destination)
    matrix = factor @ active().mean_power(factor, source[None], np.ones(1), -0.5) @ factor.T
    return (matrix + matrix.T) / 2
