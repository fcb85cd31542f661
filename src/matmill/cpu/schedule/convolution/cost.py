"""About how many cycles a convolution's plan takes. The prices were measured on Zen 3."""

import math
from functools import lru_cache
from typing import NamedTuple

from matmill.cpu.abi.convolution import COLUMNS, LOOP, ROWS
from matmill.cpu.schedule.convolution.plan import ConvolutionPlan
from matmill.cpu.schedule.method import widening_cycles
from matmill.layout.axes import CACHE_LINE, ceil_div, round_up
from matmill.layout.extent import Extent

#: For an item, for a call of a kernel, and for each row or run that a kernel starts.
_ITEM, _CALL, _ROW = 250, 25, 6
#: For a vector that is copied, one that is transposed, and for each lane of one that is gathered.
_COPIED, _TRANSPOSED, _GATHERED = 1.5, 5, 1.5
#: For an entry of the table, for testing a tap against the padding, and for starting a tile.
_ENTRY, _TEST, _TILE = 5, 9, 25
#: For a vector at one of Winograd's points, on its way there or back.
_TRANSFORMED = 3
#: For starting a run in an array that is larger than L2, before the hardware prefetches it.
_FAR_RUN = 40
#: For a value that has a cache line to itself, if L1 holds that, and if not even L2 does.
_NEAR_VALUE, _FAR_VALUE, _FARTHEST = 2, 8, 1024
#: Bytes in a cycle from L3, and from memory. A model's weights are there when a layer starts.
_FROM_L3, _FROM_MEMORY = 20, 7
#: The share of the weights' time on their way that arithmetic does not hide.
_UNHIDDEN = 0.25
#: A multiply-add's latency. Two start in a cycle, and so do two loads.
_LATENCY = 4
#: Loads that are not aligned cross a cache line, some of the time.
_UNALIGNED = 1.75
#: The taps along an axis that are looked at, to tell how many lie in the padding.
_SAMPLE = 16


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
    forms = {"planes": _planes, "rows": _rows, "depthwise": _depthwise, "winograd": _winograd}
    item, input = forms.get(plan.form, _patches)(plan)
    item, input = _ITEM + item + _finish(plan), input + _staging(plan)
    return Cycles(item + input, 0) if plan.form == "depthwise" else Cycles(item, input)


def _patches(plan: ConvolutionPlan) -> Cycles:
    problem, method, (rows, vectors) = plan.problem, plan.problem.method, plan.tile_shape
    tiles, panels = ceil_div(plan.pixels, rows), ceil_div(plan.block_columns, method.layout.width)
    # A tile skips a tap only if all of its pixels do. Few boxes have a border, or few of its tiles.
    share = math.prod(map(_needed_share, problem.extents))
    taps = problem.taps * (share + (1 - share) * min(2 / tiles + (share < 1 / 2) / 4, 1))
    inside = math.prod(map(_inside_share, problem.extents))
    runs = inside * problem.taps / plan.joined_taps + (1 - inside) * taps
    widening = vectors * widening_cycles(method.layout, method.dot.rhs, plan.target) / 2
    step = _step(rows, vectors, method.dot.cycles) + widening
    tile = taps * method.channels / method.dot.depth * step + runs * _ROW
    chunks = ceil_div(problem.taps, plan.chunk)
    work = tiles * panels * (tile + chunks * _TILE)
    # What a box reads of x goes through the dot once for each panel.
    read = plan.pixels * plan.channels * method.dot.lhs.size * _spread(problem.extents)
    work += _spilt(plan, read) * panels
    weights = method.layout.matrix_bytes(plan.block_columns, problem.taps * method.channels)
    table = tiles * (_TILE + runs * _ENTRY + (1 - inside) * problem.taps * _TEST) + plan.pixels
    table += 3 * _CALL * math.prod(plan.blocks[:-1]) / plan.grid[-2]
    if chunks > 1:
        return Cycles(_beside_weights(plan, work, weights) + table, 0)
    shares = math.prod(plan.grid[-2:]) if plan.window else 1
    return Cycles(_beside_weights(plan, work, weights), table / shares)


def _depthwise(plan: ConvolutionPlan) -> Cycles:
    (pixels, _), (taps, stride) = plan.tile_shape, plan.strip
    rows, strips = math.prod(plan.blocks[:-1]), plan.problem.taps // taps
    tiles = ceil_div(plan.blocks[-1], pixels) * ceil_div(plan.block_columns, plan.lanes)
    values = (pixels - 1) * stride + taps
    loads = taps + values * (1 if plan.window else _UNALIGNED)
    strip = max(pixels * taps / 2, loads / 2, taps * _LATENCY) + values / 2 + 2
    needed = strips * math.prod(map(_needed_share, plan.problem.extents[:-1]))
    return Cycles(rows * (tiles * (needed * strip + _ROW + pixels) + _CALL + strips * _ENTRY), 0)


def _rows(plan: ConvolutionPlan) -> Cycles:
    (*images, height, width), (*_, down, across) = plan.blocks, plan.problem.extents
    slides = plan.block_columns * math.prod(images) * ceil_div(width, plan.lanes)
    loads = min(down.stride, down.taps) * round_up(across.taps, across.stride) * _UNALIGNED
    turn = plan.problem.taps / 2 + loads / 2 * across.stride
    turns = height + ceil_div(down.taps, down.stride) - 1
    return Cycles(slides * (turns * turn + 2 * _CALL + plan.problem.taps), 0)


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
    problem, method, (rows, vectors) = plan.problem, plan.problem.method, plan.tile_shape
    size = sum((n - 1) * pitch for n, pitch in zip(plan.blocks, plan.plane_pitches, strict=True))
    tiles = (1 + size // (vectors * plan.target.vector_bytes)) * ceil_div(plan.block_columns, rows)
    step = max(_step(rows, vectors, method.dot.cycles), (rows + vectors * _UNALIGNED) / 2) + 1 / 2
    depth = problem.taps * method.channels
    # A tile's part of the planes is read again for each of its rows of channels.
    if method.channels * (vectors + 2) * _rows_read(problem.extents) * plan.target.vector_bytes > (
        plan.caches.l1 // 2
    ):
        step += vectors / 2
    window = (plan.window.nbytes if plan.window else size) * method.channels
    clearing = window / plan.target.vector_bytes / method.groups * bool(plan.window)
    sums = size * plan.block_columns
    work = tiles * (depth * step + _TILE) + _spilt(plan, window) + _spilt(plan, sums)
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
        if plan.form in ("planes", "rows"):
            return plan.channels * 4 * _FAR_RUN * is_far
        if plan.channels == problem.method.groups * problem.method.channels:
            return 0
        pixels = plan.pixels * _spread(problem.extents)  # Each is a run of its own.
        return pixels * _gathered(plan, x.strides[-2], pixels) / lanes * (1 + 2 * is_far)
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
        vector = _COPIED * plan.thinning or _gathered(plan, step, rows * width)
        return plan.channels * (
            _CALL + rows * (_ROW + ceil_div(width, lanes) * vector) + runs * _FAR_RUN * is_far
        )
    vectors = ceil_div(plan.channels, lanes)
    if x.strides[-1] == x.element.size:
        return rows * (_CALL + width * (_ROW + vectors * _COPIED))
    vector = (
        _TRANSPOSED + _COPIED * (step > size)
        if step in (size, 2 * size)
        else _gathered(plan, step, width)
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
        vector += _COPIED / 2 if is_dense else _gathered(plan, x.strides[axis], calls * columns)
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


def _gathered(plan: ConvolutionPlan, step: int, values: int) -> float:
    """For a vector, out of so many values a step apart. The next item has their neighbours."""
    if abs(step) < CACHE_LINE:
        return _GATHERED * plan.lanes
    # Pages and the sets of a cache run out about as soon as if they took all the room between.
    span = values * min(abs(step), _FARTHEST)
    return plan.lanes * (
        _NEAR_VALUE + (_FAR_VALUE - _NEAR_VALUE) * min(span / plan.caches.l2 / 2, 1)
    )


def _step(rows: float, vectors: int, cycles: float = 1) -> float:
    """One k of a tile. A tile with few sums to spare stalls now and then."""
    return max(rows * vectors * cycles / 2, (rows + vectors) / 2, _LATENCY) + 2 / rows / vectors


def _spilt(plan: ConvolutionPlan, size: float) -> float:
    """For passing once over something that shares L2 with all else."""
    beyond_l2 = min(max(2 * size / plan.caches.l2 - 0.5, 0), 1)
    return size / _FROM_L3 * (beyond_l2 / 2 + min(size / plan.caches.l2 / 4, 1))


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
def _needed_share(extent: Extent) -> float:
    """Of the taps along an axis, those that do not lie in the padding."""
    sample = range(0, extent.taps, ceil_div(extent.taps, _SAMPLE))
    return max(sum(map(extent.inside, sample)), 1) / len(sample) / extent.outputs


def _inside_share(extent: Extent) -> float:
    """Of the outputs, those with no tap in the padding."""
    return (
        max(extent.inside(0) + extent.inside(extent.taps - 1) - extent.outputs, 0) / extent.outputs
    )


def _spread(extents: tuple[Extent, ...]) -> int:
    """How many pixels of x an output has to itself."""
    return math.prod(min(extent.stride, extent.taps) for extent in extents)


def _rows_read(extents: tuple[Extent, ...]) -> int:
    return math.prod(x.taps for x in extents[:-1]) * min(extents[-1].stride, extents[-1].taps)
