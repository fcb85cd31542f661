"""Lowerings of products, softmax, norms and the short-time Fourier transform."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from matmill.formats.elements import is_real
from matmill.frontends.onnx.lowerings.arithmetic import power
from matmill.frontends.onnx.lowerings.arranging import flattened
from matmill.frontends.onnx.lowerings.indexing import one_hot
from matmill.frontends.onnx.lowerings.quantized import quantized_product
from matmill.frontends.onnx.lowerings.reducing import best
from matmill.frontends.onnx.site import Site, axis_of, common_type, working_type
from matmill.frontends.onnx.sizes import broadcast_shape
from matmill.frontends.onnx.tensors import Known, Tensor
from matmill.ir import operators as op
from matmill.ir.subscripts import equation_of
from matmill.layout.axes import Shape
from matmill.weights.files.onnx import dtype_of

#: Its matrix of sines and cosines then takes 256 MB.
_LONGEST_FRAME = 8192


def matmul(site: Site, a: Tensor, b: Tensor, bias: Tensor = None, turns_b: bool = False) -> Tensor:
    common_type(a, b, bias)
    if (result := quantized_product(site, a, b, turns_b)) is not None:
        return result if bias is None else site.math(a.dtype).add(result, bias)
    return site.product(a, site.moved(b, -1, -2) if turns_b else b, bias)


def gemm(
    site: Site, a: Tensor, b: Tensor, c: Tensor = None, *,
    alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0,
) -> Tensor:  # fmt: skip
    if b.ndim != 2:
        raise ValueError(f"its second factor has {b.ndim} axes, and not 2")
    a, c = site.moved(a, -1, -2) if transA and a.ndim > 1 else a, c if beta else None
    if alpha == 1 and (c is None or beta == 1):
        return matmul(site, a, b, c, bool(transB))
    m = site.math(working_type(a.dtype) if is_real(a.dtype) else np.float64)
    result = m.multiply(matmul(site, a, b, None, bool(transB)), alpha)
    return site.cast(result if c is None else m.add(result, m.multiply(c, beta)), a.dtype)


def _einsum(site: Site, *xs: Tensor, equation: str) -> Tensor:
    parsed, dtype = equation_of(equation.replace(" ", ""), xs), common_type(*xs)
    lengths: dict[int, Shape] = {}
    for labels, x in zip(parsed.inputs, xs, strict=True):
        for label, length in zip(labels, x.shape, strict=True):
            lengths[label] = broadcast_shape(lengths.get(label, ()), (length,))
    shape = [lengths[label][0] for label in parsed.output]
    return site.add(op.Einsum("einsum", parsed, dtype, True), xs, None, shape=shape)


def softmax(site: Site, x: Tensor, axis: int, is_log: bool = False) -> Tensor:
    return site.add(op.Softmax(axis_of(x, axis), is_log), x, shape=x.shape)


def _hardmax(site: Site, x: Tensor, axis: int) -> Tensor:
    axis = axis_of(x, axis)
    return site.cast(one_hot(site, best(site, x, axis, 1, True)[1], x.shape[axis], axis), x.dtype)


def along_rows(
    function: Callable[..., Tensor], site: Site, x: Tensor, axis: int | None, opset: int
) -> Tensor:
    """Before opset 13, all the axes from `axis` on are one."""
    axis = axis if axis is not None else -1 if opset >= 13 else 1
    if opset >= 13 or axis in (-1, x.ndim - 1):
        return function(site, x, axis)
    return site.reshape(function(site, flattened(site, x, axis=axis), 1), *x.shape)


def _of_rows(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda site, x, *, axis=None: along_rows(function, site, x, axis, site.opset)


def per_channel(site: Site, vector: Tensor, rank: int) -> Tensor:
    return site.index(vector, ..., *[None] * (rank - 1 - vector.ndim))


def _batch_norm(
    site: Site, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *,
    epsilon: float = 1e-5, momentum: float = 0.9, spatial: int = 1, training_mode: int = 0,
) -> Any:  # fmt: skip
    """A scale and a shift for each channel, which the job that makes `x` can apply."""
    m, running = site.wide_math(x), []
    if training_mode:
        axes, wide = [0, *range(2, x.ndim)], site.cast(x, m.dtype)
        own = [site.reduce(function, wide, axes, False) for function in ("mean", "var")]
        for old, new in zip((mean, variance), own, strict=True):
            mixed = m.add(m.multiply(old, momentum), m.multiply(new, 1 - momentum))
            running.append(site.cast(mixed, old.dtype))
        mean, variance = own
    scale = m.divide(weight, m.sqrt(m.add(variance, epsilon)))
    shift = m.subtract(bias, m.multiply(mean, scale))
    scaled = m.multiply(x, per_channel(site, scale, x.ndim))
    return site.cast(m.add(scaled, per_channel(site, shift, x.ndim)), x.dtype), *running


def _group_norm(
    site: Site,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    if site.node.operator == "GroupNormalization" and site.opset < 21:  # They are for each group.
        spread = (num_groups, x.shape[1] // num_groups)
        weight, bias = (
            site.reshape(site.broadcast(site.index(y, ..., None), spread), x.shape[1])
            for y in (weight, bias)
        )
    return site.add(op.GroupNorm(), x, num_groups, weight, bias, epsilon, shape=x.shape)


def _instance_norm(
    site: Site, x: Tensor, weight: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    return _group_norm(site, x, weight, bias, num_groups=x.shape[1], epsilon=epsilon)


def _normalized(
    site: Site, operator: Any, x: Tensor, axis: int, epsilon: float, *factors: Tensor
) -> Tensor:
    """Over all the axes from `axis` on."""
    if axis_of(x, axis) == x.ndim - 1:
        return site.add(operator, x, *factors, epsilon, shape=x.shape)
    rows = flattened(site, x, axis=axis)
    normal = site.add(operator, rows, *[None] * len(factors), epsilon, shape=rows.shape)
    x = site.reshape(normal, *x.shape)
    for function, factor in zip(("multiply", "add"), factors, strict=False):
        x = x if factor is None else site.step(function, x.dtype, x, factor)
    return x


def layer_norm(
    site: Site,
    x: Tensor,
    weight: Tensor,
    bias: Tensor = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    result = site.cast(_normalized(site, op.LayerNorm(), x, axis, epsilon, weight, bias), x.dtype)
    if not (site.wants(1) or site.wants(2)):
        return (result,)
    m, axes = site.math(dtype_of(stash_type)), range(axis_of(x, axis), x.ndim)
    mean, variance = (
        site.reduce(function, site.cast(x, m.dtype), axes) for function in ("mean", "var")
    )
    return result, mean, m.reciprocal(m.sqrt(m.add(variance, epsilon)))


def rms_norm(
    site: Site,
    x: Tensor,
    weight: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    return site.cast(_normalized(site, op.RmsNorm(), x, axis, epsilon, weight), weight.dtype)


def _lp_normalization(site: Site, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    m = site.wide_math(x)
    total = site.reduce("sum", {1: m.absolute, 2: m.square}[p](x), [axis])
    norm = m.sqrt(total) if p == 2 else total
    return site.cast(m.where(m.equal(norm, 0), 0, m.divide(x, norm)), x.dtype)


def _local_response(
    site: Site, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    m, widths = site.wide_math(x), [((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)]
    windows = site.add(op.Windows(1), site.pad(m.square(x), widths), size, shape=(*x.shape, size))
    base = m.add(m.multiply(site.reduce("sum", windows, [-1], False), alpha / size), bias)
    return site.cast(m.multiply(x, power(site, base, Known(-beta))), x.dtype)


def _stft(
    site: Site,
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor = None,
    frame_length: Tensor = None,
    *,
    onesided: int = 1,
) -> Tensor:
    """A product of the frames with the transform's matrix."""
    (step,), lengths = site.constants(frame_step, frame_length)
    length, m = lengths[0] if lengths else int(window.shape[0]), site.wide_math(signal)
    if not 0 < length <= _LONGEST_FRAME or step < 1:
        raise NotImplementedError(f"its frames must have 1 to {_LONGEST_FRAME} samples, and a step")
    parts = site.moved(signal, 2, 0) if signal.ndim == 3 else site.index(signal, None)
    count, bins = (parts.shape[2] - length) // step + 1, length // 2 + 1 if onesided else length
    frames = site.add(op.Windows(2, step), parts, length, shape=(*parts.shape[:2], count, length))
    frames = site.cast(frames, m.dtype) if window is None else m.multiply(frames, window)
    angles = 2 * np.pi / length * (np.outer(np.arange(length), np.arange(bins)) % length)
    cos, sin, result = np.cos(angles), np.sin(angles), None
    for part, columns in enumerate([(cos, -sin), (sin, cos)][: int(parts.shape[0])]):
        matrix = Known(np.stack(columns, -1).reshape(length, -1), m.dtype)
        result = site.product(site.index(frames, part), matrix, result)
    return site.cast(site.reshape(result, parts.shape[1], count, bins, 2), signal.dtype)


LOWERINGS: dict[str, Callable[..., Any]] = {
    "MatMul": lambda site, a, b: matmul(site, a, b),
    "Gemm": gemm,
    "Einsum": _einsum,
    "Softmax": _of_rows(softmax),
    "LogSoftmax": _of_rows(partial(softmax, is_log=True)),
    "Hardmax": _of_rows(_hardmax),
    "LRN": _local_response,
    "LpNormalization": _lp_normalization,
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": _instance_norm,
    "GroupNormalization": _group_norm,
    "LayerNormalization": layer_norm,
    "RMSNormalization": rms_norm,
    "SimplifiedLayerNormalization": rms_norm,
    "STFT": _stft,
}
