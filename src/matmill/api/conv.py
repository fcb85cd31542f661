"""`conv` and `pack_conv`."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from matmill.api.permute import permute
from matmill.arguments import as_array, check_choice, deferrable
from matmill.compiler.builder import Builder
from matmill.compiler.ops.convolution import check_weight
from matmill.formats.catalog import ACTIVATIONS, ELEMENT_FORMATS
from matmill.formats.elements import Array
from matmill.ir import operators as op
from matmill.ir.graph import Value
from matmill.ir.product_types import check_activation
from matmill.program.calls import run
from matmill.typing import Activation, Algorithm, ArrayLike, ElementFormat, Narrowing
from matmill.weights.pack import pack
from matmill.weights.packed import as_operand
from matmill.weights.packed_conv import ALGORITHMS, PackedConv, parts


def conv(
    x: ArrayLike,
    w: ArrayLike | PackedConv,
    bias: ArrayLike | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | Literal["same", "valid"] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    activation: Activation | None = None,
    channels_last: bool = False,
    dtype: DTypeLike | None = None,
) -> Array:
    """PyTorch's `conv1d`, `conv2d` or `conv3d`, by the weight's rank, and then an activation.

    Args:
        x: (batch, channels, *size), or (batch, *size, channels) if `channels_last`. The result
            has the same order. The batch may be left out.
        w: (out, channels / groups, *kernel), or what `pack_conv` returns, which knows its groups.
        bias: One value for each output channel.
        stride, padding, dilation: A number, or one for each axis. Padding is with zeros, and may
            also be "same" or "valid".
        activation, dtype: As for `matmul` with a packed operand, so 8-bit integers give int32.
    """
    options = stride, padding, dilation, groups, activation, channels_last, dtype
    if not isinstance(w, PackedConv):
        return convolution(options, x, bias, None, w)
    packing = w.shape, w.algorithm
    return convolution(options, x, bias, packing, *parts(w))


@deferrable
def convolution(options: Any, x: Any, bias: Any, packing: Any, w: Any, *derived: Any) -> Array:
    """`conv`, with a `PackedConv` taken apart."""
    w = as_array(w) if packing is None else as_operand(w)
    arguments = as_array(x), None if bias is None else as_array(bias), w, *derived
    result: Array = run(_build, (packing, *conv_options(*options)), arguments)[0]
    return result


def conv_options(*options: Any) -> tuple[Any, ...]:
    """The keyword arguments of `conv`, in order, checked and hashable."""
    stride, padding, dilation, groups, activation, channels_last, dtype = options
    if activation is not None:
        check_activation("conv", activation)
    if not (type(stride) is type(padding) is type(dilation) is int):
        stride, padding, dilation = map(_whole_numbers, (stride, padding, dilation))
    asked = () if dtype is None else (np.dtype(dtype),)  # To NumPy, float64 equals None.
    rest = operator.index(groups), activation, bool(channels_last), *asked
    return stride, padding, dilation, *rest


def _whole_numbers(value: Any) -> Any:
    if type(value) is int or isinstance(value, str):
        return value
    is_many = isinstance(value, Iterable)
    return tuple(map(operator.index, value)) if is_many else operator.index(value)


def _build(ir: Builder, values: list[Any], packing: Any, *options: Any) -> list[Value]:
    x, bias, *weights = values
    return [ir.add(op.Conv(packing, *options), x, tuple(weights), bias)]


@deferrable
def pack_conv(
    w: ArrayLike,
    format: ElementFormat | None = None,
    *,
    groups: int = 1,
    algorithm: Algorithm = "direct",
    activations: Narrowing | None = None,
) -> PackedConv:
    """A weight of shape (out, in / groups, *kernel), laid out for `conv` in either channel order.

    Args:
        format: None, "f32", "f16", "bf16" or "int8", as for `pack`.
        algorithm: "winograd" takes that method wherever it applies: to floats and 3 x 3 taps, at a
            stride and a dilation of 1. "auto" takes it where it is the faster, and "direct" never.
        activations: How far x may be narrowed, as for `pack`.
    """
    check_choice("pack_conv", "format", format, (None, *ELEMENT_FORMATS))
    check_choice("pack_conv", "algorithm", algorithm, ALGORITHMS)
    check_choice("pack_conv", "activations", activations, (None, *ACTIVATIONS))
    weight, groups = as_array(w), operator.index(groups)
    check_weight(weight.shape, groups)
    if weight.dtype.kind == "c":
        raise TypeError(f"pack_conv: cannot pack an array of {weight.dtype}")
    rows = permute(weight, (0, *range(2, weight.ndim), 1))
    matrices = rows.reshape(groups, len(weight) // groups, math.prod(weight.shape[1:])).mT
    return PackedConv(weight.shape, pack(matrices, format, activations=activations), algorithm)
