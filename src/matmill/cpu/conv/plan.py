"""The plan of a convolution, and the prices of its pieces in cycles, measured on Zen 3 and 5."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeAlias

from matmill.cpu.conv.problem import Convolution, Window
from matmill.cpu.conv.records import AXES, COLUMNS, LOOP, ROWS
from matmill.cpu.gemm.kernels.epilogue import Epilogue
from matmill.formats.strided import Strided
from matmill.jit.compiler import Kernel
from matmill.layout.axes import CACHE_LINE, Shape, Strides, ceil_div, compact_strides
from matmill.lazy import lazy
from matmill.targets.host import Caches
from matmill.targets.target import Target

#: For an item, for a call of a kernel, and for each row or run that a kernel starts.
ITEM, CALL, ROW = 1000, 25, 6
#: For a vector that is copied, and for one that is transposed.
COPIED, TRANSPOSED = 1.5, 5
#: For an entry of a table, for testing a tap against the padding, and for starting a tile.
ENTRY, TEST, TILE = 5, 9, 25
#: For starting a run in an array that is larger than L2, before the hardware prefetches it.
FAR_RUN = 24
#: Bytes in a cycle from L3, and from memory.
FROM_L3, FROM_MEMORY = 20, 7
#: A multiply-add's latency. Two start in a cycle, and so do two loads.
LATENCY = 4
#: A load that is not aligned, over one that is.
UNALIGNED = 1.75

#: For a gathered value that shares its cache line, and for one that does not: from L1, and from L3.
_CLOSE_VALUE, _NEAR_VALUE, _FAR_VALUE = 1.5, 2, 8
#: Values that are further apart than this take no more pages, or sets of a cache.
_FARTHEST = 1024
#: The outputs that one of Winograd's tiles has along the last two axes. Other forms have `SINGLE`.
Tile: TypeAlias = tuple[int, int]
SINGLE = (1, 1)
#: By name, how many rows an area of scratch has, and their pitch.
Areas: TypeAlias = dict[str, tuple[int, int]]
#: The share of the weights' time on their way that arithmetic does not hide.
_UNHIDDEN = 0.25
#: The boxes that find the weights cold, as with two threads. The form may not depend on those.
_FIRST_BOXES = 2


class Cycles(NamedTuple):
    """The cycles of one item, and those that a thread spends on each new box of input."""

    item: float
    input: float = 0


def step(rows: float, vectors: int, cycles: float = 1) -> float:
    """The cycles for one k of a tile. A tile with few spare accumulators stalls."""
    return max(rows * vectors * cycles / 2, (rows + vectors) / 2, LATENCY) + 2 / rows / vectors


def gathered(distance: int, values: int, caches: Caches) -> float:
    """The cycles to gather one of many strided values. The next item has their neighbours."""
    if abs(distance) < CACHE_LINE:
        return _CLOSE_VALUE
    span = values * min(abs(distance), _FARTHEST)
    return _NEAR_VALUE + (_FAR_VALUE - _NEAR_VALUE) * min(span / caches.l2 / 2, 1)


def spilt(size: float, caches: Caches) -> float:
    """The cycles for one pass over data that shares L2 with everything else."""
    beyond_l2 = min(max(2 * size / caches.l2 - 0.5, 0), 1)
    return size / FROM_L3 * (beyond_l2 / 2 + min(size / caches.l2 / 4, 1))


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
        """The tile shapes to try. There are none if the form does not suit the problem."""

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
        """The cycles of an item without its epilogue."""

    @property
    def window(self) -> Window | None:
        """The layout of the packed input, or None if x is read in place."""
        return None

    @property
    def packer(self) -> Kernel | None:
        """What fills the window, unless the driver does."""
        return None

    @property
    def dots(self) -> list[Kernel | None]:
        """The microkernels for whole panels and a narrow last one, unless the driver multiplies."""
        return []

    @property
    def turn(self) -> Kernel | None:
        """What transposes the sums for the epilogue."""
        return None

    @property
    def streams(self) -> list[tuple[int, int, int, bool]]:
        """The members of each `Stream`."""
        return []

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
        *pixels, channels = self.problem.epilogue.shape
        boxes = map(ceil_div, pixels, self.blocks)
        return *boxes, channels // self.columns, ceil_div(self.columns, self.block_columns)

    @lazy
    def scratch_bytes(self) -> int:
        return sum(map(math.prod, self.areas.values()))

    @property
    def pitches(self) -> Strides:
        """The strides of the window, or else those of one column's sums."""
        if self.window:
            return tuple(axis.pitch for axis in self.window.axes)
        return compact_strides(self.blocks, self.problem.method.sums.size)

    def output_step(self, axis: int) -> int:
        """The bytes from one output's patch to the next one's."""
        stride = self.problem.extents[axis].stride
        if self.window:
            return stride // self.window.axes[axis].spacing * self.window.axes[axis].pitch
        return stride * self.problem.x.strides[:-1][axis]

    @property
    def roles(self) -> tuple[int, ...]:
        """What each axis of pixels, and then the columns, are to the epilogue."""
        return self._with_pixels_as(COLUMNS, ROWS)

    def axis_in(self, role: int) -> int:
        """The innermost of those with that role."""
        return AXES - self.roles[::-1].index(role)

    @property
    def epilogue(self) -> Epilogue:
        epilogue, axis = self.problem.epilogue, self.axis_in(COLUMNS)
        operands = tuple(
            Strided.of(x.element, x.strides[axis], x.swapped) for x in epilogue.operands
        )
        outputs = tuple(Strided.of(x.element, x.strides[axis], x.swapped) for x in epilogue.outputs)
        inputs, tables = (
            (Strided(self.problem.method.sums), *operands),
            epilogue.tables(self.target),
        )
        return Epilogue(self.target, epilogue.expression, inputs, outputs, tables)

    def kernels(self) -> list[Kernel]:
        needed = *self.dots, self.driver, self.packer, self.turn, self.epilogue
        return [kernel for kernel in needed if kernel is not None]

    def duration(self, threads: int) -> float:
        """About how many cycles it takes."""
        (item, input), blocks = self._cycles, self.grid[-1]
        items = ceil_div(math.prod(self.grid), threads)
        # Threads are never quite in step, so one steals some work and another waits for that.
        lag = 0.2 * (threads > 1)
        return (items + lag) * item + (ceil_div(items, blocks) + lag) * input

    @lazy
    def _cycles(self) -> Cycles:
        item, input = self.summing()
        return Cycles(ITEM + item + self._epilogue_call(), input)

    def _with_pixels_as(self, role: int, columns: int) -> tuple[int, ...]:
        """Outer axes join the innermost for as long as they are one run in every array."""
        roles, shape = [*[LOOP] * (AXES - 1), role, columns], self.problem.epilogue.shape
        for axis in reversed(range(1, AXES)):
            if self.blocks[axis] < shape[axis] or axis not in self.problem.seamless_axes:
                break
            roles[axis - 1] = role
        return tuple(roles)

    def _epilogue_call(self) -> float:
        epilogue, lanes = self.problem.epilogue, self.lanes
        counts = (*self.blocks, self.block_columns)
        sizes = [1, 1, 1]
        for count, role in zip(counts, self.roles, strict=True):
            sizes[role] *= count
        calls, rows, columns = sizes[LOOP], sizes[ROWS], sizes[COLUMNS]

        axis, vector = self.axis_in(COLUMNS), epilogue.expression.cost / 4
        for x in self.problem.arrays:
            if x.strides[axis] in (0, x.element.size):
                vector += COPIED / 2
            else:
                vector += lanes * gathered(x.strides[axis], calls * columns, self.caches)
        row = ROW * (1 + bool(columns % lanes)) + ceil_div(columns, lanes) * vector
        out = epilogue.outputs[0]
        is_one_run = out.strides[self.axis_in(ROWS)] == columns * out.element.size
        if not is_one_run and math.prod(epilogue.shape) * out.element.size > self.caches.l2:
            row += FAR_RUN

        call, sums = 2 * CALL + rows * row, math.prod(counts) * self.problem.method.sums.size
        if self.turn:
            call += ceil_div(rows, lanes) * ceil_div(columns, lanes) * lanes * TRANSPOSED
            sums *= 2
        from_l2 = sums / self.target.vector_bytes * (sums > self.caches.l1 // 2)
        return calls * call + from_l2 + 2 * spilt(sums, self.caches)

    @property
    def _far_run(self) -> float:
        """The cycles to start a run in x."""
        return FAR_RUN * (self.problem.input_bytes > self.caches.l2)

    def _copied_rows(self, window: Window) -> tuple[int, int, float]:
        """For one channel: how many rows are copied, their length, and in how many runs."""
        axes = zip(window.axes, self.problem.extents, strict=True)
        *counts, width = (
            min(x.positions, ceil_div(extent.length, x.spacing)) for x, extent in axes
        )
        if window.joins:
            width *= counts.pop()
        rows = math.prod(counts) * math.prod(axis.segments for axis in window.axes)
        follow = self.blocks[-1] >= self.problem.extents[-1].outputs and not window.joins
        return rows, width, rows / counts[-1] if follow else rows

    def _beside_weights(self, work: float, size: int) -> float:
        """`size` is that of an item's weights. A model's are in memory when a layer starts.

        So the first box of each thread waits for them, and the later ones cannot make up for that.
        """
        *boxes, groups, blocks = self.grid
        whole = size * groups * blocks
        cold = 1 if whole > self.caches.l3 // 2 else min(_FIRST_BOXES / math.prod(boxes), 1)
        waits = size / FROM_MEMORY, size / FROM_L3 * (whole > self.caches.l2 // 2)
        first, later = (max(work, x) + _UNHIDDEN * min(work, x) for x in waits)
        return cold * first + (1 - cold) * later
