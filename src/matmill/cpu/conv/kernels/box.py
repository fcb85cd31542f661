"""What the drivers of convolutions share: an item's box of pixels, its window and its epilogue."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from matmill.cpu.conv import records
from matmill.cpu.conv.records import Convolving, HeldWindow, Sliding, Span
from matmill.cpu.gemm.kernels.epilogue import EPILOGUE
from matmill.cpu.pack.records import PACK
from matmill.cpu.runtime.job import MAX_OPERANDS, Address, Integer, Item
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
    job, held = Convolving(item.details), HeldWindow(item.scratch)
    with fn.when(item.fresh != 0):
        held.box = -1
        clear(fn, item.scratch + job.zeros, job.zero_bytes)
    with item.each():
        yield Box(item, job)
        held.box, held.x = item.number(records.BOX), item.address(records.X)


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
        self.axes = [job.axes[axis] for axis in range(records.AXES)]
        firsts = list(zip(self.axes, map(item.number, range(records.AXES)), strict=True))
        self.counts = [(axis.outputs - first).at_most(axis.block) for axis, first in firsts]
        #: Where in x its first patch starts. That may be in the padding.
        self.starts = [first * axis.stride - axis.before for axis, first in firsts]
        self.pixels = math.prod(self.counts[1:], start=self.counts[0])
        self.columns = (job.columns - item.number(records.FIRST_COLUMN)).at_most(job.block_columns)
        self.x, self.window = item.address(records.X), self.scratch + job.window
        held, self.is_packed = HeldWindow(self.scratch), job.packing.kernel != 0
        self.is_new = held.box != item.number(records.BOX)
        self.has_new_input = self.is_new | (held.x != self.x)

    def dense_strides(self, pitch: Value) -> list[Value]:
        """The strides of its pixels, if they follow each other."""
        return [math.prod(self.counts[axis + 1 :], start=pitch) for axis in range(records.AXES)]

    def packed_origin(self, channels: Value) -> Value:
        """The corner of its first patch: in x, or in a window of pixels, which this fills."""
        fn, packing = self.fn, self.job.packing

        def copy(source: Value, destination: Value, pixels: Value) -> None:
            window = (0, pixels, 0, channels)
            fn.call(packing.kernel, PACK, packing.address, source, *window, destination, 0)

        with fn.when(self.is_packed & self.has_new_input):
            with fn.when(self.is_new):
                self.find_spans()
            self.fill_window(self.x, self.window, copy)
        return self.is_packed.select(self.window, self.corner_in_place())

    def corner_in_place(self) -> Value:
        return self.x + dotted(self.starts, [axis.step for axis in self.axes])

    def weights_of(self, column: Value, type: Type, target: Target) -> tuple[Value, Value]:
        """The address of a column's first weight, and the bytes to its next."""
        line = self.item.number(records.FIRST_LINE) + column
        width = target.lanes(type) * target.panel_vectors
        panel = line - line % width
        offset = panel * self.job.line_bytes + line % width * type.size
        start = self.item.address(records.WEIGHTS) + offset
        return start, (self.job.lines - panel).at_most(width) * type.size

    def find_spans(self) -> None:
        """Say which parts of the window are not padding."""
        for axis, corner in zip(self.axes, self.starts, strict=True):
            with self.fn.loop(axis.segments) as segment:
                start = corner + segment * axis.dilation
                bounds = ((bound - start).at_least(0) for bound in (start.like(0), axis.length))
                first, end = ((bound + axis.spacing - 1) // axis.spacing for bound in bounds)
                span = self._spans(axis)[segment]
                span.source = (start + first * axis.spacing) * axis.step
                span.destination = segment * axis.segment_pitch + first * axis.pitch
                span.count = end.at_most(axis.positions) - first

    def fill_window(
        self, source: Value, destination: Value, copy: Callable[[Value, Value, Value], None]
    ) -> None:
        """Call `copy(source, destination, pixels)` for each row, in the window's order."""
        fn, rows = self.fn, records.AXES - 2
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

    def epilogue(self, sums: Value, strides: Sequence[Operand]) -> None:
        """`strides` are those of the sums, for the pixels' axes and then the columns."""
        fn, item, epilogue = self.fn, self.item, self.job.epilogue
        counts = [*self.counts, self.columns]

        def counts_in(role: int) -> list[Value]:
            return [(epilogue.roles[i].value == role).select(n, 1) for i, n in enumerate(counts)]

        rows, columns = (
            math.prod(counts_in(role), start=1) for role in (records.ROWS, records.COLUMNS)
        )
        addresses, job = Address(fn.stack(MAX_OPERANDS * WORD)), item.job.address
        with nested_loops(fn, counts_in(records.LOOP)) as index:
            addresses[0].value = block = sums + dotted(index, strides)
            with fn.when(epilogue.turn.kernel != 0):
                addresses[0].value = turned = self.scratch + epilogue.turned
                turn, window = epilogue.turn, (0, rows, 0, columns)
                fn.call(turn.kernel, PACK, turn.address, block, *window, turned, 0)
            with fn.loop(epilogue.arrays) as array:
                own = Integer(job + epilogue.strides)[array * len(counts)]
                offset = dotted(index, [own[axis].value for axis in range(len(counts))])
                addresses[array + 1].value = (
                    item.address(records.EPILOGUE_OPERANDS + array) + offset
                )
            lists = addresses.address, job + epilogue.block_strides
            fn.call(epilogue.kernel, EPILOGUE, *lists, rows, columns, 0)

    def _spans(self, axis: Sliding) -> Span:
        return Span(self.scratch + axis.spans)
