"""The dot kernel for block formats: integer sums within a group, and float sums across groups."""

from typing import NamedTuple

from matmill.cpu.kernels.tile import DOT, DotCall, Tile, each_tile
from matmill.formats.blocks import WIDTH, Blocks, CodedRows, Lanes
from matmill.jit.function import Function, Signature
from matmill.jit.isa import Isa
from matmill.jit.types import f32, i8, i16, i32, u32
from matmill.jit.values import Value
from matmill.layout.axes import CACHE_LINE, ceil_div
from matmill.targets.target import Dot, Target

_PREFETCH_DISTANCE = 1024


def coded_rows(format: Blocks, dot: Dot) -> CodedRows:
    """The activations that go with `format`."""
    zero = format.zero - 128 * _flips(format, dot)
    return CodedRows(format.group_size, format.padded, zero, format.offset == "minimum")


def _flips(format: Blocks, dot: Dot) -> bool:
    """Whether the codes must be moved into the range of int8."""
    return format.bits == 8 and dot.rhs == i8


def _fits_int16(format: Blocks) -> bool:
    """Whether half of a group's products do, so that they can be widened once, at its end."""
    return format.padded // 2 * 127 * ((1 << format.bits) - 1) < 1 << 15


class BlockDot(NamedTuple):
    """Tiles of `rows` x `vectors` sums. Codes are expanded in registers, once for all the rows."""

    target: Target
    dot: Dot
    format: Blocks
    rows: int
    vectors: int
    #: Whether the last vector lies wholly inside the result.
    whole: bool

    @property
    def isa(self) -> Isa:
        return self.target.isa

    @property
    def signature(self) -> Signature:
        return DOT

    def generate(self, fn: Function) -> None:
        call, format, lanes = DotCall(fn.arguments[0]), self.format, self.target.lanes(f32)
        group_bytes = coded_rows(format, self.dot).group_bytes
        with each_tile(fn, call) as start_of:
            tile = Tile(fn, f32.vector(lanes), self.rows, self.vectors)
            rows = [start_of(call.lhs) + call.lhs.stride * row for row in range(self.rows)]
            count = ceil_div(self.vectors * lanes, WIDTH)
            panels = [start_of(call.rhs) + call.rhs.step * panel for panel in range(count)]

            with fn.loop((call.depth + (format.step_depth - 1)) // format.step_depth) as number:
                blocks = [panel + number * format.step_stride() for panel in panels]
                weights = [
                    Lanes(format, blocks[line // WIDTH], line % WIDTH, lanes)
                    for line in range(0, self.vectors * lanes, lanes)
                ]
                with fn.loop(format.groups) as group:
                    self._prefetch(blocks, group)
                    offset = (number * format.groups + group) * group_bytes
                    self._add_group(fn, tile, [row + offset for row in rows], weights, group)

            last = None if self.whole else call.columns - (self.vectors - 1) * lanes
            tile.store(fn, call, start_of, last)

    def _add_group(
        self, fn: Function, tile: Tile, rows: list[Value], weights: list[Lanes], group: Value
    ) -> None:
        format, lanes = self.format, weights[0].lanes
        scale, float_sum = format.padded, format.padded + 4
        dots = self._integer_sums(fn, rows, weights, group)
        for column, w in enumerate(weights):
            scales = w.scale(group)
            if format.offset:
                offsets = w.minimum(group) if format.offset == "minimum" else -w.zero_point()
            for row, address in enumerate(rows):
                both = scales * (address + scale).load(f32).splat(lanes)
                sums = dots[row, column].cast(f32)
                if format.offset:
                    row_sum = (address + float_sum).load(f32).splat(lanes)
                if format.offset == "zero point":  # Before scaling it is exact: all is below 2**24.
                    sums = offsets.multiply_add(row_sum, sums)
                total = sums.multiply_add(both, tile[row, column])
                if format.offset == "minimum":
                    total = offsets.multiply_add(row_sum, total)
                tile[row, column] = total

    def _integer_sums(
        self, fn: Function, rows: list[Value], weights: list[Lanes], group: Value
    ) -> Tile:
        format, dot, lanes = self.format, self.dot, weights[0].lanes
        halves = dot.halves if _fits_int16(format) else None
        dots = Tile(fn, i32.vector(lanes), self.rows, self.vectors)
        pairs = Tile(fn, i16.vector(2 * lanes), self.rows, self.vectors)
        if coded_rows(format, dot).zero:
            for row, column in dots.cells:
                dots[row, column] = (rows[row] + (format.padded + 8)).load(i32).splat(lanes)

        with fn.loop(format.padded, step=format.run) as k:
            for step, words in enumerate(zip(*(w.steps(group, k) for w in weights), strict=True)):
                codes = [(w ^ 0x80808080 * _flips(format, dot)).bitcast(dot.rhs) for w in words]
                for row, address in enumerate(rows):
                    x = (address + k + 4 * step).load(u32).splat(lanes).bitcast(i8)
                    for column, w in enumerate(codes):
                        if halves:
                            pairs[row, column] += halves.multiply(x, w)
                        else:
                            dots[row, column] = dot.emit(dots[row, column], x, w)
        if halves:
            for cell in dots.cells:
                dots[cell] = halves.widen(dots[cell], pairs[cell])
        return dots

    def _prefetch(self, blocks: list[Value], group: Value) -> None:
        share = ceil_div(self.format.step_stride(), self.format.groups)
        for block in blocks:
            for offset in range(0, share, CACHE_LINE):
                (block + group * share + (_PREFETCH_DISTANCE + offset)).prefetch()
