"""The two products of a tile of rows, which read the pages in place and widen them in registers."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from matmill.cpu.attention.records import KEY_BLOCK, PART_VALUES
from matmill.cpu.gemm.kernels.tile import Tile
from matmill.cpu.paged.tokens import Tokens
from matmill.formats.pages import PAGE, SCALED_TOGETHER
from matmill.jit.types import f16, f32
from matmill.jit.values import Operand, Value
from matmill.layout.axes import CACHE_LINE
from matmill.targets.target import Target

#: From one row's scores to the next row's.
SCORES_PITCH = KEY_BLOCK * f32.size + CACHE_LINE
#: With 4 vectors across, as many rows as 32 registers hold.
_MOST_ROWS = 6


def _spare_registers(target: Target) -> int:
    """For the broadcast, and for widening and products where those are no single instruction."""
    return 1 + 4 * (target.vector_bytes == 16)


def tile_rows(target: Target) -> int:
    across = target.panel_vectors
    return min(_MOST_ROWS, (target.registers - _spare_registers(target)) // across - 1)


class Keys(NamedTuple):
    """Those that some row of a tile sees in one block."""

    first: Value
    end: Value
    #: The page with the keys that are read after this block's values.
    next_page: Value


class Products:
    """For a tile of so many rows. Its scores count from the start of the first key's page."""

    def __init__(self, tokens: Tokens, rows: int, keys: Keys, scores: Value) -> None:
        self.tokens, self.rows, self.keys, self.scores = tokens, rows, keys, scores
        self.fn, self.layout, self.lanes = tokens.fn, tokens.layout, tokens.lanes
        target = tokens.heads.target
        room = (target.registers - _spare_registers(target)) // (rows + 1)
        #: A short tile is wide instead, so that it has enough sums to keep the pipelines busy.
        self.across = min(1 << room.bit_length() - 1, PAGE // self.lanes)
        self.start = keys.first & -PAGE

    def score(self, queries: Value) -> None:
        fn, layout, size = self.fn, self.layout, self.layout.element.size
        with fn.loop(self.keys.end, start=self.start, step=PAGE) as first:
            page = self.tokens.page(first)
            ahead = self._after(first, 0, self.tokens.page(self.start) + layout.values)
            wanted = (self.keys.end - first).at_most(PAGE)
            with fn.loop(wanted, step=self.across * self.lanes) as key:
                tile = Tile(fn, f32.vector(self.lanes), self.rows, self.across)
                with fn.loop(layout.depth) as k:
                    offset = (k * PAGE + key) * size
                    scales = page + layout.key_scales + self._scale_offset(k, key)

                    def scale(lane: int) -> Value:
                        return (scales + lane * f16.size).load(f16.vector(self.lanes))

                    vectors = list(self._vectors(page + offset, ahead + offset, self.across, scale))
                    self._add(tile, queries + k * f32.size, self.tokens.heads.query_bytes, vectors)
                self._store(tile, self.scores + (first - self.start + key) * f32.size, SCORES_PITCH)

    def mix(self, parts: Value, pitch: Operand) -> None:
        width, depth = self.across * self.lanes, self.layout.padded(self.layout.value_depth)
        with self.fn.loop(depth - depth % width, step=width) as column:
            self._mix_columns(column, self.across, parts, pitch)
        if rest := depth % width:
            self._mix_columns(depth - rest, rest // self.lanes, parts, pitch)

    def _mix_columns(self, column: Operand, across: int, parts: Value, pitch: Operand) -> None:
        fn, layout, keys = self.fn, self.layout, self.keys
        tile = Tile(fn, f32.vector(self.lanes), self.rows, across)
        with fn.loop(keys.end, start=self.start, step=PAGE) as first:
            page, ahead = self.tokens.page(first), self._after(first, layout.values, keys.next_page)
            weights = self.scores + (first - self.start) * f32.size
            end, start = (keys.end - first).at_most(PAGE), (keys.first - first).at_least(0)
            with fn.loop(end, start=start) as key:
                offset = (key * layout.padded(layout.value_depth) + column) * layout.element.size

                def scale(lane: int) -> Value:
                    place = page + layout.value_scales + self._scale_offset(column + lane, key)
                    return place.load(f16).splat(self.lanes)

                values = page + layout.values + offset
                vectors = list(self._vectors(values, ahead + offset, across, scale))
                self._add(tile, weights + key * f32.size, SCORES_PITCH, vectors)
        self._store(tile, parts + PART_VALUES + column * f32.size, pitch)

    def _after(self, first: Value, offset: int, otherwise: Value) -> Value:
        """What is read after a page, to be prefetched. The hardware cannot guess that."""
        following, last = first + PAGE, self.keys.end - 1
        page = self.tokens.page(following.at_most(last))
        return (following <= last).select(page + offset, otherwise)

    @staticmethod
    def _scale_offset(along_head: Operand, key: Value) -> Value:
        return (key + along_head // SCALED_TOGETHER * PAGE) * f16.size

    def _vectors(
        self, start: Value, ahead: Value, count: int, scale: Callable[[int], Value]
    ) -> Iterator[Value]:
        type = self.layout.element.vector(self.lanes)
        for offset in range(0, count * type.size, CACHE_LINE):
            (ahead + offset).prefetch(level=2)
        for number in range(count):
            x = (start + number * type.size).load(type).cast(f32)
            yield x * scale(number * self.lanes).cast(f32) if self.layout.has_scales else x

    def _add(self, tile: Tile, factors: Value, pitch: int, vectors: list[Value]) -> None:
        for row in range(self.rows):
            x = (factors + row * pitch).load(f32).splat(self.lanes)
            for column, w in enumerate(vectors):
                tile[row, column] = x.multiply_add(w, tile[row, column])

    def _store(self, tile: Tile, start: Value, pitch: Operand) -> None:
        for row, column in tile.cells:
            (start + pitch * row + column * self.lanes * f32.size).store(tile[row, column])
