"""Any processor that LLVM knows: 128-bit vectors and the architecture's baseline."""

from matmill.jit.compiler import HOST_ARCH
from matmill.jit.isa import Isa
from matmill.jit.types import i8, i16, i32
from matmill.jit.values import Value
from matmill.targets.target import Dot, Target


def _pairs(sum: Value, x: Value, w: Value) -> Value:
    """LLVM makes this one pmaddwd on x86, and two smull and an addp on Arm."""
    products, lanes = x.cast(i32) * w.cast(i32), x.type.lanes
    return sum + (products.shuffle(range(0, lanes, 2)) + products.shuffle(range(1, lanes, 2)))


def _quads(sum: Value, x: Value, w: Value) -> Value:
    x, w = x.bitcast(i16), w.bitcast(i16)
    return _pairs(_pairs(sum, x >> 8, w >> 8), x << 8 >> 8, w << 8 >> 8)


PORTABLE = Target(
    name="portable",
    isa=Isa(HOST_ARCH),
    vector_bytes=16,
    registers=16,
    panel_vectors=2,
    unroll=1,
    dots=(Dot("widening pairs", i16, i16, i32, 2, _pairs, temporaries=2),),
    code_dots=(Dot("widening quads", i8, i8, i32, 4, _quads),),
)
