"""Indexing with values that are read at run time."""

from typing import Any, NamedTuple

import numpy as np

from matmill.compiler.buffers import BufferGraph, Tensor, current
from matmill.compiler.ops import elementwise
from matmill.compiler.ops.packed_parts import line_numbers
from matmill.compiler.ops.stores import assigned, check_writeable, copy, store
from matmill.compiler.ops.views import broadcast, indexed, transposed
from matmill.compiler.orders import numpys_strides
from matmill.formats.blocks import Blocks
from matmill.formats.elements import DType, has_element
from matmill.ir.graph import Unsupported
from matmill.ir.promotion import INDEX, kind_of
from matmill.layout.axes import Shape, dense_strides, round_up
from matmill.layout.sizes import Dim, same

_FLOAT32 = np.dtype(np.float32)


class Bounds(NamedTuple):
    """Integers must be below `length`. The message's fields are `index`, `length` and `last`."""

    length: int
    message: str
    #: Only indices may be negative, and then count from the end.
    error: type[Exception] = IndexError


class _Index(NamedTuple):
    """`x[index]` as a look-up along one axis of a view."""

    table: Tensor
    axis: int
    indices: Tensor
    #: The same axis in `x`, for the error.
    original_axis: int


def get_item(graph: BufferGraph, x: Tensor, entries: tuple[Any, ...]) -> Tensor:
    if _is_basic(entries):
        return indexed(x, entries)
    return _take(graph, _parse(x, entries), as_indexing=True)


def set_item(
    graph: BufferGraph, x: Tensor, entries: tuple[Any, ...], value: Any, as_numpy: bool = False
) -> None:
    check_writeable(x)
    if _is_basic(entries):
        destination = indexed(x, entries)
        if as_numpy and type(value) is Tensor:
            _check_order_is_moot(graph, current(destination), current(value))
        store(graph, destination, assigned(graph, value, destination.shape, x.dtype))
        return
    table, axis, indices, original_axis = _parse(x, entries)
    shape = (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :])
    if type(value) is Tensor and value.dtype != x.dtype:  # It can join the job that computes it.
        value = elementwise.cast(graph, value, x.dtype)
    source = current(assigned(graph, value, shape, x.dtype))
    if source.dtype != x.dtype:  # A scalar of NumPy's has a type of its own.
        source = broadcast(elementwise.cast(graph, source.view((), ()), x.dtype), shape)
    if graph.may_overlap(source, current(table)):
        source = copy(graph, source)
    safe = _checked_for(graph, indices, original_axis, table.shape[axis])
    graph.add("put", (table, safe, source), (), x.dtype, detail=axis)


def _check_order_is_moot(graph: BufferGraph, written: Tensor, read: Tensor) -> None:
    """We read a source first. Between vectors, NumPy may read what it has just written."""
    if not written.shape and read.shape:
        raise Unsupported  # Releases of NumPy differ on it.
    if written.ndim != 1 or read.header or not read.shape:
        return
    (length,), (step,), other_step = written.shape, written.strides, read.strides[-1]
    if length < 2 or same(step, other_step) or step * other_step <= 0:
        return
    if not graph.may_overlap(written, read):
        return
    if written.node is not read.node or written.dtype != read.dtype:
        raise Unsupported
    places = np.arange(int(length))
    writing, reading = (int(x.offset) + int(x.strides[-1]) * places for x in (written, read))
    _, writes, reads = np.intersect1d(writing, reading, return_indices=True)
    goes_forwards = step > 0 and written.offset <= read.offset
    if (writes < reads if goes_forwards else writes != reads).any():
        raise Unsupported


def zeros(graph: BufferGraph, shape: Shape, dtype: DType) -> Tensor:
    result = graph.add("empty", (), shape, dtype)
    set_item(graph, result, (), 0)
    return result


def take(graph: BufferGraph, table: Tensor, indices: Tensor, axis: int) -> Tensor:
    return _take(graph, _Index(table, axis, indices, axis))


def _take(graph: BufferGraph, index: _Index, as_indexing: bool = False) -> Tensor:
    """Gather in C order, or with `as_indexing` in the order that NumPy's indexing gives."""
    table, axis, indices, original_axis = index
    kind_of(table)
    safe = _checked_for(graph, indices, original_axis, table.shape[axis])
    shape = (*table.shape[:axis], *safe.shape, *table.shape[axis + 1 :])
    strides = None
    if as_indexing and table.size:
        strides = numpys_strides(shape, table.dtype.itemsize, (table, indices), _indexed, axis)
    return graph.add("take", (table, safe), shape, table.dtype, strides, axis)


def _indexed(arrays: list[Any], axis: int) -> Any:
    return arrays[0][(*[slice(None)] * axis, arrays[1])]


def channels(graph: BufferGraph, packed: Tensor, indices: Tensor, dtype: DType) -> Tensor:
    """`Packed.channels`"""
    header, indices = packed.header, as_signed(graph, indices)
    if header is None or packed.ndim != 2 or not has_element(dtype):
        raise Unsupported
    (lines, depth), layout = header.stored_shape, header.layout
    message = "channels: index {index} is out of range for {length} channels"
    safe = checked(graph, indices, Bounds(lines, message))
    room = round_up(depth, layout.group_size) if isinstance(layout, Blocks) else depth
    rows = graph.add("channels", (packed, safe), (*indices.shape, room), packed.dtype)
    rows = rows.view((*indices.shape, depth), rows.strides)
    if header.format == "int8":
        scales = indexed(line_numbers(graph, packed)["scales"], (slice(None), None))
        picked = graph.add("take", (scales, safe), (*indices.shape, 1), _FLOAT32, detail=0)
        rows = elementwise.ufunc(graph, np.multiply, rows, picked)
    if dtype != rows.dtype:
        return elementwise.cast(graph, rows, dtype)
    return rows if room == depth else copy(graph, rows)


def as_signed(graph: BufferGraph, indices: Tensor) -> Tensor:
    """Saturate uint64 indices. NumPy's cast would make the largest count from the end."""
    is_unsigned = indices.dtype == np.uint64
    return elementwise.step(graph, "saturate", INDEX, indices) if is_unsigned else indices


def _checked_for(graph: BufferGraph, indices: Tensor, axis: int, length: int) -> Tensor:
    message = f"index {{index}} is out of bounds for axis {axis} with size {{length}}"
    return checked(graph, indices, Bounds(length, message))


def check_indices(
    graph: BufferGraph, indices: Tensor, length: int, message: str, error: type[Exception]
) -> Tensor:
    return checked(graph, indices, Bounds(length, message, error))


def checked(graph: BufferGraph, indices: Tensor, bounds: Bounds) -> Tensor:
    """Check indices at run time. The result is reused until their memory is written."""
    is_checked = indices.node.operation == "check" and indices.is_whole
    if is_checked and indices.node.detail.length == bounds.length:
        return indices
    known = graph.derived.setdefault(graph.memory_of(current(indices).node), {})
    if (key := (current(indices), bounds)) not in known:
        known[key] = _check(graph, indices, bounds)
    return known[key]


def _check(graph: BufferGraph, indices: Tensor, bounds: Bounds) -> Tensor:
    """A copy as int64. If one is out of bounds, the program stops there and raises."""
    if indices.dtype != INDEX or indices.strides != dense_strides(indices.shape, INDEX.itemsize):
        indices = copy(graph, indices, dtype=INDEX)
    return graph.add("check", (indices,), indices.shape, INDEX, detail=bounds)


def _is_basic(entries: tuple[Any, ...]) -> bool:
    return Tensor not in map(type, entries)


def _parse(x: Tensor, entries: tuple[Any, ...]) -> _Index:
    places = [place for place, entry in enumerate(entries) if type(entry) is Tensor]
    if len(places) > 1:
        raise Unsupported
    (place,) = places
    before = entries[:place]
    table = indexed(x, (*before, slice(None), *entries[place + 1 :]))

    def count(kind: type) -> int:
        return sum(type(entry) is kind for entry in before)

    named = sum(entry is not None and entry is not ... for entry in entries)
    kept = count(slice) + count(type(...)) * (x.ndim - named)
    axis, original_axis = kept + count(type(None)), kept + count(int) + count(Dim)
    # To NumPy, integers are then index arrays too. If those are not neighbours, they come first.
    advanced = [i for i, entry in enumerate(entries) if type(entry) in (int, Dim, Tensor)]
    if advanced[-1] - advanced[0] >= len(advanced):
        table = transposed(table, (axis, *range(axis), *range(axis + 1, table.ndim)))
        axis = 0
    return _Index(table, axis, entries[place], original_axis)
