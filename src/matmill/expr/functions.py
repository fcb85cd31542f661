"""The functions that an expression may call, one row each.

A row with the name of a NumPy ufunc is all it takes for `fuse` to compile that ufunc.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

from matmill.expr import complex_functions, rounding, transcendental, trigonometry
from matmill.jit import complex_lanes
from matmill.jit.types import Type, boolean
from matmill.jit.values import Value


class Elementwise(NamedTuple):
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


def _part(type: Type) -> Type:
    return type.part


def _logical(combine: Callable[..., Value]) -> Elementwise:
    return Elementwise(lambda *xs: combine(*(x.cast(boolean) for x in xs)), "fibc", tests=True)


FUNCTIONS = {
    "add": Elementwise(operator.add, "fic"),
    "subtract": Elementwise(operator.sub, "fic"),
    "multiply": Elementwise(operator.mul),
    "divide": Elementwise(operator.truediv, "f", 6),
    "negative": Elementwise(operator.neg, "fic"),
    "positive": Elementwise(lambda x: x, "fic"),
    "conjugate": Elementwise(complex_functions.conjugate, "fic"),
    "absolute": Elementwise(abs),
    "square": Elementwise(lambda x: x * x),
    "reciprocal": Elementwise(lambda x: 1.0 / x, "f", 6),
    "sqrt": Elementwise(lambda x: x.apply("sqrt"), "f", 8),
    "maximum": Elementwise(_maximum, "fib"),
    "minimum": Elementwise(_minimum, "fib"),
    "rint": Elementwise(rounding.rint, "f"),
    "floor": Elementwise(rounding.floor, "f", 3),
    "ceil": Elementwise(lambda x: -rounding.floor(-x), "f", 5),
    "exp": Elementwise(transcendental.exp, "f", 22),
    "log": Elementwise(transcendental.log, "f", 30),
    "log1p": Elementwise(transcendental.log1p, "f", 42),
    "power": Elementwise(transcendental.power, cost=120),
    "sin": Elementwise(trigonometry.sin, "f", 34),
    "cos": Elementwise(trigonometry.cos, "f", 34),
    "tanh": Elementwise(transcendental.tanh, "f", 24),
    "less": Elementwise(operator.lt, "fib", tests=True),
    "less_equal": Elementwise(operator.le, "fib", tests=True),
    "greater": Elementwise(operator.gt, "fib", tests=True),
    "greater_equal": Elementwise(operator.ge, "fib", tests=True),
    "equal": Elementwise(operator.eq, "fibc", tests=True),
    "not_equal": Elementwise(operator.ne, "fibc", tests=True),
    "isnan": Elementwise(lambda x: x != x, "fic", tests=True),
    "logical_and": _logical(operator.and_),
    "logical_or": _logical(operator.or_),
    "logical_xor": _logical(operator.xor),
    "logical_not": _logical(operator.invert),
    "bitwise_and": Elementwise(operator.and_, "ib"),
    "bitwise_or": Elementwise(operator.or_, "ib"),
    "bitwise_xor": Elementwise(operator.xor, "ib"),
    "invert": Elementwise(operator.invert, "ib"),
    "left_shift": Elementwise(_left_shift, "i", 3),
    "right_shift": Elementwise(_right_shift, "i", 3),
    # Ours.
    "relu": Elementwise(lambda x: x.at_least(0)),
    "leaky_relu": Elementwise(lambda x, alpha: (x < 0).select(x * alpha, x), cost=2),
    "decay": Elementwise(transcendental.decay, "f", 13),
    "gelu": Elementwise(transcendental.gelu, "f", 21),
    "gelu_tanh": Elementwise(transcendental.gelu_tanh, "f", 26),
    "silu": Elementwise(transcendental.silu, "f", 23),
    "sigmoid": Elementwise(transcendental.sigmoid, "f", 22),
    "real": Elementwise(complex_lanes.real, "c", gives=_part),
    "imag": Elementwise(complex_lanes.imag, "c", gives=_part),
    "complex": Elementwise(complex_lanes.complex_of, "f", gives=lambda type: type.as_complex),
}

#: These take the place of the rows of the same names, for complex operands.
_OF_COMPLEX = {
    "multiply": Elementwise(complex_functions.multiply, "c", 8),
    "square": Elementwise(lambda z: complex_functions.multiply(z, z), "c", 8),
    "divide": Elementwise(complex_functions.divide, "c", 40),
    "reciprocal": Elementwise(complex_functions.reciprocal, "c", 40),
    "absolute": Elementwise(complex_functions.absolute, "c", 24, gives=_part),
    "exp": Elementwise(complex_functions.exp, "c", 100),
}


def function_for(name: str, type: Type) -> Elementwise:
    """The row for operands of that type."""
    return _OF_COMPLEX[name] if type.is_complex and name in _OF_COMPLEX else FUNCTIONS[name]
