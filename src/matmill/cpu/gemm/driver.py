"""The loop nest of every product. An item is one block of the result, for all of k.

The driver knows no types. It calls the packer, dot and epilogue kernels that the job names.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from matmill.cpu.gemm import records
from matmill.cpu.gemm.kernels.epilogue import EPILOGUE, BlockStrides
from matmill.cpu.gemm.kernels.tile import MICROKERNEL, KernelCall
from matmill.cpu.gemm.records import FIRST_COLUMN, FIRST_ROW, FactorReader, Place, ProductRecord
from matmill.cpu.pack.records import PACK
from matmill.cpu.runtime.job import WORK, Address, Integer, Item
from matmill.jit.function import Function, signed
from matmill.jit.isa import Isa
from matmill.jit.records import WORD
from matmill.jit.types import i64
from matmill.jit.values import Operand, Value

#: A kernel's last argument, from a piece's first k in the window, and its destination.
_ForPiece = Callable[[Value, Value], Value]
_Values = tuple[Value, ...]
#: The first line, the lines, the first k and the depth.
_Window = Sequence[Operand]


class Walk:
    """Calls the microkernel on each tile: down each panel, or else along each row of tiles."""

    def __init__(
        self,
        item: Item,
        product: ProductRecord,
        shape: _Values,
        along_k: _Values,
        is_triangle: bool,
    ) -> None:
        """`along_k` is where the item starts, where this chunk does, and where the item ends."""
        first, k, end = along_k
        self.fn, self.item, self.product = item.fn, item, product
        rows, self.columns = shape
        #: For a triangle: the row of the block at which the diagonal meets its first column.
        self.diagonal = item.number(FIRST_COLUMN) - item.number(FIRST_ROW) if is_triangle else None
        self.tiles = rows // product.tile_rows
        self.passes = (rows + product.tile_rows - 1) // product.tile_rows
        self.chunk, self.last = k // product.chunk, k + product.chunk >= end
        self.call = KernelCall(self.fn.stack(KernelCall.size))
        self.call.depth, self.call.warms = (end - k).at_most(product.chunk), product.warms

        # A later segment has sums of its own, and its last chunk adds them to the total.
        total, is_later = item.address(product.sums.operand), k >= first + product.segment
        sums = total + is_later.select(product.segment_stride, 0)
        joins = is_later & (self.last | ((k + product.chunk) % product.segment == 0))
        stores = self.last & (product.out.operand != records.NO_OPERAND)
        adds = self.last & (product.addend.operand != records.NO_OPERAND)
        claimed = product.claimed
        claims = self.last & (claimed.operand != records.NO_OPERAND)
        out = Place(stores.select(product.out.address, product.sums.address))
        addend = Place(adds.select(product.addend.address, product.sums.address))
        #: Where each operand but rhs goes in the call, how it moves, and where it starts.
        self.operands = [
            (self.call.lhs, product.lhs, self._start(product.lhs, self.chunk)),
            (self.call.partial, product.sums, (k % product.segment != 0).select(sums, 0)),
            (self.call.addend, addend, (adds | joins).select(item.address(addend.operand), 0)),
            (self.call.out, out, (stores | joins).select(item.address(out.operand), sums)),
            (
                self.call.claimed,
                claimed,
                claims.select(item.address(claimed.operand.at_least(0)), 0),
            ),
        ]
        for rows_of, place, _ in self.operands:
            rows_of.stride, rows_of.step, rows_of.next = place.stride, place.step, place.next

    def downwards(self) -> None:
        fn, product, call = self.fn, self.product, self.call
        upcoming, own = self.item.upcoming(), self._start(product.rhs, 0) + product.next_block
        next_block = (upcoming != 0).select(upcoming, own)
        following = self.last.select(next_block, self._start(product.rhs, self.chunk + 1))
        with fn.loop((self.columns + product.panel_width - 1) // product.panel_width) as panel:
            narrow = self._aim_rhs(panel)
            rhs, passes = product.rhs[narrow], self._passes_down(panel)
            call.rhs.next = rhs.next

            # The passes over this panel share the prefetching of the next.
            more = (panel + 1) * product.panel_width < self.columns
            near = product.lookahead != 0
            next_panel = more.select(call.rhs.start + rhs.panel, following)
            ahead = near.select(call.rhs.start + product.lookahead, next_panel)
            share = (rhs.stride + passes - 1) // passes.at_least(1)
            call.ahead.stride = near.select(rhs.stride, share)
            call.ahead.next = near.select(0, call.ahead.stride * (call.depth // product.step_depth))

            whole = self.tiles.at_most(passes)
            for tile, end, kernel in ((0, whole, 0), (self.tiles, passes, records.LEFTOVER)):
                with fn.when(end > tile):
                    call.ahead.start = ahead + call.ahead.next * tile
                    self._run(narrow * records.NARROW + kernel, tile, panel, end - tile)

    def sideways(self) -> None:
        fn, product, call = self.fn, self.product, self.call
        whole = self.columns // product.panel_width
        with fn.loop(self.passes) as tile:
            kernel, panel = (tile < self.tiles).select(0, records.LEFTOVER), fn.variable(0)
            if self.diagonal is not None:
                below = (tile * product.tile_rows - self.diagonal).at_least(0)
                panel.value = below // product.panel_width
            with fn.repeat(lambda: panel.value * product.panel_width < self.columns):
                narrow = self._aim_rhs(panel.value)
                wide = (product.span > 1) & (panel.value + product.span <= whole)
                span = wide.select(product.span, 1)
                for rows, place, _ in self.operands:
                    rows.next = place.panel * span
                call.rhs.next = call.ahead.next = product.rhs.panel * span
                near = product.lookahead != 0
                call.ahead.start = call.rhs.start + near.select(product.lookahead, call.rhs.next)
                call.ahead.stride = call.rhs.stride
                with fn.when(product.looks_below != 0):
                    lhs = product.lhs
                    next_rows = self._start(lhs, self.chunk) + lhs.next * (tile + 1)
                    call.ahead.start = next_rows + lhs.stride * panel.value
                    call.ahead.stride, call.ahead.next = lhs.step, lhs.stride
                count = ((whole - panel.value) // span).at_least(1)
                self._run(
                    wide.select(records.WIDE, narrow * records.NARROW + kernel),
                    tile,
                    panel.value,
                    count,
                )
                panel.value += count * span

    def _passes_down(self, panel: Value) -> Value:
        """How many tiles of that panel are wanted."""
        if self.diagonal is None:
            return self.passes
        height, width = self.product.tile_rows, self.product.panel_width
        rows = (self.diagonal + ((panel + 1) * width).at_most(self.columns)).at_least(0)
        return ((rows + height - 1) // height).at_most(self.passes)

    def _aim_rhs(self, panel: Value) -> Value:
        """Gives 1 if the panel is narrow, and else 0."""
        product, call = self.product, self.call
        call.columns = (self.columns - panel * product.panel_width).at_most(product.panel_width)
        narrow = (call.columns < product.panel_width).select(1, 0)
        place = product.rhs[narrow]
        call.rhs.start = self._start(place, self.chunk) + panel * place.panel
        call.rhs.stride, call.rhs.step = place.stride, place.step
        return narrow

    def _run(self, kernel: Value, tile: Operand, panel: Value, count: Value) -> None:
        for rows, place, start in self.operands:
            rows.start = (start != 0).select(start + (place.next * tile + place.panel * panel), 0)
        self.call.tiles = count
        self.fn.call(self.product.dots[kernel].value, MICROKERNEL, self.call.address)

    def _start(self, place: Place, chunk: Operand) -> Value:
        return self.item.address(place.operand) + place.chunk * chunk


class GemmDriver(NamedTuple):
    target: Isa
    #: Whether a call of the microkernel goes along a row of tiles, or else down a panel.
    sideways: bool
    #: Whether blocks and tiles that lie wholly below the diagonal are left out.
    is_triangle: bool

    @signed(WORK)
    def generate(self, fn: Function) -> None:
        item = Item(fn)
        job = records.GemmJob(item.details)
        products = ProductRecord(item.details + records.GemmJob.size)
        with fn.when(item.fresh != 0), fn.loop(records.HELD_PER_PRODUCT * job.products) as index:
            records.Held(item.scratch)[index].matrix = 0

        with item.each():
            rows = (job.rows - item.number(FIRST_ROW)).at_most(job.block_rows)
            columns = (job.columns - item.number(FIRST_COLUMN)).at_most(job.block_columns)
            is_inside = (rows > 0) & (columns > 0)  # The last shard may be short.
            if self.is_triangle:
                is_inside &= item.number(FIRST_ROW) < item.number(FIRST_COLUMN) + columns
            with fn.loop(is_inside.select(job.products, 0)) as index:
                _Block(item, products[index], rows, columns).multiply(job.split, self)

            with fn.when(is_inside & (job.epilogue != 0)):
                with fn.loop(job.products) as index:
                    _Block(item, products[index], rows, columns).gather_sums()
                turned = job.epilogue_turned != 0
                shape = turned.select(columns, rows), turned.select(rows, columns)
                first = item.number(turned.select(FIRST_ROW, FIRST_COLUMN))
                operands = item.addresses[records.EPILOGUE_OPERANDS].address
                strides = products[job.products].address
                fn.call(job.epilogue, EPILOGUE, operands, strides, *shape, first)


class _Block:
    """One product's share of an item."""

    def __init__(self, item: Item, product: ProductRecord, rows: Value, columns: Value) -> None:
        self.fn, self.item, self.product = item.fn, item, product
        self.rows, self.columns = rows, columns

    def multiply(self, split: Value, driver: GemmDriver) -> None:
        fn, item, product = self.fn, self.item, self.product
        first = item.number(records.FIRST_K)
        end = (split != 0).select((first + product.segment).at_most(product.depth), product.depth)
        sides = (
            (product.lhs_side, product.lhs, FIRST_ROW, self.rows),
            (product.rhs_side, product.rhs, FIRST_COLUMN, self.columns),
        )
        for side, _, counter, lines in sides:
            with fn.when(self._is_stale(side.measure, counter)):
                self._measure(side, (item.number(counter), lines, 0, product.depth))
        stale = [self._is_stale(side.packer, counter) for side, _, counter, _ in sides]
        # An empty sum is one chunk too. A job that only totals segments has none.
        stop = (product.add != 0).select(0, end.at_least(1))
        with fn.loop(stop, start=first, step=product.chunk) as k:
            depth = (end - k).at_most(product.chunk)
            chunk = k // product.chunk
            for (side, place, counter, lines), needed in zip(sides, stale, strict=True):
                with fn.when(needed):
                    part = (item.number(counter), lines, k, depth)
                    destination = item.address(place.operand) + chunk * place.chunk
                    self._pack(side, part, destination)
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
            fn.call(record.kernel, records.ADD_OUTLIERS, record.address, *arrays, *block)
        with fn.when(product.turn.kernel != 0):
            turned = self.item.address(product.turned)
            window = (0, self.columns, 0, self.rows)
            fn.call(product.turn.kernel, PACK, product.turn.address, total, *window, turned, 0)

    def _add_segments(self, total: Value) -> None:
        """Add the partial sums of split-K, in the order in which one thread would."""
        fn, product, segments = self.fn, self.product, self.product.segments
        by_rows = product.sums.step < product.sums.stride
        shape = by_rows.select(self.rows, self.columns), by_rows.select(self.columns, self.rows)
        addresses = Address(fn.stack(3 * WORD))
        strides = BlockStrides(fn.stack(3 * BlockStrides.size))
        first = self.item.address(segments.operand)
        pitch = product.sums.stride.at_least(product.sums.step)
        addresses[0].value, strides[0].row = first, segments.stride
        addresses[2].value, strides[1].row, strides[2].row = total, segments.stride, pitch
        with fn.loop(product.depth, start=product.segment, step=product.segment) as k:
            addresses[1].value = first + k // product.segment * segments.next
            fn.call(product.add, EPILOGUE, addresses.address, strides.address, *shape, 0)
            addresses[0].value, strides[0].row = total, pitch

    def _is_stale(self, source: FactorReader, counter: int) -> Value:
        """Whether the kernel must run for this item. From here on it counts as having run."""
        fn, item = self.fn, self.item
        stale = fn.variable(source.packing.kernel != 0)
        with fn.when(source.held >= 0):
            held = records.Held(item.scratch + source.held)
            matrix, first_line = item.address(source.operand), item.number(counter)
            stale.value = (held.matrix != matrix) | (held.first_line != first_line)
            held.matrix, held.first_line = matrix, first_line
        return stale.value

    def _measure(self, side: records.Side, window: Sequence[Operand]) -> None:
        def results_so_far(k: Value, destination: Value) -> Value:
            return (k > 0).select(destination, 0)

        self._call(side.measure, window, self.item.address(side.statistic), results_so_far)

    def _pack(self, side: records.Side, window: Sequence[Operand], start: Value) -> None:
        def scales(k: Value, destination: Value) -> Value:
            return self.item.address(side.statistic)

        self._call(side.packer, window, start, scales)

    def _call(
        self, source: FactorReader, window: _Window, start: Value, last_argument: _ForPiece
    ) -> None:
        fn, packing, matrix = self.fn, source.packing, self.item.address(source.operand)
        with fn.branch(source.run == 0) as (whole, gathered):
            with whole:
                last = last_argument(fn.constant(i64, 0), start)
                fn.call(packing.kernel, PACK, packing.address, matrix, *window, start, last)
            with gathered:
                self._gather(source, window, start, last_argument)

    def _gather(
        self, source: FactorReader, window: _Window, start: Value, last_argument: _ForPiece
    ) -> None:
        """Call the kernel on each run, in the order of k."""
        fn, packing, matrix = self.fn, source.packing, self.item.address(source.operand)
        first_line, lines, first_k, depth = (fn.coerce(number, i64) for number in window)
        offsets = Integer(self.item.job.address + source.runs)
        with _pieces(fn, first_k, depth, source.run) as (k, run, inside, width):
            destination = start + k * source.k_bytes
            piece = (matrix + offsets[run].value, first_line, lines, inside, width)
            last = last_argument(k, destination)
            fn.call(packing.kernel, PACK, packing.address, *piece, destination, last)


@contextmanager
def _pieces(fn: Function, first: Value, count: Value, run: Value) -> Iterator[tuple[Value, ...]]:
    """Loop over a range, cut where runs end: how far in, which run, where in it, and how long."""
    done = fn.variable(0)
    with fn.repeat(lambda: done.value < count):
        within = (first + done.value) % run
        length = (run - within).at_most(count - done.value)
        yield done.value, (first + done.value) // run, within, length
        done.value += length
