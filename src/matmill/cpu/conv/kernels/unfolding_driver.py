"""A convolution on a matrix unit, which loads whole rows: each patch is first copied into one."""

from typing import NamedTuple

from matmill.cpu.conv.kernels.box import Box, each_box
from matmill.cpu.conv.kernels.patch_driver import list_pixels, write_table
from matmill.cpu.conv.records import FIRST_LINE, WEIGHTS, Runs
from matmill.cpu.gemm.kernels.tile import MICROKERNEL, KernelCall
from matmill.cpu.runtime.job import WORK, Integer
from matmill.jit.function import Function, signed
from matmill.jit.types import u8
from matmill.jit.values import Value
from matmill.jit.vectors import Count, load_vector, sweep
from matmill.targets.target import Target


class UnfoldingConvolver(NamedTuple):
    target: Target
    #: Of an element of the patches.
    size: int

    @signed(WORK)
    def generate(self, fn: Function) -> None:
        with each_box(fn) as box:
            job = box.job
            origin, sums = box.packed_origin(job.channels), box.scratch + job.sums
            with fn.when(box.is_new):
                list_pixels(box)
            with fn.loop(job.taps, step=job.chunk) as first:
                end = (first + job.chunk).at_most(job.taps)
                with fn.when(box.has_new_input | (job.chunk < job.taps)):
                    write_table(box, origin, first, end)
                    self._unfold(box, first, end)
                _multiply(box, sums, first, end, self.size)
            box.epilogue(sums, [*box.dense_strides(job.sums_pitch), job.sum_bytes])

    def _unfold(self, box: Box, first_tap: Value, end_tap: Value) -> None:
        """Each copy runs over into what comes later in its row. A tap without a run is zeros."""
        fn, job, lanes = box.fn, box.job, self.target.vector_bytes
        vector, sums_offsets = u8.vector(lanes), Integer(box.scratch + job.pixels)
        skipped, row_bytes = (
            n * job.tap_depth * self.size for n in (first_tap, end_tap - first_tap)
        )
        with fn.loop(box.pixels) as pixel:
            table = Runs(box.scratch + (job.table + pixel // job.tile_rows * job.table_pitch))
            number, within = sums_offsets[pixel].value // job.sums_pitch, pixel % job.tile_rows
            row, filled = box.scratch + (job.unfolded + number * job.unfolded_pitch), fn.variable(0)

            def clear_until(end: Value) -> None:
                with fn.loop(end, start=filled.value, step=lanes) as offset:
                    (row + offset).store(fn.constant(vector, 0))

            with fn.loop(table.count) as index:
                run = table.runs[index]
                source, start = run.rows[within].value, run.step * job.step_bytes - skipped
                clear_until(start)

                def copy(offset: Value, count: Count) -> None:
                    (row + (start + offset)).store(load_vector(fn, source + offset, vector, count))

                sweep(fn, length := run.depth * self.size, lanes, copy)
                filled.value = start + length
            clear_until(row_bytes)


def _multiply(box: Box, sums: Value, first_tap: Value, end_tap: Value, size: int) -> None:
    """The last tile runs over into spare rows. The tiles of a panel prefetch the next."""
    fn, job, call = box.fn, box.job, KernelCall(box.fn.stack(KernelCall.size))
    call.addend.start = call.claimed.start = 0
    call.depth, call.warms = (end_tap - first_tap) * job.tap_depth, 0
    call.tiles = (box.pixels + job.matrix_rows - 1) // job.matrix_rows
    call.lhs.start, call.lhs.stride = box.scratch + job.unfolded, job.unfolded_pitch
    call.lhs.next, call.rhs.next, call.rhs.step = job.unfolded_pitch * job.matrix_rows, 0, 0
    for rows in (call.partial, call.out):
        rows.stride, rows.step = job.sums_pitch, job.sum_bytes
        rows.next = job.sums_pitch * job.matrix_rows
    with fn.loop(box.columns, step=job.width) as column:
        call.columns = columns = (box.columns - column).at_most(job.width)
        panel = box.item.address(WEIGHTS) + (box.item.number(FIRST_LINE) + column) * job.line_bytes
        call.rhs.stride = stride = columns * job.step_bytes
        call.rhs.start = panel + first_tap * job.steps_per_tap * stride
        call.out.start = sums + column * job.sum_bytes
        call.partial.start = (first_tap > 0).select(call.out.start, 0)
        call.ahead.start = call.rhs.start + job.width * job.line_bytes
        call.ahead.stride = (stride + call.tiles - 1) // call.tiles
        call.ahead.next = call.ahead.stride * (call.depth * size // job.step_bytes)
        fn.call(job.dots[(columns < job.width).select(1, 0)].value, MICROKERNEL, call.address)
