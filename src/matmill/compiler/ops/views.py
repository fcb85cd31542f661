"""Views: operators that change only shapes and strides."""

import math
from collections.abc import Sequence
from typing import Any

from matmill.compiler.buffers import BufferGraph, Tensor
from matmill.ir.graph import Unsupported
from matmill.ir.subscripts import Equation
from matmill.layout.axes import (
    MOST_AXES,
    Shape,
    Strides,
    broadcast_shapes,
    broadcast_strides,
    ceil_div,
    reshaped_strides,
)
from matmill.layout.sizes import same, same_shapes
from matmill.lazy import remembered


def check_plain(x: Any) -> Tensor:
    """`x`, if it stands for an ndarray."""
    if type(x) is not Tensor or x.header:
        raise Unsupported
    return x


def indexed(x: Tensor, index: tuple[Any, ...]) -> Tensor:
    """`x[index]` for integers, slices, None and an ellipsis, as an array even if it has no axes."""
    named = sum(entry is not None and entry is not ... for entry in index)
    if named > x.ndim:
        raise IndexError(
            f"too many indices for array: array is {x.ndim}-dimensional, but {named} were indexed"
        )
    if sum(entry is ... for entry in index) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    axes: list[tuple[int, int]] = []
    axis = offset = 0
    for entry in index if has_ellipsis(index) else (*index, ...):
        if entry is None:
            axes.append((1, 0))
        elif entry is ...:
            end = axis + x.ndim - named
            axes += zip(x.shape[axis:end], x.strides[axis:end], strict=True)
            axis = end
        else:
            length, stride = x.shape[axis], x.strides[axis]
            if type(entry) is slice:
                first, count, step = _sliced(entry, length)
                axes.append((count, stride * step))
            else:
                first = _counted_from_start(entry, axis, length)
            axis, offset = axis + 1, offset + first * stride
    if len(axes) > MOST_AXES:
        raise IndexError(f"number of dimensions must be within [0, {MOST_AXES}]")
    shape, strides = zip(*axes, strict=True) if axes else ((), ())
    return x.view(shape, strides, 0 if 0 in shape else offset)


def _sliced(entry: slice, length: int) -> tuple[int, int, int]:
    """The first index, how many there are, and the step. `slice.indices` takes no `Dim`."""
    step = 1 if entry.step is None else int(entry.step)
    if not step:
        raise ValueError("slice step cannot be zero")
    lowest, highest = (0, length) if step > 0 else (-1, length - 1)

    def bound(given: int | None, default: int) -> int:
        if given is None:
            return default
        return max(given + length, lowest) if given < 0 else min(given, highest)

    start, stop = (lowest, highest) if step > 0 else (highest, lowest)
    start, stop = bound(entry.start, start), bound(entry.stop, stop)
    count = max(ceil_div(stop - start if step > 0 else start - stop, abs(step)), 0)
    return start, count, step if count > 1 else 1


def _counted_from_start(index: int, axis: int, length: int) -> int:
    if not -length <= index < length:
        raise IndexError(f"index {index} is out of bounds for axis {axis} with size {length}")
    return index + length if index < 0 else index


def has_ellipsis(index: tuple[Any, ...]) -> bool:
    return type(...) in map(type, index)


def transposed(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Permute the axes, which must be checked already."""
    shape, strides = tuple([x.shape[i] for i in axes]), tuple([x.strides[i] for i in axes])
    return Tensor(x.node, shape, strides, x.dtype, x.offset, x.writeable)


def transposed_packed(x: Tensor) -> Tensor:
    assert x.header
    header = x.header.transposed()
    return x._replace(shape=header.shape, header=header)


def transpose(graph: BufferGraph, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return transposed_packed(x) if x.header else transposed(x, axes)


def broadcast(x: Tensor, shape: Shape) -> Tensor:
    """To a checked shape."""
    if same_shapes(x.shape, shape):
        return x if x.shape == shape else x._replace(shape=shape)
    strides = broadcast_strides(x.shape, x.strides, len(shape))
    return Tensor(x.node, shape, strides, x.dtype, x.offset, False)


def broadcasts(shape: Shape, to: Shape) -> bool:
    both = to if shape == to or not shape else broadcast_shapes(to, shape)
    return both is not None and same_shapes(both, to)


def broadcast_to(graph: BufferGraph, x: Tensor, shape: Shape) -> Tensor:
    if any(length < 0 for length in shape) or not broadcasts(x.shape, shape):
        raise ValueError(f"an array of shape {x.shape} cannot be broadcast to {shape}")
    return broadcast(x, shape)._replace(writeable=False)


def windows(graph: BufferGraph, x: Tensor, size: int, axis: int, step: int) -> Tensor:
    if not 0 <= size <= x.shape[axis]:
        raise ValueError(f"window {size} is negative, or larger than input of {x.shape[axis]}")
    shape, strides = list(x.shape), list(x.strides)
    shape[axis], strides[axis] = (shape[axis] - size) // step + 1, strides[axis] * step
    return x.view((*shape, size), (*strides, x.strides[axis]))._replace(writeable=size <= step)


def diagonal(graph: BufferGraph, x: Tensor, equation: Equation) -> Tensor:
    (labels,), lengths = equation.inputs, equation.lengths([x.shape])
    axes = list(zip(labels, x.strides, strict=True))
    strides = [sum(stride for own, stride in axes if own == label) for label in equation.output]
    return x.view(tuple(lengths[label] for label in equation.output), tuple(strides))


@remembered
def reshaping(shape: Shape, strides: Strides, *lengths: int) -> tuple[Shape, Strides | None]:
    """The shape that `lengths` ask for, and its strides if it can be a view."""
    new = _with_unknown_filled(lengths, math.prod(shape))
    return new, reshaped_strides(shape, strides, new)


def _with_unknown_filled(lengths: Sequence[int], size: int) -> Shape:
    known = [length for length in lengths if length >= 0]
    if len(lengths) - len(known) > 1:
        raise ValueError("can only specify one unknown dimension")
    if len(lengths) > MOST_AXES:
        raise ValueError(f"maximum supported dimension for an ndarray is currently {MOST_AXES}")
    rest = math.prod(known)
    fits = same(rest, size) if len(known) == len(lengths) else rest and not size % rest
    if not fits:
        raise ValueError(f"cannot reshape array of size {size} into shape {tuple(lengths)}")
    return tuple([length if length >= 0 else size // rest for length in lengths])


def strided_view(
    graph: BufferGraph, x: Tensor, shape: Shape, strides: Strides, offset: int
) -> Tensor:
    return x.view(shape, strides, offset)


def moved_to_the_end(x: Tensor, axis: int) -> Tensor:
    return transposed(x, (*range(axis), *range(axis + 1, x.ndim), axis))


def moved_from_the_end(x: Tensor, axis: int) -> Tensor:
    return transposed(x, (*range(axis), x.ndim - 1, *range(axis, x.ndim - 1)))
