"""The finish: an element-wise expression over one block, stored through any strides."""

from typing import NamedTuple

from matmill.cpu.gemm.kernels.block import FINISH, Block, Row
from matmill.expr.expression import Expression
from matmill.formats.strided import Strided
from matmill.jit.function import Function, Signature
from matmill.jit.types import f32
from matmill.jit.values import Value
from matmill.jit.vectors import Count, sweep_abreast
from matmill.targets.target import Target

#: The costs of expressions that gain from more vectors at once, and still compile quickly.
CHAINS = range(12, 80)
#: A multiply-add takes four cycles.
_ABREAST = 4


class Finish(NamedTuple):
    """Sums in scratch are inputs like any other. An output may lie exactly on an input."""

    target: Target
    expression: Expression
    inputs: tuple[Strided, ...]
    outputs: tuple[Strided, ...]

    @property
    def signature(self) -> Signature:
        return FINISH

    def generate(self, fn: Function) -> None:
        fn.align_spills()
        block = Block(fn, self.expression, self.inputs, self.outputs)
        types = [term.type.part for term in self.expression.terms]
        lanes = min(map(self.target.lanes, (f32, *types)))
        # A long chain of instructions waits on itself, unless several vectors go through abreast.
        is_chain = self.expression.cost in CHAINS and not block.has_gaps
        is_complex = any(term.type.is_complex for term in self.expression.terms)
        abreast = _ABREAST >> is_complex if is_chain else 1  # Complex vectors come in pairs.

        with fn.loop(block.rows) as number:
            row = Row(block, number)

            def evaluate(column: Value, lanes: int, count: Count) -> None:
                row.evaluate([], block.results, (column, lanes, count))

            sweep_abreast(fn, block.columns, lanes, abreast, evaluate)
