"""Conversions to and from float16 and bfloat16, in integer instructions where need be."""

from typing import Any, TypeAlias

from matmill.jit.types import Type, bf16, f16, f32, f64, native_f16, u16, u32

#: The `Value` of `jit.values`, which imports this file for its casts.
Value: TypeAlias = Any

_INFINITY = 0xFF << 23
_REBIAS = (127 - 15) << 23  # float32's exponent bias, less float16's
_SMALLEST_NORMAL = _REBIAS + (1 << 23)  # 2**-14, as float32 bits
_OVERFLOW = _REBIAS + (31 << 23)  # 2**16


def widen(half: Value) -> Value:
    """The same number as float32."""
    if half.type.scalar == f16 and half.code.isa.converts_float16:
        return half.bitcast(native_f16).cast(f32)
    bits = half.bitcast(u16).cast(u32)
    if half.type.scalar == bf16:
        return (bits << 16).bitcast(f32)
    normal = ((bits & 0x7FFF) << 13) + _REBIAS
    # A subnormal is read with an implicit one, which is then taken away.
    subnormal = ((normal + (1 << 23)).bitcast(f32) - 2.0**-14).bitcast(u32)
    magnitude = (normal < _SMALLEST_NORMAL).select(subnormal, normal)
    magnitude = (normal >= _OVERFLOW).select(normal | _INFINITY, magnitude)
    return (magnitude | (bits & 0x8000) << 16).bitcast(f32)


def narrow(value: Value, half: Type) -> Value:
    """The nearest number of type `half`, ties to even."""
    single = value.cast(f32) if value.type.bits <= 16 or value.type.scalar == f32 else _odd(value)
    if half == f16 and value.code.isa.converts_float16:
        return single.cast(native_f16).bitcast(f16)
    bits = single.bitcast(u32)
    if half == bf16:
        rounded = (single != single).select(bits >> 16 | 0x40, _round_off(bits, 16))
        return rounded.cast(u16).bitcast(bf16)
    magnitude = bits & 0x7FFFFFFF
    # Beside 0.5, a float32 has just the precision of a subnormal float16.
    subnormal = (abs(single) + 0.5).bitcast(u32) & 0x7FF
    rounded = (magnitude < _SMALLEST_NORMAL).select(subnormal, _round_off(magnitude - _REBIAS, 13))
    rounded = (single != single).select(0x7E00, rounded.at_most(0x7C00))
    return (rounded | bits >> 16 & 0x8000).cast(u16).bitcast(f16)


def _round_off(bits: Value, count: int) -> Value:
    return (bits + ((1 << count - 1) - 1) + (bits >> count & 1)) >> count


def _odd(value: Value) -> Value:
    """To float32, with the last bit set if any was lost, so that rounding again does no harm."""
    double = value.cast(f64)
    single = double.cast(f32)
    bits, back = single.bitcast(u32), single.cast(f64)
    truncated = bits - (abs(back) > abs(double)).cast(u32)
    return (truncated | (back != double).cast(u32)).bitcast(f32)
