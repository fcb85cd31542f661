"""A convolution with one channel to a group. Its lanes run across the channels.

A tile is neighbouring pixels of one row, and a *strip* is neighbouring taps of one row of the
kernel. Its weights stay in registers, so a vector of x is loaded once for all taps that want it.
"""

from typing import NamedTuple

from matmill.cpu.conv.kernels.box import Box, dotted, each_box, is_within, nested_loops
from matmill.cpu.conv.kernels.streams import Streams
from matmill.cpu.conv.records import AXES, Tap
from matmill.cpu.gemm.kernels.tile import Tile
from matmill.cpu.runtime.job import WORK
from matmill.jit.function import Function, signed
from matmill.jit.records import Field, Record
from matmill.jit.types import Type, boolean, pointer, u8
from matmill.jit.values import Value
from matmill.targets.target import Dot, Target

_LOW_HALF = 0xFFFF


class Strip(Record):
    """A run of taps that is not in a row of padding, for the first pixel of a row."""

    x = Field(pointer)
    #: Its first tap, and where that is along the row of x.
    tap = Field()
    start = Field()


class DepthwiseConvolver(NamedTuple):
    target: Target
    #: A multiply-add, or else a dot of pairs, of which the second is zero.
    dot: Dot
    #: What it reads of x.
    source: Type
    pixels: int
    taps: int
    #: From one pixel's first tap to the next one's, in taps. With one tap to a strip it is 1.
    stride: int

    @property
    def type(self) -> Type:
        return self.dot.accumulator

    @signed(WORK)
    def generate(self, fn: Function) -> None:
        fn.align_spills()
        with each_box(fn) as box:
            job, origin = box.job, box.packed_origin(box.columns)
            sums, strides = box.scratch + job.sums, box.dense_strides(job.sums_pitch)
            streams = Streams(fn.stack(Streams.size))
            streams.start(box)
            with nested_loops(fn, box.counts[:-1]) as index:
                end = self._list_strips(box, origin, index)
                row = sums + dotted(index, strides[:-1])
                # A row's last tile runs over into the next, which comes later.
                with (
                    fn.loop(box.counts[-1], step=self.pixels) as pixel,
                    fn.loop(box.columns, step=self.target.lanes(self.type)) as column,
                ):
                    streams.advance(fn)
                    tile, pitch = self._sum(box, end, pixel, column), job.sums_pitch
                    place = row + (pixel * pitch + column * self.type.size)
                    for cell in tile.cells:
                        place.store(tile[cell])
                        place += pitch
            box.epilogue(sums, [*strides, self.type.size])

    def _list_strips(self, box: Box, origin: Value, index: list[Value]) -> Value:
        """Gives the end of the list."""
        fn, job = box.fn, box.job
        corner = origin + dotted(index, [axis.output_step for axis in box.axes[:-1]])
        starts = [box.starts[i] + index[i] * box.axes[i].stride for i in range(1, AXES - 1)]
        taps, end = Tap(box.item.job.address + job.tap_table), fn.variable(box.scratch + job.table)
        with fn.loop(job.taps, step=self.taps) as number:
            tap, exists = taps[number], fn.constant(boolean, 1)
            for i, start in enumerate(starts):
                exists &= is_within(start + tap.distances[i].value, box.axes[i + 1].length)
            with fn.when(exists):
                strip = Strip(end.value)
                strip.x, strip.tap = corner + tap.offset, number
                strip.start = box.starts[-1] + tap.distances[len(starts)].value
                end.value += Strip.size
        return end.value

    def _sum(self, box: Box, end: Value, pixel: Value, column: Value) -> Tile:
        fn, axis, type = box.fn, box.axes[-1], self.type.vector(self.target.lanes(self.type))
        weights, weight_step = box.weights_of(column, self.type, self.target)
        offset, shift = pixel * axis.output_step + column * self.source.size, pixel * axis.stride
        # From one value that the tile reads to the next: in bytes, and in pixels of x.
        step, distance = box.job.strip_step, axis.stride // self.stride
        values, length = (self.pixels - 1) * self.stride + self.taps, axis.length
        limit = (length - distance * (values - 1)).at_least(0)
        tile, cursor = Tile(fn, type, self.pixels, 1), fn.variable(box.scratch + box.job.table)

        def add(address: Value, ws: list[Value], value: int) -> None:
            x = address.load(self.source.vector(type.lanes)).cast(self.type).bitcast(self.dot.lhs)
            for tap, w in enumerate(ws):
                row, rest = divmod(value - tap, self.stride)
                if not rest and 0 <= row < self.pixels:
                    tile[row, 0] = self.dot.emit(tile[row, 0], x, w)

        with fn.repeat(lambda: cursor.value != end):
            strip = Strip(cursor.value)
            first = weights + strip.tap * weight_step
            start, x = strip.start + shift, strip.x + offset
            ws = [(first + weight_step * tap).load(type) for tap in range(self.taps)]
            if self.dot.depth == 2:
                ws = [(w if self.source == u8 else w & _LOW_HALF).bitcast(self.dot.rhs) for w in ws]
            with fn.branch(is_within(start, limit)) as (inside, border):
                with inside:
                    address = x
                    for value in range(values):
                        add(address, ws, value)
                        address += step
                with border:
                    address, place = x, start
                    for value in range(values):
                        with fn.when(is_within(place, length)):
                            add(address, ws, value)
                        address, place = address + step, place + distance
            cursor.value += Strip.size
        return tile
