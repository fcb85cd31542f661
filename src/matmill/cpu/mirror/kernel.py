"""The job after a symmetric product: it copies what lies above the diagonal to below it."""

from typing import NamedTuple

from matmill.cpu.runtime.job import WORK, Item
from matmill.formats.strided import Strided
from matmill.jit.complex_lanes import conjugated
from matmill.jit.function import Function, signed
from matmill.jit.records import Field, Record
from matmill.jit.types import f32
from matmill.jit.values import Value
from matmill.jit.vectors import transpose
from matmill.targets.target import Target

#: The grid's operands. The first two count the rows and the columns before the block.
FIRST_ROW, FIRST_COLUMN, MATRIX = range(3)


class Reflection(Record):
    """The `details` of a job. Its items are square blocks of the whole matrix."""

    length = Field()
    block = Field()
    row_stride = Field()
    column_stride = Field()


class Mirror(NamedTuple):
    target: Target
    #: How the elements lie along the axis with the shorter stride, and whether that is a row.
    access: Strided
    by_rows: bool
    conjugates: bool

    @property
    def side(self) -> int:
        """The side of the squares that are transposed in registers. No matrix may be smaller."""
        return min(self.target.lanes(self.access.element), self.target.lanes(f32))

    @signed(WORK)
    def generate(self, fn: Function) -> None:
        item, side = Item(fn), self.side
        job = Reflection(item.details)
        with item.each():
            top, left = item.number(FIRST_ROW), item.number(FIRST_COLUMN)
            bottom = (top + job.block).at_most(job.length)
            with (
                fn.loop(bottom, start=top, step=side) as nominal_row,
                fn.loop((left + job.block).at_most(nominal_row + 1), start=left, step=side) as x,
            ):
                # The last square overlaps the one before it.
                row, column = (first.at_most(job.length - side) for first in (nominal_row, x))
                with fn.branch(column + side <= row) as (below, astride):
                    with below:
                        self._copy(item, job, row, column, side)
                    with (
                        astride,
                        fn.loop(row + side, start=row) as i,
                        fn.loop((column + side).at_most(i), start=column) as j,
                    ):
                        self._copy(item, job, i, j, 1)

    def _copy(self, item: Item, job: Reflection, row: Value, column: Value, side: int) -> None:
        """Fill the square that starts there."""
        strides = job.row_stride, job.column_stride
        far, near = strides if self.by_rows else strides[::-1]
        source = item.address(MATRIX) + (column * strides[0] + row * strides[1])
        destination = item.address(MATRIX) + (row * strides[0] + column * strides[1])
        for i in range(side if side > 1 else 0):  # What the next row of squares will touch.
            (source + far * i + strides[1] * 2 * side).prefetch(level=2)
            (destination + far * i + strides[0] * side).prefetch(level=2)
        lines = [self.access.load(item.fn, source + far * i, near, side, None) for i in range(side)]
        for i, line in enumerate(transpose(lines)):
            value = conjugated(line) if self.conjugates else line
            self.access.store(item.fn, destination + far * i, near, value, None)
