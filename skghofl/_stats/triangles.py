"""Symmetric matrices that take half the memory until something needs them whole."""

from skghofl._base.linalg import pack_triangle, unpack_triangle
from skghofl._base.types import BoolArray, FloatArray


class Triangles:
    """Gathering, adding and saving need only the lower triangles, of shape (..., d(d + 1)/2)."""

    def __init__(self, array: FloatArray, *, is_packed: bool = True) -> None:
        self._held = array, is_packed

    def packed(self, index: int | BoolArray | tuple[()] = ()) -> FloatArray:
        array, is_packed = self._held
        return array[index] if is_packed else pack_triangle(array[index])

    def whole(self) -> FloatArray:
        array, is_packed = self._held
        if is_packed:
            array = unpack_triangle(array, symmetric=True)
            self._held = array, False
        return array


class Symmetric:
    """A dataclass's field that takes matrices, `Triangles` or None, and reads as whole matrices."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> FloatArray | None:
        held = None if instance is None else vars(instance)[self._name]
        return held.whole() if isinstance(held, Triangles) else held

    def __set__(self, instance: object, value: FloatArray | Triangles | None) -> None:
        if value is not None and not isinstance(value, Triangles):
            value = Triangles(value, is_packed=False)
        vars(instance)[self._name] = value
