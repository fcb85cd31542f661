"""Exponentials, logarithms, powers and the activations, as vector code for floats."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

from matmill.expr import coefficients, rounding
from matmill.jit.function import Function
from matmill.jit.types import f64, i32
from matmill.jit.values import Operand, Value


class _Format(NamedTuple):
    fraction_bits: int
    bias: int
    #: log(2) in two parts. The first is short enough for exact products with any exponent.
    ln2: tuple[float, float]


FORMATS = {
    32: _Format(23, 127, (0.693359375, -2.1219444005469058e-4)),
    64: _Format(52, 1023, (0.6931471803691238, 1.9082149292705877e-10)),
}
_LN2 = math.log(2)
#: `decay` works this many powers of two higher, so that its subnormal results are normal there.
_LIFT = 64


def exp(x: Value) -> Value:
    return scaled_exp(_bounded(x))


def exp2(x: Value) -> Value:
    """It is exact at whole numbers."""
    fraction_bits, bias, _ = FORMATS[x.type.bits]
    x = x.at_least(-(bias + fraction_bits + 2.0)).at_most(bias + 2.0)
    shifted = x + shifter_for(x)
    return _scaled(_small_expm1((x - (shifted - shifter_for(x))) * _LN2) + 1.0, shifted)


def expm1(x: Value) -> Value:
    """The power of two is halved, so that it is finite wherever the result is."""
    bias = FORMATS[x.type.bits].bias
    shifted, rest = _reduce(x.at_least(-50.0).at_most((bias + 2.25) * _LN2))
    half = power_of_two(shifted - 1.0)
    result = (x < bias * _LN2).select(half.multiply_add(rest, half - 0.5), half * (rest + 1.0))
    return (abs(x) < 0.25).select(rest, result * 2.0).apply("copysign", x)


def decay(x: Value, flushes: bool = False) -> Value:
    """exp(x) where x <= 0, in two thirds of the time. It may flush subnormal results to zero."""
    (_, bias, (high, low)), lift = FORMATS[x.type.bits], 0 if flushes else _LIFT
    x, shifter = x.at_least(-(bias + lift) * _LN2), shifter_for(x) + lift
    shifted = x.multiply_add(1 / _LN2, shifter)
    terms: tuple[float, ...]
    if x.type.bits == 32 and x.code.isa.has_fma:
        # The factor's error counts for less than half the rounding of x, which is a difference.
        r, terms = x.multiply_add(1 / _LN2, shifter - shifted), (1.0, *coefficients.SHORT_EXP2)
    else:
        n, terms = shifted - shifter, (1.0, 1.0, *coefficients.EXP[x.type.bits])
        r = n.multiply_add(-low, n.multiply_add(-high, x))
    return polynomial(r, [term * 2.0**-lift for term in terms]) * power_of_two(shifted)


def log(x: Value) -> Value:
    ln2_high, ln2_low = FORMATS[x.type.bits].ln2
    n, f = _split(x)
    s = f / (f + 2.0)
    rest = s * s * polynomial(s * s, coefficients.LOG[x.type.bits])
    result = n.multiply_add(ln2_high, n.multiply_add(ln2_low, s.multiply_add(rest - f, f)))
    return _if_positive(x, result)


def log_to_base(base: int, x: Value) -> Value:
    """It is exact at the powers of the base, since it works with more bits than it gives."""
    high_factor, low_factor = coefficients.INVERSE_LOG[base]
    if x.type.bits == 32:
        return (log(x.cast(f64)) * (high_factor + low_factor)).cast(x.type.scalar)
    high, low = _long_log(x)
    rest = low.multiply_add(high_factor + low_factor, high * low_factor)
    return _if_positive(x, high.multiply_add(high_factor, rest))


def _if_positive(x: Value, logarithm: Value) -> Value:
    special = (x == 0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(logarithm, special)


def logaddexp(x: Value, y: Value) -> Value:
    gap = (x == y).select(0.0, -abs(x - y))  # Two infinities have no difference.
    return x.at_least(y) + log1p(exp(gap))


def logaddexp2(x: Value, y: Value) -> Value:
    gap = (x == y).select(0.0, -abs(x - y))
    return log1p(exp2(gap)).multiply_add(1 / _LN2, x.at_least(y))


def cbrt(x: Value) -> Value:
    """A rough root, and one step of Newton's."""
    rough = exp(log(abs(x)) * (1 / 3)).apply("copysign", x)
    root = (x / (rough * rough) - rough).multiply_add(1 / 3, rough)
    return ((x == 0.0) | (abs(x) == math.inf)).select(x, root)


def log1p(x: Value) -> Value:
    total = x + 1.0
    lost = (x - (total - 1.0)) / total
    return (log(total) + (abs(lost) < 1.0).select(lost, 0.0)).apply("copysign", x)


def power(x: Value, y: Value) -> Value:
    """C's pow. An integer exponent must not be negative."""
    if x.type.is_integer:
        return _by_squaring(x, y)
    if x.type.bits == 32:
        magnitude = exp(log(abs(x).cast(f64)) * y.cast(f64)).cast(x.type.scalar)
    else:
        magnitude = _long_power(abs(x), y)
    is_whole = rounding.rint(y) == y
    is_odd = is_whole & (rounding.rint(y * 0.5) != y * 0.5)
    result = is_odd.select(magnitude.apply("copysign", x), magnitude)
    result = ((x < 0.0) & (x > -math.inf) & ~is_whole).select(math.nan, result)
    return ((y == 0.0) | (x == 1.0) | (x == -1.0) & (abs(y) == math.inf)).select(1.0, result)


def tanh(x: Value) -> Value:
    shifted, rest = _reduce(abs(x).at_most(20.0) * 2.0)
    power = power_of_two(shifted)
    growth = power.multiply_add(rest, power - 1.0)
    return (growth / (growth + 2.0)).apply("copysign", x)


def sigmoid(x: Value) -> Value:
    return 1.0 / _one_plus_exp(-x)


def silu(x: Value) -> Value:
    return _gated(x, -x)


def gelu_tanh(x: Value) -> Value:
    # (1 + tanh(u)) / 2 is sigmoid(2 u).
    factor = -2 * math.sqrt(2 / math.pi)
    return _gated(x, x * (x * x).multiply_add(0.044715 * factor, factor))


def _by_squaring(x: Value, y: Value) -> Value:
    fn = cast(Function, x.code)
    result, square = fn.variable(x.like(1)), fn.variable(x)
    rest = fn.variable(y.bitcast(y.type.scalar.as_kind("uint")))
    with fn.repeat(lambda: (rest.value != 0).reduce("or")):
        result.value *= (rest.value & 1 == 0).select(1, square.value)
        square.value *= square.value
        rest.value >>= 1
    return result.value


def _long_power(x: Value, y: Value) -> Value:
    """x ** y in float64, for x >= 0. The logarithm has two parts, since y magnifies its error."""
    high, low = _long_log(x)
    is_usual = (x > 0.0) & (x < math.inf)
    rough = y * is_usual.select(high, (x == 0.0).select(-math.inf, x))
    in_range, y_high = rough == _bounded(rough), upper_bits(y)
    correction = in_range.select((y - y_high) * high + y * low, 0.0)
    return scaled_exp(in_range.select(y_high * high, _bounded(rough)), correction)


def _long_log(x: Value) -> tuple[Value, Value]:
    """The logarithm of a positive float64, as 26 bits and a rest."""
    ln2_high, ln2_low = FORMATS[64].ln2
    n, f = _split(x)
    s = f / (f + 2.0)
    s_high, sum_high = upper_bits(s, 17), upper_bits(f + 2.0)  # So the cube of s_high is exact.
    s_low = (f - s_high * sum_high - s_high * (f - (sum_high - 2.0))) / (f + 2.0)
    # log(1 + f) = 2 (s + s**3 / 3 + s**5 / 5 + ...), with the first two terms in two parts.
    cube = s_high * s_high * s_high
    third = upper_bits(cube / 3.0)
    rest = s_low + s_low * (s_high * s + s_low * s_low / 3.0) + (cube - third * 3.0) / 3.0
    rest += s * s * s * s * s * polynomial(s * s, [1 / odd for odd in range(5, 27, 2)])
    parts = s_high * 2.0, third * 2.0, rest * 2.0 + n * ln2_low
    high = upper_bits(sum(parts, n * ln2_high))
    return high, sum(parts, n * ln2_high - high)


def upper_bits(x: Value, count: int = 0) -> Value:
    """The first bits of a float, by default so few that the product of two is exact."""
    digits = FORMATS[x.type.bits].fraction_bits + 1
    return (bits_of(x) & -1 << digits - (count or digits // 2)).bitcast(x.type.scalar)


def _split(x: Value) -> tuple[Value, Value]:
    """n and f, where x = 2**n (1 + f), with 1 + f between the roots of a half and of two."""
    fraction_bits, bias, _ = FORMATS[x.type.bits]
    subnormal = x < 2.0 ** (1 - bias)
    bits = bits_of(subnormal.select(x * 2.0**fraction_bits, x))
    n = (bits - bits_of(x.like(math.sqrt(0.5)))) >> fraction_bits
    f = (bits - (n << fraction_bits)).bitcast(x.type.scalar) - 1.0
    return subnormal.select(n - fraction_bits, n).cast(i32).cast(x.type.scalar), f


def _bounded(x: Value) -> Value:
    """Just far enough for exp(x) to be zero or infinite."""
    fraction_bits, bias, _ = FORMATS[x.type.bits]
    return x.at_least(-(bias + fraction_bits + 2) * _LN2).at_most((bias + 2) * _LN2)


def _gated(x: Value, exponent: Value) -> Value:
    """x / (1 + exp(exponent)), where the divisor is infinite for any x far below zero."""
    return x.at_least(-1e30) / _one_plus_exp(exponent)


def _one_plus_exp(x: Value) -> Value:
    """At the upper bound the power of two is infinite, and what it multiplies is above one."""
    bias = FORMATS[x.type.bits].bias
    shifted, rest = _reduce(x.at_least(-50.0).at_most((bias + 1.25) * _LN2))
    return power_of_two(shifted).multiply_add(rest + 1.0, 1.0)


def scaled_exp(x: Value, correction: Operand = -0.0) -> Value:
    """exp(x + correction), for an x that is not far beyond the range of the results."""
    shifted, rest = _reduce(x, correction)
    return _scaled(rest + 1.0, shifted)


def _scaled(x: Value, shifted: Value) -> Value:
    """x 2**n, in two steps, so that it overflows and underflows as it should."""
    fraction_bits, bias, _ = FORMATS[x.type.bits]
    n = bits_of(shifted) - bits_of(x.like(shifter_for(x)))
    first, second = (
        ((half + bias) << fraction_bits).bitcast(x.type.scalar) for half in (n >> 1, n - (n >> 1))
    )
    return x * first * second


def _reduce(x: Value, correction: Operand = -0.0) -> tuple[Value, Value]:
    """n + the shifter, and exp(r) - 1, where x + correction = n log(2) + r."""
    high, low = FORMATS[x.type.bits].ln2
    shifted = x.multiply_add(1 / _LN2, shifter_for(x))
    n = shifted - shifter_for(x)
    r = n.multiply_add(-low, n.multiply_add(-high, x) + correction)
    return shifted, _small_expm1(r)


def _small_expm1(r: Value) -> Value:
    return (r * r).multiply_add(polynomial(r, coefficients.EXP[r.type.bits]), r)


def shifter_for(like: Value) -> float:
    """Adding this rounds to a whole number n, and leaves n's biased exponent in the low bits."""
    fraction_bits, bias, _ = FORMATS[like.type.bits]
    return 1.5 * 2.0**fraction_bits + bias


def power_of_two(shifted: Value) -> Value:
    fraction_bits = FORMATS[shifted.type.bits].fraction_bits
    return (bits_of(shifted) << fraction_bits).bitcast(shifted.type.scalar)


def polynomial(x: Value, terms: Sequence[Operand]) -> Value:
    total = x.like(terms[-1])
    for term in reversed(terms[:-1]):
        total = total.multiply_add(x, term)
    return total


def bits_of(x: Value) -> Value:
    return x.bitcast(x.type.scalar.as_kind("int"))
