"""A selection in several strips as two jobs: the best of each strip, and the best of those."""

import math
from dataclasses import replace

from matmill.cpu.gemm.plan import Plan, finish_for
from matmill.cpu.gemm.planner import plan_product
from matmill.cpu.gemm.problem import Problem, View
from matmill.expr.expression import ExpressionBuilder
from matmill.expr.folds import BEST_INDEX, BEST_VALUE
from matmill.jit.types import i64
from matmill.layout.axes import Strides, compact_strides
from matmill.targets.host import Caches


def in_two_rounds(plan: Plan, slot: int, caches: Caches) -> tuple[Plan, Plan, int]:
    """Both take one more array, in `slot`, whose size in bytes comes last."""
    problem, fold, terms = plan.problem, plan.problem.fold, plan.problem.expression.terms
    assert fold
    shape = (*problem.shape[:-2], problem.shape[-3 - fold.axis], plan.strips * fold.size)
    best = problem.expression.folds[0]
    type, entries = terms[terms[best].arguments[0]].type, math.prod(shape)
    indices = View(slot, i64, compact_strides(shape, i64.size))
    values = View(slot, type, compact_strides(shape, type.size), offset=entries * i64.size)

    def turned(view: View) -> View:
        """Between the problem's order of axes, and the one that has the fold last."""
        *batch, rows, columns = view.strides
        swapped: Strides = (*batch, columns, rows)
        return view if fold.axis == -1 else view._replace(strides=swapped)

    results = list(zip(problem.expression.results, problem.outputs, strict=True))
    final = [pair for pair, folded in zip(results, problem.folded_outputs, strict=True) if folded]
    others = [pair for pair in results if pair not in final]
    builder = ExpressionBuilder()
    for term in terms:
        builder.add(term)
    heats = problem._replace(
        expression=builder.build(
            *[x for x, _ in others], best, builder.fold(BEST_VALUE, type, best)
        ),
        outputs=(*[view for _, view in others], turned(indices), turned(values)),
    )

    builder = ExpressionBuilder()
    index = builder.fold(BEST_INDEX, i64, builder.input(0, type), builder.input(1, i64))
    winners = {BEST_INDEX: index, BEST_VALUE: builder.fold(BEST_VALUE, type, index)}
    expression = builder.build(*[winners[terms[x].name] for x, _ in final])
    outputs = tuple(turned(view) for _, view in final)
    merging = Problem(shape, (), (values, indices), outputs, expression, fold._replace(axis=-1))
    second = plan_product(merging, plan.target, caches, plan.thread_limit)
    return (
        replace(plan, problem=heats, finish=finish_for(heats, plan.turned, plan.target)),
        replace(second, blocks=second.blocks._replace(strip=second.blocks.strip * second.strips)),
        entries * (i64.size + type.size),
    )
