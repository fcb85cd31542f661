"""Element-wise functions that NumPy lacks. They work on arrays, and inside `fuse`."""

from typing import Any, Literal

import numpy as np

from matmill.arguments import as_array, check_choice, deferrable
from matmill.compiler.builder import Builder
from matmill.formats.elements import Array
from matmill.ir import operators as op
from matmill.ir.graph import Number, Value
from matmill.ir.promotion import kind_of, result_type, typing, value_of
from matmill.program.calls import run
from matmill.typing import ArrayLike


@deferrable
def apply(operation: str, like: Any, x: Any, *others: Any, detail: str = "") -> Array:
    """Apply one of our functions. `like` is the result's type, or a ufunc that promotes alike."""
    operands = [as_array(x), *(y if type(y) in (int, float) else as_array(y) for y in others)]
    arrays = [y if type(y) is np.ndarray else None for y in operands]
    results = run(_build, (operation, like, detail, *map(type, operands)), arrays, operands)
    if results is None:
        types = ", ".join(str(np.result_type(operand)) for operand in operands)
        raise TypeError(f"{operation}: it has no kernel for {types}")
    result: Array = results[0]
    return result


def _build(
    ir: Builder, values: list[Any], operation: str, like: Any, detail: str, *types: type
) -> list[Value]:
    operands = [x or Number(name, types[name]()) for name, x in enumerate(values)]
    return [add_function(ir, operation, like, *operands, detail=detail)]


def add_function(ir: Builder, name: str, like: Any, x: Any, *rest: Any, detail: str = "") -> Value:
    """`apply` in the IR."""
    kind_of(x)
    if type(x) is not Value:
        x = ir.add(op.FromNumber(np.asarray(value_of(x)).dtype), x)
    kinds = [kind_of(y) for y in (x, *rest)]
    dtype = result_type(like, *kinds) if isinstance(like, np.ufunc) else like
    types = typing(name, dtype, dtype)
    return ir.add(op.Elementwise(name, types, detail), x, *rest).as_returned()


def relu(x: ArrayLike) -> Array:
    """max(x, 0). A NaN stays."""
    return apply("relu", np.positive, x)


def leaky_relu(x: ArrayLike, alpha: ArrayLike = 0.01) -> Array:
    """x where it is not negative, and alpha * x elsewhere."""
    return apply("leaky_relu", np.multiply, x, alpha)


def gelu(x: ArrayLike, approximate: Literal["none", "tanh"] = "none") -> Array:
    """x times the standard normal probability below x. "tanh" gives the usual approximation."""
    check_choice("gelu", "approximate", approximate, ("none", "tanh"))
    return apply("gelu" if approximate == "none" else "gelu_tanh", np.exp, x)


def silu(x: ArrayLike) -> Array:
    """x * sigmoid(x)"""
    return apply("silu", np.exp, x)


def sigmoid(x: ArrayLike) -> Array:
    """1 / (1 + exp(-x))"""
    return apply("sigmoid", np.exp, x)


def activate(name: str | None, x: Any) -> Any:
    """What `activation=name` does."""
    return x if name is None else apply(name, np.positive if name == "relu" else np.exp, x)
