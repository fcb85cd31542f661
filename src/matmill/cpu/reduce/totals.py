"""The epilogues that reduce a block: along its rows, as a softmax does, or down its columns."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from matmill.cpu.gemm.kernels.epilogue import CHAINS, EPILOGUE, Block, Row
from matmill.expr.expression import Expression
from matmill.expr.passes import MOST_KEPT, Pass, cheapened, constant_in_rows, passes
from matmill.expr.reductions import join, neutral
from matmill.formats.strided import Strided
from matmill.jit.function import Function, Variable, signed
from matmill.jit.types import Type, boolean, c128, f32, i32
from matmill.jit.values import Value
from matmill.jit.vectors import Count, first_lanes, halved, join_lanes, sweep, sweep_abreast
from matmill.layout.axes import CACHE_LINE, round_up
from matmill.targets.target import Target

#: Vectors of partial totals, enough for two pipelines. The bits of a sum depend on it.
_ABREAST = 4
#: A partial total starts afresh after so many steps, which bounds the error of a long sum.
_RUN = 16
#: Short rows go through each pass together, as long as they have no more elements than this.
_BAND = 2048
#: The hardware streams rows from this length on, and prefetches in a short pass only hold it up.
_STREAMED = 4096
#: Each value that is kept has room for the widest type.
_WIDEST = c128.size
#: Rows whose total stays in registers. Each is a stream for the hardware to prefetch.
_STREAMS = 8


def kept_bytes(columns: int) -> int:
    """The memory of its own that the kernel needs."""
    return MOST_KEPT * _WIDEST * 2 * max(_BAND, round_up(columns, CACHE_LINE))


class RowReduction(NamedTuple):
    """A uniform output has one value for each row. An output may lie exactly on an input."""

    target: Target
    expression: Expression
    inputs: tuple[Strided, ...]
    outputs: tuple[Strided, ...]

    @signed(EPILOGUE)
    def generate(self, fn: Function) -> None:
        uniform = [number for number, x in enumerate(self.inputs) if x.spacing == "uniform"]
        expression = cheapened(self.expression, uniform)
        block = Block(fn, expression, self.inputs, self.outputs)
        height = (block.columns.like(_BAND) // block.columns).at_least(1)
        height = height.at_most(self.target.lanes(f32))
        with fn.loop(block.rows, step=height) as first:
            band = _Band(block, self.target, first, (block.rows - first).at_most(height))
            band.run(constant_in_rows(expression, uniform))


class _Band:
    """A few rows. Whatever has one value per row is computed in a vector, a row in each lane."""

    def __init__(self, block: Block, target: Target, first: Value, rows: Value) -> None:
        self.fn, self.block, self.terms = block.fn, block, block.expression.terms
        self.target, self.lanes, self.first, self.rows = target, target.lanes(f32), first, rows
        self.per_row: set[int] = set()
        self.vectors: dict[int, Value] = {}
        #: For each term that a pass keeps, where.
        self.kept: dict[int, Value] = {}
        #: An output, and the term that is kept there instead.
        self.lodger: dict[int, int] = {}
        #: The operands to prefetch, and how many rows further down.
        self.ahead: dict[int, Value | int] = {}
        self.pitch = (block.columns + (self.lanes - 1)) & -self.lanes

    def run(self, per_row: set[int]) -> None:
        block, self.per_row = self.block, per_row
        spread = {n: x for n, x in block.results.items() if block.operands[n].spacing != "uniform"}
        single = {number: term for number, term in block.results.items() if number not in spread}
        *totalling, last = passes(block.expression, per_row, list(spread.values()))
        for each in totalling:
            if each is totalling[-1] and spread:
                self.lodger = self._find_lodger(each, last, spread) if not single else {}
                self.ahead = dict.fromkeys(self._dense_inputs(totalling[0].wanted), self.rows)
                dense = [x for x in spread if block.operands[x].spacing == "dense"]
                self.ahead |= dict.fromkeys(dense, self.rows if self.lodger else 0)
            self._total(each)
        if spread:
            self._store(last, spread)
        # After the rest, since such an output may lie on an input that the rest reads.
        for number, vector in zip(single, self._across(list(single.values())), strict=True):
            output = block.operands[number]._replace(spacing="spaced")
            place = block.start(number, self.first), block.strides[number].row
            output.store(self.fn, *place, vector, self.rows)

    def _total(self, each: Pass) -> None:
        fn, lanes, columns = self.fn, self.lanes, self.block.columns
        names = [self.terms[total].name for total in each.totals]
        types = [self.terms[total].type.vector(lanes) for total in each.totals]
        joins = [partial(join, name) for name in names]
        tables = [fn.stack(lanes * type.size) for type in types]
        start_row = self._prepare(each)

        def fresh(abreast: int) -> list[Variable]:
            return [
                fn.variable(fn.constant(type.vector(abreast * lanes), neutral(name, type)))
                for name, type in zip(names, types, strict=True)
            ]

        with fn.loop(self.rows) as number:
            row, evaluate = start_row(number)
            prefetch = self._prefetcher(row)

            def include(into: list[Variable], column: Value, count: Count) -> None:
                values = evaluate(column, into[0].value.type.lanes, count, self.lodger)
                for total, name, x in zip(into, names, values, strict=True):
                    if count is not None:
                        x = first_lanes(fn, lanes, count).select(x, neutral(name, x.type))
                    total.value = join(name, total.value, x)

            totals, wide = fresh(1), _ABREAST * lanes
            done = columns - columns % wide
            with fn.loop(done, step=_RUN * wide) as first:
                parts = fresh(_ABREAST)
                with fn.loop((first + _RUN * wide).at_most(done), start=first, step=wide) as column:
                    include(parts, column, None)
                    prefetch(column, wide)
                for total, part, both in zip(totals, parts, joins, strict=True):
                    total.value = both(total.value, halved(part.value, lanes, both))
            sweep(fn, columns, lanes, partial(include, totals), start=done)
            for table, type, total in zip(tables, types, totals, strict=True):
                (table + number * type.size).store(total.value)

        for position, table, type, both in zip(each.totals, tables, types, joins, strict=True):
            # The lanes that have no row repeat the last, since leftovers might be slow to work on.
            numbers = [(self.rows - 1).at_most(lane) for lane in range(lanes)]
            rows = [(table + number * type.size).load(type) for number in numbers]
            (self.vectors[position],) = join_lanes(rows, both)

    def _store(self, last: Pass, outputs: dict[int, int]) -> None:
        block, start_row = self.block, self._prepare(last)
        known = {*self.per_row, *self.kept, *self.lodger.values()}
        needed = block.expression.needed_for(last.wanted, known)
        is_long = sum(self.terms[position].cost for position in needed) >= CHAINS.stop
        with self.fn.loop(self.rows) as number:
            _, evaluate = start_row(number)

            def store(column: Value, lanes: int, count: Count) -> None:
                evaluate(column, lanes, count, outputs)

            abreast = 1 if is_long or block.has_gaps else _ABREAST
            sweep_abreast(self.fn, block.columns, self.lanes, abreast, store)

    def _prepare(self, each: Pass) -> Callable[[Value], tuple[Row, Callable[..., list[Value]]]]:
        """Compute what the pass needs of each row. Gives what starts the pass on one row."""
        fn, block, earlier = self.fn, self.block, dict(self.kept)
        lodged = {} if each.totals else self.lodger
        kept = [x for x in each.kept if x not in self.lodger.values()]
        at_hand = {*self.per_row, *earlier, *lodged.values()}
        needed = block.expression.needed_for(each.wanted, at_hand)
        shared = [x for x in needed if x in self.per_row and self.terms[x].arguments]
        tables = {}
        for position, vector in zip(shared, self._across(shared), strict=True):
            tables[position] = fn.stack(self.lanes * _WIDEST)
            tables[position].store(vector.cast(self._stored_type(position)))
        for position in kept:
            memory = block.addresses[len(block.operands)].value
            self.kept[position] = memory + len(self.kept) * self.rows * self.pitch * _WIDEST

        def start_row(number: Value) -> tuple[Row, Callable[..., list[Value]]]:
            row = Row(block, self.first + number)
            scalars = {x: self._read(x, table, number, 1) for x, table in tables.items()}

            def evaluate(
                column: Value, lanes: int, count: Count, stored: dict[int, int]
            ) -> list[Value]:
                index = number * self.pitch + column
                known = {x: scalar.splat(lanes) for x, scalar in scalars.items()}
                known |= {x: self._read(x, at, index, lanes) for x, at in earlier.items()}
                known |= {x: row.load(at, column, lanes, count) for at, x in lodged.items()}
                wanted = [*kept, *each.wanted]
                values = row.evaluate(wanted, stored, (column, lanes, count), known)
                for position, value in zip(kept, values, strict=False):
                    type = self._stored_type(position)
                    (self.kept[position] + index * type.size).store(value.cast(type))
                return values[len(kept) :]

            return row, evaluate

        return start_row

    def _across(self, wanted: list[int]) -> list[Value]:
        """Terms that have one value for each row."""
        block = self.block

        def load(number: int) -> Value:
            operand, stride = block.operands[number], block.strides[number].row
            start, lanes = block.start(number, self.first), self.lanes
            vector = self.fn.variable(operand.load(self.fn, start, stride, lanes, None))
            with self.fn.when(stride != 0):
                spaced = operand._replace(spacing="spaced")
                vector.value = spaced.load(self.fn, start, stride, lanes, self.rows)
            return vector.value

        needed = block.expression.needed_for(wanted, self.vectors)
        values = block.expression.evaluate(self.fn, needed, self.lanes, load, self.vectors)
        self.vectors.update(zip(needed, values, strict=True))
        return [self.vectors[position] for position in wanted]

    def _prefetcher(self, row: Row) -> Callable[[Value, int], None]:
        """Without it, memory would be idle in all passes but the first and the last."""
        zero, strides = self.rows.like(0), self.block.strides
        starts = {x: row.address(x, zero) + strides[x].row * down for x, down in self.ahead.items()}

        helps = (self.block.columns < _STREAMED) | bool(self.lodger)

        def prefetch(column: Value, lanes: int) -> None:
            with self.fn.when(helps):
                for number, start in starts.items():
                    size = self.block.operands[number].element.size
                    for offset in range(0, lanes * size, CACHE_LINE):
                        (start + (column * size + offset)).prefetch(level=2)

        return prefetch

    def _dense_inputs(self, wanted: list[int]) -> list[int]:
        terms = [self.terms[x] for x in self.block.expression.needed_for(wanted)]
        numbers = [int(term.detail) for term in terms if term.name == "input"]
        return [x for x in numbers if self.block.operands[x].spacing == "dense"]

    def _find_lodger(self, before: Pass, last: Pass, outputs: dict[int, int]) -> dict[int, int]:
        """If the last pass needs just one kept value, and no input, that can wait in the output."""
        needed = self.block.expression.needed_for(last.wanted, {*self.per_row, *before.kept})
        reads = any(self.terms[x].name == "input" and x not in self.per_row for x in needed)
        if len(outputs) != 1 or len(before.kept) != 1 or reads:
            return {}
        (output,), (kept,) = outputs, before.kept
        fits = self.block.operands[output] == Strided(self.terms[kept].type)
        return {output: kept} if fits else {}

    def _read(self, position: int, memory: Value, index: Value, lanes: int) -> Value:
        type = self._stored_type(position)
        return (memory + index * type.size).load(type.vector(lanes)).cast(self.terms[position].type)

    def _stored_type(self, position: int) -> Type:
        type = self.terms[position].type
        return i32 if type == boolean else type


class ColumnReduction(NamedTuple):
    """A total's output has the total's own type, and only its first row is used."""

    target: Target
    expression: Expression
    inputs: tuple[Strided, ...]
    outputs: tuple[Strided, ...]

    @signed(EPILOGUE)
    def generate(self, fn: Function) -> None:
        block, terms = Block(fn, self.expression, self.inputs, self.outputs), self.expression.terms
        reductions = self.expression.reductions
        totals = {number: terms[x] for number, x in block.results.items() if x in reductions}
        others = {number: x for number, x in block.results.items() if x not in reductions}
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
