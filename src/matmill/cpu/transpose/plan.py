"""Plans and encodes a copy between two layouts, tile by tile."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from matmill.cpu.runtime.grid import EncodedJob, Grid
from matmill.cpu.runtime.job import FIRST_SLOT, SCRATCH_BYTES, threads_for
from matmill.cpu.transpose.kernel import Fill, TransposeJob, TransposeKernel
from matmill.jit.records import WORD, pack_words
from matmill.jit.types import Type
from matmill.layout.axes import (
    CACHE_LINE,
    Axis,
    ceil_div,
    offset_table,
    padded_pitch,
    planned_stride,
    round_up,
)
from matmill.layout.permutation import DESTINATION, SOURCE, Permutation
from matmill.layout.sizes import Dim, largest, smallest
from matmill.targets.host import Caches
from matmill.targets.target import Target


class _Manner(NamedTuple):
    """How tiles are moved, which depends on where the arrays lie."""

    #: A transposed tile's runs in the source and the destination, in bytes.
    runs: tuple[int, int]
    straight: bool = False
    prefetches: bool = False
    streams: bool = False
    #: A shorter run that both arrays share is moved as one item.
    largest_item: int = 96


LARGEST_ITEM = 512
_IN_L2 = _Manner((128, 1024), straight=True)
_IN_QUICK_L3 = _Manner((256, 1024), straight=True)
#: The same, if rows would evict each other before their cache lines are whole.
_CROWDED = _Manner((512, 512))
_IN_SLOW_L3 = _Manner((128, 256), prefetches=True)
_IN_MEMORY = _Manner((512, 1024), prefetches=True, streams=True, largest_item=LARGEST_ITEM)

#: Rows that are a multiple of this apart fall into one or two sets of the L1 cache.
_CROWDING = 2048
#: In a run of so few bytes, the cache lines at its ends, which cannot be streamed, take the time.
_TOO_SHORT_TO_STREAM = 256
#: Longer rows would crowd the L1 cache's sets, if scratch had no gaps between them.
_LONGEST_JOINED = 512
#: The most columns that are transposed together.
LONGEST_SIDE = 64
#: Shuffles within so many bytes are the cheapest. Narrow items are put in place by the loads.
_PIECE = 16
_MOST_INTERLEAVED = 7
_TILE_BYTES = 16 << 10
#: In a transposed tile's runs, so that a tile of narrow items is not many times as large as others.
_MOST_ITEMS, _MOST_BYTES = (128, 512), (256, 512)
#: Where the source's runs are short, the destination's are up to so many times as long.
_MOST_STRETCH = 8
#: Larger squares would only spill.
_LARGEST_SQUARE = 32
_BYTES_PER_CYCLE = 16


class TileSpan(NamedTuple):
    """The axes of one side of a tile, innermost first. The tile has `block` of the last."""

    axes: tuple[Axis, ...] = (Axis(1, (0, 0)),)
    block: int = 1

    @classmethod
    def of(cls, axes: Sequence[Axis], wanted: int, unit: int = 1) -> "TileSpan":
        """About `wanted` items from the first of `axes`, and a multiple of `unit` if it is cut."""
        inner = 1
        for number, axis in enumerate(axes, start=1):
            length = largest(axis.length)  # Tables cannot step over a symbolic length.
            if inner * length >= wanted or number == len(axes) or type(axis.length) is Dim:
                parts = ceil_div(length, ceil_div(wanted, inner))
                block = round_up(ceil_div(length, parts), ceil_div(unit, inner))
                return cls(tuple(axes[:number]), min(block, length))
            inner *= axis.length
        return cls()

    @property
    def length(self) -> int:
        return math.prod(axis.length for axis in self.axes)

    @property
    def tile(self) -> int:
        return _items(self.axes[:-1]) * self.block

    @property
    def surely(self) -> int:
        """The items that the first tile has at any size."""
        return min(self.tile, smallest(self.length))

    @property
    def blocks(self) -> Axis:
        """The axis that leads from tile to tile."""
        length, strides = self.axes[-1]
        return Axis(ceil_div(length, self.block), tuple(self.block * s for s in strides))

    def offsets(self, array: int) -> bytes:
        """The offset of each item, after a margin with the items that come before the tile."""
        axes = (self.axes[-1]._replace(length=self.block), *reversed(self.axes[:-1]))
        own = offset_table((n, strides[array]) for n, strides in axes)
        back = -self.blocks.strides[array]
        return pack_words([own[i % len(own)] + back for i in range(-LONGEST_SIDE, 0)] + own)


@dataclass(frozen=True)
class TransposePlan:
    permutation: Permutation
    kernel: TransposeKernel
    rows: TileSpan
    columns: TileSpan
    cycles: float
    threads: int


def plan_transpose(
    permutation: Permutation,
    conversion: tuple[Type, Type] | None,
    target: Target,
    caches: Caches,
    thread_limit: int,
) -> TransposePlan:
    moved = largest(permutation.items) * sum(permutation.sizes)
    manner = _manner(permutation, moved, caches)
    length, strides = permutation.axes[-1]
    is_short = type(length) is int and length * largest(strides[0]) <= manner.largest_item
    if strides == permutation.sizes and is_short and not conversion:
        permutation = permutation.widened(length)
    size, written = permutation.sizes
    fill, side, rows, columns = _choose(permutation, target, manner.runs)
    if manner.streams and caches.is_l3_quick and fill == "transposed":
        run = columns.length * written
        if largest(run) <= _TOO_SHORT_TO_STREAM and rows.axes[0].strides[DESTINATION] != run:
            manner = _IN_QUICK_L3
            fill, side, rows, columns = _choose(permutation, target, manner.runs)
    dense = permutation.axes[-1].strides[DESTINATION] == written
    kernel = TransposeKernel(target, fill, size, side, conversion, dense, streams=manner.streams)
    if fill == "transposed":
        straight = manner.straight and not conversion
        kernel = kernel._replace(straight=straight, prefetches=manner.prefetches)
        fills_lines = manner.streams and dense and side > 1 and CACHE_LINE % size == 0
        joins_rows = fills_lines and _are_joined(rows, columns.tile * written)
        kernel = kernel._replace(joins_rows=joins_rows)
        if size in (1, 2) and side * size >= _PIECE:
            # Pieces are cheapest in scratch, where no two rows compete for the cache.
            tall = not straight and rows.surely * size >= target.vector_bytes
            longest = (rows if tall else columns).surely * size
            width = min(target.vector_bytes, 1 << longest.bit_length() - 1)
            kernel = kernel._replace(side=_PIECE // size, squares=width // _PIECE, tall=tall)
    cycles = moved / _BYTES_PER_CYCLE + (largest(permutation.items) if fill == "gathered" else 0)
    threads = threads_for(cycles, thread_limit)
    return TransposePlan(permutation, kernel, rows, columns, cycles, threads)


def _are_joined(rows: TileSpan, run: int) -> bool:
    """Whether rows of so many bytes are short, and follow each other in the destination."""
    return run <= _LONGEST_JOINED and [axis.strides[DESTINATION] for axis in rows.axes] == [run]


def _manner(permutation: Permutation, moved: int, caches: Caches) -> _Manner:
    if moved <= caches.l2:
        return _IN_L2
    if moved > caches.l3 // 2:
        return _IN_MEMORY
    if not caches.is_l3_quick:
        return _IN_SLOW_L3
    across = permutation.across
    is_crowded = across and planned_stride(across.strides[DESTINATION]) % _CROWDING == 0
    return _CROWDED if is_crowded else _IN_QUICK_L3


def _choose(
    permutation: Permutation, target: Target, runs: tuple[int, int]
) -> tuple[Fill, int, TileSpan, TileSpan]:
    """The fill, its side, the rows and the columns."""
    size, inward = permutation.sizes[SOURCE], permutation.axes[::-1]
    in_tile = ceil_div(_TILE_BYTES, size)
    inner, across = inward[0], permutation.across
    if inner.strides == permutation.sizes and (len(inward) == 1 or largest(inner.length) >= 16):
        columns = TileSpan.of([inner], 4 * in_tile, CACHE_LINE)
        return "direct", 1, TileSpan.of(inward[1:], min(in_tile // columns.tile + 1, 256)), columns

    written = _run(inward, inner, DESTINATION)
    if across:
        read = _run(inward, across, SOURCE)
        lanes = target.vector_bytes // size if size in (1, 2, 4, 8, 16) else 1
        few = range(2, min(_MOST_INTERLEAVED, lanes - 1) + 1 if size < 16 else 0)
        if inner.length in few and written[1:2] == [across] and across.length >= lanes:
            rows = TileSpan.of([across], in_tile // inner.length, CACHE_LINE)
            return "interleaved", inner.length, rows, TileSpan((inner,), inner.length)
        if across.length in few and read[1:2] == [inner] and inner.length >= lanes:
            columns = TileSpan.of([inner], in_tile // across.length, CACHE_LINE)
            return "deinterleaved", across.length, TileSpan((across,), across.length), columns

        pixels = target.vector_bytes * 3 // (4 * size) if size in (3, 6) else 0
        most = min(pixels or lanes, _LARGEST_SQUARE)
        limits = zip(runs, _MOST_BYTES if size == 1 else _MOST_ITEMS, strict=True)
        wanted = [max(min(run // size, items), most, 8) for run, items in limits]
        if _items(read) < wanted[0]:
            wanted[1] *= min(wanted[0] // _items(read), _MOST_STRETCH)
        read, apart = _share(read, written, wanted)
        side = min(most, 1 << min(_items(read), _items(apart)).bit_length() - 1)
        if side >= min(4, most) and min(_items(read), _items(apart)) >= 4:
            rows = TileSpan.of(read, wanted[0], side)
            return "transposed", side, rows, TileSpan.of(apart, wanted[1], max(side, 4))

    # Rows are the axes along which the source moves least, so that its lines are used whole.
    rest = sorted(inward, key=lambda axis: largest(abs(axis.strides[SOURCE])))
    columns = TileSpan.of(written, min(1024 if rest[0] is inner else 128, 2 * in_tile), 16)
    rest = [axis for axis in rest if axis not in columns.axes]
    return "gathered", 1, TileSpan.of(rest, min(in_tile // columns.tile + 1, 256)), columns


def _run(axes: Sequence[Axis], first: Axis, array: int) -> list[Axis]:
    """`first`, and the axes that continue it without a gap in one of the arrays."""
    run, by_stride = [first], {axis.strides[array]: axis for axis in axes}
    while following := by_stride.get(run[-1].length * run[-1].strides[array]):
        if following in run or type(run[-1].length) is Dim:
            break
        run.append(following)
    return run


def _share(read: list[Axis], written: list[Axis], wanted: list[int]) -> tuple[list[Axis], ...]:
    """The beginnings of both runs, with no axis in common. The needier takes the next in turn."""
    runs, taken = (read, written), (read[:1], written[:1])
    while True:
        needs = [
            (_items(taken[i]) / wanted[i], i)
            for i in range(2)
            if _items(taken[i]) < wanted[i]
            and len(taken[i]) < len(runs[i])
            and runs[i][len(taken[i])] not in taken[1 - i]
        ]
        if not needs:
            return taken
        _, i = min(needs)
        taken[i].append(runs[i][len(taken[i])])


def _items(axes: Sequence[Axis]) -> int:
    return math.prod(smallest(axis.length) for axis in axes)


def encode_transpose(tiling: TransposePlan) -> EncodedJob:
    """The job, which takes the source and then the destination."""
    permutation, kernel = tiling.permutation, tiling.kernel
    rows, columns = tiling.rows, tiling.columns
    others = [axis for axis in permutation.axes if axis not in (*rows.axes, *columns.axes)]
    # Neighbouring tiles share cache lines and pages, on either side.
    others.sort(key=lambda axis: min(largest(abs(x)) for x in axis.strides), reverse=True)
    steps = (rows.blocks, columns.blocks)
    grid, still = Grid([axis.length for axis in (*others, *steps)]), (0,) * len(others)
    grid.counter((*still, rows.tile, 0))
    grid.counter((*still, 0, columns.tile))
    for array in (SOURCE, DESTINATION):
        strides = tuple(axis.strides[array] for axis in (*others, *steps))
        grid.operand(FIRST_SLOT + array, permutation.offsets[array], strides)

    by_column = b"" if kernel.fill in ("direct", "deinterleaved") else columns.offsets(SOURCE)
    tables = (by_column, rows.offsets(SOURCE), rows.offsets(DESTINATION))
    pitch = padded_pitch(round_up(columns.tile, max(kernel.side * kernel.squares, 4)) * kernel.size)
    if kernel.joins_rows:
        pitch = columns.tile * kernel.size
    margin = LONGEST_SIDE * pitch + 4 * LARGEST_ITEM
    assert kernel.fill == "direct" or margin + rows.tile * pitch <= SCRATCH_BYTES
    start = TransposeJob.size + LONGEST_SIDE * WORD
    moving = (axis for axis in reversed((*others, *steps)) if largest(axis.length) > 1)
    following = next((axis.strides for axis in moving), (0, 0))
    move = TransposeJob.pack(
        rows=rows.length,
        columns=columns.length,
        tile_rows=rows.tile,
        tile_columns=columns.tile,
        buffer=margin,
        pitch=pitch,
        step=permutation.axes[-1].strides[DESTINATION],
        following=following[SOURCE],
        source_columns=start,
        source_rows=start + len(tables[0]),
        destination_rows=start + len(tables[0]) + len(tables[1]),
    )
    return grid.job(kernel, b"".join([move, *tables]), tiling.cycles, tiling.threads)
