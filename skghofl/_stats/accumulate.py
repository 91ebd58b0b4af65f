"""From labelled rows to a summary."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skghofl._base.errors import InputError
from skghofl._base.labels import as_labels, unite
from skghofl._base.params import check_choice
from skghofl._base.rows import Rows, read_weights
from skghofl._base.types import AnyArray, FloatArray
from skghofl._stats import moments as arithmetic
from skghofl._stats.contribution import Contribution
from skghofl._stats.summary import Summary, add

UNLABELLED = object()  # in place of y, where rows are meant to have no labels


@dataclass(frozen=True)
class Sample:
    """Validated rows with their labels and weights; rows that weigh nothing are gone."""

    values: FloatArray
    labels: AnyArray
    weights: FloatArray
    clients: AnyArray | None
    feature_names: tuple[str, ...] | None
    labelled: bool

    @classmethod
    def of(cls, rows: Rows, y: Any, sample_weight: Any = None) -> "Sample":
        labels, weights = read_targets(y, sample_weight, len(rows.values))
        sample = cls(
            rows.values, labels, weights, rows.clients, rows.feature_names, y is not UNLABELLED
        )
        return sample if weights.all() else sample.take(weights > 0)

    def take(self, index: Any) -> "Sample":
        clients = None if self.clients is None else self.clients[index]
        values, labels, weights = self.values[index], self.labels[index], self.weights[index]
        return replace(self, values=values, labels=labels, weights=weights, clients=clients)


def read_targets(y: Any, sample_weight: Any, n_rows: int) -> tuple[AnyArray, FloatArray]:
    labels = np.full(n_rows, "") if y is UNLABELLED else as_labels(y)
    if len(labels) != n_rows:
        raise InputError(f"X has {n_rows} rows but y has {len(labels)} labels. Give one a row.")
    return labels, read_weights(sample_weight, n_rows)


def affordable_level(sample: Sample) -> str:
    """The most moments of these rows that are within the size limit."""
    shape = len(np.unique(sample.labels)), sample.values.shape[1]
    for level in reversed(arithmetic.LEVELS):
        if arithmetic.memory_bytes(level, *shape) <= arithmetic.MAX_BYTES:
            break
    return level


def summarise(
    sample: Sample,
    level: str,
    *,
    contribution: Contribution | None = None,
    provenance: Mapping[str, str] | None = None,
    max_bytes: float = arithmetic.MAX_BYTES,
) -> Summary:
    """Summarise a client's first rows."""
    check_choice("moments", level, arithmetic.LEVELS)
    if not len(sample.values):
        raise InputError("Every sample weight is zero. Give some rows a positive weight.")
    classes, codes = np.unique(sample.labels, return_inverse=True)
    arithmetic.check_size(level, len(classes), sample.values.shape[1], max_bytes)
    return Summary(
        classes,
        arithmetic.of_rows(sample.values, sample.weights, codes, level),
        sample.feature_names,
        dict(provenance or {}),
        (contribution or Contribution.new(),),
        sample.labelled,
    )


def extend(summary: Summary, sample: Sample, max_bytes: float = arithmetic.MAX_BYTES) -> Summary:
    """Add further rows of the same contributors, which may bring new classes."""
    if not len(sample.values):
        return summary
    if summary.moments.noise is not None:
        raise InputError(
            "These statistics carry noise, which new rows would lack. Release them apart."
        )
    level = summary.moments.level
    classes, _ = unite([summary.classes, np.unique(sample.labels)])
    arithmetic.check_size(level, len(classes), summary.n_features, max_bytes)
    further = replace(summarise(sample, level, max_bytes=max_bytes), contributions=())
    return add([summary, further])
