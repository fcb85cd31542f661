"""Gathers, scatters and selections, and the checks of their indices at run time."""

from typing import Any, NamedTuple

import numpy as np

from matmill.compiler.buffers import BufferGraph, Tensor, current
from matmill.compiler.ops import elementwise
from matmill.compiler.ops.packed_parts import line_numbers
from matmill.compiler.ops.stores import assigned, check_writeable, copy, dense, is_dense, ravel
from matmill.compiler.ops.views import broadcast, indexed
from matmill.compiler.orders import like_images
from matmill.formats.blocks import Blocks
from matmill.formats.elements import DType, has_element
from matmill.formats.parts import Spacing
from matmill.ir.graph import Unsupported
from matmill.ir.promotion import INDEX, kind_of, typing
from matmill.layout.axes import Shape, Strides, broadcast_shapes, round_up


class Bounds(NamedTuple):
    """Integers must be below `length`. The message's fields are `index`, `length` and `last`."""

    length: int
    message: str
    #: Only indices may be negative, and then count from the end.
    error: type[Exception] = IndexError

    @classmethod
    def of(cls, axis: int, length: int) -> "Bounds":
        return cls(length, f"index {{index}} is out of bounds for axis {axis} with size {{length}}")


class Lookup(NamedTuple):
    """The table has the result's axes, and then one of entries. The indices broadcast to those."""

    table: Tensor
    indices: Tensor
    bounds: Bounds

    @classmethod
    def along(cls, x: Tensor, axis: int, indices: Tensor, bounds: Bounds) -> "Lookup":
        """The axes of the indices take the place of one of those of `x`."""
        shape, strides = (
            (*own[:axis], *new, *own[axis + 1 :], own[axis])
            for own, new in ((x.shape, indices.shape), (x.strides, [0] * indices.ndim))
        )
        after = [None] * (x.ndim - 1 - axis)
        return cls(x.view(shape, strides), indexed(indices, (..., *after)), bounds)

    @property
    def shape(self) -> Shape:
        return self.table.shape[:-1]


def gather(graph: BufferGraph, lookup: Lookup, strides: Strides | None = None) -> Tensor:
    """The kernel checks the indices as it goes, unless it has nothing to do."""
    (table, indices, bounds), shape = lookup, lookup.shape
    kind_of(table)
    checks = bool(table.size) and not _is_checked(indices, bounds)
    indices = broadcast(indices if checks else checked(graph, indices, bounds), shape)
    return graph.add("take", (table, indices), shape, table.dtype, strides, checks and bounds)


def scatter(graph: BufferGraph, lookup: Lookup, value: Any, function: str | None) -> None:
    """All the indices are checked before anything is stored."""
    (table, indices, bounds), shape = lookup, lookup.shape
    if function and (not table.dtype.isnative or table.dtype.kind == "b"):
        raise Unsupported
    if function:
        typing(function, table.dtype, table.dtype)
    if type(value) is Tensor and value.dtype != table.dtype:  # It can join the job that makes it.
        value = elementwise.cast(graph, value, table.dtype)
    source = current(assigned(graph, value, shape, table.dtype))
    if source.dtype != table.dtype:  # A scalar of NumPy's has a type of its own.
        source = broadcast(elementwise.cast(graph, source.view((), ()), table.dtype), shape)
    if graph.may_overlap(source, current(table)):
        source = copy(graph, source)
    safe = broadcast(checked(graph, indices, bounds), shape)
    graph.add("put", (table, safe, source), (), table.dtype, detail=function)


def take(graph: BufferGraph, table: Tensor, indices: Tensor, axis: int) -> Tensor:
    lookup = Lookup.along(table, axis, indices, Bounds.of(axis, table.shape[axis]))
    return gather(graph, lookup, like_images(graph, table, lookup.shape) if axis > 1 else None)


def pick(graph: BufferGraph, x: Tensor, index: Tensor, axis: int) -> Tensor:
    return entry(graph, x, axis, checked(graph, index, Bounds.of(axis, x.shape[axis])))


def entry(graph: BufferGraph, x: Tensor, axis: int, index: Tensor) -> Tensor:
    """A view at a checked index or a counter. The steps that use it find it when they start."""
    x = current(x)
    if not x.shape[axis]:  # The check will raise.
        x = graph.add("empty", (), (*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.dtype)
    graph.picked.add(x.node)
    node = graph.add("pick", (x, index), (), x.dtype, detail=Spacing(x.strides[axis], 0)).node
    shape, strides = ((*own[:axis], *own[axis + 1 :]) for own in (x.shape, x.strides))
    return Tensor(node, shape, strides, x.dtype, 0, x.writeable)


def take_along(graph: BufferGraph, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return gather(graph, _in_step(x, indices, axis))


def put_along(
    graph: BufferGraph, x: Tensor, indices: Tensor, value: Any, axis: int, function: str | None
) -> None:
    check_writeable(x)
    scatter(graph, _in_step(x, indices, axis), value, function)


def _in_step(x: Tensor, indices: Tensor, axis: int) -> Lookup:
    """Each index picks from its own line of `x`."""
    if indices.ndim != x.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    lines = x.view((*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.strides)
    if (shape := broadcast_shapes(lines.shape, indices.shape)) is None:
        raise IndexError(f"shape mismatch: {x.shape} cannot be indexed with {indices.shape}")
    table = x.view((*shape, x.shape[axis]), (*lines.strides, x.strides[axis]))
    return Lookup(table, indices, Bounds.of(axis, x.shape[axis]))


def select(graph: BufferGraph, x: Tensor | None, mask: Tensor, count: int) -> Tensor:
    if x is not None and x.dtype.itemsize not in (4, 8):  # Few processors compress those.
        return take(graph, ravel(graph, x), select(graph, None, mask, count), 0)
    inputs = (mask,) if x is None else (mask, x)
    dtype = INDEX if x is None else x.dtype
    return graph.add("select", tuple(dense(graph, y) for y in inputs), (count,), dtype, None, None)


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
        rows = elementwise.ufunc(graph, np.multiply, rows, take(graph, scales, safe, 0))
    if dtype != rows.dtype:
        return elementwise.cast(graph, rows, dtype)
    return rows if room == depth else copy(graph, rows)


def as_signed(graph: BufferGraph, indices: Tensor) -> Tensor:
    """Saturate uint64 indices. NumPy's cast would make the largest count from the end."""
    is_unsigned = indices.dtype == np.uint64
    return elementwise.step(graph, "saturate", INDEX, indices) if is_unsigned else indices


def check_indices(
    graph: BufferGraph, indices: Tensor, length: int, message: str, error: type[Exception]
) -> Tensor:
    return checked(graph, indices, Bounds(length, message, error))


def checked(graph: BufferGraph, indices: Tensor, bounds: Bounds) -> Tensor:
    """A dense copy as int64. If one is out of bounds, the program stops there and raises.

    The result is reused until the memory of the indices is written.
    """
    if _is_checked(indices, bounds):
        return indices
    known = graph.derived.setdefault(graph.memory_of(current(indices).node), {})
    if (key := (current(indices), bounds)) not in known:
        known[key] = graph.add(
            "check", (dense(graph, indices),), indices.shape, INDEX, None, bounds
        )
    return known[key]


def _is_checked(indices: Tensor, bounds: Bounds) -> bool:
    """Whether they are a check's result, with at most some new axes."""
    node = indices.node
    if node.operation != "check" or node.detail.length != bounds.length:
        return False
    return indices.size == node.whole.size and is_dense(indices)
