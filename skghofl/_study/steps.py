"""The steps that turn a site's inputs into rows, and the record that they leave."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from scipy import sparse
from sklearn.base import is_classifier
from sklearn.pipeline import Pipeline

from skghofl._align.aligner import ALIGNMENT_PREFIX, OTAligner
from skghofl._base.clients import with_clients
from skghofl._base.errors import InputError, listing
from skghofl._base.provenance import recorded_steps, with_step, without_steps
from skghofl._features.embedder import Embedder
from skghofl._features.feature_map import FeatureMap
from skghofl._features.text_embedder import TextEmbedder
from skghofl._features.timm_embedder import TimmEmbedder
from skghofl._heads.base import BaseHead
from skghofl._heads.personalized import PersonalizedClassifier
from skghofl._stats.accumulator import StatsAccumulator, read_bare_rows
from skghofl._study.foreign import describe_foreign

EMBEDDERS: dict[str, type[Embedder]] = {"TimmEmbedder": TimmEmbedder, "TextEmbedder": TextEmbedder}

PER_CLIENT = (OTAligner, PersonalizedClassifier)  # the steps that read client ids

_STEP_NAMES = ((Embedder, "embed"), (FeatureMap, "map"), (OTAligner, "aligner"), (BaseHead, "clf"))


def named_steps(estimator: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten nested Pipelines, leaving out the steps that change no row."""
    if isinstance(estimator, Pipeline):
        for inner_name, step in estimator.steps:
            yield from named_steps(step, f"{name}-{inner_name}" if name else inner_name)
    elif estimator not in (None, "passthrough") and not isinstance(estimator, StatsAccumulator):
        yield name, estimator


def split_model(model: Any) -> tuple["Steps", BaseHead | None]:
    steps = [step for _, step in named_steps(model)]
    head = steps.pop() if steps and isinstance(steps[-1], BaseHead) else None
    return Steps.of(steps), head


def assemble(*steps: Any) -> Any:
    """Chain our steps under their usual names; a single step stays as it is."""
    named: dict[str, Any] = {}
    for step in filter(None, steps):
        name = next(name for kind, name in _STEP_NAMES if isinstance(step, kind))
        named[f"{name}{len(named)}" if name in named else name] = step
    return Pipeline(list(named.items())) if len(named) > 1 else next(iter(named.values()))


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
            if is_classifier(step) and not isinstance(step, BaseHead):
                raise InputError(
                    f"{step!r} is not built from statistics. Use a head, such as "
                    "GaussianHeadClassifier, or leave it out."
                )
            if not hasattr(step, "transform"):
                raise InputError(
                    f"{step!r} is not a transformer. Give an embedder, a Pipeline that ends "
                    "before the classifier, or None for rows that are features already."
                )
        return cls(embedder, transformers)

    @classmethod
    def recorded(cls, provenance: Mapping[str, str]) -> "Steps":
        """Rebuild the sites' steps from their record, without loading anything."""
        try:
            return cls._rebuilt(provenance)
        except InputError:
            raise
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"The uploads' record of how their rows were made is damaged ({error}). "
                "Collect them again."
            ) from error

    @classmethod
    def _rebuilt(cls, provenance: Mapping[str, str]) -> "Steps":
        records = recorded_steps(provenance)
        maps = [FeatureMap._from_record(record) for record in records]
        for record, step in zip(records, maps, strict=True):
            if step is None:
                cure = (
                    "Give the aligner that they used, with --aligner."
                    if record.startswith(ALIGNMENT_PREFIX)
                    else "Fit in Python, with fit_from_stats and the sites' Pipeline."
                )
                raise InputError(f"The sites transformed their rows by {listing([record])}. {cure}")
        return cls(recorded_embedder(provenance) if "embedder" in provenance else None, maps)

    @property
    def kind(self) -> str:
        return "features" if self.embedder is None else self.embedder._kind

    @property
    def aligners(self) -> list[OTAligner]:
        return [step for step in self.transformers if isinstance(step, OTAligner)]

    def transform(self, rows: Any, clients: Any = None) -> Any:
        """Apply the transformers to rows that are embedded already."""
        for step in self.transformers:
            if isinstance(step, OTAligner) and clients is not None:
                rows = with_clients(rows, clients)  # a foreign step before it drops the ids
            rows = step.transform(rows)
        return rows.toarray() if self.transformers and sparse.issparse(rows) else rows

    def trace(
        self, probe: Any, client: str | None, declared: Mapping[str, str]
    ) -> tuple[dict[str, str], int]:
        """Send one embedded row through; return the provenance and width that rows will have."""
        own = {} if self.embedder is None else self.embedder._provenance()
        if key := next((key for key in own if declared.get(key, own[key]) != own[key]), None):
            raise InputError(f"provenance declares {key} {declared[key]}, but it is {own[key]}.")
        provenance = own | dict(declared)
        if self.embedder is not None:
            provenance |= self.embedder._precision_record()
        record: str | None
        for step in self.transformers:
            if isinstance(step, OTAligner):
                field, record = "alignment", step._record()
                step._check_origin(provenance, "This site")
            elif isinstance(step, FeatureMap):
                rows = read_bare_rows(probe)
                field = "feature_map"
                record = step._record(rows.values.shape[1], rows.feature_names)
            else:
                field, record = "transform", describe_foreign(step)
            provenance = with_step(provenance, field, record)
            probe = Steps(None, [step]).transform(probe, client)
        return provenance, read_bare_rows(probe).values.shape[1]


def recorded_embedder(provenance: Mapping[str, str], **params: Any) -> Embedder:
    """The embedder that a provenance describes, pinned to it and not yet loaded."""
    if provenance["embedder"] not in EMBEDDERS:
        raise InputError(f"This release has no {provenance['embedder']}. Upgrade skghofl.")
    kind = EMBEDDERS[provenance["embedder"]]
    embedder = kind(**kind._params_from(provenance) | params)
    embedder._pinned = without_steps(provenance)
    return embedder
