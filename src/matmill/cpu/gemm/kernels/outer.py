"""The main microkernel: lanes run across the result's columns, and lhs is broadcast."""

from typing import Literal, NamedTuple

from matmill.cpu.gemm.kernels.tile import (
    MICROKERNEL,
    KernelCall,
    StartOf,
    Tile,
    Values,
    each_tile,
    warm,
)
from matmill.formats.panels import Panels
from matmill.jit.function import Function, Variable, signed
from matmill.jit.types import Type
from matmill.jit.values import Operand, Value
from matmill.jit.vectors import Count
from matmill.layout.axes import CACHE_LINE, ceil_div
from matmill.targets.target import Dot, Target

#: So many rows, each with its own address, leave x86 no register for prefetching.
_TALL = 7


class Reading(NamedTuple):
    """Where a tile finds `depth` consecutive k: the starts, and the bytes from step to step."""

    rows: list[Value]
    lhs_step: Operand
    panels: list[Value]
    rhs_stride: Value
    depth: Value
    #: What is prefetched meanwhile. It is left where it got to.
    ahead: Variable
    ahead_step: Value


class OuterKernel(NamedTuple):
    """Tiles of `rows` x `vectors` registers, each the sum of outer products along k."""

    target: Target
    dot: Dot
    rhs: Panels
    rows: int
    vectors: int
    #: The last vector is "whole", or partly outside the result: "padded" if rhs can still be read
    #: whole, else "cut".
    edge: Literal["whole", "padded", "cut"] = "whole"
    dense_lhs: bool = True
    #: Cache lines to prefetch in each step, or else in each turn of the unrolled loop.
    prefetches: int = 0
    each_step: bool = True
    #: The cache that they go to.
    level: int = 2
    #: Neighbouring panels that the vectors are spread over, `rhs.step` bytes apart.
    panels: int = 1
    #: Whether the rows of lhs lie side by side, so that one address serves them all.
    adjacent_rows: bool = False
    #: The type of `out`, if it is narrower than the sums.
    rounded_to: Type | None = None
    #: How often the vectors are halved, for a tile of very few columns.
    halvings: int = 0

    @property
    def lanes(self) -> int:
        return self.target.lanes(self.dot.accumulator) >> self.halvings

    @property
    def register_rows(self) -> int:
        return ceil_div(self.rows, self.dot.rows) * self.dot.lhs_parts

    @property
    def _is_short_of_addresses(self) -> bool:
        """Then LLVM would free their registers by loading a whole turn first, and spill that."""
        return self.target.isa.arch == "x86_64" and self.rows >= _TALL and self.prefetches > 0

    @property
    def turn(self) -> int:
        """The steps of rhs in one turn of the loop."""
        return ceil_div(self.target.unroll * self.dot.depth, self.rhs.step_depth)

    @signed(MICROKERNEL)
    def generate(self, fn: Function) -> None:
        call, dot = KernelCall(fn.arguments[0]), self.dot
        type = dot.accumulator.vector(self.lanes)
        stored = self.rounded_to or dot.accumulator
        with each_tile(fn, call) as start_of:
            last = self.last_lanes(call)
            tile = Tile(fn, type, self.register_rows, self.vectors * dot.rows)
            warm(fn, call, start_of, self.rows, self.vectors * self.lanes * stored.size)
            self.accumulate(fn, call, tile, self.row_starts(call, start_of), start_of, last)
            sums = tile.joined(fn, dot) if dot.rows == 1 else self._as_rows(fn, tile)
            sums.store(fn, call, start_of, last, stored)

    def last_lanes(self, call: KernelCall) -> Count:
        return None if self.edge == "whole" else call.columns - (self.vectors - 1) * self.lanes

    def row_starts(self, call: KernelCall, start_of: StartOf) -> list[Value]:
        lhs = start_of(call.lhs)
        stride = self.dot.lhs.size if self.adjacent_rows else call.lhs.stride
        return [lhs + stride * row for row in range(self.rows)]

    def panel_starts(self, call: KernelCall, start_of: StartOf) -> list[Value]:
        rhs = start_of(call.rhs)
        return [rhs + call.rhs.step * panel for panel in range(self.panels)]

    def weights(self, fn: Function, steps: list[Value], k: int, last: Count) -> list[Value]:
        """The vectors across the tile, from the k-th element on of one step in each panel."""
        lanes, vectors = self.lanes // self.dot.rows, self.vectors * self.dot.rows
        across, type = vectors // self.panels, self.dot.rhs.vector(lanes * self.dot.depth)
        counts = [None] * (vectors - 1) + [last if self.edge == "cut" else None]
        return [
            self.rhs.operand(fn, steps[v // across], v % across * lanes, k, type, lanes, count)
            for v, count in enumerate(counts)
        ]

    def accumulate(
        self,
        fn: Function,
        call: KernelCall,
        tile: Tile,
        rows: Values,
        start_of: StartOf,
        last: Count,
    ) -> None:
        """`add_run`, for the whole depth of a call."""
        lhs_step = self.dot.lhs.size if self.dense_lhs else call.lhs.step
        rhs = self.panel_starts(call, start_of), call.rhs.stride
        ahead = fn.variable(start_of(call.ahead)), call.ahead.stride
        self.add_run(fn, tile, Reading(rows, lhs_step, *rhs, call.depth, *ahead), last)

    def add_run(self, fn: Function, tile: Tile, reading: Reading, last: Count) -> None:
        """tile += lhs @ rhs, one broadcast of lhs for each row of registers."""
        dot, step_depth, lanes = self.dot, self.rhs.step_depth, self.lanes // self.dot.rows
        rows, lhs_step, starts, rhs_stride, depth, ahead, ahead_step = reading
        panels = list(map(fn.variable, starts))
        word = dot.lhs if dot.depth == 1 else Type("uint", dot.lhs.bits * dot.depth)

        def broadcast(row: int, offset: Value) -> Value:
            if dot.accumulator.is_complex:
                (row, part), type = divmod(row, dot.lhs_parts), dot.lhs.part
                return (rows[row] + offset + part * type.size).load(type).splat(2 * lanes)
            first, *others = (start + offset for start in rows[row * dot.rows :][: dot.rows])
            x = first.load(word).splat(lanes)
            for lane, address in enumerate(others, start=1):
                x = x.with_lane(lane, address.load(word))
            return x.bitcast(dot.lhs)

        def step(first: Value, prefetches: bool) -> None:
            for k in range(0, step_depth, dot.depth):
                weights = self.weights(fn, [panel.value for panel in panels], k, last)
                offset = (first + k) * lhs_step
                for row in range(self.register_rows):
                    x = broadcast(row, offset)
                    for column, w in enumerate(weights):
                        tile[row, column] = dot.emit(tile[row, column], x, w)
                    for column in range(len(weights) * self._is_short_of_addresses):
                        tile[row, column] = tile[row, column].settled(in_order=True)
            for panel in panels:
                panel.value += rhs_stride
            for line in range(self.prefetches * prefetches):
                (ahead.value + line * CACHE_LINE).prefetch(level=self.level)
            ahead.value += ahead_step

        loop_depth = self.turn * step_depth
        unrolled = depth - depth % loop_depth if loop_depth > step_depth else depth.like(0)
        if loop_depth > step_depth:
            with fn.loop(unrolled, step=loop_depth) as k:
                for offset in range(0, loop_depth, step_depth):
                    step(k + offset, self.each_step or not offset)
        with fn.loop(depth, start=unrolled, step=step_depth) as k:
            step(k, self.each_step or self.turn == 1)

    def _as_rows(self, fn: Function, squares: Tile) -> Tile:
        """The sums of a 2 x 2 matrix instruction, with one row in each register."""
        tile = Tile(fn, squares[0, 0].type, self.rows, self.vectors)
        for row, vector in tile.cells:
            left, right = (squares[row // 2, 2 * vector + i] for i in range(2))
            tile[row, vector] = left.shuffle([row % 2 * 2 + lane for lane in (0, 1, 4, 5)], right)
        return tile
