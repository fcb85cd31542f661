"""The operators that repeat or shift the elements of an array, and padding."""

import operator
from collections.abc import Sequence
from typing import Any

from matmill.compiler.buffers import BufferGraph, Tensor
from matmill.compiler.ops.stores import assigned, full_like, narrowed, ordered_copy, store
from matmill.compiler.ops.views import broadcast, check_plain, indexed
from matmill.compiler.orders import like_images, strides_in_order_a
from matmill.ir.promotion import kind_of
from matmill.layout.axes import Shape


def repeat(graph: BufferGraph, x: Tensor, count: int, axis: int) -> Tensor:
    counts = tuple(count if i == axis else 1 for i in range(x.ndim))
    return _spread(graph, x, counts, is_tiled=False)


def tile(graph: BufferGraph, x: Tensor, counts: Shape) -> Tensor:
    x = indexed(x, (None,) * (len(counts) - x.ndim))
    return _spread(graph, x, (1,) * (x.ndim - len(counts)) + counts, is_tiled=True)


def _spread(graph: BufferGraph, x: Tensor, counts: Shape, is_tiled: bool) -> Tensor:
    """Each axis comes so many times: as a whole, or else element by element."""
    kind_of(x)
    if any(count < 0 for count in counts):
        raise ValueError("negative dimensions are not allowed")
    shape = tuple(map(operator.mul, x.shape, counts))
    result = graph.add("empty", (), shape, x.dtype, like_images(graph, x, shape))
    axes: list[tuple[int, int, int]] = []  # Each a length, and its strides in x and in the result.
    for length, own, count, step in zip(x.shape, x.strides, counts, result.strides, strict=True):
        axes.append((length, own, step if is_tiled else step * count))
        if count != 1:
            axes.append((count, 0, step * length if is_tiled else step))
    lengths, reads, writes = (tuple(axis[i] for axis in axes) for i in range(3))
    store(graph, result.view(lengths, writes), x.view(lengths, reads))
    return result


def roll(graph: BufferGraph, x: Tensor, shift: int, axis: int) -> Tensor:
    kind_of(x)
    if type(shift) is int and not shift:
        return ordered_copy(graph, x, x.dtype, "K")
    result, length = full_like(graph, x, None, x.dtype, "K"), x.shape[axis]
    shift += length if shift < 0 else 0
    shift = shift if 0 <= shift <= length else shift % max(length, 1)
    for start, count, place in ((0, length - shift, shift), (length - shift, shift, 0)):
        store(graph, narrowed(result, axis, place, count), narrowed(x, axis, start, count))
    return result


def pad(
    graph: BufferGraph, x: Tensor, widths: Sequence[Sequence[int]], value: Any, mode: str
) -> Tensor:
    """`widths` has (before, after) for each axis."""
    kind_of(check_plain(x))
    shape = tuple(length + sum(pair) for length, pair in zip(x.shape, widths, strict=True))
    strides = like_images(graph, x, shape) or strides_in_order_a(x, shape)
    result = graph.add("empty", (), shape, x.dtype, strides)
    slabs = [result]  # Each is cut down to the length of `x` along one more axis.
    for axis, (before, _) in enumerate(widths):
        slabs.append(narrowed(slabs[-1], axis, before, x.shape[axis]))
    store(graph, slabs[-1], x)
    for axis, (before, after) in reversed(list(enumerate(widths))):
        slab, length = slabs[axis], x.shape[axis]
        for side, skipped, width in ((slab, before, after), (_flipped(slab, axis), after, before)):
            if width and mode == "constant":
                border = narrowed(side, axis, skipped + length, width)
                border = border if side is slab else _flipped(border, axis)
                store(graph, border, assigned(graph, value, border.shape, x.dtype))
            elif width:
                _extend(graph, narrowed(side, axis, skipped, length + width), axis, length, mode)
    return result


def _extend(graph: BufferGraph, x: Tensor, axis: int, filled: int, mode: str) -> None:
    """Fill the rest of an axis from its start. Each round about doubles what is filled."""
    if not filled:
        raise ValueError(f"can't extend empty axis {axis} using modes other than 'constant'")
    if mode == "edge" or filled == 1:
        border = narrowed(x, axis, filled, x.shape[axis] - filled)
        store(
            graph, border, broadcast(narrowed(x, axis, filled - 1, 1), border.shape), is_apart=True
        )
        return
    while (left := x.shape[axis] - filled) > 0:
        usable = filled - (mode == "reflect")
        count = min(left, usable)
        source = narrowed(x, axis, 0 if mode == "wrap" else usable - count, count)
        source = source if mode == "wrap" else _flipped(source, axis)
        store(graph, narrowed(x, axis, filled, count), source, is_apart=True)
        filled += count


def _flipped(x: Tensor, axis: int) -> Tensor:
    return indexed(x, (*[slice(None)] * axis, slice(None, None, -1)))
