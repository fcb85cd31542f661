"""Convolutions whose lanes run along the pixels: of narrow groups, and of single channels.

Each input channel has a plane in the window, with zeros for its padding. There neighbouring outputs
read neighbouring values whatever the stride, so that a box is one long row. Its sums have the same
gaps as a plane has, which the epilogue skips.

Lanes run along a row, and slide down the image. The weights stay in registers, and each row of x
goes to all the outputs that want it. Masks keep out the padding at a row's ends.
"""

from typing import NamedTuple

from matmill.cpu.conv.kernels.box import Box, clear, dotted, each_box, is_within, nested_loops
from matmill.cpu.gemm.kernels.tile import Tile
from matmill.cpu.runtime.job import WORK, Integer
from matmill.formats.strided import Strided
from matmill.jit.function import Function, signed
from matmill.jit.types import Type, i32, u32
from matmill.jit.values import Value
from matmill.jit.vectors import Count, load_masked, sweep
from matmill.layout.axes import CACHE_LINE, ceil_div
from matmill.targets.target import MULTIPLY_ADD, Target

#: Shuffles are cheap as long as they stay within pieces of so many bytes.
_PIECE = 16


class Copying(NamedTuple):
    """How x is copied to the window. If its rows are read whole, one value in so many is kept."""

    x: Strided
    thinning: int


class PlaneConvolver(NamedTuple):
    """A tile is `rows` output channels by `vectors` of pixels."""

    target: Target
    #: None if x itself is planes, and no box is shorter than a tile.
    packed: Copying | None
    type: Type
    rows: int
    vectors: int
    #: Whether a chunk goes on from the sums of the one before, and else is added to them.
    resumes: bool

    @property
    def lanes(self) -> int:
        return self.target.lanes(self.type)

    @signed(WORK)
    def generate(self, fn: Function) -> None:
        fn.align_spills()
        with each_box(fn) as box:
            job, pitches = box.job, [axis.pitch for axis in box.axes]
            size = dotted([count - 1 for count in box.counts], pitches) + self.type.size
            planes = self._window(box, self.packed) if self.packed else box.corner_in_place()
            length = self.vectors * self.target.vector_bytes
            with (
                fn.loop(job.taps * job.channels, step=job.chunk) as first,
                fn.loop(size, step=length) as offset,
                fn.loop(box.columns, step=self.rows) as column,
            ):
                # Nothing may be read beyond x, so there the last tile overlaps the one before it.
                corner = planes + (offset if self.packed else offset.at_most(size - length))
                self._sum(box, corner, offset, column, first)
            if not self.packed:
                self._move_back(box, size - size % length, size - length)
            box.epilogue(box.scratch + job.sums, [*pitches, job.sums_pitch])

    def _window(self, box: Box, copying: Copying) -> Value:
        fn, job = box.fn, box.job
        with fn.when(box.is_new):
            box.find_spans()
            clear(fn, box.window, job.window_bytes * job.channels)
        with fn.when(box.has_new_input), fn.loop(job.channels) as channel:
            self._pack(box, copying, channel)
        return box.window

    def _pack(self, box: Box, copying: Copying, channel: Value) -> None:
        """Beyond a row's end it writes zeros, over padding or over rows that are yet to come."""
        fn, job, thinning = box.fn, box.job, copying.thinning
        step, lanes = box.axes[-1].step * (box.axes[-1].spacing // thinning), self.lanes * thinning

        def copy(source: Value, destination: Value, pixels: Value) -> None:
            def move(index: Value, count: Count) -> None:
                values = copying.x.load(fn, source + index * step, step, lanes, count)
                kept = values.shuffle(range(0, lanes, thinning)).cast(self.type)
                (destination + index // thinning * self.type.size).store(kept)

            sweep(fn, (pixels - 1) * thinning + 1, lanes, move)

        plane = box.window + channel * job.window_bytes
        box.fill_window(box.x + channel * job.channel_step, plane, copy)

    def _move_back(self, box: Box, source: Value, destination: Value) -> None:
        """The sums of a tile that overlaps, to where they belong."""
        fn, type = box.fn, self.type.vector(self.lanes)
        with fn.when(source < destination + self.vectors * type.size), fn.loop(box.columns) as row:
            sums = box.scratch + (box.job.sums + row * box.job.sums_pitch)
            for offset in range(0, self.vectors * type.size, type.size):
                (sums + destination + offset).store((sums + source + offset).load(type))

    def _sum(self, box: Box, corner: Value, offset: Value, column: Value, first: Value) -> None:
        """Accumulate one tile over one chunk of k."""
        fn, job, size = box.fn, box.job, self.type.size
        type, dot = self.type.vector(self.lanes), MULTIPLY_ADD[self.type]
        start, stride = box.weights_of(column, self.type, self.target)
        weights = fn.variable(start + first * stride)
        offsets = Integer(box.item.job.address + job.tap_table)

        tile = Tile(fn, type, self.rows, self.vectors)
        sums, pitch = box.scratch + (job.sums + offset), job.sums_pitch
        places = {(r, v): sums + (column + r) * pitch + v * type.size for r, v in tile.cells}

        def add_earlier() -> None:
            with fn.when(first > 0):
                for cell, place in places.items():
                    tile[cell] += place.load(type)

        if self.resumes:
            add_earlier()
        # The shorter side is loaded first, and stays in registers.
        order = sorted(tile.cells, key=lambda cell: cell[self.rows <= self.vectors])

        def step(k: Value) -> None:
            pixels, ws, xs = corner + offsets[k].value, dict[int, Value](), dict[int, Value]()
            for row, vector in order:
                if row not in ws:
                    ws[row] = (weights.value + row * size).load(self.type).splat(self.lanes)
                if vector not in xs:
                    xs[vector] = (pixels + vector * type.size).load(type)
                tile[row, vector] = dot.emit(tile[row, vector], xs[vector], ws[row])
            for ahead in range(0, 0 if self.packed else self.vectors * type.size, CACHE_LINE):
                (pixels + (self.vectors * type.size + ahead)).prefetch()
            weights.value += stride

        end = (first + job.chunk).at_most(job.taps * job.channels)
        unroll = min(self.target.unroll, self.rows)
        whole = end - (end - first) % unroll if unroll > 1 else first
        with fn.loop(whole, start=first, step=unroll) as k:
            for ahead in range(unroll):
                step(k + ahead)
        with fn.loop(end, start=whole) as k:
            step(k)

        if not self.resumes:
            add_earlier()
        for cell, place in places.items():
            place.store(tile[cell])


class RowConvolver(NamedTuple):
    target: Target
    type: Type
    #: Down and across. The stride across is 1 or 2, and there is no dilation.
    taps: tuple[int, int]
    strides: tuple[int, int]

    @property
    def lanes(self) -> int:
        return self.target.lanes(self.type)

    @signed(WORK)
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
                source = box.corner_in_place() + dotted(pixel, steps)
                places = source, sums + dotted([*pixel, column], strides)
                left = box.starts[-1] + pixel[-1] * self.strides[1]
                with fn.branch(is_within(left, room)) as (inside, border):
                    with inside:
                        self._slide(box, column, *places, None)
                    with border:
                        self._slide(box, column, *places, self._masks(fn, left, across.length))
            box.epilogue(sums, strides)

    def _slide(
        self, box: Box, column: Value, x: Value, sums: Value, masks: list[Value] | None
    ) -> None:
        """Each turn starts one output and ends another. It reads the rows up to the next start."""
        fn, down, (height, width), stride = box.fn, box.axes[-2], self.taps, self.strides[0]
        first, step = box.weights_of(column, self.type, self.target)
        taps = (first + step * tap for tap in range(height * width))
        ws = [tap.load(self.type).splat(self.lanes) for tap in taps]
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
            values += [whole.shuffle([x + i for x in self._picked()]) for i in range(stride)]
        return values[: self.taps[1]]

    def _masks(self, fn: Function, left: Value, length: Value) -> list[Value]:
        lanes, masks = self.lanes * self.strides[1], []
        for tap in range(0, self.taps[1], self.strides[1]):
            bounds = ((x - left - tap).at_least(0).at_most(lanes) for x in (left.like(0), length))
            first, end = (bound.cast(i32).splat(lanes) for bound in bounds)
            places = fn.table(i32, range(lanes)) - first
            masks.append(places.bitcast(u32) < (end - first).bitcast(u32))
        return masks

    def _picked(self) -> list[int]:
        """For each lane of the sums, where its output's value is among those loaded for a tap."""
        if self.strides[1] == 1:
            return list(range(self.lanes))
        piece = _PIECE // self.type.size
        starts = range(0, self.lanes, piece)
        halves = [x + half for x in starts for half in (0, self.lanes)]
        return [x + i for x in halves for i in range(0, piece, 2)]
