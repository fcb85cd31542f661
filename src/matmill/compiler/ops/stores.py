"""Stores into existing memory, and the operators made of stores: copies, fills and joins."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from matmill.compiler.buffers import BufferGraph, Tensor, current, owner_of, squeezed
from matmill.compiler.ops import elementwise
from matmill.compiler.ops.elementwise import as_tensor
from matmill.compiler.ops.views import broadcast, broadcasts, check_plain, reshaping
from matmill.compiler.orders import following_strides, strides_in_order_a, strides_like
from matmill.formats.elements import DType, element_of, has_element
from matmill.ir.graph import Unsupported
from matmill.ir.promotion import kind_of, result_type
from matmill.layout.axes import Shape, Strides, dense_strides
from matmill.layout.overlap import strides_overlap
from matmill.layout.sizes import same_shapes


def check_writeable(destination: Tensor) -> None:
    if not destination.writeable:
        raise ValueError("assignment destination is read-only")
    node = owner_of(destination.node)
    if node.operation == "input" and strides_overlap(node.shape, node.strides, node.dtype.itemsize):
        raise Unsupported


def assigned(graph: BufferGraph, value: Any, shape: Shape, dtype: DType) -> Tensor:
    """What `array[...] = value` reads, for an array of this shape and type."""
    kind = kind_of(value)
    if not has_element(dtype):
        raise Unsupported
    if type(value) is not Tensor:
        # NumPy checks that a scalar of its own fits, where a cast would let it wrap.
        if isinstance(kind, np.dtype) and dtype.kind in "iu" and not np.can_cast(kind, dtype):
            raise Unsupported
        value = as_tensor(graph, value, dtype)
    source: Tensor = value
    extra = max(source.ndim - len(shape), 0)
    if math.prod(source.shape[:extra]) != 1 or not broadcasts(source.shape[extra:], shape):
        raise ValueError(
            f"could not broadcast input array from shape {source.shape} into shape {shape}"
        )
    return broadcast(source.view(source.shape[extra:], source.strides[extra:]), shape)


def store(graph: BufferGraph, destination: Tensor, source: Tensor, is_apart: bool = False) -> None:
    """Copy between tensors of one shape, converting as `astype` does.

    All is read first, unless the two are known to be apart, though they may interleave.
    """
    original, destination, source = destination.node, current(destination), current(source)
    if not destination.size or source[:5] == destination[:5]:
        return
    is_value = destination.node.working and destination.is_whole
    is_value = is_value and destination.node.number > graph.block_start
    is_value = is_value and destination.node not in graph.picked
    if is_value and source.strides == destination.strides and source.dtype == destination.dtype:
        original.successor = copy(graph, source, source.strides).node  # It can still be fused.
        return
    if not is_apart and graph.may_overlap(source, destination):
        strides = strides_like(source.shape, source.strides, source.dtype.itemsize)
        source = copy(graph, source, strides)
    stores_anywhere = source.node.working or source.node.operation == "attention"
    if stores_anywhere and (axes := axes_of_node(source)) is not None:
        # The source's own job can then store it.
        shape = source.node.shape
        strides = tuple(0 if axis is None else destination.strides[axis] for axis in axes)
        source = source.view(shape, source.node.strides)
        destination = destination.view(shape, strides)
    graph.add("store", (destination, source), (), destination.dtype)


def axes_of_node(x: Tensor) -> list[int | None] | None:
    """If `x` is its node transposed, give or take axes of length 1: which of its axes each is."""
    own = {axis: number for number, axis in enumerate(zip(x.shape, x.strides, strict=True))}
    axes = list(zip(x.node.shape, x.node.strides, strict=True))
    if {a for a in axes if a[0] != 1} != {a for a in own if a[0] != 1}:
        return None
    if x.size != math.prod(x.node.shape) or x.offset:
        return None
    return [None if axis[0] == 1 else own[axis] for axis in axes]


def copy(
    graph: BufferGraph, x: Tensor, strides: Strides | None = None, dtype: DType | None = None
) -> Tensor:
    """A new array, in C order unless `strides` say otherwise."""
    dtype = x.dtype if dtype is None else dtype
    strides = dense_strides(x.shape, dtype.itemsize) if strides is None else strides
    if strides == x.strides and dtype == x.dtype and has_element(dtype):
        return graph.add("cast", (x,), x.shape, dtype, strides, working=element_of(dtype))
    result = graph.add("empty", (), x.shape, dtype, strides)
    store(graph, result, x)
    return result


def ordered_copy(graph: BufferGraph, x: Tensor, dtype: DType, order: str) -> Tensor:
    """Copy in one of NumPy's orders "C", "F" and "K"."""
    if order == "C":
        return copy(graph, x, None, dtype)
    model = x.strides if order == "K" else tuple(range(x.ndim))
    return copy(graph, x, strides_like(x.shape, model, dtype.itemsize), dtype)


def astype(graph: BufferGraph, x: Tensor, dtype: DType) -> Tensor:
    """A cast with the layout of `astype`, which differs from a ufunc's for broadcast arrays."""
    result = elementwise.cast(graph, x, dtype)
    if any(n > 1 and not stride for n, stride in zip(x.shape, x.strides, strict=True)):
        return copy(graph, result, strides_like(x.shape, x.strides, dtype.itemsize))
    return result


def reshape(graph: BufferGraph, x: Tensor, lengths: Sequence[int]) -> Tensor:
    shape, strides = reshaping(check_plain(x).shape, x.strides, *lengths)
    if strides is not None:
        result = x.view(shape, strides)
    else:
        kind_of(x)
        result = graph.add("empty", (), shape, x.dtype)
        store(graph, result.view(x.shape, dense_strides(x.shape, x.dtype.itemsize)), x)
    return result


def reinterpret(graph: BufferGraph, x: Tensor, dtype: DType) -> Tensor:
    """The bits go through memory, since a job has its values in their own types."""
    bits = graph.add("empty", (), x.shape, x.dtype)
    store(graph, bits, x)
    return copy(graph, bits._replace(dtype=dtype))


def ravel(graph: BufferGraph, x: Tensor) -> Tensor:
    """Unlike `reshape`, it copies whatever has gaps."""
    return reshape(graph, dense(graph, x), [x.size])


def is_dense(x: Tensor) -> bool:
    """Whether it lies in C order, without gaps."""
    return not x.size or same_shapes(x.strides, dense_strides(x.shape, x.dtype.itemsize))


def dense(graph: BufferGraph, x: Tensor) -> Tensor:
    return x if is_dense(x) else copy(graph, x)


def full(
    graph: BufferGraph, shape: Shape, value: Any, dtype: DType, strides: Strides | None = None
) -> Tensor:
    if any(length < 0 for length in shape):
        raise ValueError("negative dimensions are not allowed")
    if value is None:
        return graph.add("empty", (), shape, dtype, strides)
    source = assigned(graph, value, shape, dtype)
    return graph.add("cast", (source,), shape, dtype, strides, working=element_of(dtype))


def full_like(graph: BufferGraph, x: Tensor, value: Any, dtype: DType, order: str) -> Tensor:
    like = strides_like(x.shape, x.strides, dtype.itemsize)
    return full(
        graph, x.shape, value, dtype, strides_in_order_a(x, x.shape) if order == "A" else like
    )


def materialize(
    graph: BufferGraph, x: Tensor, strides: Strides | None, others: Sequence[Tensor]
) -> Tensor:
    memory = graph.memory_of(x.node)
    is_shared = memory is None or any(graph.memory_of(y.node) is memory for y in others)
    if strides is None or not x.size:
        return copy(graph, x) if is_shared or strides is not None else x
    wanted = squeezed(x.shape, tuple(stride * x.dtype.itemsize for stride in strides))
    own = strides_like(x.shape, wanted, x.dtype.itemsize)
    if not same_shapes(wanted, own):
        raise Unsupported  # A node's memory has no gaps.
    is_own = not (is_shared or x.node.is_given)
    is_ready = is_own and x.is_whole and x.writeable and x.strides == own
    return x if is_ready else copy(graph, x, own)


def concatenate(graph: BufferGraph, *arrays: Tensor, axis: int) -> Tensor:
    dtype = result_type(_joined, *dict.fromkeys(kind_of(check_plain(x)) for x in arrays))
    first = arrays[0].shape
    if not first:
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    axis = normalize_axis_index(axis, len(first))
    before, after = first[:axis], first[axis + 1 :]
    for x in arrays:
        others = x.shape[:axis] + x.shape[axis + 1 :]
        if x.ndim != len(first) or not same_shapes(others, before + after):
            raise ValueError(f"concatenate: shapes {first} and {x.shape} differ off axis {axis}")
    shape = (*before, sum(x.shape[axis] for x in arrays), *after)
    strides = following_strides(shape, dtype.itemsize, arrays, np.concatenate, axis)
    result = graph.add("empty", (), shape, dtype, strides)
    start = 0
    for x in arrays:
        store(graph, result.view(x.shape, result.strides, start * result.strides[axis]), x)
        start += x.shape[axis]
    return result


def _joined(*arrays: Any) -> Any:
    return np.concatenate(arrays)


def narrowed(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    """A checked slice along one axis."""
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    return x.view(shape, x.strides, start * x.strides[axis])
