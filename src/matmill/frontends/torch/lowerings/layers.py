"""Lowerings of products, convolutions, norms, recurrent layers and attention."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from matmill.api.channels import channels_of
from matmill.formats.elements import is_real
from matmill.frontends.torch.site import AtenLowering, Site, axis_of
from matmill.ir import operators as op
from matmill.ir.graph import Unsupported, Value
from matmill.torch.recurrence import add_layers
from matmill.weights import policy


def _product(site: Site, x: Value, w: Value, bias: Value | None = None) -> Value:
    return site.ir.add(op.MatMul(site.dtype), x, w, None, bias, None, None)


def _linear(site: Site, x: Value, w: Value, bias: Value | None = None) -> Value:
    return _product(site, x, site.ir.add(op.Transpose(tuple(reversed(range(w.ndim)))), w), bias)


def _added_product(
    site: Site, bias: Value, x: Value, w: Value, beta: Any = 1, alpha: Any = 1
) -> Value:
    if beta == alpha == 1:
        return _product(site, x, w, bias)
    sums = site.ir.add(op.MatMul(site.working), x, w, None, None, None, None)
    result = site.inner("multiply", sums, alpha)
    if beta == 0:
        return site.cast(result)
    return site.step("add", result, site.inner("multiply", bias, beta))


def _multiply(site: Site, x: Value, w: Value, channels: Sequence[int], bias: Any) -> Value:
    matrix, first, count = channels
    if w.ndim > 2:
        w = site.ir.add(op.PackedIndex(), w, (matrix,))
    if w.header and count < w.header.shape[1]:
        w = channels_of(site.ir, w, range(first, first + count))
    return _product(site, x, w, bias)


def _convolved(
    site: Site, x: Value, w: Any, bias: Any, packing: Any, steps: Sequence[Any], groups: int
) -> Value:
    stride, padding, dilation = (tuple(map(int, numbers)) for numbers in steps)
    site.ir.add_any(op.FreeLayouts())
    conv = op.Conv(packing, stride, padding, dilation, int(groups))
    return site.cast(site.ir.add(conv, x, w, bias))


def _convolution(site: Site, x: Value, w: Value, bias: Any, *rest: Any) -> Value:
    *steps, is_transposed, output_padding, groups = rest
    if not is_real(site.dtype):
        raise Unsupported
    if is_transposed:
        per_axis = (
            np.broadcast_to([*map(int, y)], w.ndim - 2).tolist() for y in (*steps, output_padding)
        )
        stride, padding, dilation, extra = map(tuple, per_axis)
        site.ir.add_any(op.FreeLayouts())
        return site.ir.add(
            op.ConvTranspose(stride, padding, dilation, extra, int(groups)), x, w, bias
        )
    return _convolved(site, x, (w,), bias, None, steps, groups)


def _convolve(site: Site, x: Value, w: Any, shape: Sequence[int], bias: Any, *steps: Any) -> Value:
    weight, algorithm = w
    return _convolved(site, x, weight, bias, (tuple(shape), algorithm), steps, 1)


def _batch_norm(site: Site, x: Value, weight: Any, bias: Any, *rest: Any) -> Value:
    """A scale and a shift for each channel, which the job that makes `x` can apply."""
    mean, variance, training, _, eps, _ = rest
    if training:
        raise Unsupported
    step = site.inner
    deviation = step("sqrt", step("add", variance, eps))
    scale = step("divide", 1 if weight is None else weight, deviation)
    shift = step("subtract", 0 if bias is None else bias, step("multiply", mean, scale))
    scaled = step("multiply", x, _per_channel(site, scale))
    return site.step("add", scaled, _per_channel(site, shift))


def _per_channel(site: Site, vector: Value) -> Value:
    return site.ir.index(vector, ..., *[None] * (len(site.shape) - 2))


def _as_rows(site: Site, shape: Sequence[int], *tensors: Value | None) -> list[Any]:
    """Flatten the last axes, which have this shape, into one."""
    if len(shape) == 1:
        return list(tensors)
    return [x and site.ir.reshape(x, *x.shape[: -len(shape)], math.prod(shape)) for x in tensors]


def _layer_norm(
    site: Site, x: Value, shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5, *_: Any
) -> Value:
    x, weight, bias = _as_rows(site, shape, x, weight, bias)
    return site.result(site.ir.add(op.LayerNorm(), x, weight, bias, eps))


def _group_norm(
    site: Site,
    x: Value,
    groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    *_: Any,
) -> Value:
    return site.ir.add(op.GroupNorm(), x, groups, weight, bias, eps)


def _instance_norm(site: Site, x: Value, weight: Any, bias: Any, *rest: Any) -> Value:
    mean, variance, uses_its_own, _, eps, _ = rest
    if not uses_its_own:
        return _batch_norm(site, x, weight, bias, *rest)
    if mean is not None or variance is not None:  # They would have to be updated.
        raise Unsupported
    return _group_norm(site, x, x.shape[1], weight, bias, eps)


def _recur(
    site: Site, x: Value, state: Any, weights: Any, biases: Any, *options: Any
) -> list[Value]:
    return add_layers(site.ir, x, state, weights, biases, *options)


def _recurrent(cell: str) -> Callable[..., list[Value]]:
    def build(
        site: Site, x: Value, state: Any, parameters: Sequence[Value], *rest: Any
    ) -> list[Value]:
        _, layers, dropout, is_training, is_bidirectional, is_batch_first = rest
        if dropout and is_training:
            raise Unsupported
        turned = op.Transpose((1, 0, 2) if is_batch_first else (0, 1, 2))
        weights = [site.ir.add(op.Transpose((1, 0)), w) for w in parameters if w.ndim == 2]
        biases, state = [b for b in parameters if b.ndim == 1], state if cell == "lstm" else [state]
        options = cell, layers, is_bidirectional
        hs, *last = add_layers(site.ir, site.ir.add(turned, x), state, weights, biases, *options)
        return [site.ir.add(turned, hs), *last]

    return build


def _rms_norm(
    site: Site, x: Value, shape: Sequence[int], weight: Any = None, eps: float | None = None
) -> Value:
    if eps is None:
        eps = float(np.finfo(site.working).eps)
    x, weight = _as_rows(site, shape, x, weight)
    return site.result(site.ir.add(op.RmsNorm(), x, weight, eps))


def _softmax(site: Site, x: Value, dim: int, dtype: Any = None) -> Value:
    return site.ir.add(op.Softmax(axis_of(x, dim)), site.cast(x))


def _log_softmax(site: Site, x: Value, dim: int, dtype: Any = None) -> Value:
    return site.ir.add(op.Softmax(axis_of(x, dim), is_log=True), site.cast(x))


def _attention(
    site: Site,
    q: Value,
    k: Value,
    v: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    if dropout_p or not q.ndim == k.ndim == v.ndim >= 3 or q.shape[-3] < k.shape[-3]:
        raise Unsupported
    if is_causal:  # PyTorch lines the first query up with the first key, and we the last ones.
        if attn_mask is not None or q.shape[-2] > k.shape[-2]:
            raise Unsupported
        k, v = (site.ir.along(x, x.ndim - 2, slice(q.shape[-2])) for x in (k, v))
    narrows = policy.narrows_attention(x.header for x in site.ir.graph.inputs if x)
    return site.ir.add(
        op.Attention(bool(is_causal), narrows=narrows), q, k, v, attn_mask, scale, None, None
    )


def _attend_paged(site: Site, *given: Any) -> Value:
    *operands, scale, window, softcap, layer = given
    return site.ir.add(op.PagedAttention(layer, scale, window, softcap), *operands, ())


def _grouped(
    site: Site, x: Value, stack: Value, offs: Any = None, *rest: Any, **named: Any
) -> Value:
    if offs is None or any(option is not None for option in (*rest, *named.values())):
        raise Unsupported
    return site.cast(site.ir.add(op.GroupedMatMul(), x, stack, offs))


ATEN_LOWERINGS = {
    **dict.fromkeys(("matmul", "mm.default", "bmm.default", "mv", "dot"), AtenLowering(_product)),
    **dict.fromkeys(("addmm.default", "baddbmm.default"), AtenLowering(_added_product)),
    "linear": AtenLowering(_linear),
    "matmill::multiply": AtenLowering(_multiply),
    **dict.fromkeys(("_grouped_mm", "transformers::grouped_mm_fallback"), AtenLowering(_grouped)),
    "matmill::multiply_groups": AtenLowering(lambda site, *given: _grouped(site, *given[:3])),
    "matmill::attend_paged": AtenLowering(_attend_paged),
    "convolution": AtenLowering(_convolution),
    "matmill::convolve": AtenLowering(_convolve),
    "batch_norm": AtenLowering(_batch_norm),
    "layer_norm": AtenLowering(_layer_norm),
    "group_norm": AtenLowering(_group_norm),
    "instance_norm": AtenLowering(_instance_norm),
    "matmill::recur": AtenLowering(_recur),
    **{f"{name}.input": AtenLowering(_recurrent(name)) for name in ("lstm", "gru")},
    **{f"rnn_{name}.input": AtenLowering(_recurrent(name)) for name in ("tanh", "relu")},
    "rms_norm": AtenLowering(_rms_norm),
    **dict.fromkeys(("softmax.int", "_softmax"), AtenLowering(_softmax)),
    **dict.fromkeys(("log_softmax.int", "_log_softmax"), AtenLowering(_log_softmax)),
    "scaled_dot_product_attention": AtenLowering(_attention),
}
