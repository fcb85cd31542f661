"""A convolution in terms of strides, with nothing yet decided."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from matmill.cpu.conv.records import AXES
from matmill.cpu.gemm.problem import Problem, View
from matmill.formats.panels import Panels
from matmill.jit.types import Type, f32
from matmill.layout.axes import Axis, ceil_div, even_share
from matmill.layout.extent import Extent
from matmill.layout.sizes import largest
from matmill.lazy import lazy
from matmill.targets.target import Dot

#: The outputs of a group that fill a panel, or a vector, on most targets.
_NARROW = 16
#: The taps along an axis that are looked at, to tell how many lie in the padding.
_SAMPLE = 16
#: The k of a chunk, which keep a panel's part in L2, and its taps, which bound the table.
_CHUNK, _MOST_TAPS = 1024, 64


class Method(NamedTuple):
    """What the weights' layout has settled."""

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
    def sums(self) -> Type:
        return f32 if self.quantizes else self.dot.accumulator


@dataclass(frozen=True)
class Convolution:
    """Views have a stride for each extent, and then for the channels."""

    extents: tuple[Extent, ...]
    method: Method
    x: View
    weights: View
    #: The weights at Winograd's points.
    transformed: View | None
    #: What follows. The first input of its expression is the sums.
    finish: Problem

    @lazy
    def taps(self) -> int:
        return math.prod(extent.taps for extent in self.extents)

    @lazy
    def chunk(self) -> int:
        """So many taps are summed by themselves, in order, and then added to the rest.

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
        """Those of the finish."""
        return *self.finish.operands, *self.finish.outputs

    @property
    def is_flat(self) -> bool:
        """Whether only the last two axes have taps or padding."""
        return all(x.taps == 1 and x.before == x.after == 0 for x in self.extents[:-2])

    @property
    def has_plain_input(self) -> bool:
        """Whether the dot can take the values of x as they are."""
        x, method = self.x, self.method
        return x.element == method.dot.lhs and not (x.swapped or method.quantizes)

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
        """Those at whose end every array of the finish goes on as the axis before steps."""
        shape, strides = self.finish.shape, [view.strides for view in self.arrays]
        return {i for i in range(1, AXES) if all(x[i - 1] == shape[i] * x[i] for x in strides)}

    def at_largest(self) -> "Convolution":
        extents = tuple(x._replace(length=largest(x.length)) for x in self.extents)
        return replace(
            self, extents=extents, x=self.x.at_largest(), finish=self.finish.at_largest()
        )

    def simplified(self) -> "Convolution":
        """With `AXES` extents, of which those that do not slide are merged where they can be."""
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
        count, shape = len(self.finish.operands), [extent.outputs for extent in extents]
        finish = self.finish._replace(
            shape=(*shape, self.finish.shape[-1]),
            operands=tuple(arrays[:count]),
            outputs=tuple(arrays[count:]),
        )
        return replace(self, extents=extents, x=x, finish=finish)
