"""Client ids, which travel inside X as a ``client`` column or index level."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from skghofl._base.errors import InputError
from skghofl._base.labels import marks_a_gap
from skghofl._base.names import as_name
from skghofl._base.types import AnyArray, Inputs, RowIndex, RowsLike

CLIENT = "client"
_WHOLE_FLOAT = re.compile(r"^(\d+)\.0+$")


def with_clients(X: Inputs, client_ids: ArrayLike) -> pd.DataFrame:
    """Attach to each row the client that holds it, to simulate a federation on pooled data.

    The ids become an index level named ``client``, so they pass through cross-validation
    and Pipelines, and no estimator reads them as a feature. A slice still lists every client,
    so `OTAligner` knows one whose rows all fell into a test fold.

    Parameters
    ----------
    X : array-like or DataFrame
        Rows of features, or a sequence of paths, images or texts.
    client_ids : array-like of shape (n_samples,) or a single id
        Matched to the rows by position. Ids compare as text, so 3 and "3" are one client.

    Returns
    -------
    DataFrame
        ``X`` with the ids, in place of any that it had.

    See Also
    --------
    dirichlet_clients : Draw client ids with skewed class mixes.
    Federation.from_data : Turn rows with ids into each client's statistics.

    Examples
    --------
    >>> with_clients([[0.5], [1.5]], ["oslo", 3]).index.get_level_values("client").tolist()
    ['oslo', '3']
    """
    frame = _as_frame(X)
    ids = as_client_ids([client_ids] * len(frame) if np.ndim(client_ids) == 0 else client_ids)
    if len(ids) != len(frame):
        raise InputError(f"X has {len(frame)} rows but there are {len(ids)} client ids.")
    if CLIENT in frame.columns:
        frame = frame.drop(columns=CLIENT)
    if CLIENT in frame.index.names:
        frame = frame.reset_index(level=CLIENT, drop=True)
    return frame.set_index(pd.Index(ids, name=CLIENT), append=True)


def _as_frame(X: Any) -> pd.DataFrame:
    if isinstance(X, pd.DataFrame):
        return X
    if isinstance(X, pd.Series):
        return X.to_frame()
    if hasattr(X, "columns"):  # another library's table
        return pd.DataFrame({name: np.asarray(X[name]) for name in X.columns})
    if getattr(X, "ndim", None) == 2 or (len(X) and _is_feature_row(X[0])):
        return pd.DataFrame(np.asarray(X), copy=False)
    inputs = np.fromiter((X[i] for i in range(len(X))), dtype=object, count=len(X))
    return pd.DataFrame({"input": inputs})


def _is_feature_row(item: object) -> bool:
    if isinstance(item, list | tuple):
        return all(np.isscalar(value) for value in item)
    return getattr(item, "ndim", None) == 1


def as_client_ids(values: object) -> AnyArray:
    """Return ids as text, by position: a Series's own index is ignored."""
    ids = np.asarray(values, dtype=object)
    if ids.ndim != 1:
        raise InputError(f"Client ids must be one id a row, not an array of shape {ids.shape}.")
    codes, distinct = pd.factorize(ids)
    if (codes < 0).any():
        raise InputError(f"Row {np.argmax(codes < 0)} has no client id. Give it one, or drop it.")
    return np.array([client_name(value) for value in distinct], dtype=object)[codes]


def as_subjects(values: object) -> AnyArray:
    """Return subjects' ids as text; a missing one is empty."""
    codes, distinct = pd.factorize(np.asarray(values, dtype=object).ravel())
    # A column of whole numbers is written as 1001.0 once pandas has seen a gap in it.
    texts = ("" if marks_a_gap(str(value)) else client_name(value).strip() for value in distinct)
    names = [_WHOLE_FLOAT.sub(r"\1", text) for text in texts]
    return np.array([*names, ""])[codes]


def client_name(value: object) -> str:
    # A column of whole numbers turns into floats whenever pandas has seen a gap in it.
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    name = as_name(value)
    if not name.strip():
        raise InputError("A client's name is empty. Give the client a name.")
    return name


def has_clients(X: object) -> bool:
    levels = X.index.names if isinstance(X, pd.DataFrame | pd.Series) else ()
    return CLIENT in (*getattr(X, "columns", ()), *levels)


def split_clients(X: Any) -> tuple[Any, AnyArray | None]:
    """Return X with any ``client`` column moved to the index, and the ids if it has them."""
    if CLIENT in list(getattr(X, "columns", ())):
        declared, X = declared_clients(X), with_clients(X, np.asarray(X[CLIENT]))
        if declared:
            held = X.index.levels[-1]
            X.index = X.index.set_levels(held.append(pd.Index(declared).difference(held)), level=-1)
    if isinstance(X, pd.DataFrame | pd.Series) and CLIENT in X.index.names:
        return X, as_client_ids(X.index.get_level_values(CLIENT))
    return X, None


def declared_clients(X: object) -> list[str]:
    """All that an index or a categorical column lists, also once slicing has taken their rows."""
    if not (isinstance(X, pd.DataFrame | pd.Series) and has_clients(X)):
        return []
    if CLIENT in list(getattr(X, "columns", ())):
        names = getattr(X[CLIENT].dtype, "categories", ())
    elif isinstance(X.index, pd.MultiIndex):
        names = X.index.levels[X.index.names.index(CLIENT)]
    else:
        names = getattr(X.index, "categories", ())
    return [client_name(name) for name in names if str(name).strip()]


def client_groups(ids: AnyArray | None) -> dict[str | None, RowIndex]:
    """Each client's row positions; rows without ids are the one client None."""
    if ids is None or not len(ids):
        return {None: slice(None)}
    return pd.Series(ids).groupby(ids).indices


def keep_clients(rows: AnyArray, X: object, names: Sequence[str] | None = None) -> RowsLike:
    """Give transformed rows the client ids of their input, and any names that they keep."""
    table, ids = split_clients(X)
    if ids is None and not (isinstance(table, pd.DataFrame | pd.Series) and names):
        return rows
    # Numbered columns are no feature names, so later steps take rows with or without ids.
    return pd.DataFrame(rows, index=table.index, columns=names and list(names), copy=False)
