"""About how many cycles a convolution's plan takes. The prices were measured on Zen 3."""

import math
from functools import lru_cache
from typing import NamedTuple

from matmill.cpu.abi.convolution import COLUMNS, LOOP, ROWS
from matmill.cpu.schedule.convolution.plan import ConvolutionPlan
from matmill.cpu.schedule.method import widening_cycles
from matmill.layout.axes import ceil_div
from matmill.layout.extent import Extent

#: For an item, for a call of a kernel, and for each row or run that a kernel starts.
_ITEM, _CALL, _ROW = 250, 25, 6
#: For a vector that is copied, one that is transposed, and for each lane of one that is gathered.
_COPIED, _TRANSPOSED, _GATHERED = 1.5, 4, 1.5
#: For an entry of the table, and for starting and storing a tile.
_ENTRY, _TILE = 6, 25
#: For a vector at one of Winograd's points, on its way there or back.
_TRANSFORMED = 3
#: For starting a run in an array that is larger than L2, before the hardware prefetches it.
_FAR_RUN = 40
#: Bytes in a cycle from L3, and from memory. A model's weights are there when a layer starts.
_FROM_L3, _FROM_MEMORY = 20, 7
#: The share of the weights' time on their way that arithmetic does not hide.
_UNHIDDEN = 0.25
#: A multiply-add's latency. Two start in a cycle, and so do two loads.
_LATENCY = 4
#: Loads that are not aligned cross a cache line, some of the time.
_UNALIGNED = 1.5


class Cycles(NamedTuple):
    """An item's own, and what a thread spends on each new input: a box of one group."""

    item: float
    input: float


def duration(plan: ConvolutionPlan, threads: int) -> float:
    *boxes, blocks = plan.grid
    item, input = cycles_of(plan)
    items = ceil_div(math.prod(boxes) * blocks, threads)
    if threads == 1:
        return items * item + items // blocks * input
    # Threads are never quite in step, so one steals some work and another waits for that.
    return (items + 0.5) * item + (ceil_div(items, blocks) + 0.5) * input


def cycles_of(plan: ConvolutionPlan) -> Cycles:
    if plan.form == "planes":
        item, input = _planes(plan)
    elif plan.form == "winograd":
        item, input = _winograd(plan)
    elif plan.form == "depthwise":
        item, input = _depthwise(plan)
    else:
        item, input = _patches(plan)
    return Cycles(_ITEM + item + _finish(plan), input + _staging(plan))


def _patches(plan: ConvolutionPlan) -> Cycles:
    problem, method, (rows, vectors) = plan.problem, plan.problem.method, plan.tile_shape
    tiles, panels = ceil_div(plan.pixels, rows), ceil_div(plan.block_columns, method.layout.width)
    taps = problem.taps * math.prod(_needed_share(x, rows) for x in problem.extents)
    runs = taps / plan.joined_taps
    widening = vectors * widening_cycles(method.layout, method.dot.rhs, plan.target) / 2
    step = _step(rows, vectors, method.dot.cycles) + widening
    tile = taps * method.channels / method.dot.depth * step + runs * _ROW
    chunks = ceil_div(problem.taps, plan.chunk)
    work = tiles * panels * (tile + chunks * _TILE)
    # What a box reads of x goes through the dot once for each panel.
    read = plan.pixels * plan.channels * method.dot.lhs.size * _spread(problem.extents)
    work += _spilt(plan, read) * panels
    weights = method.layout.matrix_bytes(plan.block_columns, problem.taps * method.channels)
    table = tiles * runs * _ENTRY + plan.pixels
    if chunks > 1:
        return Cycles(_beside_weights(plan, work, weights) + table, 0)
    shares = math.prod(plan.grid[-2:]) if plan.window else 1
    return Cycles(_beside_weights(plan, work, weights), table / shares)


def _depthwise(plan: ConvolutionPlan) -> Cycles:
    (*outer, width), (pixels, _), taps = plan.problem.extents, plan.tile_shape, plan.strip
    rows, strips = math.prod(plan.blocks[:-1]), plan.problem.taps // taps
    tiles = rows * ceil_div(plan.blocks[-1], pixels) * ceil_div(plan.block_columns, plan.lanes)
    values = (pixels - 1) * min(width.stride, taps) + taps
    loads = taps + values * (1 if plan.window else _UNALIGNED)
    strip = max(pixels * taps / 2, loads / 2, taps * _LATENCY) + values / 4 + 2
    needed = strips * math.prod(_needed_share(extent, pixels) for extent in outer)
    work = tiles * (needed * strip + _ROW + pixels) + rows * (_CALL + strips * _ENTRY / 2)
    return Cycles(work, 0)


def _winograd(plan: ConvolutionPlan) -> Cycles:
    method, vectors, tiles, points = (
        plan.problem.method,
        plan.tile_shape[1],
        plan.tiles,
        plan.points,
    )
    passes, size = ceil_div(tiles, plan.most_passing), method.sums.size
    panels = ceil_div(plan.block_columns, method.layout.width)
    product = passes * (method.channels * _step(tiles / passes, vectors) + _TILE) + _CALL
    inputs = points * tiles * method.channels * size
    work = panels * (points * product + _spilt(plan, inputs))
    weights = points * method.channels * plan.block_columns * size
    back = panels * tiles * (_CALL + vectors * points * _TRANSFORMED)
    there = tiles * (2 * _CALL + ceil_div(method.channels, plan.lanes) * points * _TRANSFORMED)
    return Cycles(_beside_weights(plan, work, weights) + back, there + 2 * _spilt(plan, inputs))


def _planes(plan: ConvolutionPlan) -> Cycles:
    assert plan.window
    problem, method, (rows, vectors) = plan.problem, plan.problem.method, plan.tile_shape
    size = sum((n - 1) * axis.pitch for n, axis in zip(plan.blocks, plan.window.axes, strict=True))
    tiles = (1 + size // (vectors * plan.target.vector_bytes)) * ceil_div(plan.block_columns, rows)
    step = max(_step(rows, vectors, method.dot.cycles), (1 + rows + vectors * _UNALIGNED) / 2)
    depth = problem.taps * method.channels
    # A tile's part of the planes is read again for each of its rows of channels.
    if method.channels * (vectors + 2) * _rows_read(problem.extents) * plan.target.vector_bytes > (
        plan.caches.l1 // 2
    ):
        step += vectors / 2
    window = plan.window.nbytes * method.channels
    clearing = window / plan.target.vector_bytes / method.groups
    work = tiles * (depth * step + _TILE) + _spilt(plan, window)
    weights = depth * plan.block_columns * method.sums.size
    return Cycles(_beside_weights(plan, work, weights), clearing + _spilt(plan, window))


def _staging(plan: ConvolutionPlan) -> float:
    problem, x, window, lanes = plan.problem, plan.problem.x, plan.window, plan.lanes
    is_far = (
        math.prod(e.length for e in problem.extents)
        * problem.method.groups
        * (problem.method.channels * x.element.size)
        > plan.caches.l2
    )
    if window is None:
        is_cut = plan.channels < problem.method.groups * problem.method.channels
        return plan.pixels * _FAR_RUN / 2 * (is_far and is_cut and plan.form == "depthwise")
    *counts, width = (
        min(axis.positions, ceil_div(extent.length, axis.spacing))
        for axis, extent in zip(window.axes, problem.extents, strict=True)
    )
    if window.joins:
        width *= counts.pop()
    rows = math.prod(counts) * math.prod(axis.segments for axis in window.axes)
    step, size = x.strides[-2] * window.axes[-1].spacing, x.element.size
    is_whole = plan.blocks[-1] >= problem.extents[-1].outputs and not window.joins
    runs = rows / counts[-1] if is_whole else rows
    if plan.form == "planes":
        vector = _COPIED * plan.thinning or _GATHERED * lanes
        return plan.channels * (
            _CALL + rows * (_ROW + ceil_div(width, lanes) * vector) + runs * _FAR_RUN * is_far
        )
    vectors = ceil_div(plan.channels, lanes)
    if x.strides[-1] == x.element.size:
        return rows * (_CALL + width * (_ROW + vectors * _COPIED))
    vector = (
        _TRANSPOSED + _COPIED * (step > size) if step in (size, 2 * size) else _GATHERED * lanes
    )
    row = _CALL + ceil_div(width, lanes) * lanes * vectors * vector
    return rows * row + runs * plan.channels * _FAR_RUN * is_far + _spilt(plan, window.nbytes)


def _finish(plan: ConvolutionPlan) -> float:
    finish, counts, lanes = plan.problem.finish, (*plan.blocks, plan.block_columns), plan.lanes
    calls, rows, columns = (
        math.prod(n for n, own in zip(counts, plan.roles, strict=True) if own == role)
        for role in (LOOP, ROWS, COLUMNS)
    )
    axis, vector = plan.axis_in(COLUMNS), finish.expression.cost / 4
    for x in plan.problem.arrays:
        is_dense = x.strides[axis] in (0, x.element.size)
        vector += _COPIED / 2 if is_dense else _GATHERED * lanes
    row = _ROW * (1 + bool(columns % lanes)) + ceil_div(columns, lanes) * vector
    out = finish.outputs[0]
    is_one_run = out.strides[plan.axis_in(ROWS)] == columns * out.element.size
    if not is_one_run and math.prod(finish.shape) * out.element.size > plan.caches.l2:
        row += _FAR_RUN
    turning = (
        ceil_div(rows, lanes) * ceil_div(columns, lanes) * lanes * _TRANSPOSED * plan.is_turned
    )
    sums = math.prod(counts) * plan.problem.method.sums.size * (1 + plan.is_turned)
    in_l2 = sums / plan.target.vector_bytes * (sums > plan.caches.l1 // 2)
    return calls * (2 * _CALL + rows * row + turning) + in_l2 + 2 * _spilt(plan, sums)


def _step(rows: float, vectors: int, cycles: float = 1) -> float:
    """One k of a tile. A tile with few sums to spare stalls now and then."""
    return max(rows * vectors * cycles / 2, (rows + vectors) / 2, _LATENCY) + 2 / rows / vectors


def _spilt(plan: ConvolutionPlan, size: float) -> float:
    """For passing once over something that shares L2 with all else."""
    return size / _FROM_L3 / 2 * min(max(2 * size / plan.caches.l2 - 0.5, 0), 1)


def _beside_weights(plan: ConvolutionPlan, work: float, size: int) -> float:
    """`size` is that of an item's weights."""
    *boxes, groups, blocks = plan.grid
    whole, from_memory = size * groups * blocks, 1 / math.prod(boxes)
    if whole > plan.caches.l3 // 2:
        from_memory = 1
    from_l3 = (1 - from_memory) * (whole > plan.caches.l2 // 2)
    traffic = size * (from_memory / _FROM_MEMORY + from_l3 / _FROM_L3)
    return max(work, traffic) + _UNHIDDEN * min(work, traffic)


@lru_cache(1024)
def _needed_share(extent: Extent, rows: int) -> float:
    """Of the taps along an axis. A tile skips those that find only padding."""
    sample = range(0, extent.taps, ceil_div(extent.taps, rows))
    return max(sum(map(extent.inside, sample)), 1) / len(sample) / extent.outputs


def _spread(extents: tuple[Extent, ...]) -> int:
    """How many pixels of x an output has to itself."""
    return math.prod(min(extent.stride, extent.taps) for extent in extents)


def _rows_read(extents: tuple[Extent, ...]) -> int:
    return math.prod(x.taps for x in extents[:-1]) * min(extents[-1].stride, extents[-1].taps)
