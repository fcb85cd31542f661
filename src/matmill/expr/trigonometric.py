"""The trigonometric functions and their inverses, as vector code for floats."""

import math
from typing import cast

from matmill.expr import coefficients
from matmill.expr.transcendental import bits_of, polynomial
from matmill.jit.function import Function
from matmill.jit.records import WORD
from matmill.jit.types import Type, f64, i32, i64, u64
from matmill.jit.values import Value

#: Below this, the count of quarter turns has 20 bits, and its products with `HALF_PI` are exact.
_LARGE = 2.0**20
#: Adding this to a float64 rounds it to a whole number, and leaves that in the low bits.
_SHIFTER = 1.5 * 2.0**52
#: A large angle's quarter turns, modulo 4. No float64 comes within 2**-62 of a whole number.
_TURNS, _FRACTION_BITS = Type("uint", 192), 190
#: Beyond this ratio, an angle is measured from the diagonal.
_TAN_OF_AN_EIGHTH = math.tan(math.pi / 8)


def sin(x: Value) -> Value:
    return _sine(x, 0)


def cos(x: Value) -> Value:
    return _sine(x, 1)


def tan(x: Value) -> Value:
    quarters, sine, cosine = _within_a_quarter(x)
    is_even = quarters & 1 == 0
    return is_even.select(sine, -cosine) / is_even.select(cosine, sine)


def arctan(x: Value) -> Value:
    return arctan2(x, x.like(1.0))


def arcsin(x: Value) -> Value:
    return arctan2(x, _other_leg(x))


def arccos(x: Value) -> Value:
    return arctan2(_other_leg(x), x)


def arctan2(y: Value, x: Value) -> Value:
    """The angle is folded into the first eighth of a turn, and then measured with one division."""
    is_steep = abs(y) > abs(x)
    short, long = is_steep.select(abs(x), abs(y)), is_steep.select(abs(y), abs(x))
    is_infinite = (short == math.inf) & (long == math.inf)
    short, long = (is_infinite.select(1.0, leg) for leg in (short, long))
    is_wide = short > long * _TAN_OF_AN_EIGHTH
    scale = (long > 1.0).select(0.5, long.like(1.0))  # Or their sum could overflow.
    rise = is_wide.select((short - long) * scale, short)
    run = is_wide.select(short.multiply_add(scale, long * scale), (long == 0.0).select(1.0, long))
    t = rise / run
    angle = (t * t * t).multiply_add(polynomial(t * t, coefficients.ARCTAN[x.type.bits]), t)
    eighths = is_wide.select(1.0, x.like(0.0))
    for mirrors, about in ((is_steep, 2.0), (bits_of(x) < 0, 4.0)):
        angle, eighths = mirrors.select(-angle, angle), mirrors.select(about - eighths, eighths)
    high, low = coefficients.QUARTER_PI[x.type.bits]
    return eighths.multiply_add(high, eighths.multiply_add(low, angle)).apply("copysign", y)


def _other_leg(x: Value) -> Value:
    return ((1.0 - x) * (x + 1.0)).apply("sqrt")


def _sine(x: Value, more_quarters: int) -> Value:
    quarters, sine, cosine = _within_a_quarter(x)
    quarters += more_quarters
    result = (quarters & 1 == 0).select(sine, cosine)
    return (quarters & 2 == 0).select(result, -result)


def _within_a_quarter(x: Value) -> tuple[Value, Value, Value]:
    """n in its low bits, sin(r) and cos(r), where x = n pi / 2 + r."""
    quarters, rest = _reduce_angle(x.cast(f64), x.type.bits)
    r = rest.cast(x.type.scalar)
    square = r * r
    sine = (r * square).multiply_add(polynomial(square, coefficients.SINE[x.type.bits]), r)
    cosine = polynomial(square, (1.0, *coefficients.COSINE[x.type.bits]))
    return quarters.cast(i32), sine.apply("copysign", r), cosine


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
