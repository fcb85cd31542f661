"""A sharded top-k as two jobs: the best of each shard, and then the best of those."""

import math
from dataclasses import replace
from itertools import compress

from matmill.cpu.gemm.plan import Plan, epilogue_for
from matmill.cpu.gemm.planner import plan_product
from matmill.cpu.gemm.problem import Problem, View
from matmill.expr.expression import ExpressionBuilder
from matmill.expr.reductions import BEST_INDEX, BEST_VALUE
from matmill.jit.types import i64
from matmill.layout.axes import Strides, compact_strides


def sharded_plans(plan: Plan, slot: int) -> tuple[Plan, Plan, int]:
    """Both take one more array, in `slot`, whose size in bytes comes last."""
    problem, reduction, terms = plan.problem, plan.problem.reduction, plan.problem.expression.terms
    assert reduction
    shape = (*problem.shape[:-2], problem.shape[-3 - reduction.axis], plan.shards * reduction.size)
    best = problem.expression.reductions[0]
    type, entries = terms[terms[best].arguments[0]].type, math.prod(shape)
    indices = View(slot, i64, compact_strides(shape, i64.size))
    values = View(slot, type, compact_strides(shape, type.size), offset=entries * i64.size)

    def turned(view: View) -> View:
        """Swap between the problem's order of axes and the one that has the reduction last."""
        *batch, rows, columns = view.strides
        swapped: Strides = (*batch, columns, rows)
        return view if reduction.axis == -1 else view._replace(strides=swapped)

    results = list(zip(problem.expression.results, problem.outputs, strict=True))
    final = list(compress(results, problem.reduced_outputs))
    others = [pair for pair in results if pair not in final]
    builder = ExpressionBuilder()
    for term in terms:
        builder.add(term)
    wanted = *[x for x, _ in others], best, builder.reduction(BEST_VALUE, type, best)
    outputs = *[view for _, view in others], turned(indices), turned(values)
    heats = problem._replace(expression=builder.build(*wanted), outputs=outputs)

    builder = ExpressionBuilder()
    index = builder.reduction(BEST_INDEX, i64, builder.input(0, type), builder.input(1, i64))
    winners = {BEST_INDEX: index, BEST_VALUE: builder.reduction(BEST_VALUE, type, index)}
    expression = builder.build(*[winners[terms[x].name] for x, _ in final])
    outputs = tuple(turned(view) for _, view in final)
    along_rows = reduction._replace(axis=-1)
    merging = Problem(shape, (), (values, indices), outputs, expression, along_rows)
    second = plan_product(merging, plan.target, plan.caches, plan.thread_limit)
    first = replace(plan, problem=heats, epilogue=epilogue_for(heats, plan.turned, plan.target))
    one_shard = second.blocks._replace(shard=second.blocks.shard * second.shards)
    return first, replace(second, blocks=one_shard), entries * (i64.size + type.size)
