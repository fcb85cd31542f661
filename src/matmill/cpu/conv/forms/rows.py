"""The form for a small kernel on single channels that come first."""

import math
from collections.abc import Iterable

from matmill.cpu.conv.kernels.row_driver import RowConvolver
from matmill.cpu.conv.plan import SINGLE, Areas, ConvolutionPlan, Tile
from matmill.cpu.conv.prices import CALL, UNALIGNED, Cycles
from matmill.cpu.conv.problem import Convolution
from matmill.jit.compiler import Kernel
from matmill.layout.axes import ceil_div, padded_pitch, round_up
from matmill.targets.target import Target

#: It has code for each tap.
_MOST_TAPS = 49


class Rows(ConvolutionPlan):
    form, manner = "rows", "directly, lanes along each row"

    @classmethod
    def tiles_for(cls, problem: Convolution, target: Target) -> Iterable[Tile]:
        x, method, (*_, down, across) = problem.x, problem.method, problem.extents
        needs = (
            method.channels == 1 and (method.is_narrow or method.is_depthwise),
            problem.is_flat and problem.taps <= min(_MOST_TAPS, problem.chunk),
            down.dilation == across.dilation == 1 and across.stride <= 2,
            problem.has_plain_input and x.strides[-2] == x.element.size,
            target.isa.masks_loads(x.element.bits),
        )
        return [SINGLE] if all(needs) else []

    @property
    def driver(self) -> Kernel:
        *_, down, across = self.problem.extents
        taps, strides = (down.taps, across.taps), (down.stride, across.stride)
        return RowConvolver(self.target, self.problem.method.sums, taps, strides)

    @property
    def areas(self) -> Areas:
        size = (self.pixels + self.lanes) * self.problem.method.sums.size
        return {"sums": (self.block_columns, padded_pitch(size))}

    def summing(self) -> Cycles:
        (*images, height, width), (*_, down, across) = self.blocks, self.problem.extents
        loads = min(down.stride, down.taps) * round_up(across.taps, across.stride) * UNALIGNED
        turn = (self.problem.taps + loads * across.stride) / 2
        turns = height + ceil_div(down.taps, down.stride) - 1
        slides = self.block_columns * math.prod(images) * ceil_div(width, self.lanes)
        return Cycles(slides * (turns * turn + 2 * CALL + self.problem.taps), 10 * self._far_run)
