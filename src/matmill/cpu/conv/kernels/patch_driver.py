"""The loop nest of a convolution whose lanes run across the output channels."""

from typing import NamedTuple

from matmill.cpu.conv.kernels.box import Box, each_box
from matmill.cpu.conv.kernels.patch_dot import PatchCall
from matmill.cpu.conv.kernels.patch_table import list_pixels, write_table
from matmill.cpu.conv.kernels.winograd_driver import Tiles
from matmill.cpu.conv.records import FIRST_LINE, WEIGHTS
from matmill.cpu.gemm.kernels.tile import DOT
from matmill.cpu.runtime.job import WORK
from matmill.jit.function import Function, Signature
from matmill.jit.types import Type, boolean
from matmill.jit.values import Value
from matmill.targets.target import Target


class Convolver(NamedTuple):
    target: Target
    #: The type of the sums, if they come from Winograd's method.
    winograd: Type | None = None

    @property
    def signature(self) -> Signature:
        return WORK

    def generate(self, fn: Function) -> None:
        fn.align_spills()
        with each_box(fn) as box:
            job = box.job
            origin, sums = box.staged_origin(job.channels), box.scratch + job.sums
            if self.winograd:
                self._by_winograd(box, origin, sums, self.winograd)
            else:
                has_moved = box.is_staged.select(box.is_new, box.has_new_input)
                _sum_directly(box, origin, sums, box.is_new, has_moved)
            box.finish(sums, [*box.dense_strides(job.sums_pitch), job.sum_bytes])

    def _by_winograd(self, box: Box, origin: Value, sums: Value, type: Type) -> None:
        """The transforms spread a NaN or an infinity over its tile, so such sums are redone."""
        fn, job, tiles = box.fn, box.job, Tiles(box)
        with fn.when(box.has_new_input):
            tiles.transform(origin)
        with fn.when(tiles.multiply(sums)):
            direct, always = box.scratch + job.winograd.direct, fn.constant(boolean, 1)
            _sum_directly(box, origin, direct, always, always)
            vector = type.vector(self.target.lanes(type))
            with fn.loop(box.pixels * job.sums_pitch, step=vector.size) as offset:
                fast, slow = ((x + offset).load(vector) for x in (sums, direct))
                (sums + offset).store((fast * 0.0 == 0.0).select(fast, slow))


def _sum_directly(box: Box, origin: Value, sums: Value, is_new: Value, has_moved: Value) -> None:
    """The last item's pixels still hold unless the box `is_new`, and its table unless it moved."""
    fn, job = box.fn, box.job
    with fn.when(is_new):
        list_pixels(box)
    call = PatchCall(fn.stack(PatchCall.size))
    call.table, call.table_pitch = box.scratch + job.table, job.table_pitch
    call.tiles = (box.pixels + job.tile_rows - 1) // job.tile_rows
    call.sums, call.rows = sums, box.scratch + job.pixels
    call.panel_stride = job.width * job.line_bytes
    weights = box.item.address(WEIGHTS) + box.item.number(FIRST_LINE) * job.line_bytes
    whole, rest = box.columns // job.width, box.columns % job.width
    call.narrow_stride = rest * job.step_bytes
    tap_bytes = job.steps_per_tap * job.width * job.step_bytes
    call.ahead_step = (job.width * job.step_bytes + call.tiles - 1) // call.tiles

    with fn.loop(job.taps, step=job.chunk) as first:
        end = (first + job.chunk).at_most(job.taps)
        with fn.when(has_moved | (job.chunk < job.taps)):
            write_table(box, origin, first, end)
        call.adds, call.first_byte = first, first * tap_bytes
        next_item = box.columns * job.line_bytes
        call.following = weights + (end < job.taps).select(end * tap_bytes, next_item)
        with fn.when(whole > 0):
            call.weights, call.panels, call.first_column = weights, whole, 0
            fn.call(job.dots[0].value, DOT, call.address)
        with fn.when(rest > 0):
            call.weights, call.panels = weights + whole * call.panel_stride, 1
            call.first_column = whole * job.width
            fn.call(job.dots[1].value, DOT, call.address)
