"""How every kernel that finishes a block is called, and how it reaches its operands."""

from collections.abc import Mapping, Sequence

from matmill.cpu.runtime.job import Address
from matmill.expr.expression import Expression
from matmill.formats.strided import Strided
from matmill.jit.function import Function, Signature
from matmill.jit.records import Field, Record
from matmill.jit.types import i64, pointer
from matmill.jit.values import Value
from matmill.jit.vectors import Count

#: finish(addresses, strides, rows, columns, the first column's place in the whole result)
#: The two lists have an entry for each input, each output, and then any memory of its own.
FINISH = Signature((pointer, pointer, i64, i64, i64))


class BlockStrides(Record):
    row = Field()
    column = Field()


class Block:
    """The arguments of a kernel with the signature `FINISH`."""

    def __init__(
        self,
        fn: Function,
        expression: Expression,
        inputs: Sequence[Strided],
        outputs: Sequence[Strided],
    ) -> None:
        self.fn, self.expression = fn, expression
        self.addresses, self.strides = Address(fn.arguments[0]), BlockStrides(fn.arguments[1])
        self.rows, self.columns, self.first_column = fn.arguments[2:]
        self.inputs, self.operands = inputs, (*inputs, *outputs)
        #: Each output's number among the operands, and its term.
        self.results = dict(enumerate(expression.results, len(inputs)))
        self.steps = [
            fn.constant(i64, operand.element.size)
            if operand.spacing == "dense"
            else self.strides[number].column
            for number, operand in enumerate(self.operands)
        ]

    @property
    def has_gaps(self) -> bool:
        return any(operand.has_gaps for operand in self.operands)

    def start(self, operand: int, row: Value) -> Value:
        return self.addresses[operand].value + row * self.strides[operand].row


class Row:
    """One row of a block. What is the same all along it is loaded once."""

    def __init__(self, block: Block, row: Value) -> None:
        self.block = block
        self._starts = [block.start(number, row) for number in range(len(block.operands))]
        self._uniform = {
            number: operand.load(block.fn, self._starts[number], block.steps[number], 1, None)
            for number, operand in enumerate(block.inputs)
            if operand.spacing == "uniform"
        }

    def address(self, operand: int, column: Value) -> Value:
        return self._starts[operand] + column * self.block.steps[operand]

    def load(self, operand: int, column: Value, lanes: int, count: Count) -> Value:
        if operand in self._uniform:
            return self._uniform[operand].splat(lanes)
        block, address = self.block, self.address(operand, column)
        return block.operands[operand].load(block.fn, address, block.steps[operand], lanes, count)

    def store(self, operand: int, column: Value, value: Value, count: Count) -> None:
        block, address = self.block, self.address(operand, column)
        block.operands[operand].store(block.fn, address, block.steps[operand], value, count)

    def evaluate(
        self,
        wanted: Sequence[int],
        stored: Mapping[int, int],
        place: tuple[Value, int, Count],
        known: Mapping[int, Value] | None = None,
    ) -> list[Value]:
        """Give the `wanted` terms at (column, lanes, count), and fill the `stored` operands."""
        column, lanes, count = place
        values = self.block.expression.evaluate(
            self.block.fn,
            [*wanted, *stored.values()],
            lanes,
            lambda operand: self.load(operand, column, lanes, count),
            known,
        )
        for operand, value in zip(stored, values[len(wanted) :], strict=True):
            self.store(operand, column, value, count)
        return values[: len(wanted)]
