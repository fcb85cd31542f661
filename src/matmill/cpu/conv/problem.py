"""A convolution in terms of strides, and the layout of the input window that a box reads.

Along each axis a window has *segments*, each of equally spaced *positions* of x. Segment i starts
where tap i does. One segment serves close taps, and far ones get one each, so that no window is
much larger than the patches that it holds. Without a window, channels-first input would put each
k of a patch in another cache line.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from matmill.cpu.conv.records import AXES
from matmill.cpu.gemm.problem import Problem, View
from matmill.formats.elements import Array
from matmill.formats.panels import Panels
from matmill.jit.types import Type, f32
from matmill.layout.axes import (
    CACHE_LINE,
    Axis,
    Shape,
    ceil_div,
    even_share,
    padded_pitch,
    round_up,
)
from matmill.layout.extent import Extent
from matmill.layout.sizes import largest
from matmill.lazy import lazy
from matmill.targets.target import Dot, Target

#: The outputs of a group that fill a panel, or a vector, on most targets.
_NARROW = 16
#: The taps along an axis that are looked at, to tell how many lie in the padding.
_SAMPLE = 16
#: The k of a chunk, which keep a panel's part in L2, and its taps, which bound the table.
_CHUNK, _MOST_TAPS = 1024, 64
#: Only every pixel or every second is read in vectors. To gather others costs more than too many.
_WORTH_READING = {3: 1, 4: 2, 6: 2}
#: Packing a value costs about as much as so many multiply-adds with it.
_PACKING = 3


class ConvMethod(NamedTuple):
    """The groups, the weights' layout and the instruction. Prepacking fixes these."""

    groups: int
    #: The input and the output channels of one group.
    channels: int
    outputs: int
    #: Of matrices with a line for each output, and the channels innermost along k. If each group
    #: has one input and one output, all of them are one matrix.
    layout: Panels
    dot: Dot
    #: Whether each pixel of x is rounded to int8.
    quantizes: bool = False
    #: Whether Winograd's method is taken even where it is not the fastest.
    insists: bool = False
    #: Whether both x and the weights are of 8 bits.
    of_bytes: bool = False

    @property
    def is_depthwise(self) -> bool:
        return self.channels == self.outputs == 1 < self.groups

    @property
    def is_narrow(self) -> bool:
        """Whether lanes across a group's outputs would be idle, and so may run along the pixels."""
        return self.outputs < _NARROW and not self.is_depthwise

    @property
    def lines(self) -> int:
        return self.groups if self.is_depthwise else self.outputs

    @property
    def tap_depth(self) -> int:
        """The k of one tap: its channels, and any zeros that fill the last step of the weights."""
        return round_up(self.channels, self.layout.step_depth)

    @property
    def sums(self) -> Type:
        return f32 if self.quantizes else self.dot.accumulator

    def suits_matrix_unit(self, target: Target) -> bool:
        """It rounds otherwise than the vector unit, so no size of x has a say in this."""
        fits = self.dot in target.matrix_dots and self.layout == Panels(
            self.dot.rhs, self.layout.width, self.dot.depth
        )
        return fits and not self.quantizes


@dataclass(frozen=True)
class Convolution:
    """Views have a stride for each extent, and then for the channels."""

    extents: tuple[Extent, ...]
    method: ConvMethod
    x: View
    weights: View
    #: The weights at Winograd's points.
    transformed: View | None
    #: What follows. The first input of its expression is the sums.
    epilogue: Problem

    @lazy
    def taps(self) -> int:
        return math.prod(extent.taps for extent in self.extents)

    @lazy
    def chunk(self) -> int:
        """The number of taps that are summed apart, in order, and then added to the rest.

        They are whole rows of the kernel, if one fits. All direct forms keep to this, and so give
        the same bits.
        """
        if self.method.is_depthwise:
            return self.taps
        most, row = min(max(_CHUNK // self.method.channels, 1), _MOST_TAPS), self.extents[-1].taps
        unit = row if row <= most else 1
        return unit * even_share(self.taps // unit, most // unit)

    @property
    def arrays(self) -> tuple[View, ...]:
        """The operands and outputs of the epilogue."""
        return *self.epilogue.operands, *self.epilogue.outputs

    @property
    def is_flat(self) -> bool:
        """Whether only the last two axes have taps or padding."""
        return all(x.taps == 1 and x.before == x.after == 0 for x in self.extents[:-2])

    @property
    def has_plain_input(self) -> bool:
        """Whether the dot can take the values of x as they are."""
        x, method = self.x, self.method
        needs_copy = x.swapped or method.quantizes or method.tap_depth > method.channels
        return x.element == method.dot.lhs and not needs_copy

    @property
    def has_channels_last(self) -> bool:
        return self.x.strides[-1] == self.x.element.size

    @lazy
    def input_bytes(self) -> int:
        pixels = math.prod(extent.length for extent in self.extents)
        return pixels * self.method.groups * self.method.channels * self.x.element.size

    @lazy
    def spread(self) -> int:
        """How many pixels of x an output has to itself."""
        return math.prod(min(extent.stride, extent.taps) for extent in self.extents)

    @lazy
    def needed_shares(self) -> list[float]:
        """For each axis, the share of the taps that do not lie in the padding."""
        samples = [range(0, x.taps, ceil_div(x.taps, _SAMPLE)) for x in self.extents]
        pairs = zip(self.extents, samples, strict=True)
        return [max(sum(map(x.inside, taps)), 1) / len(taps) / x.outputs for x, taps in pairs]

    @lazy
    def inside_shares(self) -> list[float]:
        """For each axis, the share of the outputs that have no tap in the padding."""
        return [max((x.inside(0) + x.inside(x.taps - 1)) / x.outputs - 1, 0) for x in self.extents]

    @lazy
    def seamless_axes(self) -> set[int]:
        """The axes that can merge with the one before in every array of the epilogue."""
        shape, strides = self.epilogue.shape, [view.strides for view in self.arrays]
        return {i for i in range(1, AXES) if all(x[i - 1] == shape[i] * x[i] for x in strides)}

    def at_largest(self) -> "Convolution":
        extents = tuple(x._replace(length=largest(x.length)) for x in self.extents)
        x, epilogue = self.x.at_largest(), self.epilogue.at_largest()
        return replace(self, extents=extents, x=x, epilogue=epilogue)

    def simplified(self) -> "Convolution":
        """The problem with `AXES` extents. Axes that do not slide are merged where they can be."""
        views = self.x, *self.arrays
        *strides, channel = zip(*(view.strides for view in views), strict=True)
        kept: list[tuple[Extent, tuple[int, ...]]] = []
        for extent, steps in zip(self.extents, strides, strict=True):
            if extent.taps == extent.outputs == 1 and not extent.before:
                continue
            if kept and extent.is_plain and kept[-1][0].is_plain:
                outer, outer_steps = kept[-1]
                if Axis(outer.length, outer_steps).encloses(Axis(extent.length, steps)):
                    extent = Extent(kept.pop()[0].length * extent.length)
            kept.append((extent, steps))
        kept = [(Extent(1), (0,) * len(views))] * (AXES - len(kept)) + kept
        extents = tuple(extent for extent, _ in kept)
        own = zip(*(steps for _, steps in kept), channel, strict=True)
        x, *arrays = (view._replace(strides=next(own)) for view in views)
        count, shape = len(self.epilogue.operands), [extent.outputs for extent in extents]
        result = (*shape, self.epilogue.shape[-1])
        operands, outputs = tuple(arrays[:count]), tuple(arrays[count:])
        epilogue = self.epilogue._replace(shape=result, operands=operands, outputs=outputs)
        return replace(self, extents=extents, x=x, epilogue=epilogue)


class WindowAxis(NamedTuple):
    segments: int
    spacing: int
    positions: int
    #: In bytes: to the next position, and to the next segment.
    pitch: int = 0
    segment_pitch: int = 0

    @property
    def size(self) -> int:
        return self.segments * self.positions

    def offsets(self, extent: Extent, taps: Array) -> Array:
        """The offsets from a patch's corner to each of these taps."""
        segment = taps % self.segments
        position = (taps - segment) * extent.dilation // self.spacing
        offsets: Array = segment * self.segment_pitch + position * self.pitch
        return offsets


class Window(NamedTuple):
    axes: tuple[WindowAxis, ...]
    nbytes: int
    #: Whether it has whole rows, without gaps, as x has.
    joins: bool = False


def window_of_pixels(problem: Convolution, blocks: Shape, pitch: int) -> Window:
    """A window with the channels innermost. Padding has room, but is never touched."""
    *_, down, across, _ = problem.x.strides
    is_transposed, axes = across == problem.x.element.size, list[WindowAxis]()
    for extent, block in zip(problem.extents, blocks, strict=True):
        common = math.gcd(extent.stride, extent.dilation * (extent.taps > 1))
        ways = [(1, common), (extent.taps, extent.stride)]
        if is_transposed and len(axes) == len(blocks) - 1:
            ways = [(n, _WORTH_READING.get(spacing, spacing)) for n, spacing in ways]
        choices = (_axis(extent, block, *way) for way in ways)
        axes.append(min(choices, key=lambda x: largest(x.size)))

    (*_, rows, columns), width = axes, problem.extents[-1]
    is_whole = blocks[-1] >= width.outputs and 0 <= width.before <= width.length <= 2 * columns.size
    is_gapless = rows.spacing == columns.spacing == columns.segments == 1
    if not (is_whole and is_gapless and is_transposed and down == width.length * across):
        return _laid_out(axes, pitch, [axis.positions for axis in axes], 0)
    axes[-1] = columns._replace(positions=width.before + width.length)
    lengths = [*(axis.positions for axis in axes[:-1]), width.length]
    return _laid_out(axes, pitch, lengths, width.before * pitch)._replace(joins=True)


def window_of_a_plane(problem: Convolution, blocks: Shape) -> Window:
    """A window of one channel. Positions are a stride apart, so taps alternate between segments."""
    axes = []
    for number, (extent, block) in enumerate(zip(problem.extents, blocks, strict=True)):
        period = min(extent.stride // math.gcd(extent.stride, extent.dilation), extent.taps)
        shared, apart = (_axis(extent, block, n, extent.stride) for n in (period, extent.taps))
        # Between two rows, the positions that no output has are multiplied too.
        waste = extent.taps * problem.method.outputs * (largest(math.prod(blocks[:number])) > 1)
        costs = [largest(x.size * _PACKING + x.positions * waste) for x in (shared, apart)]
        axes.append(shared if costs[0] <= costs[1] else apart)
    return _laid_out(axes, problem.method.sums.size, [axis.positions for axis in axes], 0)


def _axis(extent: Extent, block: int, segments: int, spacing: int) -> WindowAxis:
    last_start = (extent.taps - 1) // segments * segments * extent.dilation
    return WindowAxis(segments, spacing, ((block - 1) * extent.stride + last_start) // spacing + 1)


def _laid_out(axes: Sequence[WindowAxis], pitch: int, lengths: list[int], margin: int) -> Window:
    """Segments are outermost. After each there is room for a vector that runs over."""
    pitches = [pitch * math.prod(lengths[axis + 1 :]) for axis in range(len(axes))]
    segment = padded_pitch(pitches[0] * lengths[0] + margin + CACHE_LINE)
    laid_out = []
    for axis, own in zip(reversed(axes), reversed(pitches), strict=True):
        laid_out.append(WindowAxis(*axis[:3], own, segment))
        segment *= axis.segments
    return Window(tuple(reversed(laid_out)), segment)
