"""`x[entries]` and stores by such an index, as NumPy has them."""

from typing import Any

import numpy as np

from matmill.compiler.buffers import BufferGraph, Tensor, current
from matmill.compiler.ops import elementwise
from matmill.compiler.ops.gathering import Bounds, Lookup, checked, gather, scatter
from matmill.compiler.ops.stores import assigned, check_writeable, store
from matmill.compiler.ops.views import has_ellipsis, indexed, transposed
from matmill.compiler.orders import numpys_strides
from matmill.ir.graph import Unsupported
from matmill.ir.promotion import BOOL, INDEX
from matmill.layout.axes import broadcast_shapes
from matmill.layout.overlap import bounds
from matmill.layout.sizes import Dim, same, same_shapes

#: Comparing the places of so many elements takes a second.
_MOST_COMPARED = 1 << 22


def get_item(graph: BufferGraph, x: Tensor, entries: tuple[Any, ...]) -> Tensor:
    if _is_basic(entries):
        return indexed(x, entries)
    table, axis, indices, limits = _as_one_index(graph, x, entries)
    lookup, strides = Lookup.along(table, axis, indices, limits), None
    if table.size:
        strides = numpys_strides(lookup.shape, x.dtype.itemsize, (table, indices), _indexed, axis)
    return gather(graph, lookup, strides)


def _indexed(arrays: list[Any], axis: int) -> Any:
    return arrays[0][(*[slice(None)] * axis, arrays[1])]


def set_item(
    graph: BufferGraph,
    x: Tensor,
    entries: tuple[Any, ...],
    value: Any,
    as_numpy: bool = False,
    function: str | None = None,
) -> None:
    check_writeable(x)
    has_mask = any(type(entry) is Tensor and entry.dtype == BOOL for entry in entries)
    if not (has_mask or _is_basic(entries)):
        scatter(graph, Lookup.along(*_as_one_index(graph, x, entries)), value, function)
    elif function:
        raise Unsupported
    elif has_mask:
        _set_where(graph, x, entries, value)
    else:
        destination = indexed(x, entries)
        if as_numpy and type(value) is Tensor:
            _check_order_is_moot(graph, current(destination), current(value))
        store(graph, destination, assigned(graph, value, destination.shape, x.dtype))


def _set_where(graph: BufferGraph, x: Tensor, entries: tuple[Any, ...], value: Any) -> None:
    """Store by one mask. That takes no count, since the other elements get their old values."""
    (place, mask), *others = ((i, y) for i, y in enumerate(entries) if type(y) is Tensor)
    is_scalar = type(value) is not Tensor or not value.shape
    if others or not mask.shape or not (is_scalar or {int, Dim}.isdisjoint(map(type, entries))):
        raise Unsupported
    spread = (*entries[:place], *[slice(None)] * mask.ndim, *entries[place + 1 :])
    destination, (axis, _) = indexed(x, spread), _axes_of(x, spread, place)
    if not same_shapes(destination.shape[axis : axis + mask.ndim], mask.shape):
        raise IndexError(f"a boolean index of shape {mask.shape} does not match one of {x.shape}")
    after = destination.shape[axis + mask.ndim :]
    if not is_scalar and value.ndim > len(after):
        raise Unsupported
    source = assigned(graph, value, after, x.dtype)
    source = source if source.dtype == x.dtype else elementwise.cast(graph, source, x.dtype)
    mask, dtype = indexed(mask, (..., *[None] * len(after))), x.dtype.newbyteorder("=")
    store(graph, destination, elementwise.step(graph, "where", dtype, mask, source, destination))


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
    if written.node is not read.node or written.dtype != read.dtype or length > _MOST_COMPARED:
        raise Unsupported
    places = np.arange(int(length))
    writing, reading = (int(x.offset) + int(x.strides[-1]) * places for x in (written, read))
    _, writes, reads = np.intersect1d(writing, reading, return_indices=True)
    goes_forwards = step > 0 and written.offset <= read.offset
    if (writes < reads if goes_forwards else writes != reads).any():
        raise Unsupported


def _is_basic(entries: tuple[Any, ...]) -> bool:
    return Tensor not in map(type, entries)


def _axes_of(x: Tensor, entries: tuple[Any, ...], place: int) -> tuple[int, int]:
    """The axis that an entry stands for: in `x[entries]` if all arrays were slices, and in `x`."""
    before = entries[:place]
    named = sum(entry is not None and entry is not ... for entry in entries)
    kept = sum(type(entry) in (slice, Tensor) for entry in before)
    kept += has_ellipsis(before) * (x.ndim - named)
    dropped = sum(type(entry) in (int, Dim) for entry in before)
    return kept + sum(entry is None for entry in before), kept + dropped


def _as_one_index(
    graph: BufferGraph, x: Tensor, entries: tuple[Any, ...]
) -> tuple[Tensor, int, Tensor, Bounds]:
    """`x[entries]` as a look-up along one axis of a view: that view, the axis and the indices."""
    table = indexed(x, tuple(slice(None) if type(y) is Tensor else y for y in entries))
    places = [place for place, entry in enumerate(entries) if type(entry) is Tensor]
    axes, own_axes = zip(*(_axes_of(x, entries, place) for place in places), strict=True)
    limits = [Bounds.of(own, table.shape[axis]) for axis, own in zip(axes, own_axes, strict=True)]
    # To NumPy, integers are then index arrays too. If those are not neighbours, they come first.
    advanced = [i for i, entry in enumerate(entries) if type(entry) in (int, Dim, Tensor)]
    axis = 0 if advanced[-1] - advanced[0] >= len(advanced) else axes[0]
    others = [number for number in range(table.ndim) if number not in axes]
    table = transposed(table, (*others[:axis], *axes, *others[axis:]))
    if len(places) == 1:
        return table, axis, entries[places[0]], limits[0]
    return _joined(graph, table, axis, [entries[place] for place in places], limits)


def _joined(
    graph: BufferGraph, table: Tensor, axis: int, arrays: list[Tensor], limits: list[Bounds]
) -> tuple[Tensor, int, Tensor, Bounds]:
    """Neighbouring axes become one that spans their memory, and their indices one into that."""
    shape: Any = ()
    for indices in arrays:
        if (shape := broadcast_shapes(shape, indices.shape)) is None:
            listed = " ".join(str(x.shape) for x in arrays)
            raise IndexError(f"shape mismatch: indexing arrays of shapes {listed} do not broadcast")
    end, size = axis + len(arrays), table.dtype.itemsize
    lengths, strides = table.shape[axis:end], table.strides[axis:end]
    if 0 in shape or 0 in lengths or any(stride % size for stride in strides):
        raise Unsupported
    low, high = bounds(lengths, strides, size)

    flat: Any = -low // size
    for number, array in enumerate(arrays):
        safe = checked(graph, array, limits[number])
        distance = elementwise.step(graph, "multiply", INDEX, safe, strides[number] // size)
        flat = elementwise.step(graph, "add", INDEX, flat, distance)
    span = (high - low) // size
    shape, strides = (
        (*own[:axis], new, *own[end:]) for own, new in ((table.shape, span), (table.strides, size))
    )
    return table.view(shape, strides, low), axis, flat, Bounds.of(axis, span)
