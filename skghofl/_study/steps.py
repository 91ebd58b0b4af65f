"""The steps that turn a site's inputs into rows, and the record that they leave."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from skghofl._base.errors import InputError
from skghofl._features.embedder import Embedder
from skghofl._features.timm_embedder import TimmEmbedder
from skghofl._stats.accumulator import StatsAccumulator

EMBEDDERS: dict[str, type[Embedder]] = {"TimmEmbedder": TimmEmbedder}

_STEP_FIELD = "transform"


def named_steps(estimator: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten nested Pipelines, leaving out the steps that change no row."""
    if isinstance(estimator, Pipeline):
        for inner_name, step in estimator.steps:
            yield from named_steps(step, f"{name}-{inner_name}" if name else inner_name)
    elif estimator not in (None, "passthrough") and not isinstance(estimator, StatsAccumulator):
        yield name, estimator


@dataclass(frozen=True)
class Steps:
    """An optional embedder, and the transformers of rows after it."""

    embedder: Embedder | None
    transformers: Sequence[Any]

    @classmethod
    def of(cls, steps: Sequence[Any]) -> "Steps":
        embedder = steps[0] if steps and isinstance(steps[0], Embedder) else None
        transformers = steps[embedder is not None :]
        for step in transformers:
            if isinstance(step, Embedder):
                raise InputError(f"{type(step).__name__} must be the Pipeline's first step.")
            if is_classifier(step) or not hasattr(step, "transform"):
                raise InputError(
                    f"{step!r} is not a transformer. Give an embedder, a Pipeline that ends "
                    "before the classifier, or None for rows that are features already."
                )
        return cls(embedder, transformers)

    def transform(self, rows: Any) -> Any:
        """Apply the transformers to rows that are embedded already."""
        for step in self.transformers:
            rows = step.transform(rows)
        return rows.toarray() if sparse.issparse(rows) else rows

    def provenance(self) -> dict[str, str]:
        own = {} if self.embedder is None else self.embedder._provenance()
        fields = (f"{_STEP_FIELD}_{n}" for n in range(1, len(self.transformers) + 1))
        return own | dict(zip(fields, map(describe_step, self.transformers), strict=True))


def recorded_steps(provenance: Mapping[str, str]) -> list[str]:
    """The descriptions of the transformers that rows went through, in order."""
    return [text for key, text in provenance.items() if key.startswith(f"{_STEP_FIELD}_")]


def embedder_fields(provenance: Mapping[str, str]) -> dict[str, str]:
    return {key: text for key, text in provenance.items() if not key.startswith(f"{_STEP_FIELD}_")}


def describe_step(step: Any) -> str:
    """Name a transformer, with a hash of its parameters and of all that it has learned."""
    try:
        check_is_fitted(step)
    except NotFittedError:
        raise InputError(
            f"{type(step).__name__} is not fitted, and fitting it at each site would give each "
            "other features. Fit it once on public data and share it, or leave it out."
        ) from None
    except TypeError:
        pass  # not a scikit-learn estimator, so there is no telling
    digest = hashlib.sha256()
    for piece in _content(step):
        digest.update(piece)
    return f"{type(step).__name__} sha256:{digest.hexdigest()[:32]}"


def _content(value: Any) -> Iterator[bytes]:
    """Bytes that depend on a value alone; a pickle also depends on library versions."""
    if sparse.issparse(value):
        value = [value.shape, *sparse.find(value)]
    if isinstance(value, np.ndarray) and value.dtype != object:
        yield f"{value.dtype}{value.shape}".encode() + value.tobytes()
    elif isinstance(value, Mapping):
        yield from _content(sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, set | frozenset):
        yield from _content(sorted(map(str, value)))
    elif isinstance(value, list | tuple | np.ndarray):
        for item in value:
            yield from _content(item)
            yield b","
    elif hasattr(value, "__code__"):  # two lambdas have one name
        constants = [c for c in value.__code__.co_consts if not hasattr(c, "co_code")]
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        data = [cell for cell in cells if not callable(cell)]
        yield from _content([value.__code__.co_code, value.__code__.co_names, constants, data])
    elif hasattr(value, "__qualname__"):
        yield value.__qualname__.encode()
    elif hasattr(value, "get_params"):
        # A stateless step gains the input's width and names by a fit that changes nothing.
        skipped = ("n_features_in_", "feature_names_in_")
        state = {k: v for k, v in vars(value).items() if k[0] != "_" and k not in skipped}
        yield from _content([type(value), state])
    else:
        yield repr(value).split(" at 0x")[0].encode()
