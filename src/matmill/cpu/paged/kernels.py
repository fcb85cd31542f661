"""The kernels of a paged attention: to append tokens, to attend, and to join shares of the keys."""

import math
from collections.abc import Callable
from typing import NamedTuple

from matmill.cpu.attention.records import KEY_BLOCK
from matmill.cpu.paged import records as abi
from matmill.cpu.paged.products import SCORES_PITCH, Keys, Products, tile_rows
from matmill.cpu.paged.records import Heads
from matmill.cpu.paged.tokens import Tokens
from matmill.cpu.runtime.job import WORK, Item
from matmill.expr.transcendental import tanh
from matmill.jit.function import Function, signed
from matmill.jit.types import f32, i64
from matmill.jit.values import Value
from matmill.targets.target import Target


class Appender(NamedTuple):
    heads: Heads

    @property
    def target(self) -> Target:
        return self.heads.target

    @signed(WORK)
    def generate(self, fn: Function) -> None:
        item = Item(fn)
        with item.each():
            Tokens(self.heads, item).append(0)


class ShareJoiner(NamedTuple):
    heads: Heads

    @property
    def target(self) -> Target:
        return self.heads.target

    @signed(WORK)
    def generate(self, fn: Function) -> None:
        item = Item(fn)
        with item.each(), fn.loop(self.heads.sharing) as head:
            tokens, total = Tokens(self.heads, item), item.scratch
            position, parts = tokens.position(0), item.address(abi.PARTS)
            first, last = (key // KEY_BLOCK for key in (tokens.first_key(position), position))
            tokens.start_total(total, head)
            with fn.loop(last + 1, start=first) as block:
                offset = block * tokens.job.block_stride + head * self.heads.part_bytes
                tokens.join(total, parts + offset)
            tokens.deliver(total, 0, head)


class PagedAttender(NamedTuple):
    heads: Heads

    @property
    def target(self) -> Target:
        return self.heads.target

    @signed(WORK)
    def generate(self, fn: Function) -> None:
        item = Item(fn)
        with item.each():
            tokens = Tokens(self.heads, item)
            with fn.when(~_continues(tokens, fn.constant(i64, 0))):
                count = fn.variable(1)
                with fn.repeat(lambda: _continues(tokens, count.value)):
                    count.value += 1
                _Run(tokens, count.value).attend()


def _continues(tokens: Tokens, token: Value) -> Value:
    """Whether there is such a token, and it is in the run of the one before."""
    job, number = tokens.job, tokens.item.number(abi.TOKEN) + token
    follows = tokens.fn.variable((number % job.longest_run != 0) & (number < job.tokens))
    with tokens.fn.when(follows.value):
        own, earlier = (tokens.at(abi.SEQUENCE, x).load(i64) for x in (token, token - 1))
        is_next = tokens.position(token) == tokens.position(token - 1) + 1
        follows.value = (own == earlier) & is_next
    return follows.value


class _Run:
    """Scratch has a tile's scores and parts, and then each row's total and scaled query."""

    def __init__(self, tokens: Tokens, count: Value) -> None:
        self.tokens, self.fn, self.job, self.heads = tokens, tokens.fn, tokens.job, tokens.heads
        self.count, self.rows, self.start = count, count * self.heads.sharing, tokens.position(0)
        self.height, self.is_alone = tile_rows(self.heads.target), self.job.shares == 1
        self.scores = tokens.item.scratch
        self.parts = self.scores + self.height * SCORES_PITCH
        self.totals = self.parts + self.height * self.heads.part_bytes
        self.queries = self.totals + self.rows * self.heads.part_bytes

    def attend(self) -> None:
        fn, tokens, heads, share = (
            self.fn,
            self.tokens,
            self.heads,
            self.tokens.item.number(abi.SHARE),
        )
        lowest = tokens.first_key(self.start) // KEY_BLOCK
        blocks = (self.start + self.count - 1) // KEY_BLOCK + 1 - lowest
        first, end = (
            (lowest + blocks * x // self.job.shares) * KEY_BLOCK for x in (share, share + 1)
        )
        with fn.when(first < end):
            with fn.loop(self.count) as token:
                tokens.scale_queries(
                    token, self.queries + token * (heads.sharing * heads.query_bytes)
                )
                position = self.start + token
                with fn.when((self.job.appends != 0) & (position >= first) & (position < end)):
                    tokens.append(token)
            with fn.when(self.is_alone), fn.loop(self.rows) as row:
                tokens.start_total(self._total(row), row % heads.sharing)
            with (
                fn.loop(end, start=first, step=KEY_BLOCK) as block,
                fn.loop(self.rows, step=self.height) as row,
            ):
                self._take_block(block, row, (self.rows - row).at_most(self.height))
            with fn.when(self.is_alone), fn.loop(self.rows) as row:
                tokens.deliver(self._total(row), row // heads.sharing, row % heads.sharing)

    def _take_block(self, block: Value, first_row: Value, rows: Value) -> None:
        fn, tokens, pitch = self.fn, self.tokens, self.heads.part_bytes
        first, end = self._seen(first_row, block)[0], self._seen(first_row + rows - 1, block)[1]
        next_page = tokens.page((block + KEY_BLOCK).at_most(self.start + self.count - 1))
        shared = tokens.item.address(abi.PARTS) + block // KEY_BLOCK * self.job.block_stride
        parts = self.is_alone.select(self.parts, shared + first_row * pitch)
        with fn.when(first < end):
            keys = Keys(first, end, next_page)
            tiles = [Products(tokens, n + 1, keys, self.scores) for n in range(self.height)]
            queries, start = self.queries + first_row * self.heads.query_bytes, tiles[0].start
            self._for_height(tiles, rows, lambda tile: tile.score(queries))
            with fn.loop(rows) as row:
                hidden, seen = ((x - start).at_least(0) for x in self._seen(first_row + row, block))
                self._find_top(self.scores + row * SCORES_PITCH, hidden, seen, parts + row * pitch)
            with fn.loop(rows) as row:
                seen = (self._seen(first_row + row, block)[1] - start).at_least(0)
                scores = self.scores + row * SCORES_PITCH
                tokens.weighing.weigh(scores, seen, end - start, parts + row * pitch)
            self._for_height(tiles, rows, lambda tile: tile.mix(parts, pitch))
            with fn.when(self.is_alone), fn.loop(rows) as row:
                tokens.join(self._total(first_row + row), parts + row * pitch)

    def _seen(self, row: Value, block: Value) -> tuple[Value, Value]:
        """The first key that a row sees in a block, and the end of those."""
        position = self.start + row // self.heads.sharing
        first, end = self.tokens.first_key(position), position + 1
        return first.at_least(block).at_most(block + KEY_BLOCK), end.at_most(block + KEY_BLOCK)

    def _find_top(self, scores: Value, hidden: Value, seen: Value, part: Value) -> None:
        """The first `hidden` keys lie before the window."""
        fn, vector = self.fn, f32.vector(self.tokens.lanes)
        if cap := self.heads.softcap:
            with fn.loop(seen * f32.size, step=vector.size) as offset:
                (scores + offset).store(tanh((scores + offset).load(vector) * (1 / cap)) * cap)
        with fn.loop(hidden) as key:
            (scores + key * f32.size).store(fn.constant(f32, -math.inf))
        self.tokens.weighing.find_top(scores, seen, None, part)

    def _for_height(
        self, tiles: list[Products], rows: Value, emit: Callable[[Products], None]
    ) -> None:
        for tile in tiles:
            with self.fn.when(rows == tile.rows):
                emit(tile)

    def _total(self, row: Value) -> Value:
        return self.totals + row * self.heads.part_bytes
