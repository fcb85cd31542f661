"""The ways to cut a result into blocks. `cost` decides between them."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from matmill.cpu.gemm.method import Method
from matmill.cpu.gemm.problem import Factor, Problem
from matmill.cpu.runtime.job import SCRATCH_BYTES
from matmill.layout.axes import ceil_div, even_share, round_up
from matmill.targets.host import Caches

#: Scratch for each of: packed lhs, packed rhs, and sums. The rest is for padding.
SHARE = SCRATCH_BYTES // 3 - (256 << 10)
#: Of that rest, for the rows' lists of outliers.
_STATISTICS = 512 << 10
_MOST_ROWS = 256
_MOST_COLUMNS = 512
#: Of a row that is streamed, or that has no product: long enough for the hardware's prefetcher.
_LONG_ROW = 4096
#: No item takes more cycles than this, so that Ctrl-C is noticed soon.
LONGEST_ITEM = 100_000_000
#: What a packed line may take beyond its values: whole vectors, and an odd number of cache lines.
_PADDING = 192


class Blocking(NamedTuple):
    rows: int
    columns: int
    #: Whether consecutive items go down a column of blocks, sharing rhs, or along a row of them.
    downwards: bool = False
    #: Whether the tiles of a block are taken row by row, or else panel by panel.
    sideways: bool = False
    #: Whether each segment of k is an item of its own. A second job then adds them up.
    split: bool = False
    #: For lhs and rhs: whether all of k stays packed, for the thread's next item.
    holds: tuple[bool, bool] = (False, False)
    #: For lhs and rhs: whether an earlier job packs all of it, for every thread.
    shares: tuple[bool, bool] = (False, False)
    #: How many blocks along a reduction's axis one thread takes in turn, if it selects the best.
    shard: int = 0


def elementwise_blocks(problem: Problem) -> Blocking:
    columns = min(problem.columns, _LONG_ROW)
    return Blocking(max(1, _LONG_ROW // columns), columns)


class Blocker:
    """Makes blocks that are whole tiles, and that fit in scratch."""

    def __init__(self, problem: Problem, methods: Sequence[Method], turned: bool = True) -> None:
        self.problem, self.methods = problem, methods
        self.m, self.n = problem.rows, problem.columns
        #: Blocks may start at multiples of these.
        self.row_unit = self.column_unit = self.span_unit = 1
        #: Bytes for one line of lhs and of rhs: of one chunk, and packed for all k.
        self.chunk_bytes, self.whole_bytes = [0, 0], [0, 0]
        #: For the sums of one element: at most, and in this orientation.
        self.sum_bytes = self.own_sum_bytes = 0
        for product, method in zip(problem.products, methods, strict=True):
            prepacked_rows = min(product.lhs.layout.width, 16) if product.lhs.layout else 1
            self.row_unit = math.lcm(self.row_unit, method.tile_rows, prepacked_rows)
            self.column_unit = math.lcm(self.column_unit, method.tile_columns)
            self.span_unit = math.lcm(self.span_unit, method.tile_columns * method.span)
            chunks = ceil_div(max(product.depth, 1), method.chunk)
            for side, size in enumerate((method.lhs_bytes, method.rhs_bytes)):
                self.chunk_bytes[side] += size
                self.whole_bytes[side] += chunks * (size + _PADDING) if method.packers[side] else 0
            # The sums, those of the current segment, and the transposed ones.
            copies = 1 + (method.segment < product.depth)
            self.sum_bytes += (copies + 1) * product.accumulator.size
            self.own_sum_bytes += (copies + turned) * product.accumulator.size
        statistics = sum(x.planes * x.result.size for x, of_rows in problem.statistics if of_rows)
        self._most_measured = _STATISTICS // statistics if statistics else self.m + self.row_unit
        self.square_unit = math.lcm(self.row_unit, self.span_unit)

    def for_one_thread(self, caches: Caches) -> list[Blocking]:
        """The usual choice comes first."""
        room, (lhs_chunk, rhs_chunk) = caches.l2 // 2, self.chunk_bytes
        rows, columns = min(_MOST_ROWS, room // lhs_chunk), min(_MOST_COLUMNS, room // rhs_chunk)
        rows = round_up(rows, self.row_unit)  # A power of two must not need one more block.
        one_tile = self.m <= self.row_unit
        if self.m * (lhs_chunk + self.n * self.sum_bytes) + self.n * rhs_chunk <= caches.l1:
            whole = self.blocks(self.m + self.row_unit, self.n + self.span_unit, False, one_tile)
            return [whole] if one_tile else [whole, whole._replace(sideways=True)]
        (product, *_), (method, *_) = self.problem.products, self.methods
        if method.is_one_stream and method.chunk < product.depth:
            return [self.blocks(self.m, self.span_unit, False, True)]
        # Both sides are packed anew for each block, which from a slow L3 outweighs all else.
        packs_all = self.problem.is_triangle and all(self.whole_bytes) and not caches.is_l3_quick
        if packs_all and (squares := self._squares(room)):
            return [squares]
        held_rows, held_columns = (SHARE // max(size, 1) for size in self.whole_bytes)
        few_rows = max(room // (min(self.n, _LONG_ROW) * self.sum_bytes), 2 * self.row_unit)
        shapes = [
            (min(rows, held_rows), _MOST_COLUMNS, False, one_tile),
            (rows, min(columns, held_columns), True, one_tile),
            (4 * _MOST_ROWS, columns // 2, False, one_tile),
            (4 * _MOST_ROWS, columns, False, True),
            (rows // 4, min(columns, held_columns), True, True),
            (min(rows, few_rows), _LONG_ROW, False, True),
            (rows, _LONG_ROW, False, one_tile),
        ]
        m, n = round_up(self.m, self.row_unit), round_up(self.n, self.span_unit)
        distinct = dict.fromkeys(
            (min(r, m), min(c, n), down and r < m, x) for r, c, down, x in shapes
        )
        return list(dict.fromkeys(self.blocks(*shape) for shape in distinct))

    def _squares(self, room: int) -> Blocking | None:
        """For a triangle: the largest whose chunks fit `room`. The diagonal cuts few of them."""
        most = min(math.isqrt(SHARE // self.own_sum_bytes), room // max(self.chunk_bytes))
        side = _fit(self.n, most, self.square_unit)
        return self._rounded(side, side, False, True, False) if side <= most else None

    def thinner(self, base: Blocking, items: int) -> Iterator[Blocking]:
        """`base` cut into up to so many items: by columns, by both, by rows, and along k too."""
        if self.problem.is_triangle and base.rows == base.columns:
            # A triangle of so many squares a side has about that many items.
            parts = math.isqrt(2 * ceil_div(items, self.problem.matrices))
            side = min(round_up(ceil_div(self.n, parts), self.square_unit), base.rows)
            if side < self.n:
                yield self._rounded(side, side, False, base.sideways, False)
            if side == base.rows < self.n:
                return
        down, across = ceil_div(self.m, base.rows), ceil_div(self.n, base.columns)
        for segments in dict.fromkeys((1, self._segments())):
            wanted = max(items // (self.problem.matrices * segments), 1)
            square = max(math.isqrt(wanted * self.m // self.n), 1)
            for parts in dict.fromkeys((down, max(square, down), max(wanted // across, down))):
                rows = round_up(ceil_div(self.m, parts), self.row_unit)
                columns = ceil_div(self.n, max(wanted // ceil_div(self.m, rows), across))
                columns = self._whole_tiles(columns)
                rows = ceil_div(self.m, max(wanted // ceil_div(self.n, columns), down))
                is_as_tall = round_up(rows, self.row_unit) >= base.rows
                downwards = base.downwards if is_as_tall else columns >= base.columns
                yield self._rounded(rows, columns, downwards, base.sideways, segments > 1)

    def along_rows(self, blocks: Blocking) -> Blocking:
        """The same blocks, taken in the order of their rows."""
        if not blocks.downwards:
            return blocks
        turned = self._rounded(blocks.rows, blocks.columns, False, blocks.sideways, blocks.split)
        return turned._replace(shares=blocks.shares)

    def _whole_tiles(self, columns: int) -> int:
        return round_up(columns, self.span_unit if columns > self.span_unit else self.column_unit)

    def blocks(self, rows: int, columns: int, downwards: bool, sideways: bool) -> Blocking:
        """Equal blocks of at most that size, if a tile allows it."""
        if self.whole_bytes[0]:
            rows = min(rows, SHARE // (self.chunk_bytes[0] + _PADDING))
        rows = _fit(self.m, min(rows, self._most_measured), self.row_unit)
        if self.whole_bytes[1]:
            columns = min(columns, SHARE // (self.chunk_bytes[1] + _PADDING))
        columns = _fit(self.n, min(columns, SHARE // (rows * self.own_sum_bytes)), self.span_unit)
        return self._rounded(rows, columns, downwards, sideways, False)

    def can_hold(self, side: int, lines: int) -> bool:
        """Whether that side is packed, and scratch has room for all k of so many lines."""
        return 0 < self.whole_bytes[side] * lines <= SHARE

    def _rounded(
        self, rows: int, columns: int, downwards: bool, sideways: bool, split: bool
    ) -> Blocking:
        rows, columns = round_up(rows, self.row_unit), self._whole_tiles(columns)
        many_down, many_across = rows < self.m, columns < self.n
        downwards = downwards and many_down and many_across and not self.problem.reduction
        # A side is met again at once if the items move along the other, or only through a stack.
        lhs_again = (many_across and not downwards) or (not many_down and self._is_broadcast(0))
        rhs_again = (downwards or not many_across) and (many_down or self._is_broadcast(1))
        holds = lhs_again and self.can_hold(0, rows), rhs_again and self.can_hold(1, columns)
        holds = (False, False) if split else holds
        return Blocking(rows, columns, downwards, sideways, split, holds)

    def _is_broadcast(self, side: int) -> bool:
        """Whether neighbours in the stack share that side."""
        matrices = self.problem.matrices
        factors = (product.factors[side] for product in self.problem.products)
        return matrices > 1 and any(matrices_in_turn(self.problem, x) < matrices for x in factors)

    def _segments(self) -> int:
        """How many items k may be split into."""
        product, *others = self.problem.products
        if others or self.problem.reduction or product.lhs.quantizes:  # A scale needs all of k.
            return 1
        return ceil_div(max(product.depth, 1), self.methods[0].segment)


def distinct_matrices(problem: Problem, factor: Factor) -> int:
    pairs = zip(problem.shape[:-2], factor.view.strides, strict=False)
    return math.prod(length for length, stride in pairs if stride)


def matrices_in_turn(problem: Problem, factor: Factor) -> int:
    """How many a walk through the stack meets, if one that comes back later counts again."""
    *batch, _, _ = zip(problem.shape, factor.view.strides, strict=True)
    while batch and (batch[-1][0] == 1 or not batch[-1][1]):
        batch.pop()
    return math.prod(length for length, _ in batch)


def _fit(length: int, most: int, unit: int) -> int:
    """A multiple of `unit`, not above `most` if it can be helped, that cuts `length` evenly."""
    return round_up(even_share(length, max(unit, most - most % unit)), unit)
