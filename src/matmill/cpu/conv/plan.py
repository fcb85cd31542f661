"""What the plans for a convolution have in common. Each *form* of it is a subclass."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from matmill.cpu.conv import prices
from matmill.cpu.conv.prices import Cycles
from matmill.cpu.conv.problem import Convolution
from matmill.cpu.conv.records import AXES, COLUMNS, LOOP, ROWS
from matmill.cpu.conv.window import Window
from matmill.cpu.gemm.kernels.epilogue import Finish
from matmill.formats.strided import Strided
from matmill.jit.compiler import Kernel
from matmill.layout.axes import Shape, Strides, ceil_div, compact_strides
from matmill.lazy import lazy
from matmill.targets.host import Caches
from matmill.targets.target import Target

#: The outputs that one of Winograd's tiles has along the last two axes. Other forms have `SINGLE`.
Tile: TypeAlias = tuple[int, int]
SINGLE = (1, 1)
#: By name, how many rows an area of scratch has, and their pitch.
Areas: TypeAlias = dict[str, tuple[int, int]]
#: The share of the weights' time on their way that arithmetic does not hide.
_UNHIDDEN = 0.25


@dataclass(frozen=True)
class ConvolutionPlan(ABC):
    form: ClassVar[str]
    #: For `explain`.
    manner: ClassVar[str]

    target: Target
    caches: Caches
    problem: Convolution
    #: An item's pixels along each axis, and its columns.
    blocks: Shape
    block_columns: int
    tile: Tile = SINGLE
    cycles: float = 0
    threads: int = 1

    @classmethod
    @abstractmethod
    def tiles_for(cls, problem: Convolution, target: Target) -> Iterable[Tile]:
        """None at all if the form does not suit."""

    @classmethod
    def columns_of(cls, problem: Convolution) -> int:
        return problem.method.outputs

    @property
    @abstractmethod
    def driver(self) -> Kernel: ...

    @property
    @abstractmethod
    def areas(self) -> Areas: ...

    @abstractmethod
    def summing(self) -> Cycles:
        """All but the finish."""

    @property
    def window(self) -> Window | None:
        """None if x is read where it lies."""
        return None

    @property
    def stage(self) -> Kernel | None:
        """What fills the window, unless the driver does."""
        return None

    @property
    def dots(self) -> list[Kernel | None]:
        """For whole panels and for a narrow last one, unless the driver multiplies."""
        return []

    @property
    def turn(self) -> Kernel | None:
        """What transposes the sums for the finish."""
        return None

    @property
    def details(self) -> dict[str, int]:
        """The members of `Convolving` that only this form has."""
        return {}

    @property
    def lanes(self) -> int:
        return self.target.lanes(self.problem.method.sums)

    @lazy
    def pixels(self) -> int:
        return math.prod(self.blocks)

    @lazy
    def columns(self) -> int:
        return self.columns_of(self.problem)

    @lazy
    def grid(self) -> Shape:
        """The boxes along each axis, the groups, and the blocks of columns."""
        *pixels, channels = self.problem.finish.shape
        boxes = map(ceil_div, pixels, self.blocks)
        return *boxes, channels // self.columns, ceil_div(self.columns, self.block_columns)

    @lazy
    def scratch_bytes(self) -> int:
        return sum(map(math.prod, self.areas.values()))

    @property
    def pitches(self) -> Strides:
        """Those of the window, or else of one column's sums."""
        if self.window:
            return tuple(axis.pitch for axis in self.window.axes)
        return compact_strides(self.blocks, self.problem.method.sums.size)

    def output_step(self, axis: int) -> int:
        """From one output's patch to the next one's, wherever they are read."""
        stride = self.problem.extents[axis].stride
        if self.window:
            return stride // self.window.axes[axis].spacing * self.window.axes[axis].pitch
        return stride * self.problem.x.strides[:-1][axis]

    @property
    def roles(self) -> tuple[int, ...]:
        """What each axis of pixels, and then the columns, are to the finish."""
        return self._with_pixels_as(COLUMNS, ROWS)

    def axis_in(self, role: int) -> int:
        """The innermost of those with that role."""
        return AXES - self.roles[::-1].index(role)

    @property
    def finish(self) -> Finish:
        finish, axis = self.problem.finish, self.axis_in(COLUMNS)
        operands, outputs = (
            tuple(Strided.of(x.element, x.strides[axis], x.swapped) for x in views)
            for views in (finish.operands, finish.outputs)
        )
        sums = Strided(self.problem.method.sums)
        return Finish(self.target, finish.expression, (sums, *operands), outputs)

    def kernels(self) -> list[Kernel]:
        needed = *self.dots, self.driver, self.stage, self.turn, self.finish
        return [kernel for kernel in needed if kernel is not None]

    def duration(self, threads: int) -> float:
        """About how many cycles it takes."""
        (item, input), blocks = self._cycles, self.grid[-1]
        items = ceil_div(math.prod(self.grid), threads)
        # Threads are never quite in step, so one steals some work and another waits for that.
        lag = 0.5 * (threads > 1)
        return (items + lag) * item + (ceil_div(items, blocks) + lag) * input

    @lazy
    def _cycles(self) -> Cycles:
        item, input = self.summing()
        return Cycles(prices.ITEM + item + self._finishing(), input)

    def _with_pixels_as(self, role: int, columns: int) -> tuple[int, ...]:
        """Outer axes join the innermost for as long as they are one run in every array."""
        roles, shape = [*[LOOP] * (AXES - 1), role, columns], self.problem.finish.shape
        for axis in reversed(range(1, AXES)):
            if self.blocks[axis] < shape[axis] or axis not in self.problem.seamless_axes:
                break
            roles[axis - 1] = role
        return tuple(roles)

    def _finishing(self) -> float:
        finish, counts, lanes = self.problem.finish, (*self.blocks, self.block_columns), self.lanes
        sizes = [1, 1, 1]
        for count, role in zip(counts, self.roles, strict=True):
            sizes[role] *= count
        calls, rows, columns = sizes[LOOP], sizes[ROWS], sizes[COLUMNS]

        axis, vector = self.axis_in(COLUMNS), finish.expression.cost / 4
        for x in self.problem.arrays:
            if x.strides[axis] in (0, x.element.size):
                vector += prices.COPIED / 2
            else:
                vector += lanes * prices.gathered(x.strides[axis], calls * columns, self.caches)
        row = prices.ROW * (1 + bool(columns % lanes)) + ceil_div(columns, lanes) * vector
        out = finish.outputs[0]
        is_one_run = out.strides[self.axis_in(ROWS)] == columns * out.element.size
        if not is_one_run and math.prod(finish.shape) * out.element.size > self.caches.l2:
            row += prices.FAR_RUN

        call, sums = 2 * prices.CALL + rows * row, math.prod(counts) * self.problem.method.sums.size
        if self.turn:
            call += ceil_div(rows, lanes) * ceil_div(columns, lanes) * lanes * prices.TRANSPOSED
            sums *= 2
        from_l2 = sums / self.target.vector_bytes * (sums > self.caches.l1 // 2)
        return calls * call + from_l2 + 2 * prices.spilt(sums, self.caches)

    @property
    def _far_run(self) -> float:
        """For starting a run in x."""
        return prices.FAR_RUN * (self.problem.input_bytes > self.caches.l2)

    def _copied_rows(self, window: Window) -> tuple[int, int, float]:
        """Of one channel: how many rows are copied, their length, and the runs that those are."""
        *counts, width = (
            min(axis.positions, ceil_div(extent.length, axis.spacing))
            for axis, extent in zip(window.axes, self.problem.extents, strict=True)
        )
        if window.joins:
            width *= counts.pop()
        rows = math.prod(counts) * math.prod(axis.segments for axis in window.axes)
        follow = self.blocks[-1] >= self.problem.extents[-1].outputs and not window.joins
        return rows, width, rows / counts[-1] if follow else rows

    def _beside_weights(self, work: float, size: int) -> float:
        """`size` is that of an item's weights. A model's are in memory when a layer starts."""
        *boxes, groups, blocks = self.grid
        whole = size * groups * blocks
        from_memory = 1 if whole > self.caches.l3 // 2 else 1 / math.prod(boxes)
        from_l3 = (1 - from_memory) * (whole > self.caches.l2 // 2)
        traffic = size * (from_memory / prices.FROM_MEMORY + from_l3 / prices.FROM_L3)
        return max(work, traffic) + _UNHIDDEN * min(work, traffic)
