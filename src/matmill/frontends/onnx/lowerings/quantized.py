"""Lowerings of quantizing, and of products of quantized tensors. These run on integer kernels."""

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
from matmill.ir.promotion import INDEX
from matmill.weights.files.onnx import dtype_of
from matmill.weights.importers import from_quantized

_FLOAT, _SUMS = np.dtype(np.float32), np.dtype(np.int32)
_BYTE, _SIGNED = np.dtype(np.uint8), np.dtype(np.int8)
#: The products of so many codes, less their zero points, always fit in int32.
_LONGEST_SUM = 1 << 15


def is_zero(point: Tensor) -> bool:
    return point is None or (
        type(point) is Known and not point.is_symbolic and not point.array.any()
    )


def signed(site: Site, w: Tensor, point: Tensor) -> tuple[Tensor, Tensor]:
    """Constant weights as int8, which the integer kernels are quickest on."""
    if not (w.dtype == _BYTE and isinstance(w, Known)):
        return w, point
    codes = site.stage.packer.once(w.array, "signed", lambda: (w.array ^ 128).view(_SIGNED))
    return Known(codes), site.cast(
        site.math(_SUMS).subtract(0 if point is None else point, 128), _SIGNED
    )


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
    quotient = m.divide(site.cast(x, m.dtype), site.cast(scale, m.dtype))
    if dtype.kind in "iu" or is_narrow_integer(dtype):
        return saturated(site, quotient, point, dtype)
    return cast(site, quotient if point is None else m.add(quotient, point), dtype, saturate)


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


def matmul_integer(
    site: Site, a: Tensor, b: Tensor, a_point: Tensor = None, b_point: Tensor = None
) -> Tensor:
    if not {a.dtype, b.dtype} <= {_BYTE, _SIGNED}:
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


def _parts_of(site: Site, x: Tensor) -> Quantization | None:
    return x.parts if type(x) is Dequantized else site.stage.dequantized.get(id(x), (None, None))[1]


def integer_factors(
    site: Site, x: Tensor, w: Tensor, channel_axis: int
) -> list[Quantization] | None:
    """The parts of both, if they are bytes whose scales can be applied to the sums."""
    pair = []
    for tensor, axis in ((x, None), (w, channel_axis)):
        parts = _parts_of(site, tensor)
        if not parts or parts.block_size or parts.codes.dtype not in (_BYTE, _SIGNED):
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
        return m.multiply(
            matmul_integer(site, x.codes, codes, x.zero_point, w.zero_point),
            m.multiply(x.scale, w.scale),
        )
    if not (type(b) is Dequantized and b.ndim == 2 and b.size and a.dtype == _FLOAT):
        return None
    codes, scale, point = (y and widened(site, y).array for y in b.parts[:3])
    axis, block_size = b.parts[3:]
    is_along_k = (scale.size > 1 or bool(block_size)) and axis_of(b, axis) == turns_b
    if (
        codes.dtype not in (_BYTE, _SIGNED)
        or is_along_k != bool(block_size)
        or not np.isfinite(scale).all()
    ):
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


def _dequantize_packed(
    site: Site, x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int = 1
) -> Tensor:
    import gguf

    content = x.array if isinstance(x, Known) else np.array(site.constants(x)[0], _BYTE)
    kind = gguf.GGMLQuantizationType[format.removeprefix("gguf:").upper()]
    values = gguf.dequantize(content, kind) if content.size else content
    return Known(values.reshape(shape), dtype_of(output_dtype))


LOWERINGS: dict[str, Callable[..., Any]] = {
    "DequantizePacked": _dequantize_packed,
    "QuantizeLinear": quantize,
    "DequantizeLinear": dequantize,
    "DynamicQuantizeLinear": dynamic_quantize,
    "MatMulInteger": matmul_integer,
    "QLinearMatMul": _linear_matmul,
}
