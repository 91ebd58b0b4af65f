"""The transformer that moves each client's rows, or statistics, toward a common reference."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from skghofl._align import marginal
from skghofl._align.label_aware import SiteReference
from skghofl._base.clients import client_groups, client_name, keep_clients
from skghofl._base.errors import InputError, listing, warn
from skghofl._base.kernels import using
from skghofl._base.labels import as_labels
from skghofl._base.linalg import pack_triangle
from skghofl._base.params import check_choice, check_number, is_auto
from skghofl._base.provenance import describe_field, first_difference, stored_provenance, with_step
from skghofl._base.rows import feature_names_of, read_rows, remember_features
from skghofl._base.types import FloatArray, State
from skghofl._io.container import check_version, stored_array
from skghofl._stats.accumulate import UNLABELLED, Sample
from skghofl._stats.affine import AffineMap
from skghofl._stats.denoising import as_fewer_rows
from skghofl._stats.federation import Federation, as_federation, map_uploads, split_sample
from skghofl._stats.ledger import in_columns
from skghofl._stats.site_effects import SiteModel
from skghofl._stats.state import stored_names
from skghofl._stats.summary import Summary, add

_VERSION = 1
_REFERENCES: dict[str, Any] = {"site-effect": SiteReference, "marginal": marginal.Reference}
ALIGNMENT_PREFIX = "OTAligner "  # how its record in a provenance begins


class OTAligner(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Move every client's features toward a common Gaussian, by optimal transport.

    Each client gets an affine map. It applies to rows, whose client ids travel in ``X`` (see
    `with_clients`), and exactly as well to statistics, so alignment needs no second upload.

    Parameters
    ----------
    tau : float in [0, 1] or "auto", default="auto"
        The strength: 0 leaves rows alone, and 1 moves them all the way. ``"auto"`` is 0 where
        labels show no domain shift, and rises with the shift to 1, or to the paper's 0.4 for
        ``"marginal"``. Later releases may choose better.
    method : {"auto", "site-effect", "marginal"}, default="auto"
        ``"site-effect"`` compares the clients class by class, so it tells domain shift from a
        difference in class mix. ``"marginal"`` is SLOT-Align, which moves each client's overall
        Gaussian toward their Bures-Wasserstein barycenter; it needs no labels, but takes class
        mix for domain shift. ``"auto"`` is the first wherever there are labels.
    shrinkage : float in [0, 1], "oas" or "auto", default="auto"
        Of each client's covariance toward the sphere. ``"auto"`` is OAS, with more care for
        clients that have few rows a feature.
    handle_unknown : {"error", "identity"}, default="error"
        What happens to rows of a client that was neither fitted nor registered.
    device : {"cpu", "auto", "cuda", "cuda:N"}, default="cpu"
        Where to compute the barycenter and the maps.

    Attributes
    ----------
    clients_ : tuple of str
        The clients that have a map. One of three rows or fewer has the identity.
    tau_ : float
    method_ : {"site-effect", "marginal"}
    mean_ : ndarray of shape (n_features,)
    covariance_ : ndarray of shape (n_features, n_features)
        The reference, unless no client was large enough to define one. For
        ``"site-effect"``, the covariance is that within classes.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Set only where the columns have names.

    Examples
    --------
    >>> from skghofl import with_clients
    >>> X = with_clients([[0.0], [1], [2], [3], [10], [11], [12], [13]], ["a"] * 4 + ["b"] * 4)
    >>> OTAligner(tau=1).fit_transform(X).to_numpy().ravel().round(3).tolist()
    [5.0, 6.0, 7.0, 8.0, 5.0, 6.0, 7.0, 8.0]
    """

    _reference: marginal.Reference | SiteReference | None
    _maps: dict[str, AffineMap | None]  # None is the identity
    _own_client: str | None  # whose rows those without ids are

    def __init__(
        self,
        tau: float | str = "auto",
        *,
        method: str = "auto",
        shrinkage: float | str = "auto",
        handle_unknown: str = "error",
        device: str = "cpu",
    ) -> None:
        self.tau = tau
        self.method = method
        self.shrinkage = shrinkage
        self.handle_unknown = handle_unknown
        self.device = device

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Gather each client's statistics and fit the maps."""
        sample = Sample.of(read_rows(self, X, reset=True), _classes_or_none(y), sample_weight)
        return self.fit_stats(Federation._of(split_sample(sample, "pooled", {})))

    def fit_stats(self, stats: Any) -> Self:
        """Fit the maps from a `Federation`; ``"marginal"`` takes label-free statistics too."""
        check_number("tau", self.tau, 0, 1, auto=True)
        check_choice("method", self.method, ("auto", *_REFERENCES))
        check_choice("handle_unknown", self.handle_unknown, ("error", "identity"))
        if isinstance(self.shrinkage, str):
            check_choice("shrinkage", self.shrinkage, ("auto", "oas"))
        else:
            check_number("shrinkage", self.shrinkage, 0, 1)
        with using(self.device):
            return self._fit_clients(_by_client(stats))

    def _fit_clients(self, clients: dict[str, Summary]) -> Self:
        usable = {name: s for name, s in clients.items() if marginal.is_mappable(s.moments)}
        first = next(iter(clients.values()))
        method = self._choose_method(clients)
        if len(clients) == 1:
            warn(
                "There is one client, so there is nothing to align. Attach ids to the rows with "
                "with_clients, or give a Federation of several."
            )
        matrices: dict[str, FloatArray] = {}
        if not usable:
            self._reference, self.tau_ = None, self._choose_tau(0)
        elif method == "marginal":
            self._fit_marginal(usable)
        else:
            matrices = self._fit_site_effects(usable)
        self.method_, self._provenance = method, dict(first.provenance)
        remember_features(self, first.n_features, first.feature_names)
        self._maps = (
            dict.fromkeys(clients) if len(clients) == 1 else self._maps_of(clients, matrices)
        )
        unnamed = len(clients) == 1 and first.contributions[0].client is None
        self._own_client = next(iter(clients)) if unnamed else None
        self._fitted_without_ids = unnamed
        return self

    def _choose_method(self, clients: dict[str, Summary]) -> str:
        unlabelled = [name for name, summary in clients.items() if not summary.labelled]
        if self.method == "site-effect" and unlabelled and len(clients) > 1:
            raise InputError(
                f"method='site-effect' compares clients class by class, but {listing(unlabelled)} "
                "came without labels. Give labels, or use method='marginal'."
            )
        return "marginal" if unlabelled or self.method == "marginal" else "site-effect"

    def _choose_tau(self, automatic: float) -> float:
        return float(automatic if is_auto(self.tau) else self.tau)

    def _fit_marginal(self, clients: dict[str, Summary]) -> None:
        summaries = list(clients.values())
        judged = is_auto(self.tau) and len(clients) > 1 and summaries[0].labelled
        shift = SiteModel.of(summaries).shift if judged else 1
        tau = self._choose_tau(marginal.USUAL_TAU * shift)
        if len(clients) > 1 and tau > 0:
            marginal.warn_of_label_skew(clients)
        self._reference = marginal.Reference.of([s.moments for s in summaries], self.shrinkage)
        self.tau_ = tau

    def _fit_site_effects(self, clients: dict[str, Summary]) -> dict[str, FloatArray]:
        """Return the matrices that reshape the clients, which the reference depends on."""
        summaries = list(clients.values())
        reference = SiteReference.of(summaries, self.shrinkage)
        self._reference, self.tau_ = reference, self._choose_tau(reference.shift)
        if not (self.tau_ and reference.shift):
            return {}
        matrices = {name: reference.matrix_of(summary) for name, summary in clients.items()}
        self._reference = reference.refitted(summaries, list(matrices.values()))
        return matrices

    def register(self, stats: Any) -> Self:
        """Give new clients a map toward the reference, which stays as it is.

        Parameters
        ----------
        stats : ClassStatistics or Federation
            Of named clients, with or without labels, made as the fitted ones were.
        """
        check_is_fitted(self)
        clients = {name: self._conform(summary) for name, summary in _by_client(stats).items()}
        if known := [name for name in clients if name in self._maps]:
            raise InputError(f"{listing(known)} has a map already. Fit again to replace it.")
        with using(self.device):
            self._maps = self._maps | self._maps_of(clients, {})
        self._fitted_without_ids = False
        return self

    def _maps_of(
        self, clients: dict[str, Summary], matrices: Mapping[str, FloatArray]
    ) -> dict[str, AffineMap | None]:
        maps: dict[str, AffineMap | None] = dict.fromkeys(clients)
        if tiny := [name for name, s in clients.items() if not marginal.is_mappable(s.moments)]:
            warn(
                f"{listing(tiny)} has fewer than {marginal.MIN_ROWS} rows, or only identical "
                "ones, which is too little to align, so its rows stay as they are."
            )
        reference = self._reference
        for name in clients.keys() - tiny if self.tau_ > 0 else ():
            client = clients[name]
            if isinstance(reference, SiteReference):
                matrix = matrices[name] if name in matrices else reference.matrix_of(client)
                maps[name] = reference.map_of(client, matrix, self.tau_)
            elif reference is not None:
                maps[name] = reference.map_of(client.moments, self.shrinkage, self.tau_)
        return maps

    def transform(self, X: Any) -> Any:
        """Send each row through its client's map."""
        check_is_fitted(self)
        rows = read_rows(self, X, reset=False)
        aligned = rows.values.astype(np.float64)
        for client, index in client_groups(rows.clients).items():
            if (own := self._map(client)) is not None:
                aligned[index] = own(aligned[index])
        return keep_clients(aligned, X, rows.feature_names)

    def transform_stats(self, stats: Any) -> Any:
        """Return the statistics that the aligned rows would have, as the same type."""
        check_is_fitted(self)
        record = self._record()

        def align(client: str, summary: Summary) -> Summary:
            summary, own = self._conform(summary), self._map(client)
            if own is not None:
                summary = replace(summary, moments=own.push(summary.moments))
            return replace(summary, provenance=with_step(summary.provenance, "alignment", record))

        as_federation(stats)  # a sum of several clients has no one map
        return map_uploads(stats, align)

    def _map(self, client: str | None) -> AffineMap | None:
        if self._fitted_without_ids:
            return None
        client = client or self._own_client
        if client is None:
            raise InputError(
                "The aligner has a map for each client, but there are no client ids. Name one of "
                f"{listing(self._maps)} (--client), or attach ids to the rows with with_clients."
            )
        if client not in self._maps and self.handle_unknown != "identity":
            raise InputError(
                f"The aligner has no map for {client!r}, only for {listing(self._maps)}. Register "
                "it (skghofl align --into), or fit with handle_unknown='identity'."
            )
        return self._maps.get(client)

    def _conform(self, summary: Summary) -> Summary:
        """Hold later statistics to those of the fit."""
        self._check_origin(summary.provenance, summary.name)
        return in_columns(summary, self.n_features_in_, feature_names_of(self), "the aligner")

    def _check_origin(self, provenance: Any, name: str) -> None:
        # Rows in a Pipeline carry no provenance, and then there is nothing to compare.
        if (
            self._provenance
            and provenance
            and (key := first_difference(self._provenance, provenance))
        ):
            raise InputError(
                f"{name} has {describe_field(provenance, key)}, but the aligner was fitted with "
                f"{describe_field(self._provenance, key)}. Use the same."
            )

    @property
    def clients_(self) -> tuple[str, ...]:
        check_is_fitted(self)
        return tuple(self._maps)

    @property
    def _reveals_clients(self) -> bool:
        return len(self._maps) > 1 and any(self._maps.values())

    @property
    def mean_(self) -> Any:
        return self._fitted_reference().mean.copy()

    @property
    def covariance_(self) -> Any:
        return self._fitted_reference().covariance.copy()

    def _fitted_reference(self) -> marginal.Reference | SiteReference:
        check_is_fitted(self)
        if self._reference is None:
            raise AttributeError("No client was large enough to define a reference.")
        return self._reference

    def _record(self) -> str:
        """What provenance says of this alignment; the same in every client's copy."""
        check_is_fitted(self)
        stored = {} if self._reference is None else self._reference.to_state()
        arrays = [value for value in stored.values() if isinstance(value, np.ndarray)]
        digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
        return f"{ALIGNMENT_PREFIX}{self.method_}, tau {self.tau_:g}, sha256:{digest[:32]}"

    def _to_state(self, client: Any = None) -> State:
        check_is_fitted(self)
        maps, own_client = self._maps, self._own_client
        if client is not None:
            own_client = client_name(client)
            maps = {own_client: self._map(own_client)}
        return {
            "version": _VERSION,
            "params": {
                name: value for name, value in self.get_params().items() if name != "device"
            },
            "tau": self.tau_,
            "method": self.method_,
            "n_features": self.n_features_in_,
            "feature_names": feature_names_of(self),
            "provenance": self._provenance,
            "reference": self._reference and self._reference.to_state(),
            "own_client": own_client,
            "fitted_without_ids": self._fitted_without_ids,
            "maps": [
                {"client": name, "map": own and _map_state(own)} for name, own in maps.items()
            ],
        }

    @classmethod
    def _from_state(cls, state: State) -> Self:
        check_version(state["version"], _VERSION)
        aligner, size = cls(**state["params"]), state["n_features"]
        remember_features(aligner, size, stored_names(state, size))
        aligner.tau_ = float(state["tau"])
        aligner._provenance = stored_provenance(state["provenance"])
        aligner.method_ = state.get("method", "marginal")
        aligner._reference = state["reference"] and _REFERENCES[aligner.method_].from_state(
            state["reference"], size
        )
        aligner._own_client = state["own_client"]
        aligner._fitted_without_ids = state["fitted_without_ids"]
        aligner._maps = {
            entry["client"]: entry["map"] and _stored_map(entry["map"], size)
            for entry in state["maps"]
        }
        return aligner


def _map_state(own: AffineMap) -> State:
    is_symmetric = np.array_equal(own.matrix, own.matrix.T)
    return {**vars(own), "matrix": pack_triangle(own.matrix) if is_symmetric else own.matrix}


def _stored_map(state: State, size: int) -> AffineMap:
    source, destination = (stored_array(state, name, size) for name in ("source", "destination"))
    if state["matrix"].ndim == 2:
        return AffineMap(source, stored_array(state, "matrix", size, size), destination)
    return AffineMap(source, marginal.stored_matrix(state, "matrix", size), destination)


def _by_client(stats: Any) -> dict[str, Summary]:
    return {
        name: as_fewer_rows(add([part.require("pooled", "Alignment") for part in parts]))
        for name, parts in as_federation(stats)._parts.items()
    }


def _classes_or_none(y: Any) -> Any:
    """A Pipeline hands on whatever its last step learns from, which need not be classes."""
    try:
        return as_labels(y)
    except ValueError:
        return UNLABELLED
