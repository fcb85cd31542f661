"""The layout of what a box reads of x, when that is copied to scratch.

Along each axis a window has *segments*, each of equally spaced *positions* of x. Segment i starts
where tap i does. One segment serves close taps, and far ones get one each, so that no window is
much larger than the patches that it holds.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from matmill.cpu.conv.problem import Convolution
from matmill.formats.elements import Array
from matmill.layout.axes import CACHE_LINE, Shape, padded_pitch
from matmill.layout.extent import Extent
from matmill.layout.sizes import largest

#: Only every pixel or every second is read in vectors. To gather others costs more than too many.
_WORTH_READING = {3: 1, 4: 2, 6: 2}
#: Staging a value costs about as much as so many multiply-adds with it.
_STAGING = 3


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
        """From a patch's corner to each of those taps."""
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
    """With the channels innermost. Padding has its place, but is never written or read."""
    *_, down, across, _ = problem.x.strides
    is_transposed, axes = across == problem.x.element.size, list[WindowAxis]()
    for extent, block in zip(problem.extents, blocks, strict=True):
        common = math.gcd(extent.stride, extent.dilation * (extent.taps > 1))
        ways = [(1, common), (extent.taps, extent.stride)]
        if is_transposed and len(axes) == len(blocks) - 1:
            ways = [(n, _WORTH_READING.get(spacing, spacing)) for n, spacing in ways]
        axes.append(
            min((_axis(extent, block, *way) for way in ways), key=lambda x: largest(x.size))
        )

    (*_, rows, columns), width = axes, problem.extents[-1]
    is_whole = blocks[-1] >= width.outputs and 0 <= width.before <= width.length <= 2 * columns.size
    is_gapless = rows.spacing == columns.spacing == columns.segments == 1
    if not (is_whole and is_gapless and is_transposed and down == width.length * across):
        return _laid_out(axes, pitch, [axis.positions for axis in axes], 0)
    axes[-1] = columns._replace(positions=width.before + width.length)
    lengths = [*(axis.positions for axis in axes[:-1]), width.length]
    return _laid_out(axes, pitch, lengths, width.before * pitch)._replace(joins=True)


def window_of_a_plane(problem: Convolution, blocks: Shape) -> Window:
    """For one channel. The positions are a stride apart, so the taps take turns at the segments."""
    axes = []
    for number, (extent, block) in enumerate(zip(problem.extents, blocks, strict=True)):
        period = min(extent.stride // math.gcd(extent.stride, extent.dilation), extent.taps)
        shared, apart = (_axis(extent, block, n, extent.stride) for n in (period, extent.taps))
        # Between two rows, the positions that no output has are multiplied too.
        waste = extent.taps * problem.method.outputs * (largest(math.prod(blocks[:number])) > 1)
        costs = [largest(x.size * _STAGING + x.positions * waste) for x in (shared, apart)]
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
