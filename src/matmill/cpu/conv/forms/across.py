"""What the forms have in common whose lanes run across channels."""

from abc import abstractmethod

from matmill.cpu.conv import prices
from matmill.cpu.conv.kernels.patch_dot import QuantizePixels
from matmill.cpu.conv.plan import Areas, ConvolutionPlan
from matmill.cpu.conv.records import COLUMNS, ROWS
from matmill.cpu.conv.window import Window, window_of_pixels
from matmill.cpu.gemm.problem import Factor
from matmill.cpu.pack.elements import Stage
from matmill.cpu.pack.selection import plan_stage
from matmill.formats.panels import Panels
from matmill.formats.strided import Strided
from matmill.jit.compiler import Kernel
from matmill.layout.axes import ceil_div, padded_pitch, round_up
from matmill.lazy import lazy

#: Pixels of fewer bytes lie side by side in a window, so that a row of taps is one run.
_SMALL_PIXEL = 256


class AcrossChannels(ConvolutionPlan):
    """x is read where it lies if its channels do, and the sums have a row for each pixel."""

    @property
    @abstractmethod
    def tile_rows(self) -> int:
        """The pixels of a tile of registers."""

    @property
    @abstractmethod
    def finds_channels(self) -> bool:
        """Whether the kernel can read a pixel's channels as they lie in x."""

    @property
    def channels(self) -> int:
        """Those of x that an item reads."""
        return self.problem.method.channels

    @lazy
    def window(self) -> Window | None:
        if self.problem.has_plain_input and self.finds_channels:
            return None
        # The stage writes whole vectors. Those must not reach a pixel that it has written before.
        rows, channels = self._stage_for(1), self.channels
        size = channels * rows.destination.element.size
        is_tight = size < _SMALL_PIXEL and (channels <= rows.lanes or channels % rows.lanes == 0)
        return window_of_pixels(self.problem, self.blocks, size if is_tight else padded_pitch(size))

    @property
    def stage(self) -> Kernel | None:
        if self.window is None:
            return None
        method, rows = self.problem.method, self._stage_for(self.window.axes[-1].spacing)
        return QuantizePixels(rows, method.dot.lhs) if method.quantizes else rows

    @lazy
    def roles(self) -> tuple[int, ...]:
        finish = self.problem.finish
        *_, across, channel = map(abs, finish.outputs[0].strides)
        is_turned = finish.shape[-2] > 1 and (self.columns == 1 or across < channel)
        return self._with_pixels_as(*(COLUMNS, ROWS) if is_turned else (ROWS, COLUMNS))

    @property
    def turn(self) -> Kernel | None:
        sums, is_turned = self.problem.method.sums, self.roles[-1] == ROWS
        return Stage(self.target, Strided(sums), False, Panels(sums, 1)) if is_turned else None

    @property
    def areas(self) -> Areas:
        size = self.problem.method.sums.size
        return {
            "window": (1, self.window.nbytes if self.window else 0),
            "sums": (self.pixels + self.tile_rows, padded_pitch(self.block_columns * size)),
            "turned": (self.block_columns * bool(self.turn), padded_pitch(self.pixels * size)),
        }

    def _stage_for(self, spacing: int) -> Stage:
        x, method = self.problem.x, self.problem.method
        staged = Panels(method.sums if method.quantizes else method.dot.lhs, 1)
        stage = plan_stage(Factor(x, x.strides[-1]), x.strides[-2] * spacing, staged, self.target)
        assert isinstance(stage, Stage)
        if spacing == 2 and x.strides[-2] == x.element.size != x.strides[-1]:
            stage = Stage(self.target, Strided(x.element, "alternate", x.swapped), False, staged)
        return stage._replace(interleaved=0, looks_ahead=not stage.along_depth)

    def _reading(self) -> float:
        """The cycles for an input: to fill the window, or to pick a few channels of each pixel."""
        problem, window, caches = self.problem, self.window, self.caches
        (*_, across, channel), size = problem.x.strides, problem.x.element.size
        if window is None:
            pixels = self.pixels * problem.spread
            picks = self.channels < problem.method.groups * problem.method.channels
            return (
                picks
                * pixels
                * prices.gathered(across, pixels, caches)
                * (3 if self._far_run else 1)
            )
        rows, width, runs = self._copied_rows(window)
        vectors, distance = ceil_div(self.channels, self.lanes), across * window.axes[-1].spacing
        if channel == size:
            return rows * (prices.CALL + width * (prices.ROW + vectors * prices.COPIED))
        if distance in (size, 2 * size):
            vector = prices.TRANSPOSED + prices.COPIED * (distance > size)
        else:
            vector = self.lanes * prices.gathered(distance, width, caches)
        row = prices.CALL + round_up(width, self.lanes) * vectors * vector
        return (
            rows * row + runs * self.channels * self._far_run + prices.spilt(window.nbytes, caches)
        )
