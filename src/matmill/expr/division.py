"""Quotients and remainders, exactly as NumPy gives them. An integer divided by zero gives zero."""

import math
from typing import cast

from matmill.expr import rounding
from matmill.expr.transcendental import FORMATS, bits_of
from matmill.jit.function import Function
from matmill.jit.types import f64, i64, u64
from matmill.jit.values import Value

#: The quotient of smaller integers, rounded to float64, lies on the right side of a whole number.
_EXACT_IN_FLOAT64 = 1 << 52


def fmod(a: Value, b: Value) -> Value:
    """The remainder with the sign of `a`."""
    if a.type.is_float:
        return _float_remainder(abs(a), abs(b)).apply("copysign", a)
    return (b == 0).select(0, a - truncated_quotient(a, b) * b)


def remainder(a: Value, b: Value) -> Value:
    """The remainder with the sign of `b`."""
    rest = fmod(a, b)
    result = _rounds_up(rest, b).select(rest + b, rest)
    return result.apply("copysign", b) if a.type.is_float else result


def floor_divide(a: Value, b: Value) -> Value:
    if not a.type.is_float:
        quotient = truncated_quotient(a, b)
        return quotient - (_rounds_up(a - quotient * b, b) & (b != 0)).cast(a.type.scalar)
    rest = fmod(a, b)
    quotient = (a - rest) / b - _rounds_up(rest, b).cast(a.type.scalar)
    whole = rounding.floor(quotient)
    whole += (quotient - whole > 0.5).cast(a.type.scalar)
    return (b == 0.0).select(a / b, whole.apply("copysign", a / b))


def truncated_quotient(a: Value, b: Value) -> Value:
    """Of integers. No vector instruction divides them, so they go as floats wherever they fit."""
    fn, divisor = cast(Function, a.code), (b == 0).select(1, b)
    if a.type.bits < 64:
        return (b == 0).select(0, _in_floats(a, divisor))
    top, bottom = (abs(x).bitcast(u64) for x in (a, divisor))
    quotient = fn.variable(a)
    with fn.branch(((top | bottom) >= _EXACT_IN_FLOAT64).reduce("or")) as (large, small):
        with large:
            size = (top // bottom).bitcast(a.type.scalar)
            quotient.value = ((a < 0) ^ (divisor < 0)).select(-size, size)
        with small:
            quotient.value = _in_floats(a, divisor)
    return (b == 0).select(0, quotient.value)


def _in_floats(a: Value, b: Value) -> Value:
    return (a.cast(f64) / b.cast(f64)).cast(i64).cast(a.type.scalar)


def _rounds_up(rest: Value, b: Value) -> Value:
    """Whether truncating has raised the quotient."""
    return (rest != 0) & ((rest < 0) ^ (b < 0))


def _float_remainder(a: Value, b: Value) -> Value:
    """Long division of magnitudes. Each round takes off exactly a multiple of b."""
    fn = cast(Function, a.code)
    is_defined = (a < math.inf) & (b > 0.0)
    rest, b = fn.variable(is_defined.select(a, 0.0)), is_defined.select(b, 1.0)
    # So many bits of the quotient are found in a round. Without a fused multiply-add it is one.
    reach = 2.0 ** (FORMATS[a.type.bits].fraction_bits - 2) if fn.isa.has_fma else 1.0
    with fn.repeat(lambda: (rest.value >= b).reduce("or")):
        r, multiple = rest.value, fn.variable(b)
        with fn.when((r > b * reach).reduce("or")):
            shifted = b / _leading_bit(b) * (_leading_bit(r) / reach)
            multiple.value = (shifted > r).select(shifted * 0.5, shifted).at_least(b)
        step = multiple.value
        less = (-rounding.floor(r / step)).multiply_add(step, r) if fn.isa.has_fma else r - step
        rest.value = (r >= b).select((less < 0.0).select(less + step, less), r)
    return is_defined.select(rest.value, math.nan)


def _leading_bit(x: Value) -> Value:
    """The largest power of two that is not above x, which may be subnormal."""
    fraction_bits = FORMATS[x.type.bits].fraction_bits
    lift = (x < 1.0).select(2.0**fraction_bits, x.like(1.0))
    return (bits_of(x * lift) & -1 << fraction_bits).bitcast(x.type.scalar) / lift
