"""exp, log, powers, tanh, sin, cos and the activations, as vector code for floats."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

from matmill.expr import coefficients, rounding
from matmill.jit.function import Function
from matmill.jit.records import WORD
from matmill.jit.types import Type, f64, i32, i64, u64
from matmill.jit.values import Operand, Value
from matmill.jit.vectors import pick_floats

#: Below this, the count of quarter turns has 20 bits, and its products with `HALF_PI` are exact.
_LARGE = 2.0**20
#: Adding this to a float64 rounds it to a whole number, and leaves that in the low bits.
_SHIFTER = 1.5 * 2.0**52
#: A large angle's quarter turns, modulo 4. No float64 comes within 2**-62 of a whole number.
_TURNS, _FRACTION_BITS = Type("uint", 192), 190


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
#: How `TAIL_PIECES` is cut.
_PIECES_PER_UNIT, _LAST_PIECE = 2.5, 15
#: `decay` works this many powers of two higher, so that its subnormal results are normal there.
_LIFT = 64


def exp(x: Value) -> Value:
    return _scaled_exp(_bounded(x))


def decay(x: Value, flushes: bool = False) -> Value:
    """exp(x) where x <= 0, in two thirds of the time. It may flush subnormal results to zero."""
    (_, bias, (high, low)), lift = _FORMATS[x.type.bits], 0 if flushes else _LIFT
    x, shifter = x.at_least(-(bias + lift) * _LN2), _shifter(x) + lift
    shifted = x.multiply_add(1 / _LN2, shifter)
    terms: tuple[float, ...]
    if x.type.bits == 32 and x.code.isa.has_fma:
        # The factor's error counts for less than half the rounding of x, which is a difference.
        r, terms = x.multiply_add(1 / _LN2, shifter - shifted), (1.0, *coefficients.SHORT_EXP2)
    else:
        n, terms = shifted - shifter, (1.0, 1.0, *coefficients.EXP[x.type.bits])
        r = n.multiply_add(-low, n.multiply_add(-high, x))
    return polynomial(r, [term * 2.0**-lift for term in terms]) * _power_of_two(shifted)


def log(x: Value) -> Value:
    ln2_high, ln2_low = _FORMATS[x.type.bits].ln2
    n, f = _split(x)
    s = f / (f + 2.0)
    rest = s * s * polynomial(s * s, coefficients.LOG[x.type.bits])
    result = n.multiply_add(ln2_high, n.multiply_add(ln2_low, s.multiply_add(rest - f, f)))
    special = (x == 0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(result, special)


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
    if x.type.bits == 32 and x.code.isa.picks_floats:
        return _gelu_in_pieces(x)
    if x.type.bits == 32:
        a = abs(x).at_most(_END_OF_TAIL)
        exponent = _long_polynomial(a, coefficients.TAIL_EXPONENT)
        shifter = _shifter(x) - 1
        shifted = a.multiply_add(exponent, shifter)
        fraction = a.multiply_add(exponent, shifter - shifted)
        tail = _long_polynomial(fraction, (1.0, *coefficients.EXP2))
        return (-a * _power_of_two(shifted)).multiply_add(tail, x.at_least(0.0))
    a = abs(x).at_most(39.0)
    high = _upper_bits(a)
    bell = _scaled_exp(high * high * -0.5, (high - a) * (high + a) * 0.5)
    share = a / (a + 4.0)
    ratio = polynomial(share.multiply_add(2.0, -1.0), coefficients.TAIL_RATIO)
    return (-share * ratio).multiply_add(bell, x.at_least(0.0))


def _gelu_in_pieces(x: Value) -> Value:
    """GELU by a piecewise polynomial, with half the multiply-adds. The last piece is zero."""
    a, whole = abs(x).at_most(_LAST_PIECE / _PIECES_PER_UNIT), 1.5 * 2.0**23
    shifted = a.multiply_add(_PIECES_PER_UNIT, whole)
    fraction = a.multiply_add(_PIECES_PER_UNIT, whole - shifted)
    terms = [pick_floats(table, _bits(shifted)) for table in coefficients.TAIL_PIECES]
    return (-a).multiply_add(polynomial(fraction, terms), x.at_least(0.0))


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
    ln2_high, ln2_low = _FORMATS[64].ln2
    n, f = _split(x)
    s = f / (f + 2.0)
    s_high, sum_high = _upper_bits(s, 17), _upper_bits(f + 2.0)  # So the cube of s_high is exact.
    s_low = (f - s_high * sum_high - s_high * (f - (sum_high - 2.0))) / (f + 2.0)
    # log(1 + f) = 2 (s + s**3 / 3 + s**5 / 5 + ...), with the first two terms in two parts.
    cube = s_high * s_high * s_high
    third = _upper_bits(cube / 3.0)
    rest = s_low + s_low * (s_high * s + s_low * s_low / 3.0) + (cube - third * 3.0) / 3.0
    rest += s * s * s * s * s * polynomial(s * s, [1 / odd for odd in range(5, 27, 2)])
    parts = s_high * 2.0, third * 2.0, rest * 2.0 + n * ln2_low
    high = _upper_bits(sum(parts, n * ln2_high))
    low = sum(parts, n * ln2_high - high)

    is_usual = (x > 0.0) & (x < math.inf)
    rough = y * is_usual.select(high, (x == 0.0).select(-math.inf, x))
    in_range, y_high = rough == _bounded(rough), _upper_bits(y)
    correction = in_range.select((y - y_high) * high + y * low, 0.0)
    return _scaled_exp(in_range.select(y_high * high, _bounded(rough)), correction)


def _upper_bits(x: Value, count: int = 26) -> Value:
    """The first bits of a float64. The product of two with 26 is exact."""
    return (_bits(x) & -1 << 53 - count).bitcast(f64)


def _split(x: Value) -> tuple[Value, Value]:
    """n and f, where x = 2**n (1 + f), with 1 + f between the roots of a half and of two."""
    fraction_bits, bias, _ = _FORMATS[x.type.bits]
    subnormal = x < 2.0 ** (1 - bias)
    bits = _bits(subnormal.select(x * 2.0**fraction_bits, x))
    n = (bits - _bits(x.like(math.sqrt(0.5)))) >> fraction_bits
    f = (bits - (n << fraction_bits)).bitcast(x.type.scalar) - 1.0
    return subnormal.select(n - fraction_bits, n).cast(i32).cast(x.type.scalar), f


def _bounded(x: Value) -> Value:
    """Just far enough for exp(x) to be zero or infinite."""
    fraction_bits, bias, _ = _FORMATS[x.type.bits]
    return x.at_least(-(bias + fraction_bits + 2) * _LN2).at_most((bias + 2) * _LN2)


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
    return shifted, (r * r).multiply_add(polynomial(r, coefficients.EXP[x.type.bits]), r)


def _shifter(like: Value) -> float:
    """Adding this rounds to a whole number n, and leaves n's biased exponent in the low bits."""
    fraction_bits, bias, _ = _FORMATS[like.type.bits]
    return 1.5 * 2.0**fraction_bits + bias


def _power_of_two(shifted: Value) -> Value:
    fraction_bits = _FORMATS[shifted.type.bits].fraction_bits
    return (_bits(shifted) << fraction_bits).bitcast(shifted.type.scalar)


def polynomial(x: Value, terms: Sequence[Operand]) -> Value:
    total = x.like(terms[-1])
    for term in reversed(terms[:-1]):
        total = total.multiply_add(x, term)
    return total


def _long_polynomial(x: Value, terms: Sequence[float]) -> Value:
    """`polynomial`, in a function with more constants than there may be registers.

    LLVM would then put the vectors that go abreast one after another, each waiting on itself.
    """
    if not x.code.isa.lacks_registers:
        return polynomial(x, terms)
    total = x.code.pinned(x.type, terms[-1])
    for term in reversed(terms[:-1]):
        total = total.multiply_add(x, x.code.pinned(x.type, term))
    return total


def _bits(x: Value) -> Value:
    return x.bitcast(x.type.scalar.as_kind("int"))


def sin(x: Value) -> Value:
    return _sine(x, 0)


def cos(x: Value) -> Value:
    return _sine(x, 1)


def _sine(x: Value, more_quarters: int) -> Value:
    quarters, rest = _reduce_angle(x.cast(f64), x.type.bits)
    quarters, r = quarters.cast(i32) + more_quarters, rest.cast(x.type.scalar)
    square = r * r
    sine = (r * square).multiply_add(polynomial(square, coefficients.SINE[x.type.bits]), r)
    cosine = polynomial(square, (1.0, *coefficients.COSINE[x.type.bits]))
    result = (quarters & 1 == 0).select(sine.apply("copysign", r), cosine)
    return (quarters & 2 == 0).select(result, -result)


def _reduce_angle(x: Value, bits: int) -> tuple[Value, Value]:
    """n in its low bits, and r, where x = n pi / 2 + r."""
    fn = cast(Function, x.code)
    shifted = x.multiply_add(2 / math.pi, _SHIFTER)
    n, r = shifted - _SHIFTER, x
    for part in coefficients.HALF_PI[bits]:
        r = n.multiply_add(-part, r)
    quarters, rest = fn.variable(shifted.bitcast(i64)), fn.variable(r)

    with fn.when(_is_large(x).reduce("or")):
        angles, counts, rests = (fn.stack(x.type.size) for _ in range(3))
        for memory, vector in ((angles, x), (counts, quarters.value), (rests, r)):
            memory.store(vector)
        with fn.loop(x.type.size, step=WORD) as lane:
            angle = (angles + lane).load(f64)
            with fn.when(_is_large(angle)):
                for memory, value in zip((counts, rests), _reduce_large(fn, angle), strict=True):
                    (memory + lane).store(value)
        quarters.value, rest.value = counts.load(quarters.value.type), rests.load(x.type)
    return quarters.value, rest.value


def _is_large(x: Value) -> Value:
    return (abs(x) >= _LARGE) & (abs(x) < math.inf)


def _reduce_large(fn: Function, x: Value) -> tuple[Value, Value]:
    """Payne and Hanek's method: of the digits of 2 / pi, only a window matters modulo 4."""
    words = coefficients.TWO_OVER_PI
    digits = fn.stack(WORD * (len(words) + 1))
    digits.store(fn.table(u64, (*words, 0)))
    bits = abs(x).bitcast(i64)
    significand, exponent = bits & (1 << 52) - 1 | 1 << 52, (bits >> 52) - 1075
    unwanted = 64 * len(words) - _FRACTION_BITS - exponent
    window = (digits + (unwanted + 7) // 8).load(_TURNS)
    turns = window * (significand << (-unwanted & 7)).cast(_TURNS)

    quarters = (turns + (1 << _FRACTION_BITS - 1) >> _FRACTION_BITS).cast(i64)
    high, low = (turns >> _FRACTION_BITS - 64).cast(i64), (turns >> _FRACTION_BITS - 128).cast(u64)
    rest = low.cast(f64).multiply_add(2.0**-64, high.cast(f64)) * (math.pi * 2.0**-65)
    return (x < 0.0).select(-quarters, quarters), (x < 0.0).select(-rest, rest)
