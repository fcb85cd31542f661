"""Indexing with values that are read at run time."""

from typing import Any, NamedTuple

import numpy as np

from matmill.compiler.buffers import Graph, Tensor, Unsupported, current
from matmill.compiler.operands import kind_of
from matmill.compiler.ops import elementwise
from matmill.compiler.ops.packed_parts import line_numbers
from matmill.compiler.ops.stores import assigned, check_writeable, copy, store
from matmill.compiler.ops.views import broadcast, check_plain, has_ellipsis, indexed, transposed
from matmill.compiler.orders import numpys_strides
from matmill.formats.blocks import Blocks
from matmill.formats.elements import DType, has_element
from matmill.layout.axes import dense_strides, round_up

_INDEX = np.dtype(np.int64)
_FLOAT32 = np.dtype(np.float32)


class Bounds(NamedTuple):
    """Integers must be below `length`. The message has a field for one that is not."""

    length: int
    message: str
    #: Only indices may be negative, and then count from the end.
    error: type[Exception] = IndexError


class Putting(NamedTuple):
    axis: int
    #: Whether the later of two stores to one entry must win.
    in_order: bool = True


class _Index(NamedTuple):
    """`x[index]` as a look-up along one axis of a view."""

    table: Tensor
    axis: int
    indices: Tensor
    #: The same axis in `x`, for the error.
    original_axis: int


def get_item(graph: Graph, x: Any, index: Any) -> Tensor:
    entries = _entries(graph, index)
    if type(x) is Tensor and x.scalar and all(each is None or each is ... for each in entries):
        x = copy(graph, x._replace(scalar=False))  # A scalar has no views.
    if _is_basic(entries):
        result = indexed(check_plain(x), entries)
        if result.shape or has_ellipsis(entries):
            return result
        kind_of(x)
        result = copy(graph, result)
    else:
        result = take(graph, *_parse(check_plain(x), entries), as_indexing=True)
    return result._replace(scalar=not result.shape and not has_ellipsis(entries))


def viewed_by(graph: Graph, x: Any, index: Any) -> Tensor | None:
    """`x[index]`, if that is a view."""
    entries = _entries(graph, index)
    check_writeable(check_plain(x))
    return indexed(x, entries) if _is_basic(entries) else None


def set_item(graph: Graph, x: Any, index: Any, value: Any, in_order: bool = True) -> None:
    entries = _entries(graph, index)
    check_writeable(check_plain(x))
    if _is_basic(entries):
        destination = indexed(x, entries)
        if not destination.shape and type(value) is Tensor and value.shape:
            raise Unsupported  # Releases of NumPy differ on it.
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
    graph.add("put", (table, safe, source), (), x.dtype, detail=Putting(axis, in_order))


def take(
    graph: Graph,
    table: Tensor,
    axis: int,
    indices: Tensor,
    original_axis: int,
    as_indexing: bool = False,
) -> Tensor:
    """In C order, unless it is laid out `as_indexing` does it."""
    kind_of(table)
    safe = _checked_for(graph, indices, original_axis, table.shape[axis])
    shape = (*table.shape[:axis], *safe.shape, *table.shape[axis + 1 :])
    strides = None
    if as_indexing and table.size:
        strides = numpys_strides(shape, table.dtype.itemsize, (table, indices), _indexed, axis)
    return graph.add("take", (table, safe), shape, table.dtype, strides, axis)


def _indexed(arrays: list[Any], axis: int) -> Any:
    return arrays[0][(*[slice(None)] * axis, arrays[1])]


def channels(graph: Graph, packed: Tensor, indices: Any, dtype: DType) -> Tensor:
    """`Packed.channels`"""
    header, indices = packed.header, as_signed_indices(graph, indices)
    if header is None or packed.ndim != 2 or not has_element(dtype):
        raise Unsupported
    (lines, depth), layout = header.stored_shape, header.layout
    message = f"channels: index {{}} is out of range for {lines} channels"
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


def as_indices(graph: Graph, indices: Any) -> Tensor:
    """A tensor of integers, or a list or an integer that is known now."""
    if type(indices) is not Tensor:
        items = indices if type(indices) is list else [indices]
        if not items or not all(map(_is_integer, items)):
            raise Unsupported
        indices = graph.literal(np.asarray(indices))
    if check_plain(indices).dtype.kind not in "iu":
        raise Unsupported
    result: Tensor = indices
    return result


def as_signed_indices(graph: Graph, indices: Any) -> Tensor:
    """For a `Packed`. NumPy's own cast makes the largest uint64 count from the end."""
    tensor = as_indices(graph, indices)
    if tensor.dtype == np.uint64:
        return elementwise.primitive(graph, "saturate", _INDEX, tensor)
    return tensor


def _checked_for(graph: Graph, indices: Tensor, axis: int, length: int) -> Tensor:
    message = f"index {{}} is out of bounds for axis {axis} with size {length}"
    return checked(graph, indices, Bounds(length, message))


def checked(graph: Graph, indices: Tensor, bounds: Bounds) -> Tensor:
    """The same indices are checked once, until their memory is written."""
    known = graph.derived.setdefault(graph.memory_of(current(indices).node), {})
    if (key := (current(indices), bounds)) not in known:
        known[key] = _check(graph, indices, bounds)
    return known[key]


def _check(graph: Graph, indices: Tensor, bounds: Bounds) -> Tensor:
    """A copy as int64. If one is out of bounds, the program stops there and raises."""
    if indices.dtype != _INDEX or indices.strides != dense_strides(indices.shape, _INDEX.itemsize):
        indices = copy(graph, indices, dtype=_INDEX)
    return graph.add("check", (indices,), indices.shape, _INDEX, detail=bounds)


def _is_integer(entry: Any) -> bool:
    return type(entry) is int or isinstance(entry, np.integer)


def _entries(graph: Graph, index: Any) -> tuple[Any, ...]:
    entries = []
    for entry in index if type(index) is tuple else (index,):
        if type(entry) is slice:
            if Tensor in (type(entry.start), type(entry.stop), type(entry.step)):
                raise Unsupported
        elif _is_integer(entry):
            entry = int(entry)
        elif entry is not None and entry is not ...:
            entry = as_indices(graph, entry)
        entries.append(entry)
    return tuple(entries)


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
    axis, original_axis = kept + count(type(None)), kept + count(int)
    # To NumPy, integers are then index arrays too. If those are not neighbours, they come first.
    advanced = [i for i, entry in enumerate(entries) if type(entry) in (int, Tensor)]
    if advanced[-1] - advanced[0] >= len(advanced):
        table = transposed(table, (axis, *range(axis), *range(axis + 1, table.ndim)))
        axis = 0
    return _Index(table, axis, entries[place], original_axis)
