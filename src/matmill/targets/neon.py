"""64-bit Arm."""

from dataclasses import replace

from matmill.jit.isa import Isa
from matmill.jit.types import Type, i8, i32, u8
from matmill.jit.values import Value
from matmill.targets.portable import PORTABLE
from matmill.targets.target import Dot, Target


def _bytes_dot(name: str, lhs: Type, rhs: Type, rows: int = 1) -> Dot:
    def emit(sum: Value, x: Value, w: Value) -> Value:
        return sum.code.intrinsic(f"aarch64.neon.{name}.v4i32.v16i8", sum.type, sum, x, w)

    return Dot(name, lhs, rhs, i32, 4 * rows, emit, rows)


NEON = Target(
    name="neon",
    isa=Isa("aarch64", ("neon",)),
    vector_bytes=16,
    registers=32,
    panel_vectors=4,
    unroll=1,
    dots=tuple(replace(dot, temporaries=16) for dot in PORTABLE.dots),
    code_dots=PORTABLE.code_dots,
)

_SDOT = _bytes_dot("sdot", i8, i8)

NEON_DOTPROD = NEON.extended(
    "neon-dotprod", ["dotprod"], dots=[_SDOT, _bytes_dot("udot", u8, u8)], code_dots=[_SDOT]
)

NEON_I8MM = NEON_DOTPROD.extended(
    name="neon-i8mm",
    features=["i8mm"],
    dots=[
        _bytes_dot("smmla", i8, i8, rows=2),
        _bytes_dot("ummla", u8, u8, rows=2),
        _bytes_dot("usmmla", u8, i8, rows=2),
        _bytes_dot("usdot", u8, i8),
    ],
)
