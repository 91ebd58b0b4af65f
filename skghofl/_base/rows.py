"""Validation of feature rows, with their labels and weights."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import get_tags
from sklearn.utils.validation import check_array, validate_data

from skghofl._base.clients import split_clients
from skghofl._base.errors import InputError
from skghofl._base.labels import as_labels
from skghofl._base.types import AnyArray, FloatArray, IntArray, RowIndex

EMBEDDING_WIDTH = 128  # rows at least this wide are taken for embeddings, narrower ones for tables
UNLABELLED = object()  # in place of y, where rows are meant to have no labels


@dataclass(frozen=True)
class Rows:
    """Finite feature rows of shape (n, d), with the names and client ids that came with them."""

    values: FloatArray
    feature_names: tuple[str, ...] | None
    clients: AnyArray | None

    def take(self, index: RowIndex) -> Self:
        columns: Any = {k: v[index] for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **columns)


@dataclass(frozen=True)
class Sample(Rows):
    """Rows with their labels and weights; those that weigh nothing are gone."""

    labels: AnyArray
    weights: FloatArray
    labelled: bool

    @classmethod
    def of(cls, rows: Rows, y: object, sample_weight: object = None) -> Self:
        labels, weights = read_targets(y, sample_weight, len(rows.values))
        sample = cls(**vars(rows), labels=labels, weights=weights, labelled=y is not UNLABELLED)
        return sample if weights.all() else sample.take(weights > 0)


def joined_samples(samples: Sequence[Sample]) -> Sample:
    if len(samples) == 1:
        return samples[0]
    values, labels, weights = (
        np.concatenate([getattr(part, name) for part in samples])
        for name in ("values", "labels", "weights")
    )
    return replace(samples[0], values=values, labels=labels, weights=weights, clients=None)


def read_targets(y: object, sample_weight: object, n_rows: int) -> tuple[AnyArray, FloatArray]:
    labels = np.full(n_rows, "") if y is UNLABELLED else as_labels(y)
    if len(labels) != n_rows:
        raise InputError(f"X has {n_rows} rows but y has {len(labels)} labels. Give one a row.")
    return labels, read_weights(sample_weight, n_rows)


def read_rows(estimator: BaseEstimator, X: Any, *, reset: bool, first_row: int = 0) -> Rows:
    """Validate X, against the estimator's features unless ``reset``. The estimator is untouched."""
    X, clients = split_clients(X)
    # Statistics are dense, and a model that was fitted from them must take what TF-IDF gives.
    if sparse.issparse(X) and (not reset or get_tags(estimator).input_tags.sparse):
        X = X.toarray()
    stand_in = copy.copy(estimator)
    values = validate_data(
        stand_in,
        X,
        reset=reset,
        dtype=[np.float64, np.float32, np.float16],
        ensure_all_finite=False,
    )
    names = feature_names_of(stand_in)
    check_finite(values, names, first_row=first_row)
    return Rows(values, names, clients)


def check_finite(
    values: FloatArray, names: Sequence[str] | None = None, *, first_row: int = 0, of: str = "X"
) -> None:
    with np.errstate(over="ignore", invalid="ignore"):
        if values.itemsize > 2 and np.isfinite(values.sum()):  # one pass, and no copy
            return
    finite = np.isfinite(values)
    if not finite.all():
        row, column = divmod(int(np.argmin(finite)), finite.shape[1])
        found = "NaN" if np.isnan(values[row, column]) else "infinity"
        raise InputError(
            f"{of} holds {found} in row {first_row + row}, column "
            f"{column if names is None else repr(names[column])} (counted from 0). "
            "Fill in the value or drop the row."
        )


def take_rows(X: Any, positions: IntArray) -> Any:
    """Select rows by position from a table, an array or a list."""
    if isinstance(X, pd.DataFrame | pd.Series):
        return X.iloc[positions]
    if sparse.issparse(X):
        return X.tocsr()[positions]
    return X[positions] if hasattr(X, "shape") else [X[i] for i in positions.tolist()]


def remember_features(
    estimator: BaseEstimator, n_features: int, names: Sequence[str] | None
) -> None:
    """Set the attributes against which scikit-learn checks later input."""
    estimator.n_features_in_ = n_features
    if names is None:
        vars(estimator).pop("feature_names_in_", None)
    else:
        estimator.feature_names_in_ = np.array(names, dtype=object)


def feature_names_of(estimator: BaseEstimator) -> tuple[str, ...] | None:
    names = getattr(estimator, "feature_names_in_", None)
    return None if names is None else tuple(names)


def read_weights(sample_weight: object, n_rows: int) -> FloatArray:
    if sample_weight is None:
        return np.ones(n_rows)
    if np.isscalar(sample_weight):
        sample_weight = np.full(n_rows, sample_weight)
    weights = check_array(sample_weight, ensure_2d=False, dtype=np.float64, ensure_all_finite=False)
    if weights.shape != (n_rows,):
        raise InputError(f"sample_weight has shape {weights.shape}, but X has {n_rows} rows.")
    wrong = np.flatnonzero(~np.isfinite(weights) | (weights < 0))
    if wrong.size:
        raise InputError(
            f"sample_weight is {weights[wrong[0]]} in row {wrong[0]}. "
            "Weights are frequencies: finite, and zero or more."
        )
    return weights
