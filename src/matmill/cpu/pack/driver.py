"""The loop nest of a packing job, and its encoder. An item is a few panels, for a range of k."""

from typing import NamedTuple

from matmill.cpu.gemm.kernels.saturation_safe import SafePacker
from matmill.cpu.pack.elements import Packer
from matmill.cpu.pack.plan import DESTINATION_SLOT, SCALES_SLOT, SOURCE_SLOT, PackPlan
from matmill.cpu.pack.records import PACK, Packing
from matmill.cpu.runtime.grid import EncodedJob, Grid
from matmill.cpu.runtime.job import WORK, Item
from matmill.jit.compiler import BASELINE, address_of
from matmill.jit.function import Function, signed
from matmill.jit.isa import Isa
from matmill.jit.records import Field, Nested, Record
from matmill.jit.types import f32
from matmill.layout.axes import ceil_div, compact_strides

FIRST_LINE, FIRST_K, SOURCE, DESTINATION, SCALES = range(5)


class PackJob(Record):
    """The `details` of a job."""

    packing = Nested(Packing)
    #: The line at which this job stops.
    end = Field()
    block_lines = Field()
    block_depth = Field()
    #: Whether the call brings scales.
    scaled = Field()


class PackDriver(NamedTuple):
    target: Isa

    @signed(WORK)
    def generate(self, fn: Function) -> None:
        item = Item(fn)
        job = PackJob(item.details)
        packing = job.packing
        with item.each():
            line, k = item.number(FIRST_LINE), item.number(FIRST_K)
            lines = (job.end - line).at_most(job.block_lines)
            depth = (packing.depth - k).at_most(job.block_depth)
            source = item.address(SOURCE)
            rest = item.address(DESTINATION), (job.scaled != 0).select(item.address(SCALES), 0)
            fn.call(packing.kernel, PACK, packing.address, source, line, lines, k, depth, *rest)


def encode_pack(sweep: PackPlan) -> EncodedJob:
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
    packing = Packing.pack(
        kernel=address_of(sweep.kernel),
        lines=lines,
        depth=depth,
        line_stride=view.strides[-1],
        depth_stride=source.depth_stride,
        panel_stride=to.panel_stride,
        step_stride=to.step_stride,
    )
    details = PackJob.pack(
        packing=packing,
        end=sweep.end,
        block_lines=block,
        block_depth=to.depth,
        scaled=isinstance(sweep.kernel, Packer | SafePacker) and source.quantizes,
    )
    return grid.job(PackDriver(BASELINE), details, sweep.cycles, sweep.threads)
