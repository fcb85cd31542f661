"""The ways to multiply one product: the kernel's form and tile, what is packed, and how k is cut.

For a prepacked rhs, the instruction, the form and the cuts of k depend on that operand alone,
which keeps the promise of the same bits. No method depends on the number of threads.
"""

from collections.abc import Iterator
from typing import NamedTuple

from matmill.cpu.gemm.kernels import matrix_unit
from matmill.cpu.gemm.kernels.blocks import coded_rows
from matmill.cpu.gemm.kernels.saturation_safe import SafePacker
from matmill.cpu.gemm.problem import Product
from matmill.cpu.pack.blocks import Decode, QuantizeGroups
from matmill.cpu.pack.elements import Packer
from matmill.cpu.pack.plan import AnyPacker, plan_packer
from matmill.formats.blocks import WIDTH, Blocks
from matmill.formats.header import Layout
from matmill.formats.panels import Panels
from matmill.formats.strided import Strided
from matmill.jit.types import Type, f16, f32, i8
from matmill.layout.axes import CACHE_LINE, ceil_div, even_share, round_up
from matmill.targets.complex_dots import complex_dot
from matmill.targets.host import Caches
from matmill.targets.target import Dot, Target

#: More rows than this would run out of registers for their addresses.
_MAX_TILE_ROWS = 8
#: Bytes of one lhs row in a chunk. A constant, since the bits must not depend on the machine.
_PREPACKED_CHUNK = 4096
_INNER_CHUNK = 16384
_EXPANDED_CHUNK = 256
#: Rows of a plain rhs that are read side by side, each a stream for the hardware to prefetch.
#: Fewer streams read faster, but store the sums more often.
_STREAMS = (32, 8)
#: Enough sums to keep two pipelines with a latency of four cycles busy.
_FEW_SUMS = 8
#: With this many prepacked panels, a tile reads more of them at once, which is a tenth faster.
_MANY_PANELS = 64
#: With more rows, a tile of one vector waits for its broadcasts longer than for memory.
_ROWS_OF_ONE_STREAM = 2
#: With a quick L3, so many panels side by side get all that memory gives to one core.
MEMORY_STREAMS = 4
#: With a prepacked rhs of at most so many columns, k is cut into up to 16 segments of 4096 or more.
_FEW_COLUMNS, _PREPACKED_SEGMENTS, _PREPACKED_SEGMENT = 256, 16, 4096
#: Otherwise the segments' sums, which threads may have to exchange, are this share of the operands.
_SUMS_SHARE = 1 / 32
_MOST_SEGMENTS = 64
#: A tile stores its sums after each segment, which takes about 2% of so many steps.
_SEGMENT_STEPS = 384
#: With so many rows of two vectors, a block's codes and both kinds of sum fit 32 registers.
_UNSPILT_ROWS = 5
#: A shorter sum does not pay for setting up the matrix unit.
_SHORTEST_ON_MATRIX_UNIT = 16


class Method(NamedTuple):
    dot: Dot
    #: Whether lanes run along k, or else across the columns.
    inner: bool
    tile_rows: int
    #: The layout in which the microkernel finds rhs, and the columns of a tile.
    rhs: Layout
    tile_columns: int
    lhs_packer: AnyPacker | None
    rhs_packer: AnyPacker | None
    chunk: int
    segment: int
    #: Whether rhs is read once, straight from a large array.
    streams: bool = False
    #: How many panels a tile covers where there are that many.
    span: int = 1
    #: Whether the matrix unit multiplies, and not the vector unit.
    on_matrix_unit: bool = False
    #: Whether a prepacked rhs is read once, and each panel to its end before the next.
    is_one_stream: bool = False

    @property
    def lhs_bytes(self) -> int:
        """What the microkernel reads of one row, for one chunk."""
        layout = self.lhs_packer.destination if self.lhs_packer else Panels(self.dot.lhs, 1)
        return layout.line_bytes(self.chunk)

    @property
    def rhs_bytes(self) -> int:
        """The bytes that the microkernel reads of one column, for one chunk."""
        return self.rhs.line_bytes(self.chunk)

    @property
    def packers(self) -> tuple[AnyPacker | None, AnyPacker | None]:
        return self.lhs_packer, self.rhs_packer


def methods_for(product: Product, m: int, n: int, target: Target, caches: Caches) -> list[Method]:
    """The candidates. If rhs is prepacked, all give the same bits."""
    lhs, rhs, layout = product.lhs.element, product.rhs.element, product.rhs.layout
    if isinstance(layout, Blocks) and product.narrowed == i8:
        return list(_coded(product, layout, m, n, target, caches))
    narrowed = None if product.accumulator.is_complex else product.narrowed
    if narrowed and target.dot(narrowed, rhs, product.accumulator).depth > 1:
        lhs = narrowed
    safe = target.saturating_dot
    if safe and product.lhs.quantizes and layout == _panels(safe, target):
        return _saturation_safe(product, m, n, safe, target, caches)
    methods: list[Method] = []
    if product.rhs.in_panels or not layout:
        dot = _dot(product, lhs, target, matrix=True)
        if dot in target.matrix_dots and product.depth >= _SHORTEST_ON_MATRIX_UNIT:
            methods += _on_matrix_unit(product, m, n, dot, target)
        if not (methods and layout and dot.accumulator.is_float):  # The units round differently.
            methods += _outer(product, m, n, dot, target, caches)
    if not product.rhs.in_panels:
        methods.append(_inner(product, m, n, _dot(product, lhs, target, matrix=False), target))
    return methods


def _dot(product: Product, lhs: Type, target: Target, matrix: bool) -> Dot:
    if product.accumulator.is_complex:
        conjugates = product.lhs.conjugated, product.rhs.conjugated
        return complex_dot(product.accumulator, not lhs.is_complex, conjugates)
    return target.dot(lhs, product.rhs.element, product.accumulator, matrix=matrix)


def reads_one_stream(caches: Caches) -> bool:
    """Whether few rows had best read prepacked panels one by one, and prefetch far ahead.

    From memory, Zen 5 gets half as much in several short streams as in one long one.
    """
    return caches.is_since_zen_4


def decoding_cycles(method: Method) -> float:
    """What the microkernel spends on a vector of narrow codes before it can multiply by it."""
    if not isinstance(method.rhs, Blocks) or method.rhs.stored_bits == 8:
        return 0
    return 2.4 * method.rhs.pieces_of_step - 1.4 + bool(method.rhs.values)


def widening_cycles(layout: Layout, wanted: Type, target: Target) -> float:
    """The cycles to widen a vector of narrow elements."""
    if isinstance(layout, Blocks) or layout.element == wanted:
        return 0
    if layout.element == f16 and not target.isa.converts_float16:
        return 8
    return 3 if layout.element.is_integer and wanted.is_float else 1


def _outer(
    product: Product, m: int, n: int, dot: Dot, target: Target, caches: Caches
) -> Iterator[Method]:
    rhs, lanes = product.rhs, target.lanes(dot.accumulator)
    size = product.depth * n * rhs.view.element.size
    is_large = size > 2 * caches.l1
    # One panel of narrow vectors has so few sums that it keeps up only with memory.
    is_one_enough = is_large if target.vector_bytes == CACHE_LINE else size > caches.l3
    for layout, rhs_packer in _ways_to_read_rhs(product, m, n, dot, target):
        across = min(ceil_div(n, lanes), layout.width // lanes)
        most_rows = most_tile_rows(dot, layout, across, target)
        is_wide = rhs.layout and is_large and n >= _MANY_PANELS * layout.width
        sums = target.registers // 2 if is_wide else _FEW_SUMS
        is_flat = not rhs_packer and m <= most_rows
        is_one = bool(is_flat and rhs.layout and is_one_enough) and reads_one_stream(caches)
        span = max(1, sums // (m * across * dot.lhs_parts)) if is_flat and not is_one else 1

        # A tile's rows of lhs stay in L1 while a panel passes through it, or else the panel does.
        long = caches.l1 // 2 // (most_rows * dot.lhs.size)
        if isinstance(rhs.layout, Blocks):
            cuts = [_prepacked_cut(product.depth, _EXPANDED_CHUNK, n, rhs.layout.step_depth)]
        elif rhs.layout:
            cuts = [_prepacked_cut(product.depth, _PREPACKED_CHUNK // dot.lhs.size, n)]
        else:
            streams = _STREAMS if is_large and not rhs_packer and n > layout.width else ()
            # Between the two, a long lhs that is read in place shares L1 with the panel.
            is_long = product.depth > long and product.lhs.depth_stride == product.lhs.element.size
            lengths = long, *[long // 2] * is_long, long // 4, *streams
            cuts = [_cut(product, m, n, x, dot.depth) for x in lengths]

        tile = (even_share(m, most_rows), layout, layout.width)
        for lhs_packer in _ways_to_read_lhs(product, dot, layout, target):
            for chunk, segment in dict.fromkeys(cuts):
                is_streamed = is_large and not (rhs_packer or rhs.layout) and chunk <= _STREAMS[0]
                packers = lhs_packer, rhs_packer
                method = Method(dot, False, *tile, *packers, chunk, segment, is_streamed, span)
                yield method._replace(is_one_stream=is_one)


def _on_matrix_unit(product: Product, m: int, n: int, dot: Dot, target: Target) -> Iterator[Method]:
    rhs, longest = product.rhs, _PREPACKED_CHUNK // dot.lhs.size
    unit = matrix_unit.WIDTH // dot.lhs.size
    if rhs.layout:
        cut = _prepacked_cut(product.depth, longest, n, unit)
    else:
        cut = _cut(product, m, n, longest, unit, unit)
    layout, rhs_packer = list(_ways_to_read_rhs(product, m, n, dot, target))[-1]
    tile = (min(m, 2 * matrix_unit.HEIGHT), layout, layout.width)
    # A row that starts within a cache line takes twice as long to load.
    packed = plan_packer(product.lhs, product.lhs.view.strides[-2], Panels(dot.lhs, 1), target)
    for lhs_packer in dict.fromkeys((*_ways_to_read_lhs(product, dot, layout, target), packed)):
        yield Method(dot, False, *tile, lhs_packer, rhs_packer, *cut, on_matrix_unit=True)


def _ways_to_read_rhs(
    product: Product, m: int, n: int, dot: Dot, target: Target
) -> Iterator[tuple[Panels, AnyPacker | None]]:
    """Where it lies, if the kernel can do that, and packed, if that could help."""
    rhs, lanes, packed = product.rhs, target.lanes(dot.accumulator), _panels(dot, target)
    if not rhs.layout:
        packed = packed._replace(width=lanes * even_share(ceil_div(n, lanes), target.panel_vectors))
        dense = rhs.is_raw and (n == 1 or rhs.view.strides[-1] == rhs.view.element.size)
        if dense and dot.depth == 1:
            in_place = packed._replace(element=rhs.view.element)
            yield _for_one_pass(in_place, m, n, dot, target), None
    elif isinstance(rhs.layout, Panels) and rhs.layout.width == packed.width and rhs.is_raw:
        step_depth = rhs.layout.step_depth
        if step_depth == dot.depth or (step_depth % dot.depth == 0 and step_depth <= lanes):
            yield rhs.layout, None
            if rhs.layout == packed:
                return
    yield packed, plan_packer(rhs, rhs.view.strides[-1], packed, target)


def _for_one_pass(rhs: Panels, m: int, n: int, dot: Dot, target: Target) -> Panels:
    """Three vectors across in place of four, if all rows then fit a tile and read rhs only once."""
    wide, narrow = (most_tile_rows(dot, rhs, across, target) for across in (4, 3))
    lanes = target.lanes(dot.accumulator)
    is_better = rhs.width == 4 * lanes < n and wide < m <= narrow
    return rhs._replace(width=3 * lanes) if is_better else rhs


def _ways_to_read_lhs(
    product: Product, dot: Dot, rhs: Panels, target: Target
) -> Iterator[AnyPacker | None]:
    lhs = product.lhs
    is_usable = lhs.is_raw and not lhs.in_panels and lhs.view.element == dot.lhs
    if is_usable and product.depth % rhs.step_depth == 0:
        adjacent = lhs.depth_stride == lhs.view.element.size
        if adjacent or dot.depth == 1:
            yield None
        if adjacent:
            return
    yield plan_packer(lhs, lhs.view.strides[-2], Panels(dot.lhs, 1), target)


def most_tile_rows(dot: Dot, rhs: Panels, across: int, target: Target) -> int:
    """The most rows with which a tile that is `across` vectors wide stays in registers."""
    spare = across * dot.rows + 1 + dot.temporaries
    if target.vector_bytes == 16:  # Here widening, or a product without an FMA, takes registers.
        spare += 4 * (rhs.element != dot.rhs) + 4 * (not target.isa.has_fma)
    rows = max(1, min(_MAX_TILE_ROWS, (target.registers - spare) // across) // dot.lhs_parts)
    return rows - rows % dot.rows


def _panels(dot: Dot, target: Target) -> Panels:
    """The layout that suits `dot` best."""
    return Panels(dot.rhs, target.lanes(dot.accumulator) * target.panel_vectors, dot.depth)


def _saturation_safe(
    product: Product, m: int, n: int, dot: Dot, target: Target, caches: Caches
) -> list[Method]:
    (method,) = _outer(product, m, n, dot, target, caches)
    assert isinstance(method.lhs_packer, Packer)
    return [method._replace(lhs_packer=SafePacker(method.lhs_packer))]


def _inner(product: Product, m: int, n: int, dot: Dot, target: Target) -> Method:
    k, packers = product.depth, []
    for factor, axis, wanted in ((product.lhs, -2, dot.lhs), (product.rhs, -1, dot.rhs)):
        view = factor.view
        is_raw = factor._replace(flips=False).is_raw  # This kernel flips bytes itself.
        dense = is_raw and not factor.in_panels and factor.depth_stride == view.element.size
        copy = Panels(wanted, 1)
        packers.append(None if dense else plan_packer(factor, view.strides[axis], copy, target))
    lhs_packer, rhs_packer = packers
    columns = even_share(n, target.panel_vectors)
    rows = even_share(m, (_MAX_TILE_ROWS if columns == 1 else 4) // dot.lhs_parts)
    longest, step = _INNER_CHUNK // dot.lhs.size, target.lanes(dot.accumulator) * dot.depth
    is_prepacked = product.rhs.layout
    cut = _prepacked_cut(k, longest, n) if is_prepacked else _cut(product, m, n, longest, step)
    layout = Panels(dot.rhs if rhs_packer else product.rhs.view.element, 1)
    return Method(dot, True, rows, layout, columns, lhs_packer, rhs_packer, *cut)


def _coded(
    product: Product, format: Blocks, m: int, n: int, target: Target, caches: Caches
) -> Iterator[Method]:
    """Block-quantized weights by activations that are quantized to match.

    Narrow codes are decoded by each tile, or once for a block.
    """
    dot, lanes, view = target.code_dot(format.level_bits), target.lanes(f32), product.lhs.view
    vectors = max(2, format.width // lanes)
    is_dense = product.lhs.depth_stride == view.element.size
    source = Strided(view.element, "dense" if is_dense else "spaced", view.swapped)
    packer = QuantizeGroups(target, source, coded_rows(format, dot))
    cut = _prepacked_cut(product.depth, _PREPACKED_CHUNK, n, format.step_depth)
    # Zen has two pipelines that the dot leaves idle, which suffice for shifts and masks.
    is_simple = format.groups == 1 and not (format.values or dot.halves)
    decodes_freely = is_simple and caches.is_since_zen_4 and lanes == WIDTH
    # Each sum takes two registers. Spilling a few of the float ones costs less than another pass.
    most_rows = target.registers // (2 * vectors)
    if not (dot.halves and lanes < WIDTH) and (m > most_rows or vectors > 2):
        most_rows = _UNSPILT_ROWS if decodes_freely else max(1, most_rows * 3 // 4)
    span, columns = 2 if 2 * m <= most_rows else 1, vectors * lanes
    if dot.halves and lanes < WIDTH and format.level_bits == 8:
        most_rows = _MAX_TILE_ROWS  # One vector at a time, so that more rows share its decoding.
    rows = even_share(m, most_rows)
    if m <= _ROWS_OF_ONE_STREAM and reads_one_stream(caches):
        yield Method(dot, False, rows, format, WIDTH, packer, None, *cut, is_one_stream=True)
        return
    if m == 1 and format.bits == 8 and caches.is_l3_quick and n >= _MANY_PANELS * WIDTH:
        span = MEMORY_STREAMS * WIDTH // columns
    yield Method(dot, False, rows, format, columns, packer, None, *cut, span=span)
    if format.bits < 8 and m > most_rows and not decodes_freely:
        decode = Decode(target, format)
        yield Method(dot, False, rows, decode.destination, columns, packer, decode, *cut)


def _prepacked_cut(depth: int, longest: int, n: int, unit: int = 16) -> tuple[int, int]:
    """The lengths of a chunk and of a segment, which is whole chunks."""
    return _in_segments(depth, prepacked_segments(depth, n), longest, unit)


def prepacked_segments(depth: int, n: int) -> int:
    most = _PREPACKED_SEGMENTS if n <= _FEW_COLUMNS else 1
    return max(1, min(most, depth // _PREPACKED_SEGMENT))


def _cut(
    product: Product, m: int, n: int, longest: int, step: int, unit: int = 16
) -> tuple[int, int]:
    """The chunk and segment lengths for a plain rhs. One step covers `step` values of k."""
    depth, size = product.depth, product.accumulator.size
    operands = depth * (m * product.lhs.element.size + n * product.rhs.element.size)
    shortest = min(8 * longest, _SEGMENT_STEPS * step)
    segments = min(_MOST_SEGMENTS, depth // shortest, int(_SUMS_SHARE * operands / (m * n * size)))
    return _in_segments(depth, segments, longest, min(longest, unit))


def _in_segments(depth: int, segments: int, longest: int, unit: int) -> tuple[int, int]:
    segment = ceil_div(max(depth, 1), max(segments, 1))
    chunk = round_up(even_share(segment, longest), unit)
    return chunk, round_up(segment, chunk)
