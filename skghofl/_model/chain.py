"""A model as the package sees it: an embedder, transformers of rows, and a head."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from skghofl._align.aligner import ALIGNMENT_PREFIX, OTAligner
from skghofl._base.caller import by_caller, setting
from skghofl._base.errors import InputError, listing
from skghofl._base.provenance import TABLE_PREFIX, recorded_steps, with_seen
from skghofl._features.embedder import Embedder
from skghofl._features.feature_map import FeatureMap
from skghofl._heads.base import BaseHead
from skghofl._heads.fitted import FittedHead
from skghofl._heads.target_head import TargetHead
from skghofl._model.affine_step import PCAStep, ScalerStep
from skghofl._model.aligner_step import AlignerStep
from skghofl._model.column_step import ColumnStep
from skghofl._model.embedder_step import EmbedderStep
from skghofl._model.foreign import ForeignStep
from skghofl._model.head_step import HeadStep
from skghofl._model.map_step import MapStep
from skghofl._model.step import Step, Transformer
from skghofl._model.table_encoder import TableEncoder
from skghofl._model.target_step import TargetStep
from skghofl._stats.accumulator import StatsAccumulator, read_bare_rows

ADAPTERS: dict[type, type[Step]] = {
    Embedder: EmbedderStep,
    FeatureMap: MapStep,
    OTAligner: AlignerStep,
    TableEncoder: ColumnStep,
    StandardScaler: ScalerStep,
    PCA: PCAStep,
    BaseHead: HeadStep,
    TargetHead: TargetStep,
}


def named_steps(estimator: Any, name: str = "") -> Iterator[tuple[str, Step]]:
    """Flatten nested Pipelines, leaving out the steps that change no row."""
    estimator = getattr(estimator, "best_estimator_", estimator)  # of a fitted search
    if isinstance(estimator, Pipeline):
        for inner_name, step in estimator.steps:
            yield from named_steps(step, f"{name}-{inner_name}" if name else inner_name)
    elif estimator not in (None, "passthrough") and not isinstance(estimator, StatsAccumulator):
        if isinstance(estimator, TableEncoder):
            yield from named_steps(getattr(estimator, "embed_", estimator.embed), f"{name}-embed")
        adapters = (ADAPTERS[base] for base in type(estimator).__mro__ if base in ADAPTERS)
        yield name, next(adapters, ForeignStep)(estimator)


def assembled(named: list[tuple[str, Any]]) -> Pipeline:
    """Undo `named_steps`: a table's encoder holds the steps that embed its pictures or texts."""
    for position, (_, table) in enumerate(named):
        if isinstance(table, TableEncoder) and isinstance(named[0][1], Embedder):
            table.embed = table.embed_ = Pipeline(named[:position])
            return Pipeline(named[position:])
    return Pipeline(named)


def provenance_after(steps: list[Any]) -> dict[str, str]:
    provenance: dict[str, str] = {}
    for _, step in (named for estimator in steps for named in named_steps(estimator)):
        if isinstance(step, EmbedderStep):
            provenance |= step.traced({})
        elif hasattr(step.estimator, "transform") and isinstance(step, Transformer):  # no sampler
            provenance = step.traced(provenance, None)
    return provenance


@dataclass(frozen=True)
class Chain:
    embedder: EmbedderStep | None
    steps: Sequence[Transformer]
    head: HeadStep | None = None

    @classmethod
    def of(cls, model: Any) -> Self:
        steps: list[Any] = [step for _, step in named_steps(model)]
        embedder = steps.pop(0) if steps and isinstance(steps[0], EmbedderStep) else None
        head = steps.pop() if steps and isinstance(steps[-1], HeadStep) else None
        return cls(embedder, [step.as_transformer() for step in steps], head)

    @classmethod
    def recorded(cls, provenance: Mapping[str, str]) -> Self:
        """Rebuild the sites' steps from their record, without loading anything."""
        try:
            maps = [_recorded_step(record, provenance) for record in recorded_steps(provenance)]
            return cls(
                EmbedderStep.recorded(provenance) if "embedder" in provenance else None, maps
            )
        except InputError:
            raise
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"The uploads' record of how their rows were made is damaged ({error}). "
                "Collect them again."
            ) from error

    def then(self, *steps: Transformer, head: HeadStep | None = None) -> "Chain":
        return Chain(self.embedder, [*self.steps, *steps], head)

    def model(self) -> Any:
        """A Pipeline of our steps under their usual names; a single step stays as it is."""
        named: dict[str, Any] = {}
        for step in filter(None, (self.embedder, *self.steps, self.head)):
            named[f"{step.label}{len(named)}" if step.label in named else step.label] = (
                step.estimator
            )
        return assembled(list(named.items())) if len(named) > 1 else next(iter(named.values()))

    @property
    def kind(self) -> str:
        if self.embedder is not None:
            return self.embedder.kind
        return "text" if self.steps and self.steps[0].takes_text else "features"

    @property
    def aligners(self) -> list[AlignerStep]:
        return [step for step in self.steps if isinstance(step, AlignerStep)]

    @property
    def columns(self) -> ColumnStep | None:
        return next((step for step in self.steps if isinstance(step, ColumnStep)), None)

    def at_site(self) -> "Chain":
        """What a site runs. Gaps are filled at the server, so any later steps wait for that too."""
        if (columns := self.columns) is None:
            return self
        position = self.steps.index(columns)
        later = [step for step in self.steps[position + 1 :] if not _can_wait(step)]
        if wrong := later or (self.steps[:position] if self.embedder is None else []):
            raise InputError(
                f"A site cannot run {wrong[0]!r} beside a TableEncoder, as only the server can "
                "fill in the gaps. It can then scale, sketch and align the statistics, or use PCA."
            )
        return Chain(self.embedder, [*self.steps[:position], columns.at_site()])

    @property
    def on_rows(self) -> list[Step]:
        """The steps that take rows."""
        return [step for step in (*self.steps, self.head) if step is not None]

    @property
    def first_on_rows(self) -> Step:
        """The first step that knows its columns; else one that knows none."""
        return next((step for step in self.on_rows if step.n_features_in is not None), Step(None))

    def fitted_head(self, name: object) -> FittedHead:
        if self.head is None:
            maker = by_caller(python="that ends in one", command="from `skghofl fit`")
            raise InputError(f"{name} has no head. Give a model {maker}.")
        return self.head.fitted

    def widths(self, n_features: int) -> Iterator[tuple[Transformer, int]]:
        """Each transformer, with the width of its input."""
        for step in self.steps:
            yield step, n_features
            n_features = step.n_features_out(n_features)

    def transform(self, rows: Any, clients: Any = None, table: Any = None) -> Any:
        """Apply the transformers to rows that are embedded already, and to any columns beside."""
        for step in self.steps:
            if isinstance(step, ColumnStep) and self.embedder and table is not None:
                rows = step.beside(rows, table)
            else:
                rows = step.transform(rows, clients)
        return rows.toarray() if self.steps and sparse.issparse(rows) else rows

    def trace(
        self, probe: Any, client: str | None, declared: Mapping[str, str]
    ) -> tuple[dict[str, str], int]:
        """Send one embedded row through; return the provenance and width that rows will have."""
        provenance = dict(declared) if self.embedder is None else self.embedder.traced(declared)
        for step in self.steps:
            provenance = step.traced(provenance, probe)
            gaps = step.schema.gaps() if isinstance(step, ColumnStep) and step.schema else None
            probe = Chain(self.embedder, [step]).transform(probe, client, gaps)
        return provenance, read_bare_rows(probe).values.shape[1]

    def bind(self, provenance: Mapping[str, str], n_features: int) -> Sequence[Transformer]:
        """Match the leading steps to the record and pin the embedder; return the steps left."""
        provenance = with_seen(provenance)
        records, remaining = recorded_steps(provenance), list(self.steps)
        if self._takes_final_rows(records):
            return remaining
        for record in records:
            theirs = MapStep.recorded(record)
            width = n_features if theirs is None else theirs.n_features_in
            while remaining and not remaining[0].changes_rows(width):
                remaining.pop(0)
            if not (remaining and remaining[0].adopt(record)):
                hint = "" if theirs is None else f" ({theirs!r})"
                raise InputError(
                    f"The sites transformed their rows by {listing(records)}, but the "
                    "model does by "
                    f"{listing(self.steps) or 'no step'}. Give it the very steps that the "
                    f"sites used{hint}, or collect the statistics through its own."
                )
            if not remaining[0].is_finished_at_server(record):
                remaining.pop(0)
        if self.embedder is not None:
            self.embedder.pin(provenance, None if records else n_features)
        return remaining

    def _takes_final_rows(self, records: Sequence[str]) -> bool:
        """With nothing of the sites' own in it, a model takes rows as the sites made them."""
        if self.embedder is not None or len(self.steps) > len(self.aligners):
            return False
        return not (self.steps and any(record.startswith(ALIGNMENT_PREFIX) for record in records))


def _can_wait(step: Transformer) -> bool:
    is_fitted_aligner = isinstance(step, AlignerStep) and step.n_features_in is not None
    return step.is_affine(1) and not is_fitted_aligner


def _recorded_step(record: str, provenance: Mapping[str, str]) -> Transformer:
    if record.startswith(TABLE_PREFIX):
        return ColumnStep.recorded(record, provenance)
    if (step := MapStep.recorded(record)) is None:
        cure = (
            f"Give the aligner that they used, with {setting('aligner')}."
            if record.startswith(ALIGNMENT_PREFIX)
            else "Fit in Python, with fit_from_stats and the sites' Pipeline."
        )
        raise InputError(f"The sites transformed their rows by {listing([record])}. {cure}")
    return step
