"""What the drivers of convolutions share: an item's box of pixels, its window and its finish."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from matmill.cpu.conv.records import (
    AXES,
    BOX,
    COLUMNS,
    FINISH_OPERANDS,
    FIRST_COLUMN,
    FIRST_LINE,
    LOOP,
    ROWS,
    WEIGHTS,
    Convolving,
    Held,
    Sliding,
    Span,
    X,
)
from matmill.cpu.gemm.kernels.block import FINISH
from matmill.cpu.pack.records import STAGE
from matmill.cpu.runtime.item import Item
from matmill.cpu.runtime.job import MAX_OPERANDS, Address, Integer
from matmill.jit.function import Function
from matmill.jit.records import WORD
from matmill.jit.types import Type, i8, u64
from matmill.jit.values import Operand, Value
from matmill.layout.axes import CACHE_LINE
from matmill.targets.target import Target


@contextmanager
def each_box(fn: Function) -> Iterator["Box"]:
    """Loop over the items of a task."""
    item = Item(fn)
    job, held = Convolving(item.details), Held(item.scratch)
    with fn.when(item.fresh != 0):
        held.box = -1
        clear(fn, item.scratch + job.zeros, job.zero_bytes)
    with item.each():
        yield Box(item, job)
        held.box, held.x = item.number(BOX), item.address(X)


@contextmanager
def nested_loops(fn: Function, counts: Sequence[Operand]) -> Iterator[list[Value]]:
    with ExitStack() as stack:
        yield [stack.enter_context(fn.loop(count)) for count in counts]


def clear(fn: Function, start: Value, size: Value) -> None:
    """Whole cache lines."""
    with fn.loop(size, step=CACHE_LINE) as offset:
        (start + offset).store(fn.constant(i8.vector(CACHE_LINE), 0))


def is_within(index: Value, length: Value) -> Value:
    """Whether 0 <= index < length."""
    return index.bitcast(u64) < length.bitcast(u64)


def dotted(indices: Sequence[Value], strides: Sequence[Operand]) -> Value:
    first, *others = (index * stride for index, stride in zip(indices, strides, strict=True))
    return sum(others, first)


class Box:
    def __init__(self, item: Item, job: Convolving) -> None:
        self.fn, self.item, self.job, self.scratch = item.fn, item, job, item.scratch
        self.axes = [job.axes[axis] for axis in range(AXES)]
        firsts = list(zip(self.axes, map(item.number, range(AXES)), strict=True))
        self.counts = [(axis.outputs - first).at_most(axis.block) for axis, first in firsts]
        #: Where in x its first patch starts. That may be in the padding.
        self.starts = [first * axis.stride - axis.before for axis, first in firsts]
        self.pixels = math.prod(self.counts[1:], start=self.counts[0])
        self.columns = (job.columns - item.number(FIRST_COLUMN)).at_most(job.block_columns)
        self.x, self.window = item.address(X), self.scratch + job.window
        held, self.is_staged = Held(self.scratch), job.staging.kernel != 0
        self.is_new = held.box != item.number(BOX)
        self.has_new_input = self.is_new | (held.x != self.x)

    def dense_strides(self, pitch: Value) -> list[Value]:
        """Of its pixels, if they follow each other."""
        return [math.prod(self.counts[axis + 1 :], start=pitch) for axis in range(AXES)]

    def staged_origin(self, channels: Value) -> Value:
        """The corner of its first patch: in x, or in a window of pixels, which this fills."""
        fn, staging = self.fn, self.job.staging

        def copy(source: Value, destination: Value, pixels: Value) -> None:
            window = (0, pixels, 0, channels)
            fn.call(staging.kernel, STAGE, staging.address, source, *window, destination, 0)

        with fn.when(self.is_staged & self.has_new_input):
            with fn.when(self.is_new):
                self.find_spans()
            self.fill_window(self.x, self.window, copy)
        return self.is_staged.select(self.window, self.corner_in_place())

    def corner_in_place(self) -> Value:
        return self.x + dotted(self.starts, [axis.step for axis in self.axes])

    def weights_of(self, column: Value, type: Type, target: Target) -> tuple[Value, Value]:
        """In panels of the sums' type: a column's first weight, and the bytes to its next."""
        line, width = (
            self.item.number(FIRST_LINE) + column,
            target.lanes(type) * target.panel_vectors,
        )
        panel = line - line % width
        start = self.item.address(WEIGHTS) + (
            panel * self.job.line_bytes + line % width * type.size
        )
        return start, (self.job.lines - panel).at_most(width) * type.size

    def find_spans(self) -> None:
        """Say which parts of the window are not padding."""
        for axis, corner in zip(self.axes, self.starts, strict=True):
            with self.fn.loop(axis.segments) as segment:
                start = corner + segment * axis.dilation
                first, end = (
                    ((bound - start).at_least(0) + axis.spacing - 1) // axis.spacing
                    for bound in (start.like(0), axis.length)
                )
                span = self._spans(axis)[segment]
                span.source = (start + first * axis.spacing) * axis.step
                span.destination = segment * axis.segment_pitch + first * axis.pitch
                span.count = end.at_most(axis.positions) - first

    def fill_window(
        self, source: Value, destination: Value, copy: Callable[[Value, Value, Value], None]
    ) -> None:
        """Call `copy(source, destination, pixels)` for each row, in the window's order."""
        fn, rows = self.fn, AXES - 2
        with ExitStack() as stack:
            spans = [self._spans(x)[stack.enter_context(fn.loop(x.segments))] for x in self.axes]
            for span in spans:
                source, destination = source + span.source, destination + span.destination
            counts, joins = [span.count for span in spans], self.job.joins != 0
            pixels = joins.select(counts[rows] * counts[-1], counts[-1])
            counts[rows] = joins.select(counts[rows].at_most(1), counts[rows])
            steps = [axis.spacing * axis.step for axis in self.axes[:-1]]
            pitches = [axis.pitch for axis in self.axes[:-1]]
            with fn.when(counts[-1] > 0), nested_loops(fn, counts[:-1]) as index:
                copy(source + dotted(index, steps), destination + dotted(index, pitches), pixels)

    def finish(self, sums: Value, strides: Sequence[Operand]) -> None:
        """`strides` are those of the sums, for the pixels' axes and then the columns."""
        fn, item, finishing = self.fn, self.item, self.job.finishing
        counts = [*self.counts, self.columns]

        def counts_in(role: int) -> list[Value]:
            return [(finishing.roles[i].value == role).select(n, 1) for i, n in enumerate(counts)]

        rows, columns = (math.prod(counts_in(role), start=1) for role in (ROWS, COLUMNS))
        addresses, job = Address(fn.stack(MAX_OPERANDS * WORD)), item.job.address
        with nested_loops(fn, counts_in(LOOP)) as index:
            addresses[0].value = block = sums + dotted(index, strides)
            with fn.when(finishing.turn.kernel != 0):
                addresses[0].value = turned = self.scratch + finishing.turned
                turn, window = finishing.turn, (0, rows, 0, columns)
                fn.call(turn.kernel, STAGE, turn.address, block, *window, turned, 0)
            with fn.loop(finishing.arrays) as array:
                own = Integer(job + finishing.strides)[array * len(counts)]
                offset = dotted(index, [own[axis].value for axis in range(len(counts))])
                addresses[array + 1].value = item.address(FINISH_OPERANDS + array) + offset
            lists = addresses.address, job + finishing.block_strides
            fn.call(finishing.kernel, FINISH, *lists, rows, columns, 0)

    def _spans(self, axis: Sliding) -> Span:
        return Span(self.scratch + axis.spans)
