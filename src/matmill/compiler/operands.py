"""What may stand beside a tensor in an operation, and how NumPy promotes it."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, cast

import numpy as np

from matmill.compiler.buffers import Graph, Number, Tensor, Unsupported
from matmill.compiler.orders import Layout
from matmill.formats.elements import DTYPES, DType, element_of, has_element
from matmill.jit.types import f32, f64
from matmill.layout.axes import Shape, broadcast_shapes

PYTHON_NUMBERS = (bool, int, float, complex)
_MOST_REMEMBERED = 4096


def value_of(x: Any) -> Any:
    return x.value if type(x) is Number else x


def kind_of(x: Any) -> Hashable:
    """An operand's dtype, or its class if it is a Python number, which adapts to the others."""
    if type(x) is not Tensor:
        x = value_of(x)
        if type(x) in PYTHON_NUMBERS:
            return cast(Hashable, type(x))
        if not isinstance(x, np.generic):
            raise Unsupported
    elif x.header:
        raise Unsupported
    if not has_element(x.dtype):
        raise Unsupported
    dtype: DType = x.dtype
    return dtype


def refuse_complex(x: Any) -> None:
    """And any other operand of a kind that has no kernels."""
    if np.result_type(sample(kind_of(x))).kind == "c":
        raise Unsupported


def sample(kind: Any) -> Any:
    """Something that NumPy promotes as it does operands of this kind. None stays None."""
    return np.ones(1, kind) if isinstance(kind, np.dtype) else kind and kind(1)


def result_type(function: Callable[..., Any], *kinds: Hashable) -> DType:
    """What `function` gives for such operands. It raises what NumPy would."""
    dtype = _result_type(function, *kinds)
    if not has_element(dtype):
        raise Unsupported
    return dtype


@lru_cache(_MOST_REMEMBERED, typed=True)  # float64 compares equal to `float`.
def _result_type(function: Callable[..., Any], *kinds: Hashable) -> DType:
    with np.errstate(all="ignore"):
        return np.asarray(function(*map(sample, kinds))).dtype


def as_tensor(graph: Graph, x: Any, dtype: DType) -> Tensor:
    """An operand of a checked kind. A Python number takes `dtype`, or raises OverflowError."""
    if type(x) is Tensor:
        return x
    value = value_of(x)
    array = np.asarray(value, dtype if type(value) in PYTHON_NUMBERS else None)
    return graph.number(x.name, array.dtype) if type(x) is Number else graph.literal(array)


def as_factor(graph: Graph, name: str, x: Any, dtype: DType) -> Tensor:
    """A scalar that has no say in a result's type. Only a tensor keeps its own."""
    refuse_complex(x)
    if type(x) is Tensor:
        if x.shape:
            raise ValueError(f"{name} has shape {x.shape}, but must be a scalar")
        return x
    return graph.number(x.name, dtype) if type(x) is Number else graph.literal(np.asarray(x, dtype))


def common_float(dtypes: Sequence[DType]) -> DType:
    """The widest of some float types, and float32 for the two halves together."""
    elements = {element_of(dtype) for dtype in dtypes}
    return DTYPES[elements.pop() if len(elements) == 1 else f64 if f64 in elements else f32]


def common_shape(operation: str, operands: Sequence[Layout]) -> Shape:
    shape = operands[0].shape
    for x in operands:
        if x.shape and x.shape != shape:
            if (both := broadcast_shapes(shape, x.shape)) is None:
                listed = " and ".join(str(x.shape) for x in operands)
                raise ValueError(f"{operation}: operands of shapes {listed} do not broadcast")
            shape = both
    return shape
