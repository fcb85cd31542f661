"""The form for groups of one channel, with lanes across those."""

import math
from collections.abc import Iterable

from matmill.cpu.conv.forms.across import AcrossChannels
from matmill.cpu.conv.kernels.depthwise_driver import DepthwiseConvolver, Strip
from matmill.cpu.conv.plan import SINGLE, Areas, Tile
from matmill.cpu.conv.prices import CALL, ENTRY, LATENCY, ROW, UNALIGNED, Cycles
from matmill.cpu.conv.problem import Convolution
from matmill.jit.compiler import Kernel
from matmill.layout.axes import ceil_div, even_share
from matmill.layout.sizes import largest
from matmill.lazy import lazy
from matmill.targets.target import Target

#: A tile keeps two pipelines busy with the first. The second and the third bound its code.
_FEWEST_PIXELS, _MOST_PIXELS, _LONGEST_STRIP = 8, 14, 16


class Depthwise(AcrossChannels):
    """All groups count as one, whose columns each have an input channel of their own."""

    form, manner = "depthwise", "directly, lanes across the groups"

    @classmethod
    def tiles_for(cls, problem: Convolution, target: Target) -> Iterable[Tile]:
        return [SINGLE] if problem.method.is_depthwise else []

    @classmethod
    def columns_of(cls, problem: Convolution) -> int:
        return problem.method.groups

    @property
    def driver(self) -> Kernel:
        sums = self.problem.method.sums
        return DepthwiseConvolver(self.target, sums, self.tile_rows, *self._strip)

    @property
    def channels(self) -> int:
        return self.block_columns

    @property
    def finds_channels(self) -> bool:
        return self.problem.has_channels_last and self.columns % self.lanes == 0

    @lazy
    def tile_rows(self) -> int:
        free = self.target.registers - 1 - self._strip[0]
        return even_share(largest(self.blocks[-1]), min(max(free, _FEWEST_PIXELS), _MOST_PIXELS))

    @property
    def areas(self) -> Areas:
        return super().areas | {"table": (self.problem.taps, Strip.size)}

    @property
    def details(self) -> dict[str, int]:
        return {"strip_step": self.output_step(-1) // self._strip[1]}

    def summing(self) -> Cycles:
        pixels, (taps, stride) = self.tile_rows, self._strip
        values = (pixels - 1) * stride + taps
        loads = taps + values * (1 if self.window else UNALIGNED)
        strip = max(pixels * taps / 2, loads / 2, taps * LATENCY) + values / 2 + 2
        strips = self.problem.taps // taps
        tile = strips * math.prod(self.problem.needed_shares[:-1]) * strip + ROW + pixels
        tiles = ceil_div(self.blocks[-1], pixels) * ceil_div(self.block_columns, self.lanes)
        row = tiles * tile + CALL + strips * ENTRY
        return Cycles(math.prod(self.blocks[:-1]) * row + self._reading())

    @lazy
    def _strip(self) -> tuple[int, int]:
        """How many taps of a row share their loads, and the stride in those."""
        row = self.problem.extents[-1]
        if row.dilation > 1 or (self.window and self.window.axes[-1].segments > 1):
            return 1, 1
        sharing = range(row.stride + 1, min(row.taps, _LONGEST_STRIP) + 1)
        return max(((n, row.stride) for n in sharing if row.taps % n == 0), default=(1, 1))
