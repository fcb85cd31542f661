"""What may stand beside a tensor in an operation."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from matmill.compiler.buffers import BufferGraph, Tensor
from matmill.compiler.orders import Layout
from matmill.formats.elements import DType, element_of
from matmill.ir.graph import Number
from matmill.ir.promotion import INDEX, PYTHON_NUMBERS, refuse_complex, value_of
from matmill.layout.axes import Shape, broadcast_shapes
from matmill.layout.sizes import Dim


def as_tensor(graph: BufferGraph, x: Any, dtype: DType) -> Tensor:
    """An operand of a checked kind. A Python number takes `dtype`, or raises OverflowError."""
    if type(x) is Tensor:
        return x
    if type(x) is Dim:
        return _size_as(graph, x, dtype)
    value = value_of(x)
    array = np.asarray(value, dtype if type(value) in PYTHON_NUMBERS else None)
    return graph.number(x.name, array.dtype) if type(x) is Number else graph.literal(array)


def _size_as(graph: BufferGraph, size: Dim, dtype: DType) -> Tensor:
    element = element_of(dtype)
    if element.is_integer and not element.bounds[0] <= size <= element.bounds[1]:
        raise OverflowError(f"Python integer {size} out of bounds for {dtype}")
    word = graph.size(size)
    return word if dtype == INDEX else graph.add("cast", (word,), (), dtype, working=element)


def as_factor(graph: BufferGraph, name: str, x: Any, dtype: DType) -> Tensor:
    """A scalar that has no say in a result's type. Only a tensor keeps its own."""
    refuse_complex(x)
    if type(x) is Tensor:
        if x.shape:
            raise ValueError(f"{name} has shape {x.shape}, but must be a scalar")
        return x
    if type(x) is Dim:
        return _size_as(graph, x, dtype)
    return graph.number(x.name, dtype) if type(x) is Number else graph.literal(np.asarray(x, dtype))


def common_shape(operation: str, operands: Sequence[Layout]) -> Shape:
    shape = operands[0].shape
    for x in operands:
        if x.shape and x.shape != shape:
            if (both := broadcast_shapes(shape, x.shape)) is None:
                listed = " and ".join(str(x.shape) for x in operands)
                raise ValueError(f"{operation}: operands of shapes {listed} do not broadcast")
            shape = both
    return shape
