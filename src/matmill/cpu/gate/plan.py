"""Plans and encodes a product of a tiny matrix and a large array, for the gate kernel."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from matmill.cpu.gate.kernel import LONGEST, GateJob, GateKernel, Offsets, Picks, shuffles
from matmill.cpu.gemm.plan import Plan
from matmill.cpu.gemm.prices import Work, prices_for
from matmill.cpu.gemm.problem import Factor, Problem, View
from matmill.cpu.runtime.grid import EncodedJob, Grid
from matmill.cpu.runtime.job import threads_for
from matmill.formats.strided import Strided
from matmill.jit.records import pack_words
from matmill.layout.axes import Axis, ceil_div, merge_axes
from matmill.layout.sizes import Dim, largest, smallest
from matmill.targets.complex_dots import complex_dot
from matmill.targets.host import Caches
from matmill.targets.target import MULTIPLY_ADD, Target

#: An axis has strides for these, in this order.
SOURCE, DESTINATION, MATRIX = range(3)
#: With fewer elements for each matrix, the ordinary kernels are as good, and exist already.
FEWEST_ELEMENTS = 4096
#: The vectors of an item: many beside the cost of finding it, and of converting the matrix.
_ITEM = 1024
#: In cycles, for each byte that is read or written in the L2 cache.
_MOVE = 0.2
#: Elements of a matrix. With more than the second, a mixing takes up to twice its estimate.
_TINY, _SMALL = 16, 64


class GatePlan(NamedTuple):
    driver: GateKernel
    #: Their slots and offsets count, and not their strides.
    views: tuple[View, View, View]
    #: The offsets of a tile's vectors in the source and the destination, and the matrix's elements.
    offsets: tuple[list[int], list[int], list[int]]
    #: Those of an item's tiles, in the source and the destination.
    tiles: list[tuple[int, int]]
    #: Items follow each other along `outer`, and then in steps of `block` along `cut`.
    outer: list[Axis]
    cut: Axis
    block: int
    cycles: float
    threads: int


def is_better(gate: GatePlan, plan: Plan) -> bool:
    """Than an ordinary plan, whose estimate is too low for tiny products and narrow rows."""
    elements = len(gate.driver.gathers) * len(gate.driver.scatters)
    problem = plan.at_largest.problem
    (out,) = problem.outputs
    run = problem.rows if abs(out.strides[-2]) < abs(out.strides[-1]) else problem.columns
    is_narrow = 1 < run < plan.target.lanes(out.element)
    if elements <= _TINY and (problem.matrices > 1 or is_narrow):
        return True
    return gate.cycles * (1 if elements <= _SMALL else 2) < plan.cycles


def plan_gate(
    problem: Problem, target: Target, caches: Caches, thread_limit: int
) -> GatePlan | None:
    """`problem` has one product."""
    ((lhs, rhs, depth, sums, _),), (out, *other_outputs) = problem.products, problem.outputs
    if other_outputs or len(problem.expression.terms) > 1:
        return None
    is_short = type(depth) is not Dim and 2 <= depth <= LONGEST
    if not is_short or lhs.layout or rhs.layout or not sums.part.is_float:
        return None
    for large, matrix in ((rhs, lhs), (lhs, rhs)):
        if all(view.element == sums and not view.swapped for view in (large.view, out)):
            strides = zip(large.view.strides, out.strides, matrix.view.strides, strict=True)
            axes = [Axis(*axis) for axis in zip(problem.shape, strides, strict=True) if axis[0] > 1]
            if plan := _plan(axes, depth, large, matrix, out, target, caches, thread_limit):
                return plan
    return None


def _plan(
    axes: list[Axis],
    depth: int,
    large: Factor,
    matrix: Factor,
    out: View,
    target: Target,
    caches: Caches,
    thread_limit: int,
) -> GatePlan | None:
    made = [axis for axis in axes if not axis.strides[SOURCE]]
    stacked = [axis for axis in axes if axis.strides[SOURCE] and axis.strides[MATRIX]]
    others = [axis for axis in axes if axis.strides[SOURCE] and not axis.strides[MATRIX]]
    if type(_items(made)) is Dim or not 2 <= _items(made) <= LONGEST:
        return None
    if largest(_items(others)) * depth < FEWEST_ELEMENTS:
        return None
    free = merge_axes(sorted(others, key=lambda axis: -abs(axis.strides[SOURCE])))
    sums, lanes = out.element, target.lanes(out.element)

    # The lanes take whole axes while they can, and then `step` places of the next.
    across, step = list[Axis](), lanes
    while free[-1].length < step and step % free[-1].length == 0:
        across.insert(0, free.pop())
        step //= across[0].length
    if free[-1].length < step:
        return None
    across.insert(0, free[-1]._replace(length=step))
    columns = _along_k(large, depth)
    read = _vectors(_sums(columns, _offsets(across, SOURCE)), lanes, sums.size)
    written = _vectors(_offsets([*made, *across], DESTINATION), lanes, sums.size)
    if not (read and written):
        return None

    dot = MULTIPLY_ADD[sums.part]
    if sums.is_complex:
        conjugates = matrix.conjugated, large.conjugated
        dot = complex_dot(sums, not matrix.view.element.is_complex, conjugates)
    places = read[1], _inverse(written[1])
    gathers, scatters = (_in_lots(lane_numbers, lanes) for lane_numbers in places)
    access = Strided(matrix.view.element, swapped=matrix.view.swapped)
    driver = GateKernel(target, dot, access, gathers, scatters)
    elements = _sums(_offsets(made, MATRIX), _along_k(matrix, depth))

    tiles, cut, block = _item(free, step, _ITEM // max(depth, _items(made)))
    cycles = _cycles(driver, largest(_items(others) * _items(stacked)) / lanes, caches)
    views, offsets = (large.view, out, matrix.view), (read[0], written[0], elements)
    outer, threads = [*stacked, *free[:cut]], threads_for(cycles, thread_limit)
    return GatePlan(driver, views, offsets, tiles, outer, free[cut], block, cycles, threads)


def _item(free: list[Axis], step: int, wanted: int) -> tuple[list[tuple[int, int]], int, int]:
    """About so many tiles, which axis they take only a part of, and how long that is."""
    tiles, cut = [(0, 0)], len(free)
    while True:
        cut -= 1
        length, (source, destination, _) = smallest(free[cut].length), free[cut].strides
        parts = ceil_div(length, step * ceil_div(wanted, len(tiles)))
        block = min(step * ceil_div(length, step * parts), length)
        # The last tile overlaps the one before it.
        starts = [min(first, block - step) for first in range(0, block, step)]
        tiles = [(i * source + x, i * destination + y) for i in starts for x, y in tiles]
        if block < largest(free[cut].length) or cut == 0 or 2 * len(tiles) > wanted:
            return tiles, cut, block
        step = 1


def _cycles(driver: GateKernel, tiles: float, caches: Caches) -> float:
    rows, columns = len(driver.scatters), len(driver.gathers)
    turning = 2 * (shuffles(driver.gathers) + shuffles(driver.scatters))  # One port shuffles.
    read, written = (tiles * count * driver.target.vector_bytes for count in (columns, rows))
    near = tiles * (rows * columns * driver.dot.cycles + turning) + _MOVE * (read + written)
    far = Work(far_read=read, far_written=written).cycles(prices_for(caches))
    return near + far * (read + written > caches.l2)


def _vectors(offsets: list[int], lanes: int, size: int) -> tuple[list[int], list[int]] | None:
    """If those elements fill whole vectors: where they start, and each element's lane in them."""
    ordered = sorted(set(offsets))
    starts = ordered[::lanes]
    if len(ordered) < len(offsets) or ordered != _sums(starts, range(0, lanes * size, size)):
        return None
    places = {offset: place for place, offset in enumerate(ordered)}
    return starts, [places[offset] for offset in offsets]


def _along_k(factor: Factor, depth: int) -> list[int]:
    run, outer = factor.gather or (depth, ())
    return _offsets([Axis(n, (stride,)) for n, stride in (*outer, (run, factor.depth_stride))], 0)


def _offsets(axes: Sequence[Axis], array: int) -> list[int]:
    steps = ([i * axis.strides[array] for i in range(axis.length)] for axis in axes)
    return list(map(sum, itertools.product(*steps)))


def _sums(outer: Iterable[int], inner: Sequence[int]) -> list[int]:
    return [x + y for x in outer for y in inner]


def _inverse(permutation: list[int]) -> list[int]:
    return sorted(range(len(permutation)), key=permutation.__getitem__)


def _in_lots(numbers: list[int], size: int) -> Picks:
    return tuple(tuple(numbers[i : i + size]) for i in range(0, len(numbers), size))


def _items(axes: Sequence[Axis]) -> int:
    return math.prod(axis.length for axis in axes)


def encode_gate(plan: GatePlan) -> EncodedJob:
    cut, block = plan.cut, plan.block
    grid = Grid([*(axis.length for axis in plan.outer), ceil_div(cut.length, block)])
    grid.counter((*[0] * len(plan.outer), block))
    for array, view in enumerate(plan.views):
        strides = [axis.strides[array] for axis in plan.outer]
        grid.operand(view.slot, view.offset, (*strides, block * cut.strides[array]))
    source_vectors, destination_vectors, elements = map(pack_words, plan.offsets)
    mix = GateJob.pack(
        tiles=len(plan.tiles),
        last_first=cut.length - block,
        strides=Offsets.pack(source=cut.strides[SOURCE], destination=cut.strides[DESTINATION]),
        source_vectors=source_vectors,
        destination_vectors=destination_vectors,
        elements=elements,
    )
    tiles = pack_words([offset for tile in plan.tiles for offset in tile])
    return grid.job(plan.driver, mix + tiles, plan.cycles, plan.threads)
