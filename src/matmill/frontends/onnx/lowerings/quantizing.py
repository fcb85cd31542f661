"""Lowerings of quantizing and dequantizing."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from matmill.formats.elements import Array, DType, is_real
from matmill.frontends.onnx.lowerings.casting import cast, is_narrow_integer, widened
from matmill.frontends.onnx.site import Site, axis_of, working_type
from matmill.frontends.onnx.tensors import Dequantized, Known, Quantization, Tensor
from matmill.ir.graph import Value
from matmill.ir.promotion import INDEX
from matmill.weights.files.onnx import dtype_of

_FLOAT, _SUMS, _BYTE = np.dtype(np.float32), np.dtype(np.int32), np.dtype(np.uint8)
BYTES = _BYTE, np.dtype(np.int8)
#: From this scale to its inverse, no code underflows or overflows.
_FINEST = 1e-30


def is_zero(point: Tensor) -> bool:
    return point is None or (
        type(point) is Known and not point.is_symbolic and not point.array.any()
    )


def parts_of(site: Site, x: Tensor) -> Quantization | None:
    return x.parts if type(x) is Dequantized else site.stage.dequantized.get(id(x), (None, None))[1]


def _spread(site: Site, y: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or a zero point, so that it broadcasts against `x`."""
    y = widened(site, y)
    if not y.ndim or (
        y.ndim == 1 and type(y.shape[0]) is int and y.shape[0] == 1 and not block_size
    ):
        return site.reshape(y)
    axis = axis_of(x, axis)
    if not block_size:
        return site.reshape(y, x.shape[axis], *[1] * (x.ndim - 1 - axis))
    return site.take(
        y, site.math(INDEX).truncated_quotient(site.iota(x.shape[axis]), block_size), axis
    )


def saturated(site: Site, x: Tensor, point: Tensor, dtype: DType) -> Tensor:
    """Floats are rounded, with ties to even, and then moved by a zero point."""
    m = site.wide_math(x)
    shifted = x if is_zero(point) else m.add(m.rint(x), point)
    if not is_narrow_integer(dtype):
        return site.math(dtype).saturate(site.value(shifted))
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return cast(site, m.clip(m.rint(shifted), limits.min, limits.max), dtype)


def quantize(
    site: Site, x: Tensor, scale: Tensor, point: Tensor = None, *,
    axis: int = 1, block_size: int = 0, output_dtype: int = 0, precision: int = 0,
    saturate: int = 1,
) -> Tensor:  # fmt: skip
    dtype = point.dtype if point is not None else dtype_of(output_dtype) if output_dtype else _BYTE
    scale, point = (y and _spread(site, y, x, axis, block_size) for y in (scale, point))
    m = site.math(
        dtype_of(precision) if precision else scale.dtype if is_real(scale.dtype) else np.float64
    )
    is_plain = m.dtype == x.dtype == _FLOAT and dtype in BYTES and not scale.ndim
    if is_plain and (codes := _from_codes(site, x, scale, point, dtype)) is not None:
        return codes
    quotient = m.divide(site.cast(x, m.dtype), site.cast(scale, m.dtype))
    if dtype.kind in "iu" or is_narrow_integer(dtype):
        return saturated(site, quotient, point, dtype)
    return cast(site, quotient if point is None else m.add(quotient, point), dtype, saturate)


def _from_codes(site: Site, x: Tensor, scale: Tensor, point: Tensor, dtype: DType) -> Tensor | None:
    """Sums are requantized by one factor, as in `QLinearConv`. Bytes may be right as they are."""
    if not (type(x) is Value and (parts := parts_of(site, x))):
        return None
    if parts.codes.dtype == _SUMS and not parts.block_size and is_zero(parts.zero_point):
        m = site.math(_FLOAT)
        factor = _spread(site, m.divide(parts.scale, scale), x, parts.axis, 0)
        return saturated(site, m.multiply(parts.codes, factor), point, dtype)
    is_alike = _numbers(parts.scale, parts.zero_point) == _numbers(scale, point)
    return parts.codes if is_alike and parts.codes.dtype == dtype and _plain_scale(parts) else None


def _numbers(scale: Tensor, point: Tensor) -> list[Any]:
    """NaN for one that is no single constant."""
    return [
        0 if x is None else x.array.item() if type(x) is Known and x.size == 1 else float("nan")
        for x in (scale, point)
    ]


def _plain_scale(parts: Quantization) -> bool:
    """Whether one constant scale turns the codes into distinct floats, in their order."""
    scale, point = _numbers(parts.scale, parts.zero_point)
    return bool(_FINEST < scale < 1 / _FINEST and math.isfinite(point))


def moved_codes(site: Site, x: Tensor, move: Callable[[Tensor, Any], Tensor]) -> Tensor | None:
    """If `x` stands for bytes: move(those, the code of 0), dequantized. It makes no new values."""
    if not (type(x) is Value and (parts := parts_of(site, x))):
        return None
    if not (parts.codes.dtype in BYTES and _plain_scale(parts) and x.dtype == parts.scale.dtype):
        return None
    scale, point = (y and site.reshape(y) for y in parts[1:3])
    zero = site.full((), 0, parts.codes.dtype) if point is None else point
    return dequantize(site, move(parts.codes, zero), scale, point)


def dequantized(site: Site, parts: Quantization, dtype: DType) -> Tensor:
    x, m = widened(site, parts.codes), site.math(working_type(dtype))
    scale, point = (y and _spread(site, y, x, parts.axis, parts.block_size) for y in parts[1:3])
    if not is_zero(point):  # Floats would not have the difference of two int32 exactly.
        x = site.math(INDEX if x.dtype == _SUMS else m.dtype).subtract(x, point)
    return site.cast(m.multiply(x, scale), dtype)


def dequantize(
    site: Site,
    x: Tensor,
    scale: Tensor,
    point: Tensor = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    """Its users may multiply the codes themselves. Then what it makes is never computed."""
    parts = Quantization(x, scale, point, axis, block_size)
    dtype = dtype_of(output_dtype) if output_dtype else widened(site, scale).dtype
    if all(y is None or (type(y) is Known and not y.is_symbolic) for y in parts[:3]):
        return Dequantized(parts, dtype, partial(_constant_values, site, parts, dtype))
    result = dequantized(site, parts, dtype)
    site.stage.dequantized[id(result)] = result, parts
    return result


def _constant_values(site: Site, parts: Quantization, dtype: DType) -> Array:
    codes, scale, point = (y and widened(site, y).array for y in parts[:3])
    axis = axis_of(codes, parts.axis) if scale.size > 1 or parts.block_size else 0

    def spread(y: Array) -> Array:
        if parts.block_size:
            return y.take(np.arange(codes.shape[axis]) // parts.block_size, axis)
        return (
            y.reshape(codes.shape[axis], *[1] * (codes.ndim - 1 - axis))
            if y.size > 1
            else y.reshape(())
        )

    exact = INDEX if codes.dtype == _SUMS else _FLOAT
    centred = codes if point is None else np.subtract(codes, spread(point), dtype=exact)
    with np.errstate(all="ignore"):
        return np.asarray(centred.astype(_FLOAT) * spread(scale).astype(_FLOAT), dtype)


def dynamic_quantize(site: Site, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    m, axes = site.math(x.dtype), range(x.ndim)
    low = high = site.full((), 0, x.dtype)
    if math.prod(x.shape) > 0:
        low = m.minimum(site.reduce("min", x, axes, False), 0)
        high = m.maximum(site.reduce("max", x, axes, False), 0)
    scale = m.where(m.equal(low, high), 1, m.divide(m.subtract(high, low), 255))
    point = saturated(site, m.negative(m.divide(low, scale)), None, _BYTE)
    return saturated(site, m.divide(x, scale), point, _BYTE), scale, point


def _dequantize_packed(
    site: Site, x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int = 1
) -> Tensor:
    import gguf

    content = x.array if isinstance(x, Known) else np.array(site.constants(x)[0], _BYTE)
    kind = gguf.GGMLQuantizationType[format.removeprefix("gguf:").upper()]
    values = gguf.dequantize(content, kind) if content.size else content
    return Known(values.reshape(shape), dtype_of(output_dtype))


LOWERINGS: dict[str, Callable[..., Any]] = {
    "QuantizeLinear": quantize,
    "DequantizeLinear": dequantize,
    "DynamicQuantizeLinear": dynamic_quantize,
    "DequantizePacked": _dequantize_packed,
}
