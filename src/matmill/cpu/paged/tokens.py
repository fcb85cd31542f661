"""One token's work beside the products: its rotation, its place in the cache, and its result."""

from collections.abc import Iterator

from matmill.cpu.attention.softmax import Weighing
from matmill.cpu.paged import records as abi
from matmill.cpu.paged.records import Heads, PagedJob
from matmill.cpu.runtime.job import Integer, Item
from matmill.expr.rounding import rint
from matmill.formats.pages import PAGE, SCALED_TOGETHER
from matmill.formats.strided import Strided
from matmill.jit.types import f16, f32, i64
from matmill.jit.values import Operand, Value
from matmill.jit.vectors import halved

_LARGEST_HALF, _LARGEST_CODE = 65504.0, 127.0


class Tokens:
    """The tokens from an item's own on, for one group of heads."""

    def __init__(self, heads: Heads, item: Item) -> None:
        self.heads, self.layout, self.item, self.fn = heads, heads.layout, item, item.fn
        self.job, self.lanes = PagedJob(item.details), heads.target.lanes(f32)
        self.weighing = Weighing(self.fn, f32.vector(self.lanes), heads.target.registers // 8)
        sequence = item.address(abi.SEQUENCE).load(i64)
        self._pages = Integer(item.address(abi.TABLE) + sequence * self.job.table_stride)

    def at(self, operand: int, token: Operand) -> Value:
        return self.item.address(operand) + self.job.token_strides[operand].value * token

    def position(self, token: Operand) -> Value:
        return self.at(abi.POSITION, token).load(i64)

    def first_key(self, position: Value) -> Value:
        return (position + 1 - self.job.window).at_least(0)

    def page(self, key: Value) -> Value:
        return self.item.address(abi.CACHE) + self._pages[key // PAGE].value * self.job.page_stride

    def scale_queries(self, token: Value, destination: Value) -> None:
        with self.fn.loop(self.heads.sharing) as head:
            source = self.at(abi.Q, token) + head * self.job.q_head_stride
            for first, x in self._rotated(source, token, abi.Q_COS, abi.Q_SIN):
                place = destination + head * self.heads.query_bytes + first * f32.size
                place.store(x * self.heads.scale)

    def append(self, token: Operand) -> None:
        fn, layout, position = self.fn, self.layout, self.position(token)
        page, slot, size = self.page(position), position % PAGE, layout.element.size
        pieces = self._rotated(self.at(abi.K, token), token, abi.K_COS, abi.K_SIN)
        key = fn.stack(layout.padded(layout.depth) * size)
        self._encode(pieces, layout.depth, key, page + layout.key_scales + slot * f16.size)
        with fn.loop(layout.depth) as k:
            (page + (k * PAGE + slot) * size).store((key + k * size).load(layout.element))

        depth = layout.value_depth
        value = page + layout.values + slot * (layout.padded(depth) * size)
        pieces = self._pieces(self.at(abi.V, token), depth)
        self._encode(pieces, depth, value, page + layout.value_scales + slot * f16.size)

    def start_total(self, total: Value, head: Value) -> None:
        """A sink is a score that has no value."""
        fn, nothing = self.fn, self.fn.constant(f32.vector(self.lanes), 0)
        with fn.loop(self.heads.part_bytes, step=nothing.type.size) as offset:
            (total + offset).store(nothing)
        sink = self.item.address(abi.SINKS) + head * f32.size
        self.weighing.start(total, sink.load(f32) if self.heads.has_sinks else None)

    def join(self, total: Value, part: Value) -> None:
        self.weighing.join(total, part, self.fn.constant(i64, self.layout.value_depth))

    def deliver(self, total: Value, token: Operand, head: Value) -> None:
        depth, step = (self.fn.constant(i64, x) for x in (self.layout.value_depth, f32.size))
        start = self.at(abi.OUT, token) + head * depth * step
        self.weighing.deliver(total, depth, Strided(f32), start, step)

    def _pieces(self, start: Value, length: int) -> Iterator[tuple[int, Value]]:
        """The vectors of a row, each with its first index."""
        for first in range(0, length, self.lanes):
            type = f32.vector(min(self.lanes, length - first))
            yield first, (start + first * f32.size).load(type)

    def _rotated(
        self, row: Value, token: Operand, cos: int, sin: int
    ) -> Iterator[tuple[int, Value]]:
        """x * cos + (-second half, first half) * sin"""
        if not self.heads.rotates:
            yield from self._pieces(row, self.layout.depth)
            return
        half = self.layout.depth // 2
        halves = (self._pieces(row + start * f32.size, half) for start in (0, half))
        for (first, a), (_, b) in zip(*halves, strict=True):
            for index, x, partner in ((first, a, -b), (half + first, b, a)):
                c, s = ((self.at(y, token) + index * f32.size).load(x.type) for y in (cos, sin))
                yield index, x * c + partner * s

    def _encode(
        self, pieces: Iterator[tuple[int, Value]], depth: int, codes: Value, scales: Value
    ) -> None:
        """Store a row in the cache's format. What is too large for that saturates."""
        fn, layout, padded = self.fn, self.layout, self.layout.padded(depth)
        row = fn.stack(padded * f32.size)
        if padded > depth:
            (row + depth * f32.size).store(fn.constant(f32.vector(padded - depth), 0))
        for first, x in pieces:
            (row + first * f32.size).store(x)
        lanes = SCALED_TOGETHER if layout.has_scales else self.lanes
        with fn.loop(padded, step=lanes) as index:
            x = (row + index * f32.size).load(f32.vector(lanes))
            if layout.has_scales:
                largest = halved(abs(x), 1, Value.at_least)
                scale = (largest / _LARGEST_CODE).at_most(_LARGEST_HALF).cast(f16)
                (scales + index // lanes * (PAGE * f16.size)).store(scale)
                inverse = (scale.cast(f32) > 0.0).select(1.0 / scale.cast(f32), 0.0)
                x = rint(_within(x * inverse.splat(lanes), _LARGEST_CODE))
            elif layout.element == f16:
                x = _within(x, _LARGEST_HALF)
            (codes + index * layout.element.size).store(x.cast(layout.element))


def _within(x: Value, limit: float) -> Value:
    return x.at_most(limit).at_least(-limit)
