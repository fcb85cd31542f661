"""Which microkernels a plan needs, and how they prefetch."""

import math
from collections.abc import Callable

from matmill.cpu.gemm.kernels import matrix_unit
from matmill.cpu.gemm.kernels.blocks import BlockKernel
from matmill.cpu.gemm.kernels.inner import InnerKernel
from matmill.cpu.gemm.kernels.outer import OuterKernel
from matmill.cpu.gemm.kernels.outliers import AddOutliers
from matmill.cpu.gemm.kernels.saturation_safe import SafeKernel, SafePacker
from matmill.cpu.gemm.method import MEMORY_STREAMS, Method, reads_one_stream
from matmill.cpu.gemm.plan import Plan
from matmill.formats.blocks import Blocks
from matmill.formats.panels import Panels
from matmill.jit.compiler import Kernel
from matmill.layout.axes import CACHE_LINE, ceil_div
from matmill.layout.sizes import Dim, bounds_of, largest, smallest, tabulated

# Less rhs than this is in the L2 cache already.
WORTH_PREFETCHING = 256 << 10
#: The stores of fewer rows wait in the processor's queue, where they hold up nothing.
_ROWS_WORTH_CLAIMING = 4
_WORTH_WARMING = 512 << 10
_STREAM_AHEAD = 4 * CACHE_LINE
#: Far enough for memory, and near enough to stay in L1.
_PREPACKED_AHEAD = 4096
_BLOCKS_AHEAD = 1024
_ONE_STREAM_AHEAD = 8192
#: With the last, a tile asks for one or two cache lines of each block.
_SHARERS = (1, 2, 5)
_SHORTEST_VECTOR = 16


def microkernels_of(plan: Plan, number: int) -> list[Kernel]:
    """Every microkernel that one of the plan's products may need."""
    found: list[Kernel] = []

    def collect(kernel: Kernel) -> int:
        found.append(kernel)
        return len(found)

    kernel_table(plan, number, collect)
    return found


def kernel_table(plan: Plan, number: int, address_of: Callable[[Kernel], int]) -> list[int]:
    """The driver's table, with zero for kernels that are not needed.

    Where a tile's shape is symbolic, so is its entry, and each possible shape gets a kernel.
    """
    if plan.phase == "total":
        return []
    method, m, n = plan.methods[number], plan.problem.rows, plan.problem.columns
    lanes, width = plan.target.lanes(method.dot.accumulator), method.tile_columns

    def entry(rows: int, columns: int) -> int:
        # A masked last vector serves any number of its lanes. Lanes along k cannot be masked so.
        is_masked = type(columns) is Dim and not method.inner
        unit, most = lanes if is_masked else 1, bounds_of(columns)[1]

        def address(height: int, units: int) -> int:
            shape = height, min(units * unit, most)
            kernel = all(shape) and _kernel(plan, number, *shape, is_masked)
            return address_of(kernel) if kernel else 0

        return tabulated(address, rows, ceil_div(columns, unit))

    heights = (method.tile_rows, m % method.tile_rows)
    widths = (width if largest(n) >= width else 0, n % width)
    shapes = [(rows, columns) for rows in heights for columns in widths]
    if plan.blocks.sideways and method.span > 1 and largest(n) >= method.span * width:
        shapes.append((m, method.span * width))
    return [entry(*shape) for shape in shapes]


def lookahead(plan: Plan, number: int) -> int:
    """How many bytes ahead of its reads a kernel prefetches. Zero: in the next panel."""
    method, rhs = plan.methods[number], plan.problem.products[number].rhs
    if method.is_one_stream:
        return _ONE_STREAM_AHEAD
    if isinstance(method.rhs, Blocks):
        is_next = _reads_once_and_quickly(plan, number) or _sharers(plan, number) > 1
        return 0 if is_next else _BLOCKS_AHEAD
    if method.streams:
        return max(_STREAM_AHEAD, 2 * method.span * method.tile_columns * method.rhs.element.size)
    if not rhs.layout and not method.rhs_packer:
        return 16 * rhs.depth_stride
    if _reads_once_and_quickly(plan, number):
        return _PREPACKED_AHEAD
    return 0


def looks_below(plan: Plan, number: int) -> bool:
    """Whether a row of tiles prefetches the lhs of the next, whose first tile would wait."""
    product, method = plan.problem.products[number], plan.methods[number]
    size = product.lhs.view.element.size
    is_in_place = not (method.lhs_packer or method.inner) and product.lhs.depth_stride == size
    is_large = plan.problem.rows * product.depth * size > plan.caches.l2
    is_far = is_large and not plan.caches.is_l3_quick
    is_sideways = plan.blocks.sideways and _passes(plan, number) > 1
    return is_in_place and is_far and is_sideways and not _prefetches(plan, number)


def warms(plan: Plan, number: int) -> bool:
    """Whether the kernel writes far away, and in more runs than the hardware would prefetch."""
    problem, product = plan.problem, plan.problem.products[number]
    if plan.epilogue is None and plan.phase == "whole":
        written = math.prod(problem.shape)
    else:
        written = plan.blocks.rows * plan.blocks.columns
    is_wide = problem.columns > plan.methods[number].tile_columns
    is_far = written * product.accumulator.size > _WORTH_WARMING and not plan.caches.is_l3_quick
    return is_wide and is_far


def claimed_output(plan: Plan) -> int | None:
    """The output whose cache lines a tile asks to own while it is summed, if any.

    In a network, another core has often read that memory last. A store then waits for its answer.
    """
    problem = plan.problem
    is_worth_it = plan.is_layer and problem.rows >= _ROWS_WORTH_CLAIMING
    if not is_worth_it or plan.phase != "whole" or any(problem.reduced_outputs):
        return None
    dense = [n for n, x in enumerate(problem.outputs) if x.strides[-1] == x.element.size]
    return dense[0] if dense else None


def _kernel(real: Plan, number: int, rows: int, columns: int, is_masked: bool) -> Kernel:
    plan = real.at_largest
    product, method = plan.problem.products[number], plan.methods[number]
    lhs = method.dot.lhs if method.lhs_packer else product.lhs.view.element
    if method.inner:
        pairs = zip(product.factors, method.packers, strict=True)
        flips = [factor.flips and not packer for factor, packer in pairs]
        return InnerKernel(plan.target, method.dot, lhs, method.rhs.element, rows, columns, *flips)

    lanes = plan.target.lanes(product.accumulator)
    vectors, is_whole = ceil_div(columns, lanes), columns % lanes == 0 and not is_masked
    if isinstance(method.rhs, Blocks):
        level = _level_for_blocks(plan, number, method.rhs, columns)
        shape, sharers = (rows, vectors, is_whole), _sharers(plan, number)
        return BlockKernel(plan.target, method.dot, method.rhs, *shape, level, sharers)

    if method.on_matrix_unit:
        lines = ceil_div(matrix_unit.HEIGHT, _passes(plan, number)) * _prefetches(plan, number)
        return matrix_unit.AmxKernel(plan.target, method.dot, rows, vectors, is_whole, lines)

    plain = not (method.rhs_packer or product.rhs.layout)
    halvings = _halvings(method, lanes, columns)
    lanes >>= halvings
    outer = OuterKernel(
        plan.target,
        method.dot,
        method.rhs._replace(width=0),  # Kernels take the stride at run time.
        rows,
        vectors,
        edge="whole" if columns % lanes == 0 and not is_masked else "cut" if plain else "padded",
        dense_lhs=bool(method.lhs_packer) or product.lhs.depth_stride == lhs.size,
        panels=ceil_div(columns, method.tile_columns),
        adjacent_rows=not method.lhs_packer and product.lhs.view.strides[-2] == lhs.size,
        halvings=halvings,
    )
    result = plan.problem.outputs[0].element
    if plan.epilogue is None and plan.phase == "whole" and result != product.accumulator:
        outer = outer._replace(rounded_to=result)
    passes = 1 if plain else _passes(plan, number)
    if _prefetches(plan, number):  # The passes over a panel share the prefetching of the next.
        steps = outer.turn if passes > 1 else 1
        fewest = max(passes * smallest(real.problem.rows) // plan.problem.rows, min(passes, 2))
        lines = ceil_div(steps * columns * method.rhs.step_bytes, fewest * CACHE_LINE)
        level = 1 if plan.caches.is_l3_quick else 2
        outer = outer._replace(prefetches=lines, each_step=passes == 1, level=level)
    elif looks_below(plan, number):
        outer = outer._replace(prefetches=1, each_step=False)
    return SafeKernel(outer) if isinstance(method.lhs_packer, SafePacker) else outer


def _halvings(method: Method, lanes: int, columns: int) -> int:
    """A vector that is mostly masked still straddles cache lines. Only FMAs come in all widths."""
    if method.dot.depth > 1 or not method.dot.accumulator.is_float or method.rhs.step_depth > 1:
        return 0
    fewest = max(columns, _SHORTEST_VECTOR // method.dot.accumulator.size)
    return max(lanes // fewest, 1).bit_length() - 1


def _prefetches(plan: Plan, number: int) -> bool:
    product, method, blocks = plan.problem.products[number], plan.methods[number], plan.blocks
    is_small = product.depth * plan.problem.columns * method.rhs.element.size <= WORTH_PREFETCHING
    if is_small and not (plan.is_layer and product.rhs.layout):
        return False
    if not (method.rhs_packer or product.rhs.layout):  # A single panel is one run.
        return not plan.caches.is_l3_quick or plan.problem.columns > method.tile_columns
    if method.rhs_packer and not (blocks.holds[1] or blocks.shares[1]):
        return False
    if method.is_one_stream:
        return True
    # One or two rows read as fast as the caches deliver, and prefetches only get in their way.
    # Sideways, only the first pass would gain.
    return plan.problem.rows > 2 and not (blocks.sideways and _passes(plan, number) > 1)


def _level_for_blocks(plan: Plan, number: int, format: Blocks, columns: int) -> int:
    """The cache into which a tile of so many columns prefetches. Zero: none."""
    if format.in_bytes:  # They have just been packed.
        return 0
    if _sharers(plan, number) > 1:
        return 2
    if not _reads_once_and_quickly(plan, number) or reads_one_stream(plan.caches):
        return 1
    # Given a few streams, the hardware is faster by itself. Decoding holds back its lead.
    enough = MEMORY_STREAMS // 2 if format.bits == 8 else MEMORY_STREAMS
    return 0 if columns >= enough * format.width else 2


def _sharers(plan: Plan, number: int) -> int:
    """How many tiles share the prefetching of the next panel of blocks, at least.

    Else the first would wait for all of it. Few values are given, since each needs its own kernels.
    """
    if plan.blocks.sideways or plan.methods[number].rhs_packer:
        return 1
    return max(count for count in _SHARERS if count <= _passes(plan, number))


def _reads_once_and_quickly(plan: Plan, number: int) -> bool:
    """Whether prepacked weights may arrive so fast that a detour through L2 would slow them."""
    is_prepacked = plan.problem.products[number].rhs.layout and not plan.methods[number].rhs_packer
    return bool(is_prepacked) and plan.caches.is_l3_quick and _passes(plan, number) == 1


def _passes(plan: Plan, number: int) -> int:
    """How many tiles of a block read each panel."""
    return ceil_div(min(plan.blocks.rows, plan.problem.rows), plan.methods[number].tile_rows)


def outlier_kernel(plan: Plan, number: int) -> AddOutliers | None:
    """The kernel that adds outliers, if the product's lhs is rounded to int8 row by row."""
    lhs, rhs = plan.problem.products[number].factors
    assert not rhs.quantizes  # A prepacked operand is always on the right.
    if not (lhs.statistic and lhs.statistic.outliers):
        return None
    assert isinstance(rhs.layout, Panels)
    return AddOutliers(plan.target, rhs.layout, not (plan.turned and plan.methods[number].inner))
