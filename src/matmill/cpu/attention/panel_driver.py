"""Attention for many rows, computed as its transpose: a tile of rows is a panel, a row a lane.

So k and v are each an lhs, which the microkernel reads where it lies, and the softmax runs down the
lanes. Each sum has the order that it has in `attender`, so the two give the same bits.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from matmill.cpu.attention import records as abi
from matmill.cpu.attention.records import KEY_BLOCK, Multiplying, RowStrides
from matmill.cpu.attention.rows import AttendedRows, RowBlock, each_block
from matmill.cpu.attention.softmax import Lane, LaneWeighing
from matmill.cpu.gemm.kernels.tile import MICROKERNEL
from matmill.cpu.pack.records import PACK
from matmill.cpu.runtime.job import WORK, Address, Item
from matmill.formats.strided import Strided
from matmill.jit.function import Function, signed
from matmill.jit.records import WORD
from matmill.jit.types import Type, bf16, i32
from matmill.jit.values import Value
from matmill.targets.target import Target


class PanelAttender(NamedTuple):
    target: Target
    working: Type
    q: Strided
    mask: Strided | None
    out: Strided
    #: Whether the factors are bfloat16. A line of a panel then has two k in each lane.
    in_pairs: bool = False

    @signed(WORK)
    def generate(self, fn: Function) -> None:
        item = Item(fn)
        with each_block(item) as block:
            _Panels(self, item, block).attend()


class _Matrix(NamedTuple):
    """A block of k or v."""

    start: Value
    key_stride: Value
    step: Value


class _Panels(AttendedRows):
    """The scratch of one item. Each area has a panel per tile, and `parts` has one more."""

    def __init__(self, kernel: PanelAttender, item: Item, block: RowBlock) -> None:
        super().__init__(item, block, kernel.target, kernel.working, kernel.mask)
        self.kernel, self.lanes = kernel, self.vector.lanes
        self.pitch = self.job.tile_rows * kernel.working.size
        self.steps = LaneWeighing(
            self.fn, self.vector, self.weighing.abreast, self.pitch, kernel.in_pairs
        )
        self.starts = Address(self.fn.stack(self.lanes * WORD))

    def attend(self) -> None:
        fn, job, call = self.fn, self.job, self.call
        call.partial.start = call.addend.start = call.rhs.next = call.rhs.step = 0
        call.rhs.stride = self.pitch
        scale = self.item.address(abi.SCALE).load(self.vector.scalar)
        with fn.loop(self.tiles) as tile, self._vectors_of(tile) as (first, offset):
            rows = Lane(self.kernel.q, self._starts(abi.Q, job.q, first), job.q.step)
            self.steps.scale(rows, job.depth, scale, self._area(job.scaled_q, tile) + offset)

        with fn.loop(self.blocks * KEY_BLOCK, step=KEY_BLOCK) as first_key:
            keys = self._count_keys(first_key)
            k = self._block(abi.K, job.scoring, (first_key, keys, 0, job.depth), 0)
            v = self._values(first_key, keys)
            with fn.loop(self.tiles) as tile:
                self._take_block(tile, first_key, keys, k, v)

        with fn.loop(self.tiles) as tile, self._vectors_of(tile) as (first, offset):
            rows = Lane(self.kernel.out, self._starts(abi.OUT, job.out, first), job.out.step)
            self.steps.deliver(self._area(job.parts, tile) + offset, job.value_depth, rows)

    def _take_block(
        self, tile: Value, first_key: Value, most: Value, k: _Matrix, v: _Matrix
    ) -> None:
        fn, job, keys = self.fn, self.job, self.depths[tile].value
        scores, total = self._area(job.scores, 0), self._area(job.parts, tile)
        part = (first_key > 0).select(self._area(job.parts, self.tiles), total)

        self._look_ahead(abi.K, job.scoring, first_key + most, most * tile // self.tiles)
        queries = self._area(job.scaled_q, tile)
        self._multiply(job.scoring, tile, k, (keys, job.depth), queries, scores)
        with self._vectors_of(tile) as (first, offset):
            mask = None
            if self.mask:
                starts = self._starts(abi.MASK, job.mask, first, first_key * job.mask.step)
                mask = Lane(self.mask, starts, job.mask.step)
            self.steps.weigh(scores + offset, keys, self._seen(first), mask, part + offset)

        self._look_ahead(abi.V, job.weighing, first_key + most, most * tile // self.tiles)
        turned, values = _Matrix(v.start, v.step, v.key_stride), part + 2 * self.pitch
        depth = keys + (keys & 1) if self.kernel.in_pairs else keys
        self._multiply(job.weighing, tile, turned, (job.value_depth, depth), scores, values)
        with fn.when(first_key > 0), self._vectors_of(tile) as (_, offset):
            self.steps.join(total + offset, part + offset, job.value_depth)

    def _block(
        self, operand: int, product: Multiplying, window: tuple[Value | int, ...], area: int
    ) -> _Matrix:
        packing, source = product.packing, self.item.address(operand)
        copy, is_packed = self._area(self.job.panel, area), packing.kernel != 0
        size = bf16.size if self.kernel.in_pairs else self.vector.scalar.size
        with self.fn.when(is_packed):
            self.fn.call(packing.kernel, PACK, packing.address, source, *window, copy, 0)
        return _Matrix(
            is_packed.select(copy, source + packing.line_stride * window[0]),
            is_packed.select(packing.panel_stride, packing.line_stride),
            is_packed.select(size, packing.depth_stride),
        )

    def _values(self, first_key: Value, keys: Value) -> _Matrix:
        """For the bfloat16 dot, the values of two neighbouring keys are interleaved."""
        job, packing = self.job, self.job.weighing.packing
        if not self.kernel.in_pairs:
            return self._block(abi.V, job.weighing, (first_key, keys, 0, job.value_depth), 1)
        window, copy = (0, job.value_depth, first_key, keys), self._area(job.panel, 1)
        source = self.item.address(abi.V)
        self.fn.call(packing.kernel, PACK, packing.address, source, *window, copy, 0)
        return _Matrix(copy, packing.step_stride // 2, keys.like(2 * bf16.size))

    def _look_ahead(self, operand: int, product: Multiplying, block: Value, share: Value) -> None:
        """Each tile prefetches its share of the next block."""
        start = self.item.address(operand) + (block + share) * product.packing.line_stride
        self.call.ahead.start, self.call.ahead.stride = start, product.ahead

    def _multiply(
        self,
        product: Multiplying,
        tile: Value,
        lhs: _Matrix,
        shape: tuple[Value, Value],
        panel: Value,
        out: Value,
    ) -> None:
        """One kernel does all lines: its last tile overlaps, and too few lines go one by one."""
        fn, call, (lines, depth), (start, stride, step) = self.fn, self.call, shape, lhs
        kind = (self._rows_in(tile) - 1) // self.lanes
        kernel, height = product.dots[kind].value, product.heights[kind].value
        is_short = lines < height
        height = is_short.select(1, height)
        call.rhs.start, call.depth, call.lhs.step = panel, depth, step
        for rows, first, pitch in ((call.lhs, start, stride), (call.out, out, self.pitch)):
            rows.start, rows.stride, rows.next = first, is_short.select(0, pitch), pitch * height
        call.tiles, call.ahead.next = lines // height, product.ahead * depth
        fn.call(kernel, MICROKERNEL, call.address)
        with fn.when(lines % height != 0):
            call.lhs.start, call.tiles = start + (lines - height) * stride, 1
            call.out.start = out + (lines - height) * self.pitch
            fn.call(kernel, MICROKERNEL, call.address)

    def _rows_in(self, tile: Value) -> Value:
        return (self.count - tile * self.job.tile_rows).at_most(self.job.tile_rows)

    @contextmanager
    def _vectors_of(self, tile: Value) -> Iterator[tuple[Value, Value]]:
        """Loop over a tile's vectors: the first row of each, and its offset in a panel."""
        with self.fn.loop(self._rows_in(tile), step=self.lanes) as row:
            yield tile * self.job.tile_rows + row, row * self.vector.scalar.size

    def _starts(
        self, operand: int, strides: RowStrides, first: Value, offset: Value | int = 0
    ) -> Address:
        """The address of each lane's row. Lanes without a row repeat the last."""
        with self.fn.loop(self.lanes) as lane:
            number = (first + lane).at_most(self.count - 1)
            self.starts[lane].value = self._start(operand, strides, number) + offset
        return self.starts

    def _seen(self, first: Value) -> Value:
        seen = self.fn.constant(i32.vector(self.lanes), 0)
        for lane in range(self.lanes):
            row = self.rows[(first + lane).at_most(self.count - 1)]
            seen = seen.with_lane(lane, row.seen.cast(i32))
        return seen
