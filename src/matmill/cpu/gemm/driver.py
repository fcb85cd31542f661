"""The loop nest of every product: one item is one block of the result, for all of k.

The driver knows no types. It calls the stage, dot and finish kernels that the job names.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from matmill.cpu.gemm.kernels.block import FINISH, BlockStrides
from matmill.cpu.gemm.records import (
    ADD_OUTLIERS,
    FINISH_OPERANDS,
    FIRST_COLUMN,
    FIRST_K,
    FIRST_ROW,
    HELD_PER_PRODUCT,
    Held,
    Multiplication,
    Product,
    Side,
    Source,
)
from matmill.cpu.gemm.walk import Walk
from matmill.cpu.pack.records import STAGE
from matmill.cpu.runtime.item import Item
from matmill.cpu.runtime.job import WORK, Address, Integer
from matmill.jit.function import Function, Signature
from matmill.jit.isa import Isa
from matmill.jit.records import WORD
from matmill.jit.types import i64
from matmill.jit.values import Operand, Value

#: A kernel's last argument, from a piece's first k in the window, and its destination.
_ForPiece = Callable[[Value, Value], Value]


class Multiplier(NamedTuple):
    target: Isa
    #: Whether a call of the dot kernel goes along a row of tiles, or else down a panel.
    sideways: bool
    #: Whether blocks and tiles that lie wholly below the diagonal are left out.
    is_triangle: bool

    @property
    def signature(self) -> Signature:
        return WORK

    def generate(self, fn: Function) -> None:
        item = Item(fn)
        job = Multiplication(item.details)
        products = Product(item.details + Multiplication.size)
        with fn.when(item.fresh != 0), fn.loop(HELD_PER_PRODUCT * job.products) as index:
            Held(item.scratch)[index].matrix = 0

        with item.each():
            rows = (job.rows - item.number(FIRST_ROW)).at_most(job.block_rows)
            columns = (job.columns - item.number(FIRST_COLUMN)).at_most(job.block_columns)
            is_inside = (rows > 0) & (columns > 0)  # The last strip may be short.
            if self.is_triangle:
                is_inside &= item.number(FIRST_ROW) < item.number(FIRST_COLUMN) + columns
            with fn.loop(is_inside.select(job.products, 0)) as index:
                _Block(item, products[index], rows, columns).multiply(job.split, self)

            with fn.when(is_inside & (job.finish != 0)):
                with fn.loop(job.products) as index:
                    _Block(item, products[index], rows, columns).gather_sums()
                turned = job.finish_turned != 0
                shape = turned.select(columns, rows), turned.select(rows, columns)
                first = item.number(turned.select(FIRST_ROW, FIRST_COLUMN))
                operands = item.addresses[FINISH_OPERANDS].address
                fn.call(job.finish, FINISH, operands, products[job.products].address, *shape, first)


class _Block:
    """One product's share of an item."""

    def __init__(self, item: Item, product: Product, rows: Value, columns: Value) -> None:
        self.fn, self.item, self.product = item.fn, item, product
        self.rows, self.columns = rows, columns

    def multiply(self, split: Value, driver: Multiplier) -> None:
        fn, item, product = self.fn, self.item, self.product
        first = item.number(FIRST_K)
        end = (split != 0).select((first + product.segment).at_most(product.depth), product.depth)
        sides = (
            (product.lhs_side, product.lhs, FIRST_ROW, self.rows),
            (product.rhs_side, product.rhs, FIRST_COLUMN, self.columns),
        )
        for side, _, counter, lines in sides:
            with fn.when(self._is_stale(side.survey, counter)):
                self._survey(side, (item.number(counter), lines, 0, product.depth))
        stale = [self._is_stale(side.stage, counter) for side, _, counter, _ in sides]
        # An empty sum is one chunk too. A job that only totals segments has none.
        with fn.loop(
            (product.add != 0).select(0, end.at_least(1)), start=first, step=product.chunk
        ) as k:
            depth = (end - k).at_most(product.chunk)
            chunk = k // product.chunk
            for (side, place, counter, lines), needed in zip(sides, stale, strict=True):
                with fn.when(needed):
                    part = (item.number(counter), lines, k, depth)
                    destination = item.address(place.operand) + chunk * place.chunk
                    self._stage(side, part, destination)
            shape = self.rows, self.columns
            walk = Walk(item, product, shape, (first, k, end), driver.is_triangle)
            walk.sideways() if driver.sideways else walk.downwards()

    def gather_sums(self) -> None:
        """Total an earlier job's segments, add outliers and transpose, as far as is needed."""
        fn, product = self.fn, self.product
        total = self.item.address(product.sums.operand)
        with fn.when(product.add != 0):
            self._add_segments(total)
        with fn.when(product.outliers.kernel != 0):
            record, item = product.outliers, self.item
            arrays = item.address(record.scales), item.address(record.matrix), total
            block = self.rows, item.number(FIRST_COLUMN), self.columns
            fn.call(record.kernel, ADD_OUTLIERS, record.address, *arrays, *block)
        with fn.when(product.turn.kernel != 0):
            turned = self.item.address(product.turned)
            window = (0, self.columns, 0, self.rows)
            fn.call(product.turn.kernel, STAGE, product.turn.address, total, *window, turned, 0)

    def _add_segments(self, total: Value) -> None:
        """In the order in which one thread would."""
        fn, product, segments = self.fn, self.product, self.product.segments
        by_rows = product.sums.step < product.sums.stride
        shape = by_rows.select(self.rows, self.columns), by_rows.select(self.columns, self.rows)
        addresses, strides = (
            Address(fn.stack(3 * WORD)),
            BlockStrides(fn.stack(3 * BlockStrides.size)),
        )
        first, pitch = (
            self.item.address(segments.operand),
            product.sums.stride.at_least(product.sums.step),
        )
        addresses[0].value, strides[0].row = first, segments.stride
        addresses[2].value, strides[1].row, strides[2].row = total, segments.stride, pitch
        with fn.loop(product.depth, start=product.segment, step=product.segment) as k:
            addresses[1].value = first + k // product.segment * segments.next
            fn.call(product.add, FINISH, addresses.address, strides.address, *shape, 0)
            addresses[0].value, strides[0].row = total, pitch

    def _is_stale(self, source: Source, counter: int) -> Value:
        """Whether the kernel must run for this item. From here on it counts as having run."""
        fn, item = self.fn, self.item
        stale = fn.variable(source.staging.kernel != 0)
        with fn.when(source.held >= 0):
            held = Held(item.scratch + source.held)
            matrix, first_line = item.address(source.operand), item.number(counter)
            stale.value = (held.matrix != matrix) | (held.first_line != first_line)
            held.matrix, held.first_line = matrix, first_line
        return stale.value

    def _survey(self, side: Side, window: Sequence[Operand]) -> None:
        def results_so_far(k: Value, destination: Value) -> Value:
            return (k > 0).select(destination, 0)

        self._call(side.survey, window, self.item.address(side.surveyed), results_so_far)

    def _stage(self, side: Side, window: Sequence[Operand], start: Value) -> None:
        def scales(k: Value, destination: Value) -> Value:
            return self.item.address(side.surveyed)

        self._call(side.stage, window, start, scales)

    def _call(
        self, source: Source, window: Sequence[Operand], start: Value, last_argument: _ForPiece
    ) -> None:
        fn, staging, matrix = self.fn, source.staging, self.item.address(source.operand)
        with fn.branch(source.run == 0) as (whole, gathered):
            with whole:
                last = last_argument(fn.constant(i64, 0), start)
                fn.call(staging.kernel, STAGE, staging.address, matrix, *window, start, last)
            with gathered:
                self._gather(source, window, start, last_argument)

    def _gather(
        self, source: Source, window: Sequence[Operand], start: Value, last_argument: _ForPiece
    ) -> None:
        """Call the kernel on each run, in the order of k."""
        fn, staging, matrix = self.fn, source.staging, self.item.address(source.operand)
        first_line, lines, first_k, depth = (fn.coerce(number, i64) for number in window)
        offsets = Integer(self.item.job.address + source.runs)
        with _pieces(fn, first_k, depth, source.run) as (k, run, inside, width):
            destination = start + k * source.k_bytes
            piece = (matrix + offsets[run].value, first_line, lines, inside, width)
            last = last_argument(k, destination)
            fn.call(staging.kernel, STAGE, staging.address, *piece, destination, last)


@contextmanager
def _pieces(fn: Function, first: Value, count: Value, run: Value) -> Iterator[tuple[Value, ...]]:
    """Loop over a range, cut where runs end: how far in, which run, where in it, and how long."""
    done = fn.variable(0)
    with fn.repeat(lambda: done.value < count):
        within = (first + done.value) % run
        length = (run - within).at_most(count - done.value)
        yield done.value, (first + done.value) // run, within, length
        done.value += length
