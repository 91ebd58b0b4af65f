"""Dataclasses whose fields declare how a file stores them."""

from dataclasses import dataclass, fields
from typing import Annotated, Any, Protocol, Self, get_args, get_origin

import numpy as np

from skghofl._base.linalg import pack_triangle, triangle_size, unpack_triangle
from skghofl._base.types import AnyArray, FloatArray, State
from skghofl._io.container import stored_array

Sizes = dict[str, int]


class Codec(Protocol):
    """How one field is written, and how it is read back and checked."""

    def write(self, value: Any) -> object: ...

    def read(self, state: State, name: str, sizes: Sizes) -> object: ...


class Shape:
    """A finite array. An axis is a length, or the name of one, such as "d" or "d + 1".

    A name that is not yet known takes its length from the first array that has it.
    """

    def __init__(self, *axes: str | int, narrow: bool = False) -> None:
        self.axes = axes
        self.narrow = narrow  # it keeps its stored type, where any other becomes float64

    def write(self, value: AnyArray) -> AnyArray:
        return value

    def read(self, state: State, name: str, sizes: Sizes) -> AnyArray:
        array = state[name]
        shape = tuple(
            _length(axis, found, sizes) for axis, found in zip(self.axes, array.shape, strict=True)
        )
        if not self.narrow:
            return stored_array(state, name, *shape)
        # One slice at a time, as a narrow array is a large one.
        if array.shape != shape or not all(np.isfinite(part).all() for part in array):
            raise ValueError(f"{name} should be finite and of shape {shape}")
        return array


def _length(axis: str | int, found: int, sizes: Sizes) -> int:
    if isinstance(axis, int):
        return axis
    name, _, more = axis.partition(" + ")
    extra = int(more or 0)
    return sizes.setdefault(name, found - extra) + extra


class Triangle:
    """Symmetric or lower triangular matrices, of which only the lower triangles are stored.

    The axes are names of known lengths, and the last two are the same.
    """

    def __init__(self, *axes: str, symmetric: bool) -> None:
        self.axes = axes
        self.symmetric = symmetric

    def write(self, value: FloatArray) -> FloatArray:
        return pack_triangle(value)

    def read(self, state: State, name: str, sizes: Sizes) -> FloatArray:
        *leading, _, width = (sizes[axis] for axis in self.axes)
        packed = stored_array(state, name, *leading, triangle_size(width))
        return unpack_triangle(packed, symmetric=self.symmetric)


@dataclass(frozen=True, eq=False)
class Stored:
    """Each field is annotated with a `Codec`, or is a `Stored`, a number, a flag or a text."""

    def to_state(self) -> State:
        state: State = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if codec := _codec_of(field.type):
                state[field.name] = codec.write(value)
            else:
                state[field.name] = value.to_state() if isinstance(value, Stored) else value
        return state

    @classmethod
    def from_state(cls, state: State, **sizes: int) -> Self:
        """Read it back, given the lengths of the axes that the caller knows."""
        given = dict(sizes)
        values = {}
        for field in fields(cls):
            name, kind = field.name, field.type
            assert not isinstance(kind, str)
            if codec := _codec_of(kind):
                values[name] = codec.read(state, name, sizes)
            elif issubclass(kind, Stored):
                values[name] = kind.from_state(state[name], **given)
            else:
                values[name] = kind(state[name])
        restored = cls(**values)
        restored.check_stored()
        return restored

    def check_stored(self) -> None:
        """Raise a ValueError for what the fields' declarations cannot rule out."""


def _codec_of(annotation: object) -> Codec | None:
    return get_args(annotation)[1] if get_origin(annotation) is Annotated else None
