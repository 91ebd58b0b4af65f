"""Statistics whose last columns may be targets, which no step maps."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import block_diag

from skghofl._base.errors import InputError
from skghofl._base.rows import Rows, Sample
from skghofl._base.types import FloatArray
from skghofl._io.targets import ALL_ROWS, Targets
from skghofl._spec.spec import Spec
from skghofl._stats.affine import AffineMap
from skghofl._stats.moments import Moments
from skghofl._stats.summary import Summary


def with_targets(rows: Rows, targets: Targets, values: FloatArray) -> Rows:
    names = rows.feature_names and (*rows.feature_names, *targets.column_names)
    return Rows(np.c_[rows.values, values], names, rows.clients)


def sample_for(
    targets: Targets | None, rows: Rows, y: object, sample_weight: ArrayLike | None
) -> tuple[Sample, Targets | None]:
    """Rows with their classes; or with their targets as last columns, and those targets named."""
    if targets is None:
        return Sample.of(rows, y, sample_weight), None
    targets, values = targets.read(y)
    if len(values) != len(rows.values):
        raise InputError(f"X has {len(rows.values)} rows but y has {len(values)}. Give one a row.")
    labels = np.full(len(values), ALL_ROWS)
    return Sample.of(with_targets(rows, targets, values), labels, sample_weight), targets


def features_of(summary: Summary) -> tuple[int, tuple[str, ...] | None]:
    """The number and the names of the columns that are no targets."""
    width = summary.n_features - summary.spec.n_targets
    return width, summary.feature_names and summary.feature_names[:width]


def pushed(summary: Summary, affine: AffineMap) -> Moments:
    if not (n_targets := summary.n_features - len(affine.source)):
        return affine.push(summary.moments)
    source, destination = (
        np.pad(end, (0, n_targets)) for end in (affine.source, affine.destination)
    )
    matrix = block_diag(affine.matrix, np.eye(n_targets))
    return AffineMap(source, matrix, destination).push(summary.moments)


def remade(summary: Summary, moments: Moments, names: Sequence[str] | None, spec: Spec) -> Summary:
    """The summary after a step, whose features have these names."""
    targets = summary.spec.targets
    named = None if names is None else (*names, *(targets.column_names if targets else ()))
    return replace(summary.with_spec(spec), moments=moments, feature_names=named)
