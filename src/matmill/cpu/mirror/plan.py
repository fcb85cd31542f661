"""Plans and encodes the jobs that complete a symmetric product from its upper triangle."""

import math
from typing import NamedTuple

from matmill.cpu.gemm.plan import Plan
from matmill.cpu.gemm.problem import View
from matmill.cpu.mirror.kernel import Mirror, Reflection
from matmill.cpu.runtime.grid import EncodedJob, Grid
from matmill.cpu.runtime.job import COLD_BYTES_PER_CYCLE, FIRST_SLOT, threads_for
from matmill.formats.strided import Strided
from matmill.layout.axes import Shape, ceil_div, round_up
from matmill.layout.sizes import largest

#: A block's rows are a page long, for the hardware's prefetcher, unless threads need more blocks.
_BLOCK_BYTES = 4096


class MirrorPlan(NamedTuple):
    driver: Mirror
    shape: Shape
    #: The job's only array.
    view: View
    block: int
    cycles: float
    threads: int


def plan_mirrors(plan: Plan) -> list[MirrorPlan]:
    """Plan a mirroring job for each output."""
    ((lhs, rhs, *_),), shape, plans = plan.problem.products, plan.problem.shape, []
    for view in plan.problem.outputs:
        row, column = view.strides[-2:]
        by_rows, size = abs(column) <= abs(row), view.element.size
        access = Strided.of(view.element, column if by_rows else row, view.swapped)
        conjugates = view.element.is_complex and lhs.conjugated != rhs.conjugated
        driver = Mirror(plan.target, access, by_rows, conjugates)
        cycles = largest(math.prod(shape)) * size / 2 / COLD_BYTES_PER_CYCLE
        threads = threads_for(cycles, plan.thread_limit)
        share = ceil_div(largest(shape[-1]), 2 * threads - 1)
        block = min(_BLOCK_BYTES // size, round_up(share, driver.side))
        own = view._replace(slot=FIRST_SLOT)
        plans.append(MirrorPlan(driver, shape, own, block, cycles, threads))
    return plans


def encode_mirror(plan: MirrorPlan) -> EncodedJob:
    (*batch, length, _), (*strides, row, column) = plan.shape, plan.view.strides
    blocks, still = ceil_div(length, plan.block), (0,) * len(batch)
    grid = Grid((*batch, blocks, blocks))
    grid.counter((*still, plan.block, 0))
    grid.counter((*still, 0, plan.block))
    grid.operand(plan.view.slot, plan.view.offset, (*strides, 0, 0))
    details = Reflection.pack(length=length, block=plan.block, row_stride=row, column_stride=column)
    return grid.job(plan.driver, details, plan.cycles, plan.threads)
