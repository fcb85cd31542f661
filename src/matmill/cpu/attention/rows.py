"""What the two drivers of attention share: the rows of an item, and the keys that they see."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from matmill.cpu.attention import records as abi
from matmill.cpu.attention.records import KEY_BLOCK, MOST_ROWS, Area, Attending, RowStrides
from matmill.cpu.attention.softmax import MaskRow, Weighing
from matmill.cpu.gemm.kernels.tile import KernelCall
from matmill.cpu.runtime.job import Integer, Item
from matmill.formats.strided import Strided
from matmill.jit.records import WORD, Field, Record
from matmill.jit.types import Type, i64
from matmill.jit.values import Operand, Value
from matmill.targets.target import Target


class _Row(Record):
    query = Field()
    head = Field()
    #: How many keys it may see, and how many of those in the current block.
    limit = Field()
    seen = Field()


class RowBlock(NamedTuple):
    first: Value
    #: Of its sequence: how many queries and keys count.
    queries: Value
    keys: Value


@contextmanager
def each_block(item: Item) -> Iterator[RowBlock]:
    """Loop over a task's items, and over the blocks of rows of each."""
    fn, job = item.fn, Attending(item.details)
    with item.each():
        keys = (job.has_lengths != 0).select(item.address(abi.LENGTH).load(i64), job.keys)
        with fn.when(is_ragged := job.ragged != 0):
            start = item.address(abi.START).load(i64)
            for number, operand in enumerate((abi.Q, abi.K, abi.V, abi.OUT)):
                item.addresses[operand].value += start * job.token_strides[number].value
        queries = is_ragged.select(keys, job.queries)
        with fn.loop(
            queries * job.heads, start=item.number(abi.FIRST_ROW), step=job.row_step
        ) as row:
            yield RowBlock(row, queries, keys)


class AttendedRows:
    """The query rows of one block. Rows that see no key pad the last tile."""

    def __init__(
        self, item: Item, block: RowBlock, target: Target, working: Type, mask: Strided | None
    ) -> None:
        self.mask, self.item, self.fn = mask, item, item.fn
        self.job = job = Attending(item.details)
        self.vector = working.vector(target.lanes(working))
        self.weighing = Weighing(self.fn, self.vector, target.registers // 8)
        self.count = (block.queries * job.heads - block.first).at_most(job.block_rows)
        self.tiles = (self.count + job.tile_rows - 1) // job.tile_rows
        self.rows = _Row(self.fn.stack(MOST_ROWS * _Row.size))
        #: For each tile, the most keys of the current block that one of its rows sees.
        self.depths = Integer(self.fn.stack(MOST_ROWS * WORD))
        self.call = KernelCall(self.fn.stack(KernelCall.size))
        self.call.warms, self.call.claimed.start = 0, 0
        self._number_rows(block)
        self.blocks = ((self.rows[self.count - 1].limit + (KEY_BLOCK - 1)) // KEY_BLOCK).at_least(1)

    def _number_rows(self, block: RowBlock) -> None:
        fn, job, (first, queries, length) = self.fn, self.job, block
        query, head = fn.variable(first // job.heads), fn.variable(first % job.heads)
        with fn.loop(self.tiles * job.tile_rows) as number:
            row, later = self.rows[number], (queries - 1 - query.value) * job.causal
            row.query, row.head = query.value, head.value
            row.limit = (number < self.count).select((length - later).at_least(0), 0)
            is_last = head.value + 1 == job.heads
            query.value += is_last.cast(i64)
            head.value = is_last.select(0, head.value + 1)

    def _count_keys(self, first_key: Value) -> Value:
        """Note what each row and each tile sees of a block, and give the most."""
        fn, most = self.fn, self.fn.variable(0)
        with fn.loop(self.tiles) as tile:
            depth = fn.variable(0)
            with self._rows_of(tile) as number:
                seen = (self.rows[number].limit - first_key).at_least(0).at_most(KEY_BLOCK)
                if mask := self._mask(number, first_key):
                    seen = self.weighing.trimmed(mask, seen)
                self.rows[number].seen, depth.value = seen, depth.value.at_least(seen)
            self.depths[tile].value, most.value = depth.value, most.value.at_least(depth.value)
        return most.value

    @contextmanager
    def _rows_of(self, tile: Value) -> Iterator[Value]:
        with self.fn.loop((tile + 1) * self.job.tile_rows, start=tile * self.job.tile_rows) as row:
            yield row

    def _mask(self, number: Value, first_key: Value) -> MaskRow | None:
        if self.mask is None:
            return None
        step = self.job.mask.step
        start = self._start(abi.MASK, self.job.mask, number.at_most(self.count - 1))
        return MaskRow(self.mask, start + first_key * step, step)

    def _start(self, operand: int, strides: RowStrides, number: Value) -> Value:
        row = self.rows[number]
        return self.item.address(operand) + (row.query * strides.query + row.head * strides.head)

    def _area(self, area: Area, row: Operand) -> Value:
        return self.item.scratch + (area.offset + area.pitch * row)
