"""Names for the types that recur."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    from pandas import DataFrame

FloatArray: TypeAlias = NDArray[np.floating[Any]]
IntArray: TypeAlias = NDArray[np.integer[Any]]
BoolArray: TypeAlias = NDArray[np.bool_]
AnyArray: TypeAlias = NDArray[Any]
PathLike: TypeAlias = str | os.PathLike[str]
RowsLike: TypeAlias = Union[AnyArray, "DataFrame"]  # a DataFrame carries names and client ids
ClientIds: TypeAlias = str | AnyArray | None  # one for all rows, or one a row
Inputs: TypeAlias = ArrayLike | PathLike | Iterable[object]  # rows, images, texts or a data set
RowIndex: TypeAlias = slice | IntArray | BoolArray
Relabelling: TypeAlias = Mapping[Any, Any]  # from old labels to new
# What a file holds: JSON values, with arrays allowed as leaves.
State: TypeAlias = dict[str, Any]
