"""The finish: an element-wise expression over one block, stored through any strides."""

from typing import NamedTuple

from matmill.cpu.abi.job import Address
from matmill.expr.expression import Expression
from matmill.formats.strided import Strided
from matmill.jit.function import Function, Signature
from matmill.jit.isa import Isa
from matmill.jit.records import Field, Record
from matmill.jit.types import f32, i64, pointer
from matmill.jit.values import Operand, Value
from matmill.jit.vectors import Count, sweep
from matmill.targets.target import Target

#: finish(addresses, strides, rows, columns), with an entry for each input and then each output.
FINISH = Signature((pointer, pointer, i64, i64))

#: The costs of expressions that gain from more vectors at once, and still compile quickly.
_CHAINS = range(12, 80)


class BlockStrides(Record):
    row = Field()
    column = Field()


class Finish(NamedTuple):
    """Sums in scratch are inputs like any other. An output may lie exactly on an input."""

    target: Target
    expression: Expression
    inputs: tuple[Strided, ...]
    outputs: tuple[Strided, ...]

    @property
    def isa(self) -> Isa:
        return self.target.isa

    @property
    def signature(self) -> Signature:
        return FINISH

    def generate(self, fn: Function) -> None:
        addresses, strides = Address(fn.arguments[0]), BlockStrides(fn.arguments[1])
        rows, columns = fn.arguments[2:]
        lanes = min(self.target.lanes(t) for t in (f32, *(x.type for x in self.expression.terms)))
        operands = (*self.inputs, *self.outputs)
        steps = [
            fn.constant(i64, operand.element.size)
            if operand.spacing == "dense"
            else strides[i].column
            for i, operand in enumerate(operands)
        ]

        # A long chain of instructions waits on itself, unless several vectors go through abreast.
        abreast = lanes * (self.target.registers // 8 if self.expression.cost in _CHAINS else 1)

        with fn.loop(rows) as row:
            starts = [addresses[i].value + row * strides[i].row for i in range(len(operands))]
            uniform = {
                i: operand.load(fn, starts[i], steps[i], 1, None)
                for i, operand in enumerate(self.inputs)
                if operand.spacing == "uniform"
            }

            def evaluate(column: Value, count: Count, lanes: int = lanes) -> None:
                places = [(s + column * step, step) for s, step in zip(starts, steps, strict=True)]
                values = [
                    uniform[i].splat(lanes)
                    if i in uniform
                    else operand.load(fn, *places[i], lanes, count)
                    for i, operand in enumerate(self.inputs)
                ]
                results = self.expression.evaluate(fn, values, lanes)
                for i, result in enumerate(results, start=len(values)):
                    operands[i].store(fn, *places[i], result, count)

            done: Operand = 0
            if abreast > lanes and all(operand.spacing != "spaced" for operand in operands):
                done = columns - columns % abreast
                with fn.loop(done, step=abreast) as column:
                    evaluate(column, None, abreast)
            sweep(fn, columns, lanes, evaluate, start=done)
