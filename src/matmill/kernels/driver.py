"""The loop nest of every product: one item is one block of the result, for all of k.

The driver knows no types. It calls the stage, dot and finish kernels that the job names.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from matmill.jit.function import Function, Signature
from matmill.jit.isa import Isa
from matmill.jit.records import WORD
from matmill.jit.types import f32, i64, pointer
from matmill.jit.values import Operand, Value
from matmill.kernels.finish import FINISH, BlockStrides
from matmill.kernels.grid import WORK, Address, Integer, Item
from matmill.kernels.multiplication import (
    FINISH_OPERANDS,
    FIRST_COLUMN,
    FIRST_K,
    FIRST_ROW,
    HELD_PER_PRODUCT,
    NO_OPERAND,
    Held,
    Multiplication,
    Place,
    Product,
    Source,
)
from matmill.kernels.tiles import DOT, DotCall, Rows
from matmill.kernels.window import STAGE


class Driver(NamedTuple):
    isa: Isa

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
            with fn.loop(job.products) as index:
                _Block(item, products[index], rows, columns).multiply(job.split)

            complete = fn.variable(job.finish != 0)
            with fn.when(job.split != 0):
                complete.value = item.call.counter.add(1) == job.split - 1
            with fn.when(complete.value):
                with fn.loop(job.products) as index:
                    _Block(item, products[index], rows, columns).gather_sums()
                turned = job.finish_turned != 0
                shape = turned.select(columns, rows), turned.select(rows, columns)
                operands = item.addresses[FINISH_OPERANDS].address
                fn.call(job.finish, FINISH, operands, products[job.products].address, *shape)


class _Block:
    """One product's share of an item."""

    def __init__(self, item: Item, product: Product, rows: Value, columns: Value) -> None:
        self.fn, self.item, self.product = item.fn, item, product
        self.rows, self.columns = rows, columns

    def multiply(self, split: Value) -> None:
        fn, item, product = self.fn, self.item, self.product
        first = item.number(FIRST_K)
        end = (split != 0).select((first + product.segment).at_most(product.depth), product.depth)
        sides = (
            (product.lhs_side, product.lhs, FIRST_ROW, self.rows),
            (product.rhs_side, product.rhs, FIRST_COLUMN, self.columns),
        )
        for side, _, counter, lines in sides:
            with fn.when(self._is_stale(side.survey, counter)):
                window = (item.number(counter), lines, 0, product.depth)
                self._call(side.survey, window, item.address(side.surveyed), 0)
        stale = [self._is_stale(side.stage, counter) for side, _, counter, _ in sides]
        # An empty sum is one chunk too.
        with fn.loop(end.at_least(1), start=first, step=product.chunk) as k:
            depth = (end - k).at_most(product.chunk)
            chunk = k // product.chunk
            for (side, place, counter, lines), needed in zip(sides, stale, strict=True):
                with fn.when(needed):
                    part = (item.number(counter), lines, k, depth)
                    destination = self._start(place, chunk, 0)
                    self._call(side.stage, part, destination, item.address(side.surveyed))
            self._multiply_chunk(chunk, k, depth)

    def gather_sums(self) -> None:
        """Add the segments in order, and transpose the total if the finish wants that."""
        fn, product = self.fn, self.product
        total = self.item.address(product.sums.operand)
        addresses = Address(fn.stack(3 * WORD))
        strides = Integer(fn.stack(3 * BlockStrides.size))
        for index in range(3 * BlockStrides.size // WORD):
            strides[index].value = 0
        with fn.loop(product.depth, start=product.segment, step=product.segment) as k:
            addend = total + k // product.segment * product.segment_stride
            for index, address in enumerate((total, addend, total)):
                addresses[index].value = address
            fn.call(
                product.add, FINISH, addresses.address, strides.address, 1, product.segment_length
            )
        with fn.when(product.turn.kernel != 0):
            turned = self.item.address(product.turned)
            window = (0, self.columns, 0, self.rows)
            fn.call(product.turn.kernel, STAGE, product.turn.address, total, *window, turned, 0)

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

    def _call(
        self, source: Source, window: Sequence[Operand], destination: Value, scales: Operand
    ) -> None:
        fn, staging, matrix = self.fn, source.staging, self.item.address(source.operand)
        with fn.branch(source.run == 0) as (whole, gathered):
            with whole:
                fn.call(
                    staging.kernel, STAGE, staging.address, matrix, *window, destination, scales
                )
            with gathered:
                self._gather(source, matrix, window, destination, fn.coerce(scales, pointer))

    def _gather(
        self, source: Source, matrix: Value, window: Sequence[Operand], start: Value, scales: Value
    ) -> None:
        """Call the kernel on each rectangle that strides describe, in the order of k."""
        fn, staging = self.fn, source.staging
        first_line, lines, first_k, depth = (fn.coerce(number, i64) for number in window)
        offsets = Integer(self.item.job.address + source.runs)
        with _pieces(fn, first_line, lines, source.line_run) as (line, outer, within, height):
            corner = matrix + outer * source.line_jump
            with _pieces(fn, first_k, depth, source.run) as (k, run, inside, width):
                destination = start + (line * source.line_bytes + k * source.k_bytes)
                # A survey is given its own results so far, and a stage those of the survey.
                so_far = (k > 0).select(destination, 0)
                given = (source.k_bytes == 0).select(so_far, scales + line * f32.size)
                piece = (corner + offsets[run].value, within, height, inside, width)
                fn.call(staging.kernel, STAGE, staging.address, *piece, destination, given)

    def _start(self, place: Place, chunk: Operand, panel: Operand) -> Value:
        return self.item.address(place.operand) + (chunk * place.chunk + panel * place.panel)

    def _multiply_chunk(self, chunk: Value, k: Value, depth: Value) -> None:
        fn, product = self.fn, self.product
        call = DotCall(fn.stack(DotCall.size))
        tiles, leftover = self.rows // product.tile_rows, self.rows % product.tile_rows
        passes = tiles + (leftover != 0).select(1, 0)
        sums_offset = k // product.segment * product.segment_stride
        continues, last = k % product.segment != 0, k + depth >= product.depth
        stores = last & (product.out.operand != NO_OPERAND)
        adds = last & (product.addend.operand != NO_OPERAND)
        out = Place(stores.select(product.out.address, product.sums.address))
        addend = Place(adds.select(product.addend.address, product.sums.address))
        operands = (call.lhs, call.rhs, call.partial, call.addend, call.out)
        call.depth = depth

        panel = fn.variable(0)
        with fn.repeat(lambda: panel.value * product.panel_width < self.columns):
            column = panel.value * product.panel_width
            wide = (product.span > 1) & (
                column + product.span * product.panel_width <= self.columns
            )
            call.columns = (self.columns - column).at_most(product.panel_width)
            narrow = (call.columns < product.panel_width).select(1, 0)
            rhs = product.rhs[narrow]
            self._aim(call.lhs, product.lhs, self._start(product.lhs, chunk, 0))
            self._aim(call.rhs, rhs, self._start(rhs, chunk, panel.value))
            sums = self._start(product.sums, 0, panel.value) + sums_offset
            self._aim(call.partial, product.sums, continues.select(sums, 0))
            self._aim(call.addend, addend, adds.select(self._start(addend, 0, panel.value), 0))
            self._aim(call.out, out, stores.select(self._start(out, 0, panel.value), sums))

            # The passes over this panel share the prefetching of the next.
            following = last.select(
                self._start(product.rhs, 0, 0) + product.next_block,
                self._start(product.rhs, chunk + 1, 0),
            )
            more = column + product.panel_width < self.columns
            near = product.lookahead != 0
            call.ahead = near.select(
                call.rhs.start + product.lookahead,
                more.select(call.rhs.start + rhs.panel, following),
            )
            call.ahead_step = near.select(rhs.stride, (rhs.stride + passes - 1) // passes)

            with fn.when(tiles > 0):
                call.tiles = tiles
                fn.call(product.dots[wide.select(4, narrow)].value, DOT, call.address)
            with fn.when(leftover > 0):
                for rows in operands:
                    rows.start = (rows.start != 0).select(rows.start + tiles * rows.next, 0)
                call.tiles = 1
                fn.call(product.dots[2 + narrow].value, DOT, call.address)
            panel.value += wide.select(product.span, 1)

    @staticmethod
    def _aim(rows: Rows, place: Place, start: Value) -> None:
        rows.start, rows.stride, rows.step, rows.next = start, place.stride, place.step, place.next


@contextmanager
def _pieces(fn: Function, first: Value, count: Value, run: Value) -> Iterator[tuple[Value, ...]]:
    """Loop over a range, cut where runs end: how far in, which run, where in it, and how long."""
    done = fn.variable(0)
    with fn.repeat(lambda: done.value < count):
        within = (first + done.value) % run
        length = (run - within).at_most(count - done.value)
        yield done.value, (first + done.value) // run, within, length
        done.value += length
