"""Counts the instructions of a plan's kernels, which do not depend on its blocks."""

import itertools
import math
from collections.abc import Sequence

from matmill.cpu.gemm.kernels.matrix_unit import HEIGHT, WIDTH, abreast
from matmill.cpu.gemm.method import Method, decoding_cycles, widening_cycles
from matmill.cpu.gemm.prices import Work
from matmill.cpu.gemm.problem import Problem, Product
from matmill.cpu.pack.plan import is_turning, packing_cycles
from matmill.formats.panels import Panels
from matmill.layout.axes import CACHE_LINE, ceil_div, round_up
from matmill.targets.target import Target

#: Enough sums to keep two pipelines with a latency of four cycles busy.
_BUSY = 8
#: In bytes. With longer steps along k, an operand is better packed even if it is in the cache.
_SHORT_STEP = 2048


def least_work(
    problem: Problem, methods: Sequence[Method], turned: bool, direct: bool, target: Target
) -> Work:
    """What these methods do with any blocks. It is quicker to count than a `Model`'s."""
    work = Work(items=1, calls=2)
    for product, method in zip(problem.products, methods, strict=True):
        count_dots(work, problem, product, method, True, target)
        for packer, lines in zip(method.packers, problem.shape[-2:], strict=True):
            if is_turning(packer):
                work.turning += packing_cycles(packer, lines, product.depth)
            elif packer:
                work.copying += packing_cycles(packer, lines, product.depth)
    if not direct:
        count_epilogue(work, problem, methods[0], turned, 1, target)
    return work


def tiles_share(problem: Problem, method: Method) -> float:
    """How much of the result is computed."""
    if not problem.is_triangle:
        return 1
    return upper_share(problem.columns, method.tile_rows, method.tile_columns)


def upper_share(length: int, rows: int, columns: int) -> float:
    """The share of a square that lies in pieces of this size which reach its upper triangle."""
    ends = [*range(columns, length, columns), length]
    pairs = itertools.pairwise([0, *ends])
    return sum((b - a) * min(round_up(b, rows), length) for a, b in pairs) / length**2


def count_dots(
    work: Work, problem: Problem, product: Product, method: Method, is_wide: bool, target: Target
) -> tuple[int, int, int]:
    """Count the microkernel's instructions, and give the tiles down, across and along k."""
    m, n, matrices, dot = problem.rows, problem.columns, problem.matrices, method.dot
    depth, lanes = max(product.depth, 1), target.lanes(dot.accumulator)
    passes, chunks = ceil_div(m, method.tile_rows), ceil_div(depth, method.chunk)
    panels = ceil_div(n, method.tile_columns * (method.span if is_wide else 1))
    work.tiles += matrices * passes * panels * chunks
    if method.on_matrix_unit:
        _count_matrix_dots(work, problem, product, method, ceil_div(n, lanes))
        return passes, panels, chunks
    if method.inner:
        vectors, steps = n, chunks * ceil_div(min(method.chunk, depth), lanes * dot.depth)
        work.joins += matrices * m * n * chunks
    else:
        vectors, steps = ceil_div(n, lanes), ceil_div(depth, dot.depth)
        work.sums += matrices * m * vectors * chunks
        if n % lanes and not target.isa.masks_stores:
            work.edges += matrices * m * chunks

    steps *= matrices
    lhs_loads, rhs_loads = steps * m * panels * dot.lhs_parts, steps * vectors * passes
    arithmetic = steps * vectors * m * dot.cycles + rhs_loads * decoding_cycles(method)
    widening = rhs_loads * widening_cycles(method.rhs, dot.rhs, target)
    if method.inner and not method.lhs_packer:
        widening += lhs_loads * widening_cycles(Panels(product.lhs.element, 1), dot.lhs, target)
    busiest = max(arithmetic, lhs_loads + rhs_loads, steps * _BUSY * passes * panels)
    work.dots += busiest
    work.widening += max(arithmetic + widening - busiest, 0)
    work.loads += lhs_loads + rhs_loads
    straddling = target.vector_bytes / CACHE_LINE
    if not (method.rhs_packer or product.rhs.layout):
        work.loose_loads += rhs_loads * straddling * min(method.rhs.element.size / dot.rhs.size, 1)
    if method.inner and not method.lhs_packer:
        work.loose_loads += lhs_loads * straddling
    elif not method.lhs_packer and abs(product.lhs.depth_stride) > product.lhs.element.size:
        work.spaced_loads += 0 if is_lhs_warm(problem, method) else lhs_loads
    return passes, panels, chunks


def is_lhs_warm(problem: Problem, method: Method) -> bool:
    """Whether it is a triangle's, in short steps, and so is still near from packing rhs."""
    step = abs(problem.products[0].lhs.depth_stride)
    return problem.is_triangle and method.rhs_packer is not None and step <= _SHORT_STEP


def _count_matrix_dots(
    work: Work, problem: Problem, product: Product, method: Method, vectors: int
) -> None:
    """Count the instructions of the AMX microkernel."""
    m, matrices, size = problem.rows, problem.matrices, product.depth * method.dot.lhs.size
    steps, passes = matrices * ceil_div(size, WIDTH), ceil_div(m, method.tile_rows)
    parts = ceil_div(vectors, abreast(method.tile_rows))
    work.matrix_dots += steps * ceil_div(m, HEIGHT) * vectors
    work.matrix_loads += steps * (HEIGHT * vectors * passes + m * parts)
    work.loose_rows += steps * m * parts * (not method.lhs_packer)
    work.rests += matrices * passes * parts * (size % WIDTH > 0)
    work.sums += matrices * m * vectors * ceil_div(product.depth, method.chunk)


def count_epilogue(
    work: Work, problem: Problem, method: Method, turned: bool, pieces: int, target: Target
) -> None:
    """Count the epilogue's instructions, if each of its rows comes in so many pieces."""
    rows = problem.matrices * (problem.columns if turned else problem.rows) * pieces
    vectors = rows + math.prod(problem.shape) * 4 / target.vector_bytes
    work.epilogue_rows += rows
    work.epilogue += vectors * (problem.expression.cost + 2)
    work.turning += vectors * 8 * (turned and not method.inner)
