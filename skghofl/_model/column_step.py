"""A `TableEncoder` as a model's step: sites code their rows, and the server imputes."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd

from skghofl._base.caller import setting
from skghofl._base.errors import InputError
from skghofl._base.provenance import COLUMNS, TABLE_PREFIX, recorded_steps, with_step
from skghofl._base.rows import remember_features
from skghofl._base.types import State
from skghofl._io.container import check_version, stored_array
from skghofl._io.schema import Schema
from skghofl._model.step import Transformer
from skghofl._model.table_encoder import TableEncoder
from skghofl._stats.coding import Coding, Imputation
from skghofl._stats.denoising import denoised
from skghofl._stats.summary import Summary, add
from skghofl._stats.targets import remade
from skghofl._stats.uploads import Uploads

_VERSION = 2


class ColumnStep(Transformer):
    label, classes = "columns", (TableEncoder,)
    keeps_variances = True

    @classmethod
    def recorded(cls, record: str, provenance: Mapping[str, str]) -> Self:
        if "\n" in provenance[COLUMNS]:
            raise InputError(
                "The sites' copies of the study differ in aliases, ranges or codes for missing. "
                f"Say which the model is to have, with {setting('study')}."
            )
        max_norm = json.loads(record.removeprefix(TABLE_PREFIX))["max_norm"]
        return cls(TableEncoder(json.loads(provenance[COLUMNS]), max_norm=max_norm))

    @property
    def schema(self) -> Schema | None:
        return None if self.estimator.columns is None else Schema(self.estimator.columns)

    @property
    def imputation(self) -> Imputation:
        if not hasattr(self.estimator, "fills_"):
            raise InputError("The TableEncoder is not fitted. Fit it, or use fit_from_stats.")
        return self.estimator._imputation

    @property
    def coding(self) -> Coding:
        return self.imputation.coding

    def _coding_after(self, n_embedded: int) -> Coding:
        if (schema := self.schema) is None:
            raise InputError(
                "Sites must share their columns, so give them to TableEncoder. draft_columns "
                "drafts them."
            )
        return self.estimator._coding_for(schema, n_embedded)

    def at_site(self) -> "CodingStep":
        self._coding_after(0)
        return CodingStep(self.estimator)

    @property
    def n_features_in(self) -> Any:
        is_fitted = hasattr(self.estimator, "fills_")
        return (is_fitted and self.coding.n_embedded) or super().n_features_in

    def n_features_out(self, n_features: int) -> int:
        return len(self.imputation.names) if hasattr(self.estimator, "fills_") else n_features

    def transform(self, rows: Any, clients: Any) -> Any:
        if self.coding.n_embedded:
            raise InputError(
                "This model takes columns beside its inputs, which is not served here."
            )
        return self.estimator.transform(rows)

    def beside(self, rows: Any, table: pd.DataFrame) -> Any:
        """Its output for embedded rows, and the table that was read with them."""
        return self.imputation(self.coding.beside(rows, table))

    def _filled_record(self) -> str:
        facts = (
            repr((self.coding.record, self.imputation.names)).encode()
            + self.imputation.fills.tobytes()
        )
        return f"TableEncoder, filled sha256:{hashlib.sha256(facts).hexdigest()[:32]}"

    def traced(self, provenance: Mapping[str, str], probe: Any) -> dict[str, str]:
        return with_step(provenance, "transform", self._filled_record())

    def adopt(self, record: str) -> bool:
        if self.is_finished_at_server(record):
            return record == self._coding_after(_n_embedded(record)).record
        return hasattr(self.estimator, "fills_") and record == self._filled_record()

    def is_finished_at_server(self, record: str) -> bool:
        return record.startswith(TABLE_PREFIX)

    def is_affine(self, n_features: int) -> bool:
        return True

    def fit_push(self, uploads: Uploads) -> Uploads:
        last = next(reversed(recorded_steps(uploads.first.provenance)), "")
        if not self.is_finished_at_server(last):
            raise InputError(
                "The sites did not code their rows by these columns. Collect the statistics "
                "through the TableEncoder, with collect_stats."
            )
        coding, total = self._coding_after(_n_embedded(last)), _slim_total(uploads).moments
        if uploads.first.n_features < coding.width:
            raise InputError(f"{uploads.first.name} does not fit its columns. Collect it again.")
        is_noised = total.noise is not None
        mean, n_rows = total.overall_mean, total.counts.sum()
        self.estimator._hold(Imputation.of(coding, mean, n_rows, is_noised=is_noised))
        if self.estimator.embed is not None and not hasattr(self.estimator, "embed_"):
            self.estimator.embed_ = self.estimator.embed
        return self.push(uploads)

    def push(self, uploads: Uploads) -> Uploads:
        imputation = self.imputation
        if len(uploads) == 1:  # while any noise is still alike in all directions
            uploads = uploads.map(denoised)
        is_constant = imputation.constants(_slim_total(uploads).moments)
        record, names = self._filled_record(), None if self.coding.n_embedded else imputation.names

        def impute(summary: Summary) -> Summary:
            provenance = {
                key: record if text.startswith(TABLE_PREFIX) else text
                for key, text in summary.provenance.items()
            }
            moments = imputation.push(summary.moments, is_constant)
            return remade(summary, moments, names, provenance)

        return uploads.map(impute)

    def to_state(self, client: Any) -> tuple[str, State]:
        return TableEncoder.__name__, {
            "version": _VERSION,
            "columns": repr(self.coding.schema),  # as text, since any name may be a column's
            "is_named": self.feature_names is not None,
            "max_norm": self.coding.max_norm,
            "n_embedded": self.coding.n_embedded,
            "fills": self.imputation.fills,
            "flagged": self.imputation.flagged.tolist(),
            "references": self.imputation.references.tolist(),
        }

    @classmethod
    def from_state(cls, estimator_class: Any, state: State) -> TableEncoder:
        check_version(state["version"], _VERSION)
        schema = Schema(json.loads(state["columns"]))
        columns = schema.settings if state["is_named"] else None
        encoder = estimator_class(columns, max_norm=state["max_norm"])
        coding = encoder._coding_for(schema, int(state["n_embedded"]))
        remember_features(encoder, len(schema.names), None)
        flagged = np.arange(len(schema.names))[list(map(int, state["flagged"]))]
        references = [*map(int, state.get("references", coding.first_categories))]
        fills = stored_array(state, "fills", coding.n_values)
        return encoder._hold(Imputation(coding, fills, flagged, np.arange(len(fills))[references]))

    def facts(self, further: Sequence[str] = ()) -> list[tuple[str, str]]:
        return [(column.name, str(column)) for column in self.coding.schema.columns]

    def __repr__(self) -> str:
        return "TableEncoder"


class CodingStep(ColumnStep):
    """What a site runs of it, which needs no fit."""

    @property
    def feature_names(self) -> tuple[str, ...]:
        return tuple(self._coding_after(0).schema.names)

    @property
    def n_features_in(self) -> int:
        return len(self.feature_names)

    def transform(self, rows: Any, clients: Any) -> Any:
        coding = self._coding_after(0)
        return pd.DataFrame(coding.code(coding.schema.read(rows)), columns=coding.names)

    def beside(self, rows: Any, table: pd.DataFrame) -> Any:
        return self._coding_after(rows.shape[1]).beside(rows, table)

    def traced(self, provenance: Mapping[str, str], probe: Any) -> dict[str, str]:
        coding = self._coding_after(probe.shape[1] if "embedder" in provenance else 0)
        return with_step({**provenance, COLUMNS: repr(coding.schema)}, "transform", coding.record)


def _n_embedded(record: str) -> int:
    return int(json.loads(record.removeprefix(TABLE_PREFIX))["embedded"])


def _slim_total(uploads: Uploads) -> Summary:
    level = "means" if uploads.level == "means" else "diag"
    return add([replace(own, moments=own.moments.reduced(level)) for own in uploads.summaries])
