"""Exact sums from a byte dot whose pairs saturate at 16 bits.

Two unsigned weights times two activations cannot saturate if those activations add up to at most
128 in size. A row that is scaled to its largest value has few pairs beyond that: the *outliers*.
The packer takes the second value out of each, and the dot adds those values in steps of their own.
"""

from typing import NamedTuple

from matmill.cpu.gemm.kernels.outer import OuterKernel
from matmill.cpu.gemm.kernels.tile import MICROKERNEL, KernelCall, StartOf, Tile, each_tile, warm
from matmill.cpu.pack.elements import Packer
from matmill.cpu.pack.records import PACK, PackWindow
from matmill.jit.function import Function, signed
from matmill.jit.types import Type, boolean, i8, i16, i32, i64, u16, u32
from matmill.jit.values import Value
from matmill.jit.vectors import Count
from matmill.layout.axes import CACHE_LINE, round_up
from matmill.targets.target import Target

#: Activations in one step of the dot.
_STEP = 4
_LARGEST_SUM = 128
#: The dot makes the weights unsigned by adding this.
_WEIGHT_OFFSET = 128
#: With more than one outlier step in so many, the slower dot that never saturates is the faster.
_RARE = 8


class SafeRows(NamedTuple):
    """How rows are packed, each for one chunk of k. `_Row` has the parts."""

    def line_bytes(self, depth: int) -> int:
        plane = round_up(depth, CACHE_LINE)
        return 2 * plane + plane // _STEP * u16.size + CACHE_LINE


class _Row:
    """The addresses of a packed row's parts."""

    def __init__(self, start: Value, depth: Value) -> None:
        plane = (depth + (CACHE_LINE - 1)) & -CACHE_LINE
        #: The values, and the same with zero for the second of each outlier pair.
        self.whole, self.safe = start, start + plane
        #: An int32 that undoes the weights' offset, and the count and numbers of the outlier steps.
        self.start = self.safe + plane
        self.count = self.start + i32.size
        self.steps = self.count + i32.size


class SafePacker(NamedTuple):
    """Packs rows as `rows` does, which must give int8, and then finds their outlier pairs."""

    rows: Packer
    destination: SafeRows = SafeRows()

    @property
    def target(self) -> Target:
        return self.rows.target

    @signed(PACK)
    def generate(self, fn: Function) -> None:
        self.rows.generate(fn)
        window = PackWindow(fn)
        with fn.loop(window.lines) as line:
            row = _Row(window.destination + line * window.panel_stride, window.depth)
            self._split_pairs(fn, row, window.depth)

    def _split_pairs(self, fn: Function, row: _Row, depth: Value) -> None:
        width = self.rows.target.vector_bytes
        (row.whole + depth).store(fn.constant(i8.vector(width), 0))
        total, count = fn.variable(fn.constant(i32.vector(width // 2), 0)), fn.variable(0)
        with fn.loop(depth, step=width) as k:
            pairs = (row.whole + k).load(i16.vector(width // 2))
            sums = (pairs << 8 >> 8) + (pairs >> 8)
            safe = (abs(sums) > _LARGEST_SUM).select(pairs & 0xFF, pairs)
            (row.safe + k).store(safe)
            total.value += sums.cast(i32)

            differs = safe.bitcast(u32) != pairs.bitcast(u32)
            outliers = fn.variable(differs.bitcast(Type("uint", width // _STEP)).cast(i64))
            with fn.repeat(lambda: outliers.value != 0):
                first = fn.intrinsic("cttz.i64", i64, outliers.value, fn.constant(boolean, 1))
                (row.steps + count.value * u16.size).store((k // _STEP + first).cast(u16))
                count.value += 1
                outliers.value &= outliers.value - 1
        row.start.store(total.value.reduce("add") * -_WEIGHT_OFFSET)
        row.count.store(count.value.cast(i32))


class SafeKernel(NamedTuple):
    """`outer` with the target's `saturating_dot`, on rows that `SafePacker` has packed."""

    outer: OuterKernel

    @property
    def target(self) -> Target:
        return self.outer.target

    @signed(MICROKERNEL)
    def generate(self, fn: Function) -> None:
        call, outer = KernelCall(fn.arguments[0]), self.outer
        unbounded = outer._replace(dot=outer.target.code_dot(8))
        with each_tile(fn, call) as start_of:
            last = outer.last_lanes(call)
            tile = Tile(fn, i32.vector(outer.lanes), outer.rows, outer.vectors)
            warm(fn, call, start_of, outer.rows, outer.vectors * outer.target.vector_bytes)
            starts = outer.row_starts(call, start_of)
            rows = [_Row(start, call.depth) for start in starts]
            outliers = sum((row.count.load(i32).cast(i64) for row in rows), fn.constant(i64, 0))
            with fn.branch(outliers * (_RARE * _STEP) <= call.depth * outer.rows) as (few, many):
                with few:
                    for row, column in tile.cells:
                        tile[row, column] = rows[row].start.load(i32).splat(outer.lanes)
                    outer.accumulate(fn, call, tile, [row.safe for row in rows], start_of, last)
                    with fn.when(outliers != 0):
                        self._add_outliers(fn, call, tile, start_of, last)
                with many:
                    unbounded.accumulate(fn, call, tile, starts, start_of, last)
            tile.store(fn, call, start_of, last)

    def _add_outliers(
        self, fn: Function, call: KernelCall, tile: Tile, start_of: StartOf, last: Count
    ) -> None:
        outer = self.outer
        panels = outer.panel_starts(call, start_of)
        for number, start in enumerate(outer.row_starts(call, start_of)):
            row = _Row(start, call.depth)
            with fn.loop(row.count.load(i32).cast(i64)) as index:
                step = (row.steps + index * u16.size).load(u16).cast(i64)
                whole, safe = ((part + step * _STEP).load(u32) for part in (row.whole, row.safe))
                x = (whole ^ safe).splat(outer.lanes).bitcast(i8)
                addresses = [panel + step * call.rhs.stride for panel in panels]
                for column, w in enumerate(outer.weights(fn, addresses, 0, last)):
                    tile[number, column] = outer.dot.emit(tile[number, column], x, w)
