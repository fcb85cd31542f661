"""Lowerings of products of quantized tensors. These run on the integer kernels."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from matmill.frontends.onnx.lowerings.casting import is_narrow_integer, widened
from matmill.frontends.onnx.lowerings.quantizing import (
    BYTES,
    dequantize,
    is_zero,
    parts_of,
    saturated,
)
from matmill.frontends.onnx.site import Site, axis_of
from matmill.frontends.onnx.tensors import Dequantized, Known, Quantization, Tensor
from matmill.weights.importers import from_quantized

_FLOAT, _SUMS = np.dtype(np.float32), np.dtype(np.int32)
_BYTE, _SIGNED = BYTES
#: The products of so many codes, less their zero points, and such a bias always fit in int32.
_LONGEST_SUM, _LARGEST_BIAS = 1 << 15, 1 << 23
_ONE_ROUNDING = 2.0**-22


def signed(site: Site, w: Tensor, point: Tensor) -> tuple[Tensor, Tensor]:
    """Constant weights as int8, which the integer kernels are quickest on."""
    if not (w.dtype == _BYTE and isinstance(w, Known)):
        return w, point
    codes = site.stage.packer.once(w.array, "signed", lambda: (w.array ^ 128).view(_SIGNED))
    return Known(codes), site.cast(
        site.math(_SUMS).subtract(0 if point is None else point, 128), _SIGNED
    )


def scaled_sums(site: Site, sums: Tensor, w: Quantization, scale: Tensor, bias: Tensor) -> Tensor:
    """Those of a convolution. A bias with that very scale is added as integers, if they fit."""

    def spread(y: Tensor) -> Tensor:
        return site.index(y, ..., *[None] * (sums.ndim - 2))

    if type(bias) is Dequantized and _has_scale(bias.parts, scale) and _fits(bias.parts, w):
        sums, bias = site.math(_SUMS).add(sums, spread(bias.parts.codes)), None
    result = dequantize(site, sums, scale)
    return result if bias is None else site.math(_FLOAT).add(result, spread(bias))


def _has_scale(bias: Quantization, scale: Tensor) -> bool:
    is_constant = type(scale) is Known and not scale.is_symbolic
    if not (is_constant and bias.codes.dtype == _SUMS and is_zero(bias.zero_point)):
        return False
    is_plain = bias.codes.ndim == 1 and not bias.block_size
    return bool(is_plain and np.allclose(bias.scale.array, scale.array, _ONE_ROUNDING, 0))


def _fits(bias: Quantization, w: Quantization) -> bool:
    """Whether no sum overflows with it. A dead channel has a huge bias, but hardly any weights."""
    sizes = np.abs(bias.codes.array.astype(np.int64))
    if sizes.max(initial=0) < _LARGEST_BIAS:
        return True
    if not (type(w.codes) is Known and is_zero(w.zero_point)):
        return False
    codes = w.codes.array.reshape(len(w.codes.array), -1).astype(np.int16)
    # The inputs span 255, and zero is among them.
    reach = 255 * np.maximum(codes.clip(0).sum(axis=1), (-codes).clip(0).sum(axis=1))
    return bool(sizes.shape == reach.shape and (sizes + reach < 1 << 31).all())


def matmul_integer(
    site: Site, a: Tensor, b: Tensor, a_point: Tensor = None, b_point: Tensor = None
) -> Tensor:
    if not {a.dtype, b.dtype} <= {*BYTES}:
        raise NotImplementedError(f"its factors are of {a.dtype} and {b.dtype}")
    b, b_point = signed(site, b, b_point)
    points = (None if is_zero(y) else _as_scalar(site, y) for y in (a_point, b_point))
    return site.product(a, b, None, _SUMS, *points)


def _as_scalar(site: Site, x: Tensor) -> Tensor:
    """If it has one element."""
    return site.reshape(x) if all(type(n) is int and n == 1 for n in x.shape) else x


def requantized(
    site: Site, sums: Tensor, a_scale: Tensor, b_scale: Tensor, scale: Tensor, point: Tensor
) -> Tensor:
    m = site.math(_FLOAT)
    factor = m.divide(m.multiply(a_scale, b_scale), site.reshape(scale))
    return saturated(site, m.multiply(sums, factor), site.reshape(point), point.dtype)


def _linear_matmul(
    site: Site,
    a: Tensor,
    a_scale: Tensor,
    a_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_point: Tensor,
    scale: Tensor,
    point: Tensor,
) -> Tensor:
    a_scale, b_scale = _as_scalar(site, a_scale), _as_scalar(site, b_scale)
    by_row = site.index(a_scale, ..., None) if a_scale.ndim == 1 else a_scale
    return requantized(
        site, matmul_integer(site, a, b, a_point, b_point), by_row, b_scale, scale, point
    )


def integer_factors(
    site: Site, x: Tensor, w: Tensor, channel_axis: int
) -> list[Quantization] | None:
    """The parts of both, if they are bytes whose scales can be applied to the sums."""
    pair = []
    for tensor, axis in ((x, None), (w, channel_axis)):
        parts = parts_of(site, tensor)
        if not parts or parts.block_size or parts.codes.dtype not in BYTES:
            return None
        scale, point = (y and _as_scalar(site, widened(site, y)) for y in parts[1:3])
        if scale.ndim and (
            axis is None or w.ndim < 2 or axis_of(w, parts.axis) != axis_of(w, axis)
        ):
            return None
        pair.append(parts._replace(scale=scale, zero_point=point))
    terms = math.prod(w.shape[1:]) if channel_axis == 0 else x.shape[-1]
    return pair if x.dtype == _FLOAT and terms <= _LONGEST_SUM else None


def quantized_product(site: Site, a: Tensor, b: Tensor, turns_b: bool) -> Tensor | None:
    """`a @ b` without dequantizing `b`, if that can be done."""
    if pair := integer_factors(site, a, b, -2 if turns_b else -1):
        (x, w), m = pair, site.math(a.dtype)
        codes = site.moved(w.codes, -1, -2) if turns_b else w.codes
        sums = matmul_integer(site, x.codes, codes, x.zero_point, w.zero_point)
        return dequantize(site, sums, m.multiply(x.scale, w.scale), axis=-1)
    if not (type(b) is Dequantized and b.ndim == 2 and b.size and a.dtype == _FLOAT):
        return None
    codes, scale, point = (y and widened(site, y).array for y in b.parts[:3])
    axis, block_size = b.parts[3:]
    is_along_k = (scale.size > 1 or bool(block_size)) and axis_of(b, axis) == turns_b
    if codes.dtype not in BYTES or is_along_k != bool(block_size) or not np.isfinite(scale).all():
        return None
    given = (y if y is None or not turns_b else y.T for y in (codes, scale, point))
    bits = 4 if is_narrow_integer(b.parts.codes.dtype) else 8
    make = partial(
        from_quantized,
        *given,
        bits=bits,
        group_size=block_size or None,
        activations=site.stage.packer.activations or "exact",
    )
    return site.product(
        a, site.stage.held(site.stage.packer.once(b.parts.codes.array, (b, turns_b), make))
    )


LOWERINGS: dict[str, Callable[..., Any]] = {
    "MatMulInteger": matmul_integer,
    "QLinearMatMul": _linear_matmul,
}
