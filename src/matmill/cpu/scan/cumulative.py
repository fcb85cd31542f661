"""Cumulative sums and their kin. Each line is summed in order, as in NumPy, so no sum can fall."""

import math
from typing import NamedTuple

from matmill.cpu.runtime.grid import GridPlan, in_blocks
from matmill.cpu.runtime.job import COLD_BYTES_PER_CYCLE, WORK, Item, threads_for
from matmill.expr.functions import FUNCTIONS
from matmill.expr.reductions import neutral
from matmill.formats.elements import arithmetic
from matmill.formats.strided import Strided
from matmill.jit.function import Function, signed
from matmill.jit.records import Field, Record
from matmill.jit.types import Type
from matmill.jit.values import Value
from matmill.jit.vectors import Count, sweep_abreast
from matmill.layout.axes import Axis, ceil_div, merge_axes, round_up
from matmill.layout.sizes import largest
from matmill.targets.target import Target

FIRST_LINE, SOURCE, RESULT = range(3)
#: Lines that lie apart go so many at a time, which hides the latency of each one's sum.
_ABREAST = 4
#: Lines that lie side by side advance together by so many steps, each a stream to prefetch.
_STREAMS = 8
#: The most lines of an item, and the elements that make one worth finding.
_MOST_LINES, _ELEMENTS = 1024, 4096


class CumulativeJob(Record):
    """The `details` of a job. An item is a block of whole lines."""

    lines = Field()
    block = Field()
    length = Field()
    #: How far all the item's lines get before any goes on.
    stretch = Field()
    #: From one element of a line to the next, and from one line to the next.
    source_step = Field()
    result_step = Field()
    source_pitch = Field()
    result_pitch = Field()


class Cumulative(NamedTuple):
    """The lanes run across the lines."""

    target: Target
    function: str
    #: The type of the running totals.
    total: Type
    source: Strided
    result: Strided

    @property
    def is_side_by_side(self) -> bool:
        return self.source.spacing == self.result.spacing == "dense"

    @signed(WORK)
    def generate(self, fn: Function) -> None:
        item = Item(fn)
        job, working = CumulativeJob(item.details), arithmetic(self.total)
        identity, combine = _identity(self.function, working), FUNCTIONS[self.function].emit
        with item.each(), fn.loop(job.length, step=job.stretch) as first:
            lines = (job.lines - item.number(FIRST_LINE)).at_most(job.block)
            end = (first + job.stretch).at_most(job.length)
            steps, pitches = (
                (job.source_step, job.result_step),
                (job.source_pitch, job.result_pitch),
            )

            def advance(line: Value, lanes: int, count: Count) -> None:
                saved, type = item.scratch + line * working.size, working.vector(lanes)
                total = fn.variable((first == 0).select(identity, saved.load(type)))
                source = item.address(SOURCE) + line * pitches[0]
                result = item.address(RESULT) + line * pitches[1]
                with fn.loop(end, start=first) as i:
                    x = self.source.load(fn, source + i * steps[0], pitches[0], lanes, count)
                    rounded = combine(total.value, x.cast(working)).cast(self.total)
                    total.value = rounded.cast(working)
                    self.result.store(fn, result + i * steps[1], pitches[1], rounded, count)
                saved.store(total.value)

            if self.is_side_by_side:
                sweep_abreast(fn, lines, self.target.lanes(working), 1, advance)
            else:
                sweep_abreast(fn, lines, 1, _ABREAST, advance)


def _identity(function: str, type: Type) -> float:
    if function == "add":
        return -0.0 if type.is_float else 0
    return neutral({"multiply": "prod", "minimum": "min"}.get(function, "max"), type)


def plan_cumulative(
    kernel: Cumulative, along: Axis, others: list[Axis], thread_limit: int
) -> GridPlan:
    """The axes have strides for the source and the result. The kernel's spacings are filled in."""
    outer = merge_axes(sorted(others, key=lambda axis: -abs(axis.strides[1])))
    across = outer.pop() if outer else Axis(1, (0, 0))
    sides = zip((kernel.source, kernel.result), across.strides, strict=True)
    source, result = (
        x._replace(spacing="dense" if pitch == x.element.size else "spaced") for x, pitch in sides
    )
    kernel = kernel._replace(source=source, result=result)
    length, lines = largest(along.length), largest(across.length)
    shape = (*(axis.length for axis in outer), across.length, along.length)
    each = FUNCTIONS[kernel.function].cost / 2 + result.element.size / COLD_BYTES_PER_CYCLE
    cycles = math.prod(map(largest, shape)) * each
    threads = threads_for(cycles, thread_limit)
    if kernel.is_side_by_side:
        block, stretch = round_up(ceil_div(lines, threads), kernel.target.vector_bytes), _STREAMS
    else:
        block, stretch = round_up(ceil_div(_ELEMENTS, length), _ABREAST), length
    block = min(block, _MOST_LINES)
    details = CumulativeJob.pack(
        lines=across.length,
        block=block,
        length=along.length,
        stretch=stretch,
        **dict(zip(("source_step", "result_step"), along.strides, strict=True)),
        **dict(zip(("source_pitch", "result_pitch"), across.strides, strict=True)),
    )
    verb, axes = f"accumulate by {kernel.function}", in_blocks(outer, across, block)
    return GridPlan(kernel, verb, shape, axes, details, cycles, threads)
