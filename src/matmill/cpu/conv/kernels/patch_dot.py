"""The dot of a convolution, which finds each tile's patches through a table of runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from matmill.cpu.conv.records import Run, Runs
from matmill.cpu.gemm.kernels.outer import OuterDot, Reading
from matmill.cpu.gemm.kernels.tile import DOT, Tile
from matmill.cpu.pack.elements import Stage
from matmill.cpu.pack.records import STAGE, Window, quantize
from matmill.cpu.pack.statistics import magnitude, scale_for
from matmill.cpu.runtime.job import Integer
from matmill.jit.function import Function, Signature, Variable
from matmill.jit.records import Field, Record
from matmill.jit.types import Type, f32, i8, i32, pointer, u8, u32
from matmill.jit.values import Value
from matmill.jit.vectors import Count, load_vector, sweep
from matmill.targets.target import Dot, Target

#: What makes signed weights unsigned, for the dots that want them so.
_WEIGHT_OFFSET = 128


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


class PatchDot(NamedTuple):
    """The tiles of `outer`, with a pixel in each row."""

    outer: OuterDot
    is_narrow: bool
    #: Whether `QuantizePixels` staged the input. Then each run is one pixel, with its own scale.
    quantized: bool = False

    @property
    def target(self) -> Target:
        return self.outer.target

    @property
    def signature(self) -> Signature:
        return DOT

    def generate(self, fn: Function) -> None:
        call, outer = PatchCall(fn.arguments[0]), self.outer
        with fn.loop(call.panels) as panel:
            weights = call.weights + panel * call.panel_stride
            next_panel = weights + (call.panel_stride + call.first_byte)
            ahead = fn.variable((panel + 1 < call.panels).select(next_panel, call.following))
            column = call.first_column + panel * (outer.vectors * outer.lanes)
            with fn.loop(call.tiles) as number:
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
    """Stages pixels as float32 with `rows`, and then rounds each to int8 where it lies.

    After its channels come its scale, and an int32 that undoes the weights' offset.
    """

    rows: Stage
    #: The type that holds each value.
    element: Type

    @property
    def target(self) -> Target:
        return self.rows.target

    @property
    def signature(self) -> Signature:
        return STAGE

    def generate(self, fn: Function) -> None:
        self.rows.generate(fn)
        window, lanes = Window(fn), self.rows.target.lanes(f32)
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
