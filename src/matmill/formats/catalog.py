"""The names that users give to `pack`."""

from matmill.jit.types import bf16, f16, f32

FORMATS = {"f32": f32, "f16": f16, "bf16": bf16}
SIDES = ("lhs", "rhs")
#: How far the other operand may be narrowed, from not at all to the furthest.
ACTIVATIONS = ("exact", "bf16", "int8")
