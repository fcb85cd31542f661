"""Rows for products, convolutions, norms and attention."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from matmill.compiler.buffers import Tensor, Unsupported
from matmill.compiler.ops import normalization as rows
from matmill.compiler.ops import packed_joins, products
from matmill.compiler.ops.attention import LONGEST_HEAD, attention
from matmill.compiler.ops.convolution import Packing, Weight, convolve
from matmill.compiler.ops.packed_parts import as_tensor, part_of
from matmill.compiler.ops.stores import narrowed
from matmill.compiler.ops.views import transposed
from matmill.formats.elements import is_real
from matmill.frontends.torch.site import Row, Site, axis_of


def _product(site: Site, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    result = products.matmul(site.graph, x, w, dtype=site.dtype, bias=bias)
    return result._replace(scalar=False)


def _linear(site: Site, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    return _product(site, x, transposed(w, tuple(reversed(range(w.ndim)))), bias)


def _added_product(
    site: Site, bias: Tensor, x: Tensor, w: Tensor, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    if beta == alpha == 1:
        return _product(site, x, w, bias)
    sums = products.matmul(site.graph, x, w, dtype=site.working)
    result = site.inner("multiply", sums, alpha)
    return (
        site.cast(result)
        if beta == 0
        else site.step("add", result, site.inner("multiply", bias, beta))
    )


def _multiply(site: Site, x: Tensor, w: Tensor, channels: Sequence[int], bias: Any) -> Tensor:
    matrix, first, count = channels
    if w.ndim > 2:
        w = as_tensor(w.node, part_of(w).entry(matrix))
    if count < w.shape[1]:
        w = packed_joins.channels_of(site.graph, w, range(first, first + count))
    return _product(site, x, w, bias)


def _convolved(
    site: Site, x: Tensor, w: Weight, bias: Any, packing: Any, steps: Sequence[Any], groups: int
) -> Tensor:
    stride, padding, dilation = steps
    options = stride, padding, dilation, groups, None, False
    return site.cast(convolve(site.graph, x, w, bias, packing, *options))


def _convolution(site: Site, x: Tensor, w: Tensor, bias: Any, *rest: Any) -> Tensor:
    *steps, is_transposed, _, groups = rest
    if is_transposed or not is_real(site.dtype):
        raise Unsupported
    return _convolved(site, x, Weight(w), bias, None, steps, groups)


def _convolve(
    site: Site, x: Tensor, w: Any, shape: Sequence[int], bias: Any, *steps: Any
) -> Tensor:
    weight, algorithm = w
    return _convolved(site, x, weight, bias, Packing(tuple(shape), algorithm), steps, 1)


def _batch_norm(site: Site, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Tensor:
    """A scale and a shift for each channel, which the job that makes `x` can apply."""
    mean, variance, training, _, eps, _ = rest
    if training:
        raise Unsupported
    step = site.inner
    scale = step(
        "divide", 1 if weight is None else weight, step("sqrt", step("add", variance, eps))
    )
    shift = step("subtract", 0 if bias is None else bias, step("multiply", mean, scale))
    scaled = step("multiply", x, _per_channel(site, scale))
    return site.step("add", scaled, _per_channel(site, shift))


def _per_channel(site: Site, vector: Tensor) -> Tensor:
    return site.reshape(vector, (*vector.shape, *[1] * (len(site.shape) - 2)))


def _as_rows(site: Site, shape: Sequence[int], *tensors: Tensor | None) -> list[Any]:
    """With the last axes, which have that shape, as one."""
    return [x and site.reshape(x, (*x.shape[: -len(shape)], math.prod(shape))) for x in tensors]


def _layer_norm(
    site: Site,
    x: Tensor,
    shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    x, weight, bias = _as_rows(site, shape, x, weight, bias)
    return site.result(rows.layer_norm(site.graph, x, weight, bias, eps))


def _group_norm(
    site: Site,
    x: Tensor,
    groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    grouped = site.reshape(x, (x.shape[0], groups, math.prod(x.shape[1:]) // groups))
    normalized = rows.layer_norm(site.graph, site.cast(grouped, site.working), None, None, eps)
    x = site.reshape(normalized, site.shape)
    for operation, vector in (("multiply", weight), ("add", bias)):
        x = x if vector is None else site.inner(operation, x, _per_channel(site, vector))
    return site.cast(x)


def _rms_norm(
    site: Site, x: Tensor, shape: Sequence[int], weight: Any = None, eps: float | None = None
) -> Tensor:
    if eps is None:
        eps = float(np.finfo(site.working).eps)
    x, weight = _as_rows(site, shape, x, weight)
    return site.result(rows.rms_norm(site.graph, x, weight, eps))


def _softmax(site: Site, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return rows.softmax(site.graph, site.cast(x), axis_of(x, dim))


def _log_softmax(site: Site, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return rows.log_softmax(site.graph, site.cast(x), axis_of(x, dim))


def attend(
    site: Site,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    lengths: Any = None,
) -> Tensor:
    if dropout_p or not q.ndim == k.ndim == v.ndim >= 3 or k.shape[-3:-1] != v.shape[-3:-1]:
        raise Unsupported
    if max(q.shape[-1], v.shape[-1]) > LONGEST_HEAD or q.shape[-3] < k.shape[-3]:
        raise Unsupported
    if is_causal:  # PyTorch lines the first query up with the first key, and we the last ones.
        if attn_mask is not None or q.shape[-2] > k.shape[-2]:
            raise Unsupported
        k, v = (narrowed(x, x.ndim - 2, 0, q.shape[-2]) for x in (k, v))
    options = {"mask": attn_mask, "causal": is_causal, "scale": scale, "lengths": lengths}
    return attention(site.graph, q, k, v, **options)


ROWS = {
    **dict.fromkeys(("matmul", "mm.default", "bmm.default", "mv", "dot"), Row(_product)),
    **dict.fromkeys(("addmm.default", "baddbmm.default"), Row(_added_product)),
    "linear": Row(_linear),
    "matmill::multiply": Row(_multiply),
    "convolution": Row(_convolution),
    "matmill::convolve": Row(_convolve),
    "batch_norm": Row(_batch_norm),
    "layer_norm": Row(_layer_norm),
    "group_norm": Row(_group_norm),
    "rms_norm": Row(_rms_norm),
    **dict.fromkeys(("softmax.int", "_softmax"), Row(_softmax)),
    **dict.fromkeys(("log_softmax.int", "_log_softmax"), Row(_log_softmax)),
    "scaled_dot_product_attention": Row(attend),
}
