"""The plan of a GEMM: its orientation, methods, blocks and epilogue.

For a range it is made at the largest sizes, and `fitted` turns its tiles and blocks into formulas.
"""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from matmill.cpu.gemm.blocking import Blocker, Blocking
from matmill.cpu.gemm.kernels.epilogue import Epilogue
from matmill.cpu.gemm.method import Method
from matmill.cpu.gemm.problem import Problem, View
from matmill.cpu.reduce.topk import TopKEpilogue
from matmill.cpu.reduce.totals import ColumnReduction, RowReduction
from matmill.formats.strided import Strided
from matmill.layout.axes import ceil_div, even_share, round_up
from matmill.layout.sizes import largest, maximum, minimum, smallest
from matmill.lazy import lazy
from matmill.targets.host import Caches
from matmill.targets.target import Target

AnyEpilogue: TypeAlias = Epilogue | RowReduction | ColumnReduction | TopKEpilogue


@dataclass(frozen=True)
class Plan:
    target: Target
    caches: Caches
    #: As it is computed: simplified, and transposed if `transposed`.
    problem: Problem
    transposed: bool
    methods: tuple[Method, ...]
    blocks: Blocking
    #: None if the microkernel stores the result itself.
    epilogue: AnyEpilogue | None
    #: Whether the epilogue runs down the columns, as the output lies.
    turned: bool
    #: Whether the microkernel's tiles are the matrices of the last batch axis.
    stacked: bool
    thread_limit: int
    threads: int
    cycles: float
    #: Whether other layers push its prepacked operands out of the cores' own caches.
    is_layer: bool = False
    #: The factors that were packed beforehand: the product's number, the side, and a slot.
    packed_before: tuple[tuple[int, int, int], ...] = ()
    #: Which of the two jobs of a split product this is.
    phase: Literal["whole", "segments", "total"] = "whole"
    #: The slot of the sums that those two exchange.
    segments_slot: int = 0
    #: If it serves a range: the plan for the largest sizes, from which it was fitted.
    largest: "Plan | None" = None

    @lazy
    def at_largest(self) -> "Plan":
        """For choices that affect only speed."""
        top = self.largest or self
        return replace(self, problem=top.problem, methods=top.methods, blocks=top.blocks)

    @property
    def shards(self) -> int:
        """The number of shards into which a top-k cuts each row."""
        if not (self.problem.reduction and self.blocks.shard):
            return 1
        axis = self.problem.reduction.axis
        return ceil_div(self.problem.shape[axis], self.blocks.shard * self.blocks[:2][axis])


def epilogue_for(problem: Problem, turned: bool, target: Target) -> AnyEpilogue:
    def access(view: View) -> Strided:
        if view.crossed:
            return Strided(view.element, "crossed", view.swapped)
        return Strided.of(view.element, view.strides[-2 if turned else -1], view.swapped)

    sums = [Strided(product.accumulator) for product in problem.products]
    statistics = [
        Strided(statistic.result, "dense" if of_rows == turned else "uniform")
        for statistic, of_rows in problem.statistics
    ]
    inputs = (*sums, *statistics, *map(access, problem.operands))
    outputs, reduction = tuple(map(access, problem.outputs)), problem.reduction
    if reduction is None:
        return Epilogue(target, problem.expression, inputs, outputs, problem.tables(target))
    if reduction.ranking:
        ranking, is_single = reduction.ranking, reduction.size == 1
        return TopKEpilogue(target, problem.expression, inputs, outputs, ranking, is_single)
    if reduction.kind == "columns":
        return ColumnReduction(target, problem.expression, inputs, outputs)
    pairs = zip(outputs, problem.reduced_outputs, strict=True)
    outputs = tuple(x._replace(spacing="uniform") if reduced else x for x, reduced in pairs)
    return RowReduction(target, problem.expression, inputs, outputs)


def fitted(plan: Plan, problem: Problem) -> Plan | None:
    """`plan` is for `problem.at_largest()`. None if it cannot serve this call's sizes."""
    if plan.problem is problem:
        return plan
    methods, blocks = plan.methods, plan.blocks
    if blocks.shard:
        if not (sharded := _with_even_shards(plan, problem)):
            return None
        blocks = sharded
    elif plan.stacked:
        methods = (methods[0]._replace(tile_rows=problem.rows),)
        blocks = blocks._replace(rows=blocks.rows // plan.problem.rows * problem.rows)
    elif methods and not problem.is_triangle:
        methods, blocks = _cut_evenly(plan, problem)
    epilogue = plan.epilogue and epilogue_for(problem, plan.turned, plan.target)
    plan = replace(plan, largest=plan, problem=problem, epilogue=epilogue)
    return replace(plan, methods=methods, blocks=blocks)


def _cut_evenly(plan: Plan, problem: Problem) -> tuple[tuple[Method, ...], Blocking]:
    """Keep the number of blocks that the largest sizes have, so that threads stay as busy."""
    methods, (rows, columns) = plan.methods, plan.blocks[:2]
    blocker = Blocker(plan.problem, methods)
    m, n, unit = problem.rows, problem.columns, blocker.row_unit
    is_one_height = all(method.tile_rows == unit for method in methods)
    if is_one_height and smallest(m) <= unit * (unit - 1):  # Beyond that it is always `unit`.
        even = minimum(m, unit) if methods[0].on_matrix_unit else even_share(m, unit)
        unit = maximum(minimum(even, unit), 1)
        methods = tuple(method._replace(tile_rows=unit) for method in methods)
    if smallest(m) < largest(m):
        rows = round_up(ceil_div(m, ceil_div(largest(m), rows)), unit)
    if smallest(n) < largest(n):
        across = blocker.column_unit if columns % blocker.span_unit else blocker.span_unit
        columns = round_up(ceil_div(n, ceil_div(largest(n), columns)), across)
    return methods, plan.blocks._replace(rows=rows, columns=columns)


def _with_even_shards(plan: Plan, problem: Problem) -> Blocking | None:
    """The last shard of a top-k must have k values too."""
    assert problem.reduction
    _, axis, count, _ = problem.reduction
    length, block = problem.shape[axis], plan.blocks[:2][axis]
    if smallest(length) == largest(length):
        return plan.blocks
    shard = ceil_div(ceil_div(length, block), plan.shards)
    if plan.shards > 1 and (length - 1) % (shard * block) + 1 < count:
        return None
    return plan.blocks._replace(shard=shard)
