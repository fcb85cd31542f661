"""Plain arrays: one axis of them, as generated code reads and writes it."""

from typing import Literal, NamedTuple

from matmill.jit.function import Function
from matmill.jit.types import Type, boolean, u8
from matmill.jit.values import Value
from matmill.jit.vectors import Count, load_vector, store_vector


class Strided(NamedTuple):
    """Elements that are adjacent (dense), all one (uniform), or any distance apart (spaced).

    Or else they are adjacent pairs that are read in reverse (crossed), as in `x[..., ::-1]`, or
    every second one (alternate), as in `x[..., ::2]`.
    """

    element: Type
    spacing: Literal["dense", "uniform", "spaced", "crossed", "alternate"] = "dense"
    swapped: bool = False

    @classmethod
    def of(cls, element: Type, stride: int, swapped: bool = False) -> "Strided":
        if stride == element.size:
            return cls(element, "dense", swapped)
        if stride == 2 * element.size:
            return cls(element, "alternate", swapped)
        return cls(element, "spaced" if stride else "uniform", swapped)

    @property
    def has_gaps(self) -> bool:
        return self.spacing in ("spaced", "alternate")

    def load(self, fn: Function, address: Value, stride: Value, lanes: int, count: Count) -> Value:
        if self.spacing == "uniform":
            raw = address.load(self._raw).splat(lanes)
        elif self.spacing == "crossed":
            pairs = load_vector(fn, address + -self.element.size, self._raw.vector(lanes), count)
            raw = pairs.shuffle([lane ^ 1 for lane in range(lanes)])
        elif self.spacing == "alternate" and lanes > 1:
            raw = self._load_alternate(fn, address, lanes, count)
        else:
            step = None if self.spacing == "dense" else stride
            raw = load_vector(fn, address, self._raw.vector(lanes), count, step)
        if self.element == boolean:
            return raw != 0
        return (self._reversed(raw) if self.swapped else raw).bitcast(self.element)

    def store(
        self, fn: Function, address: Value, stride: Value, value: Value, count: Count
    ) -> None:
        value = value.cast(self.element)
        raw = value.cast(u8) if self.element == boolean else value.bitcast(self._raw)
        step = None if self.spacing == "dense" else stride
        store_vector(fn, address, self._reversed(raw) if self.swapped else raw, count, step)

    def _load_alternate(self, fn: Function, address: Value, lanes: int, count: Count) -> Value:
        """Load every other element. It reads the gaps too, but nothing after the last element."""
        type = self._raw.vector(lanes)
        if count is not None:
            both = load_vector(fn, address, type.vector(2 * lanes), (2 * count - 1).at_least(0))
            return both.shuffle(range(0, 2 * lanes, 2))
        low, high = address.load(type), (address + (lanes - 1) * self.element.size).load(type)
        return low.shuffle([2 * lane + (2 * lane >= lanes) for lane in range(lanes)], high)

    def _reversed(self, raw: Value) -> Value:
        """Swap the byte order of each number, or of each part of a complex one."""
        return raw.bitcast(self.element.part.as_kind("uint")).apply("bswap").bitcast(self._raw)

    @property
    def _raw(self) -> Type:
        if self.element == boolean:
            return u8
        is_disguised = self.swapped and not self.element.is_complex
        return self.element.as_kind("uint") if is_disguised else self.element
