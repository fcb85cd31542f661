"""Cumulative totals, sorting and searching. The last two work on integer keys."""

from typing import Any

import numpy as np

from matmill.compiler.buffers import BufferGraph, Tensor
from matmill.compiler.ops import elementwise, reductions, stores
from matmill.compiler.ops.views import moved_from_the_end, moved_to_the_end
from matmill.compiler.orders import strides_like
from matmill.cpu.sort.plan import CHUNK
from matmill.formats.elements import DTYPES, DType, arithmetic, element_of
from matmill.ir.operators import Cumulative
from matmill.ir.promotion import BOOL, INDEX, refuse_complex, typing
from matmill.jit.types import boolean, i32, i64
from matmill.layout.axes import Strides, dense_strides
from matmill.layout.sizes import largest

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
    keys = _sorted(graph, _keys(graph, moved_to_the_end(x, axis)))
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
    """A key and its index are sorted as one word. For that a long key gives up its last bits."""

    def step(function: str, *operands: Any, dtype: DType = INDEX) -> Tensor:
        return elementwise.step(graph, function, dtype, *operands)

    keys = _keys(graph, moved_to_the_end(x, axis), joins_zeros=True)
    if not x.size:
        return stores.full(graph, x.shape, None, INDEX)
    keys = step("invert", keys, dtype=keys.dtype) if is_descending else keys
    bits = max(largest(x.shape[axis]) - 1, 1).bit_length()
    is_exact = 8 * keys.dtype.itemsize + bits <= 64
    if not is_exact:
        keys = stores.dense(
            graph, keys if keys.dtype == INDEX else elementwise.cast(graph, keys, INDEX)
        )
    leading = step("left_shift", keys, bits) if is_exact else _spread_out(graph, keys, x.dtype)
    word = step(
        "bitwise_or",
        step("bitwise_and", leading, -1 << bits),
        elementwise.iota(graph, x.shape[axis]),
    )
    words = _sorted(graph, word)
    if is_exact:
        indices = step("bitwise_and", words, (1 << bits) - 1)
    else:
        indices = graph.add("mend", (words, keys), words.shape, INDEX, None, bits)
    strides = dense_strides(x.shape, INDEX.itemsize)
    return _laid_out(graph, moved_from_the_end(indices, axis), INDEX, strides)


def _spread_out(graph: BufferGraph, keys: Tensor, dtype: DType) -> Tensor:
    """Keys in the same order whose leading bits differ. Those of floats do already."""
    if dtype.kind == "f":
        return keys

    def step(function: str, *operands: Any) -> Tensor:
        return elementwise.step(graph, function, INDEX, *operands)

    least, most = (
        reductions.total(graph, name, keys, [keys.ndim - 1], i64) for name in ("min", "max")
    )
    spread = step(
        "left_shift",
        step("subtract", keys, least),
        step("leading_zeros", step("subtract", most, least)),
    )
    return step("bitwise_xor", spread, i64.bounds[0])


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


def _sorted(graph: BufferGraph, keys: Tensor) -> Tensor:
    """Along the last axis."""
    shape, run = keys.shape, CHUNK
    result = graph.add("sort", (stores.dense(graph, keys),), shape, keys.dtype, None, 0)
    while run < largest(shape[-1]):
        result, run = graph.add("sort", (result,), shape, keys.dtype, None, run), 2 * run
    return result


def _laid_out(graph: BufferGraph, x: Tensor, dtype: DType, strides: Strides) -> Tensor:
    is_ready = x.dtype == dtype and x.strides == strides
    return x if is_ready else stores.copy(graph, x, strides, dtype)
