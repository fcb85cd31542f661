"""What the kernel generators and the planner need to know of an instruction set."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from matmill.jit.isa import Isa
from matmill.jit.types import Type, f32, f64, i32, i64
from matmill.jit.values import Value

#: emit(sum, x, w)
Emit = Callable[[Value, Value, Value], Value]


class Halves(NamedTuple):
    """A dot of two instructions, between which lie int16 sums of two products each."""

    #: multiply(x, w)
    multiply: Callable[[Value, Value], Value]
    #: widen(sum, pairs, factors)
    widen: Emit


@dataclass(frozen=True, eq=False, repr=False)
class Dot:
    """An instruction that adds, to each lane of a sum, `depth` products of adjacent lanes."""

    name: str
    lhs: Type
    rhs: Type
    accumulator: Type
    depth: int
    emit: Emit
    #: A matrix instruction's register holds this many rows of sums, each of fewer columns.
    rows: int = 1
    #: For block formats: the widest codes for which it is exact.
    code_bits: int = 8
    #: Registers that a sequence of instructions needs for itself.
    temporaries: int = 0
    halves: Halves | None = None
    #: Its time, over that of a multiply-add.
    cycles: float = 1
    #: A complex lhs goes in part by part, each with its own sum. `join` makes a result of those.
    lhs_parts: int = 1
    join: Callable[..., Value] = lambda sum: sum

    def __repr__(self) -> str:
        return self.name


def _multiply_add(type: Type) -> Dot:
    def emit(sum: Value, x: Value, w: Value) -> Value:
        total = x.multiply_add(w, sum)
        is_unrolled = sum.type.size > 16
        return total.settled() if type.is_integer and is_unrolled else total

    cycles = {i32: 2.5, i64: 5}.get(type, 1)
    return Dot(f"{type} multiply-add", type, type, type, 1, emit, cycles=cycles)


#: The dots that every target has: operands are converted to the accumulator's type.
MULTIPLY_ADD = {type: _multiply_add(type) for type in (f32, f64, i32, i64)}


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
    #: Instructions beyond `MULTIPLY_ADD`, the best first. They are exact for all integers.
    dots: tuple[Dot, ...]
    #: For block formats: four int8 activations, none of them -128, by four codes.
    code_dots: tuple[Dot, ...]
    #: A dot that beats `dots` on rows of int8 that `kernels.tamed` has prepared.
    saturating_dot: Dot | None = None
    #: For some of `dots`, the instruction of a matrix unit that takes the same operands.
    matrix_dots: Mapping[Dot, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        return self.name

    def extended(
        self, name: str, features: Iterable[str], dots: Iterable[Dot], code_dots: Iterable[Dot] = ()
    ) -> "Target":
        return replace(
            self,
            name=name,
            isa=Isa(self.isa.arch, (*self.isa.features, *features)),
            dots=(*dots, *self.dots),
            code_dots=(*code_dots, *self.code_dots),
            saturating_dot=None,  # An extension brings a better dot for bytes.
        )

    def lanes(self, type: Type) -> int:
        return self.vector_bytes // type.size

    def dot(self, lhs: Type, rhs: Type, accumulator: Type, *, matrix: bool = True) -> Dot:
        """The best instruction for operands of these types."""
        for dot in self.dots:
            fits = dot.lhs.holds(lhs) and dot.rhs.holds(rhs) and dot.accumulator == accumulator
            if fits and (matrix or dot.rows == 1):
                return dot
        return MULTIPLY_ADD[accumulator]

    def code_dot(self, bits: int) -> Dot:
        return next(dot for dot in self.code_dots if bits <= dot.code_bits)
