"""Lowerings of ONNX Runtime's own operators: those that its optimizer writes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from matmill.frontends.onnx.lowerings import convolution, layers
from matmill.frontends.onnx.lowerings.arithmetic import ACTIVATIONS, swish
from matmill.frontends.onnx.lowerings.indexing import gather
from matmill.frontends.onnx.site import Site, common_type
from matmill.frontends.onnx.tensors import Tensor
from matmill.ir import operators as op
from matmill.ir.promotion import BOOL


def _biased(function: str) -> Callable[..., Tensor]:
    def lower(site: Site, x: Tensor, bias: Tensor = None) -> Tensor:
        return site.step(function, x.dtype, x if bias is None else site.math(x.dtype).add(x, bias))

    return lower


def _skipped(site: Site, x: Tensor, skip: Tensor, bias: Tensor) -> Tensor:
    m = site.math(common_type(x, skip, bias))
    return m.add(x if bias is None else m.add(x, bias), skip)


def _without_statistics(site: Site, result: Tensor, total: Tensor) -> tuple[Tensor, ...]:
    if site.wants(1) or site.wants(2):
        raise NotImplementedError("it gives its mean or its deviation")
    return result, None, None, total


def _skip_layer_norm(
    site: Site,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor = None,
    bias: Tensor = None,
    *,
    epsilon: float = 1e-12,
) -> Any:
    total = _skipped(site, x, skip, bias)
    return _without_statistics(
        site, site.add(op.LayerNorm(), total, gamma, beta, epsilon, shape=total.shape), total
    )


def _skip_rms_norm(
    site: Site,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    bias: Tensor = None,
    *,
    epsilon: float = 1e-12,
) -> Any:
    total = _skipped(site, x, skip, bias)
    return _without_statistics(site, layers.rms_norm(site, total, gamma, epsilon=epsilon), total)


def _embed_layer_norm(
    site: Site, ids: Tensor, segments: Tensor, words: Tensor, positions: Tensor, kinds: Tensor,
    gamma: Tensor, beta: Tensor, mask: Tensor = None, position_ids: Tensor = None, *,
    epsilon: float = 1e-12, mask_index_type: int = 1,
) -> Any:  # fmt: skip
    m = site.math(words.dtype)
    places = site.iota(ids.shape[1]) if position_ids is None else position_ids
    total = m.add(gather(site, words, ids), site.take(positions, places, 0))
    total = total if segments is None else m.add(total, site.take(kinds, segments, 0))
    is_token = (
        site.full(ids.shape, 0, BOOL) if mask is None else site.math(mask.dtype).equal(mask, 1)
    )
    counts = site.reduce("sum", site.cast(is_token, np.int32), [1], False)
    return site.add(op.LayerNorm(), total, gamma, beta, epsilon, shape=total.shape), counts, total


def _fused_matmul(
    site: Site,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, is_turned: int, is_batch_turned: int) -> Tensor:
        x = site.moved(x, 0, -2) if is_batch_turned else x
        return site.moved(x, -1, -2) if is_turned and x.ndim > 1 else x

    result = layers.matmul(site, arranged(a, transA, transBatchA), arranged(b, transB, transBatchB))
    return result if alpha == 1 else site.math(a.dtype).multiply(result, alpha)


def _activated(site: Site, x: Tensor, name: str, parameters: Sequence[float]) -> Tensor:
    m = site.wide_math(x)
    if name == "Clip" or name in ("Relu", "Sigmoid", "Tanh"):
        return site.cast(getattr(m, name.lower())(x, *parameters), x.dtype)
    return site.cast(ACTIVATIONS[name](m, x, *parameters), x.dtype) if name else x


def _fused_conv(
    site: Site,
    x: Tensor,
    w: Tensor,
    bias: Tensor = None,
    addend: Tensor = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **steps: Any,
) -> Tensor:
    result = convolution.conv(site, x, w, bias, **steps)
    if addend is not None:
        result = site.math(x.dtype).add(result, addend)
    return _activated(site, result, activation, activation_params)


def _fused_gemm(
    site: Site,
    *inputs: Tensor,
    activation: str = "",
    activation_alpha: Any = None,
    activation_beta: Any = None,
    activation_gamma: Any = None,
    **how: Any,
) -> Tensor:
    parameters = [x for x in (activation_alpha, activation_beta, activation_gamma) if x is not None]
    return _activated(site, layers.gemm(site, *inputs, **how), activation, parameters)


_OWN: dict[str, Callable[..., Any]] = {
    "Gelu": _biased("gelu"),
    "BiasGelu": _biased("gelu"),
    "FastGelu": _biased("gelu_tanh"),
    "QuickGelu": lambda site, x, *, alpha=1.702: site.cast(
        swish(site.wide_math(x), x, alpha), x.dtype
    ),
    "SkipLayerNormalization": _skip_layer_norm,
    "EmbedLayerNormalization": _embed_layer_norm,
    "SkipSimplifiedLayerNormalization": _skip_rms_norm,
    "FusedMatMul": _fused_matmul,
    "FusedGemm": _fused_gemm,
    "FusedConv": _fused_conv,
}
LOWERINGS = {f"com.microsoft.{name}": lowering for name, lowering in _OWN.items()}
