"""The main dot kernel: lanes run across the result's columns, and lhs is broadcast."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from matmill.formats.panels import Panels
from matmill.jit.function import Function, Signature
from matmill.jit.isa import Isa
from matmill.jit.types import Type
from matmill.jit.values import Value
from matmill.jit.vectors import Count, load_vector, store_vector
from matmill.kernels.tiles import DOT, DotCall, Rows, Tile, each_tile, if_present
from matmill.targets.target import Dot, Target

CACHE_LINE = 64


class OuterDot(NamedTuple):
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
    #: Cache lines to prefetch in each step.
    prefetches: int = 0
    #: Neighbouring panels that the vectors are spread over, `rhs.step` bytes apart.
    panels: int = 1

    @property
    def isa(self) -> Isa:
        return self.target.isa

    @property
    def signature(self) -> Signature:
        return DOT

    @property
    def lanes(self) -> int:
        return self.target.lanes(self.dot.accumulator)

    def generate(self, fn: Function) -> None:
        call = DotCall(fn.arguments[0])
        with each_tile(fn, call) as start_of:
            tile = Tile(fn, self.dot.accumulator.vector(self.lanes), self.rows, self.vectors)
            self._accumulate(fn, call, tile, start_of(call.lhs), start_of(call.rhs))
            for rows in (call.partial, call.addend):
                with if_present(fn, rows):
                    for cell, address, count in self._cells(call, tile, rows, start_of):
                        tile[cell] += load_vector(fn, address, tile[cell].type, count)
            for cell, address, count in self._cells(call, tile, call.out, start_of):
                store_vector(fn, address, tile[cell], count)

    def _accumulate(self, fn: Function, call: DotCall, tile: Tile, lhs: Value, rhs: Value) -> None:
        """tile += lhs @ rhs, one broadcast of lhs for each row of registers."""
        dot, group, lanes = self.dot, self.rhs.group, self.lanes
        rows = [lhs + call.lhs.stride * row for row in range(self.rows)]
        lhs_step = dot.lhs.size if self.dense_lhs else call.lhs.step
        rhs_stride, ahead_step = call.rhs.stride, call.ahead_step
        panels = [fn.variable(rhs + call.rhs.step * panel) for panel in range(self.panels)]
        across, ahead = self.vectors // self.panels, fn.variable(call.ahead)
        counts = [self._count(call, v) if self.edge == "cut" else None for v in range(self.vectors)]
        weight = dot.rhs.vector(lanes * dot.depth)
        word = dot.lhs if dot.depth == 1 else Type("uint", dot.lhs.bits * dot.depth)

        def step(first: Value) -> None:
            for k in range(0, group, dot.depth):
                weights = [
                    self.rhs.operand(
                        fn, panels[v // across].value, v % across * lanes, k, weight, lanes, count
                    )
                    for v, count in enumerate(counts)
                ]
                offset = (first + k) * lhs_step
                for row, start in enumerate(rows):
                    x = (start + offset).load(word).splat(lanes).bitcast(dot.lhs)
                    for column, w in enumerate(weights):
                        tile[row, column] = dot.emit(tile[row, column], x, w)
            for panel in panels:
                panel.value += rhs_stride
            for line in range(self.prefetches):
                (ahead.value + line * CACHE_LINE).prefetch(level=2)
            ahead.value += ahead_step

        depth, stretch = call.depth, self.target.unroll * group
        unrolled = depth - depth % stretch if stretch > group else fn.coerce(0, depth.type)
        if stretch > group:
            with fn.loop(unrolled, step=stretch) as k:
                for offset in range(0, stretch, group):
                    step(k + offset)
        with fn.loop(depth, start=unrolled, step=group) as k:
            step(k)
        call.ahead = ahead.value

    def _count(self, call: DotCall, vector: int) -> Count:
        whole = self.edge == "whole" or vector < self.vectors - 1
        return None if whole else call.columns - vector * self.lanes

    def _cells(
        self, call: DotCall, tile: Tile, rows: Rows, start_of: Callable[[Rows], Value]
    ) -> list[tuple[tuple[int, int], Value, Count]]:
        """Each register of the tile, with its place in `rows` and its count of real lanes."""
        start, stride = start_of(rows), rows.stride
        starts = [start + stride * row for row in range(self.rows)]
        counts = [self._count(call, vector) for vector in range(self.vectors)]
        size = self.target.vector_bytes
        return [((row, v), starts[row] + v * size, counts[v]) for row, v in tile.cells]
