"""sinh, cosh and the inverse hyperbolic functions, as vector code for floats."""

import math

from matmill.expr.transcendental import exp, expm1, log1p
from matmill.jit.values import Value

#: From here on exp(-x) is lost beside exp(x), and 1 beside x**2.
_STEEP, _HUGE = 40.0, 2.0**30


def sinh(x: Value) -> Value:
    is_steep = abs(x) > _STEEP
    growth = expm1(is_steep.select(abs(x) * 0.5, abs(x)))
    usual = (growth + growth / (growth + 1.0)) * 0.5
    return is_steep.select(_half_square(growth + 1.0), usual).apply("copysign", x)


def cosh(x: Value) -> Value:
    is_steep = abs(x) > _STEEP
    power = exp(is_steep.select(abs(x) * 0.5, abs(x)))
    return is_steep.select(_half_square(power), power.multiply_add(0.5, 0.5 / power))


def arcsinh(x: Value) -> Value:
    a = abs(x)
    excess = a + a * a / (a.multiply_add(a, 1.0).apply("sqrt") + 1.0)
    return _log1p_or_of_double(excess, a).apply("copysign", x)


def arccosh(x: Value) -> Value:
    excess = x - 1.0 + ((x - 1.0) * (x + 1.0)).apply("sqrt")
    return (x < 1.0).select(math.nan, _log1p_or_of_double(excess, x))


def arctanh(x: Value) -> Value:
    a = abs(x)
    return (log1p((a + a) / (1.0 - a)) * 0.5).apply("copysign", x)


def _half_square(x: Value) -> Value:
    """It is finite where exp(x) / 2 is, though exp(x) may not be."""
    return x * 0.5 * x


def _log1p_or_of_double(excess: Value, x: Value) -> Value:
    """log(1 + excess), or log(2 x) where x is so large that the excess may have overflowed."""
    is_huge = x > _HUGE
    return log1p(is_huge.select(x - 1.0, excess)) + is_huge.select(math.log(2), x.like(0.0))
