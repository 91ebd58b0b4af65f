"""An embedder as a model's first step."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

from skghofl._base.errors import InputError, warn
from skghofl._base.provenance import describe_field, stored_provenance, without_steps
from skghofl._base.types import State
from skghofl._features.embedder import Embedder
from skghofl._features.registry import EMBEDDERS
from skghofl._io.container import check_version
from skghofl._model.step import Step, Transformer

_VERSION = 1
# What an embedder knows of its inputs. The device, cache and batch size belong to a machine.
_INPUT_PARAMS = ("image_shape", "pixel_range")


class EmbedderStep(Step):
    label, classes = "embed", EMBEDDERS

    @classmethod
    def choose(cls, kind: str, encoder: str | None) -> tuple[Any, dict[str, str]]:
        """The class that runs this encoder, and its parameter for each setting of a study."""
        able = [c for c in cls.classes if c._kind == kind and (encoder or "").startswith(c._prefix)]
        chosen = max(able, key=lambda each: len(each._prefix))
        return chosen, {"encoder": "model", **chosen._study_settings}

    @classmethod
    def recorded(cls, provenance: Mapping[str, str], **params: Any) -> Self:
        """The embedder that a provenance describes, pinned to it and not yet loaded."""
        named = {each.__name__: each for each in cls.classes}.get(provenance["embedder"])
        if named is None:
            raise InputError(f"This release has no {provenance['embedder']}. Upgrade skghofl.")
        embedder = named(**named._params_from(provenance) | params)
        embedder._pinned = without_steps(provenance)
        return cls(embedder)

    @property
    def kind(self) -> str:
        return self.estimator._kind

    @property
    def provenance(self) -> Mapping[str, str]:
        return getattr(self.estimator, "_pinned", {})

    def encoder(self) -> Any:
        """Load the network, and refuse any but the one that is pinned."""
        return self.estimator._encoder()

    def as_transformer(self) -> Transformer:
        raise InputError(f"{type(self.estimator).__name__} must be the Pipeline's first step.")

    def inputs(self, X: Any) -> Sequence[Any]:
        return self.estimator._inputs(X, reset=False)

    def name_of(self, item: Any, row: int) -> str:
        return self.estimator._name(item, row)

    @property
    def batch_size(self) -> int:
        return self.estimator._batch_size

    def inputs_per_batch(self) -> int:
        return self.batch_size

    def running(self) -> AbstractContextManager[None]:
        return self.estimator._running()

    def embed_all(self, batches: Iterable[Any], n_inputs: int = 0) -> Iterator[Any]:
        return self.estimator._embed_all(batches, n_inputs)

    def traced(self, declared: Mapping[str, str]) -> dict[str, str]:
        """The provenance of its rows, with what a user declares."""
        own = self.estimator._provenance()
        if key := next((key for key in own if declared.get(key, own[key]) != own[key]), None):
            raise InputError(f"provenance declares {key} {declared[key]}, but it is {own[key]}.")
        return own | dict(declared) | self.precision_record()

    def precision_record(self) -> dict[str, str]:
        return self.estimator._precision_record()

    def row_by_row(self) -> Self:
        """A copy that embeds each input alone, as a bound on one row's effect needs.

        Rounding depends on a batch's shape, so one input would move its neighbours' rows a little.
        """
        self.encoder()
        embedder = copy.copy(self.estimator)
        cache = embedder.cache and os.path.join(embedder.cache, "row-by-row")
        embedder.set_params(batch_size=1, cache=cache)._loaded = self.estimator._loaded
        return type(self)(embedder)

    def for_workers(self, provenance: Mapping[str, str]) -> Self:
        """A copy for other machines, which refuses weights that differ from these."""
        embedder = copy.copy(self.estimator)
        paths = {name: getattr(embedder, name) for name in ("weights", "cache")}
        embedder.set_params(**{name: p and os.path.abspath(p) for name, p in paths.items()})
        embedder._pinned, embedder.progress = without_steps(provenance), False
        return type(self)(embedder)

    def pin(self, provenance: Mapping[str, str], n_features: int | None) -> None:
        """Hold it to statistics. Of those from bare rows, check what little is known."""
        if "embedder" in provenance:
            self.estimator._pin(without_steps(provenance))
            return
        own, width = self.estimator._provenance(), self.encoder().probe_row.shape[1]
        shared = [key for key in own if key in provenance]
        if key := next((key for key in shared if own[key] != provenance[key]), None):
            raise InputError(
                f"The statistics were made with {describe_field(provenance, key)}, but the model "
                f"has {describe_field(own, key)}. Use the same."
            )
        if n_features not in (None, width):
            raise InputError(
                f"The statistics have a width of {n_features} features, but the embedder gives "
                f"{width}. Use the encoder that the sites used."
            )
        if not shared:
            warn(
                "The statistics do not record how their rows were made, so the embedder cannot be "
                "checked against them. collect_stats keeps that record."
            )
        self.estimator._pin(own)

    def to_state(self, client: Any) -> tuple[str, State]:
        embedder = self.estimator
        if self.provenance:
            embedder._compare(self.provenance, embedder._declared())
        params, local = embedder.get_params(), embedder._local_weights()
        return type(embedder).__name__, {
            "version": _VERSION,
            "provenance": self.provenance or embedder._provenance(),
            "weights_file": None if local is None else os.fspath(local),
            "params": {
                key: list(params[key]) for key in _INPUT_PARAMS if params.get(key) is not None
            },
        }

    @classmethod
    def from_state(cls, estimator_class: Any, state: State) -> Embedder:
        check_version(state["version"], _VERSION)
        stored, known = state["params"], estimator_class().get_params()
        params = {
            key: tuple(stored[key]) if key in stored else None
            for key in _INPUT_PARAMS
            if key in stored or key in known
        }
        # On another machine the file is not there, and the download is tried; the hash decides.
        local = state["weights_file"]
        weights = local if local is not None and os.path.exists(str(local)) else None
        provenance = stored_provenance(state["provenance"])
        return cls.recorded(provenance, weights=weights, **params).estimator

    def facts(self, further: Sequence[str] = ()) -> list[tuple[str, str]]:
        return list(self.provenance.items())
