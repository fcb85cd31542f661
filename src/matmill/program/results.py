"""Makes the arrays that a caller gets from the memory that a program fills."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from matmill.compiler.buffers import Node, Tensor, current
from matmill.compiler.ops.packed_parts import origin_of, part_of
from matmill.cpu.runtime.memory import aligned_bytes
from matmill.formats.elements import Array, DType
from matmill.formats.header import Header
from matmill.formats.parts import Part
from matmill.ir.graph import Formula, Number
from matmill.layout.axes import Shape, dense_strides
from matmill.layout.overlap import strided
from matmill.layout.sizes import Dim
from matmill.program.drafts import OBJECT, Draft
from matmill.weights.packed import Packed, within

#: From this size on, a result that is only moved starts at a cache line. No store then straddles.
_WORTH_ALIGNING = 1 << 18


#: make(shape, dtype), where in the exported sizes the shape is, and the type.
Allocation: TypeAlias = tuple[Callable[[Shape, DType], Array], slice, DType]
#: A result's place among a program's arguments, or what finds it from those and the sizes.
Reader: TypeAlias = int | Callable[[Sequence[Any], Shape], Any]


class Exports:
    """The sizes that a program keeps in its own bytes, where each call's are patched in."""

    def __init__(self, first: Iterable[int]) -> None:
        self.sizes = list(first)

    def add(self, sizes: Sequence[int]) -> slice:
        self.sizes += sizes
        return slice(len(self.sizes) - len(sizes), len(self.sizes))


def allocation(node: Node, make: Any, exports: Exports) -> Allocation:
    """How to allocate a result: in the node's own shape if that is in C order, and else flat."""
    if type(node.detail) is Header:
        return lambda shape, dtype: aligned_bytes(*shape), exports.add(node.shape), node.dtype
    shape = node.shape if _is_dense(node) else (math.prod(node.shape),)
    return make, exports.add(shape), node.dtype


def new_array(shape: Shape, dtype: DType, order: Any = "C") -> Array:
    array = np.empty(shape, dtype, order)
    if array.nbytes < _WORTH_ALIGNING or dtype.hasobject:
        return array
    size, dtype, strides = array.nbytes, array.dtype, array.strides
    del array
    return np.ndarray(shape, dtype, aligned_bytes(size), 0, strides)


def scalar(name: Any, exports: Exports) -> Callable[[Sequence[Any], Shape], Any]:
    """What gives the `Number` of that name, from a call's numbers and sizes."""
    if type(name) is not Formula:
        return lambda numbers, sizes: numbers[name]
    function, operands = name.function, [_operand(x, exports) for x in name.operands]
    return lambda numbers, sizes: function(*[x(numbers, sizes) for x in operands])


def _operand(x: Any, exports: Exports) -> Callable[[Sequence[Any], Shape], Any]:
    if type(x) is Number:
        return scalar(x.name, exports)
    if type(x) is Dim:
        place = exports.add([x]).start
        return lambda numbers, sizes: sizes[place]
    return lambda numbers, sizes: x


def readers(draft: Draft, exports: Exports) -> list[Reader]:
    buffers, graph = draft.buffers, draft.graph
    first = buffers.arity + len(buffers.numbers)
    places = {node: number for number, node in enumerate(draft.lowered.results, first)}
    inputs = {x.number: place for place, x in enumerate(graph.inputs) if x}

    def reader(value: Any, x: Any) -> Reader:
        if type(x) is Number:
            kind, place = type(x.value), buffers.numbers[x.name, OBJECT].node.detail
            return lambda arguments, sizes: kind(arguments[place][()])
        if type(x) is not Tensor:
            return _operand(x, exports)
        if value.number in inputs:
            return inputs[value.number]
        if x.header:
            return _packed_reader(x, places)
        x = x if x.node.is_given else current(x)
        if x.node.operation == "pick":
            return _picked_reader(x, places, exports)
        number: int = x.node.detail if x.node.is_given else places[x.node]
        if value.scalar:
            return lambda arguments, sizes: arguments[number].reshape(())[()]
        is_as_allocated = not x.node.is_given and x.is_whole and _is_dense(x.node) and x.writeable
        return number if is_as_allocated else _view_reader(x, number, exports)

    return list(map(reader, graph.outputs, draft.outputs))


def _view_reader(x: Tensor, number: int, exports: Exports) -> Reader:
    """A function that makes a view of the argument at `number`."""
    dtype, writeable = x.dtype, x.writeable
    shape, strides, offset = map(exports.add, (x.shape, x.strides, [x.offset]))
    if x.node.is_given or not writeable:
        return lambda arguments, sizes: strided(
            arguments[number], sizes[shape], sizes[strides], dtype, sizes[offset.start], writeable
        )
    if not x.size:
        return lambda arguments, sizes: np.empty(sizes[shape], dtype)
    gaps = not _is_dense(x)
    return lambda arguments, sizes: np.ndarray(
        sizes[shape], dtype, arguments[number], sizes[offset][0], sizes[strides] if gaps else None
    )


def _picked_reader(x: Tensor, places: Mapping[Node, int], exports: Exports) -> Reader:
    node, start, moves = origin_of(x.node)
    number, indices = node.detail if node.is_given else places[node], [places[i] for i, _ in moves]
    offsets, dtype, writeable = (
        [start + x.offset, *(y.panels for _, y in moves)],
        x.dtype,
        x.writeable,
    )
    shape, strides, distances = map(exports.add, (x.shape, x.strides, offsets))

    def read(arguments: Sequence[Any], sizes: Shape) -> Array:
        counts = 1, *(int(arguments[place]) for place in indices)
        offset = sum(map(operator.mul, counts, sizes[distances]))
        return strided(arguments[number], sizes[shape], sizes[strides], dtype, offset, writeable)

    return read


def _packed_reader(x: Tensor, places: Mapping[Node, int]) -> Reader:
    """`places` are those of the nodes that the program computes."""
    (node, start, moves), (header, offset) = origin_of(x.node), part_of(x)
    is_given, indices = node.is_given, [(places[index], spacing) for index, spacing in moves]
    number = node.detail if is_given else places[node]

    def read(arguments: Sequence[Any], sizes: Shape) -> Packed:
        part = Part(header, start + offset)
        for place, spacing in indices:
            part = part.moved(spacing, int(arguments[place]))
        return within(arguments[number]._bytes if is_given else arguments[number], part)

    return read


def _is_dense(x: Node | Tensor) -> bool:
    return x.strides == dense_strides(x.shape, x.dtype.itemsize)
