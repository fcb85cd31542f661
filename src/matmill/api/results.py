"""From the memory that a program fills to the arrays that its caller gets."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from matmill.cpu.runtime.memory import aligned_bytes
from matmill.formats.elements import Array, DType
from matmill.graph.nodes import Node, Tensor
from matmill.layout.axes import Shape, dense_strides
from matmill.layout.overlap import strided
from matmill.weights.packed import Packed

#: From this size on, a permuted result starts at a cache line, so that all of it can be streamed.
_WORTH_ALIGNING = 1 << 18


class Allocation(NamedTuple):
    make: Callable[[Shape, DType], Array]
    shape: Shape
    dtype: DType


def allocation(node: Node, permuted: bool) -> Allocation:
    """In the node's own shape if it lies in C order, and otherwise flat."""
    shape = node.shape if _is_dense(node) else (math.prod(node.shape),)
    return Allocation(new_array if permuted else np.empty, shape, node.dtype)


def new_array(shape: Shape, dtype: DType, order: Any = "C") -> Array:
    array = np.empty(shape, dtype, order)
    if array.nbytes < _WORTH_ALIGNING or dtype.hasobject:
        return array
    size, dtype, strides = array.nbytes, array.dtype, array.strides
    del array
    return np.ndarray(shape, dtype, aligned_bytes(size), 0, strides)


def is_as_allocated(x: Tensor) -> bool:
    return x.is_whole and _is_dense(x.node) and x.writeable and not x.scalar


def reader(x: Tensor, number: int) -> Callable[[Sequence[Any]], Any]:
    """What finds `x`, given a program's arguments. Its node's memory is the one at `number`."""
    _, shape, strides, dtype, offset, writeable, header, scalar = x
    if header:
        return lambda arguments: Packed(arguments[number]._bytes, header)
    if scalar:
        return lambda arguments: arguments[number].reshape(())[()]
    if x.node.is_given or not writeable:
        return lambda arguments: strided(
            arguments[number], shape, strides, dtype, offset, writeable
        )
    if not x.size:
        return lambda arguments: np.empty(shape, dtype)
    steps = None if _is_dense(x) else strides
    return lambda arguments: np.ndarray(shape, dtype, arguments[number], offset, steps)


def _is_dense(x: Node | Tensor) -> bool:
    return x.strides == dense_strides(x.shape, x.dtype.itemsize)
