"""The epilogue: how it is called, and the kernel that evaluates an expression over a block."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from matmill.cpu.runtime.job import Address
from matmill.expr.expression import Expression
from matmill.expr.tables import Table
from matmill.formats.strided import Strided
from matmill.jit.function import Function, Signature, signed
from matmill.jit.records import Field, Record
from matmill.jit.types import f32, i32, i64, pointer
from matmill.jit.values import Value
from matmill.jit.vectors import Count, pick_bytes, sweep_abreast
from matmill.layout.axes import CACHE_LINE
from matmill.targets.target import Target

#: epilogue(addresses, strides, rows, columns, the first column's place in the whole result)
#: The two lists have an entry for each input, each output, and then any memory of its own.
EPILOGUE = Signature((pointer, pointer, i64, i64, i64))
#: The costs of expressions that gain from more vectors at once, and still compile quickly.
CHAINS = range(12, 80)
#: A multiply-add takes four cycles.
_ABREAST = 4
#: Of a table: one for each byte.
_ENTRIES = 256
_Accesses = Sequence[Strided]


class BlockStrides(Record):
    row = Field()
    column = Field()


class Block:
    """The arguments of a kernel with the signature `EPILOGUE`."""

    def __init__(
        self, fn: Function, expression: Expression, inputs: _Accesses, outputs: _Accesses
    ) -> None:
        self.fn, self.expression = fn, expression
        self.addresses, self.strides = Address(fn.arguments[0]), BlockStrides(fn.arguments[1])
        self.rows, self.columns, self.first_column = fn.arguments[2:]
        self.inputs, self.operands = inputs, (*inputs, *outputs)
        #: Each output's number among the operands, and its term.
        self.results = dict(enumerate(expression.results, len(inputs)))
        # Loaded once: for all that LLVM knows, each store might change the lists.
        numbers = range(len(self.operands))
        self._rows = [(self.addresses[i].value, self.strides[i].row) for i in numbers]
        self.steps = [
            fn.constant(i64, x.element.size) if x.spacing == "dense" else self.strides[i].column
            for i, x in enumerate(self.operands)
        ]

    @property
    def has_gaps(self) -> bool:
        return any(operand.has_gaps for operand in self.operands)

    def start(self, operand: int, row: Value) -> Value:
        first, stride = self._rows[operand]
        return first + row * stride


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
        terms = [*wanted, *stored.values()]
        load = partial(self.load, column=column, lanes=lanes, count=count)
        values = self.block.expression.evaluate(self.block.fn, terms, lanes, load, known)
        for operand, value in zip(stored, values[len(wanted) :], strict=True):
            self.store(operand, column, value, count)
        return values[: len(wanted)]


class _Lookup:
    """A `Table`, which is filled for each block."""

    def __init__(self, block: Block, table: Table) -> None:
        self._table, self._terms, fn = table, block.expression.terms, block.fn
        (index, byte), lanes = table.key, CACHE_LINE // f32.size
        memory, scalars = fn.stack(_ENTRIES), Row(block, block.rows.like(0))
        with fn.loop(_ENTRIES, step=lanes) as first:
            codes = fn.table(i32, range(lanes)) + first.cast(i32).splat(lanes)
            known = {index: codes.cast(byte).cast(self._terms[index].type)}
            wanted = [table.entries[0].term]
            (entries,) = scalars.evaluate(wanted, {}, (first, lanes, None), known)
            (memory + first).store(entries.cast(table.entries[0].byte))
        starts = range(0, _ENTRIES, CACHE_LINE)
        self._vectors = [(memory + start).load(i32.vector(lanes)) for start in starts]

    def terms(
        self, row: Row, place: tuple[Value, int, Count], known: dict[int, Value]
    ) -> dict[int, Value]:
        """The values of its index and of its entries."""
        index, entries = self._table
        (codes,) = row.evaluate([index.term], {}, place, known)
        picked = pick_bytes(self._vectors, codes.cast(i32))
        found = {term: picked.cast(byte).cast(self._terms[term].type) for term, byte in entries}
        return {index.term: codes, **found}


class Epilogue(NamedTuple):
    """Evaluates an expression over a block. An output may lie exactly on an input."""

    target: Target
    expression: Expression
    inputs: tuple[Strided, ...]
    outputs: tuple[Strided, ...]
    tables: tuple[Table, ...] = ()

    @signed(EPILOGUE)
    def generate(self, fn: Function) -> None:
        fn.align_spills()
        block = Block(fn, self.expression, self.inputs, self.outputs)
        types = [term.type.part for term in self.expression.terms]
        lanes = min(map(self.target.lanes, (f32, *types)))
        # A long chain of instructions waits on itself, unless several vectors go through abreast.
        # Those also narrow to halves or bytes in fewer shuffles.
        cost, narrows = self.expression.cost, any(x.element.size < f32.size for x in self.outputs)
        is_chain = (cost in CHAINS or (narrows and cost < CHAINS.stop)) and not block.has_gaps
        is_complex = any(term.type.is_complex for term in self.expression.terms)
        abreast = _ABREAST >> is_complex if is_chain else 1  # Complex vectors come in pairs.

        lookups = [_Lookup(block, table) for table in self.tables]

        with fn.loop(block.rows) as number:
            row = Row(block, number)

            def evaluate(column: Value, lanes: int, count: Count) -> None:
                place, known = (column, lanes, count), dict[int, Value]()
                for lookup in lookups:
                    known |= lookup.terms(row, place, known)
                row.evaluate([], block.results, place, known)

            sweep_abreast(fn, block.columns, lanes, abreast, evaluate)
