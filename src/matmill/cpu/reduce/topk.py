"""The epilogue for top-k, argmax and argmin. It keeps only the best values of each row.

Each lane keeps its own best. Comparing the lanes would take longer than a short row does, so the
rows of a band share those shuffles.

A row may come in several blocks, one after another on one thread: a *shard*. Whole vectors are
compared with the worst of the best so far, which few values beat.
"""

from typing import NamedTuple

from matmill.cpu.gemm.kernels.epilogue import CHAINS, EPILOGUE, Block, Row
from matmill.cpu.reduce.tournament import Tournament
from matmill.expr.expression import Expression
from matmill.expr.reductions import BEST_INDEX, Ranking, neutral
from matmill.formats.strided import Strided
from matmill.jit.function import Function, signed
from matmill.jit.records import Field, Record
from matmill.jit.types import Type, boolean, f32, i32, i64, u32
from matmill.jit.values import Value
from matmill.jit.vectors import Count, first_lanes, halved, join_lanes, sweep, sweep_abreast
from matmill.targets.target import Target

#: Vectors that one branch decides on.
ABREAST = 2


def wants_only_places(block: Block) -> bool:
    """Whether all that the block stores is the column of each row's best value."""
    terms = [block.expression.terms[position] for position in block.results.values()]
    return all(term.name == BEST_INDEX and len(term.arguments) == 1 for term in terms)


def report_places(block: Block, band: tuple[Value, Value], lanes: int, largest: bool) -> Value:
    """Store the argmax of up to `lanes` rows. Return whether a NaN has prevented that."""
    fn, (first, rows), expression = block.fn, band, block.expression
    (score,) = expression.terms[expression.reductions[0]].arguments
    type, places_type = expression.terms[score].type.vector(lanes), u32.vector(lanes)
    worst = neutral("max" if largest else "min", type.scalar)
    bests, places = fn.stack(lanes * type.size), fn.stack(lanes * places_type.size)
    has_nan = fn.variable(fn.constant(i32.vector(lanes), 0))

    with fn.loop(rows) as number:
        row, best = Row(block, first + number), fn.variable(fn.constant(type, worst))
        place, here = (fn.variable(fn.table(u32, range(lanes))) for _ in range(2))

        def look(column: Value, count: Count) -> None:
            (x,) = row.evaluate([score], {}, (column, lanes, count))
            if count is not None:
                x = first_lanes(fn, lanes, count).select(x, worst)
            wins = x > best.value if largest else x < best.value
            best.value = wins.select(x, best.value)
            place.value = wins.select(here.value, place.value)
            has_nan.value = (x != x).select(-1, has_nan.value)
            here.value += lanes

        sweep(fn, block.columns, lanes, look)
        (bests + number * type.size).store(best.value)
        (places + number * places_type.size).store(place.value)

    # The lanes that have no row repeat the last.
    numbers = [(rows - 1).at_most(lane) for lane in range(lanes)]
    by_row = [(bests + number * type.size).load(type) for number in numbers]
    (winners,) = join_lanes(by_row, Value.at_least if largest else Value.at_most)
    own = [(places + number * places_type.size).load(places_type) for number in numbers]
    wins = [best == winners.shuffle([lane] * lanes) for lane, best in enumerate(by_row)]
    tied = [mask.select(x, u32.bounds[1]) for mask, x in zip(wins, own, strict=True)]
    (found,) = join_lanes(tied, Value.at_most)
    columns = found.cast(i64) + block.first_column.splat(lanes)
    is_spoilt = (has_nan.value < 0).reduce("or")
    with fn.when(~is_spoilt):  # An output may lie on an input, which must then be read again.
        for result in block.results:
            output = block.operands[result]._replace(spacing="spaced")
            output.store(fn, block.start(result, first), block.strides[result].row, columns, rows)
    return is_spoilt


class TopKJob(Record):
    """It follows the `BlockStrides`. The kernel's own memory is a row's values, and tournaments."""

    count = Field()
    #: The columns of a shard, and of the whole result.
    shard = Field()
    length = Field()


class TopKEpilogue(NamedTuple):
    """If the `BEST_INDEX` has a second argument, that input has the indices to report."""

    target: Target
    expression: Expression
    inputs: tuple[Strided, ...]
    outputs: tuple[Strided, ...]
    ranking: Ranking
    #: Whether just one is wanted.
    single: bool

    @signed(EPILOGUE)
    def generate(self, fn: Function) -> None:
        block, own = Block(fn, self.expression, self.inputs, self.outputs), len(self.inputs)
        own += len(self.outputs)
        job = TopKJob(block.strides[own + 2].address)
        count = fn.constant(i64, 1) if self.single else job.count
        within = block.first_column % job.shard
        ends_row = block.first_column + block.columns == job.length
        ends = (within + block.columns == job.shard) | ends_row
        resumable = block.rows
        if self.single:  # Where a block is a whole shard, nothing need be kept.
            resumable = ((within == 0) & ends).select(0, block.rows)
            self._whole_rows(block, block.rows - resumable, block.addresses[own].value)
        with fn.loop(resumable) as number:
            search = _Search(self, Row(block, number), block.addresses[own].value)
            memory = block.addresses[own + 1].value + number * block.strides[own + 1].row
            kept = Tournament(fn, memory, count, search.type, self.ranking)
            with fn.when(within == 0):
                kept.clear()
            search.run(kept)
            with fn.when(ends):
                search.report(kept)

    def _whole_rows(self, block: Block, count: Value, values: Value) -> None:
        fn, lanes = block.fn, self.target.lanes(f32)
        with fn.loop(count, step=lanes) as first:
            rows, is_left = (count - first).at_most(lanes), fn.constant(boolean, 1)
            if wants_only_places(block):
                is_left = report_places(block, (first, rows), lanes, self.ranking.largest)
            with fn.when(is_left), fn.loop(first + rows, start=first) as number:
                _Search(self, Row(block, number), values).report_the_best()


class _Search:
    """Emits the search through one row of a block."""

    def __init__(self, kernel: TopKEpilogue, row: Row, values: Value) -> None:
        self.kernel, self.row, self.values = kernel, row, values
        self.block, self.fn, self.terms = row.block, row.block.fn, kernel.expression.terms
        self.reductions = kernel.expression.reductions
        self.score, *self.indices = self.terms[self.reductions[0]].arguments
        self.type, self.lanes = self.terms[self.score].type, kernel.target.lanes(f32)
        self.wide = ABREAST * self.lanes
        self.worst = neutral("max" if kernel.ranking.largest else "min", self.type)

    def run(self, kept: Tournament) -> None:
        fn = self.fn
        best, has_nan = self._compute()
        may_enter = self._may_beat(best, kept.threshold().splat(self.lanes))
        with fn.when((may_enter | has_nan).reduce("or") | ~kept.is_full()):
            if self.kernel.single:
                self._offer(kept, self._find(best, has_nan))
            else:
                self._offer_many(kept)

    def report(self, kept: Tournament) -> None:
        """The shard's best, in order."""
        with self.fn.loop(kept.size) as done:
            self._report(kept.size - 1 - done, *kept.pop())

    def report_the_best(self) -> None:
        column = self._find(*self._compute())
        value = self._at(column).load(self.type)
        self._report(self.fn.constant(i64, 0), value, self.block.first_column + column)

    def _report(self, rank: Value, value: Value, index: Value) -> None:
        row, block = self.row, self.block
        for position in self.indices:
            source = int(self.terms[position].detail)
            index = row.load(source, index - block.first_column, 1, None)
        for output, position in block.results.items():
            if position in self.reductions:
                is_index = self.terms[position].name == BEST_INDEX
                row.store(output, rank, index if is_index else value, None)

    def _compute(self) -> tuple[Value, Value]:
        """Write the values, padded with the worst. Give each lane's best, and if NaN wins there."""
        fn, block, lanes = self.fn, self.block, self.lanes
        others = {number: x for number, x in block.results.items() if x not in self.reductions}
        best = fn.variable(fn.constant(self.type.vector(lanes), self.worst))
        has_nan = fn.variable(fn.constant(i32.vector(lanes), 0))

        def compute(column: Value, width: int, count: Count) -> None:
            (x,) = self.row.evaluate([self.score], others, (column, width, count))
            if count is not None:
                x = first_lanes(fn, width, count).select(x, self.worst)
            self._at(column).store(x)
            for part in (x.shuffle(range(i, i + lanes)) for i in range(0, width, lanes)):
                best.value = self._better(best.value, part)
                if self.kernel.ranking.nan_wins:
                    has_nan.value |= -(part != part).cast(i32)

        is_long = self.kernel.expression.cost >= CHAINS.stop or block.has_gaps
        self._at(block.columns & -self.wide).store(self._all(self.worst))
        sweep_abreast(fn, block.columns, lanes, 1 if is_long else ABREAST, compute)
        return best.value, has_nan.value < 0

    def _find(self, best: Value, has_nan: Value) -> Value:
        """The first column with the best value, without a branch that could be mispredicted."""
        fn, columns, nowhere = self.fn, self.block.columns, u32.bounds[1]
        best = halved(best, 1, self._better)
        if self.type.is_float:
            best = has_nan.reduce("or").select(float("nan"), best)
        first = fn.variable(fn.constant(u32.vector(self.wide), nowhere))
        places = fn.variable(fn.table(u32, range(self.wide)))
        with fn.loop(columns, step=self.wide) as column:
            x = self._at(column).load(self.type.vector(self.wide))
            is_best = x == best.splat(self.wide)
            if self.kernel.ranking.nan_wins:
                is_best |= x != x
            first.value = first.value.at_most(places.value | -(~is_best).cast(u32))
            places.value += self.wide
        found = first.value.reduce("umin").cast(i64)
        return (found < columns).select(found, 0)  # All may be NaN, where that loses.

    def _offer_many(self, kept: Tournament) -> None:
        fn, columns = self.fn, self.block.columns
        threshold = fn.variable(kept.threshold().splat(self.wide))
        everyone = fn.variable(~kept.is_full())
        with fn.loop(columns, step=self.wide) as column:
            x = self._at(column).load(self.type.vector(self.wide))
            hits = self._may_beat(x, threshold.value).bitcast(Type("uint", self.wide)).cast(i64)
            lanes = fn.variable(everyone.value.select((1 << self.wide) - 1, hits))
            with fn.when(lanes.value != 0):
                with fn.repeat(lambda: lanes.value != 0):
                    lane = fn.intrinsic("cttz.i64", i64, lanes.value, fn.constant(boolean, 1))
                    lanes.value &= lanes.value - 1
                    with fn.when(column + lane < columns):
                        self._offer(kept, column + lane)
                threshold.value, everyone.value = kept.threshold().splat(self.wide), ~kept.is_full()

    def _offer(self, kept: Tournament, column: Value) -> None:
        kept.offer(self._at(column).load(self.type), self.block.first_column + column)

    def _may_beat(self, x: Value, threshold: Value) -> Value:
        """True also if either is NaN."""
        return ~(x <= threshold if self.kernel.ranking.largest else x >= threshold)

    def _better(self, best: Value, x: Value) -> Value:
        return best.at_least(x) if self.kernel.ranking.largest else best.at_most(x)

    def _all(self, number: float) -> Value:
        return self.fn.constant(self.type.vector(self.wide), number)

    def _at(self, column: Value) -> Value:
        return self.values + column * self.type.size
