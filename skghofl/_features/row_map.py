"""What a `FeatureMap`'s parameters come to, for rows of one width."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri

from skghofl._base.errors import InputError, byte_size
from skghofl._base.params import (
    check_choice,
    check_count,
    check_flag,
    check_number,
    check_positive,
    is_auto,
)
from skghofl._base.rows import EMBEDDING_WIDTH, check_finite
from skghofl._base.types import FloatArray
from skghofl._spec.spec import MapRecord

if TYPE_CHECKING:
    from torch.nn import Module

_MAX_BYTES = 2**31  # of a random matrix


@dataclass(frozen=True, eq=False)
class MapParams:
    """The parameters of a `FeatureMap`, checked."""

    power: float | str
    normalize: bool | str
    center: ArrayLike | None
    n_random_features: int | None
    n_components: int | None
    max_norm: float | None
    random_state: int

    def __post_init__(self) -> None:
        check_number("power", self.power, 0.01, 10, auto=True)
        check_flag("normalize", self.normalize, auto=True)
        check_count("n_random_features", self.n_random_features, optional=True)
        check_count("n_components", self.n_components, optional=True)
        if isinstance(self.center, str):
            check_choice("center", self.center, ("row",))
        if self.max_norm is not None:
            check_positive("max_norm", self.max_norm)
        check_count("random_state, which all sites must share,", self.random_state, 0)

    @property
    def new_width(self) -> int | None:
        """The width after a lift or a sketch; None if the columns stay."""
        return self.n_components or self.n_random_features


class RowMap:
    def __init__(self, params: MapParams, n_features: int) -> None:
        self._params, self._width = params, n_features
        # Records and model files name this rule by "auto", so another rule needs another name.
        is_embedding = n_features >= EMBEDDING_WIDTH
        automatic = "auto" if is_embedding else 1.0
        self.power: float | str = automatic if is_auto(params.power) else float(params.power)
        self.normalize = is_embedding if is_auto(params.normalize) else bool(params.normalize)
        self._by_row = isinstance(params.center, str)

    @property
    def is_linear(self) -> bool:
        bends = (self._params.center, self._params.n_random_features, self._params.max_norm)
        return self.power == 1 and not self.normalize and all(bend is None for bend in bends)

    @property
    def centre(self) -> FloatArray:
        centre = np.asarray(self._params.center)
        is_vector = centre.dtype.kind in "iuf" and centre.shape == (self._width,)
        if not (is_vector and np.isfinite(centre).all()):
            raise InputError(
                f"center must be 'row', or one number for each of {self._width} features."
            )
        return centre.astype(np.float64)

    @property
    def lift(self) -> tuple[FloatArray, str]:
        size = int(self._params.n_random_features or 0)
        return public_gaussian("lift", int(self._params.random_state), self._width, size)

    @property
    def sketch(self) -> tuple[FloatArray, str]:
        shape = (
            int(self._params.n_random_features or self._width),
            int(self._params.n_components or 0),
        )
        return public_gaussian("sketch", int(self._params.random_state), *shape)

    def __call__(self, rows: FloatArray) -> FloatArray:
        params = self._params
        mapped: FloatArray = rows.astype(np.float64)
        with np.errstate(over="ignore", invalid="ignore"):
            if self.power != 1:
                mapped = _signed_power(mapped, self.power)
            if self.normalize:
                mapped = _unit_length(mapped)
            if params.center is not None:
                mapped -= mapped.mean(1, keepdims=True) if self._by_row else self.centre
                mapped = _unit_length(mapped) if self.normalize else mapped
            if params.n_random_features is not None:
                mapped = np.maximum(mapped @ self.lift[0], 0)
            if params.n_components is not None:
                mapped = mapped @ self.sketch[0]
            if params.max_norm is not None:
                long = np.linalg.norm(mapped, axis=1) > params.max_norm
                mapped[long] = params.max_norm * _unit_length(mapped[long])
        check_finite(mapped, of="X after the feature map")
        return mapped

    def to_torch(self, modules: ModuleType) -> list["Module"]:
        params = self._params
        unit = [modules.Length(length=1.0, least=modules.TINY)] if self.normalize else []
        parts = [*unit] if self.power == 1 else [modules.Power(power=self.power), *unit]
        if params.center is not None:
            parts += [modules.Centre(centre=None if self._by_row else self.centre), *unit]
        if params.n_random_features is not None:
            parts += [modules.affine(self.lift[0]), modules.ReLU()]
        if params.n_components is not None:
            parts.append(modules.affine(self.sketch[0]))
        if params.max_norm is not None:
            parts.append(
                modules.Length(length=float(params.max_norm), least=float(params.max_norm))
            )
        return parts

    def record(self, names: Sequence[str] | None) -> MapRecord | None:
        """None if the map changes nothing."""
        params, record = self._params, dict[str, object]()
        if not self.is_linear:
            record["power"], record["normalize"] = self.power, self.normalize
        if params.center is not None:
            record["center"] = params.center if self._by_row else self.centre.tolist()
        if params.max_norm is not None:
            record["max_norm"] = float(params.max_norm)
        if params.n_random_features is not None:
            record["n_random_features"] = int(params.n_random_features)
            record["lift"] = f"sha256:{self.lift[1]}"
        if params.n_components is not None:
            record["n_components"] = int(params.n_components)
        if params.new_width:
            record["random_state"] = int(params.random_state)
        if params.n_components is not None:
            record["matrix"] = f"sha256:{self.sketch[1]}"
        if not record:
            return None
        # A random matrix mixes the columns, so they can no longer be matched by name afterwards.
        return MapRecord(record, self._width, tuple(names) if names and params.new_width else None)


def _signed_power(rows: FloatArray, power: float | str) -> FloatArray:
    sizes = np.abs(rows)
    exponents: float | FloatArray
    if isinstance(power, str):
        # Gradual, so that one slightly negative value does not send a row through another map.
        mass = np.maximum(sizes.sum(1, keepdims=True), np.finfo(np.float64).tiny)
        exponents = np.minimum(0.75 + (1 - rows.sum(1, keepdims=True) / mass) / 2, 1)
    else:
        exponents = power
    return np.copysign(np.power(sizes, exponents, out=sizes), rows, out=sizes)


def _unit_length(rows: FloatArray) -> FloatArray:
    largest = np.abs(rows).max(1, keepdims=True)  # dividing by it first keeps squares in range
    rows /= np.where(largest > 0, largest, 1)
    rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1)
    return rows


@lru_cache(maxsize=4)
def public_gaussian(purpose: str, seed: int, n_rows: int, n_columns: int) -> tuple[FloatArray, str]:
    """Entries from N(0, 1 / n_columns), and the hash of the bits that they come from.

    NumPy does not promise that a Generator's stream stays the same; SHAKE-128 is a standard.
    """
    if 8 * n_rows * n_columns > _MAX_BYTES:
        raise InputError(
            f"A {purpose} from {n_rows:,} to {n_columns:,} features is over the limit of "
            f"{byte_size(_MAX_BYTES)} for its matrix. Ask for fewer features."
        )
    stream = hashlib.shake_128(f"skghofl {purpose} {seed} {n_rows}x{n_columns}".encode())
    bits = stream.digest(4 * n_rows * n_columns)
    uniform = (np.frombuffer(bits, "<u4") + 0.5) / 2**32
    matrix = ndtri(uniform).reshape(n_rows, n_columns) / np.sqrt(n_columns)
    matrix.flags.writeable = False
    return matrix, hashlib.sha256(bits).hexdigest()[:32]
