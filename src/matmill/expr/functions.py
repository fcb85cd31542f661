"""The functions that an expression may call, one row each.

A row with the name of a NumPy ufunc is all it takes for `fuse` to compile that ufunc.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from matmill.expr import (
    complex_functions,
    division,
    hyperbolic,
    normal,
    ordering,
    rounding,
    transcendental,
    trigonometric,
)
from matmill.jit import complex_lanes
from matmill.jit.types import Type, boolean, u8
from matmill.jit.values import Value


class ElementFunction(NamedTuple):
    """`emit` takes operands of one common type."""

    emit: Callable[..., Value]
    #: What that type may be: "f" for floats, "i" for integers, "b" for booleans, "c" for complex.
    kinds: str = "fi"
    #: Roughly how many instructions, for the planner.
    cost: int = 1
    #: Whether the result is a boolean, whatever the operands are.
    tests: bool = False
    #: Otherwise, the result's type, from that of the operands.
    gives: Callable[[Type], Type] = lambda type: type


def _maximum(a: Value, b: Value) -> Value:
    return (b != b).select(b, a.at_least(b))


def _minimum(a: Value, b: Value) -> Value:
    return (b != b).select(b, a.at_most(b))


def _in_range(count: Value) -> Value:
    return count.bitcast(count.type.scalar.as_kind("uint")) < count.type.bits


def _left_shift(x: Value, count: Value) -> Value:
    return _in_range(count).select(x << (count & x.type.bits - 1), 0)


def _right_shift(x: Value, count: Value) -> Value:
    return _in_range(count).select(x >> (count & x.type.bits - 1), x >> x.type.bits - 1 >> 1)


def _leading_zeros(x: Value) -> Value:
    return x.code.intrinsic(f"ctlz.{x.type.suffix}", x.type, x, x.code.constant(boolean, 0))


def _sign(x: Value) -> Value:
    return (x > 0).select(1, (x < 0).select(-1, (x == 0).select(0, x)))


def _heaviside(x: Value, at_zero: Value) -> Value:
    return (x == 0).select(at_zero, _sign(x).at_least(0))


def _ignoring_nan(choose: Callable[[Value, Value], Value]) -> ElementFunction:
    return ElementFunction(lambda a, b: (a != a).select(b, choose(a, b)), "fib", 2)


def _times(top: float, bottom: float) -> ElementFunction:
    return ElementFunction(lambda x: x * (x.like(top) / bottom), "f")


def _if_float(function: Callable[[Value], Value], otherwise: Callable[[Value], Value]) -> Any:
    return lambda x: (function if x.type.is_float else otherwise)(x)


def _whole(function: Callable[[Value], Value], cost: int) -> ElementFunction:
    return ElementFunction(_if_float(function, lambda x: x), "fib", cost)


def _float_test(test: Callable[[Value], Value], of_integers: Callable[[Value], Value]) -> Any:
    return ElementFunction(_if_float(test, of_integers), "fib", 2, tests=True)


def _part(type: Type) -> Type:
    return type.part


def _logical(combine: Callable[..., Value]) -> ElementFunction:
    return ElementFunction(lambda *xs: combine(*(x.cast(boolean) for x in xs)), "fibc", tests=True)


FUNCTIONS = {
    "add": ElementFunction(operator.add, "fic"),
    "subtract": ElementFunction(operator.sub, "fic"),
    "multiply": ElementFunction(operator.mul),
    "divide": ElementFunction(operator.truediv, "f", 6),
    "negative": ElementFunction(operator.neg, "fic"),
    "positive": ElementFunction(lambda x: x, "fic"),
    "conjugate": ElementFunction(complex_functions.conjugate, "fic"),
    "absolute": ElementFunction(abs),
    "square": ElementFunction(lambda x: x * x),
    "reciprocal": ElementFunction(lambda x: 1.0 / x, "f", 6),
    "sqrt": ElementFunction(lambda x: x.apply("sqrt"), "f", 8),
    "maximum": ElementFunction(_maximum, "fib"),
    "minimum": ElementFunction(_minimum, "fib"),
    "rint": ElementFunction(rounding.rint, "f"),
    "floor": _whole(rounding.floor, 3),
    "ceil": _whole(lambda x: -rounding.floor(-x), 5),
    "trunc": _whole(rounding.trunc, 5),
    "floor_divide": ElementFunction(division.floor_divide, cost=80),
    "remainder": ElementFunction(division.remainder, cost=80),
    "fmod": ElementFunction(division.fmod, cost=80),
    "fabs": ElementFunction(abs, "f"),
    "sign": ElementFunction(_sign, cost=4),
    "copysign": ElementFunction(lambda x, y: x.apply("copysign", y), "f"),
    "heaviside": ElementFunction(_heaviside, "f", 6),
    "fmax": _ignoring_nan(Value.at_least),
    "fmin": _ignoring_nan(Value.at_most),
    "hypot": ElementFunction(complex_functions.hypot, "f", 24),
    "cbrt": ElementFunction(transcendental.cbrt, "f", 70),
    **dict.fromkeys(("deg2rad", "radians"), _times(math.pi, 180.0)),
    **dict.fromkeys(("rad2deg", "degrees"), _times(180.0, math.pi)),
    "exp": ElementFunction(transcendental.exp, "f", 22),
    "exp2": ElementFunction(transcendental.exp2, "f", 22),
    "expm1": ElementFunction(transcendental.expm1, "f", 26),
    "log2": ElementFunction(partial(transcendental.log_to_base, 2), "f", 70),
    "log10": ElementFunction(partial(transcendental.log_to_base, 10), "f", 70),
    "logaddexp": ElementFunction(transcendental.logaddexp, "f", 70),
    "logaddexp2": ElementFunction(transcendental.logaddexp2, "f", 70),
    "log": ElementFunction(transcendental.log, "f", 30),
    "log1p": ElementFunction(transcendental.log1p, "f", 42),
    "power": ElementFunction(transcendental.power, cost=120),
    "sin": ElementFunction(trigonometric.sin, "f", 34),
    "cos": ElementFunction(trigonometric.cos, "f", 34),
    "tan": ElementFunction(trigonometric.tan, "f", 42),
    "arcsin": ElementFunction(trigonometric.arcsin, "f", 56),
    "arccos": ElementFunction(trigonometric.arccos, "f", 56),
    "arctan": ElementFunction(trigonometric.arctan, "f", 40),
    "arctan2": ElementFunction(trigonometric.arctan2, "f", 46),
    "sinh": ElementFunction(hyperbolic.sinh, "f", 40),
    "cosh": ElementFunction(hyperbolic.cosh, "f", 34),
    "arcsinh": ElementFunction(hyperbolic.arcsinh, "f", 66),
    "arccosh": ElementFunction(hyperbolic.arccosh, "f", 60),
    "arctanh": ElementFunction(hyperbolic.arctanh, "f", 52),
    "tanh": ElementFunction(transcendental.tanh, "f", 24),
    "less": ElementFunction(operator.lt, "fib", tests=True),
    "less_equal": ElementFunction(operator.le, "fib", tests=True),
    "greater": ElementFunction(operator.gt, "fib", tests=True),
    "greater_equal": ElementFunction(operator.ge, "fib", tests=True),
    "equal": ElementFunction(operator.eq, "fibc", tests=True),
    "not_equal": ElementFunction(operator.ne, "fibc", tests=True),
    "isnan": ElementFunction(lambda x: x != x, "fic", tests=True),
    "isinf": _float_test(lambda x: abs(x) == math.inf, lambda x: x != x),
    "isfinite": _float_test(lambda x: abs(x) < math.inf, lambda x: x == x),
    "signbit": _float_test(lambda x: transcendental.bits_of(x) < 0, lambda x: x < 0),
    "logical_and": _logical(operator.and_),
    "logical_or": _logical(operator.or_),
    "logical_xor": _logical(operator.xor),
    "logical_not": _logical(operator.invert),
    "bitwise_and": ElementFunction(operator.and_, "ib"),
    "bitwise_or": ElementFunction(operator.or_, "ib"),
    "bitwise_xor": ElementFunction(operator.xor, "ib"),
    "invert": ElementFunction(operator.invert, "ib"),
    "left_shift": ElementFunction(_left_shift, "i", 3),
    "right_shift": ElementFunction(_right_shift, "i", 3),
    "bitwise_count": ElementFunction(
        lambda x: abs(x).apply("ctpop").cast(u8), "i", 4, gives=lambda type: u8
    ),
    # SciPy's.
    "erf": ElementFunction(normal.erf, "f", 64),
    "erfc": ElementFunction(normal.erfc, "f", 52),
    "ndtr": ElementFunction(normal.ndtr, "f", 52),
    # Ours.
    "truncated_quotient": ElementFunction(division.truncated_quotient, "i", 80),
    "leading_zeros": ElementFunction(_leading_zeros, "i"),
    "sort_key": ElementFunction(ordering.sort_key, "fi", 5, gives=lambda x: x.as_kind("int")),
    "keyed_float": ElementFunction(
        ordering.keyed_float, "i", 3, gives=lambda type: type.as_kind("float")
    ),
    "relu": ElementFunction(lambda x: x.at_least(0)),
    "leaky_relu": ElementFunction(lambda x, alpha: (x < 0).select(x * alpha, x), cost=2),
    "decay": ElementFunction(transcendental.decay, "f", 13),
    "gelu": ElementFunction(normal.gelu, "f", 21),
    "gelu_tanh": ElementFunction(transcendental.gelu_tanh, "f", 26),
    "silu": ElementFunction(transcendental.silu, "f", 23),
    "sigmoid": ElementFunction(transcendental.sigmoid, "f", 22),
    "real": ElementFunction(complex_lanes.real, "c", gives=_part),
    "imag": ElementFunction(complex_lanes.imag, "c", gives=_part),
    "complex": ElementFunction(complex_lanes.complex_of, "f", gives=lambda type: type.as_complex),
}

#: These take the place of the rows of the same names, for complex operands.
_OF_COMPLEX = {
    "multiply": ElementFunction(complex_functions.multiply, "c", 8),
    "square": ElementFunction(lambda z: complex_functions.multiply(z, z), "c", 8),
    "divide": ElementFunction(complex_functions.divide, "c", 40),
    "reciprocal": ElementFunction(complex_functions.reciprocal, "c", 40),
    "absolute": ElementFunction(complex_functions.absolute, "c", 24, gives=_part),
    "exp": ElementFunction(complex_functions.exp, "c", 100),
}


def function_for(name: str, type: Type) -> ElementFunction:
    """The row for operands of that type."""
    return _OF_COMPLEX[name] if type.is_complex and name in _OF_COMPLEX else FUNCTIONS[name]
