"""Element-wise functions that NumPy lacks. They work on arrays, and inside `fuse`."""

from typing import Any

import numpy as np

from matmill.arguments import as_array, check_choice
from matmill.frontends.numpy.fuse import fuse
from matmill.frontends.numpy.rules import primitive
from matmill.ops.fusion.traced import is_traced


@fuse
def _apply(operation: str, like: Any, *operands: Any, detail: str) -> Any:
    if not is_traced(operands[0]):  # Tracing has failed, and this says why.
        primitive(operation, like, *operands)
    return apply(operation, like, *operands, detail=detail)


def apply(operation: str, like: Any, x: Any, *others: Any, detail: str = "") -> Any:
    """A `primitive`: part of the trace if an operand is traced, and otherwise computed now."""
    operands: list[Any] = [
        y if is_traced(y) or type(y) in (int, float) else as_array(y) for y in (x, *others)
    ]
    for operand in operands:
        if is_traced(operand):
            return operand.defer(primitive, operation, like, *operands, detail=detail)
    return _apply(operation, like, *operands, detail=detail)


def relu(x: Any) -> Any:
    """max(x, 0). A NaN stays."""
    return apply("relu", np.positive, x)


def leaky_relu(x: Any, alpha: Any = 0.01) -> Any:
    """x where it is not negative, and alpha * x elsewhere."""
    return apply("leaky_relu", np.multiply, x, alpha)


def gelu(x: Any, approximate: str = "none") -> Any:
    """x times the standard normal probability below x. "tanh" gives the usual approximation."""
    check_choice("gelu", "approximate", approximate, ("none", "tanh"))
    return apply("gelu" if approximate == "none" else "gelu_tanh", np.exp, x)


def silu(x: Any) -> Any:
    """x * sigmoid(x)"""
    return apply("silu", np.exp, x)


def sigmoid(x: Any) -> Any:
    """1 / (1 + exp(-x))"""
    return apply("sigmoid", np.exp, x)


def activate(name: str | None, x: Any) -> Any:
    """What `activation=name` does."""
    return x if name is None else apply(name, np.positive if name == "relu" else np.exp, x)
