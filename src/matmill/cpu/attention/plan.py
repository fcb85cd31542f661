"""The plan for attention: its tiles, its blocks of rows, and whether threads share the keys."""

import math
from typing import Any, NamedTuple

from matmill.cpu.attention.panel_driver import PanelAttender
from matmill.cpu.attention.records import KEY_BLOCK, MOST_ROWS, PART_VALUES, WIDTHS
from matmill.cpu.attention.tile_driver import Attender
from matmill.cpu.gemm.kernels.outer import OuterKernel
from matmill.cpu.gemm.problem import Factor, View
from matmill.cpu.pack.blocks import Expand
from matmill.cpu.pack.elements import Packer
from matmill.cpu.pack.plan import plan_packer
from matmill.cpu.runtime.job import threads_for
from matmill.formats.panels import Panels
from matmill.formats.strided import Strided
from matmill.jit.types import bf16, f32
from matmill.layout.axes import CACHE_LINE, Shape, ceil_div, even_share, padded_pitch, round_up
from matmill.layout.sizes import largest, same
from matmill.targets.target import MULTIPLY_ADD, Target

#: Up to so many rows, threads may share the keys instead.
_FEW_ROWS = 24
#: The longest d for panels of rows, whose blocks of k and v must stay in the L2 cache.
_PANEL_DEPTH = 256
#: Rows that are a multiple of this apart share a few sets of the cache.
_COLLIDING = 2048
#: The most scratch for an item's queries and parts.
_ROWS_BYTES = 256 << 10
_TASKS_PER_THREAD = 4
#: Ragged sequences are planned for so many times their mean length.
_LONGER_THAN_MOST = 2
#: Instructions for a vector of scores between the products, and for a row whatever its length.
_WEIGHING_COST, _ROW_COST = 20, 150


class AttentionProblem(NamedTuple):
    """A view has strides for `outer`, and then for (heads, queries, last axis) or (keys, d)."""

    #: (*batch, groups), and the heads of one group.
    outer: Shape
    heads: int
    queries: int
    keys: int
    depth: int
    value_depth: int
    causal: bool
    #: Whether the products take bfloat16. That needs the target's dot, and `can_narrow`.
    narrows: bool
    out: View
    q: View
    k: View
    v: View
    scale: View
    mask: View | None
    #: It has strides for the batch alone.
    lengths: View | None
    #: If the batch is of sequences that share the tokens out, where each begins.
    starts: View | None

    @property
    def rows(self) -> int:
        return self.heads * self.queries

    def at_largest(self) -> "AttentionProblem":
        """A plan for these sizes serves any smaller ones. The kernels are for one d."""
        heads, queries, keys = map(largest, (self.heads, self.queries, self.keys))
        if self.starts:  # A longer sequence takes more turns.
            queries = keys = min(keys, ceil_div(_LONGER_THAN_MOST * keys, largest(self.outer[0])))
        lengths = tuple(map(largest, self.outer)), heads, queries, keys
        views: list[Any] = [view and view.at_largest() for view in self[8:]]
        depths = int(self.depth), int(self.value_depth)
        return AttentionProblem(*lengths, *depths, self.causal, self.narrows, *views)


class AttentionPlan(NamedTuple):
    problem: AttentionProblem
    driver: Attender | PanelAttender
    tile_rows: int
    block_rows: int
    shares: int
    #: By their vectors: 1, 2, 4 and so on, or for panels of rows 1, 2, 3.
    score_dots: tuple[OuterKernel, ...]
    value_dots: tuple[OuterKernel, ...]
    k_packer: Packer | Expand | None
    v_packer: Packer | Expand | None
    cycles: float
    threads: int

    @property
    def joins(self) -> bool:
        return isinstance(self.driver, Attender) and self.driver.joins

    @property
    def row_blocks(self) -> int:
        problem = self.problem.at_largest() if self.problem.starts else self.problem
        return ceil_div(problem.rows, self.block_rows)

    @property
    def part_bytes(self) -> int:
        return padded_pitch(PART_VALUES + self.problem.value_depth * self.driver.working.size)

    @property
    def parts_bytes(self) -> int:
        """The size of one more array, in which the shares leave their parts."""
        rows = math.prod(self.problem.outer) * self.row_blocks * self.block_rows
        blocks = ceil_div(self.problem.keys, KEY_BLOCK)
        return rows * blocks * self.part_bytes if self.shares > 1 else 0


def plan_attention(problem: AttentionProblem, target: Target, limit: int) -> list[AttentionPlan]:
    """Plan one job, or else a job for shares of the keys and one that joins them."""
    planned = problem.at_largest()
    real = problem._replace(depth=planned.depth, value_depth=planned.value_depth)
    return [plan._replace(problem=real) for plan in _plans(planned, target, limit)]


def can_narrow(heads: int, queries: int, keys: int, depth: int, value_depth: int) -> bool:
    """Only panels narrow. A sequence that attends to itself is narrowed however short it is."""
    is_paired = max(int(depth), int(value_depth)) <= _PANEL_DEPTH and int(depth) % 2 == 0
    return is_paired and (same(queries, keys) or largest(heads) * largest(queries) > _FEW_ROWS)


def _plans(problem: AttentionProblem, target: Target, limit: int) -> list[AttentionPlan]:
    working, rows, groups = problem.scale.element, problem.rows, math.prod(problem.outer)
    lanes, both_depths = target.lanes(working), problem.depth + problem.value_depth
    seen = problem.keys - problem.causal * min(problem.queries, problem.keys) / 2
    per_row = seen * (both_depths + _WEIGHING_COST) / lanes + _ROW_COST
    cycles = groups * (rows * per_row + 3 * problem.keys * both_depths / lanes)
    threads = threads_for(cycles, limit)
    tasks = ceil_div(threads * _TASKS_PER_THREAD, groups) if threads > 1 else 1
    is_shallow = max(problem.depth, problem.value_depth) <= _PANEL_DEPTH
    if problem.narrows:
        return [_in_pairs(_in_panels(problem, target, tasks, cycles, threads), target)]
    shares = 1
    if rows <= _FEW_ROWS and (groups % threads or tasks > 2) and not problem.starts:
        shares = max(1, min(ceil_div(problem.keys, KEY_BLOCK), round_up(tasks, threads)))
    if shares == 1 and rows >= lanes and is_shallow:
        return [_in_panels(problem, target, tasks, cycles, threads)]

    plan = _in_tiles(problem, target, shares, cycles, threads)
    if shares == 1:
        return [plan]
    joining = Attender(target, working, Strided(f32), None, plan.driver.out, joins=True)
    cycles = plan.parts_bytes / target.vector_bytes * 4
    return [plan, plan._replace(driver=joining, cycles=cycles, threads=threads_for(cycles, limit))]


def _in_panels(
    problem: AttentionProblem, target: Target, tasks: int, cycles: float, threads: int
) -> AttentionPlan:
    working = problem.scale.element
    lanes, registers = target.lanes(working), target.registers - 4 * (not target.isa.has_fma)
    vectors = ceil_div(problem.rows, lanes)
    across = even_share(vectors, min(3, (registers - 1) // 5))
    tiles = ceil_div(vectors, across)
    block_tiles = even_share(tiles, max(1, min(MOST_ROWS // (across * lanes), tiles // tasks)))

    def packer(view: View) -> Packer | Expand | None:
        collides = block_tiles > 1 and view.strides[-2] % _COLLIDING == 0
        if view.element == working and not (view.swapped or collides):
            return None
        factor = Factor(view, view.strides[-1])
        return plan_packer(factor, view.strides[-2], Panels(working, 1), target)

    # The step along lhs is given at run time. With a constant one, LLVM gathers all the loads of
    # an unrolled turn at its start, and spills them.
    dot, rhs = MULTIPLY_ADD[working], Panels(working, 0)
    shapes = [(8 if 9 * n < registers else 4, n) for n in range(1, across + 1)]
    dots = tuple(OuterKernel(target, dot, rhs, *x, dense_lhs=False, prefetches=1) for x in shapes)
    return AttentionPlan(
        problem,
        PanelAttender(target, working, *_accesses(problem)),
        tile_rows=across * lanes,
        block_rows=block_tiles * across * lanes,
        shares=1,
        score_dots=dots,
        value_dots=dots,
        k_packer=packer(problem.k),
        v_packer=packer(problem.v),
        cycles=cycles,
        threads=threads,
    )


def _in_pairs(plan: AttentionPlan, target: Target) -> AttentionPlan:
    """The same panels by the bfloat16 dot, which takes two neighbouring k from one word."""
    assert isinstance(plan.driver, PanelAttender)
    k, v, dot = plan.problem.k, plan.problem.v, target.dot(bf16, bf16, f32)
    dots = tuple(x._replace(dot=dot, rhs=Panels(bf16, 0, dot.depth)) for x in plan.score_dots)
    is_usable = k.element == bf16 and k.strides[-1] == bf16.size and not k.swapped
    k_packer = plan_packer(Factor(k, k.strides[-1]), k.strides[-2], Panels(bf16, 1), target)
    pairs = Panels(bf16, round_up(plan.problem.value_depth, target.lanes(f32)), dot.depth)
    return plan._replace(
        driver=plan.driver._replace(in_pairs=True),
        score_dots=dots,
        value_dots=dots,
        k_packer=None if is_usable else k_packer,
        v_packer=plan_packer(Factor(v, v.strides[-2]), v.strides[-1], pairs, target),
    )


def _in_tiles(
    problem: AttentionProblem, target: Target, shares: int, cycles: float, threads: int
) -> AttentionPlan:
    working, rows = problem.scale.element, problem.rows
    lanes, both_depths = target.lanes(working), problem.depth + problem.value_depth
    spare = target.panel_vectors + 1 + 4 * (not target.isa.has_fma)
    tile_rows = even_share(rows, (target.registers - spare) // target.panel_vectors)
    most = min(_FEW_ROWS, _ROWS_BYTES // max(2 * both_depths * working.size, 1))
    block_rows = tile_rows * even_share(ceil_div(rows, tile_rows), max(1, most // tile_rows))

    # A short tile is wide instead, so that it has enough sums to keep the pipelines busy.
    fitting = (target.registers - spare + target.panel_vectors) // (tile_rows + 1)
    widths = [1 << power for power in range(WIDTHS) if 1 << power <= max(fitting, 1)]
    panels = Panels(working, widths[-1] * lanes)
    k, v, tiles = problem.k, problem.v, block_rows // tile_rows
    is_dense = not v.swapped and v.strides[-1] == v.element.size
    is_read_little = tiles <= 2 or (v.element == working and problem.keys <= 32)
    v_in_place = is_dense and problem.value_depth % lanes == 0 and is_read_little

    # One or two rows would ask for lines faster than memory sends them, and wait.
    looks_ahead = tiles == 1 and tile_rows > 2

    def dots(rhs: Panels, columns: int, prefetches: int) -> tuple[OuterKernel, ...]:
        dot, vectors = MULTIPLY_ADD[working], max(ceil_div(columns, lanes), 1)
        kernel = OuterKernel(target, dot, rhs, tile_rows, 1, prefetches=prefetches * looks_ahead)
        return tuple(kernel._replace(vectors=width) for width in widths if width <= vectors)

    k_packer = plan_packer(Factor(k, k.strides[-1]), k.strides[-2], panels, target)
    if isinstance(k_packer, Packer) and k.strides[-2] == problem.depth * k.strides[-1]:
        k_packer = k_packer._replace(reads_on=True)
    lines = ceil_div(panels.width * max(k.element.size, v.element.size), CACHE_LINE)
    return AttentionPlan(
        problem,
        Attender(target, working, *_accesses(problem)),
        tile_rows,
        block_rows,
        shares,
        score_dots=dots(Panels(working, 0), problem.keys, lines),
        value_dots=dots(
            Panels(v.element if v_in_place else working, 0), problem.value_depth, lines
        ),
        k_packer=k_packer,
        v_packer=None
        if v_in_place
        else plan_packer(Factor(v, v.strides[-2]), v.strides[-1], panels, target),
        cycles=cycles,
        threads=threads,
    )


def _accesses(problem: AttentionProblem) -> tuple[Strided, Strided | None, Strided]:
    """How the kernel reads q and the mask, and writes the result."""

    def access(view: View, length: int) -> Strided:
        stride = view.strides[-1] if length > 1 else view.element.size
        return Strided.of(view.element, stride, view.swapped)

    mask = problem.mask and access(problem.mask, problem.keys)
    q, out = access(problem.q, problem.depth), access(problem.out, problem.value_depth)
    return q, mask, out
