"""The finish for totals down the columns of a block."""

from typing import NamedTuple

from matmill.cpu.gemm.kernels.block import FINISH, Block, Row
from matmill.cpu.gemm.kernels.epilogue import CHAINS
from matmill.expr.expression import Expression
from matmill.expr.folds import join, neutral
from matmill.formats.strided import Strided
from matmill.jit.function import Function, Signature
from matmill.jit.types import f32
from matmill.jit.values import Value
from matmill.jit.vectors import Count, sweep_abreast
from matmill.targets.target import Target

#: Rows whose total stays in registers. Each is a stream for the hardware to prefetch.
_STREAMS = 8
_ABREAST = 4


class ColumnTotals(NamedTuple):
    """A total's output has the total's own type, and only its first row is used."""

    target: Target
    expression: Expression
    inputs: tuple[Strided, ...]
    outputs: tuple[Strided, ...]

    @property
    def signature(self) -> Signature:
        return FINISH

    def generate(self, fn: Function) -> None:
        block, terms = Block(fn, self.expression, self.inputs, self.outputs), self.expression.terms
        folds = self.expression.folds
        totals = {number: terms[x] for number, x in block.results.items() if x in folds}
        others = {number: x for number, x in block.results.items() if x not in folds}
        wanted = [term.arguments[0] for term in totals.values()]
        top = Row(block, block.rows.like(0))

        with fn.loop(block.rows, step=_STREAMS) as first:

            def add_rows(column: Value, lanes: int, count: Count) -> None:
                parts = [
                    fn.variable(fn.constant(term.type.vector(lanes), neutral(term.name, term.type)))
                    for term in totals.values()
                ]
                with fn.loop((first + _STREAMS).at_most(block.rows), start=first) as row:
                    values = Row(block, row).evaluate(wanted, others, (column, lanes, count))
                    for part, term, x in zip(parts, totals.values(), values, strict=True):
                        part.value = join(term.name, part.value, x)
                for part, (number, term) in zip(parts, totals.items(), strict=True):
                    with fn.when(first > 0):
                        so_far = top.load(number, column, lanes, count)
                        part.value = join(term.name, so_far, part.value)
                    top.store(number, column, part.value, count)

            is_long = self.expression.cost >= CHAINS.stop or block.has_gaps
            lanes = self.target.lanes(f32)
            sweep_abreast(fn, block.columns, lanes, 1 if is_long else _ABREAST, add_rows)
