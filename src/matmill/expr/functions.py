"""The functions that an expression may call, one row each.

A row with the name of a NumPy ufunc is all it takes for `fuse` to compile that ufunc.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

from matmill.expr import complex_functions, rounding, transcendental
from matmill.jit import complex_lanes
from matmill.jit.types import Type, boolean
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
    "floor": ElementFunction(rounding.floor, "f", 3),
    "ceil": ElementFunction(lambda x: -rounding.floor(-x), "f", 5),
    "exp": ElementFunction(transcendental.exp, "f", 22),
    "log": ElementFunction(transcendental.log, "f", 30),
    "log1p": ElementFunction(transcendental.log1p, "f", 42),
    "power": ElementFunction(transcendental.power, cost=120),
    "sin": ElementFunction(transcendental.sin, "f", 34),
    "cos": ElementFunction(transcendental.cos, "f", 34),
    "tanh": ElementFunction(transcendental.tanh, "f", 24),
    "less": ElementFunction(operator.lt, "fib", tests=True),
    "less_equal": ElementFunction(operator.le, "fib", tests=True),
    "greater": ElementFunction(operator.gt, "fib", tests=True),
    "greater_equal": ElementFunction(operator.ge, "fib", tests=True),
    "equal": ElementFunction(operator.eq, "fibc", tests=True),
    "not_equal": ElementFunction(operator.ne, "fibc", tests=True),
    "isnan": ElementFunction(lambda x: x != x, "fic", tests=True),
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
    # Ours.
    "relu": ElementFunction(lambda x: x.at_least(0)),
    "leaky_relu": ElementFunction(lambda x, alpha: (x < 0).select(x * alpha, x), cost=2),
    "decay": ElementFunction(transcendental.decay, "f", 13),
    "gelu": ElementFunction(transcendental.gelu, "f", 21),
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
