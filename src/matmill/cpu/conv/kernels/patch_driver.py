"""Indirect convolution: a table of addresses stands for padding, stride and dilation."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from matmill.cpu.conv.kernels.box import Box, dotted, each_box, is_within, nested_loops
from matmill.cpu.conv.kernels.streams import Streams
from matmill.cpu.conv.kernels.winograd_driver import Tiles
from matmill.cpu.conv.records import AXES, FIRST_LINE, LISTS, MOST_ROWS, WEIGHTS, Run, Runs, Tap
from matmill.cpu.gemm.kernels.outer import OuterKernel, Reading
from matmill.cpu.gemm.kernels.tile import MICROKERNEL, Tile
from matmill.cpu.pack.elements import Packer
from matmill.cpu.pack.records import PACK, PackWindow, quantize
from matmill.cpu.pack.statistics import magnitude, scale_for
from matmill.cpu.runtime.job import WORK, Integer
from matmill.jit.function import Function, Variable, signed
from matmill.jit.records import Field, Nested, Record
from matmill.jit.types import Type, boolean, f32, i8, i32, i64, pointer, u8, u32
from matmill.jit.values import Value
from matmill.jit.vectors import Count, load_vector, sweep
from matmill.targets.target import Dot, Target

_LANES = i64.vector(MOST_ROWS)
#: What makes signed weights unsigned, for the dots that want them so.
_WEIGHT_OFFSET = 128


def list_pixels(box: Box) -> None:
    """Write down where each pixel's sums and patch are, and the patch's coordinates.

    Those at the left border come first and those at the right last. Then a tile's pixels mostly
    have the same taps in the padding, and it can skip those.
    """
    fn, lists, axes, count = box.fn, _lists(box), box.axes, box.counts[-1]
    start, across = box.starts[-1], axes[-1]
    left, right = (
        (((bound - start).at_least(0) + across.stride - 1) // across.stride).at_most(count)
        for bound in (start.like(0), across.length - across.reach + 1)
    )
    steps = [box.dense_strides(box.job.sums_pitch), [axis.output_step for axis in axes]]
    lanes, done, begin = fn.table(i64, range(MOST_ROWS)), fn.variable(0), fn.variable(0)
    # Along the last axis, each list goes up by its own steps.
    increments = [x[-1].splat(MOST_ROWS) for x in steps] + [0] * (AXES - 2)
    increments.append(across.stride.splat(MOST_ROWS))
    ramps = [lanes * increment for increment in increments]
    with fn.loop(3) as band:
        end = (band == 0).select(left, (band == 1).select(right.at_least(left), count))
        with fn.when(end > begin.value), nested_loops(fn, box.counts[:-1]) as outer:
            with fn.loop(end, start=begin.value, step=MOST_ROWS) as first:
                index = [*outer, first]
                values = [dotted(index, own) for own in steps]
                values += [index[i] * axes[i].stride + box.starts[i] for i in range(1, AXES)]
                for numbers, value, ramp in zip(lists, values, ramps, strict=True):
                    place = numbers[done.value + first - begin.value]
                    place.address.store(value.splat(MOST_ROWS) + ramp)
            done.value += end - begin.value
        begin.value = end
    # The last tile is filled up with the last pixel, whose sums go to a spare row.
    fillers = [box.pixels * box.job.sums_pitch, *(x[box.pixels - 1].value for x in lists[1:])]
    for numbers, filler in zip(lists, fillers, strict=True):
        numbers[box.pixels].address.store(filler.splat(MOST_ROWS))


def write_table(box: Box, origin: Value, first_tap: Value, end_tap: Value) -> None:
    """The runs of those taps, for each tile. `origin` is the corner of the box's first patch."""
    fn, job, axes = box.fn, box.job, box.axes[1:]
    taps, lists = Tap(box.item.job.address + job.tap_table), _lists(box)
    zeros = (box.scratch + job.zeros).as_integer().splat(MOST_ROWS)
    is_row = fn.table(i64, range(MOST_ROWS)) < job.tile_rows.splat(MOST_ROWS)
    lengths = [axis.length.splat(MOST_ROWS) for axis in axes]
    # A patch that starts below these has no padding in it.
    limits = [(x.length - x.reach + 1).at_least(0).splat(MOST_ROWS) for x in axes]
    tap_depth, steps_per_tap, joined_taps = job.tap_depth, job.steps_per_tap, job.joined_taps
    table = fn.variable(box.scratch + job.table)

    def are_below(coordinates: list[Value], bounds: list[Value]) -> Value:
        pairs = zip(coordinates, bounds, strict=True)
        return reduce(operator.and_, (is_within(x, bound) for x, bound in pairs))

    with fn.loop(box.pixels, step=job.tile_rows) as pixel:
        offsets, *corners = (numbers[pixel].address.load(_LANES) for numbers in lists[1:])
        patches, count = offsets + origin.as_integer().splat(MOST_ROWS), fn.variable(0)

        def addresses(tap: Value) -> Value:
            return patches + taps[tap].offset.splat(MOST_ROWS)

        def add_run(tap: Value, length: Value, rows: Value) -> None:
            run = Runs(table.value).runs[count.value]
            run.step, run.depth = tap * steps_per_tap, tap_depth * length
            run.rows.address.store(rows)
            count.value += 1

        # Neighbouring taps are one run, unless a pixel is at the end of a row.
        joined = (is_row & ~is_within(corners[-1], limits[-1])).reduce("or").select(1, joined_taps)
        with fn.branch((is_row & ~are_below(corners, limits)).reduce("or")) as (border, inside):
            with border, fn.loop(end_tap, start=first_tap, step=joined) as tap:
                distances = (taps[tap].distances[i].value for i in range(AXES - 1))
                places = [x + d.splat(MOST_ROWS) for x, d in zip(corners, distances, strict=True)]
                exists = is_row & are_below(places, lengths)
                with fn.when(exists.reduce("or")):
                    add_run(tap, joined, exists.select(addresses(tap), zeros))
            with inside, fn.loop(end_tap, start=first_tap, step=joined) as tap:
                add_run(tap, joined, addresses(tap))
        Runs(table.value).count = count.value
        table.value += job.table_pitch


def _lists(box: Box) -> list[Integer]:
    job = box.job
    return [Integer(box.scratch + (job.pixels + job.list_pitch * i)) for i in range(LISTS)]


class PatchCall(Record):
    """The sums of some tiles by some panels. There is room for whole vectors."""

    table = Field(pointer)
    table_pitch = Field()
    tiles = Field()
    weights = Field(pointer)
    panels = Field()
    panel_stride = Field()
    #: From step to step in a panel that is narrow.
    narrow_stride = Field()
    #: Within the item.
    first_column = Field()
    sums = Field(pointer)
    #: A list with the offset of each pixel's sums.
    rows = Field(pointer)
    #: Whether the sums have earlier taps in them.
    adds = Field()
    #: For prefetching: from a panel to the first step that is read of it, the weights that are
    #: read after the last panel, and the bytes to ask for in each step.
    first_byte = Field()
    following = Field(pointer)
    ahead_step = Field()
    streams = Nested(Streams)


class PatchKernel(NamedTuple):
    """The tiles of `outer`, with a pixel in each row."""

    outer: OuterKernel
    is_narrow: bool
    #: Whether `QuantizePixels` packed the input. Then each run is one pixel, with its own scale.
    quantized: bool = False

    @property
    def target(self) -> Target:
        return self.outer.target

    @signed(MICROKERNEL)
    def generate(self, fn: Function) -> None:
        call, outer = PatchCall(fn.arguments[0]), self.outer
        with fn.loop(call.panels) as panel:
            weights = call.weights + panel * call.panel_stride
            next_panel = weights + (call.panel_stride + call.first_byte)
            ahead = fn.variable((panel + 1 < call.panels).select(next_panel, call.following))
            column = call.first_column + panel * (outer.vectors * outer.lanes)
            with fn.loop(call.tiles) as number:
                call.streams.advance(fn)
                type = (f32 if self.quantized else outer.dot.accumulator).vector(outer.lanes)
                tile = Tile(fn, type, outer.rows, outer.vectors)
                if self.quantized:
                    _store(fn, call, tile, number, column, call.adds)
                with _each_run(fn, call, number) as run:
                    if self.quantized:
                        scaled = self._scaled_sums(fn, call, run, weights, ahead)
                        _store(fn, call, scaled, number, column, call.adds.like(1))
                    else:
                        outer.add_run(fn, tile, self._reading(call, run, weights, ahead), None)
                if not self.quantized:
                    _store(fn, call, tile, number, column, call.adds)

    def _reading(self, call: PatchCall, run: Run, weights: Value, ahead: Variable) -> Reading:
        outer, zero = self.outer, run.depth.like(0)
        rows = [run.rows[row].value for row in range(outer.rows)]
        whole = zero + outer.rhs.step_stride(outer.vectors * outer.lanes)
        stride = call.narrow_stride if self.is_narrow else whole
        prefetching = ahead, call.ahead_step if outer.prefetches else zero
        start = weights + run.step * stride
        return Reading(rows, outer.dot.lhs.size, [start], stride, run.depth, *prefetching)

    def _scaled_sums(
        self, fn: Function, call: PatchCall, run: Run, weights: Value, ahead: Variable
    ) -> Tile:
        outer, lanes = self.outer, self.outer.lanes

        def trailer(row: int) -> Value:
            return run.rows[row].value + run.depth * outer.dot.lhs.size

        sums = Tile(fn, i32.vector(lanes), outer.rows, outer.vectors)
        if outer.dot.rhs == u8:
            for row, vector in sums.cells:
                sums[row, vector] = (trailer(row) + f32.size).load(i32).splat(lanes)
            outer = outer._replace(dot=_for_signed_weights(outer.dot))
        outer.add_run(fn, sums, self._reading(call, run, weights, ahead), None)
        scaled = Tile(fn, f32.vector(lanes), outer.rows, outer.vectors)
        for cell in sums.cells:
            scaled[cell] = sums[cell].cast(f32) * trailer(cell[0]).load(f32).splat(lanes)
        return scaled


class QuantizePixels(NamedTuple):
    """Packs pixels as float32 with `rows`, and then rounds each to int8 where it lies.

    After its channels come its scale, and an int32 that undoes the weights' offset.
    """

    rows: Packer
    #: The type that holds each value.
    element: Type

    @property
    def target(self) -> Target:
        return self.rows.target

    @signed(PACK)
    def generate(self, fn: Function) -> None:
        self.rows.generate(fn)
        window, lanes = PackWindow(fn), self.rows.target.lanes(f32)
        with fn.loop(window.lines) as line:
            pixel = window.destination + line * window.panel_stride
            largest, total = (fn.variable(fn.constant(x.vector(lanes), 0)) for x in (u32, i32))

            def read(k: Value, count: Count) -> Value:
                return load_vector(fn, pixel + k * f32.size, f32.vector(lanes), count)

            def measure(k: Value, count: Count) -> None:
                largest.value = largest.value.at_least(magnitude(read(k, count)))

            sweep(fn, window.depth, lanes, measure)
            scale = scale_for(largest.value.reduce("umax"))
            inverse = (1.0 / scale).splat(lanes)

            def narrow(k: Value, count: Count) -> None:
                codes = quantize(read(k, count), inverse)
                (pixel + k * self.element.size).store(codes.cast(self.element))
                total.value += codes.cast(i32)

            sweep(fn, window.depth, lanes, narrow)
            trailer = pixel + window.depth * self.element.size
            trailer.store(scale)
            (trailer + f32.size).store(total.value.reduce("add") * -_WEIGHT_OFFSET)


def _for_signed_weights(dot: Dot) -> Dot:
    def emit(sum: Value, x: Value, w: Value) -> Value:
        return dot.emit(sum, x, (w ^ -_WEIGHT_OFFSET).bitcast(u8))

    return replace(dot, rhs=i8, emit=emit)


@contextmanager
def _each_run(fn: Function, call: PatchCall, tile: Value) -> Iterator[Run]:
    table = Runs(call.table + tile * call.table_pitch)
    run, end = fn.variable(table.runs.address), table.runs[table.count].address
    with fn.repeat(lambda: run.value != end):
        yield Run(run.value)
        run.value += Run.size


def _store(
    fn: Function, call: PatchCall, tile: Tile, number: Value, column: Value, adds: Value
) -> None:
    type, rows = tile[0, 0].type, tile.cells[-1][0] + 1
    corner, offsets = call.sums + column * type.scalar.size, Integer(call.rows)[number * rows]
    starts = [corner + offsets[row].value for row in range(rows)]
    with fn.when(adds != 0):
        for row, vector in tile.cells:
            tile[row, vector] += (starts[row] + vector * type.size).load(type)
    for row, vector in tile.cells:
        (starts[row] + vector * type.size).store(tile[row, vector])


class Convolver(NamedTuple):
    target: Target
    #: The type of the sums, if they come from Winograd's method.
    winograd: Type | None = None

    @signed(WORK)
    def generate(self, fn: Function) -> None:
        fn.align_spills()
        with each_box(fn) as box:
            job = box.job
            origin, sums = box.packed_origin(job.channels), box.scratch + job.sums
            if self.winograd:
                self._by_winograd(box, origin, sums, self.winograd)
            else:
                has_moved = box.is_packed.select(box.is_new, box.has_new_input)
                _sum_directly(box, origin, sums, box.is_new, has_moved)
            box.epilogue(sums, [*box.dense_strides(job.sums_pitch), job.sum_bytes])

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
    call.streams.start(box)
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
            fn.call(job.dots[0].value, MICROKERNEL, call.address)
        with fn.when(rest > 0):
            call.weights, call.panels = weights + whole * call.panel_stride, 1
            call.first_column = whole * job.width
            fn.call(job.dots[1].value, MICROKERNEL, call.address)
