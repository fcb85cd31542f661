"""Plain arrays: one axis of them, as generated code reads and writes it."""

from typing import Literal, NamedTuple

from matmill.jit.function import Function
from matmill.jit.types import Type, boolean, u8
from matmill.jit.values import Value
from matmill.jit.vectors import Count, load_vector, store_vector


class Strided(NamedTuple):
    """Elements that are adjacent (dense), all one (uniform), or any distance apart (spaced).

    Or else they are adjacent pairs that are read in reverse (crossed), as in `x[..., ::-1]`.
    """

    element: Type
    spacing: Literal["dense", "uniform", "spaced", "crossed"] = "dense"
    swapped: bool = False

    @classmethod
    def of(cls, element: Type, stride: int, swapped: bool = False) -> "Strided":
        if stride == element.size:
            return cls(element, "dense", swapped)
        return cls(element, "spaced" if stride else "uniform", swapped)

    def load(self, fn: Function, address: Value, stride: Value, lanes: int, count: Count) -> Value:
        if self.spacing == "uniform":
            raw = address.load(self._raw).splat(lanes)
        elif self.spacing == "crossed":
            pairs = load_vector(fn, address + -self.element.size, self._raw.vector(lanes), count)
            raw = pairs.shuffle([lane ^ 1 for lane in range(lanes)])
        else:
            step = None if self.spacing == "dense" else stride
            raw = load_vector(fn, address, self._raw.vector(lanes), count, step)
        if self.element == boolean:
            return raw != 0
        return (raw.apply("bswap") if self.swapped else raw).bitcast(self.element)

    def store(
        self, fn: Function, address: Value, stride: Value, value: Value, count: Count
    ) -> None:
        value = value.cast(self.element)
        raw = value.cast(u8) if self.element == boolean else value.bitcast(self._raw)
        step = None if self.spacing == "dense" else stride
        store_vector(fn, address, raw.apply("bswap") if self.swapped else raw, count, step)

    @property
    def _raw(self) -> Type:
        if self.element == boolean:
            return u8
        return self.element.as_kind("uint") if self.swapped else self.element
