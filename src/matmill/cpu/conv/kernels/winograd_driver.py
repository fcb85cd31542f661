"""A box by Winograd's method: its tiles are the rows of one product at each point."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from matmill.cpu.conv.kernels.box import Box, dotted, nested_loops
from matmill.cpu.conv.kernels.transforms import TileCall
from matmill.cpu.conv.records import AXES, FIRST_LINE, MOST_ROWS, TRANSFORMED
from matmill.cpu.gemm.kernels.tile import DOT, DotCall
from matmill.cpu.runtime.job import Integer
from matmill.jit.values import Value

#: The axes before those of a tile.
_OUTER = AXES - 2


class Tiles:
    def __init__(self, box: Box) -> None:
        self.fn, self.box, self.job, self.plan = box.fn, box, box.job, box.job.winograd
        self.sizes = [box.pixels.like(1)] * _OUTER + [self.plan.tile[i].value for i in range(2)]
        self.counts = [(n + m - 1) // m for n, m in zip(box.counts, self.sizes, strict=True)]
        self.call = TileCall(self.fn.stack(TileCall.size))

    def transform(self, origin: Value) -> None:
        """Fill the inputs at each point. `origin` is the corner of the box's first patch."""
        box, plan, call = self.box, self.plan, self.call
        steps = [axis.output_step for axis in box.axes]
        call.points, call.point_pitch = box.scratch + plan.inputs, plan.input_point_pitch
        call.channels, call.zeros = self.job.channels, box.scratch + self.job.zeros
        with self._each(plan.input_pitch) as pixel:
            call.corner = origin + dotted(pixel, steps)
            for axis in range(_OUTER, AXES):
                side, start = call.sides[axis - _OUTER], box.starts[axis] + pixel[axis]
                side.step, side.first, side.end = steps[axis], -start, box.axes[axis].length - start
            self.fn.call(plan.to_points, DOT, call.address)

    def multiply(self, sums: Value) -> Value:
        """Fill the box's sums, a panel at a time, and tell whether any is not finite."""
        box, job, plan, call = self.box, self.job, self.plan, self.call
        strides, call.is_spoilt = box.dense_strides(job.sums_pitch), 0
        with self.fn.loop(box.columns, step=job.width) as column:
            call.channels = (box.columns - column).at_most(job.width)
            self._multiply_panel(box.item.number(FIRST_LINE) + column, call.channels)
            call.points, call.point_pitch = box.scratch + plan.products, plan.product_point_pitch
            with self._each(job.width * job.sum_bytes) as pixel:
                call.corner = sums + (dotted(pixel, strides) + column * job.sum_bytes)
                for axis in range(_OUTER, AXES):
                    side = call.sides[axis - _OUTER]
                    side.step, side.first = strides[axis], 0
                    side.end = box.counts[axis] - pixel[axis]
                self.fn.call(plan.from_points, DOT, call.address)
        return call.is_spoilt != 0

    def _multiply_panel(self, line: Value, columns: Value) -> None:
        """The tiles are cut into passes as evenly as can be. Those prefetch the next point's."""
        fn, box, job, plan = self.fn, self.box, self.job, self.plan
        tiles = math.prod(self.counts[1:], start=self.counts[0])
        passes = (tiles + plan.most_rows - 1) // plan.most_rows
        short, tall_passes = tiles // passes, tiles % passes
        dots = plan.dots[(columns < job.width).select(MOST_ROWS + 1, 0)]
        panel = box.item.address(TRANSFORMED) + line * job.channels * job.sum_bytes
        matrices = Integer(box.item.job.address + plan.matrices)

        call = DotCall(fn.stack(DotCall.size))
        call.partial.start = call.addend.start = 0
        call.depth, call.warms = job.channels, 0
        call.lhs.stride, call.out.stride = plan.input_pitch, job.width * job.sum_bytes
        call.rhs.stride, call.rhs.next = columns * job.sum_bytes, 0
        call.ahead.stride = (call.rhs.stride + passes - 1) // passes
        call.ahead.next = call.ahead.stride * job.channels
        with fn.loop(plan.points) as point:
            call.rhs.start = panel + matrices[point].value
            call.ahead.start = panel + matrices[point + 1].value
            call.lhs.start = box.scratch + (plan.inputs + point * plan.input_point_pitch)
            call.out.start = box.scratch + (plan.products + point * plan.product_point_pitch)
            for height, count in ((short + 1, tall_passes), (short, passes - tall_passes)):
                with fn.when(count > 0):
                    call.tiles = count
                    call.lhs.next, call.out.next = (x.stride * height for x in (call.lhs, call.out))
                    fn.call(dots[height].value, DOT, call.address)
                    for rows in (call.lhs, call.out, call.ahead):
                        rows.start += rows.next * count

    @contextmanager
    def _each(self, pitch: Value) -> Iterator[list[Value]]:
        """Loop over the tiles' first pixels, and move the call's points along."""
        with nested_loops(self.fn, self.counts) as index:
            yield [i * size for i, size in zip(index, self.sizes, strict=True)]
            self.call.points += pitch
