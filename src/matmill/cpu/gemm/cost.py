"""The cost model: the `Work` that a plan does, and how long that takes on so many threads."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from matmill.cpu.gemm.blocking import SHARE, Blocking, distinct_matrices, matrices_in_turn
from matmill.cpu.gemm.instructions import (
    count_dots,
    count_epilogue,
    is_lhs_warm,
    tiles_share,
    upper_share,
)
from matmill.cpu.gemm.method import Method
from matmill.cpu.gemm.prices import Work, prices_for
from matmill.cpu.gemm.problem import Factor, Problem, Product
from matmill.cpu.pack.plan import is_turning, packing_cycles
from matmill.cpu.reduce.plan import selection_cycles
from matmill.layout.axes import CACHE_LINE, ceil_div
from matmill.targets.host import Caches
from matmill.targets.target import Target

#: Starting a job on the workers and waiting for its end.
_JOB = 6_000
#: The share of one more item that the slowest thread adds: cores and their neighbours differ.
_LAG = 0.3
#: Bytes from beyond L2 that arrive during one cycle of arithmetic.
_HIDDEN = 1.0
#: Cycles of arithmetic that hide the start of one run of the result, and one of its seams.
_HIDES_A_RUN, _HIDES_A_SEAM = 60, 8_000
#: An instruction of the matrix unit takes at least so many cycles.
_MATRIX_DOT = 32
#: Rows of an operand that the hardware can prefetch side by side.
_STREAMS = 32
#: Rows that are at most so many bytes apart pass for one stream.
_SHORT_ROW = 8 * CACHE_LINE
#: Addresses that are a multiple of this apart compete for a set of the L1 cache, and of L2.
_WAYS = (4 << 10, 64 << 10)


class _Side(NamedTuple):
    """One factor, as it lies in memory. A *run* is what it has without a gap."""

    lines: int
    depth: int
    matrices: int
    #: Bytes of one element: in memory, and as the microkernel reads it.
    stored: float
    used: float
    #: Whether runs go along k, and from one to the next. Zero if it is all one.
    along_k: bool
    stride: int
    #: Instructions that pack one line, and that statistic it.
    packing: float
    measuring: float
    turns: bool

    @classmethod
    def of(cls, problem: Problem, product: Product, method: Method, side: int) -> "_Side":
        factor: Factor = product.factors[side]
        lines, depth, packer = problem.shape[side - 2], max(product.depth, 1), method.packers[side]
        across, along = abs(factor.view.strides[side - 2]), abs(factor.depth_stride)
        along_k = lines == 1 or (along <= across and depth > 1)
        stored: float = min(along if along_k else across, CACHE_LINE)
        stride = across if along_k else along
        if factor.layout and factor.in_panels:
            stored, stride = factor.layout.line_bytes(depth) / depth, 0
        used = (method.lhs_bytes, method.rhs_bytes)[side] / method.chunk
        packing = packing_cycles(packer, lines, depth) / lines
        measuring = depth / 4 if factor.statistic else 0
        matrices = distinct_matrices(problem, factor)
        described = stored, used, along_k, stride, packing, measuring, is_turning(packer)
        return cls(lines, depth, matrices, *described)

    def reading(self, lines: int, depth: int) -> tuple[float, float]:
        """The bytes and the runs of a whole matrix, if it is read in rectangles of that size."""
        size = self.lines * self.depth * self.stored
        run = (depth if self.along_k else lines) * self.stored
        if self.stride <= run + CACHE_LINE or not run:
            return size, 0
        return size * (1 + CACHE_LINE * 0.75 / run), size / run

    def footprint(self, lines: int, depth: int, level: int) -> float:
        """The room that a rectangle needs in a cache, whose sets it may fill unevenly."""
        runs, length = (lines, depth) if self.along_k else (depth, lines)
        crowding = min(self.stride & -self.stride, _WAYS[level])
        return runs * max(length * self.stored, crowding, min(self.stride, CACHE_LINE))


_Sides = tuple[_Side, _Side]


@dataclass
class Model:
    """Estimates for one problem with its methods, for any blocks."""

    problem: Problem
    methods: Sequence[Method]
    turned: bool
    direct: bool
    target: Target
    caches: Caches

    def __post_init__(self) -> None:
        problem, methods, self.prices = self.problem, self.methods, prices_for(self.caches)
        self.m, self.n, self.matrices = problem.rows, problem.columns, problem.matrices
        self.sides = [
            (_Side.of(problem, p, method, 0), _Side.of(problem, p, method, 1))
            for p, method in zip(problem.products, methods, strict=True)
        ]
        self.element_bytes = sum(x.element.size for x in problem.outputs) * (not problem.reduction)
        self.element_bytes += sum(x.element.size for x in problem.operands if all(x.strides[-2:]))
        inputs = sum(x.matrices * x.lines * x.depth * x.stored for pair in self.sides for x in pair)
        self.bytes = self.matrices * self.m * self.n * self.element_bytes + inputs

    def cycles(self, blocks: Blocking, threads: int) -> tuple[float, float]:
        """The cycles of all threads together, and those until the last has finished."""
        total = square = self.work(blocks, threads).cycles(self.prices)
        if self.problem.is_triangle:
            total = self._of_triangle(square, blocks)
        if threads == 1:
            return total, total
        parts = self.matrices * self._segments(blocks)
        items = parts * ceil_div(self.m, blocks.rows) * ceil_div(self.n, blocks.columns)
        largest = square / parts * min(blocks.rows / self.m, 1) * min(blocks.columns / self.n, 1)
        busiest = min(ceil_div(items, threads) * largest, total / threads + largest)
        return total, busiest + _LAG * largest + _JOB * (1 + blocks.split + sum(blocks.shares))

    def work(self, blocks: Blocking, threads: int = 1) -> Work:
        work = Work()
        rows, columns = min(blocks.rows, self.m), min(blocks.columns, self.n)
        counts = ceil_div(self.m, rows), ceil_div(self.n, columns)
        work.items = self.matrices * counts[0] * counts[1] * self._segments(blocks)
        cold = _missed(self.bytes, self.caches.l2)
        products = zip(self.problem.products, self.methods, self.sides, strict=True)
        for product, method, sides in products:
            is_wide = blocks.sideways and columns >= method.tile_columns * method.span
            tiles = count_dots(work, self.problem, product, method, is_wide, self.target)
            passes, panels, chunks = tiles
            walks = passes * counts[1] if blocks.sideways else panels * counts[0]
            work.calls += self.matrices * chunks * (walks + counts[0] * counts[1])
            work.setups += self.matrices * chunks * walks * method.on_matrix_unit
            self._fetch(work, method, sides, blocks, threads, cold)
            self._reread(work, product, method, sides, blocks)
        self._epilogue(work, blocks, counts, cold)
        arithmetic = work.dots + work.widening + _MATRIX_DOT * work.matrix_dots
        work.awaited = max(0, work.far_read - _HIDDEN * arithmetic)
        work.hurried_runs = max(0, work.written_runs - arithmetic / _HIDES_A_RUN)
        seams = cold * self._seams(blocks, counts, threads)
        work.seams = max(0, seams - arithmetic / _HIDES_A_SEAM)
        return work

    def packings(self, blocks: Blocking, side: int, threads: int) -> float:
        """How often each line of that side is packed, or else read, in a matrix of the result."""
        counts = ceil_div(self.m, blocks.rows), ceil_div(self.n, blocks.columns)
        if blocks.shares[side]:
            return self.sides[0][side].matrices / self.matrices
        if not blocks.holds[side]:
            return counts[1 - side]
        in_turn = matrices_in_turn(self.problem, self.problem.products[0].factors[side])
        own = in_turn if counts[side] == 1 else self.matrices * counts[side]
        return min(counts[1 - side], (own + threads - 1) / (self.matrices * counts[side]))

    def can_share(self, side: int, threads: int) -> bool:
        """Whether it is packed, and takes no more memory than the threads' scratch would."""
        sizes = [pair[side] for pair in self.sides if pair[side].packing]
        is_gathered = any(p.factors[side].gather for p in self.problem.products)
        size = sum(x.matrices * x.lines * x.depth * x.used for x in sizes)
        return 0 < size <= threads * SHARE and not is_gathered

    def _of_triangle(self, square: float, blocks: Blocking) -> float:
        """Arithmetic is saved tile by tile, and all else only block by block."""
        multiplying = Work()
        (product,), (method,) = self.problem.products, self.methods
        count_dots(multiplying, self.problem, product, method, True, self.target)
        arithmetic = multiplying.cycles(self.prices)
        of_tiles = tiles_share(self.problem, method)
        return arithmetic * of_tiles + (square - arithmetic) * upper_share(self.n, *blocks[:2])

    def _segments(self, blocks: Blocking) -> int:
        return ceil_div(self.sides[0][0].depth, self.methods[0].segment) if blocks.split else 1

    def _seams(self, blocks: Blocking, counts: tuple[int, int], threads: int) -> int:
        """How often one thread's part of a row ends, and another's begins."""
        if not (self.direct and blocks.sideways):
            return 0
        abreast = ceil_div(threads, self.matrices * (1 if blocks.downwards else counts[0]))
        return self.matrices * self.m * (min(abreast, counts[1]) - 1)

    def _fetch(
        self, work: Work, method: Method, sides: _Sides, blocks: Blocking, threads: int, cold: float
    ) -> None:
        """What each item does once: it packs its lines, or finds them where they were left."""
        shape = min(blocks.rows, self.m), min(blocks.columns, self.n)
        l1, l2, chunk = self.caches.l1, self.caches.l2, min(method.chunk, sides[0].depth)
        is_lhs_hurried = not blocks.sideways and shape[1] > method.tile_columns
        is_hurried = is_lhs_hurried, blocks.sideways and shape[0] > method.tile_rows
        hurried, beyond = [0.0, 0.0], _missed(self.bytes, self.caches.l3 // 2)
        segments = self._segments(blocks)
        of_item = sum(x.depth * x.used * lines for x, lines in zip(sides, shape, strict=True))
        of_item /= segments
        for number, (side, lines) in enumerate(zip(sides, shape, strict=True)):
            other, before = 1 - number, work.far_read
            visits = ceil_div(sides[other].lines, shape[other])
            is_kept = blocks.downwards == bool(number) or lines == side.lines
            evicted = _missed(of_item, l2) if is_kept else cold
            packings = self.packings(blocks, number, threads)
            first = min(packings, side.matrices / self.matrices)
            # Each thread that meets these lines must get them into its own cache.
            own_blocks = self.matrices * ceil_div(side.lines, lines) * segments
            newcomers = min(visits, max(threads / own_blocks, 1) if is_kept else threads) - 1
            fetches = max((visits - first) * evicted, newcomers)
            # Both sides of a triangle are one array, which the side that is packed first brings in.
            is_second = number == int(bool(sides[0].packing) or not sides[1].packing)
            unseen = 0 if self.problem.is_triangle and is_second else first * cold
            far = self.matrices * (unseen + fetches * (packings - first) / max(visits - first, 1))
            all_lines = self.matrices * side.lines
            # The passes over a panel hide the wait for the next.
            passes = ceil_div(shape[0], method.tile_rows) if number else 1
            hiding = 1 if side.packing else passes
            work.distant += far * side.lines * side.depth * side.stored * beyond / hiding
            work.copying += all_lines * side.measuring * (first if is_kept else packings)
            if not side.packing:
                tile = (method.tile_rows, method.tile_columns)[number]
                tile = max(tile, min(lines, int(2 * CACHE_LINE / max(side.stored, 1))))
                size, runs = side.reading(lines if chunk <= _STREAMS else tile, chunk)
                work.far_read += far * size
                work.crowded += far * size * (not side.along_k and side.footprint(1, chunk, 0) > l1)
                work.read_runs += far * runs * (min(chunk / _STREAMS, 1) if not side.along_k else 1)
                is_unforeseen = chunk > _STREAMS and not side.along_k and side.stride > _SHORT_ROW
                work.distant_runs += far * runs * beyond * is_unforeseen
                hurried[number] = (work.far_read - before) * is_hurried[number]
                continue
            size, runs = side.reading(lines, chunk)
            work.far_packed += far * size
            work.packed_runs += far * runs
            instructions = all_lines * packings * side.packing
            work.turning += instructions * side.turns
            work.copying += instructions * (not side.turns)
            packed = all_lines * side.depth * side.used
            work.near_written += packed * packings * _missed(lines * chunk * side.used, l1)
            if blocks.shares[number]:
                work.far_written += packed * packings
                work.far_read += packed * (1 + fetches)
                # So many threads seldom have one L3.
                work.distant += packed * (2 * packings + fetches * beyond / passes)
            elif blocks.holds[number]:
                work.far_written += packed * packings * evicted
                work.far_read += packed * visits * evicted
            else:
                of_chunk = of_item * segments * chunk / side.depth
                work.far_written += packed * packings * _missed(of_chunk, l2)
            hurried[number] = (work.far_read - before) * is_hurried[number]
        work.lhs_at_once += hurried[0]
        work.distant += hurried[0] * beyond
        work.at_once += hurried[1]

    def _reread(
        self, work: Work, product: Product, method: Method, sides: _Sides, blocks: Blocking
    ) -> None:
        """Count the bytes that tiles read again: one side stays while the other passes."""
        shape = min(blocks.rows, self.m), min(blocks.columns, self.n)
        depth, tile = sides[0].depth, (method.tile_rows, method.tile_columns)
        chunk, stays = min(method.chunk, depth), int(not blocks.sideways)

        def room(number: int, lines: int, level: int) -> float:
            side, lines = sides[number], min(lines, shape[number])
            packed = lines * chunk * side.used
            return packed if side.packing else side.footprint(lines, chunk, level)

        def reread(number: int) -> float:
            side, other = sides[number], 1 - number
            times = ceil_div(sides[other].lines, tile[other])
            times -= ceil_div(sides[other].lines, shape[other]) * (not side.packing)
            is_scattered = not (side.packing or side.along_k) and side.stride > CACHE_LINE
            used = max(side.used, CACHE_LINE / tile[number] * is_scattered)
            return self.matrices * times * side.lines * depth * used

        passes, l1, l2 = 1 - stays, self.caches.l1, self.caches.l2
        staying, passing = reread(stays), reread(passes)
        kept = [room(stays, tile[stays], level) for level in range(2)]
        moving = [room(passes, shape[passes], level) for level in range(2)]
        near = [0.0, 0.0]
        near[stays] = staying * _missed(kept[0] + room(passes, tile[passes], 0), l1)
        near[passes] = passing * _missed(kept[0] + moving[0], l1)
        is_strided = [not (x.packing or x.along_k) and x.stride > 4 * CACHE_LINE for x in sides]
        is_strided[0] &= not is_lhs_warm(self.problem, method)
        work.near_lhs += near[0]
        work.near_rhs += near[1]
        work.near_strided += sum(map(operator.mul, near, is_strided))
        work.far_read += staying * _missed(kept[1], l2) + passing * _missed(kept[1] + moving[1], l2)

        trips = ceil_div(depth, chunk) - self.direct
        size = product.accumulator.size
        crowd = shape[0] * shape[1] * size + moving[1] + room(stays, shape[stays], 1)
        summed = self.matrices * self.m * self.n * size * trips
        work.near_written += summed * _missed(crowd, l1)
        work.far_written += summed * _missed(crowd, l2)

    def _epilogue(self, work: Work, blocks: Blocking, counts: tuple[int, int], cold: float) -> None:
        problem, method = self.problem, self.methods[0]
        elements = self.matrices * self.m * self.n
        lines, pieces = (self.n, counts[0]) if self.turned else (self.m, counts[1])
        if self.direct and not blocks.sideways:
            pieces = ceil_div(self.n, method.tile_columns)
        work.far_written += cold * elements * self.element_bytes
        work.written_runs += cold * self.matrices * lines * (pieces - 1)
        if self.direct and not blocks.split:
            is_rounded = problem.outputs[0].element != method.dot.accumulator
            work.epilogue += is_rounded * elements * 4 / self.target.vector_bytes
            return
        count_epilogue(work, problem, method, self.turned, counts[not self.turned], self.target)
        if problem.reduction and problem.reduction.kind == "best":
            length = self.m * self.n // lines
            per_line = selection_cycles(problem.reduction.size, length)
            work.epilogue += self.matrices * lines * per_line
        if blocks.split:
            work.far_packed += 2 * self._segments(blocks) * elements * method.dot.accumulator.size


def _missed(footprint: float, cache: int) -> float:
    """The share of a working set that has left the cache when it is needed again."""
    share = footprint / cache - 0.5
    return 0 if share < 0 else 1 if share > 1 else share
