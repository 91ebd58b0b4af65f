"""An `OTAligner` as a model's step."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from skghofl._align.aligner import REFERENCES, OTAligner
from skghofl._align.marginal import stored_matrix
from skghofl._base.clients import client_groups, client_name, split_clients, with_clients
from skghofl._base.linalg import pack_triangle
from skghofl._base.provenance import stored_provenance, with_step
from skghofl._base.rows import remember_features
from skghofl._base.types import State
from skghofl._io.container import check_version, stored_array
from skghofl._model.step import Transformer
from skghofl._stats.affine import AffineMap
from skghofl._stats.federation import as_stats, uploads_of
from skghofl._stats.state import stored_names
from skghofl._stats.uploads import Uploads

_VERSION = 1


class AlignerStep(Transformer):
    label, classes = "aligner", (OTAligner,)
    per_client = True

    @property
    def record(self) -> str:
        return self.estimator._record()

    @property
    def reveals_clients(self) -> bool:
        return len(self.estimator._maps) > 1 and any(self.estimator._maps.values())

    def check_clients(self, clients: Sequence[str | None]) -> None:
        for client in clients:
            self.estimator._map(client)
        self.estimator._warn_of_absent(clients)

    def newcomers(self, clients: Iterable[str | None]) -> list[str]:
        """Those that it would align from their own rows."""
        return self.estimator._newcomers(clients)

    def admitting(self, maps: Mapping[str, AffineMap | None]) -> "AlignerStep":
        aligner = copy.copy(self.estimator)
        aligner._maps = aligner._maps | dict(maps)
        return AlignerStep(aligner)

    def aligning(self, newcomers: Uploads) -> "AlignerStep":
        """A copy with maps for these clients too, made without their labels."""
        return self.admitting(self.estimator._blind_maps(newcomers))

    def transform(self, rows: Any, clients: Any) -> Any:
        # A foreign step before it drops the ids.
        rows = rows if clients is None else with_clients(rows, clients)
        if self.estimator.handle_unknown == "align":  # a map made from one batch would be wrong
            self.check_clients(self.newcomers(client_groups(split_clients(rows)[1])))
        return self.estimator.transform(rows)

    def traced(self, provenance: Mapping[str, str], probe: Any) -> dict[str, str]:
        traced = with_step(provenance, "alignment", self.record)
        self.estimator._check_origin(provenance, "This site")
        return traced

    def adopt(self, record: str) -> bool:
        return hasattr(self.estimator, "clients_") and self.record == record

    def is_affine(self, n_features: int) -> bool:
        return True

    def fit_push(self, uploads: Uploads) -> Uploads:
        stats = as_stats(uploads)
        return uploads_of(self.estimator.fit_stats(stats).transform_stats(stats))

    def to_torch(self, modules: Any, n_features: int, client: str | None) -> list[Any]:
        own = self.estimator._map(client)
        return [] if own is None else [modules.affine(own.matrix, own.source, own.destination)]

    def to_state(self, client: Any) -> tuple[str, State]:
        check_is_fitted(aligner := self.estimator)
        maps, own_client = aligner._maps, aligner._own_client
        if client is not None:
            own_client = client_name(client)
            maps = {} if self.newcomers([own_client]) else {own_client: aligner._map(own_client)}
        return OTAligner.__name__, {
            "version": _VERSION,
            "params": {
                key: value for key, value in aligner.get_params().items() if key != "device"
            },
            "tau": aligner.tau_,
            "method": aligner.method_,
            "n_features": self.n_features_in,
            "feature_names": self.feature_names,
            "provenance": self.provenance,
            "reference": aligner._reference and aligner._reference.to_state(),
            "own_client": own_client,
            "absent": aligner._absent if client is None else (),
            "fitted_without_ids": aligner._fitted_without_ids,
            "maps": [{"client": key, "map": own and _map_state(own)} for key, own in maps.items()],
        }

    @classmethod
    def from_state(cls, estimator_class: Any, state: State) -> OTAligner:
        check_version(state["version"], _VERSION)
        aligner, size = estimator_class(**state["params"]), state["n_features"]
        remember_features(aligner, size, stored_names(state, size))
        aligner.tau_, aligner.method_ = float(state["tau"]), state.get("method", "marginal")
        aligner._provenance, stored = stored_provenance(state["provenance"]), state["reference"]
        aligner._reference = stored and REFERENCES[aligner.method_].from_state(stored, d=size)
        aligner._own_client = state["own_client"]
        aligner._absent = tuple(map(str, state.get("absent", ())))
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
    return AffineMap(source, stored_matrix(state, "matrix", size), destination)
