"""How one product is multiplied: the kernel's form and tile, what is staged, and how k is cut.

For a packed rhs, the instruction, the form and the cuts of k depend on that operand alone. That is
all there is to the promise of the same bits.
"""

from typing import NamedTuple

from matmill.formats.panels import Panels
from matmill.formats.strided import Strided
from matmill.kernels.stage import Stage
from matmill.layout.axes import ceil_div, round_up
from matmill.plan.problem import Factor, Product
from matmill.targets.host import Caches
from matmill.targets.target import Dot, Target

#: More rows than this would run out of registers for their addresses.
_MAX_TILE_ROWS = 8
#: Bytes of one lhs row in a chunk. A constant, since the bits must not depend on the machine.
_PACKED_CHUNK = 4096
_INNER_CHUNK = 16384
#: Up to this many rows, a plain rhs is used too little to pay for a copy.
_FEW_ROWS = 40
#: Rows of such an rhs that are read side by side, each a stream for the hardware to prefetch.
_STREAMS = 32
#: Enough sums to keep two pipelines with a latency of four cycles busy.
_FEW_SUMS = 8
#: A result with at most this many lines a side has too few blocks for the threads, so k is split.
SMALL_SIDE = 256
_SHORTEST_SEGMENT = 4096
_MOST_SEGMENTS = 16


class Method(NamedTuple):
    dot: Dot
    #: Whether lanes run along k, or else across the columns.
    inner: bool
    tile_rows: int
    #: The layout in which the dot kernel finds rhs, and the columns of a tile.
    rhs: Panels
    tile_columns: int
    stage_lhs: Stage | None
    stage_rhs: Stage | None
    chunk: int
    segment: int
    #: An estimate for one matrix, at one vector instruction a cycle.
    cycles: float
    #: Whether rhs is read once, straight from a large array.
    streams: bool = False
    #: How many panels a tile covers where there are that many.
    span: int = 1


def choose_method(product: Product, m: int, n: int, target: Target, caches: Caches) -> Method:
    lhs, rhs = product.lhs.view.element, product.rhs.view.element
    dot = target.dot(lhs, rhs, product.accumulator)
    if product.narrowed and target.dot(product.narrowed, rhs, product.accumulator).depth > 1:
        dot = target.dot(product.narrowed, rhs, product.accumulator)
    if product.rhs.in_panels:
        return _outer(product, m, n, dot, target, caches)
    inner = _inner(product, m, n, dot, target)
    if product.rhs.panels:
        return inner
    return min(_outer(product, m, n, dot, target, caches), inner, key=lambda method: method.cycles)


def _outer(product: Product, m: int, n: int, dot: Dot, target: Target, caches: Caches) -> Method:
    lhs, rhs, k = product.lhs, product.rhs, product.depth
    lanes = target.lanes(dot.accumulator)
    vectors = ceil_div(n, lanes)
    staged = Panels(dot.rhs, lanes * target.panel_vectors, dot.depth)
    small_rhs = k * n * rhs.view.element.size <= 2 * caches.l1

    if rhs.panels:
        pairs_of_halves = rhs.panels.group == 2 * dot.depth and dot.rhs.size == 4
        fits = rhs.panels.width == staged.width and (
            rhs.panels.group == dot.depth or pairs_of_halves
        )
        layout, in_place = (rhs.panels, True) if fits else (staged, False)
    else:
        staged = staged._replace(width=lanes * _even_share(vectors, target.panel_vectors))
        dense = not rhs.view.swapped and (n == 1 or rhs.view.strides[-1] == rhs.view.element.size)
        edge_is_cheap = n % lanes == 0 or m <= 4 or target.isa.masks_loads(rhs.view.element.bits)
        like_a_panel = small_rhs or abs(rhs.depth_stride) <= staged.width * dot.rhs.size
        reused = m > _FEW_ROWS and not (like_a_panel and rhs.view.element == dot.rhs)
        in_place = dense and dot.depth == 1 and edge_is_cheap and not reused
        layout = staged._replace(element=rhs.view.element) if in_place else staged

    across = min(vectors, layout.width // lanes)
    most_rows = min(_MAX_TILE_ROWS, (target.registers - across - 1) // across)
    adjacent = lhs.depth_stride == lhs.view.element.size
    little_used = n <= layout.width or m * k * dot.lhs.size <= 2 * caches.l1
    lhs_in_place = (
        not (lhs.in_panels or lhs.view.swapped)
        and lhs.view.element == dot.lhs
        and k % layout.group == 0
        and (
            adjacent or (dot.depth == 1 and little_used and k * abs(lhs.depth_stride) <= caches.l2)
        )
    )
    rows_layout = Panels(dot.lhs, 1)
    stage_lhs = None if lhs_in_place else plan_stage(lhs, lhs.view.strides[-2], rows_layout, target)
    stage_rhs = None if in_place else plan_stage(rhs, rhs.view.strides[-1], layout, target)

    streams = in_place and not rhs.panels and not small_rhs and n > 2 * layout.width
    if rhs.panels:
        longest = _PACKED_CHUNK // dot.lhs.size
    elif streams:
        longest = _STREAMS
    else:  # A tile's rows of lhs stay in L1 while a panel passes through it.
        longest = caches.l1 // 2 // (most_rows * dot.lhs.size)
        if stage_rhs and m <= SMALL_SIDE:
            longest //= 4
    chunk, segment = _cut(k, longest, n if rhs.panels else max(m, n))

    # A narrow tile loads about as much as it multiplies, and a short one waits for its own sums.
    per_step = max(m * vectors * (1 + 0.2 / across**2), 4 * ceil_div(vectors, across))
    cycles = per_step * ceil_div(k, dot.depth) + 2 * m * vectors
    cycles += staging_cycles(stage_lhs, m, k) + staging_cycles(stage_rhs, n, k)
    return Method(
        dot,
        inner=False,
        tile_rows=_even_share(m, most_rows),
        rhs=layout,
        tile_columns=layout.width,
        stage_lhs=stage_lhs,
        stage_rhs=stage_rhs,
        chunk=chunk,
        segment=segment,
        cycles=cycles,
        streams=streams,
        span=max(1, _FEW_SUMS // (m * across)) if rhs.panels and in_place else 1,
    )


def _inner(product: Product, m: int, n: int, dot: Dot, target: Target) -> Method:
    k, stages = product.depth, []
    for factor, axis, wanted in ((product.lhs, -2, dot.lhs), (product.rhs, -1, dot.rhs)):
        view = factor.view
        dense = not (factor.in_panels or view.swapped) and factor.depth_stride == view.element.size
        stages.append(
            None if dense else plan_stage(factor, view.strides[axis], Panels(wanted, 1), target)
        )
    stage_lhs, stage_rhs = stages
    columns = _even_share(n, target.panel_vectors)
    rows = _even_share(m, _MAX_TILE_ROWS if columns == 1 else 4)
    chunk, segment = _cut(k, _INNER_CHUNK // dot.lhs.size, n if product.rhs.panels else max(m, n))

    steps = ceil_div(k, target.lanes(dot.accumulator) * dot.depth)
    cycles = m * n * (steps * (1 + 1 / rows + 1 / columns) + 5)
    cycles += staging_cycles(stage_lhs, m, k) + staging_cycles(stage_rhs, n, k)
    layout = Panels(dot.rhs if stage_rhs else product.rhs.view.element, 1)
    return Method(dot, True, rows, layout, columns, stage_lhs, stage_rhs, chunk, segment, cycles)


def plan_stage(factor: Factor, line_stride: int, destination: Panels, target: Target) -> Stage:
    """The kernel that copies `factor`, reading it in whichever direction it is dense."""
    if factor.panels and factor.in_panels:
        return Stage(target, factor.panels, False, destination)
    element = factor.view.element
    strides = {True: factor.depth_stride, False: line_stride}
    along_depth = destination.width == 1
    if strides[along_depth] != element.size and strides[not along_depth] == element.size:
        along_depth = not along_depth
    dense = strides[along_depth] == element.size
    source = Strided(element, "dense" if dense else "spaced", factor.view.swapped)
    return Stage(target, source, along_depth, destination)


def staging_cycles(stage: Stage | None, lines: int, depth: int) -> float:
    if stage is None:
        return 0
    lanes = stage.lanes
    gathers = isinstance(stage.source, Strided) and stage.source.spacing == "spaced"
    per_vector = 1.5 * lanes if gathers else 3
    if stage.along_depth != (stage.destination.width == 1):
        return ceil_div(lines, lanes) * round_up(depth, lanes) * (per_vector + lanes.bit_length())
    along, across = (depth, lines) if stage.along_depth else (lines, depth)
    return ceil_div(along, lanes) * across * per_vector


def _even_share(total: int, most: int) -> int:
    """The size of the parts when `total` is cut into as few as possible, and as evenly."""
    return ceil_div(total, ceil_div(total, most))


def _cut(depth: int, longest: int, side: int) -> tuple[int, int]:
    """The lengths of a chunk and of a segment, which is whole chunks."""
    depth = max(depth, 1)
    segments = max(1, min(_MOST_SEGMENTS, depth // _SHORTEST_SEGMENT)) if side <= SMALL_SIDE else 1
    segment = ceil_div(depth, segments)
    chunk = round_up(_even_share(segment, longest), 16)
    return chunk, round_up(segment, chunk)
