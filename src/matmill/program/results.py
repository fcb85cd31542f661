"""From the memory that a program fills to the arrays that its caller gets."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from matmill.compiler.buffers import Node, Tensor
from matmill.compiler.ops.packed_parts import origin_of, part_of
from matmill.cpu.runtime.memory import aligned_bytes
from matmill.formats.elements import Array, DType
from matmill.formats.header import Header
from matmill.formats.parts import Part
from matmill.layout.axes import Shape, dense_strides
from matmill.layout.overlap import strided
from matmill.weights.packed import Packed, within

#: From this size on, a result that is only moved starts at a cache line. No store then straddles.
_WORTH_ALIGNING = 1 << 18


class Allocation(NamedTuple):
    make: Callable[[Shape, DType], Array]
    shape: Shape
    dtype: DType


def allocation(node: Node, is_moved: bool) -> Allocation:
    """In the node's own shape if it lies in C order, and otherwise flat."""
    if type(node.detail) is Header:
        return Allocation(lambda shape, dtype: aligned_bytes(*shape), node.shape, node.dtype)
    shape = node.shape if _is_dense(node) else (math.prod(node.shape),)
    return Allocation(new_array if is_moved else np.empty, shape, node.dtype)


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
    _, shape, strides, dtype, offset, writeable, _, scalar = x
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


def packed_reader(x: Tensor, places: Mapping[Node, int]) -> Callable[[Sequence[Any]], Packed]:
    """The same for a packed operand. `places` are those of the nodes that the program computes."""
    (node, start, moves), (header, offset) = origin_of(x.node), part_of(x)
    is_given, indices = node.is_given, [(places[index], spacing) for index, spacing in moves]
    number = node.detail if is_given else places[node]

    def read(arguments: Sequence[Any]) -> Packed:
        part = Part(header, start + offset)
        for place, spacing in indices:
            part = part.moved(spacing, int(arguments[place]))
        return within(arguments[number]._bytes if is_given else arguments[number], part)

    return read


def _is_dense(x: Node | Tensor) -> bool:
    return x.strides == dense_strides(x.shape, x.dtype.itemsize)
