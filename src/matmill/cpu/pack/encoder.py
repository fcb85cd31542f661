"""A sweep as a job for the packer."""

from matmill.cpu.gemm.kernels.saturation_safe import Tame
from matmill.cpu.pack.driver import Packer, Packing
from matmill.cpu.pack.elements import Stage
from matmill.cpu.pack.plan import DESTINATION_SLOT, SCALES_SLOT, SOURCE_SLOT, Sweep
from matmill.cpu.pack.records import Staging
from matmill.cpu.runtime.grid import EncodedJob, Grid
from matmill.jit.compiler import BASELINE, address_of
from matmill.jit.types import f32
from matmill.layout.axes import ceil_div, compact_strides


def encode_sweep(sweep: Sweep) -> EncodedJob:
    source, to, block = sweep.transfer.source, sweep.destination, sweep.transfer.block_lines
    *batch, lines, depth = sweep.transfer.shape
    view, still, first = source.view, (0,) * len(batch), sweep.first
    grid = Grid((*batch, ceil_div(sweep.end - first, block), ceil_div(depth, to.depth)))
    grid.counter((*still, block, 0), start=first)
    grid.counter((*still, 0, to.depth))
    grid.operand(SOURCE_SLOT, view.offset, (*view.strides[:-1], 0, 0))
    for slot, offset, matrix, line, along in (
        (DESTINATION_SLOT, to.offset, to.matrix, to.line, to.depth_stride),
        (SCALES_SLOT, 0, lines * f32.size, f32.size, 0),
    ):
        strides = (*compact_strides(tuple(batch), matrix), block * line, along)
        grid.operand(slot, offset + first * line, strides)
    staging = Staging.pack(
        kernel=address_of(sweep.kernel),
        lines=lines,
        depth=depth,
        line_stride=view.strides[-1],
        depth_stride=source.depth_stride,
        panel_stride=to.panel_stride,
        step_stride=to.step_stride,
    )
    details = Packing.pack(
        staging=staging,
        end=sweep.end,
        block_lines=block,
        block_depth=to.depth,
        scaled=isinstance(sweep.kernel, Stage | Tame) and source.quantizes,
    )
    return grid.job(Packer(BASELINE), details, sweep.cycles, sweep.threads)
