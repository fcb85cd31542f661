"""A small kernel on single channels of images, which are read where they lie.

Lanes run along a row, and slide down the image. The weights stay in registers, and each row of x
goes to all the outputs that want it. Masks keep out the padding at a row's ends.
"""

from typing import NamedTuple

from matmill.cpu.conv.kernels.box import Box, dotted, each_box, is_within, nested_loops
from matmill.cpu.runtime.job import WORK
from matmill.jit.function import Function, Signature
from matmill.jit.types import Type, i32, u32
from matmill.jit.values import Value
from matmill.jit.vectors import load_masked
from matmill.layout.axes import ceil_div
from matmill.targets.target import MULTIPLY_ADD, Target

#: Shuffles are cheap as long as they stay within pieces of so many bytes.
_PIECE = 16


class RowConvolver(NamedTuple):
    target: Target
    type: Type
    #: Down and across. The stride across is 1 or 2, and there is no dilation.
    taps: tuple[int, int]
    strides: tuple[int, int]

    @property
    def signature(self) -> Signature:
        return WORK

    @property
    def lanes(self) -> int:
        return self.target.lanes(self.type)

    def generate(self, fn: Function) -> None:
        fn.align_spills()
        with each_box(fn) as box:
            *images, _, width = box.counts
            across, steps = box.axes[-1], [axis.output_step for axis in box.axes]
            strides = [*box.dense_strides(width.like(self.type.size)), box.job.sums_pitch]
            reach = self.lanes * self.strides[1] + self.taps[1] - 1
            sums, room = box.scratch + box.job.sums, (across.length - reach + 1).at_least(0)
            with (
                nested_loops(fn, [box.columns, *images]) as (column, *image),
                fn.loop(width, step=self.lanes) as from_right,
            ):
                # The sums have no gaps. What runs over a row's end is overwritten afterwards.
                pixel = [*image, width.like(0), ((width - 1) & -self.lanes) - from_right]
                places = (
                    box.corner_in_place() + dotted(pixel, steps),
                    sums + dotted([*pixel, column], strides),
                )
                left = box.starts[-1] + pixel[-1] * self.strides[1]
                with fn.branch(is_within(left, room)) as (inside, border):
                    with inside:
                        self._slide(box, column, *places, None)
                    with border:
                        self._slide(box, column, *places, self._masks(fn, left, across.length))
            box.finish(sums, strides)

    def _slide(
        self, box: Box, column: Value, x: Value, sums: Value, masks: list[Value] | None
    ) -> None:
        """Each turn starts one output and ends another. It reads the rows up to the next start."""
        fn, down, (height, width), stride = box.fn, box.axes[-2], self.taps, self.strides[0]
        first, step = box.weights_of(column, self.type, self.target)
        ws = [
            (first + step * tap).load(self.type).splat(self.lanes) for tap in range(height * width)
        ]
        dot, zero = MULTIPLY_ADD[self.type], fn.constant(self.type.vector(self.lanes), 0)
        # By age: the youngest has yet to get its first row.
        open_sums = [fn.variable(zero) for _ in range(ceil_div(height, stride))]
        row, index = fn.variable(x), fn.variable(box.starts[-2])
        row_step, length, pitch = down.step, down.length, box.counts[-1] * self.type.size
        next_channel = box.job.channel_step

        with fn.loop(box.counts[-2], start=1 - len(open_sums)) as output:
            for phase in range(min(stride, height)):
                with fn.when(is_within(index.value + phase, length)):
                    address = row.value + row_step * phase
                    (address + next_channel).prefetch()
                    values = self._read(fn, address, masks)
                    for sum, tap in zip(open_sums, range(phase, height, stride), strict=False):
                        for value, w in zip(values, ws[tap * width :], strict=False):
                            sum.value = dot.emit(sum.value, value, w)
            with fn.when(output >= 0):
                order = sorted(range(self.lanes), key=self._picked().__getitem__)
                (sums + output * pitch).store(open_sums[-1].value.shuffle(order))
            older = [zero, *(sum.value for sum in open_sums)]
            for sum, value in zip(open_sums, older, strict=False):
                sum.value = value
            row.value += row_step * stride
            index.value += stride

    def _read(self, fn: Function, row: Value, masks: list[Value] | None) -> list[Value]:
        """A vector for each tap across. With a stride, two taps share their loads."""
        stride, values = self.strides[1], []
        type = self.type.vector(self.lanes * stride)
        for number, first in enumerate(range(0, self.taps[1], stride)):
            address = row + first * self.type.size
            whole = load_masked(fn, address, type, masks[number]) if masks else address.load(type)
            values += [
                whole.shuffle([x + phase for x in self._picked()]) for phase in range(stride)
            ]
        return values[: self.taps[1]]

    def _masks(self, fn: Function, left: Value, length: Value) -> list[Value]:
        lanes, masks = self.lanes * self.strides[1], []
        for tap in range(0, self.taps[1], self.strides[1]):
            first, end = (
                (bound - left - tap).at_least(0).at_most(lanes).cast(i32).splat(lanes)
                for bound in (left.like(0), length)
            )
            masks.append(
                (fn.table(i32, range(lanes)) - first).bitcast(u32) < (end - first).bitcast(u32)
            )
        return masks

    def _picked(self) -> list[int]:
        """For each lane of the sums, where its output's value is among those loaded for a tap."""
        if self.strides[1] == 1:
            return list(range(self.lanes))
        piece = _PIECE // self.type.size
        starts = range(0, self.lanes, piece)
        return [
            x + half + i for x in starts for half in (0, self.lanes) for i in range(0, piece, 2)
        ]
