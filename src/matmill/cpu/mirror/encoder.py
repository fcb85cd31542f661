"""A mirroring as a job."""

from matmill.cpu.mirror.kernel import Reflection
from matmill.cpu.mirror.plan import Mirroring
from matmill.cpu.runtime.grid import EncodedJob, Grid
from matmill.layout.axes import ceil_div


def encode_mirroring(plan: Mirroring) -> EncodedJob:
    (*batch, length, _), (*strides, row, column) = plan.shape, plan.view.strides
    blocks, still = ceil_div(length, plan.block), (0,) * len(batch)
    grid = Grid((*batch, blocks, blocks))
    grid.counter((*still, plan.block, 0))
    grid.counter((*still, 0, plan.block))
    grid.operand(plan.view.slot, plan.view.offset, (*strides, 0, 0))
    details = Reflection.pack(length=length, block=plan.block, row_stride=row, column_stride=column)
    return grid.job(plan.driver, details, plan.cycles, plan.threads)
