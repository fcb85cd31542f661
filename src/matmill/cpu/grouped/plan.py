"""The plan of a grouped product: how its columns are cut, and a product for each height."""

import itertools
from typing import NamedTuple

from matmill.cpu.gemm.encoder import encode_product
from matmill.cpu.gemm.method import prepacked_segments
from matmill.cpu.gemm.plan import Plan
from matmill.cpu.grouped.kernel import Dispatcher, GroupedJob, Moving
from matmill.cpu.runtime.grid import EncodedJob, Grid
from matmill.cpu.runtime.job import FIRST_SLOT, threads_for
from matmill.jit.compiler import BASELINE
from matmill.jit.records import WORD, pack_words
from matmill.layout.axes import ceil_div
from matmill.layout.sizes import largest, minimum

#: With so many rows a product is near its peak. Each height takes a millisecond to plan.
TALLEST = 48
_ITEMS_PER_THREAD = 8
#: Each block of columns quantizes its rows again, which narrower ones would not pay for.
_NARROWEST = 128


class Operand(NamedTuple):
    """One of the product's arrays, by its strides."""

    row: int
    group: int
    column: int


class GroupedPlan(NamedTuple):
    groups: int
    rows: int
    depth: int
    columns: int
    #: The columns of a block.
    width: int
    #: For 1 row, 2 rows and so on, by one block of columns on one thread.
    products: tuple[Plan, ...]
    operands: tuple[Operand, ...]
    limit: int

    @property
    def pieces(self) -> int:
        """The most that there can be."""
        return minimum(self.groups, self.rows) + (self.rows - 1) // len(self.products)

    @property
    def cycles(self) -> float:
        """If the rows are spread evenly."""
        rows = largest(self.rows)
        height = min(ceil_div(rows, largest(self.groups)), len(self.products))
        product = self.products[height - 1]
        return product.cycles * ceil_div(rows, height) * self.columns / self.width

    @property
    def threads(self) -> int:
        return threads_for(self.cycles, self.limit)


def block_columns(groups: int, rows: int, shape: tuple[int, int], unit: int, limit: int) -> int:
    """The widest equal blocks of whole panels that keep the threads busy. It changes no bit."""
    (depth, columns), pieces = shape, max(min(groups, rows), rows // TALLEST)
    widths = [x for x in range(unit, columns, unit) if not columns % x and x >= _NARROWEST]
    segments = prepacked_segments(depth, columns)
    widths = [x for x in widths if prepacked_segments(depth, x) == segments] + [columns]
    wanted = _ITEMS_PER_THREAD * limit if limit > 1 else 1
    return max((x for x in widths if pieces * columns // x >= wanted), default=widths[0])


def encode_grouped(plan: GroupedPlan) -> EncodedJob:
    arrays, width = len(plan.operands), plan.width
    jobs = [encode_product(x, FIRST_SLOT + arrays).code for x in plan.products]
    offsets = itertools.accumulate(map(len, jobs[:-1]), initial=GroupedJob.size + len(jobs) * WORD)
    record = GroupedJob.pack(
        groups=plan.groups,
        rows=plan.rows,
        tallest=len(jobs),
        arrays=arrays,
        moving=b"".join(Moving.pack(row=x.row, group=x.group) for x in plan.operands),
    )
    grid = Grid((plan.pieces, plan.columns // width))
    grid.counter((1, 0))
    grid.counter((0, 1))
    grid.operand(FIRST_SLOT + arrays, 0)
    for slot, x in enumerate(plan.operands, FIRST_SLOT):
        grid.operand(slot, 0, (0, x.column * width))
    details = b"".join([record, pack_words(list(offsets)), *jobs])
    return grid.job(Dispatcher(BASELINE), details, plan.cycles, plan.threads)
