"""Hands each run of rows to the job of an ordinary product, which was planned for so many rows.

So it takes every format, and gives the bits of that product. A group's rows are cut into even
*pieces*. An item is a block of the columns of one piece. It finds its piece by counting, so the
items that have one come first, whichever groups are empty.
"""

from typing import NamedTuple

from matmill.cpu.runtime.job import FIRST_SLOT, JOB_SLOT, WORK, Integer, Invocation, Item, Job
from matmill.jit.function import Function, signed
from matmill.jit.isa import Isa
from matmill.jit.records import Field, Nested, Record
from matmill.jit.types import u8
from matmill.jit.values import Value

#: The grid's operands. The product's own arrays follow, with the result as the last.
PIECE, BLOCK, ENDS, ARRAYS = range(4)
#: x, the matrices, their sums and their scales, and the result.
MOST_ARRAYS = 5


class Moving(Record):
    """The strides of one of the product's arrays."""

    row = Field()
    group = Field()


class GroupedJob(Record):
    """The `details` of a job. For each height from 1 on, the offset of a job follows it."""

    groups = Field()
    rows = Field()
    tallest = Field()
    arrays = Field()
    moving = Nested(Moving, MOST_ARRAYS)


class Dispatcher(NamedTuple):
    target: Isa

    @signed(WORK)
    def generate(self, fn: Function) -> None:
        item = Item(fn)
        job, inner = GroupedJob(item.details), Invocation(fn.stack(Invocation.size))
        inner.upcoming_blocks.count = 0
        with item.each():
            ends, start = Integer(item.address(ENDS)), fn.variable(0)
            piece = fn.variable(item.number(PIECE))
            with fn.loop(job.groups) as group:
                rows = (ends[group].value - start.value).at_least(0)
                with fn.when(rows > 0):
                    pieces, own = (rows + job.tallest - 1) // job.tallest, piece.value
                    with fn.when((own >= 0) & (own < pieces)):
                        first, end = (start.value + rows * x // pieces for x in (own, own + 1))
                        _multiply(item, job, inner, group, first, end - first)
                    piece.value, start.value = own - pieces, start.value + rows
            with fn.when((item.number(PIECE) == 0) & (item.number(BLOCK) == 0)):
                _clear_from(item, job, start.value)


def _multiply(
    item: Item, job: GroupedJob, inner: Invocation, group: Value, first: Value, rows: Value
) -> None:
    fn, offsets = item.fn, Integer(job.address + GroupedJob.size)
    product = Job(job.address + offsets[rows - 1].value)
    inner.arrays[JOB_SLOT].value = product.address
    with fn.loop(job.arrays) as number:
        offset = job.moving[number].row * first + job.moving[number].group * group
        inner.arrays[number + FIRST_SLOT].value = item.address(number + ARRAYS) + offset
    with fn.loop(product.tasks) as task:
        fn.call(product.work, WORK, inner.address, task, item.scratch, (task == 0).select(1, 0))


def _clear_from(item: Item, job: GroupedJob, first: Value) -> None:
    """The rows after the last group's are zeros."""
    out, stride = item.address(job.arrays + (ARRAYS - 1)), job.moving[job.arrays - 1].row
    with item.fn.loop(job.rows * stride, start=first * stride) as offset:
        (out + offset).store(item.fn.constant(u8, 0))
