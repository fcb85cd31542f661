"""`conv` and `pack_conv`."""

import operator
from collections.abc import Iterable
from typing import Any

from matmill.api.permute import permute
from matmill.api.prepared import Request, run
from matmill.arguments import as_array, check_choice, deferrable
from matmill.formats.catalog import ELEMENT_FORMATS
from matmill.graph.nodes import Graph, Tensor
from matmill.graph.product_types import check_activation
from matmill.lower.convolution import convolve
from matmill.lower.geometry import check_weight
from matmill.weights.pack import pack
from matmill.weights.packed import as_operand
from matmill.weights.packed_conv import PackedConv


def conv(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    activation: str | None = None,
    channels_last: bool = False,
) -> Any:
    """PyTorch's `conv1d` or `conv2d`, by the weight's rank, and then an activation.

    Args:
        x: (batch, channels, *size), or (batch, *size, channels) if `channels_last`. The result
            has the same order. The batch may be left out.
        w: (out, channels / groups, *kernel), or what `pack_conv` returns, which knows its groups.
        bias: One value for each output channel.
        stride, padding, dilation: A number, or one for each axis. Padding is with zeros, and may
            also be "same" or "valid".
        activation: As for `matmul`.
    """
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return convolution(
        x, *_opened(w, bias), activation=activation, channels_last=channels_last, **options
    )


@deferrable
def convolution(x: Any, w: Any, bias: Any, packed_shape: Any, **options: Any) -> Any:
    """`conv`, with a `PackedConv` taken apart."""
    return run(*_request(x, w, bias, packed_shape, **options))[0]


def conv_request(x: Any, w: Any, bias: Any = None, **options: Any) -> Request:
    return _request(x, *_opened(w, bias), **options)


def _opened(w: Any, bias: Any) -> tuple[Any, Any, Any]:
    return (w.matrix, bias, w.shape) if isinstance(w, PackedConv) else (w, bias, None)


def _request(x: Any, w: Any, bias: Any, packed_shape: Any, **options: Any) -> Request:
    w = as_array(w) if packed_shape is None else as_operand(w)
    arguments = as_array(x), w, None if bias is None else as_array(bias)
    return Request(_build, (packed_shape, *conv_options(**options)), arguments)


def conv_options(
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    activation: str | None = None,
    channels_last: bool = False,
) -> tuple[Any, ...]:
    """In the order of `convolve`, and fit for a key."""
    if activation is not None:
        check_activation("conv", activation)
    steps = map(_whole_numbers, (stride, padding, dilation))
    return *steps, operator.index(groups), activation, bool(channels_last)


def _whole_numbers(value: Any) -> Any:
    if type(value) is int or isinstance(value, str):
        return value
    return (
        tuple(map(operator.index, value)) if isinstance(value, Iterable) else operator.index(value)
    )


def _build(graph: Graph, tensors: list[Any], *options: Any) -> list[Tensor]:
    return [convolve(graph, *tensors, *options)]


@deferrable
def pack_conv(w: Any, format: str | None = None, *, groups: int = 1) -> PackedConv:
    """A weight of shape (out, in / groups, *kernel), laid out for `conv` in either channel order.

    `format` is None, "f32", "f16", "bf16" or "int8", as for `pack`.
    """
    check_choice("pack_conv", "format", format, (None, *ELEMENT_FORMATS))
    weight, groups = as_array(w), operator.index(groups)
    check_weight(weight.shape, groups)
    rows = permute(weight, (0, *range(2, weight.ndim), 1))
    return PackedConv(
        weight.shape, pack(rows.reshape(groups, len(weight) // groups, -1).mT, format)
    )
