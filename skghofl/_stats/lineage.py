"""How an accumulator in a Pipeline learns what made its rows.

scikit-learn hands a step bare rows. So in ``fit_transform``, which is what a Pipeline calls, our
transformers attach a `Spec` to their output. Another library's step drops it.
"""

import hashlib

import numpy as np
from numpy.typing import ArrayLike

from skghofl._base.clients import split_clients
from skghofl._base.types import AnyArray, RowsLike
from skghofl._spec.spec import Spec

_LEAST_ROWS = 20  # fewer may be centred by chance
_ROUNDING = 1e-5


class _DescribedRows(np.ndarray):
    """An array that can hold an attribute. Whatever is computed from it is a plain one."""

    def __array_wrap__(  # type: ignore[override]
        self, array: AnyArray, context: object = None, return_scalar: bool = False
    ) -> AnyArray:
        return array[()] if return_scalar else array.view(np.ndarray)


def described(rows: RowsLike, spec: Spec) -> RowsLike:
    """Attach the spec. No slice, copy or pickle of the rows keeps it."""
    rows = rows.view(_DescribedRows) if isinstance(rows, np.ndarray) else rows
    object.__setattr__(rows, "skghofl_spec", spec)
    return rows


def spec_of(X: ArrayLike) -> Spec:
    """What is known of how these rows were made."""
    if isinstance(attached := getattr(X, "skghofl_spec", None), Spec):
        return attached
    if len(getattr(X, "shape", ())) != 2 or not hasattr(X, "__array__"):
        return Spec()
    values = np.asarray(split_clients(X)[0])
    if values.dtype.kind != "f" or len(values) < _LEAST_ROWS or not _are_self_scaled(values):
        return Spec()
    # Every site would have scaled differently, so each gets a fact that no other shares.
    digest = hashlib.sha256(np.sort(np.round(values[:, 0], 3)).tobytes()).hexdigest()[:8]
    return Spec(facts={"scaling": f"fitted to its own rows ({digest})"})


def _are_self_scaled(values: AnyArray) -> bool:
    """Whether they show the marks of a scaler or a PCA that was fitted to these very rows."""
    if not any(len(np.unique(column)) > len(column) / 2 for column in values.T[:8]):
        return False  # ratings and designed experiments are centred, or span 0 to 1, by nature
    highs, lows = values.max(0), values.min(0)
    tolerance, varies = _ROUNDING * (highs - lows), highs > lows
    marks = (
        values.mean(0, dtype=float),  # StandardScaler, PCA and PowerTransformer
        np.abs(lows) + np.abs(highs - 1),  # MinMaxScaler and QuantileTransformer
        np.maximum(highs, -lows) - 1,  # MaxAbsScaler
    )
    return any((np.abs(mark) <= tolerance)[varies].all() for mark in marks)
