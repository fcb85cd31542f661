"""Attention for few rows: lanes run across the keys, which are packed as any rhs is."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from matmill.cpu.attention import records as abi
from matmill.cpu.attention.records import KEY_BLOCK, PART_VALUES
from matmill.cpu.attention.rows import AttendedRows, RowBlock, each_block
from matmill.cpu.gemm.kernels.tile import MICROKERNEL, Rows
from matmill.cpu.pack.records import PACK
from matmill.cpu.runtime.job import WORK, Item
from matmill.formats.strided import Strided
from matmill.jit.function import Function, signed
from matmill.jit.types import Type, boolean, i64, u8
from matmill.jit.values import Operand, Value
from matmill.jit.vectors import Count, sweep
from matmill.layout.axes import CACHE_LINE
from matmill.targets.target import Target


class Attender(NamedTuple):
    target: Target
    working: Type
    q: Strided
    mask: Strided | None
    out: Strided
    #: Whether it only joins the parts that an earlier job has left.
    joins: bool = False

    @signed(WORK)
    def generate(self, fn: Function) -> None:
        item = Item(fn)
        with each_block(item) as block:
            rows = _Rows(self, item, block)
            rows.join_shares() if self.joins else rows.attend()


class _Rows(AttendedRows):
    def __init__(self, kernel: Attender, item: Item, block: RowBlock) -> None:
        super().__init__(item, block, kernel.target, kernel.working, kernel.mask)
        self.kernel = kernel

    def attend(self) -> None:
        fn, job, share = self.fn, self.job, self.item.number(abi.SHARE)
        first, end = (self.blocks * number // job.shares for number in (share, share + 1))
        is_alone, total = job.shares == 1, self._area(job.parts, 0)
        with fn.when(first < end):
            self._scale_queries()
        with fn.loop(end, start=first) as block:
            own = self._area(job.parts, (block > 0).select(job.block_rows, 0))
            parts = is_alone.select(own, self._shared_parts(block))
            self._take_block(block * KEY_BLOCK, parts)
            with fn.when(is_alone & (block > 0)):
                self._join(total, parts)
        with fn.when(is_alone):
            self._deliver(total)

    def join_shares(self) -> None:
        total = self._shared_parts(0)
        with self.fn.loop(self.blocks, start=1) as block:
            self._join(total, self._shared_parts(block))
        self._deliver(total)

    def _scale_queries(self) -> None:
        fn, job, lanes, type = self.fn, self.job, self.vector.lanes, self.vector.scalar
        scale, step = self.item.address(abi.SCALE).load(type).splat(lanes), job.q.step
        with fn.loop(self.tiles * job.tile_rows) as number:
            source = self._start(abi.Q, job.q, number.at_most(self.count - 1))
            scaled = self._area(job.scaled_q, number)

            def copy(index: Value, count: Count) -> None:
                x = self.kernel.q.load(fn, source + index * step, step, lanes, count)
                (scaled + index * type.size).store(x.cast(type) * scale)

            sweep(fn, job.depth, lanes, copy)

    def _take_block(self, first_key: Value, parts: Value) -> None:
        fn, job, keys = self.fn, self.job, self._count_keys(first_key)
        self._score(first_key, keys)
        with fn.loop(self.tiles) as tile:
            with self._rows_of(tile) as number:
                scores, part = self._area(job.scores, number), parts + number * job.parts.pitch
                mask = self._mask(number, first_key)
                self.weighing.find_top(scores, self.rows[number].seen, mask, part)
            with self._rows_of(tile) as number:
                scores, part = self._area(job.scores, number), parts + number * job.parts.pitch
                self.weighing.weigh(scores, self.rows[number].seen, self.depths[tile].value, part)
        self._mix(first_key, keys, parts)

    def _score(self, first_key: Value, keys: Value) -> None:
        fn, job, call, packing = self.fn, self.job, self.call, self.job.scoring.packing
        panel, tile = self._area(job.panel, 0), fn.variable(0)
        call.rhs.start, call.rhs.stride, call.depth = panel, packing.step_stride, job.depth
        with self._panels(job.scoring, keys) as (key, count, kernel):
            window = first_key + key, count, 0, job.depth
            source = self.item.address(abi.K)
            fn.call(packing.kernel, PACK, packing.address, source, *window, panel, 0)
            with fn.repeat(lambda: self.depths[tile.value].value <= key):
                tile.value += 1
            self._aim(call.lhs, self._area(job.scaled_q, 0), job.scaled_q.pitch, tile.value)
            scores = self._area(job.scores, 0) + key * self.vector.scalar.size
            self._aim(call.out, scores, job.scores.pitch, tile.value)
            values = (first_key + key) * job.weighing.packing.depth_stride
            call.ahead.start = self.item.address(abi.V) + values
            call.tiles = self.tiles - tile.value
            fn.call(kernel, MICROKERNEL, call.address)

    def _mix(self, first_key: Value, keys: Value, parts: Value) -> None:
        fn, job, call, packing = self.fn, self.job, self.call, self.job.weighing.packing
        values, panel = self.item.address(abi.V), self._area(job.panel, 0)
        with (
            fn.when(job.value_bytes != 0),
            fn.loop(first_key + keys, start=first_key) as key,
            fn.loop(job.value_bytes, step=CACHE_LINE) as offset,
        ):
            (values + (key * packing.depth_stride + offset)).load(u8, volatile=True)
        next_keys = (first_key + KEY_BLOCK) * job.scoring.packing.line_stride
        call.ahead.start = self.item.address(abi.K) + next_keys
        with self._panels(job.weighing, job.value_depth) as (column, count, kernel):
            offset = first_key * packing.depth_stride + column * packing.line_stride
            call.rhs.start = values + offset
            call.rhs.stride = packing.depth_stride
            with fn.when(packing.kernel != 0):
                window = column, count, first_key, keys
                fn.call(packing.kernel, PACK, packing.address, values, *window, panel, 0)
                call.rhs.start, call.rhs.stride = panel, packing.step_stride
            sums = parts + (column * self.vector.scalar.size + PART_VALUES)
            tile = fn.variable(0)
            with fn.repeat(lambda: tile.value < self.tiles):  # One call for tiles of equal depth.
                first, call.depth = tile.value, self.depths[tile.value].value
                with fn.repeat(lambda: self._has_depth(tile.value, call.depth)):
                    tile.value += 1
                self._aim(call.lhs, self._area(job.scores, 0), job.scores.pitch, first)
                self._aim(call.out, sums, job.parts.pitch, first)
                call.tiles = tile.value - first
                fn.call(kernel, MICROKERNEL, call.address)
            call.ahead.start += job.weighing.ahead * keys

    def _join(self, total: Value, parts: Value) -> None:
        with self.fn.loop(self.count * self.job.parts.pitch, step=self.job.parts.pitch) as offset:
            self.weighing.join(total + offset, parts + offset, self.job.value_depth)

    def _deliver(self, total: Value) -> None:
        job = self.job
        with self.fn.loop(self.count) as number:
            place = self.kernel.out, self._start(abi.OUT, job.out, number), job.out.step
            self.weighing.deliver(total + number * job.parts.pitch, job.value_depth, *place)

    @contextmanager
    def _panels(self, product: abi.Multiplying, length: Value) -> Iterator[tuple[Value, ...]]:
        """Loop over a product's columns, in the widest panels: the first, how many, and the dot."""
        fn, call, lanes, first = self.fn, self.call, self.vector.lanes, self.fn.variable(0)
        call.partial.start = call.addend.start = call.rhs.next = call.rhs.step = call.ahead.next = 0
        call.ahead.stride = product.ahead
        with fn.repeat(lambda: first.value < length):
            left = length - first.value
            vectors = ((left + (lanes - 1)) // lanes).at_most(product.vectors)
            power = 63 - fn.intrinsic("ctlz.i64", i64, vectors, fn.constant(boolean, 1))
            width = power.like(lanes) << power
            yield first.value, left.at_most(width), product.dots[power].value
            first.value += width

    def _has_depth(self, tile: Value, depth: Value) -> Value:
        return (tile < self.tiles) & (self.depths[tile.at_most(self.tiles - 1)].value == depth)

    def _aim(self, rows: Rows, start: Value, pitch: Value, tile: Value) -> None:
        rows.stride, rows.next = pitch, pitch * self.job.tile_rows
        rows.start = start + rows.next * tile

    def _shared_parts(self, block: Operand) -> Value:
        return self.item.address(abi.PARTS) + self.job.block_rows * self.job.parts.pitch * block
