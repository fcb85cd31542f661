"""The forms whose lanes run across channels: what they share, and the depthwise one."""

import math
from abc import abstractmethod
from collections.abc import Iterable

from matmill.cpu.conv import plan
from matmill.cpu.conv.kernels.depthwise_driver import DepthwiseConvolver, Strip
from matmill.cpu.conv.kernels.patch_driver import QuantizePixels
from matmill.cpu.conv.plan import (
    CALL,
    ENTRY,
    LATENCY,
    ROW,
    SINGLE,
    UNALIGNED,
    Areas,
    ConvolutionPlan,
    Cycles,
    Tile,
)
from matmill.cpu.conv.problem import Convolution, Window, window_of_pixels
from matmill.cpu.conv.records import AXES, COLUMNS, EPILOGUE_OPERANDS, MOST_STREAMS, ROWS, X
from matmill.cpu.gemm.problem import Factor, View
from matmill.cpu.pack.elements import Packer
from matmill.cpu.pack.plan import plan_packer
from matmill.formats.panels import Panels
from matmill.formats.strided import Strided
from matmill.jit.compiler import Kernel
from matmill.jit.types import bf16, f32, i8, i16, i32, u8
from matmill.layout.axes import CACHE_LINE, ceil_div, even_share, padded_pitch, round_up
from matmill.layout.sizes import largest
from matmill.lazy import lazy
from matmill.targets.target import Target

#: Pixels of fewer bytes lie side by side in a window, so that a row of taps is one run.
_SMALL_PIXEL = 256
#: An array is prefetched if it is so many times as large as L2.
_FAR = 2
#: In cycles, for a vector of every second pixel that is transposed.
_THINNED = 13
#: A tile keeps two pipelines busy with the first. The second and the third bound its code.
_FEWEST_PIXELS, _MOST_PIXELS, _LONGEST_STRIP = 8, 14, 16


class AcrossChannels(ConvolutionPlan):
    """x is read where it lies if its channels do, and the sums have a row for each pixel."""

    @property
    @abstractmethod
    def tile_rows(self) -> int:
        """The pixels of a tile of registers."""

    @property
    @abstractmethod
    def tiles_in_box(self) -> int:
        """How many tiles of registers a box with all the columns takes."""

    @property
    @abstractmethod
    def finds_channels(self) -> bool:
        """Whether the kernel can read a pixel's channels as they lie in x."""

    @property
    def takes_input(self) -> bool:
        """Whether the kernel can read the type of x."""
        return self.problem.has_plain_input

    @property
    def channels(self) -> int:
        """The input channels that an item reads."""
        return self.problem.method.channels

    @lazy
    def window(self) -> Window | None:
        if self.takes_input and self.finds_channels:
            return None
        # The packer writes whole vectors. Those must not reach a pixel that it has written before.
        rows, channels = self._packer_for(1), self.channels
        size = round_up(channels, self.problem.method.layout.step_depth)
        size *= rows.destination.element.size
        is_tight = size < _SMALL_PIXEL and (channels <= rows.lanes or channels % rows.lanes == 0)
        return window_of_pixels(self.problem, self.blocks, size if is_tight else padded_pitch(size))

    @property
    def packer(self) -> Kernel | None:
        if self.window is None:
            return None
        method, rows = self.problem.method, self._packer_for(self.window.axes[-1].spacing)
        return QuantizePixels(rows, method.dot.lhs) if method.quantizes else rows

    @lazy
    def roles(self) -> tuple[int, ...]:
        epilogue = self.problem.epilogue
        *_, across, channel = map(abs, epilogue.outputs[0].strides)
        is_turned = epilogue.shape[-2] > 1 and (self.columns == 1 or across < channel)
        return self._with_pixels_as(*(COLUMNS, ROWS) if is_turned else (ROWS, COLUMNS))

    @property
    def turn(self) -> Kernel | None:
        sums, is_turned = self.problem.method.sums, self.roles[-1] == ROWS
        return Packer(self.target, Strided(sums), False, Panels(sums, 1)) if is_turned else None

    @property
    def areas(self) -> Areas:
        size = self.problem.method.sums.size
        return {
            "window": (1, self.window.nbytes if self.window else 0),
            "sums": (self.pixels + self.tile_rows, padded_pitch(self.block_columns * size)),
            "turned": (self.block_columns * bool(self.turn), padded_pitch(self.pixels * size)),
        }

    @lazy
    def streams(self) -> list[tuple[int, int, int, bool]]:
        """The epilogue's arrays of this box, and the input that the next box adds."""
        problem, boxes = self.problem, math.prod(self.grid[:AXES])
        spans = [
            (number, 0, self._span(x)) for number, x in enumerate(problem.arrays, EPILOGUE_OPERANDS)
        ]
        if not self.window:
            axes = zip(problem.extents, self.blocks, problem.x.strides, strict=False)
            last = sum(((n - 1) * x.stride + x.reach - 1) * step for x, n, step in axes)
            pitch = problem.extents[-1].stride * largest(problem.x.strides[-2])
            spans.append((X, last, math.prod(map(largest, self.blocks)) * pitch))
        first_output, streams = EPILOGUE_OPERANDS + len(problem.epilogue.operands), []
        for operand, offset, span in spans if self.grid[AXES:] == (1, 1) else ():
            # However small an output is, another core may have read its memory last.
            writes, is_far = operand >= first_output, span * largest(boxes) > _FAR * self.caches.l2
            if is_far or (writes and span):
                step = round_up(ceil_div(span, self.tiles_in_box), CACHE_LINE)
                streams.append((operand, offset, step, writes))
        return streams[-MOST_STREAMS:]

    def _span(self, view: View) -> int:
        """The bytes of a box in one of the epilogue's arrays, or 0 unless they are one run."""
        (*steps, channel), blocks = map(largest, view.strides), tuple(map(largest, self.blocks))
        size = self.columns * view.element.size
        span = size + sum((n - 1) * step for n, step in zip(blocks, steps, strict=True))
        return span if channel == view.element.size and span == math.prod(blocks) * size else 0

    def _packer_for(self, spacing: int) -> Packer:
        x, method = self.problem.x, self.problem.method
        packed = Panels(method.sums if method.quantizes else method.dot.lhs, 1)
        packer = plan_packer(Factor(x, x.strides[-1]), x.strides[-2] * spacing, packed, self.target)
        assert isinstance(packer, Packer)
        if spacing == 2 and x.strides[-2] == x.element.size != x.strides[-1]:
            packer = Packer(self.target, Strided(x.element, "alternate", x.swapped), False, packed)
        return packer._replace(interleaved=0, looks_ahead=not packer.along_depth)

    def _reading(self) -> float:
        """The cycles for an input: to fill the window, or to pick a few channels of each pixel."""
        problem, window, caches = self.problem, self.window, self.caches
        (*_, across, channel), size = problem.x.strides, problem.x.element.size
        if window is None:
            pixels = self.pixels * problem.spread
            picks = self.channels < problem.method.groups * problem.method.channels
            cycles = picks * pixels * plan.gathered(across, pixels, caches)
            return cycles * (3 if self._far_run else 1)
        rows, width, runs = self._copied_rows(window)
        vectors, distance = ceil_div(self.channels, self.lanes), across * window.axes[-1].spacing
        if channel == size:
            return rows * (plan.CALL + width * (plan.ROW + vectors * plan.COPIED))
        if distance in (size, 2 * size):
            vector: float = plan.TRANSPOSED if distance == size else _THINNED
        else:
            vector = self.lanes * plan.gathered(distance, width, caches)
        row = plan.CALL + round_up(width, self.lanes) * vectors * vector
        return rows * row + runs * self.channels * self._far_run + plan.spilt(window.nbytes, caches)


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
        method, dot = self.problem.method, self.target.dot(i16, i16, i32, matrix=False)
        if not (method.of_bytes and method.sums == i32 and not dot.temporaries):
            dot = method.dot
        source = method.sums if self.window else self.problem.x.element
        return DepthwiseConvolver(self.target, dot, source, self.tile_rows, *self._strip)

    @property
    def takes_input(self) -> bool:
        """It widens those types as it loads, which takes one instruction."""
        x, sums = self.problem.x, self.problem.method.sums
        is_narrow = (x.element, sums) in ((u8, i32), (i8, i32), (bf16, f32))
        return super().takes_input or (is_narrow and not x.swapped)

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
    def tiles_in_box(self) -> int:
        *rows, width = map(largest, self.blocks)
        return (
            math.prod(rows) * ceil_div(width, self.tile_rows) * ceil_div(self.columns, self.lanes)
        )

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
