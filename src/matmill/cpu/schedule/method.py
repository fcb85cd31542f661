"""How one product is multiplied: the kernel's form and tile, what is staged, and how k is cut.

For a packed rhs, the instruction, the form and the cuts of k depend on that operand alone. That is
all there is to the promise of the same bits.
"""

from typing import Literal, NamedTuple

from matmill.cpu.kernels.block_dot import coded_rows
from matmill.cpu.kernels.block_stage import QuantizeGroups
from matmill.cpu.kernels.stage import Stage
from matmill.cpu.kernels.tamed import Tame
from matmill.cpu.schedule.problem import Product
from matmill.cpu.schedule.staging import Stager, plan_stage, staging_cycles
from matmill.formats.blocks import Blocks
from matmill.formats.header import Layout
from matmill.formats.panels import Panels
from matmill.formats.strided import Strided
from matmill.jit.types import Type, f16, f32, i8
from matmill.layout.axes import CACHE_LINE, ceil_div, even_share, round_up
from matmill.targets.host import Caches
from matmill.targets.target import Dot, Target

#: More rows than this would run out of registers for their addresses.
_MAX_TILE_ROWS = 8
#: Bytes of one lhs row in a chunk. A constant, since the bits must not depend on the machine.
_PACKED_CHUNK = 4096
_INNER_CHUNK = 16384
_EXPANDED_CHUNK = 256
#: From this many rows on, a packed rhs that widens slowly does so once, and not in every tile.
_WORTH_WIDENING = 64
#: Up to this many rows, a plain rhs is used too little to pay for a copy.
_FEW_ROWS = 40
#: Rows of such an rhs that are read side by side, each a stream for the hardware to prefetch.
_STREAMS, _FEW_STREAMS = 32, 8
#: Fewer streams read faster, but store the sums more often. By [narrow panel][rows collide].
_ROWS_FOR_FEW_STREAMS = ((0, 2), (4, 8))
#: Enough sums to keep two pipelines with a latency of four cycles busy.
_FEW_SUMS = 8
#: A packed rhs of this many panels can spare more for each tile. Memory serves them a tenth faster.
_MANY_PANELS = 64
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
    rhs: Layout
    tile_columns: int
    stage_lhs: Stager | None
    stage_rhs: Stager | None
    chunk: int
    segment: int
    #: An estimate for one matrix, at one vector instruction a cycle.
    cycles: float
    #: Whether rhs is read once, straight from a large array.
    streams: bool = False
    #: How many panels a tile covers where there are that many.
    span: int = 1

    @property
    def lhs_bytes(self) -> int:
        """What the dot kernel reads of one row, for one chunk."""
        layout = self.stage_lhs.destination if self.stage_lhs else Panels(self.dot.lhs, 1)
        return layout.line_bytes(self.chunk)


def choose_method(product: Product, m: int, n: int, target: Target, caches: Caches) -> Method:
    lhs, rhs, layout = product.lhs.element, product.rhs.element, product.rhs.layout
    if isinstance(layout, Blocks) and product.narrowed == i8:
        return _coded(product, layout, m, n, target)
    if product.narrowed and target.dot(product.narrowed, rhs, product.accumulator).depth > 1:
        lhs = product.narrowed
    if (
        target.tame_dot
        and product.lhs.quantizes
        and _is_read_in_place(layout, target.tame_dot, target)
    ):
        return _tamed(product, m, n, target.tame_dot, target, caches)
    outer_dot = target.dot(lhs, rhs, product.accumulator)
    if product.rhs.in_panels:
        return _outer(product, m, n, outer_dot, target, caches)
    inner = _inner(product, m, n, target.dot(lhs, rhs, product.accumulator, matrix=False), target)
    if layout:
        return inner
    outer = _outer(product, m, n, outer_dot, target, caches)
    return min(outer, inner, key=lambda method: method.cycles)


def _outer(product: Product, m: int, n: int, dot: Dot, target: Target, caches: Caches) -> Method:
    lhs, rhs, k = product.lhs, product.rhs, product.depth
    lanes = target.lanes(dot.accumulator)
    vectors = ceil_div(n, lanes)
    staged = Panels(dot.rhs, lanes * target.panel_vectors, dot.depth)
    small_rhs = k * n * rhs.view.element.size <= 2 * caches.l1
    # Rows that are a multiple of 2 KB apart share a few sets of the cache. It matters most to a
    # narrow panel, which takes little from each row.
    narrow, collides = staged.width * dot.rhs.size <= 2 * CACHE_LINE, rhs.depth_stride % 2048 == 0
    few_rows = _FEW_STREAMS if narrow and collides else _FEW_ROWS

    if rhs.layout:
        layout, in_place = staged, False
        if isinstance(rhs.layout, Panels) and rhs.layout.width == staged.width and rhs.is_raw:
            step_depth = rhs.layout.step_depth
            splits = step_depth % dot.depth == 0 and step_depth <= lanes
            if splits or step_depth == dot.depth:
                in_place = not (_widens_slowly(rhs.element, dot, target) and m >= _WORTH_WIDENING)
                layout = rhs.layout if in_place else staged
    else:
        staged = staged._replace(width=lanes * even_share(vectors, target.panel_vectors))
        dense = rhs.is_raw and (n == 1 or rhs.view.strides[-1] == rhs.view.element.size)
        edge_is_cheap = n % lanes == 0 or m <= 4 or target.isa.masks_loads(rhs.view.element.bits)
        like_a_panel = small_rhs or abs(rhs.depth_stride) <= staged.width * dot.rhs.size
        reused = m > few_rows and not (like_a_panel and rhs.view.element == dot.rhs)
        in_place = dense and dot.depth == 1 and edge_is_cheap and not reused
        layout = staged._replace(element=rhs.view.element) if in_place else staged

    across = min(vectors, layout.width // lanes)
    spare = across * dot.rows + 1 + dot.temporaries
    if target.vector_bytes == 16:  # Here widening, or a product without an FMA, takes registers.
        spare += 4 * (layout.element != dot.rhs) + 4 * (not target.isa.has_fma)
    most_rows = min(_MAX_TILE_ROWS, max(1, (target.registers - spare) // across))
    most_rows -= most_rows % dot.rows
    adjacent = lhs.depth_stride == lhs.view.element.size
    little_used = n <= layout.width or m * k * dot.lhs.size <= 2 * caches.l1
    lhs_in_place = (
        lhs.is_raw
        and not lhs.in_panels
        and lhs.view.element == dot.lhs
        and k % layout.step_depth == 0
        and (
            adjacent or (dot.depth == 1 and little_used and k * abs(lhs.depth_stride) <= caches.l2)
        )
    )
    rows_layout = Panels(dot.lhs, 1)
    stage_lhs = None if lhs_in_place else plan_stage(lhs, lhs.view.strides[-2], rows_layout, target)
    stage_rhs = None if in_place else plan_stage(rhs, rhs.view.strides[-1], layout, target)

    streams = in_place and not rhs.layout and not small_rhs and n > 2 * layout.width
    unit = rhs.layout.step_depth if isinstance(rhs.layout, Blocks) else 16
    if rhs.layout:
        longest = (
            _EXPANDED_CHUNK if isinstance(rhs.layout, Blocks) else _PACKED_CHUNK // dot.lhs.size
        )
    elif streams and m <= _ROWS_FOR_FEW_STREAMS[narrow][collides]:
        longest = unit = _FEW_STREAMS
    elif streams:
        longest = _STREAMS
    else:  # A tile's rows of lhs stay in L1 while a panel passes through it.
        longest = caches.l1 // 2 // (most_rows * dot.lhs.size)
        if stage_rhs and m <= SMALL_SIDE:
            longest //= 4
    chunk, segment = _cut(k, longest, n if rhs.layout else max(m, n), unit)

    # A narrow tile loads about as much as it multiplies, and a short one waits for its own sums.
    per_step = max(m * vectors * (1 + 0.2 / across**2), 4 * ceil_div(vectors, across))
    cycles = per_step * ceil_div(k, dot.depth) + 2 * m * vectors
    cycles += staging_cycles(stage_lhs, m, k) + staging_cycles(stage_rhs, n, k)
    is_wide = rhs.layout and n >= _MANY_PANELS * layout.width and not small_rhs
    sums = target.registers // 2 if is_wide else _FEW_SUMS
    return Method(
        dot,
        inner=False,
        tile_rows=even_share(m, most_rows),
        rhs=layout,
        tile_columns=layout.width,
        stage_lhs=stage_lhs,
        stage_rhs=stage_rhs,
        chunk=chunk,
        segment=segment,
        cycles=cycles,
        streams=streams,
        span=max(1, sums // (m * across)) if in_place and m <= most_rows else 1,
    )


def _is_read_in_place(layout: Layout | None, dot: Dot, target: Target) -> bool:
    width = target.lanes(dot.accumulator) * target.panel_vectors
    return layout == Panels(dot.rhs, width, dot.depth)


def _tamed(product: Product, m: int, n: int, dot: Dot, target: Target, caches: Caches) -> Method:
    if product.lhs.gather:  # Its rows are staged in pieces, and the stage never sees a whole one.
        return _outer(product, m, n, target.code_dot(8), target, caches)
    method = _outer(product, m, n, dot, target, caches)
    assert isinstance(method.stage_lhs, Stage)
    return method._replace(stage_lhs=Tame(method.stage_lhs))


def _inner(product: Product, m: int, n: int, dot: Dot, target: Target) -> Method:
    k, stages = product.depth, []
    for factor, axis, wanted in ((product.lhs, -2, dot.lhs), (product.rhs, -1, dot.rhs)):
        view = factor.view
        dense = factor.is_raw and not factor.in_panels and factor.depth_stride == view.element.size
        stages.append(
            None if dense else plan_stage(factor, view.strides[axis], Panels(wanted, 1), target)
        )
    stage_lhs, stage_rhs = stages
    columns = even_share(n, target.panel_vectors)
    rows = even_share(m, _MAX_TILE_ROWS if columns == 1 else 4)
    chunk, segment = _cut(k, _INNER_CHUNK // dot.lhs.size, n if product.rhs.layout else max(m, n))

    steps = ceil_div(k, target.lanes(dot.accumulator) * dot.depth)
    cycles = m * n * (steps * (1 + 1 / rows + 1 / columns) + 5)
    cycles += staging_cycles(stage_lhs, m, k) + staging_cycles(stage_rhs, n, k)
    layout = Panels(dot.rhs if stage_rhs else product.rhs.view.element, 1)
    return Method(dot, True, rows, layout, columns, stage_lhs, stage_rhs, chunk, segment, cycles)


def _coded(product: Product, format: Blocks, m: int, n: int, target: Target) -> Method:
    """Block-quantized weights by activations that are quantized to match."""
    dot, lanes, view = target.code_dot(format.bits), target.lanes(f32), product.lhs.view
    vectors = max(2, format.width // lanes)
    most_rows = max(1, target.registers * 3 // 4 // (2 * vectors))  # Each sum takes two registers.
    spacing: Literal["dense", "spaced"] = (
        "dense" if product.lhs.depth_stride == view.element.size else "spaced"
    )
    source = Strided(view.element, spacing, view.swapped)
    stage = QuantizeGroups(target, source, coded_rows(format, dot))
    chunk, segment = _cut(product.depth, _PACKED_CHUNK, n, format.step_depth)
    cycles = (m + 2) * ceil_div(n, lanes) * product.depth / 3 + staging_cycles(
        stage, m, product.depth
    )
    return Method(
        dot,
        inner=False,
        tile_rows=even_share(m, most_rows),
        rhs=format,
        tile_columns=vectors * lanes,
        stage_lhs=stage,
        stage_rhs=None,
        chunk=chunk,
        segment=segment,
        cycles=cycles,
        span=2 if 2 * m <= most_rows else 1,
    )


def _widens_slowly(element: Type, dot: Dot, target: Target) -> bool:
    in_software = element == f16 and not target.isa.converts_float16
    return in_software or (element.is_integer and dot.rhs.is_float)


def _cut(depth: int, longest: int, side: int, unit: int = 16) -> tuple[int, int]:
    """The lengths of a chunk and of a segment, which is whole chunks."""
    depth = max(depth, 1)
    segments = max(1, min(_MOST_SEGMENTS, depth // _SHORTEST_SEGMENT)) if side <= SMALL_SIDE else 1
    segment = ceil_div(depth, segments)
    chunk = round_up(even_share(segment, longest), unit)
    return chunk, round_up(segment, chunk)
