"""Functions of complex numbers. Those with more than a sum in them work on the parts apart."""

import math

from matmill.expr import transcendental, trigonometric
from matmill.jit import complex_lanes
from matmill.jit.complex_lanes import imag, real
from matmill.jit.values import Value


def multiply(a: Value, b: Value) -> Value:
    """Use four multiplications, each rounded, so that z * conj(z) is exactly real."""
    by_real, by_imag = (
        (complex_lanes.duplicated(a, part) * b.parts).as_complex() for part in range(2)
    )
    return complex_lanes.plus_i_times(by_real, by_imag)


def divide(a: Value, b: Value) -> Value:
    """Divide by Smith's method, which squares nothing and so does not overflow early."""
    is_wide = abs(real(b)) >= abs(imag(b))
    # Otherwise both are turned by a right angle, which leaves the quotient as it is.
    a, b = (is_wide.select(x, -complex_lanes.times_i(x)) for x in (a, b))
    is_zero = b == 0
    ratio = is_zero.select(0.0, imag(b) / real(b))
    scale = 1.0 / is_zero.select(0.0, real(b) + imag(b) * ratio)
    turned = complex_lanes.complex_of(real(a) + imag(a) * ratio, imag(a) - real(a) * ratio)
    top = is_zero.select(a, turned)
    return complex_lanes.complex_of(real(top) * scale, imag(top) * scale)


def reciprocal(z: Value) -> Value:
    return (z == 0).select(_both(z, math.nan), divide(z.like(1), z))


def absolute(z: Value) -> Value:
    return hypot(real(z), imag(z))


def hypot(x: Value, y: Value) -> Value:
    """Parts whose squares would leave the range are first scaled by a power of two."""
    x, y = abs(x), abs(y)
    extreme, relief = (2.0**40, 2.0**90) if x.type.bits == 32 else (2.0**400, 2.0**600)
    larger = x.at_least(y)
    is_huge, is_tiny = larger > extreme, larger < 1 / extreme
    there = is_huge.select(1 / relief, is_tiny.select(relief, x.like(1.0)))
    back = is_huge.select(relief, is_tiny.select(1 / relief, x.like(1.0)))
    u, v = x * there, y * there
    length = u.multiply_add(u, v * v).apply("sqrt") * back
    return ((x == math.inf) | (y == math.inf)).select(math.inf, length)


def exp(z: Value) -> Value:
    x, y = real(z), imag(z)
    # A large power comes as two factors, since a sine may bring it back into range.
    is_large = x > 64.0
    power = transcendental.exp(is_large.select(x * 0.5, x))
    more = is_large.select(power, 1.0)
    has_no_angle = ~(abs(y) < math.inf)
    # As in C, a length of zero or infinity stands even then.
    cosine = (has_no_angle & (abs(x) == math.inf)).select(1.0, trigonometric.cos(y))
    sine = (has_no_angle & (x == -math.inf)).select(0.0, trigonometric.sin(y))
    return complex_lanes.complex_of(
        power * cosine * more, (y == 0.0).select(y, power * sine * more)
    )


def conjugate(x: Value) -> Value:
    return complex_lanes.conjugated(x) if x.type.is_complex else x


def _both(like: Value, number: float) -> Value:
    return like.parts.like(number).as_complex()
