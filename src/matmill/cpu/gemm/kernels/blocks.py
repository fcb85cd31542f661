"""The microkernel for block formats: integer sums within a group, and float sums across blocks."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from matmill.cpu.gemm.kernels.tile import MICROKERNEL, KernelCall, Tile, Values, claim, each_tile
from matmill.formats.blocks import WIDTH, Blocks, CodedRows, Group
from matmill.formats.lanes import Lanes
from matmill.jit.function import Function, signed
from matmill.jit.types import Type, f32, i8, i16, i32, u32
from matmill.jit.values import Operand, Value
from matmill.layout.axes import CACHE_LINE, ceil_div
from matmill.targets.target import Dot, Halves, Target

#: A cell of the tile, and the x and w of its dot.
_Operands = tuple[tuple[int, int], Value, Value]


def coded_rows(format: Blocks, dot: Dot) -> CodedRows:
    """The activations that go with `format`."""
    zero = format.zero - 128 * _flips(format, dot)
    # Sums of 16 bits may wrap on the way, if they start from the zero's share and end in range.
    largest = max(abs(level - zero) for level in format.levels)
    is_halved = bool(dot.halves and zero) and 4 * _steps_in_16_bits(largest) >= format.padded
    scales_sum = format.offset == "minimum"
    return CodedRows(format.group_size, format.padded, format.groups, zero, scales_sum, is_halved)


def _flips(format: Blocks, dot: Dot) -> bool:
    """Whether the levels must be moved into the range of int8."""
    return format.level_bits == 8 and dot.rhs == i8


def _steps_in_16_bits(largest: int) -> int:
    """How many steps a 16-bit sum can take without overflow. Each adds two products."""
    return (1 << 15) // (2 * 127 * largest)


class BlockKernel(NamedTuple):
    """Tiles of `rows` x `vectors` sums. Codes are decoded in registers, once for all the rows."""

    target: Target
    dot: Dot
    format: Blocks
    rows: int
    vectors: int
    #: Whether the last vector lies wholly inside the result.
    whole: bool
    #: The cache into which it prefetches. Zero: none.
    level: int = 0
    #: So many tiles share the prefetching of the next panel. With 1 it looks ahead in its own.
    sharers: int = 1

    @property
    def is_tall(self) -> bool:
        """Whether it takes its vectors in turn, since each sum needs two registers."""
        return 2 * self.rows * self.vectors > self.target.registers

    @signed(MICROKERNEL)
    def generate(self, fn: Function) -> None:
        fn.align_spills()
        call, format, lanes = KernelCall(fn.arguments[0]), self.format, self.target.lanes(f32)
        block_bytes = format.groups * coded_rows(format, self.dot).group_bytes
        with each_tile(fn, call) as start_of:
            claim(fn, call, start_of, self.rows)
            tile = Tile(fn, f32.vector(lanes), self.rows, self.vectors)
            rows = [start_of(call.lhs) + call.lhs.stride * row for row in range(self.rows)]
            count = ceil_div(self.vectors * lanes, WIDTH)
            panels = [start_of(call.rhs) + call.rhs.step * panel for panel in range(count)]
            ahead = [start_of(call.ahead) + call.rhs.step * panel for panel in range(count)]

            with fn.loop((call.depth + (format.step_depth - 1)) // format.step_depth) as number:
                offset = number * format.step_stride()
                blocks = [row + number * block_bytes for row in rows]
                lines = range(0, self.vectors * lanes, lanes)
                weights = [
                    Lanes(format, panels[x // WIDTH] + offset, x % WIDTH, lanes) for x in lines
                ]
                onward = offset if self.sharers == 1 else number * call.ahead.stride
                later = [panel + onward for panel in ahead if self.level]
                if self.is_tall:
                    for column, w in enumerate(weights):
                        block = _Block(fn, self, blocks, [w], [] if column else later)
                        block.add_to(tile.column(column))
                else:
                    _Block(fn, self, blocks, weights, later).add_to(tile)

            last = None if self.whole else call.columns - (self.vectors - 1) * lanes
            tile.store(fn, call, start_of, last)


class _Block:
    """One block of each of a tile's rows and panels."""

    def __init__(
        self, fn: Function, spec: BlockKernel, rows: Values, weights: list[Lanes], ahead: Values
    ) -> None:
        self.fn, self.spec, self.format, self.rows, self.ahead = fn, spec, spec.format, rows, ahead
        self.lanes, self.coded = spec.target.lanes(f32), coded_rows(spec.format, spec.dot)
        self.weights = weights

    def add_to(self, tile: Tile) -> None:
        if self.format.groups == 1:
            self._add_plain_to(tile)
        else:
            self._add_nested_to(tile)

    def _add_plain_to(self, tile: Tile) -> None:
        """A block of one group."""
        offset, group = self.format.offset, 0
        dots = self._integer_sums(Group())
        for column, w in enumerate(self.weights):
            scales = w.block_scale()
            if offset:
                offsets = w.block_minimum() if offset == "minimum" else -w.zero_point()
            for row in range(self.spec.rows):
                sums = dots[row, column].cast(f32)
                if offset == "zero point":  # Before scaling it is exact: all is below 2**24.
                    sums = offsets.multiply_add(self._word(row, group, "sum"), sums)
                both = scales * self._word(row, group, "scale")
                total = sums.multiply_add(both, tile[row, column])
                if offset == "minimum":
                    total = offsets.multiply_add(self._word(row, group, "sum"), total)
                tile[row, column] = total

    def _add_nested_to(self, tile: Tile) -> None:
        """Groups with integer scales. Where 16-bit sums are widened, those multiply for free."""
        fn, spec = self.fn, self.spec
        # Only sums of 16 bits can start from the zero's share before they are scaled.
        assert self.coded.is_halved or not (spec.dot.halves and self.coded.zero)
        sums = self._tile(i32 if spec.dot.halves else f32)
        for group in self.format.each_group(fn):
            if spec.dot.halves:
                self._add_products(group, sums)
            else:
                dots = self._integer_sums(group)
                scales = [w.group_scale(group.number).cast(f32) for w in self.weights]
                for cell in sums.cells:
                    sums[cell] = dots[cell].cast(f32).multiply_add(scales[cell[1]], sums[cell])
        scales = [w.block_scale() for w in self.weights]
        for row, column in tile.cells:
            both = scales[column] * self._word(row, 0, "scale")
            tile[row, column] = sums[row, column].cast(f32).multiply_add(both, tile[row, column])
        if self.format.offset:
            self._add_minima(tile)

    def _add_minima(self, tile: Tile) -> None:
        sums = self._tile(f32)
        with self.fn.loop(self.format.groups) as group:
            minima = [w.group_minimum(group).cast(f32) for w in self.weights]
            for row, column in tile.cells:
                total = self._word(row, group, "sum")
                sums[row, column] = minima[column].multiply_add(total, sums[row, column])
        minima = [w.block_minimum() for w in self.weights]
        for cell in tile.cells:
            tile[cell] = sums[cell].multiply_add(minima[cell[1]], tile[cell])

    def _integer_sums(self, group: Group) -> Tile:
        dots = self._tile(i32)
        if self.coded.zero and not self.coded.is_halved:
            for row, column in dots.cells:
                dots[row, column] = self._word(row, group.number, "start")
        self._add_products(group, dots)
        return dots

    def _add_products(self, group: Group, dots: Tile) -> None:
        """Add a group's products. With 16-bit sums they are multiplied by the group's scale."""
        dot, format = self.spec.dot, self.format
        if dot.halves and _steps_in_16_bits(max(format.levels)):
            self._add_in_16_bits(group, dots, dot.halves)
            return
        factors = [self._factors(group, w) for w in self.weights if dot.halves]
        for step in self._each_step(group):
            for cell, x, w in step:
                if dot.halves:
                    products = dot.halves.multiply(x, w)
                    dots[cell] = dot.halves.widen(dots[cell], products, factors[cell[1]])
                else:
                    dots[cell] = dot.emit(dots[cell], x, w)

    def _add_in_16_bits(self, group: Group, dots: Tile, halves: Halves) -> None:
        """Sums are widened only as often as they must be."""
        pairs, steps = self._tile(i16), self.format.run_in_group // 4
        if self.coded.is_halved:
            for row, column in pairs.cells:
                pairs[row, column] = self._word(row, group.number, "start").bitcast(i16)
        between_widenings = _steps_in_16_bits(max(self.format.levels))
        for done, step in enumerate(self._each_step(group), start=1):
            for cell, x, w in step:
                pairs[cell] = (pairs[cell] + halves.multiply(x, w)).settled()
            if not self.coded.is_halved and (done == steps or done % between_widenings == 0):
                self._widen(group, pairs, dots, halves)
        if self.coded.is_halved:
            self._widen(group, pairs, dots, halves)

    def _each_step(self, group: Group) -> Iterator[Iterator[_Operands]]:
        """A loop over the group's runs, in which it gives the operands of each step."""
        format, dot = self.format, self.spec.dot
        is_long = format.padded > format.run
        if not is_long:
            self._prefetch(group.number, format.groups)
        with self._each_run() as k:
            if is_long:  # All at once, the prefetches would have to wait for each other.
                self._prefetch(k // format.run, format.padded // format.run)
            decoded = [w.steps(group, k, _flips(format, dot)) for w in self.weights]
            for step, words in enumerate(zip(*decoded, strict=True)):
                offset = group.number * self.coded.group_bytes + k + 4 * step
                yield self._operands(offset, [w.bitcast(dot.rhs) for w in words])

    def _operands(self, offset: Operand, codes: list[Value]) -> Iterator[_Operands]:
        for row, start in enumerate(self.rows):
            x = (start + offset).load(u32).splat(self.lanes).bitcast(i8)
            for column, w in enumerate(codes):
                yield (row, column), x, w

    def _each_run(self) -> AbstractContextManager[Operand]:
        """The first k of each run in a group.

        Even a loop of one trip keeps LLVM from mixing float work into the products, where it would
        spill. Groups with integer scales have none, and with AVX2 they are 5% faster without it.
        """
        format, is_narrow = self.format, self.spec.dot.halves and self.lanes < WIDTH
        if format.groups > 1 and is_narrow and format.padded <= format.run:
            return nullcontext(0)
        return self.fn.loop(format.padded, step=format.run)

    def _widen(self, group: Group, pairs: Tile, dots: Tile, halves: Halves) -> None:
        for column, w in enumerate(self.weights):
            factors = self._factors(group, w)
            for row in range(self.spec.rows):
                dots[row, column] = halves.widen(dots[row, column], pairs[row, column], factors)
                pairs[row, column] = factors.like(0)

    def _factors(self, group: Group, w: Lanes) -> Value:
        if self.format.groups > 1:
            return w.group_scale_twice(group.number)
        return self.fn.constant(i16.vector(2 * self.lanes), 1)

    def _word(self, row: int, group: Operand, name: str) -> Value:
        start = self.rows[row] + group * self.coded.group_bytes
        return self.coded.word(start, name).splat(self.lanes)

    def _tile(self, type: Type) -> Tile:
        vector = type.vector(self.spec.target.lanes(type))
        return Tile(self.fn, vector, self.spec.rows, len(self.weights))

    def _prefetch(self, part: Operand, parts: int) -> None:
        share = ceil_div(self.format.step_stride(), parts * self.spec.sharers)
        for start in self.ahead:
            for offset in range(0, share, CACHE_LINE):
                (start + part * share + offset).prefetch(level=self.spec.level)
