"""Lowerings of casts. Types without kernels are bytes, which arithmetic converts."""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from matmill.formats.elements import DType, has_element
from matmill.frontends.onnx.site import Site
from matmill.frontends.onnx.tensors import Coded, Known, Tensor
from matmill.ir import operators as op
from matmill.ir.promotion import BOOL, INDEX, typing
from matmill.weights.files.onnx import dtype_of

_BYTE, _FLOAT, _DOUBLE = np.dtype(np.uint8), np.dtype(np.float32), np.dtype(np.float64)
_ONLY_EXPONENT = np.dtype(ml_dtypes.float8_e8m0fnu)
_DOUBLE_MANTISSA, _DOUBLE_BIAS = 52, 1023


def is_narrow_integer(dtype: DType) -> bool:
    return not has_element(dtype) and "int" in dtype.name


def widened(site: Site, x: Tensor) -> Tensor:
    """The same values, in a type that has kernels."""
    if has_element(x.dtype):
        return x
    if x.dtype.hasobject:
        raise NotImplementedError("it has strings")
    wide = (
        _FLOAT
        if not is_narrow_integer(x.dtype)
        else _BYTE
        if x.dtype.name[0] == "u"
        else np.dtype(np.int8)
    )
    if isinstance(x, Known):
        return Known(x.array.astype(wide))
    with np.errstate(invalid="ignore"):
        table = np.arange(256, dtype=_BYTE).view(x.dtype).astype(wide)
    return site.take(Known(table), site.cast(x.codes, np.int32), 0)


def cast(site: Site, x: Tensor, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Tensor:
    if x.dtype == dtype:
        return x
    x = widened(site, x)
    if has_element(dtype) or dtype.hasobject:
        return site.cast(x, dtype)
    if is_narrow_integer(dtype):
        bits = ml_dtypes.iinfo(dtype).bits  # type: ignore[no-untyped-call]
        codes = site.math(INDEX).bitwise_and(site.cast(x, INDEX), (1 << bits) - 1)
    elif dtype == _ONLY_EXPONENT:
        codes = _exponent_codes(site, site.cast(x, _DOUBLE), bool(saturate), round_mode)
    else:
        codes = _float_codes(site, site.cast(x, _DOUBLE), dtype, bool(saturate))
    return Coded(site.value(site.cast(codes, _BYTE)), dtype)


def bits_of(site: Site, x: Tensor) -> Tensor:
    """Of floats from +0 up, as integers of the same size."""
    signed = np.dtype(f"i{x.dtype.itemsize}")
    return site.add(
        op.Elementwise("sort_key", typing("sort_key", signed, x.dtype)), x, shape=x.shape
    )


def _float_codes(site: Site, x: Tensor, dtype: DType, saturates: bool) -> Tensor:
    """Round to nearest, with ties to even."""
    real, whole, info = site.math(_DOUBLE), site.math(INDEX), ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]

    def code_of(number: float) -> int:
        with np.errstate(all="ignore"):
            return int(np.array(number, _FLOAT).astype(dtype).view(_BYTE))

    size = real.fmin(real.absolute(x), 4 * float(info.max))
    exponent = whole.subtract(
        whole.right_shift(bits_of(site, size), _DOUBLE_MANTISSA), _DOUBLE_BIAS
    )
    exponent = whole.maximum(exponent, info.minexp)
    steps = real.rint(real.multiply(size, real.exp2(whole.subtract(info.nmant, exponent))))
    code = whole.add(
        whole.left_shift(whole.subtract(exponent, info.minexp), info.nmant), site.cast(steps, INDEX)
    )
    largest, sign = code_of(float(info.max)), code_of(-1) - code_of(1)
    has_nan = math.isnan(np.array(code_of(math.nan), _BYTE).view(dtype))
    code = whole.where(
        whole.greater(code, largest),
        largest if saturates or not has_nan else code_of(math.inf),
        code,
    )
    is_signed = real.signbit(x)
    if not code_of(-0.0):
        is_signed = site.math(BOOL).logical_and(is_signed, whole.greater(code, 0))
    return whole.where(
        real.isnan(x), code_of(math.nan), whole.where(is_signed, whole.bitwise_or(code, sign), code)
    )


def _exponent_codes(site: Site, x: Tensor, saturates: bool, round_mode: str) -> Tensor:
    real, whole, nan, bias = site.math(_DOUBLE), site.math(INDEX), 255, 127
    lift = {"down": 0, "up": (1 << _DOUBLE_MANTISSA) - 1, "nearest": 1 << _DOUBLE_MANTISSA - 1}[
        round_mode
    ]
    bits = whole.add(bits_of(site, real.fmin(real.absolute(x), 2.0**200)), lift)
    code = whole.subtract(whole.right_shift(bits, _DOUBLE_MANTISSA), _DOUBLE_BIAS - bias)
    within = whole.clip(code, 0, nan - 1)
    return whole.where(
        real.isnan(x),
        nan,
        within if saturates else whole.where(whole.equal(code, within), code, nan),
    )


def _bit_cast(site: Site, x: Tensor, *, to: int) -> Tensor:
    dtype = dtype_of(to)
    if dtype.itemsize != x.dtype.itemsize or dtype.hasobject:
        raise ValueError(f"{x.dtype} and {dtype} differ in size")
    if isinstance(x, Known) and not x.is_symbolic:
        return Known(x.array.view(dtype))
    held = _BYTE if dtype == BOOL or not has_element(dtype) else dtype
    result = site.add(op.Reinterpret(held), x.codes if type(x) is Coded else x, shape=x.shape)
    return site.cast(result, dtype) if has_element(dtype) else Coded(result, dtype)


LOWERINGS: dict[str, Callable[..., Any]] = {
    "Cast": lambda site, x, *, to, **how: cast(site, x, dtype_of(to), **how),
    "CastLike": lambda site, x, like, **how: cast(site, x, like.dtype, **how),
    "BitCast": _bit_cast,
}
