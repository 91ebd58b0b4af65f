"""The transformer that moves each client's rows, or statistics, toward a common reference."""

import copy
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from skghofl._align import marginal
from skghofl._align.label_aware import SiteReference
from skghofl._base.errors import InputError, by_caller, listing, setting, warn
from skghofl._base.kernels import using
from skghofl._base.labels import as_labels
from skghofl._base.linalg import pack_triangle
from skghofl._base.params import check_choice, check_number, is_auto
from skghofl._base.rows import (
    UNLABELLED,
    Sample,
    client_groups,
    declared_clients,
    keep_clients,
    read_rows,
    remember_features,
    split_clients,
    with_clients,
)
from skghofl._base.types import ClientIds, FloatArray, RowsLike, State
from skghofl._io.container import Shape, Triangle, check_version
from skghofl._spec.spec import AlignmentRecord, Spec, StepRecord
from skghofl._stats.denoising import as_fewer_rows
from skghofl._stats.federation import (
    Federation,
    Statistics,
    as_stats,
    refuse_statistics,
    uploads_of,
)
from skghofl._stats.maps import AffineMap, features_of, pushed
from skghofl._stats.moments import merge
from skghofl._stats.site_effects import SiteModel
from skghofl._stats.state import stored_names
from skghofl._stats.statistics import ClassStatistics
from skghofl._stats.step import LOST_IDS, Transformer
from skghofl._stats.summary import Summary
from skghofl._stats.uploads import Needs, Upload, Uploads, in_columns

if TYPE_CHECKING:
    from torch.nn import Module

ALIGNMENT_NEEDS = Needs("pooled", "Alignment", apart=True)

_VERSION = 1
_Reference = SiteReference | marginal.Reference
_REFERENCES: dict[str, type[_Reference]] = {
    "site-effect": SiteReference,
    "marginal": marginal.Reference,
}


class OTAligner(Transformer, OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    r"""Move every client's features toward a common Gaussian, by optimal transport.

    Each client gets an affine map. It applies to rows, whose client ids travel in ``X`` (see
    `with_clients`), and exactly as well to statistics, so alignment needs no second upload.

    Parameters
    ----------
    tau : float in [0, 1] or "auto", default="auto"
        The strength: 0 leaves rows alone, and 1 moves them all the way. ``"auto"`` is 0 where
        labels show no domain shift, and rises with the shift to 1, or to the paper's 0.4 for
        ``"marginal"``. Without labels it is 0.4. Later releases may choose better.
    method : {"auto", "site-effect", "marginal"}, default="auto"
        ``"site-effect"`` compares the clients class by class, so it tells domain shift from a
        difference in class mix. ``"marginal"`` is SLOT-Align, which moves each client's overall
        Gaussian toward their Bures-Wasserstein barycenter; it needs no labels, but takes class
        mix for domain shift. ``"auto"`` is the first wherever there are classes. Several
        labels a row, and numbers to predict, are no classes, and no map touches them.
    shrinkage : float in [0, 1], "oas", "ledoit-wolf" or "auto", default="auto"
        How far each client's covariance moves toward the sphere. ``"oas"`` is oracle
        approximating shrinkage, and ``"auto"`` adds care for clients with few rows a feature.
        ``"ledoit-wolf"`` is SLOT-Align's own, for ``"marginal"``. Uploads then need
        ``fourth_moment=True``.
    handle_unknown : {"error", "identity", "align"}, default="error"
        What happens to rows of a client that was neither fitted nor registered. ``"align"``
        makes its map from those very rows, without labels, so a row's result depends on the
        others that come with it. A client that the fitted ``X`` lists but has no rows of, as in
        cross-validation, is never an error: it gets the identity unless this is ``"align"``.
    device : {"cpu", "auto", "cuda", "cuda:N"}, default="cpu"
        Where to compute the barycenter and the maps.

    Attributes
    ----------
    clients_ : tuple of str
        The clients that have a map. One of three rows or fewer has the identity.
    tau_ : float
        The strength used.
    method_ : {"site-effect", "marginal"}
        The method used.
    mean_ : ndarray of shape (n_features,)
        The reference's mean, unless no client was large enough to define a reference.
    covariance_ : ndarray of shape (n_features, n_features)
        The reference's covariance, likewise. For ``"site-effect"``, it is that within classes.
    n_features_in_ : int
        The number of features in a row.
    feature_names_in_ : ndarray of shape (n_features,)
        The columns' names, set only where they have names.

    See Also
    --------
    PersonalizedClassifier : Gives each client a head instead, and leaves the rows alone.
    with_clients : Attaches client ids to rows.
    plot_site_differences : Shows how the clients differ.

    Notes
    -----
    Client :math:`k`, whose rows have the mean :math:`\bar x_k`, gets the map

    .. math::

        x \mapsto (1 - \tau)\, x + \tau \big(\bar x_k + M_k (x - \bar x_k) - o_k\big).

    For ``"marginal"``, the offset :math:`o_k` is :math:`\bar x_k` less the mean of all rows.
    :math:`M_k` transports the client's shrunk covariance :math:`\hat\Sigma_k` to the barycenter
    :math:`\Sigma_\ast`, in which the client weighs by its share :math:`w_k` of the rows:

    .. math::

        \Sigma_\ast &= \sum_k w_k
        \left(\Sigma_\ast^{1/2}\, \hat\Sigma_k\, \Sigma_\ast^{1/2}\right)^{1/2}, \\
        M_k &= \Sigma_\ast^{1/2}
        \left(\Sigma_\ast^{1/2}\, \hat\Sigma_k\, \Sigma_\ast^{1/2}\right)^{-1/2} \Sigma_\ast^{1/2}.

    For ``"site-effect"``, :math:`o_k` is the shift that the client's classes have in common.
    :math:`M_k` matches the size of its spread, and moves its shape part of the way to the clients'
    mean shape. :doc:`/theory` has those formulas.

    References
    ----------
    - Berardini, Pastore and Murino, *Distribution Alignment for One-Shot Federated Learning via
      Optimal Transport*, ICML 2026, arXiv 2606.16655. The source of SLOT-Align.
    - Álvarez-Esteban, del Barrio, Cuesta-Albertos and Matrán, *A fixed-point approach to
      barycenters in Wasserstein space*, 2016, arXiv 1511.05355.
    - Chen, Wiesel, Eldar and Hero, *Shrinkage Algorithms for MMSE Covariance Estimation*, IEEE
      Transactions on Signal Processing 58(10), 2010. The source of OAS.

    Examples
    --------
    >>> from skghofl import with_clients
    >>> X = with_clients([[0.0], [1], [2], [3], [10], [11], [12], [13]], ["a"] * 4 + ["b"] * 4)
    >>> OTAligner(tau=1).fit_transform(X).to_numpy().ravel().round(3).tolist()
    [5.0, 6.0, 7.0, 8.0, 5.0, 6.0, 7.0, 8.0]
    """

    step_name = "aligner"
    shown_attributes = (*Transformer.shown_attributes, "clients_", "method_", "tau_")
    per_client = True

    _reference: _Reference | None
    _maps: dict[str, AffineMap | None]  # None is the identity
    _own_client: str | None  # whose rows those without ids are
    _absent: tuple[str, ...] = ()  # clients that were listed at the fit, and had no rows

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

    def fit(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Gather each client's statistics and fit the maps.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows, with their client ids (see `with_clients`).
        y : array-like of shape (n_samples,), default=None
            Each row's class, which ``"site-effect"`` needs. Targets that are not classes are
            ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            Frequencies: a weight of 2 counts a row twice, and 0 leaves it out.

        Returns
        -------
        self
            The fitted aligner.
        """
        refuse_statistics(X)
        sample = Sample.of(read_rows(self, X, reset=True), _classes_or_none(y), sample_weight)
        self._fit_uploads(self._uploads_of(sample))
        listed = declared_clients(split_clients(X)[0])
        self._absent = tuple(name for name in listed if name not in self._maps)
        return self

    def fit_stats(self, stats: Statistics) -> Self:
        """Fit the maps from the clients' statistics, without any rows.

        Parameters
        ----------
        stats : Federation
            Each client's statistics, with at least pooled moments. ``"marginal"`` takes
            label-free ones too.

        Returns
        -------
        self
            The fitted aligner.
        """
        return self._fit_uploads(uploads_of(stats))

    def _fit_uploads(self, uploads: Uploads) -> Self:
        self._check_params()
        if uploads.spec.targets is not None and self.tau != 0:
            marginal.check_target_skew(uploads.by_client(), is_chosen=self.method == "marginal")
        with using(self.device):
            return self._fit_clients(_by_client(uploads))

    def _uploads_of(self, sample: Sample) -> Uploads:
        with_fourth = self.shrinkage == marginal.LEDOIT_WOLF
        return Uploads.of_sample(sample, "pooled", Spec(), with_fourth=with_fourth)

    def _check_params(self) -> None:
        check_number("tau", self.tau, 0, 1, auto=True)
        check_choice("method", self.method, ("auto", *_REFERENCES))
        check_choice("handle_unknown", self.handle_unknown, ("error", "identity", "align"))
        if isinstance(self.shrinkage, str):
            check_choice("shrinkage", self.shrinkage, ("auto", "oas", marginal.LEDOIT_WOLF))
        else:
            check_number("shrinkage", self.shrinkage, 0, 1)

    def _fit_clients(self, clients: dict[str, Summary]) -> Self:
        usable = {name: s for name, s in clients.items() if marginal.is_mappable(s.moments)}
        first = next(iter(clients.values()))
        method = self._choose_method(clients)
        if len(clients) == 1:
            cure = by_caller(python=f"{LOST_IDS} Or give a Federation.", command="Give several.")
            warn(f"There is one client, so there is nothing to align. {cure}")
        matrices: dict[str, FloatArray] = {}
        if not usable:
            self._reference, self.tau_ = None, self._choose_tau(0)
        elif method == "marginal":
            self._fit_marginal(usable)
        else:
            matrices = self._fit_site_effects(usable)
        self.method_, self._spec = method, first.spec
        remember_features(self, first.n_features, first.feature_names)
        self._maps = (
            dict.fromkeys(clients) if len(clients) == 1 else self._maps_of(clients, matrices)
        )
        unnamed = len(clients) == 1 and first.contributions[0].client is None
        self._own_client = next(iter(clients)) if unnamed else None
        self._fitted_without_ids, self._absent = unnamed, ()
        return self

    def _choose_method(self, clients: dict[str, Summary]) -> str:
        unlabelled = [name for name, summary in clients.items() if not summary.labelled]
        if self.method == "site-effect" and unlabelled and len(clients) > 1:
            raise InputError(
                f"method='site-effect' compares clients class by class, but {listing(unlabelled)} "
                "came without labels of one class a row. Give those, or use method='marginal'."
            )
        is_marginal = bool(unlabelled) or self.method == "marginal"
        if self.shrinkage == marginal.LEDOIT_WOLF and not is_marginal:
            raise InputError(f"Ledoit and Wolf's shrinkage needs {setting('method', 'marginal')}.")
        return "marginal" if is_marginal else "site-effect"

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

    def register(self, stats: Statistics) -> Self:
        """Give new clients a map toward the reference, which stays as it is.

        Parameters
        ----------
        stats : ClassStatistics or Federation
            Of named clients, with or without labels, made as the fitted ones were.

        Returns
        -------
        self
            The aligner, with the new maps.
        """
        check_is_fitted(self)
        clients = _by_client(uploads_of(stats).map(self._conform))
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
        if reference is None or not self.tau_:
            return maps
        for name in clients.keys() - tiny:
            client = clients[name]
            if isinstance(reference, SiteReference):
                matrix = matrices[name] if name in matrices else reference.matrix_of(client)
                maps[name] = reference.map_of(client, matrix, self.tau_)
            else:
                maps[name] = reference.map_of(client.moments, self.shrinkage, self.tau_)
        return maps

    def transform(self, X: ArrayLike) -> RowsLike:
        """Send each row through its client's map.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows, with their client ids (see `with_clients`).

        Returns
        -------
        DataFrame or ndarray of shape (n_samples, n_features)
            The aligned rows, as a DataFrame if there are client ids or column names to keep.
        """
        check_is_fitted(self)
        rows = read_rows(self, X, reset=False)
        aligned = rows.values.astype(np.float64)
        groups = client_groups(rows.clients)
        maps: dict[str, AffineMap | None] = {}
        if new := self.newcomers(groups):
            positions = np.concatenate([groups[client] for client in new])
            sample = Sample.of(rows.take(positions), UNLABELLED)
            maps = self._blind_maps(self._uploads_of(sample))
        self._warn_of_absent(groups)
        for client, index in groups.items():
            if (move := maps[client] if client in maps else self._map(client)) is not None:
                aligned[index] = move(aligned[index])
        return keep_clients(aligned, X, rows.feature_names)

    def transform_stats(self, stats: Statistics) -> ClassStatistics | Federation:
        """Return the statistics that the aligned rows would have.

        Parameters
        ----------
        stats : ClassStatistics or Federation
            One client's statistics, or several kept apart. A sum of clients has no one map.

        Returns
        -------
        ClassStatistics or Federation
            The aligned statistics, as the same type.
        """
        check_is_fitted(self)
        return as_stats(self.push(uploads_of(stats)))

    def push(self, uploads: Uploads) -> Uploads:
        record, maps = self._record, {}
        if new := self.newcomers(uploads.parts()):
            maps = self._blind_maps(Uploads(each for each in uploads.apart() if each.client in new))

        def align(given: Upload, named: Upload) -> Upload:
            summary, client = self._conform(given.summary), named.client
            move = maps[client] if client in maps else self._map(client)
            if move is not None:
                summary = replace(summary, moments=pushed(summary, move))
            return Upload(given.client, summary.with_spec(summary.spec.after(record)))

        return Uploads(map(align, uploads, uploads.apart()))  # a sum has no one map

    def newcomers(self, clients: Iterable[str | None]) -> list[str]:
        """Those whose maps are to come from their own rows."""
        if self.handle_unknown != "align" or self._fitted_without_ids:
            return []
        return [client for client in clients if client and client not in self._maps]

    def admitting(self, maps: Mapping[str, AffineMap | None]) -> Self:
        """A copy with these further maps."""
        aligner: Self = copy.copy(self)
        aligner._maps = {**self._maps, **maps}
        return aligner

    def aligning(self, newcomers: Uploads) -> Self:
        """A copy with maps for these clients too, made without their labels."""
        return self.admitting(self._blind_maps(newcomers))

    def _blind_maps(self, newcomers: Uploads) -> dict[str, AffineMap | None]:
        with using(self.device):
            return self._maps_of(_by_client(newcomers.map(self._conform).map(_label_free)), {})

    def check_clients(self, clients: Sequence[str | None]) -> None:
        for client in clients:
            self._map(client)
        self._warn_of_absent(clients)

    def _warn_of_absent(self, clients: Iterable[str | None]) -> None:
        absent = set(self._absent).intersection(clients).difference(self._maps)
        if absent and self.handle_unknown == "error" and any(self._maps.values()):
            warn(
                f"The aligner was fitted with no rows of {listing(sorted(absent))}, which so stay "
                f"as they are. {setting('handle_unknown', 'align')} would align them."
            )

    def _map(self, client: str | None) -> AffineMap | None:
        if self._fitted_without_ids:
            return None
        client = client or self._own_client
        if client is None:
            cure = by_caller(
                python=f"{LOST_IDS} Or name one as client, where that is a keyword.",
                command="Name one, with --client.",
            )
            raise InputError(
                f"The aligner has a map for each of {listing(self._maps)}, but there are no "
                f"client ids. {cure}"
            )
        if client in self._maps or self.handle_unknown == "identity":
            return self._maps.get(client)
        if self.handle_unknown == "error" and client in self._absent:
            return None
        tool = by_caller(python="OTAligner.register", command="skghofl align --into")
        cure = (
            ": only prediction and evaluation make a map from the rows at hand"
            if self.handle_unknown == "align"
            else f", or fit with {setting('handle_unknown', 'identity')} or 'align'"
        )
        raise InputError(
            f"The aligner has no map for {client!r}, only for {listing(self._maps)}. Register "
            f"it ({tool}){cure}."
        )

    def _conform(self, summary: Summary) -> Summary:
        """Hold later statistics to those of the fit."""
        self._check_origin(summary.spec, summary.name)
        targets = summary.spec.targets.column_names if summary.spec.targets else ()
        names = self.input_names and (*self.input_names, *targets)
        return in_columns(summary, self.n_features_in_ + len(targets), names, "the aligner")

    def _check_origin(self, spec: Spec, name: str) -> None:
        ours, theirs = _origin(self.spec), _origin(spec)
        # Nothing may be known of rows in a Pipeline, and then there is nothing to compare.
        if ours.provenance and theirs.provenance and (difference := ours.difference(theirs)):
            raise InputError(
                f"{name} has {difference.theirs}, but the aligner was fitted with "
                f"{difference.ours}. Use the same."
            )

    @property
    def clients_(self) -> tuple[str, ...]:
        """The names of the clients that have a map."""
        check_is_fitted(self)
        return tuple(self._maps)

    @property
    def mean_(self) -> FloatArray:
        """The reference's mean, of shape (n_features,)."""
        return self._fitted_reference().mean.copy()

    @property
    def covariance_(self) -> FloatArray:
        """The reference's covariance, of shape (n_features, n_features)."""
        return self._fitted_reference().covariance.copy()

    def _fitted_reference(self) -> _Reference:
        check_is_fitted(self)
        if self._reference is None:
            raise AttributeError("No client was large enough to define a reference.")
        return self._reference

    @property
    def _record(self) -> AlignmentRecord:
        """What statistics say of this alignment; the same in every client's copy."""
        check_is_fitted(self)
        stored = {} if self._reference is None else self._reference.to_state()
        arrays = [value for value in stored.values() if isinstance(value, np.ndarray)]
        digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
        return AlignmentRecord(f"OTAligner {self.method_}, tau {self.tau_:g}, sha256:{digest[:32]}")

    def spec_after(self, spec: Spec, probe: RowsLike | None) -> Spec:
        self._check_origin(spec, "This site")
        return spec.after(self._record)

    def matches(self, record: StepRecord) -> bool:
        return self.input_width is not None and self._record == record

    def apply(self, rows: RowsLike, clients: ClientIds) -> RowsLike:
        rows = rows if clients is None else with_clients(rows, clients)
        if self.handle_unknown == "align":  # a map made from one batch would be wrong
            self.check_clients(self.newcomers(client_groups(split_clients(rows)[1])))
        return self.transform(rows)

    def is_affine(self, n_features: int) -> bool:
        return True

    def fit_push(self, uploads: Uploads) -> Uploads:
        return self._fit_uploads(uploads).push(uploads)

    def to_torch(self, modules: ModuleType, n_features: int, client: str | None) -> list["Module"]:
        move = self._map(client)
        return [] if move is None else [modules.affine(move.matrix, move.source, move.destination)]

    @property
    def reveals_clients(self) -> bool:
        return len(self._maps) > 1 and any(self._maps.values())

    def stored_form(self, client: str | None) -> tuple[str, State]:
        check_is_fitted(self)
        maps = self._maps
        if client is not None:
            maps = {} if self.newcomers([client]) else {client: self._map(client)}
        return OTAligner.__name__, {
            "version": _VERSION,
            "params": {key: value for key, value in self.get_params().items() if key != "device"},
            "tau": self.tau_,
            "method": self.method_,
            "n_features": self.n_features_in_,
            "feature_names": self.input_names,
            "provenance": self.spec.provenance,
            "reference": self._reference and self._reference.to_state(),
            "own_client": client or self._own_client,
            "absent": self._absent if client is None else (),
            "fitted_without_ids": self._fitted_without_ids,
            "maps": [{"client": name, "map": _map_state(move)} for name, move in maps.items()],
        }

    @classmethod
    def restored(cls, state: State) -> Self:
        check_version(state["version"], _VERSION)
        aligner: Self = cls(**state["params"])
        width, reference = state["n_features"], state["reference"]
        remember_features(aligner, width, stored_names(state, width))
        aligner.tau_, aligner.method_ = float(state["tau"]), state.get("method", "marginal")
        aligner._spec = Spec.stored(state["provenance"])
        aligner._reference = reference and _REFERENCES[aligner.method_].from_state(
            reference, d=width
        )
        aligner._own_client = state["own_client"]
        aligner._absent = tuple(map(str, state.get("absent", ())))
        aligner._fitted_without_ids = state["fitted_without_ids"]
        aligner._maps = {
            entry["client"]: _stored_map(entry["map"], width) for entry in state["maps"]
        }
        return aligner


def _map_state(move: AffineMap | None) -> State | None:
    if move is None:
        return None
    is_symmetric = np.array_equal(move.matrix, move.matrix.T)
    matrix = pack_triangle(move.matrix) if is_symmetric else move.matrix
    return {"source": move.source, "matrix": matrix, "destination": move.destination}


def _stored_map(state: State | None, width: int) -> AffineMap | None:
    if state is None:
        return None
    sizes, is_packed = {"d": width}, state["matrix"].ndim == 1
    matrix = Triangle("d", "d", symmetric=True) if is_packed else Shape("d", "d")
    source, destination = (Shape("d").read(state, end, sizes) for end in ("source", "destination"))
    return AffineMap(source, matrix.read(state, "matrix", sizes), destination)


def _origin(spec: Spec) -> Spec:
    """How the features were made. A second round may have targets, and a study of its own."""
    facts = {name: text for name, text in spec.facts.items() if name != "study"}
    return replace(spec, facts=facts, targets=None)


def _label_free(summary: Summary) -> Summary:
    """The pooled statistics that the same rows would give without their labels."""
    pooled = summary.require("pooled", ALIGNMENT_NEEDS.purpose)
    moments = merge([pooled.moments], np.zeros(len(summary.classes), np.int64))
    moments = moments.but(fourth=pooled.moments.fourth)
    return replace(summary, classes=np.array([""]), moments=moments, labelled=False)


def _without_targets(summary: Summary) -> Summary:
    """The statistics of the features alone, which are label-free if they had targets."""
    if summary.spec.targets is None:
        return summary
    (width, names), n_columns = features_of(summary), summary.n_features
    cut = AffineMap(np.zeros(n_columns), np.eye(n_columns, width), np.zeros(width))
    features = replace(summary, moments=cut.push(summary.moments), feature_names=names)
    return _label_free(features.with_spec(replace(summary.spec, targets=None)))


def _by_client(uploads: Uploads) -> dict[str, Summary]:
    clients = uploads.apart().require(ALIGNMENT_NEEDS).by_client()
    return {name: _without_targets(as_fewer_rows(summary)) for name, summary in clients.items()}


def _classes_or_none(y: ArrayLike | None) -> object:
    """A Pipeline hands on whatever its last step learns from, which need not be classes."""
    try:
        return as_labels(y)
    except ValueError:
        return UNLABELLED
