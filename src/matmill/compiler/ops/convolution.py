"""Convolution: its shapes, a node for its sums, and element-wise nodes for the rest."""

import math
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from matmill.compiler.buffers import BufferGraph, Tensor
from matmill.compiler.jobs.actions import Spec
from matmill.compiler.jobs.product import sums_type
from matmill.compiler.ops import elementwise, filters, narrowing, stores
from matmill.compiler.orders import channels_last_strides
from matmill.cpu.conv.planner import LONGEST_PATCH
from matmill.cpu.conv.problem import ConvMethod
from matmill.formats.elements import DTYPES, DType, arithmetic, element_of, is_number, is_real
from matmill.formats.header import Header
from matmill.ir.operators import Conv
from matmill.ir.product_types import are_bytes, are_integers, result_dtype
from matmill.jit.types import bf16, f32
from matmill.layout.axes import Shape
from matmill.layout.extent import Extent
from matmill.layout.sizes import same, same_shapes
from matmill.targets import selection

_LARGEST_OPTION = 1 << 31
_RANKS = (1, 2, 3)
#: So many outputs of a group fill half a vector, and are quicker to make side by side.
FEWEST_LAST = 8


def check_weight(shape: Shape, groups: int) -> None:
    if len(shape) - 2 not in _RANKS or 0 in (shape[0], *shape[2:]):
        raise ValueError(f"conv: w has shape {shape}, but must be (out, in / groups, *kernel)")
    if groups < 1 or shape[0] % groups:
        raise ValueError(f"conv: groups is {groups}, but must divide w's {shape[0]} outputs")


def extents(
    lengths: Shape, kernel: Shape, stride: Any, padding: Any, dilation: Any
) -> tuple[Extent, ...]:
    """The `Extent` of each axis of the kernel."""
    rank = len(kernel)
    return _extents(
        lengths,
        kernel,
        _per_axis("stride", stride, rank, 1),
        padding if isinstance(padding, str) else _pairs(padding, rank),
        _per_axis("dilation", dilation, rank, 1),
    )


def _extents(
    lengths: Shape, kernel: Shape, strides: Shape, padding: Any, dilations: Shape
) -> tuple[Extent, ...]:
    if not isinstance(padding, str):
        pads = padding
    elif padding == "valid" or (padding == "same" and set(strides) == {1}):
        totals = [(n - 1) * d * (padding == "same") for n, d in zip(kernel, dilations, strict=True)]
        pads = [(total // 2, total - total // 2) for total in totals]
    else:
        raise ValueError(f"conv: padding is {padding!r}, but may be 'valid', or 'same' at stride 1")
    axes = zip(lengths, kernel, strides, dilations, *zip(*pads, strict=True), strict=True)
    result = tuple(map(Extent._make, axes))
    if any(extent.outputs < 1 for extent in result):
        reach = tuple(extent.reach for extent in result)
        raise ValueError(
            f"conv: the kernel spreads over {reach}, more than the padded input {lengths}"
        )
    return result


def _pairs(padding: Any, rank: int) -> Any:
    if type(padding) is tuple and tuple in map(type, padding):
        return padding
    return [(amount, amount) for amount in _per_axis("padding", padding, rank, 0)]


def _per_axis(name: str, value: Any, rank: int, least: int) -> Shape:
    if type(value) is int and least <= value < _LARGEST_OPTION:
        return (value,) * rank
    values = tuple(map(operator.index, value if isinstance(value, Iterable) else [value]))
    if len(values) not in (1, rank) or not all(least <= v < _LARGEST_OPTION for v in values):
        raise ValueError(
            f"conv: {name} is {value!r}, but must be 1 or {rank} numbers from {least} up"
        )
    return values * (rank // len(values))


class ConvWeight(NamedTuple):
    """An array, or else the matrices of a `PackedConv`."""

    values: Tensor
    arranged: Tensor | None = None
    transformed: Tensor | None = None


class ConvolutionOptions(NamedTuple):
    """The detail of a "convolution" node."""

    extents: tuple[Extent, ...]
    channel_axis: int
    method: ConvMethod


def convolve(graph: BufferGraph, x: Tensor, weights: Any, bias: Any, **attributes: Any) -> Tensor:
    """`matmill.conv`. Only the batch and the image may be symbolic."""
    packing, *steps, groups, activation, channels_last, dtype = Conv(**attributes)
    w = weights[0]._replace(shape=tuple(map(int, weights[0].shape)))
    weight = ConvWeight(w, *weights[1:])
    if packing is None:
        check_weight(w.shape, groups)
        if not is_number(w.dtype):
            raise TypeError(f"conv: w is of {w.dtype}, but must be of real numbers")
    elif groups not in (1, w.shape[0]):
        raise ValueError(f"conv: groups is {groups}, but w was packed with {w.shape[0]}")
    shape, groups = (packing[0], w.shape[0]) if packing else (w.shape, groups)
    outputs, channels, *kernel = shape
    if x.ndim - len(kernel) not in (1, 2):
        raise ValueError(f"conv: x has shape {x.shape}, which does not suit a w of {shape}")
    if not is_number(x.dtype):
        raise TypeError(f"conv: x is of {x.dtype}, but must be of real numbers")
    batch = x.shape[: x.ndim - len(kernel) - 1]
    axis = x.ndim - 1 if channels_last else len(batch)
    if not same(x.shape[axis], channels * groups):
        raise ValueError(f"conv: x has {x.shape[axis]} channels, but w is for {channels * groups}")
    lengths = (*x.shape[len(batch) : axis], *x.shape[axis + 1 :])
    sliding = (*map(Extent, batch), *extents(lengths, tuple(kernel), *steps))
    if bias is not None and not same_shapes(bias.shape, (outputs,)):
        raise ValueError(f"conv: bias has shape {bias.shape}, but must have {(outputs,)}")

    dtype = result_dtype(x, w, _wanted_dtype(x, w, dtype), bias, activation, False)
    patch = Spec((math.prod(shape[1:]),), (), x.dtype)
    sums = sums_type(patch, w, dtype, False)
    plain = filters.plain_method(shape, groups, sums, selection.current())
    insists = packing is not None and packing[1] == "winograd"
    options = ConvolutionOptions(
        sliding, axis, plain._replace(insists=insists, of_bytes=are_bytes(x, w))
    )
    call = _Call(graph, options, DTYPES[arithmetic(element_of(dtype))])
    result = call.sums(x, weight, shape)
    if bias is not None:
        result = call.apply("add", result, call.per_channel(bias))
    result = call.apply(activation, result) if activation else result
    return result if result.dtype == dtype else elementwise.cast(graph, result, dtype)


def _wanted_dtype(x: Tensor, w: Tensor, asked: DType | None) -> DType | None:
    if asked is None:
        return np.dtype(np.int32) if are_bytes(x, w) else None
    if not (is_number(asked) and (is_real(asked) or are_integers(x, w))):
        raise TypeError(f"conv: dtype is {asked}, which cannot hold sums of {x.dtype} by {w.dtype}")
    return asked.newbyteorder("=")


class _Call:
    def __init__(self, graph: BufferGraph, options: ConvolutionOptions, dtype: DType) -> None:
        self.graph, self.options, self.dtype = graph, options, dtype
        method, axis = options.method, options.channel_axis
        pixels = [extent.outputs for extent in options.extents]
        self.shape = (*pixels[:axis], method.groups * method.outputs, *pixels[axis:])

    def sums(self, x: Tensor, weight: ConvWeight, shape: Shape) -> Tensor:
        if not x.size:
            return stores.full(self.graph, self.shape, 0, self.dtype)
        w, target, plain = weight.values, selection.current(), self.options.method
        method, is_short = None, math.prod(shape[1:]) <= LONGEST_PATCH
        element = element_of(x.dtype)
        if is_short and plain.sums == f32 and self._narrows(w.header):
            x, element = narrowing.in_bfloat16(self.graph, x), bf16
        for candidate in filter(None, (weight.values, weight.arranged)) if is_short else ():
            if found := filters.method_as_packed(candidate.header, shape, element, plain, target):
                w, method = candidate, found
        if method:
            inputs = x, w, *self._for_winograd(weight.transformed)
            sums = self._node(inputs, self.options._replace(method=method))
        else:
            values = filters.taps_first(self.graph, w, shape, plain.sums)
            sums = self._from_copy(x, values, self.options.extents)
        scales = filters.scales_of(w)
        return sums if scales is None else self.apply("multiply", sums, self.per_channel(scales))

    def apply(self, operation: str, *operands: Tensor) -> Tensor:
        return elementwise.step(self.graph, operation, self.dtype, *operands)

    def per_channel(self, vector: Tensor) -> Tensor:
        after = len(self.shape) - 1 - self.options.channel_axis
        return vector.view((*vector.shape, *[1] * after), (*vector.strides, *[0] * after))

    def _narrows(self, weight: Header | None) -> bool:
        method = self.options.method
        if not method.is_depthwise:
            return filters.takes_pairs(weight, method)
        # It has no dot, and gains only where the layer before stores half as much.
        is_allowed = weight is not None and weight.activations == "bf16"
        return is_allowed and self.graph.has_free_layouts and narrowing.has_bfloat16_dot()

    def _for_winograd(self, transformed: Tensor | None) -> list[Tensor]:
        """The transformed weight, if there is one for the type that is summed."""
        if transformed and transformed.header:
            return [transformed] * (transformed.header.layout == self.options.method.layout)
        return []

    def _from_copy(self, x: Tensor, w: Tensor, sliding: tuple[Extent, ...]) -> Tensor:
        """`w` has its taps first. Patches that are too long are summed in halves."""
        if math.prod(w.shape[1:]) > LONGEST_PATCH:
            return self.apply("add", *self._halves(x, w, sliding))
        plain, types = self.options.method, (element_of(x.dtype), element_of(w.dtype))
        method = filters.method_for_copy(*types, plain, selection.current())
        method = method._replace(channels=w.shape[-1])
        options = self.options._replace(extents=sliding, method=method)
        return self._node((x, filters.in_panels(self.graph, w, method)), options)

    def _halves(self, x: Tensor, w: Tensor, sliding: tuple[Extent, ...]) -> list[Tensor]:
        axis = max(range(1, w.ndim), key=w.shape.__getitem__)
        length, halves = w.shape[axis], []
        for first, count in ((0, length // 2), (length // 2, length - length // 2)):
            part, own = x, list(sliding)
            if axis < w.ndim - 1:
                own[axis + 1 - w.ndim] = sliding[axis + 1 - w.ndim].with_taps(first, count)
            else:
                part = self._some_channels(x, first, count)
            halves.append(self._from_copy(part, stores.narrowed(w, axis, first, count), tuple(own)))
        return halves

    def _some_channels(self, x: Tensor, first: int, count: int) -> Tensor:
        """A slice of the channels of each group."""
        axis, groups = self.options.channel_axis, self.options.method.groups
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        grouped = stores.reshape(self.graph, x, (*before, groups, -1, *after))
        some = stores.narrowed(grouped, axis + 1, first, count)
        return stores.reshape(self.graph, some, (*before, -1, *after))

    def _node(self, inputs: tuple[Tensor, ...], options: ConvolutionOptions) -> Tensor:
        working = arithmetic(element_of(self.dtype))
        shape, dtype, strides = self.shape, self.dtype, None
        if self.graph.has_free_layouts and options.method.lines >= FEWEST_LAST:
            strides = channels_last_strides(shape, dtype.itemsize, options.channel_axis)
        return self.graph.add("convolution", inputs, shape, dtype, strides, options, working)
