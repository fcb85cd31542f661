"""Lowerings of convolutions, of floats and of integers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from matmill.formats.elements import DType
from matmill.frontends.onnx.lowerings import quantized
from matmill.frontends.onnx.lowerings.layers import per_channel
from matmill.frontends.onnx.lowerings.quantizing import is_zero
from matmill.frontends.onnx.lowerings.windows import extents, first_share
from matmill.frontends.onnx.site import Site, check_shape, common_type
from matmill.frontends.onnx.tensors import Known, Tensor
from matmill.ir import operators as op
from matmill.layout.extent import Extent
from matmill.weights.packed_conv import parts

_SUMS = np.dtype(np.int32)
#: The bytes that one lane of a dot multiplies.
_DOT_DEPTH = 4


def _extents(x: Tensor, w: Tensor, kernel_shape: Sequence[int] = (), **steps: Any) -> list[Extent]:
    kernel = tuple(map(int, w.shape[2:]))
    if kernel_shape and tuple(kernel_shape) != kernel:
        raise ValueError(f"its kernel_shape is {kernel_shape}, but its weight's {kernel}")
    return extents(x, kernel, **steps)


def _convolved(
    site: Site,
    x: Tensor,
    w: Tensor,
    bias: Tensor,
    axes: Sequence[Extent],
    groups: int,
    dtype: DType,
) -> Tensor:
    packing, weights = None, tuple[Tensor, ...]([w])
    if isinstance(w, Known) and w.size and (packed := site.stage.packer.filter(w.array, groups)):
        packing = (packed.shape, packed.algorithm)
        weights = tuple(y and site.stage.held(y) for y in parts(packed))
    _, _, strides, dilations, *pads = zip(*axes, strict=True)
    site.ir.add_any(op.FreeLayouts())
    conv = op.Conv(packing, strides, tuple(zip(*pads, strict=True)), dilations, groups, dtype=dtype)
    return site.add(
        conv, x, weights, bias, shape=(x.shape[0], w.shape[0], *(y.outputs for y in axes))
    )


def conv(
    site: Site, x: Tensor, w: Tensor, bias: Tensor = None, *, group: int = 1, **steps: Any
) -> Tensor:
    dtype = common_type(x, w, bias)
    if not (pair := quantized.integer_factors(site, x, w, 0)):
        return _convolved(site, x, w, bias, _extents(x, w, **steps), group, dtype)
    (a, b), m = pair, site.math(dtype)
    sums = conv_integer(site, a.codes, b.codes, a.zero_point, b.zero_point, group=group, **steps)
    return quantized.scaled_sums(site, sums, b, m.multiply(a.scale, b.scale), bias)


def conv_integer(
    site: Site, x: Tensor, w: Tensor, x_point: Tensor = None, w_point: Tensor = None, *,
    group: int = 1, **steps: Any,
) -> Tensor:  # fmt: skip
    """The kernels multiply the codes. What the zero points add to those sums is then taken off."""
    m, axes = site.math(_SUMS), _extents(x, w, **steps)
    w, w_point = quantized.signed(site, w, w_point)
    x_point = None if is_zero(x_point) else site.reshape(x_point)
    widths = [(0, 0)] * len(axes)
    if x_point is not None:  # The kernels would pad with the code 0.
        widths = [(y.before, y.after) for y in axes]
        axes = [y._replace(length=y.length + y.before + y.after, before=0, after=0) for y in axes]
    filled = _in_whole_dots(site, w) if group == 1 else w
    x = site.pad(x, [(0, filled.shape[1] - w.shape[1]), *widths], x_point or 0)
    sums = _convolved(site, x, filled, None, axes, group, _SUMS)
    if not is_zero(w_point):
        ones = np.zeros((group, *map(int, filled.shape[1:])), np.int8)
        ones[:, : int(w.shape[1])] = 1
        totals = _convolved(site, x, Known(ones), None, axes, group, _SUMS)
        owners = Known(np.arange(int(w.shape[0])) * group // int(w.shape[0]))
        totals = totals if group in (1, w.shape[0]) else site.take(totals, owners, 1)
        sums = m.subtract(sums, m.multiply(totals, per_channel(site, w_point, x.ndim)))
    if x_point is None:
        return sums
    centred = m.subtract(w, 0 if w_point is None else per_channel(site, w_point, w.ndim + 1))
    weights = site.reduce("sum", centred, range(1, w.ndim), False)
    return m.subtract(sums, per_channel(site, m.multiply(weights, x_point), x.ndim))


def _in_whole_dots(site: Site, w: Tensor) -> Tensor:
    """With more input channels, of zeros. Single products of bytes take four times as long."""
    if not (isinstance(w, Known) and w.shape[1] > 1 and (more := -w.shape[1] % _DOT_DEPTH)):
        return w
    widths = [(0, 0), (0, more), *[(0, 0)] * (w.ndim - 2)]
    return Known(site.stage.packer.once(w.array, "filled", partial(np.pad, w.array, widths)))


def _linear_conv(
    site: Site, x: Tensor, x_scale: Tensor, x_point: Tensor,
    w: Tensor, w_scale: Tensor, w_point: Tensor,
    scale: Tensor, point: Tensor, bias: Tensor = None, **steps: Any,
) -> Tensor:  # fmt: skip
    sums = conv_integer(site, x, w, x_point, w_point, **steps)
    sums = sums if bias is None else site.math(_SUMS).add(sums, per_channel(site, bias, x.ndim))
    factors = site.reshape(x_scale), per_channel(site, w_scale, x.ndim)
    return quantized.requantized(site, sums, *factors, scale, point)


def _conv_transpose(
    site: Site, x: Tensor, w: Tensor, bias: Tensor = None, *,
    auto_pad: str = "NOTSET", group: int = 1,
    output_padding: Sequence[int] = (), output_shape: Sequence[int] = (), **steps: Any,
) -> Tensor:  # fmt: skip
    axes, dtype = _extents(x, w, **steps), common_type(x, w, bias)
    extras = output_padding or [0] * len(axes)
    wanted: Sequence[Any] = output_shape[-len(axes) :] or (None,) * len(axes)
    if group < 1 or min(extras) < 0 or x.shape[1] != w.shape[0]:
        raise ValueError("its weight, groups or output_padding do not suit its input")
    cuts, lengths, wholes = [], [], []
    for axis, extra, length in zip(axes, extras, wanted, strict=True):
        whole, before = (axis.length - 1) * axis.stride + axis.reach, axis.before
        if length is None and not auto_pad.startswith("SAME"):
            length = whole + extra - before - axis.after
        else:
            length = axis.length * axis.stride if length is None else length
            total = max(int(whole + extra - length), 0)
            before = first_share(total, "SAME_UPPER" if auto_pad == "SAME_UPPER" else "SAME_LOWER")
        cuts.append(before)
        lengths.append(length)
        wholes.append(whole - 2 * before)
    mores = tuple(
        max(int(length - whole), 0) for length, whole in zip(lengths, wholes, strict=True)
    )
    _, _, strides, dilations, *_ = zip(*axes, strict=True)
    shape = (
        x.shape[0],
        w.shape[1] * group,
        *(whole + more for whole, more in zip(wholes, mores, strict=True)),
    )
    check_shape(shape)
    site.ir.add_any(op.FreeLayouts())
    result = site.add(
        op.ConvTranspose(strides, tuple(cuts), dilations, mores, group), x, w, bias, shape=shape
    )
    return site.cast(site.index(result, ..., *map(slice, lengths)), dtype)


LOWERINGS: dict[str, Callable[..., Any]] = {
    "Conv": conv,
    "ConvTranspose": _conv_transpose,
    "ConvInteger": conv_integer,
    "QLinearConv": _linear_conv,
}
