"""Cumulative totals, sorting and searching. The last two work on integer keys."""

from typing import Any

import numpy as np

from matmill.compiler.buffers import BufferGraph, Tensor
from matmill.compiler.ops import elementwise, stores
from matmill.compiler.ops.views import indexed, moved_from_the_end, moved_to_the_end
from matmill.compiler.orders import strides_like
from matmill.cpu.sort.plan import CHUNK
from matmill.formats.elements import DTYPES, DType, arithmetic, element_of
from matmill.ir.operators import Cumulative
from matmill.ir.promotion import BOOL, INDEX, refuse_complex, typing
from matmill.jit.types import boolean, i32
from matmill.layout.axes import Strides, dense_strides
from matmill.layout.sizes import largest

#: A 32-bit key and an index below this are sorted together, as one 64-bit key.
_LOW_HALF = 1 << 32
_BYTE = np.dtype(np.uint8)


def cumulative(graph: BufferGraph, x: Tensor, **attributes: Any) -> Tensor:
    how = Cumulative(**attributes)
    if how.function != "add":
        refuse_complex(x)
    if how.total == BOOL:
        how = how._replace(total=_BYTE)
    typing(how.function, how.total, how.total)
    strides = strides_like(x.shape, x.strides, how.dtype.itemsize)
    return graph.add("accumulate", (x,), x.shape, how.dtype, strides, how)


def sort(graph: BufferGraph, x: Tensor, axis: int) -> Tensor:
    working, dtype = _working(x), x.dtype.newbyteorder("=")
    keys = indexed(_sorted(graph, _keys(graph, moved_to_the_end(x, axis)), planes=1), (0,))
    if working.kind == "f":
        types = typing("keyed_float", working, keys.dtype)
        keys = elementwise.apply_before_view(graph, "keyed_float", types, [keys])
    elif working.kind == "u":
        keys = elementwise.step(graph, "bitwise_xor", working, keys, 1 << 8 * working.itemsize - 1)
    values = moved_from_the_end(
        keys if keys.dtype == dtype else elementwise.cast(graph, keys, dtype), axis
    )
    return _laid_out(graph, values, x.dtype, strides_like(x.shape, x.strides, dtype.itemsize))


def argsort(graph: BufferGraph, x: Tensor, axis: int, is_descending: bool) -> Tensor:
    def step(function: str, *operands: Any) -> Tensor:
        return elementwise.step(graph, function, INDEX, *operands)

    keys = _keys(graph, moved_to_the_end(x, axis), joins_zeros=True)
    keys = elementwise.step(graph, "invert", keys.dtype, keys) if is_descending else keys
    if keys.dtype != INDEX and largest(x.shape[axis]) <= _LOW_HALF:
        both = step(
            "add", step("multiply", keys, _LOW_HALF), elementwise.iota(graph, x.shape[axis])
        )
        indices = step("bitwise_and", indexed(_sorted(graph, both, planes=1), (0,)), _LOW_HALF - 1)
    else:
        wide = keys if keys.dtype == INDEX else elementwise.cast(graph, keys, INDEX)
        indices = step("positive", indexed(_sorted(graph, wide, planes=2), (1,)))
    strides = dense_strides(x.shape, INDEX.itemsize)
    return _laid_out(graph, moved_from_the_end(indices, axis), INDEX, strides)


def search_sorted(graph: BufferGraph, entries: Tensor, x: Tensor, counts_equals: bool) -> Tensor:
    if not entries.size:
        return stores.full(graph, x.shape, 0, INDEX)
    inputs = tuple(stores.dense(graph, _keys(graph, y, joins_zeros=True)) for y in (entries, x))
    return graph.add("search", inputs, x.shape, INDEX, None, counts_equals)


def _working(x: Tensor) -> DType:
    refuse_complex(x)
    element = element_of(x.dtype)
    return DTYPES[i32 if element == boolean or i32.holds(element) else arithmetic(element)]


def _keys(graph: BufferGraph, x: Tensor, joins_zeros: bool = False) -> Tensor:
    working = _working(x)
    if working.kind == "i" and x.dtype == working:
        return x
    if joins_zeros and working.kind == "f":
        x = elementwise.step(graph, "add", working, x, 0.0)
    types = typing("sort_key", np.dtype(f"i{working.itemsize}"), working)
    return elementwise.apply(graph, "sort_key", types, [x])


def _sorted(graph: BufferGraph, keys: Tensor, planes: int) -> Tensor:
    """Sort along the last axis. A new first axis has the keys, and perhaps then their indices."""
    shape, run = (planes, *keys.shape), CHUNK
    result = graph.add("sort", (stores.dense(graph, keys),), shape, keys.dtype, None, 0)
    while run < largest(shape[-1]):
        result, run = graph.add("sort", (result,), shape, keys.dtype, None, run), 2 * run
    return result


def _laid_out(graph: BufferGraph, x: Tensor, dtype: DType, strides: Strides) -> Tensor:
    is_ready = x.dtype == dtype and x.strides == strides
    return x if is_ready else stores.copy(graph, x, strides, dtype)
