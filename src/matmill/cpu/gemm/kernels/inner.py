"""The microkernel for narrow results: lanes run along k, and are added up at the end."""

import operator
from typing import NamedTuple

from matmill.cpu.gemm.kernels.tile import MICROKERNEL, KernelCall, Rows, Tile, each_tile, if_present
from matmill.formats.elements import flipped
from matmill.jit.complex_lanes import duplicated
from matmill.jit.function import Function, signed
from matmill.jit.types import Type
from matmill.jit.values import Value
from matmill.jit.vectors import Count, join_lanes, load_vector, store_vector, sweep
from matmill.targets.target import Dot, Target


class InnerKernel(NamedTuple):
    """Tiles of `rows` x `columns` inner products, of operands that are both dense along k."""

    target: Target
    dot: Dot
    lhs: Type
    rhs: Type
    rows: int
    columns: int
    #: Whether each side's bytes are moved by 128, to the other signedness.
    flips_lhs: bool = False
    flips_rhs: bool = False

    @signed(MICROKERNEL)
    def generate(self, fn: Function) -> None:
        call, dot = KernelCall(fn.arguments[0]), self.dot
        lanes = self.target.lanes(dot.accumulator)
        step_depth, parts = lanes * dot.depth, dot.lhs_parts

        with each_tile(fn, call) as start_of:
            tile = Tile(fn, dot.accumulator.vector(lanes), self.rows * parts, self.columns)
            rows = [start_of(call.lhs) + call.lhs.stride * row for row in range(self.rows)]
            columns = [start_of(call.rhs) + call.rhs.stride * c for c in range(self.columns)]

            def step(k: Value, count: Count) -> None:
                def load(line: Value, stored: Type, flips: bool) -> Value:
                    x = load_vector(fn, line + k * stored.size, stored.vector(step_depth), count)
                    # Lanes beyond the end need not stay zero, since the other side's do.
                    return (x ^ -128).bitcast(flipped(stored)) if flips else x

                weights = [load(x, self.rhs, self.flips_rhs).cast(dot.rhs) for x in columns]
                for row, start in enumerate(rows):
                    x = load(start, self.lhs, self.flips_lhs).cast(dot.lhs)
                    for number, factor in enumerate(self._parts_of(x), row * parts):
                        for column, w in enumerate(weights):
                            tile[number, column] = dot.emit(tile[number, column], factor, w)

            sweep(fn, call.depth, step_depth, step)
            tile = tile.joined(fn, dot)
            joined = join_lanes([tile[cell] for cell in tile.cells], operator.add)
            sums = [fn.variable(joined[i // lanes][i % lanes]) for i in range(len(tile.cells))]

            def places(operand: Rows) -> list[Value]:
                start, stride, spacing = start_of(operand), operand.stride, operand.step
                return [start + stride * row + spacing * column for row, column in tile.cells]

            for operand in (call.partial, call.addend):
                with if_present(fn, operand):
                    for total, address in zip(sums, places(operand), strict=True):
                        total.value += address.load(dot.accumulator)
            for total, address in zip(sums, places(call.out), strict=True):
                store_vector(fn, address, total.value)

    def _parts_of(self, x: Value) -> list[Value]:
        """What the dot takes of a vector of lhs, for each of its sums."""
        if x.type.is_complex:
            return [duplicated(x, part) for part in range(2)]
        return [x.paired(x) if self.dot.accumulator.is_complex else x]
