"""exp, log, tanh and the activations, as vector code for float32 and float64."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from matmill.expr import coefficients
from matmill.jit.types import i32
from matmill.jit.values import Operand, Value


class _Format(NamedTuple):
    fraction_bits: int
    bias: int
    #: log(2) in two parts. The first is short enough for exact products with any exponent.
    ln2: tuple[float, float]


_FORMATS = {
    32: _Format(23, 127, (0.693359375, -2.1219444005469058e-4)),
    64: _Format(52, 1023, (0.6931471803691238, 1.9082149292705877e-10)),
}
_LN2 = math.log(2)
#: Where `TAIL_EXPONENT` gives the exponent of zero.
_END_OF_TAIL = 13.0


def exp(x: Value) -> Value:
    fraction_bits, bias, _ = _FORMATS[x.type.bits]
    bounded = x.at_least(-(bias + fraction_bits + 2) * _LN2).at_most((bias + 2) * _LN2)
    return _scaled_exp(bounded)


def log(x: Value) -> Value:
    fraction_bits, bias, (ln2_high, ln2_low) = _FORMATS[x.type.bits]
    subnormal = x < 2.0 ** (1 - bias)
    bits = _bits(subnormal.select(x * 2.0**fraction_bits, x))
    # x = 2**n (1 + f), with 1 + f between the roots of a half and of two.
    n = (bits - _bits(x.like(math.sqrt(0.5)))) >> fraction_bits
    f = (bits - (n << fraction_bits)).bitcast(x.type.scalar) - 1.0
    n = subnormal.select(n - fraction_bits, n).cast(i32).cast(x.type.scalar)
    s = f / (f + 2.0)
    rest = s * s * _polynomial(s * s, coefficients.LOG[x.type.bits])
    result = n.multiply_add(ln2_high, n.multiply_add(ln2_low, s.multiply_add(rest - f, f)))
    special = (x == 0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(result, special)


def tanh(x: Value) -> Value:
    shifted, rest = _reduce(abs(x).at_most(20.0) * 2.0)
    power = _power_of_two(shifted)
    expm1 = power.multiply_add(rest, power - 1.0)
    return (expm1 / (expm1 + 2.0)).apply("copysign", x)


def sigmoid(x: Value) -> Value:
    return 1.0 / _one_plus_exp(-x)


def silu(x: Value) -> Value:
    return _gated(x, -x)


def gelu_tanh(x: Value) -> Value:
    # (1 + tanh(u)) / 2 is sigmoid(2 u).
    factor = -2 * math.sqrt(2 / math.pi)
    return _gated(x, x * (x * x).multiply_add(0.044715 * factor, factor))


def gelu(x: Value) -> Value:
    """max(x, 0), less |x| times the normal distribution's tail beyond |x|."""
    if x.type.bits == 32:
        a = abs(x).at_most(_END_OF_TAIL)
        exponent = _polynomial(a, coefficients.TAIL_EXPONENT)
        shifter = _shifter(x) - 1
        shifted = a.multiply_add(exponent, shifter)
        fraction = a.multiply_add(exponent, shifter - shifted)
        tail = _polynomial(fraction, (1.0, *coefficients.EXP2))
        return (-a * _power_of_two(shifted)).multiply_add(tail, x.at_least(0.0))
    a = abs(x).at_most(39.0)
    high = (_bits(a) & -1 << 27).bitcast(x.type.scalar)  # Its square is exact.
    bell = _scaled_exp(high * high * -0.5, (high - a) * (high + a) * 0.5)
    share = a / (a + 4.0)
    ratio = _polynomial(share.multiply_add(2.0, -1.0), coefficients.TAIL_RATIO)
    return (-share * ratio).multiply_add(bell, x.at_least(0.0))


def _gated(x: Value, exponent: Value) -> Value:
    """x / (1 + exp(exponent)), where the divisor is infinite for any x far below zero."""
    return x.at_least(-1e30) / _one_plus_exp(exponent)


def _one_plus_exp(x: Value) -> Value:
    """At the upper bound the power of two is infinite, and what it multiplies is above one."""
    bias = _FORMATS[x.type.bits].bias
    shifted, rest = _reduce(x.at_least(-50.0).at_most((bias + 1.25) * _LN2))
    return _power_of_two(shifted).multiply_add(rest + 1.0, 1.0)


def _scaled_exp(x: Value, correction: Operand = -0.0) -> Value:
    """exp(x + correction), scaled in two steps so that it overflows and underflows as it should."""
    fraction_bits, bias, _ = _FORMATS[x.type.bits]
    shifted, rest = _reduce(x, correction)
    n = _bits(shifted) - _bits(x.like(_shifter(x)))
    first, second = (
        ((half + bias) << fraction_bits).bitcast(x.type.scalar) for half in (n >> 1, n - (n >> 1))
    )
    return (rest + 1.0) * first * second


def _reduce(x: Value, correction: Operand = -0.0) -> tuple[Value, Value]:
    """n + the shifter, and exp(r) - 1, where x + correction = n log(2) + r."""
    high, low = _FORMATS[x.type.bits].ln2
    shifted = x.multiply_add(1 / _LN2, _shifter(x))
    n = shifted - _shifter(x)
    r = n.multiply_add(-low, n.multiply_add(-high, x) + correction)
    return shifted, (r * r).multiply_add(_polynomial(r, coefficients.EXP[x.type.bits]), r)


def _shifter(like: Value) -> float:
    """Adding this rounds to a whole number n, and leaves n's biased exponent in the low bits."""
    fraction_bits, bias, _ = _FORMATS[like.type.bits]
    return 1.5 * 2.0**fraction_bits + bias


def _power_of_two(shifted: Value) -> Value:
    fraction_bits = _FORMATS[shifted.type.bits].fraction_bits
    return (_bits(shifted) << fraction_bits).bitcast(shifted.type.scalar)


def _polynomial(x: Value, terms: Sequence[float]) -> Value:
    total = x.like(terms[-1])
    for term in reversed(terms[:-1]):
        total = total.multiply_add(x, term)
    return total


def _bits(x: Value) -> Value:
    return x.bitcast(x.type.scalar.as_kind("int"))
