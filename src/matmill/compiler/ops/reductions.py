"""Reduction and top-k nodes. Each result keeps the reduced axes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from matmill.compiler.buffers import BufferGraph, Tensor, current
from matmill.compiler.ops import elementwise, gathering, stores
from matmill.compiler.orders import following_strides, innermost
from matmill.expr.reductions import BEST_INDEX, BEST_VALUE, Ranking, Reduction
from matmill.formats.elements import DTYPES, arithmetic, element_of
from matmill.ir.promotion import INDEX, refuse_complex
from matmill.jit.types import Type, boolean, i32
from matmill.layout.axes import Shape, ceil_div

#: A row of up to this length stays in the L2 cache through all the passes of one job.
_LONGEST_ROW = 1 << 15
# Longer axes are cut into segments of a fixed length, so that threads do not change a sum's bits.
_ROW_SEGMENT, _COLUMN_SEGMENT = 1 << 13, 1 << 8
#: An innermost axis that is shorter than this is not the first to be reduced.
_SHORT = 32
#: Each thread keeps a tree of so many, and a tree that leaves the caches is slower than a sort.
_MOST_SELECTED = 1 << 24


def total(graph: BufferGraph, name: str, x: Tensor, axes: Sequence[int], working: Type) -> Tensor:
    """Reduce by one of `TOTALS`, in the type `working`. Of nothing, a product is 1 and others 0."""
    dtype, shape = DTYPES[working], reduced_shape(x.shape, axes)
    if not x.size:
        return stores.full(graph, shape, int(name == "prod"), dtype)
    if not _is_computed(x):
        x = _with_merged_axes(x, axes)
    left = [axis for axis in axes if x.shape[axis] > 1]
    if not left:
        return elementwise.cast(graph, x, dtype)
    while left:
        inner = innermost(x)
        is_first = inner in left and (len(left) == 1 or x.shape[inner] >= _SHORT)
        axis = inner if is_first else max(left, key=x.shape.__getitem__)
        x = _reduce_once(graph, name, x, axis, working)
        left = [axis for axis in left if x.shape[axis] > 1]
    return x


def best(
    graph: BufferGraph, x: Tensor, axis: int, count: int, ranking: Ranking
) -> tuple[Tensor, Tensor]:
    """The `count` best values along an axis that has so many, and their indices."""
    refuse_complex(x)
    shape, dtype = _with_length(x.shape, axis, count), x.dtype.newbyteorder("=")
    if 0 in shape:
        return graph.add("empty", (), shape, dtype), graph.add("empty", (), shape, INDEX)
    element = element_of(dtype)
    working = i32 if element == boolean or i32.holds(element) else arithmetic(element)
    reduction = Reduction("best", axis, count, ranking)
    indices = graph.add(BEST_INDEX, (x,), shape, INDEX, None, reduction, working)
    return graph.add(BEST_VALUE, (indices,), shape, dtype, None, reduction, working), indices


def flat_best_index(graph: BufferGraph, x: Tensor, ranking: Ranking) -> Tensor:
    """The index of the best value in `x.ravel()`, with the shape (1,)."""
    long = [axis for axis, length in enumerate(x.shape) if length > 1]
    if not x.size:
        raise ValueError("attempt to get the best index of an empty sequence")
    if len(long) > 1 and _is_computed(x):  # Row by row, so that x need not be stored.
        in_rows = best(graph, x, long[-1], 1, ranking)
        values, columns = (stores.reshape(graph, each, [-1]) for each in in_rows)
        _, row = best(graph, values, 0, 1, ranking)
        start = elementwise.ufunc(graph, np.multiply, row, x.shape[long[-1]])
        return elementwise.ufunc(graph, np.add, start, gathering.take(graph, columns, row, 0))
    if len(long) != 1:
        x, long = stores.reshape(graph, x, [-1]), [0]
    return stores.reshape(graph, best(graph, x, long[0], 1, ranking)[1], [1])


def top_k(
    graph: BufferGraph, x: Tensor, axis: int, k: int, ranking: Ranking
) -> tuple[Tensor, Tensor]:
    if not 0 <= k <= x.shape[axis]:
        name = "the last axis" if axis == x.ndim - 1 else f"axis {axis}"
        raise ValueError(f"topk: k is {k}, but {name} has {x.shape[axis]} values")
    if k > _MOST_SELECTED:
        raise ValueError(f"topk: k is {k}, but must be at most {_MOST_SELECTED}. Sort instead")
    return best(graph, x, axis, k, ranking)


def reduced_shape(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else length for axis, length in enumerate(shape))


def count_along(shape: Shape, axes: Sequence[int]) -> int:
    return math.prod(shape[axis] for axis in axes)


def _reduce_once(graph: BufferGraph, name: str, x: Tensor, axis: int, working: Type) -> Tensor:
    length, dtype = x.shape[axis], DTYPES[working]
    if innermost(x) != axis:
        reduction = Reduction("columns", axis, _COLUMN_SEGMENT)
    elif length <= _LONGEST_ROW:
        reduction = Reduction("rows", axis, length)
    elif name in ("sum", "prod"):
        reduction = Reduction("segments", axis, _ROW_SEGMENT)
    else:  # A selection can follow any product.
        values, _ = best(graph, x, axis, 1, Ranking(largest=name == "max", nan_wins=True))
        return elementwise.cast(graph, values, dtype)
    shape = _with_length(x.shape, axis, ceil_div(length, reduction.size))
    strides = following_strides(shape, dtype.itemsize, [x], _copied)
    return graph.add(name, (x,), shape, dtype, strides, reduction, working)


def _copied(arrays: list[Any]) -> Any:
    return np.positive(arrays[0])


def _is_computed(x: Tensor) -> bool:
    """Whether a reduction might join the job that computes it. That of a view could not."""
    return x.is_whole and current(x).node.working is not None


def _with_merged_axes(x: Tensor, axes: Sequence[int]) -> Tensor:
    """A view in which those of the axes that are one run in memory are one axis."""
    shape, inner = list(x.shape), None
    moving = [axis for axis in axes if x.strides[axis]]
    for axis in sorted(moving, key=lambda axis: abs(x.strides[axis])):
        if inner is not None and x.strides[axis] == x.strides[inner] * shape[inner]:
            shape[inner], shape[axis] = shape[inner] * shape[axis], 1
        else:
            inner = axis
    return x.view(tuple(shape), x.strides)


def _with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])
