"""A convolution whose lanes run along the pixels: for narrow groups, and for channels first.

Each input channel has a plane in the window, with zeros for its padding. There neighbouring outputs
read neighbouring values whatever the stride, so that a box is one long row. Its sums have the same
gaps as a plane has, which the finish skips.
"""

from typing import NamedTuple

from matmill.cpu.conv.kernels.box import Box, clear, dotted, each_box
from matmill.cpu.gemm.kernels.tile import Tile
from matmill.cpu.runtime.job import WORK, Integer
from matmill.formats.strided import Strided
from matmill.jit.function import Function, Signature
from matmill.jit.types import Type
from matmill.jit.values import Value
from matmill.jit.vectors import Count, sweep
from matmill.layout.axes import CACHE_LINE
from matmill.targets.target import MULTIPLY_ADD, Target


class Copying(NamedTuple):
    """How x is copied to the window. If its rows are read whole, one value in so many is kept."""

    x: Strided
    thinning: int


class PlaneConvolver(NamedTuple):
    """A tile is `rows` output channels by `vectors` of pixels."""

    target: Target
    #: None if x itself is planes, and no box is shorter than a tile.
    staged: Copying | None
    type: Type
    rows: int
    vectors: int
    #: Whether a chunk goes on from the sums of the one before, and else is added to them.
    resumes: bool

    @property
    def signature(self) -> Signature:
        return WORK

    @property
    def lanes(self) -> int:
        return self.target.lanes(self.type)

    def generate(self, fn: Function) -> None:
        fn.align_spills()
        with each_box(fn) as box:
            job, pitches = box.job, [axis.pitch for axis in box.axes]
            size = dotted([count - 1 for count in box.counts], pitches) + self.type.size
            planes = self._window(box, self.staged) if self.staged else box.corner_in_place()
            length = self.vectors * self.target.vector_bytes
            with (
                fn.loop(job.taps * job.channels, step=job.chunk) as first,
                fn.loop(size, step=length) as offset,
                fn.loop(box.columns, step=self.rows) as column,
            ):
                # Nothing may be read beyond x, so there the last tile overlaps the one before it.
                corner = planes + (offset if self.staged else offset.at_most(size - length))
                self._sum(box, corner, offset, column, first)
            if not self.staged:
                self._move_back(box, size - size % length, size - length)
            box.finish(box.scratch + job.sums, [*pitches, job.sums_pitch])

    def _window(self, box: Box, copying: Copying) -> Value:
        fn, job = box.fn, box.job
        with fn.when(box.is_new):
            box.find_spans()
            clear(fn, box.window, job.window_bytes * job.channels)
        with fn.when(box.has_new_input), fn.loop(job.channels) as channel:
            self._stage(box, copying, channel)
        return box.window

    def _stage(self, box: Box, copying: Copying, channel: Value) -> None:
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
        """One tile, over one chunk of k."""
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
            for ahead in range(0, 0 if self.staged else self.vectors * type.size, CACHE_LINE):
                (pixels + (self.vectors * type.size + ahead)).prefetch()
            weights.value += stride

        end, unroll = (
            (first + job.chunk).at_most(job.taps * job.channels),
            min(self.target.unroll, self.rows),
        )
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
