"""Finds a way to read a convolution's weight in place, or else repacks it."""

import math

import numpy as np

from matmill.compiler.buffers import BufferGraph, Tensor
from matmill.compiler.ops import stores
from matmill.compiler.ops.narrowing import takes_bfloat16
from matmill.compiler.ops.views import transposed
from matmill.cpu.conv.problem import ConvMethod
from matmill.formats.elements import DTYPES
from matmill.formats.header import Header
from matmill.formats.panels import Panels
from matmill.jit.types import Type, f32, i8, i32
from matmill.layout.axes import Shape, compact_strides
from matmill.targets.target import MULTIPLY_ADD, Target

_BYTE = np.dtype(np.uint8)
#: With fewer channels, rounding each pixel to int8 costs more than its dot saves.
_FEWEST_QUANTIZED = 16


def plain_method(shape: Shape, groups: int, sums: Type, target: Target) -> ConvMethod:
    """The method for weights that are converted to the accumulator's type. Every form takes it."""
    layout = Panels(sums, target.lanes(sums) * target.panel_vectors)
    return ConvMethod(groups, shape[1], shape[0] // groups, layout, MULTIPLY_ADD[sums])


def takes_pairs(weight: Header | None, plain: ConvMethod) -> bool:
    """Whether x is rounded for the bfloat16 dot."""
    return takes_bfloat16(weight) and plain.channels > 1 and not plain.is_narrow


def method_as_packed(
    header: Header | None, shape: Shape, x: Type, plain: ConvMethod, target: Target
) -> ConvMethod | None:
    """The method that reads those panels where they lie, if there is one.

    Each tap of the weight, which has that `shape`, must start a step.
    """
    if not (header and isinstance(header.layout, Panels) and header.shape[-1] == plain.lines):
        return None
    layout, sums = header.layout, plain.sums
    depth = math.prod(shape[2:]) * plain._replace(layout=layout).tap_depth
    if layout.width != plain.layout.width or header.shape[-2] != depth:
        return None
    if plain.is_narrow or plain.is_depthwise:  # Those forms do not widen the weights.
        return plain if layout == plain.layout else None
    dot = target.dot(x, layout.element, sums, matrix=False)
    quantizes = header.format == header.activations == "int8" and sums == f32
    quantizes &= plain.channels >= _FEWEST_QUANTIZED and layout.step_depth > 1
    if quantizes:
        dot = target.code_dot(8)
        if layout.step_depth != dot.depth:
            dot = target.dot(i8, i8, i32, matrix=False)
    if layout.step_depth % dot.depth or layout.step_depth > max(dot.depth, target.lanes(sums)):
        return None
    return plain._replace(layout=layout, dot=dot, quantizes=quantizes)


def method_for_copy(x: Type, w: Type, plain: ConvMethod, target: Target) -> ConvMethod:
    dot = target.dot(x, w, plain.sums, matrix=False)
    if plain.is_narrow or plain.is_depthwise or plain.channels % dot.depth:
        return plain
    return plain._replace(layout=Panels(dot.rhs, plain.layout.width, dot.depth), dot=dot)


def taps_first(graph: BufferGraph, w: Tensor, shape: Shape, sums: Type) -> Tensor:
    """The weight as (out, *kernel, in / groups). If it has scales, these are its codes."""
    if not w.header:
        return transposed(w, (0, *range(2, w.ndim), 1))
    header = Header(w.shape, Panels(sums, 1), None, w.header.side, "exact")
    memory = graph.add("pack", (w,), (header.nbytes,), _BYTE, detail=header)
    lengths = (shape[0], *shape[2:], shape[1])
    rows = Tensor(memory.node, (), (), DTYPES[sums], header.data_offset)
    return rows.view(lengths, compact_strides(lengths, sums.size))


def in_panels(graph: BufferGraph, w: Tensor, method: ConvMethod) -> Tensor:
    """A copy of what `taps_first` gave, in the method's layout."""
    (element, width, step), (_, *kernel, channels) = method.layout, w.shape
    matrices, depth, lines = w.shape[0] // method.lines, math.prod(w.shape[1:]), method.lines
    header = Header((matrices, depth, lines), method.layout, None, "rhs", "exact")
    memory = graph.add("empty", (), (header.nbytes,), _BYTE)
    data = Tensor(memory.node, (), (), DTYPES[element], header.data_offset)
    line, *taps, channel = w.strides
    whole = lines - lines % width
    for first, panels, across in ((0, lines // width, width), (whole, 1, lines % width)):
        shape = (matrices, panels, *kernel, channels // step, across, step)
        strides = (lines * line, width * line, *taps, step * channel, line, channel)
        within = compact_strides(shape, element.size)[1:]
        start = first * depth * element.size
        destination = data.view(shape, (lines * depth * element.size, *within), start)
        stores.store(graph, destination, w.view(shape, strides, first * line))
    return Tensor(memory.node, header.shape, (), header.dtype, 0, False, header)


def scales_of(w: Tensor) -> Tensor | None:
    """The scale of each output channel, if the weight has scales."""
    if not (w.header and w.header.format == "int8"):
        return None
    scales = Tensor(w.node, (), (), DTYPES[f32], w.header.scales_offset, False)
    return scales.view((w.shape[0] * w.shape[2],), (f32.size,))
