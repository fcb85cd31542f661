"""The plan for a whole problem: its orientation, methods, blocks and finish."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from matmill.cpu.kernels.column_totals import ColumnTotals
from matmill.cpu.kernels.finish import Finish
from matmill.cpu.kernels.row_totals import RowTotals
from matmill.cpu.kernels.selector import Selector
from matmill.cpu.schedule.blocking import Blocking, choose_blocks
from matmill.cpu.schedule.folding import fold_blocks, selection_cycles
from matmill.cpu.schedule.method import Method, choose_method
from matmill.cpu.schedule.problem import Problem, View
from matmill.cpu.schedule.tasks import threads_for
from matmill.formats.strided import Strided
from matmill.layout.axes import ceil_div
from matmill.targets.host import Caches
from matmill.targets.target import Target

_BYTES_PER_CYCLE = 16
_CYCLES_PER_MATRIX = 40

AnyFinish: TypeAlias = Finish | RowTotals | ColumnTotals | Selector


@dataclass(frozen=True)
class Plan:
    target: Target
    #: As it is computed: simplified, and transposed if `transposed`.
    problem: Problem
    transposed: bool
    methods: tuple[Method, ...]
    blocks: Blocking
    #: None if the dot kernel stores the result itself.
    finish: AnyFinish | None
    #: Whether the finish runs down the columns, as the output lies.
    turned: bool
    #: Whether the dot kernel's tiles are the matrices of the last batch axis.
    stacked: bool
    thread_limit: int
    threads: int
    cycles: float
    #: For each product whose lhs was staged beforehand, by its number, the slot that brings it.
    staged_before: tuple[tuple[int, int], ...] = ()

    @property
    def strips(self) -> int:
        """In how many the best of a row are selected."""
        if not (self.problem.fold and self.blocks.strip):
            return 1
        axis = self.problem.fold.axis
        return ceil_div(self.problem.shape[axis], self.blocks.strip * self.blocks[:2][axis])


class _Candidate(NamedTuple):
    cycles: float
    transposed: bool
    problem: Problem
    methods: tuple[Method, ...]
    direct: bool
    turned: bool


def plan_product(problem: Problem, target: Target, caches: Caches, thread_limit: int) -> Plan:
    """Decide how to compute `problem`, whose result is not empty."""
    packed = [p for p in problem.products if p.lhs.layout or p.rhs.layout]
    if packed:
        orientations = [packed[0].rhs.layout is None]
    else:
        is_free = problem.products and not (problem.fold and problem.fold.kind == "rows")
        orientations = [False, True] if is_free else [False]
    candidates = [_consider(problem, transposed, target, caches) for transposed in orientations]
    cycles, transposed, problem, methods, direct, turned = min(candidates, key=lambda c: c.cycles)

    threads = threads_for(cycles, thread_limit)
    stacked = direct and problem.matrices > 1 and _is_one_tile(problem, methods[0])
    if stacked:
        matrices = max(1, int(4_000 * problem.matrices / cycles))
        blocks = Blocking(problem.rows * min(matrices, problem.shape[-3]), methods[0].tile_columns)
    elif problem.fold:
        blocks = fold_blocks(problem, methods, threads, cycles, caches)
    else:
        blocks = choose_blocks(problem, methods, direct, threads, cycles, caches)
    finish = None if direct else finish_for(problem, turned, target)
    return Plan(
        target,
        problem,
        transposed,
        methods,
        blocks,
        finish,
        turned,
        stacked,
        thread_limit,
        threads,
        cycles,
    )


def _consider(problem: Problem, transposed: bool, target: Target, caches: Caches) -> _Candidate:
    problem = (problem.transposed() if transposed else problem).simplified()
    m, n = problem.rows, problem.columns
    methods = tuple(choose_method(product, m, n, target, caches) for product in problem.products)
    direct = len(methods) == 1 and _stores_directly(problem, methods[0])
    *_, row_stride, column_stride = map(abs, problem.outputs[0].strides)
    turned = bool(methods) and not direct and m > 1 and (n == 1 or row_stride < column_stride)
    if problem.fold:
        turned = bool(methods) and problem.fold.axis == -2

    moved = m * n * sum(view.element.size for view in (*problem.operands, *problem.outputs))
    for product in problem.products:
        moved += product.depth * (m * product.lhs.element.size + n * product.rhs.element.size)
    cycles = (
        sum(method.cycles for method in methods) + moved / _BYTES_PER_CYCLE + _CYCLES_PER_MATRIX
    )
    if not direct:
        lines, length = (n, m) if turned else (m, n)
        vectors = lines * (1 + length * 4 // target.vector_bytes)
        cycles += vectors * (problem.expression.cost + (8 if turned else 0))
        if problem.fold and problem.fold.kind == "best":
            cycles += lines * selection_cycles(problem.fold.size, length)
    return _Candidate(cycles * problem.matrices, transposed, problem, methods, direct, turned)


def _stores_directly(problem: Problem, method: Method) -> bool:
    """Whether the result is the sums as they are, or plus one array like them."""
    product, expression = problem.products[0], problem.expression
    operations = [term.name for term in expression.terms]
    if len(problem.outputs) > 1 or problem.surveys or method.segment < product.depth:
        return False
    if operations not in (["input"], ["input", "input", "add"]):
        return False
    if len(operations) == 3 and (sorted(expression.terms[2].arguments), *expression.results) != (
        [0, 1],
        2,
    ):
        return False

    def suits(view: View) -> bool:
        dense = method.inner or problem.columns == 1 or view.strides[-1] == view.element.size
        return view.element == product.accumulator and dense and not view.swapped

    return all(map(suits, (*problem.operands, *problem.outputs)))


def _is_one_tile(problem: Problem, method: Method) -> bool:
    staged = method.stage_lhs or method.stage_rhs
    whole = problem.products[0].depth <= method.chunk and problem.columns <= method.tile_columns
    return not staged and whole and problem.rows == method.tile_rows


def finish_for(problem: Problem, turned: bool, target: Target) -> AnyFinish:
    def access(view: View) -> Strided:
        if view.crossed:
            return Strided(view.element, "crossed", view.swapped)
        return Strided.of(view.element, view.strides[-2 if turned else -1], view.swapped)

    sums = [Strided(product.accumulator) for product in problem.products]
    surveys = [
        Strided(surveyed.result, "dense" if of_rows == turned else "uniform")
        for surveyed, of_rows in problem.surveys
    ]
    inputs = (*sums, *surveys, *map(access, problem.operands))
    outputs, fold = tuple(map(access, problem.outputs)), problem.fold
    if fold is None:
        return Finish(target, problem.expression, inputs, outputs)
    if fold.ranking:
        return Selector(target, problem.expression, inputs, outputs, fold.ranking, fold.size == 1)
    if fold.kind == "columns":
        return ColumnTotals(target, problem.expression, inputs, outputs)
    pairs = zip(outputs, problem.folded_outputs, strict=True)
    outputs = tuple(x._replace(spacing="uniform") if folded else x for x, folded in pairs)
    return RowTotals(target, problem.expression, inputs, outputs)
