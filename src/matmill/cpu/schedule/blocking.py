"""How the result is cut into blocks, so that operands stay in cache and every thread has work."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from matmill.cpu.abi.job import SCRATCH_BYTES
from matmill.cpu.schedule.method import SMALL_SIDE, Method
from matmill.cpu.schedule.problem import Problem
from matmill.cpu.schedule.tasks import TASKS_PER_THREAD
from matmill.layout.axes import ceil_div, round_up
from matmill.targets.host import Caches

#: Scratch for each of: staged lhs, staged rhs, and sums. The rest is for padding.
_SHARE = SCRATCH_BYTES // 3 - (256 << 10)
_MOST_ROWS = 256
_MOST_COLUMNS = 512
#: Of a row that is streamed, or that has no product: long enough for the hardware's prefetcher.
_LONG_ROW = 4096
#: With so few bytes in a column of rhs, it is the writing of the result that takes the time.
_SHALLOW = 256
#: No item takes more cycles than this, so that Ctrl-C is noticed soon.
LONGEST_ITEM = 100_000_000
_SHORTEST_ITEM = 6_000


class Blocking(NamedTuple):
    rows: int
    columns: int
    #: Whether consecutive items go down a column of blocks, sharing rhs, or along a row of them.
    downwards: bool = False
    #: Whether all of k stays staged, for the next item.
    holds_lhs: bool = False
    holds_rhs: bool = False
    #: Whether each segment of k is an item of its own.
    split: bool = False
    #: Whether the tiles of a block are taken row by row, or else panel by panel.
    sideways: bool = False
    #: How many blocks along a fold's axis one thread takes in turn, if it selects the best.
    strip: int = 0


def choose_blocks(
    problem: Problem,
    methods: Sequence[Method],
    direct: bool,
    threads: int,
    cycles: float,
    caches: Caches,
) -> Blocking:
    m, n = problem.rows, problem.columns
    if not methods:
        columns = min(n, _LONG_ROW)
        return Blocking(max(1, _LONG_ROW // columns), columns)

    pairs = list(zip(problem.products, methods, strict=True))
    row_unit, column_unit = block_units(problem, methods)

    # Bytes for one line: of one chunk, and of all k.
    lhs_chunk = sum(method.lhs_bytes for method in methods)
    rhs_chunk = sum(method.chunk * method.dot.rhs.size for method in methods if method.stage_rhs)
    lhs_whole = sum(_whole(p.depth, x, x.lhs_bytes) for p, x in pairs if x.stage_lhs)
    rhs_whole = _staged_column(problem, methods)
    segments = [ceil_div(max(p.depth, 1), method.segment) for p, method in pairs]
    sum_bytes = sum((s + 1) * p.accumulator.size for s, (p, _) in zip(segments, pairs, strict=True))

    rhs_column = sum(max(p.depth, 1) * p.rhs.element.size for p in problem.products)
    out = problem.outputs[0]
    shallow = rhs_column <= (_SHALLOW if direct else _SHALLOW // 2) and n >= 4 * column_unit
    shallow &= problem.fold.axis == -1 if problem.fold else out.strides[-1] == out.element.size
    sideways = shallow or all(m == method.tile_rows for method in methods)
    alone = len(methods) == 1 and problem.matrices == 1 and max(m, n) <= SMALL_SIDE
    fits = max(m * lhs_chunk, n * rhs_chunk) <= _SHARE
    if alone and fits and segments[0] > 1 and threads > 1:
        return Blocking(
            round_up(m, row_unit), round_up(n, column_unit), split=True, sideways=sideways
        )

    # A chunk of the block's lhs stays in L2 while panels pass through it.
    rows = _fit(m, min(_MOST_ROWS, caches.l2 // 2 // lhs_chunk), row_unit)
    most_columns = _LONG_ROW if any(method.streams for method in methods) else _MOST_COLUMNS
    if shallow:
        most_columns = min(n + column_unit, _LONG_ROW, caches.l2 // 2 // rhs_column)
        room = rows if direct else caches.l2 // 4 // (most_columns * sum_bytes)
        rows = _fit(m, min(rows, room), row_unit)
    if rhs_whole and m <= _MOST_ROWS:
        rows = round_up(m, row_unit)  # One block of rows: rhs is staged once, and need not be held.
    holds_rhs = can_hold_rhs(problem, methods, column_unit) and (m > rows or problem.matrices > 1)
    if rhs_whole:
        room = _SHARE // rhs_whole if holds_rhs and m > rows else caches.l2 // 2 // rhs_chunk
        most_columns = min(most_columns, room, _SHARE // rhs_whole if holds_rhs else room)
    if not direct:  # The finish should find the sums in cache.
        most_columns = min(most_columns, caches.l2 // 2 // (rows * sum_bytes))
    columns = _fit(n, most_columns, column_unit)

    downwards = holds_rhs and m > rows and not problem.fold
    if lhs_whole and not downwards and n > columns and lhs_whole * row_unit * 8 <= _SHARE:
        rows = _fit(m, min(rows, _SHARE // lhs_whole), row_unit)

    wanted = max(
        cycles / LONGEST_ITEM,
        min(TASKS_PER_THREAD * threads, cycles / _SHORTEST_ITEM) if threads > 1 else 1,
    )
    # Thinner blocks cost nothing in the direction in which items follow each other. Otherwise an
    # operand is read or staged again, which is only worth it to give every thread a block.
    least = max(threads, cycles / LONGEST_ITEM)
    if any(method.streams for method in methods):
        wanted = least

    def count() -> int:
        return problem.matrices * ceil_div(m, rows) * ceil_div(n, columns)

    def thinner(length: int, block: int, unit: int, items: float) -> int:
        if count() >= items and (count() % threads == 0 or count() >= TASKS_PER_THREAD * threads):
            return block
        others = count() // ceil_div(length, block)
        parts = max(math.ceil(items / others), ceil_div(length, block))
        parts = round_up(parts, threads // math.gcd(threads, others))
        return round_up(ceil_div(length, parts), unit)

    if downwards or (n <= columns and not rhs_whole and n <= 2 * column_unit):
        rows = thinner(m, rows, row_unit, wanted)
        columns = thinner(n, columns, column_unit, least)
    else:
        columns = thinner(n, columns, column_unit, wanted)
        rows = thinner(m, rows, row_unit, least)

    while rows > row_unit and rows * max(columns * sum_bytes, lhs_chunk) > _SHARE:
        rows = round_up(rows // 2, row_unit)
    holds_lhs = (
        0 < lhs_whole * rows <= _SHARE and not downwards and (n > columns or problem.matrices > 1)
    )
    return Blocking(rows, columns, downwards, holds_lhs, holds_rhs, sideways=sideways)


def block_units(problem: Problem, methods: Sequence[Method]) -> tuple[int, int]:
    """The numbers of rows and of columns at whose multiples a block may start."""
    rows = math.lcm(
        *(method.tile_rows for method in methods),
        *(min(p.lhs.layout.width, 16) for p in problem.products if p.lhs.layout),
    )
    return rows, math.lcm(*(method.tile_columns * method.span for method in methods))


def can_hold_rhs(problem: Problem, methods: Sequence[Method], columns: int) -> bool:
    """Whether rhs is staged, and scratch has room for all k of so many columns."""
    return 0 < _staged_column(problem, methods) * columns <= _SHARE


def _staged_column(problem: Problem, methods: Sequence[Method]) -> int:
    pairs = zip(problem.products, methods, strict=True)
    return sum(_whole(p.depth, x, x.chunk * x.dot.rhs.size) for p, x in pairs if x.stage_rhs)


def _whole(depth: int, method: Method, chunk_bytes: int) -> int:
    """An upper bound on the bytes that a staged line takes, padding included."""
    return ceil_div(max(depth, 1), method.chunk) * (chunk_bytes + 192)


def _fit(length: int, most: int, unit: int) -> int:
    """A multiple of `unit`, not above `most` if it can be helped, that cuts `length` evenly."""
    most = max(unit, most - most % unit)
    return round_up(ceil_div(length, ceil_div(length, most)), unit)
