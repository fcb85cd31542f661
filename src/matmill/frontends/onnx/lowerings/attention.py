"""Lowerings of attention: ONNX's own, and the three of ONNX Runtime."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from matmill.frontends.onnx.lowerings.microsoft_quantized import integer_to_float
from matmill.frontends.onnx.site import Site
from matmill.frontends.onnx.tensors import Tensor
from matmill.ir import operators as op
from matmill.ir.promotion import BOOL
from matmill.layout.sizes import hint


def _heads(site: Site, x: Tensor, heads: int) -> Tensor:
    """(batch, tokens, heads x d) as (batch, heads, tokens, d)."""
    return site.transpose(site.reshape(x, *x.shape[:2], heads, x.shape[2] // heads), 0, 2, 1, 3)


def _without_heads(site: Site, x: Tensor) -> Tensor:
    batch, heads, tokens, depth = x.shape
    return site.reshape(site.transpose(x, 0, 2, 1, 3), batch, tokens, heads * depth)


def _standard(
    site: Site,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor = None,
    past_k: Tensor = None,
    past_v: Tensor = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    qk_matmul_output_mode: int = 0,
) -> Any:
    has_heads = q.ndim == 4
    if not has_heads:
        q, k, v = map(partial(_heads, site), (q, k, v), (q_num_heads, kv_num_heads, kv_num_heads))
    if softcap or site.wants(3) or (is_causal and q.shape[2] != k.shape[2]):
        return NotImplemented
    if past_k is not None:
        k, v = site.concatenate([past_k, k], 2), site.concatenate([past_v, v], 2)
    if mask is not None and (mask.dtype.kind in "iu" or mask.shape[-1] != k.shape[2]):
        return NotImplemented
    shape = *q.shape[:3], v.shape[3]
    mixed = site.add(op.Attention(bool(is_causal)), q, k, v, mask, scale, None, None, shape=shape)
    mixed = site.cast(mixed, q.dtype)
    return mixed if has_heads else _without_heads(site, mixed), k, v


def _kept_keys(site: Site, mask: Tensor, batch: int, keys: int) -> Tensor:
    """Booleans that broadcast against the scores, from any of the forms of a mask."""
    m = site.math(mask.dtype)
    if mask.ndim in (2, 3):
        return site.index(m.greater(mask, 0), slice(None), *[None] * (4 - mask.ndim))
    if mask.ndim != 1 or not (mask.shape[0] == batch or mask.shape[0] == 2 * batch):
        raise NotImplementedError(f"its mask has the shape {tuple(map(hint, mask.shape))}")
    places, column = site.iota(keys), site.index(mask, ..., None, None, None)
    is_kept = m.less(places, site.index(column, slice(batch)))
    if mask.shape[0] == batch:
        return is_kept
    return site.math(BOOL).logical_and(
        is_kept, m.greater_equal(places, site.index(column, slice(batch, None)))
    )


def _attended(
    site: Site, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, bias: Tensor, *,
    scale: float = 0.0, mask_filter_value: float = -10000.0, unidirectional: int = 0,
) -> Tensor:  # fmt: skip
    """A key that the mask rules out is only made unlikely, as in ONNX Runtime."""
    (batch, heads, queries, _), keys, m = q.shape, k.shape[2], site.math(q.dtype)
    if mask is not None:
        penalty = m.where(_kept_keys(site, mask, batch, keys), 0, mask_filter_value)
        bias = penalty if bias is None else m.add(bias, penalty)
    if unidirectional and queries != keys:
        raise NotImplementedError("it is unidirectional, with more keys than queries or fewer")
    shape = batch, heads, queries, v.shape[3]
    mixed = site.add(
        op.Attention(bool(unidirectional)), q, k, v, bias, scale or None, None, None, shape=shape
    )
    return _without_heads(site, mixed)


def _self_attention(
    site: Site, product: Callable[..., Tensor], width: int, mask: Tensor, bias: Tensor, *,
    num_heads: int, qkv_hidden_sizes: Sequence[int] = (), past_present_share_buffer: int = 0,
    do_rotary: int = 0, **how: Any,
) -> Tensor:  # fmt: skip
    """`product` gives the projections for a slice of the `width` columns."""
    if do_rotary or past_present_share_buffer:
        raise NotImplementedError("it rotates its queries, or keeps a cache")
    ends = itertools.pairwise(itertools.accumulate(qkv_hidden_sizes or [width // 3] * 3, initial=0))
    q, k, v = (_heads(site, product(slice(*pair)), num_heads) for pair in ends)
    return _attended(site, q, k, v, mask, bias, **how)


def _attention(
    site: Site,
    x: Tensor,
    w: Tensor,
    bias: Tensor = None,
    mask: Tensor = None,
    past: Tensor = None,
    scores_bias: Tensor = None,
    **attributes: Any,
) -> Tensor:
    def product(columns: slice) -> Tensor:
        return site.product(x, site.index(w, ..., columns), bias and site.index(bias, columns))

    if past is not None:
        raise NotImplementedError("it keeps a cache")
    return _self_attention(site, product, w.shape[1], mask, scores_bias, **attributes)


def _quantized_attention(
    site: Site, x: Tensor, w: Tensor, bias: Tensor, x_scale: Tensor, w_scale: Tensor,
    mask: Tensor = None, x_point: Tensor = None, w_point: Tensor = None, **attributes: Any,
) -> Tensor:  # fmt: skip
    projected = integer_to_float(site, x, w, x_scale, w_scale, x_point, w_point, bias)
    return _self_attention(
        site, partial(site.index, projected, ...), w.shape[1], mask, None, **attributes
    )


def _multi_head_attention(
    site: Site, q: Tensor, k: Tensor = None, v: Tensor = None, bias: Tensor = None,
    mask: Tensor = None, scores_bias: Tensor = None, *, num_heads: int, **how: Any,
) -> Tensor:  # fmt: skip
    if k is None or v is None:
        raise NotImplementedError("its keys and values are packed")
    parts = [_heads(site, x, num_heads) if x.ndim == 3 else x for x in (q, k, v)]
    if bias is not None:
        biases = site.split(bias, 0, [num_heads * x.shape[3] for x in parts])
        summed = (
            site.math(q.dtype).add(x, own) if x.ndim == 3 else None
            for x, own in zip((q, k, v), biases, strict=True)
        )
        parts = [
            x if y is None else _heads(site, y, num_heads)
            for x, y in zip(parts, summed, strict=True)
        ]
    q, k, v = parts
    return _attended(site, q, k, v, mask, scores_bias, **how)


LOWERINGS: dict[str, Callable[..., Any]] = {
    "Attention": _standard,
    "com.microsoft.Attention": _attention,
    "com.microsoft.MultiHeadAttention": _multi_head_attention,
    "com.microsoft.QAttention": _quantized_attention,
}
