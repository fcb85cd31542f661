"""Which dot kernels a plan needs, and how they prefetch."""

from matmill.cpu.kernels.block_dot import BlockDot
from matmill.cpu.kernels.inner import InnerDot
from matmill.cpu.kernels.outer import OuterDot
from matmill.cpu.kernels.tamed import Tame, TamedDot
from matmill.cpu.schedule.product import Plan
from matmill.formats.blocks import Blocks
from matmill.jit.compiler import Kernel
from matmill.layout.axes import CACHE_LINE, ceil_div

# Less rhs than this is in the L2 cache already.
_WORTH_PREFETCHING = 256 << 10
_STREAM_AHEAD = 4 * CACHE_LINE


def dot_kernels(plan: Plan, number: int) -> list[Kernel | None]:
    """The driver's table of dot kernels, with None for those that are not needed."""
    method, m, n = plan.methods[number], plan.problem.rows, plan.problem.columns
    heights = (method.tile_rows, m % method.tile_rows)
    widths = (method.tile_columns if n >= method.tile_columns else 0, n % method.tile_columns)
    shapes = [(rows, columns) for rows in heights for columns in widths]
    wide = method.span * method.tile_columns
    shapes.append((m, wide if plan.blocks.sideways and method.span > 1 and n >= wide else 0))
    return [_kernel(plan, number, *shape) if all(shape) else None for shape in shapes]


def lookahead(plan: Plan, number: int) -> int:
    """How many bytes ahead of its reads a kernel prefetches. Zero: in the next panel."""
    method, rhs = plan.methods[number], plan.problem.products[number].rhs
    if method.streams:
        return max(_STREAM_AHEAD, 2 * method.span * method.tile_columns * method.rhs.element.size)
    if not rhs.layout and not method.stage_rhs:
        return 16 * rhs.depth_stride
    return 0


def _kernel(plan: Plan, number: int, rows: int, columns: int) -> Kernel:
    product, method = plan.problem.products[number], plan.methods[number]
    lhs = method.dot.lhs if method.stage_lhs else product.lhs.view.element
    if method.inner:
        return InnerDot(plan.target, method.dot, lhs, method.rhs.element, rows, columns)

    lanes = plan.target.lanes(product.accumulator)
    vectors = ceil_div(columns, lanes)
    if isinstance(method.rhs, Blocks):
        return BlockDot(plan.target, method.dot, method.rhs, rows, vectors, columns % lanes == 0)

    plain = not (method.stage_rhs or product.rhs.layout)
    prefetches = 0
    if product.depth * plan.problem.columns * method.rhs.element.size > _WORTH_PREFETCHING:
        lines = ceil_div(columns * method.rhs.step_bytes, CACHE_LINE)
        prefetches = lines if plain else ceil_div(lines, _passes(plan, number))
    # One or two rows read as fast as the caches deliver, and prefetches only get in their way.
    if (method.stage_rhs and not plan.blocks.holds_rhs) or (plan.problem.rows <= 2 and not plain):
        prefetches = 0
    outer = OuterDot(
        plan.target,
        method.dot,
        method.rhs._replace(width=0),  # Kernels take the stride at run time.
        rows,
        vectors,
        edge="whole" if columns % lanes == 0 else "cut" if plain else "padded",
        dense_lhs=bool(method.stage_lhs) or product.lhs.depth_stride == lhs.size,
        prefetches=prefetches,
        panels=ceil_div(columns, method.tile_columns),
    )
    return TamedDot(outer) if isinstance(method.stage_lhs, Tame) else outer


def _passes(plan: Plan, number: int) -> int:
    """How many tiles of a block read each panel."""
    return ceil_div(min(plan.blocks.rows, plan.problem.rows), plan.methods[number].tile_rows)
