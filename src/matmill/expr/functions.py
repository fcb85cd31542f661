"""The functions that an expression may call, one row each.

A row with the name of a NumPy ufunc is all it takes for `fuse` to compile that ufunc.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

from matmill.expr import rounding, transcendental, trigonometry
from matmill.jit.types import boolean
from matmill.jit.values import Value


class Elementwise(NamedTuple):
    """`emit` takes operands of one common type."""

    emit: Callable[..., Value]
    #: What that type may be: "f" for floats, "i" for integers and "b" for booleans.
    kinds: str = "fi"
    #: Roughly how many instructions, for the planner.
    cost: int = 1
    #: Whether the result is a boolean, whatever the operands are.
    tests: bool = False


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


def _logical(combine: Callable[..., Value]) -> Elementwise:
    return Elementwise(lambda *xs: combine(*(x.cast(boolean) for x in xs)), "fib", tests=True)


FUNCTIONS = {
    "add": Elementwise(operator.add),
    "subtract": Elementwise(operator.sub),
    "multiply": Elementwise(operator.mul),
    "divide": Elementwise(operator.truediv, "f", 6),
    "negative": Elementwise(operator.neg),
    "positive": Elementwise(lambda x: x),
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
    "equal": Elementwise(operator.eq, "fib", tests=True),
    "not_equal": Elementwise(operator.ne, "fib", tests=True),
    "isnan": Elementwise(lambda x: x != x, tests=True),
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
}

#: What `activation=` may name.
ACTIVATION_NAMES = ("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh")
