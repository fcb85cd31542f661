"""Lowerings of ONNX Runtime's own operators: those that its quantizers write."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from matmill.formats.elements import Array, DType
from matmill.frontends.onnx.lowerings import layers, pooling, quantized, quantizing
from matmill.frontends.onnx.site import Site
from matmill.frontends.onnx.tensors import Known, Quantization, Tensor
from matmill.layout.axes import ceil_div
from matmill.typing import Narrowing
from matmill.weights.importers import from_quantized

_FLOAT = np.dtype(np.float32)
#: The `accuracy_level` at which a product may round its input to int8.
_INT8_ACCURACY = 4


def integer_to_float(
    site: Site,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_point: Tensor = None,
    b_point: Tensor = None,
    bias: Tensor = None,
) -> Tensor:
    m = site.math(_FLOAT)
    result = m.multiply(
        quantized.matmul_integer(site, a, b, a_point, b_point), m.multiply(a_scale, b_scale)
    )
    return site.cast(result if bias is None else m.add(result, bias), a_scale.dtype)


def dynamic_matmul(
    site: Site, a: Tensor, b: Tensor, b_scale: Tensor, b_point: Tensor = None, bias: Tensor = None
) -> Tensor:
    codes, scale, point = quantizing.dynamic_quantize(site, a)
    return integer_to_float(site, codes, b, scale, b_scale, point, b_point, bias)


def _gemm(
    site: Site, a: Tensor, a_scale: Tensor, a_point: Tensor,
    b: Tensor, b_scale: Tensor, b_point: Tensor,
    c: Tensor = None, scale: Tensor = None, point: Tensor = None, *,
    alpha: float = 1.0, transA: int = 0, transB: int = 0,
) -> Tensor:  # fmt: skip
    a, b = (
        site.transpose(x, 1, 0) if is_turned else x for x, is_turned in ((a, transA), (b, transB))
    )
    m, sums = site.math(_FLOAT), quantized.matmul_integer(site, a, b, a_point, b_point)
    sums = sums if c is None else site.math(sums.dtype).add(sums, c)
    factor = m.multiply(a_scale, alpha)
    if scale is None:
        return m.multiply(sums, m.multiply(factor, b_scale))
    return quantized.requantized(site, sums, factor, b_scale, scale, point)


def _unpacked(rows: Array, bits: int, count: int) -> Array:
    """The first codes of each row of bytes, lowest bits first."""
    codes = rows[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8((1 << bits) - 1)
    return codes.reshape(len(rows), -1)[:, :count]


def _zero_points(points: Tensor, bits: int, blocks: int, columns: int) -> Array:
    """As (blocks, columns). They are packed codes or floats, or else in the middle of the range."""
    if points is None:
        return np.full((blocks, columns), 1 << bits - 1, np.uint8)
    rows: Array = points.array.reshape(columns, -1)
    return (_unpacked(rows, bits, blocks) if points.dtype == np.uint8 else rows).T


def _matmul_n_bits(
    site: Site, a: Tensor, b: Tensor, scales: Tensor,
    points: Tensor = None, groups: Tensor = None, bias: Tensor = None,
    *, K: int, N: int, block_size: int, bits: int = 4, accuracy_level: int = 0,
) -> Tensor:  # fmt: skip
    given = [x for x in (b, scales, points, groups) if x is not None]
    if bits not in (2, 4, 8) or not all(isinstance(x, Known) for x in given):
        raise NotImplementedError("its weight must be constant, and of 2, 4 or 8 bits")
    packer, count = site.stage.packer, ceil_div(K, block_size)

    def make() -> Any:
        codes = _unpacked(b.array.reshape(N, -1), bits, K).T
        steps, zeros = scales.array.reshape(N, count).T, _zero_points(points, bits, count, N)
        owners = np.arange(len(codes)) // block_size
        is_regular = groups is None or np.array_equal(groups.array[:K], owners)
        if is_regular and zeros.dtype == np.uint8:
            allowed: Narrowing = "int8" if accuracy_level == _INT8_ACCURACY else "exact"
            width, narrowing = max(bits, 4), packer.activations or allowed
            return from_quantized(
                codes, steps, zeros, bits=width, group_size=block_size, activations=narrowing
            )
        owners = owners if is_regular else groups.array[:K]
        return Known((codes - zeros[owners].astype(_FLOAT)) * steps[owners], a.dtype)

    weight = packer.once(b.array, site.node, make)
    return site.product(a, weight if type(weight) is Known else site.stage.held(weight), bias)


def _floats(site: Site, x: Tensor, scale: Tensor, point: Tensor) -> Tensor:
    return quantizing.dequantized(site, Quantization(x, scale, point, 0, 0), _FLOAT)


def _codes(site: Site, x: Tensor, scale: Tensor, point: Tensor, dtype: DType) -> Tensor:
    return quantizing.saturated(
        site, site.math(_FLOAT).divide(x, site.reshape(scale)), point and site.reshape(point), dtype
    )


def _linear(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """An operator of one quantized tensor, from the same of floats."""

    def lower(
        site: Site,
        x: Tensor,
        x_scale: Tensor,
        x_point: Tensor,
        scale: Tensor,
        point: Tensor = None,
        *,
        channels_last: int = 0,
        **attributes: Any,
    ) -> Tensor:
        floats = _floats(site, x, x_scale, x_point)
        if channels_last:
            result = site.moved(function(site, site.moved(floats, -1, 1), **attributes), 1, -1)
        else:
            result = function(site, floats, **attributes)
        return _codes(site, result, scale, point, x.dtype)

    return lower


def _linear_pair(function: str) -> Callable[..., Tensor]:
    def lower(
        site: Site,
        a: Tensor,
        a_scale: Tensor,
        a_point: Tensor,
        b: Tensor,
        b_scale: Tensor,
        b_point: Tensor,
        scale: Tensor,
        point: Tensor = None,
    ) -> Tensor:
        result = site.step(
            function, _FLOAT, _floats(site, a, a_scale, a_point), _floats(site, b, b_scale, b_point)
        )
        return _codes(site, result, scale, point, a.dtype)

    return lower


def _each_requantized(
    site: Site, given: Sequence[Tensor], scale: Tensor, point: Tensor
) -> list[Tensor]:
    """`given` has codes, a scale and a zero point for each."""
    triples = zip(given[::3], given[1::3], given[2::3], strict=True)
    return [_codes(site, _floats(site, *x), scale, point, x[0].dtype) for x in triples]


def _concatenate(site: Site, scale: Tensor, point: Tensor, *given: Tensor, axis: int) -> Tensor:
    return site.concatenate(_each_requantized(site, given, scale, point), axis)


def _where(site: Site, condition: Tensor, *given: Tensor) -> Tensor:
    a, b = _each_requantized(site, given[:-2], *given[-2:])
    return site.math(a.dtype).where(condition, a, b)


_OWN: dict[str, Callable[..., Any]] = {
    "QuantizeLinear": quantizing.quantize,
    "DequantizeLinear": quantizing.dequantize,
    "MatMulIntegerToFloat": integer_to_float,
    "DynamicQuantizeMatMul": dynamic_matmul,
    "MatMulNBits": _matmul_n_bits,
    "QGemm": _gemm,
    "QLinearAdd": _linear_pair("add"),
    "QLinearMul": _linear_pair("multiply"),
    "QLinearConcat": _concatenate,
    "QLinearWhere": _where,
    "QLinearSigmoid": _linear(lambda site, x: site.math(_FLOAT).sigmoid(x)),
    "QLinearLeakyRelu": _linear(lambda site, x, alpha=0.01: site.math(_FLOAT).leaky_relu(x, alpha)),
    "QLinearSoftmax": _linear(
        lambda site, x, opset, axis=-1: layers.along_rows(layers.softmax, site, x, axis, opset)
    ),
    "QLinearAveragePool": _linear(pooling.average_pool),
    "QLinearGlobalAveragePool": _linear(partial(pooling.global_pool, "mean")),
}
LOWERINGS = {f"com.microsoft.{name}": lowering for name, lowering in _OWN.items()}
