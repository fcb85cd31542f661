"""A look-up as a job."""

from matmill.cpu.gather.kernels import Picking
from matmill.cpu.gather.plan import INDICES, PICKED, TABLE, Lookup
from matmill.cpu.pack.records import Staging
from matmill.cpu.runtime.grid import EncodedJob, Grid
from matmill.cpu.runtime.job import FIRST_SLOT
from matmill.jit.compiler import address_of
from matmill.layout.axes import ceil_div


def encode_lookup(plan: Lookup) -> EncodedJob:
    indices, run, block = plan.indices, plan.run, plan.block
    grid = Grid([*(axis.length for axis in plan.outer), ceil_div(indices.length, block)])
    grid.counter((*[0] * len(plan.outer), block))
    staging, table_offset = b"", 0
    if plan.packed:
        factor, depth, stage = plan.packed
        table_offset = factor.view.offset
        staging = Staging.pack(
            kernel=address_of(stage),
            lines=plan.entries,
            depth=depth,
            line_stride=factor.view.strides[-1],
            depth_stride=factor.depth_stride,
            step_stride=run.strides[PICKED],
        )
    for array, offset in ((TABLE, table_offset), (INDICES, 0), (PICKED, 0)):
        strides = (*(axis.strides[array] for axis in plan.outer), block * indices.strides[array])
        grid.operand(FIRST_SLOT + array, offset, strides)
    details = Picking.pack(
        indices=indices.length,
        block=block,
        entries=plan.entries,
        entry_stride=plan.entry_stride,
        picked_stride=indices.strides[PICKED],
        run=run.length,
        table_step=run.strides[TABLE],
        picked_step=run.strides[PICKED],
        staging=staging,
    )
    return grid.job(plan.driver, details, plan.cycles, plan.threads)
