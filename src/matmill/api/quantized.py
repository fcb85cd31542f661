"""Fixed-point arithmetic, and the quantized product of ONNX."""

from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from matmill.api.activations import add_function, apply
from matmill.api.matmul import matmul_request, tensors_of
from matmill.arguments import as_array, as_output, check_choice, deferrable
from matmill.compiler.builder import Builder
from matmill.compiler.ops import products
from matmill.expr.rounding import ROUNDINGS
from matmill.formats.elements import Array, DType, is_real
from matmill.ir import operators as op
from matmill.ir.graph import Value
from matmill.ir.product_types import are_bytes, as_zero_point, check_kind
from matmill.layout.axes import Shape
from matmill.program.calls import run
from matmill.typing import ArrayLike, Rounding
from matmill.weights.packed import Packed, as_operand

_INT32 = np.dtype(np.int32)


def saturate(x: ArrayLike, dtype: DTypeLike) -> Array:
    """The nearest values of an integer type. Floats round ties to even, and NaN becomes 0."""
    target = np.dtype(dtype)
    if target.kind not in "iu":
        raise TypeError(f"saturate: dtype is {target}, but must be an integer type")
    return apply("saturate", target, x)


@deferrable
def rescale(
    x: ArrayLike, multiplier: ArrayLike, shift: ArrayLike, rounding: Rounding = "even"
) -> Array:
    """round(x * multiplier / 2**(31 + shift)) in exact integer arithmetic, saturated to int32.

    Args:
        x: Integers.
        multiplier, shift: Integers in the range of int32, which broadcast against `x`.
        rounding: A tie goes to "even", "odd", "zero", "away", "up" or "down". "gemmlowp" is
            TensorFlow Lite's double rounding.
    """
    check_choice("rescale", "rounding", rounding, ROUNDINGS)
    x = _as_integers("x", x)
    factors = _as_int32("multiplier", multiplier), _as_int32("shift", shift)
    return apply("rescale", _INT32, x, *factors, detail=rounding)


@deferrable
def fixed_point(scale: ArrayLike) -> tuple[Array, Array]:
    """The int32 multiplier and shift with which `rescale` multiplies by `scale`, to 31 bits."""
    real = as_array(scale).astype(np.float64)
    if not np.isfinite(real).all():
        raise ValueError("fixed_point: scale has a NaN or an infinity")
    fraction, exponent = np.frexp(real)
    multiplier = np.rint(fraction * 2.0**31)
    carries = multiplier == 2.0**31
    return (multiplier / (1 + carries)).astype(_INT32), (-exponent - carries).astype(_INT32)


@deferrable
def qmatmul(
    a: ArrayLike | Packed,
    a_scale: ArrayLike,
    a_zero_point: ArrayLike | None,
    b: ArrayLike | Packed,
    b_scale: ArrayLike,
    b_zero_point: ArrayLike | None,
    out_scale: ArrayLike,
    out_zero_point: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    out: ArrayLike | None = None,
) -> Array:
    """ONNX's QLinearMatMul, for 8-bit `a` and `b`.

    The int32 sums, plus the int32 `bias`, are multiplied in float64 by
    `a_scale * b_scale / out_scale` and rounded, ties to even. Then `out_zero_point` is added and
    the result saturated. Its type is that of `out`, else of `out_zero_point`, or `a`'s if that is
    a Python integer. Scales are shaped like the zero points of `matmul`.
    """
    a, b = as_operand(a), as_operand(b)
    factors = tensors_of((a, b))
    if not are_bytes(*factors):
        raise TypeError(f"qmatmul: a and b must be int8 or uint8, not {a.dtype} and {b.dtype}")
    frame = products.product_frame("qmatmul", *factors)
    typed = as_array(out_zero_point).dtype if hasattr(out_zero_point, "dtype") else a.dtype
    dtype = typed if out is None else as_output("qmatmul", out).dtype
    if dtype.kind not in "iu":
        raise TypeError(f"qmatmul: the result must be of integers, not of {dtype}")
    a_scale, b_scale = _as_scale("a_scale", a_scale), _as_scale("b_scale", b_scale)
    a_scale = a_scale[:, None] if a_scale.ndim == 1 else a_scale
    out_scale = _as_scale("out_scale", out_scale)
    point = as_zero_point("out_zero_point", out_zero_point, dtype)
    if out_scale.size != 1 or point.size != 1 or not out_scale.all():
        raise ValueError("qmatmul: out_scale and out_zero_point must be scalars, the scale not 0")
    products.check_extras(frame, {"a_scale": a_scale.shape, "b_scale": b_scale.shape})
    lacking = (-2,) * frame.lacks_rows + (-1,) * frame.lacks_columns
    scales = [_without(scale, lacking) for scale in (a_scale, b_scale, out_scale.reshape(()))]
    if a_scale.size == 1 or b_scale.size == 1:
        scales = [np.asarray(scales[0] * scales[1] / scales[2])]
    product = matmul_request(a, b, out, None, bias, None, a_zero_point, b_zero_point)
    if bias is not None:
        check_kind("matmul", "bias", product.arguments[3].dtype, "the result", _INT32)
    offset = point.reshape(()).astype(np.float64)
    (result,) = run(_requantize, (dtype,), (*product.arguments, offset, *scales))
    return cast(Array, result if out is None else out)


def _requantize(ir: Builder, values: list[Any], dtype: DType) -> list[Value]:
    a, b, out, bias, a_zero, b_zero, out_zero, factor, *scales = values
    sums = ir.add(op.MatMul(_INT32), a, b, None, bias, a_zero, b_zero)
    if scales:
        factor = ir.ufunc(np.divide, ir.ufunc(np.multiply, factor, scales[0]), scales[1])
    shifted = ir.ufunc(np.add, ir.ufunc(np.rint, ir.ufunc(np.multiply, sums, factor)), out_zero)
    result = add_function(ir, "saturate", dtype, shifted)
    if out is None:
        return [result]
    if out.shape != result.shape:
        raise ValueError(f"qmatmul: out has shape {out.shape}, but the result {result.shape}")
    ir.add_any(op.Store(), out, result)
    return [out]


def _as_scale(name: str, value: Any) -> Array:
    scale = as_array(value)
    if not is_real(scale.dtype) and scale.dtype.kind not in "iu":
        raise TypeError(f"qmatmul: {name} must be real numbers, not {scale.dtype}")
    if not np.isfinite(scale).all():
        raise ValueError(f"qmatmul: {name} has a NaN or an infinity")
    return scale.astype(np.float64)


def _without(scale: Array, lacking: Shape) -> Array:
    """A scale for the axes (..., m, n), as one for a result that lacks some of them."""
    return np.atleast_2d(scale).squeeze(lacking) if lacking else scale


def _as_integers(name: str, value: Any) -> Array:
    array = as_array(value)
    if array.dtype.kind not in "iu":
        raise TypeError(f"rescale: {name} must be integers of at most 64 bits, not {array.dtype}")
    return array


def _as_int32(name: str, value: Any) -> Array:
    array = _as_integers(name, value)
    narrow = array.astype(_INT32, copy=False)
    if narrow is not array and (narrow != array).any():
        raise ValueError(f"rescale: {name} has {array[narrow != array][0]}, outside int32's range")
    return narrow
