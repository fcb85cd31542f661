"""A plan for the largest sizes of a range, made to serve all of it.

Its choices stay. Its tiles and blocks become formulas, which cut the real sizes as evenly.
"""

from dataclasses import replace

from matmill.cpu.gemm.blocking import Blocking, Cutter
from matmill.cpu.gemm.method import Method
from matmill.cpu.gemm.plan import Plan, finish_for
from matmill.cpu.gemm.problem import Problem
from matmill.layout.axes import ceil_div, even_share, round_up
from matmill.layout.sizes import largest, maximum, minimum, smallest


def fitted(plan: Plan, problem: Problem) -> Plan | None:
    """`plan` is for `problem.at_largest()`. None if it cannot serve this call's sizes."""
    if plan.problem is problem:
        return plan
    methods, blocks = plan.methods, plan.blocks
    if blocks.split and problem.products[0].depth <= methods[0].segment:
        return None
    if blocks.strip:
        if not (sharded := _with_even_shards(plan, problem)):
            return None
        blocks = sharded
    elif plan.stacked:
        methods = (methods[0]._replace(tile_rows=problem.rows),)
        blocks = blocks._replace(rows=blocks.rows // plan.problem.rows * problem.rows)
    elif methods and not problem.is_triangle:
        methods, blocks = _cut_evenly(plan, problem)
    finish = plan.finish and finish_for(problem, plan.turned, plan.target)
    return replace(plan, problem=problem, methods=methods, blocks=blocks, finish=finish)


def _cut_evenly(plan: Plan, problem: Problem) -> tuple[tuple[Method, ...], Blocking]:
    """Into as many blocks as at the largest sizes, so that the threads stay as busy."""
    methods, (rows, columns), cutter = (
        plan.methods,
        plan.blocks[:2],
        Cutter(plan.problem, plan.methods),
    )
    m, n, unit = problem.rows, problem.columns, cutter.row_unit
    is_one_height = all(method.tile_rows == unit for method in methods)
    if is_one_height and smallest(m) <= unit * (unit - 1):  # Beyond that it is always `unit`.
        even = minimum(m, unit) if methods[0].on_matrix_unit else even_share(m, unit)
        unit = maximum(minimum(even, unit), 1)
        methods = tuple(method._replace(tile_rows=unit) for method in methods)
    if smallest(m) < largest(m):
        rows = round_up(ceil_div(m, ceil_div(largest(m), rows)), unit)
    if smallest(n) < largest(n):
        across = cutter.column_unit if columns % cutter.span_unit else cutter.span_unit
        columns = round_up(ceil_div(n, ceil_div(largest(n), columns)), across)
    return methods, plan.blocks._replace(rows=rows, columns=columns)


def _with_even_shards(plan: Plan, problem: Problem) -> Blocking | None:
    """The last shard of a top-k must have k values too."""
    assert problem.fold
    _, axis, count, _ = problem.fold
    length, block = problem.shape[axis], plan.blocks[:2][axis]
    if smallest(length) == largest(length):
        return plan.blocks
    strip = ceil_div(ceil_div(length, block), plan.strips)
    if plan.strips > 1 and (length - 1) % (strip * block) + 1 < count:
        return None
    return plan.blocks._replace(strip=strip)
