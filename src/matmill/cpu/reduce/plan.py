"""How a problem with a reduction is cut into blocks."""

import math
from collections.abc import Sequence

from matmill.cpu.gemm.blocking import LONGEST_ITEM, Blocker, Blocking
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
#: Each shard starts its search afresh, so there are fewer tasks than for other jobs.
_TASKS_PER_THREAD = 4
#: The share of the work that may go into those fresh starts, for the sake of more tasks.
_WASTE = 0.03


def reduction_blocks(
    problem: Problem,
    methods: Sequence[Method],
    blocks: Blocking,
    threads: int,
    cycles: float,
    caches: Caches,
) -> Blocking:
    """`blocks` are those that would suit its products, on one thread."""
    reduction, m, n = problem.reduction, problem.rows, problem.columns
    assert reduction
    if reduction.kind == "columns":
        return Blocking(reduction.size, min(n, max(_COLUMNS, _ELEMENTS // min(m, reduction.size))))
    if methods:
        if reduction.kind == "rows":
            return _whole_rows(problem, methods, blocks, threads, caches)
        if reduction.kind == "best" and reduction.axis == -1 and n <= _COLUMNS and m >= _MANY_ROWS:
            whole = _whole_rows(problem, methods, blocks, threads, caches)
            blocks = whole if whole.holds[1] or not any(x.rhs_packer for x in methods) else blocks
    else:
        columns = min(n, _COLUMNS if reduction.kind == "best" else reduction.size)
        rows = max(1, _ELEMENTS // columns)
        if any(0 < abs(x.strides[-2]) < abs(x.strides[-1]) for x in problem.operands):
            rows = max(rows, _NEIGHBOURS)
        blocks = Blocking(min(m, rows if rows < 16 else round_up(rows, 16)), columns)
    is_top_k = reduction.kind == "best"
    return _in_shards(problem, methods, blocks, threads, cycles) if is_top_k else blocks


def selection_cycles(count: int, length: float) -> float:
    """What keeping the `count` best of so many random values takes, beyond looking at them."""
    entries = count * (1 + math.log(max(length / count, 1)))
    return 40 if count == 1 else entries * (30 + 8 * math.log2(count))


def _whole_rows(
    problem: Problem, methods: Sequence[Method], blocks: Blocking, threads: int, caches: Caches
) -> Blocking:
    blocker = Blocker(problem, methods)
    row_unit, columns = blocker.row_unit, round_up(problem.columns, blocker.span_unit)
    row_bytes = columns * sum(product.accumulator.size for product in problem.products)
    room, (lhs_chunk, rhs_chunk) = caches.l2 // 2, blocker.chunk_bytes
    most, sideways = min(blocks.rows, room // row_bytes), blocks.sideways
    # Row by row, each tile reads all the block's panels, which at this width may have left L2.
    spills = columns > blocks.columns and columns * rhs_chunk > room and not caches.is_l3_quick
    if sideways and spills and most > row_unit:
        most, sideways = min(most, room // (lhs_chunk + row_bytes)), False
    count = round_up(ceil_div(problem.rows, max(most, row_unit)), threads * _TASKS_PER_THREAD)
    rows = min(round_up(ceil_div(problem.rows, count), row_unit), blocks.rows)
    holds = False, blocker.can_hold(1, columns)
    return Blocking(rows, columns, sideways=sideways, holds=holds)


def _in_shards(
    problem: Problem, methods: Sequence[Method], blocks: Blocking, threads: int, cycles: float
) -> Blocking:
    """A *line* here is what has its own best values: a row, or a column if rows are reduced."""
    assert problem.reduction
    _, along, count, _ = problem.reduction
    across = -3 - along
    lines, length = problem.shape[across], problem.shape[along]
    block_lines, block = blocks[:2][across], blocks[:2][along]
    wanted = threads * _TASKS_PER_THREAD if threads > 1 else 1
    tasks = problem.matrices * ceil_div(lines, block_lines)

    per_line = cycles / (problem.matrices * lines)
    cheap = 1 + int(_WASTE * per_line / selection_cycles(count, length / wanted))
    blocker = Blocker(problem, methods)
    unit = (blocker.row_unit, blocker.span_unit)[across]
    # Fewer lines than this in a block would leave a product waiting for its other operand.
    thinnest = round_up(_NEIGHBOURS, unit) if methods else 1
    needed = ceil_div(threads, problem.matrices * ceil_div(lines, thinnest))
    shards = max(min(ceil_div(wanted, tasks), cheap), needed)
    shards = max(shards, math.ceil(cycles / tasks / (2 * LONGEST_ITEM)))
    if shards > 1:
        shards = round_up(shards, threads // math.gcd(threads, tasks))
    shard = ceil_div(ceil_div(length, block), shards)
    while shard * block < length and (length - 1) % (shard * block) + 1 < count:
        shard += 1  # Each must have enough values.

    shards = problem.matrices * ceil_div(length, shard * block)
    if tasks // problem.matrices * shards < wanted:
        parts = min(ceil_div(wanted, shards), ceil_div(lines, thinnest))
        parts = max(parts - parts % (threads // math.gcd(threads, shards)), 1)
        block_lines = min(block_lines, round_up(ceil_div(lines, parts), unit))
    rows, columns = (block_lines, block) if along == -1 else (block, block_lines)
    return blocks._replace(rows=rows, columns=columns, downwards=along == -2, shard=shard)
