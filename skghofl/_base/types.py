"""Names for the types that recur."""

import os
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from pandas import DataFrame

FloatArray: TypeAlias = NDArray[np.floating[Any]]
IntArray: TypeAlias = NDArray[np.integer[Any]]
BoolArray: TypeAlias = NDArray[np.bool_]
AnyArray: TypeAlias = NDArray[Any]
PathLike: TypeAlias = str | os.PathLike[str]
RowsLike: TypeAlias = Union[AnyArray, "DataFrame"]  # a DataFrame carries names and client ids
ClientIds: TypeAlias = str | AnyArray | None  # one for all rows, or one a row
# What a file holds: JSON values, with arrays allowed as leaves.
State: TypeAlias = dict[str, Any]
