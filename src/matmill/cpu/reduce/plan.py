"""How a problem with a fold is cut into blocks."""

import math
from collections.abc import Sequence

from matmill.cpu.gemm.blocking import LONGEST_ITEM, Blocking, Cutter
from matmill.cpu.gemm.method import Method
from matmill.cpu.gemm.problem import Problem
from matmill.layout.axes import ceil_div, round_up
from matmill.targets.host import Caches

#: The elements of a block with no product: long beside the cost of finding it.
_ELEMENTS = 8192
#: The columns of such a block, if it may choose. What is kept for them stays in the L1 cache.
_COLUMNS = 1024
#: From so many on, short rows are searched whole: a row costs more to resume than to read.
_MANY_ROWS = 512
#: Rows that lie side by side in memory are read together, so that each cache line is read once.
_NEIGHBOURS = 32
#: Each strip starts its search afresh, so there are fewer tasks than for other jobs.
_TASKS_PER_THREAD = 4
#: The share of the work that may go into those fresh starts, for the sake of more tasks.
_WASTE = 0.03


def fold_blocks(
    problem: Problem,
    methods: Sequence[Method],
    blocks: Blocking,
    threads: int,
    cycles: float,
    caches: Caches,
) -> Blocking:
    """`blocks` are those that would suit its products, on one thread."""
    fold, m, n = problem.fold, problem.rows, problem.columns
    assert fold
    if fold.kind == "columns":
        return Blocking(fold.size, min(n, max(_COLUMNS, _ELEMENTS // min(m, fold.size))))
    if methods:
        if fold.kind == "rows":
            return _whole_rows(problem, methods, blocks, threads, caches)
        if fold.kind == "best" and fold.axis == -1 and n <= _COLUMNS and m >= _MANY_ROWS:
            whole = _whole_rows(problem, methods, blocks, threads, caches)
            blocks = whole if whole.holds[1] or not any(x.stage_rhs for x in methods) else blocks
    else:
        columns = min(n, _COLUMNS if fold.kind == "best" else fold.size)
        rows = max(1, _ELEMENTS // columns)
        if any(0 < abs(x.strides[-2]) < abs(x.strides[-1]) for x in problem.operands):
            rows = max(rows, _NEIGHBOURS)
        blocks = Blocking(min(m, rows if rows < 16 else round_up(rows, 16)), columns)
    return _in_strips(problem, methods, blocks, threads, cycles) if fold.kind == "best" else blocks


def selection_cycles(count: int, length: float) -> float:
    """What keeping the `count` best of so many random values takes, beyond looking at them."""
    entries = count * (1 + math.log(max(length / count, 1)))
    return 40 if count == 1 else entries * (30 + 8 * math.log2(count))


def _whole_rows(
    problem: Problem, methods: Sequence[Method], blocks: Blocking, threads: int, caches: Caches
) -> Blocking:
    cutter = Cutter(problem, methods)
    row_unit, columns = cutter.row_unit, round_up(problem.columns, cutter.span_unit)
    row_bytes = columns * sum(product.accumulator.size for product in problem.products)
    room, (lhs_chunk, rhs_chunk) = caches.l2 // 2, cutter.chunk_bytes
    most, sideways = min(blocks.rows, room // row_bytes), blocks.sideways
    # Row by row, each tile reads all the block's panels, which at this width may have left L2.
    spills = columns > blocks.columns and columns * rhs_chunk > room and not caches.is_l3_quick
    if sideways and spills and most > row_unit:
        most, sideways = min(most, room // (lhs_chunk + row_bytes)), False
    count = round_up(ceil_div(problem.rows, max(most, row_unit)), threads * _TASKS_PER_THREAD)
    rows = min(round_up(ceil_div(problem.rows, count), row_unit), blocks.rows)
    holds = False, cutter.can_hold(1, columns)
    return Blocking(rows, columns, sideways=sideways, holds=holds)


def _in_strips(
    problem: Problem, methods: Sequence[Method], blocks: Blocking, threads: int, cycles: float
) -> Blocking:
    """A *line* here is what has its own best values: a row, or a column if rows are folded."""
    assert problem.fold
    _, along, count, _ = problem.fold
    across = -3 - along
    lines, length = problem.shape[across], problem.shape[along]
    block_lines, block = blocks[:2][across], blocks[:2][along]
    wanted = threads * _TASKS_PER_THREAD if threads > 1 else 1
    tasks = problem.matrices * ceil_div(lines, block_lines)

    per_line = cycles / (problem.matrices * lines)
    cheap = 1 + int(_WASTE * per_line / selection_cycles(count, length / wanted))
    cutter = Cutter(problem, methods)
    unit = (cutter.row_unit, cutter.span_unit)[across]
    # Fewer lines than this in a block would leave a product waiting for its other operand.
    thinnest = round_up(_NEIGHBOURS, unit) if methods else 1
    needed = ceil_div(threads, problem.matrices * ceil_div(lines, thinnest))
    strips = max(min(ceil_div(wanted, tasks), cheap), needed)
    strips = max(strips, math.ceil(cycles / tasks / (2 * LONGEST_ITEM)))
    if strips > 1:
        strips = round_up(strips, threads // math.gcd(threads, tasks))
    strip = ceil_div(ceil_div(length, block), strips)
    while strip * block < length and (length - 1) % (strip * block) + 1 < count:
        strip += 1  # Each must have enough values.

    strips = problem.matrices * ceil_div(length, strip * block)
    if tasks // problem.matrices * strips < wanted:
        parts = min(ceil_div(wanted, strips), ceil_div(lines, thinnest))
        parts = max(parts - parts % (threads // math.gcd(threads, strips)), 1)
        block_lines = min(block_lines, round_up(ceil_div(lines, parts), unit))
    rows, columns = (block_lines, block) if along == -1 else (block, block_lines)
    return blocks._replace(rows=rows, columns=columns, downwards=along == -2, strip=strip)
