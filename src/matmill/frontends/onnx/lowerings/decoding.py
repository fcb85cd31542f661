"""Lowerings of what ONNX Runtime's language models have: a cache of keys, and rotations."""

from collections.abc import Callable
from typing import Any

import numpy as np

from matmill.formats.pages import PAGE, PageLayout
from matmill.frontends.onnx.lowerings.arithmetic import refuse_any
from matmill.frontends.onnx.site import Site, common_type
from matmill.frontends.onnx.tensors import Tensor
from matmill.ir import operators as op
from matmill.ir.promotion import INDEX
from matmill.jit.types import f32
from matmill.layout.axes import ceil_div
from matmill.layout.sizes import maximum


def _rotated(
    site: Site, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, is_interleaved: int
) -> Tensor:
    """`x` is (batch, tokens, heads, d). Short tables turn only the start of a head."""
    refuse_any(site, site.math(INDEX).less(positions, 0), "a position is negative")
    m, half = site.wide_math(x), int(cos.shape[1])
    cos, sin = (site.index(site.take(y, positions, 0), ..., None, slice(None)) for y in (cos, sin))
    parts = [slice(0, 2 * half, 2), slice(1, 2 * half, 2)]
    parts = parts if is_interleaved else [slice(half), slice(half, 2 * half)]
    a, b = (site.index(x, ..., part) for part in parts)
    first = m.subtract(m.multiply(a, cos), m.multiply(b, sin))
    second = m.add(m.multiply(b, cos), m.multiply(a, sin))
    turned = [site.cast(y, x.dtype) for y in (first, second)]
    if is_interleaved:
        turned = [site.reshape(site.stack(turned, -1), *x.shape[:3], 2 * half)]
    rest = [site.index(x, ..., slice(2 * half, None))] if 2 * half < x.shape[3] else []
    return site.concatenate(turned + rest, -1)


def _rotary_embedding(
    site: Site, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, *, interleaved: int = 0,
    num_heads: int = 0, rotary_embedding_dim: int = 0, scale: float = 1.0,
) -> Tensor:  # fmt: skip
    """ONNX Runtime ignores `scale` as well."""
    if rotary_embedding_dim:
        cos, sin = (site.index(y, ..., slice(rotary_embedding_dim // 2)) for y in (cos, sin))
    if x.ndim == 4:
        heads = site.moved(x, 1, 2)
    else:
        count = num_heads or x.shape[2] // (2 * cos.shape[1])
        heads = site.reshape(x, *x.shape[:2], count, x.shape[2] // count)
    if positions.ndim < 2:  # That of the first token.
        positions = site.math(INDEX).add(site.reshape(positions, 1, 1), site.iota(heads.shape[1]))
    turned = _rotated(site, heads, positions, cos, sin, interleaved)
    return site.moved(turned, 2, 1) if x.ndim == 4 else site.reshape(turned, *x.shape)


def _present(site: Site, past: Tensor, new: Tensor, places: Tensor, length: int) -> Tensor:
    """(batch, groups, length, d): the past before each sequence's places, the new, and zeros."""
    batch, _, groups, depth = new.shape
    if past is None:
        kept = site.full((batch, groups, length, depth), 0, new.dtype)
    else:
        starts = site.index(places, slice(None), 0, None, None, None)
        is_past = site.math(INDEX).less(site.iota(length, 1), starts)
        padded = site.pad(past, [(0, length - past.shape[2]), (0, 0)])
        kept = site.math(common_type(past, new)).where(is_past, padded, 0)
    result = site.add(op.Copy(new.dtype, "C"), kept, shape=(batch, groups, length, depth))
    entries = site.iota(batch, 1), slice(None), places
    site.ir.add_any(op.Assign(), *site.operand((result, entries, new)))
    return result


def _in_pages(site: Site, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """A cache of one layer, and its table."""
    batch, groups, length, depth = keys.shape
    layout, pages = PageLayout(f32, int(depth), int(depth)), ceil_div(length, PAGE)
    width, parts = layout.padded(layout.depth), []
    for x, axes in ((keys, (4, 3)), (values, (3, 4))):
        x = site.pad(site.cast(x, np.float32), [(0, pages * PAGE - length), (0, width - depth)])
        x = site.transpose(site.reshape(x, batch, groups, pages, PAGE, width), 0, 2, 1, *axes)
        parts.append(site.reshape(x, batch * pages, 1, groups, PAGE * width))
    return site.concatenate(parts, -1), site.reshape(site.iota(batch * pages), batch, pages)


def _group_query_attention(
    site: Site, q: Tensor, k: Tensor, v: Tensor, past_k: Tensor, past_v: Tensor, lasts: Tensor,
    total: Tensor, cos: Tensor = None, sin: Tensor = None, positions: Tensor = None,
    bias: Tensor = None, sinks: Tensor = None, *, num_heads: int, kv_num_heads: int,
    scale: float = 0.0, softcap: float = 0.0, local_window_size: int = -1, do_rotary: int = 0,
    rotary_interleaved: int = 0, smooth_softmax: int = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    """`lasts` has the place of each sequence's last token. A first prompt may have padding."""
    if bias is not None or site.wants(3):
        raise NotImplementedError("it adds a bias to its scores, or gives them")
    total, (batch, tokens, width), m = site.size(total), q.shape, site.math(INDEX)
    counts = num_heads, kv_num_heads, kv_num_heads
    depth = int(width) // (sum(counts) if k is None else num_heads)
    given = site.split(q, 2, [n * depth for n in counts]) if k is None else (q, k, v)
    q, k, v = (site.reshape(x, batch, tokens, n, depth) for x, n in zip(given, counts, strict=True))

    lengths = m.add(site.reshape(lasts, batch, 1), 1)
    starts = m.maximum(m.subtract(lengths, tokens), 0)
    refuse_any(site, m.less(lengths, 1), "a sequence's length is not positive")
    refuse_any(site, m.greater(lengths, total), "a sequence is longer than the total length")
    room = 0 if past_k is None else past_k.shape[2]
    refuse_any(site, m.greater(starts, room), "a sequence is longer than its past and new keys")
    places = site.broadcast(m.add(starts, site.iota(tokens)), (batch, tokens))
    if do_rotary:
        if positions is not None:  # In a first prompt only the very first counts.
            counted = m.add(site.index(positions, 0, 0), places)
            positions = m.where(m.equal(tokens, total), counted, positions)
        turns = places if positions is None else positions
        q, k = (_rotated(site, x, turns, cos, sin, rotary_interleaved) for x in (q, k))
    keys, values = (
        _present(site, past, new, places, maximum(total, room))
        for past, new in ((past_k, k), (past_v, v))
    )

    cache, table = _in_pages(site, keys, values)
    flat = (site.moved(site.reshape(x, batch * tokens, *x.shape[2:]), 0, 1) for x in (q, k, v))
    owners = site.broadcast(site.iota(batch, 1), (batch, tokens))
    where = (site.reshape(x, batch * tokens) for x in (places, owners))
    if sinks is None and smooth_softmax == 1:
        sinks = site.full((num_heads,), 0, np.float32)
    window = local_window_size if local_window_size > 0 else None
    operator = op.PagedAttention(0, scale or depth**-0.5, window, softcap or None)
    shape = batch * tokens, num_heads, depth
    mixed = site.add(operator, cache, *flat, *where, table, sinks, (), shape=shape)
    return site.cast(site.reshape(mixed, batch, tokens, num_heads * depth), q.dtype), keys, values


LOWERINGS: dict[str, Callable[..., Any]] = {
    "com.microsoft.GroupQueryAttention": _group_query_attention,
    "com.microsoft.RotaryEmbedding": _rotary_embedding,
}
