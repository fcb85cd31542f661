"""Checks the operands of attention over a paged cache, and adds its node."""

from typing import Any

import numpy as np

from matmill.compiler.buffers import BufferGraph, Tensor, current
from matmill.compiler.ops import gathering, stores
from matmill.compiler.ops.views import broadcast, broadcasts, indexed
from matmill.formats.elements import DTYPES, element_of, is_real
from matmill.formats.pages import CACHE_ELEMENTS, PAGE, PageLayout
from matmill.ir.operators import PagedAttention
from matmill.layout.sizes import same, same_shapes

#: The kernels are unrolled along a head, and a run's rows must fit into a thread's scratch.
LONGEST_HEAD, _MOST_HEADS = 1024, 96
_FLOAT = np.dtype(np.float32)


def paged_attention(graph: BufferGraph, cache: Tensor, *operands: Any, **attributes: Any) -> Tensor:
    *qkv, positions, sequences, table, sinks, rotations = operands
    how, (q, k, v) = PagedAttention(**attributes), (_as_heads(graph, x) for x in qkv)
    (heads, tokens, depth), groups = q.shape, k.shape[0]
    is_alike = same_shapes(k.shape, (groups, tokens, depth)) and same_shapes(
        v.shape[:2], k.shape[:2]
    )
    fits = 0 < groups <= heads <= _MOST_HEADS * groups and not heads % groups
    if not (is_alike and fits and all(0 < x.shape[2] <= LONGEST_HEAD for x in (q, v))):
        raise ValueError(f"paged attention: q, k and v have shapes {q.shape}, {k.shape}, {v.shape}")
    if (how.window is not None and how.window < 1) or (
        how.softcap is not None and how.softcap <= 0
    ):
        raise ValueError(f"paged attention: its window is {how.window}, its cap {how.softcap}")
    _check_cache(cache, how.layer, groups, int(depth), int(v.shape[2]))
    if table.ndim != 2 or not all(same_shapes(x.shape, (tokens,)) for x in (positions, sequences)):
        raise ValueError("paged attention: it needs a position and a row of pages for each token")

    inputs = [indexed(current(cache), (slice(None), how.layer)), q, k, v]
    limits = table.shape[1] * PAGE, table.shape[0], cache.shape[0]
    names = "position", "sequence", "page"
    for x, limit, name in zip((positions, sequences, table), limits, names, strict=True):
        if x.dtype.kind != "i":
            raise TypeError(f"paged attention: a {name} is {x.dtype}, but must be an integer")
        message = f"attention: a {name} is {{index}}, but must be from 0 to {{last}}"
        inputs.append(gathering.checked(graph, x, gathering.Bounds(limit, message, ValueError)))
    if sinks is not None:
        if not same_shapes(sinks.shape, (heads,)):
            raise ValueError(f"paged attention: {heads} heads have sinks of shape {sinks.shape}")
        inputs.append(_in_floats(graph, sinks))
    for x in (_as_heads(graph, y) for y in rotations):
        if depth % 2 or not (same(x.shape[2], depth) and broadcasts(x.shape, (1, tokens, depth))):
            raise ValueError(f"paged attention: {x.shape} cannot turn heads of {q.shape}")
        inputs.append(broadcast(x, (1, tokens, depth)))
    return graph.add("paged", tuple(inputs), (tokens, heads, v.shape[2]), _FLOAT, detail=how)


def _as_heads(graph: BufferGraph, x: Tensor) -> Tensor:
    """(heads, tokens, d) in float32, without gaps along d."""
    if x.ndim < 3 or any(length != 1 for length in x.shape[:-3]):
        raise ValueError(f"paged attention: {x.shape} is not (heads, tokens, d)")
    return _in_floats(graph, indexed(x, (0,) * (x.ndim - 3)))


def _in_floats(graph: BufferGraph, x: Tensor) -> Tensor:
    if not is_real(x.dtype):
        raise TypeError(f"paged attention: it takes floats, and no {x.dtype}")
    is_ready = x.dtype == _FLOAT and (x.shape[-1] == 1 or x.strides[-1] == _FLOAT.itemsize)
    return x if is_ready else stores.copy(graph, x, dtype=_FLOAT)


def _check_cache(cache: Tensor, layer: int, groups: int, depth: int, value_depth: int) -> None:
    stores.check_writeable(cache)
    if cache.dtype not in [DTYPES[x] for x in CACHE_ELEMENTS.values()]:
        raise TypeError(f"paged attention: no cache is of {cache.dtype}")
    items = PageLayout(element_of(cache.dtype), depth, value_depth).items
    is_right = cache.ndim == 4 and same_shapes(cache.shape[2:], (groups, items))
    if not (is_right and stores.is_dense(cache) and 0 <= layer < cache.shape[1]):
        raise ValueError(
            f"paged attention: the cache has shape {cache.shape}, but layer {layer} needs "
            f"(pages, layers, {groups}, {items}) without gaps"
        )
