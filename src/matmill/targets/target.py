"""What the kernel generators and the planner need to know of an instruction set."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from matmill.jit.isa import Isa
from matmill.jit.types import Type, f32, f64
from matmill.jit.values import Value


@dataclass(frozen=True, eq=False, repr=False)
class Dot:
    """An instruction that adds, to each lane of a sum, `depth` products of adjacent lanes."""

    name: str
    lhs: Type
    rhs: Type
    accumulator: Type
    depth: int
    emit: Callable[[Value, Value, Value], Value]

    def __repr__(self) -> str:
        return self.name


def _multiply_add(type: Type) -> Dot:
    return Dot(f"{type} multiply-add", type, type, type, 1, lambda s, x, w: x.multiply_add(w, s))


#: The dots that every target has: operands are converted to the accumulator's type.
MULTIPLY_ADD = {type: _multiply_add(type) for type in (f32, f64)}


@dataclass(frozen=True, eq=False, repr=False)
class Target:
    name: str
    isa: Isa
    vector_bytes: int
    registers: int
    #: Vectors across a panel, which is as wide as the register tile. A power of two.
    panel_vectors: int
    #: Steps along k in one turn of the inner loop.
    unroll: int
    #: Instructions beyond `MULTIPLY_ADD`, the best first.
    dots: tuple[Dot, ...] = ()

    def __repr__(self) -> str:
        return self.name

    def extended(self, name: str, features: Iterable[str], dots: Iterable[Dot]) -> "Target":
        isa = Isa(self.isa.arch, (*self.isa.features, *features))
        return replace(self, name=name, isa=isa, dots=(*dots, *self.dots))

    def lanes(self, type: Type) -> int:
        return self.vector_bytes // type.size

    def dot(self, lhs: Type, rhs: Type, accumulator: Type) -> Dot:
        """The best instruction for operands of these types."""
        for dot in self.dots:
            if (dot.lhs, dot.rhs, dot.accumulator) == (lhs, rhs, accumulator):
                return dot
        return MULTIPLY_ADD[accumulator]
