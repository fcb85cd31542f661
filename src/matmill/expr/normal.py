"""The normal distribution: erf and its kin, and GELU, as vector code for floats."""

import math
from collections.abc import Sequence

from matmill.expr import coefficients
from matmill.expr.transcendental import (
    bits_of,
    polynomial,
    power_of_two,
    scaled_exp,
    shifter_for,
    upper_bits,
)
from matmill.jit.values import Value
from matmill.jit.vectors import pick_floats

#: Where `TAIL_EXPONENT` gives the exponent of zero.
_END_OF_TAIL = 13.0
#: By the type's bits, where the normal distribution's tail has underflowed.
_FARTHEST = {32: 14.5, 64: 39.0}
#: How `TAIL_PIECES` is cut.
_PIECES_PER_UNIT, _LAST_PIECE = 2.5, 15


def gelu(x: Value) -> Value:
    """max(x, 0), less |x| times the normal distribution's tail beyond |x|."""
    if x.type.bits == 32 and x.code.isa.picks_floats:
        return _gelu_in_pieces(x)
    if x.type.bits == 32:
        a = abs(x).at_most(_END_OF_TAIL)
        exponent = _long_polynomial(a, coefficients.TAIL_EXPONENT)
        shifter = shifter_for(x) - 1
        shifted = a.multiply_add(exponent, shifter)
        fraction = a.multiply_add(exponent, shifter - shifted)
        tail = _long_polynomial(fraction, (1.0, *coefficients.EXP2))
        return (-a * power_of_two(shifted)).multiply_add(tail, x.at_least(0.0))
    a = abs(x).at_most(_FARTHEST[64])
    share = a / (a + 4.0)
    ratio = polynomial(share.multiply_add(2.0, -1.0), coefficients.TAIL_RATIO[64])
    return (-share * ratio).multiply_add(_bell(a, 0.5), x.at_least(0.0))


def ndtr(x: Value) -> Value:
    """The normal distribution's probability below x."""
    a = abs(x).at_most(_FARTHEST[x.type.bits])
    tail = _tail_over_bell(a) * _bell(a, 0.5)
    return (x > 0.0).select(1.0 - tail, tail)


def erfc(x: Value) -> Value:
    a = abs(x).at_most(_FARTHEST[x.type.bits] / math.sqrt(2))
    tails = _tail_over_bell(a * math.sqrt(2)) * 2.0 * _bell(a, 1.0)
    return (x < 0.0).select(2.0 - tails, tails)


def erf(x: Value) -> Value:
    small = polynomial(x * x, coefficients.ERF[x.type.bits]).multiply_add(x, x)
    return (abs(x) < 1.0).select(small, (1.0 - erfc(abs(x))).apply("copysign", x))


def _tail_over_bell(a: Value) -> Value:
    """The normal distribution's tail beyond a, over exp(-a**2 / 2)."""
    inverse = 1.0 / (a + 4.0)
    return polynomial((a - 4.0) * inverse, coefficients.TAIL_RATIO[a.type.bits]) * inverse


def _bell(a: Value, factor: float) -> Value:
    """exp(-factor a**2). The square has two parts, since the power magnifies its error."""
    high = upper_bits(a)
    return scaled_exp(high * high * -factor, (high - a) * (high + a) * factor)


def _gelu_in_pieces(x: Value) -> Value:
    """GELU by a piecewise polynomial, with half the multiply-adds. The last piece is zero."""
    a, whole = abs(x).at_most(_LAST_PIECE / _PIECES_PER_UNIT), 1.5 * 2.0**23
    shifted = a.multiply_add(_PIECES_PER_UNIT, whole)
    fraction = a.multiply_add(_PIECES_PER_UNIT, whole - shifted)
    terms = [pick_floats(table, bits_of(shifted)) for table in coefficients.TAIL_PIECES]
    return (-a).multiply_add(polynomial(fraction, terms), x.at_least(0.0))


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
