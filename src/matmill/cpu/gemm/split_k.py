"""Split-K: one job sums each segment of k, and a second adds those and runs the epilogue."""

from dataclasses import replace
from typing import NamedTuple

from matmill.cpu.gemm.blocking import Blocker, Blocking
from matmill.cpu.gemm.plan import Plan
from matmill.cpu.gemm.prices import SLOW_L3
from matmill.cpu.gemm.problem import View
from matmill.cpu.runtime.job import threads_for
from matmill.layout.axes import CACHE_LINE, ceil_div, compact_strides, round_up
from matmill.layout.sizes import largest


class Segments(NamedTuple):
    """The sums of all segments, in an array of their own."""

    #: Those of the first.
    view: View
    #: From one to the next.
    stride: int
    number: int


def segments_of(plan: Plan) -> Segments:
    """The layout of the partial sums: by columns if an inner kernel feeds a turned epilogue."""
    (product,), (method,) = plan.problem.products, plan.methods
    *batch, m, n = plan.problem.shape
    size, by_columns = product.accumulator.size, plan.turned and method.inner
    lines, length = (n, m) if by_columns else (m, n)
    is_short = largest(length) * size < CACHE_LINE
    pitch = length * size if is_short else round_up(length * size, CACHE_LINE)
    matrix = round_up(lines * pitch, CACHE_LINE)
    within = (size, pitch) if by_columns else (pitch, size)
    strides = (*compact_strides(tuple(batch), matrix), *within)
    view = View(plan.segments_slot, product.accumulator, strides)
    return Segments(view, plan.problem.matrices * matrix, ceil_div(product.depth, method.segment))


def split_k_plans(plan: Plan, slot: int) -> tuple[Plan, Plan, int]:
    """Both take one more array, in `slot`, whose size in bytes comes last."""
    plan = replace(plan, segments_slot=slot)
    _, stride, number = segments_of(plan)
    cycles = largest(stride * number) * SLOW_L3.far_packed  # They are in other cores' caches.
    threads = threads_for(cycles, plan.thread_limit)
    problem, (rows, columns) = plan.at_largest.problem, plan.at_largest.blocks[:2]
    blocker = Blocker(problem, plan.at_largest.methods)
    others = problem.matrices * ceil_div(problem.columns, columns)
    thinner = ceil_div(problem.rows, ceil_div(threads, others))
    blocks = Blocking(min(rows, round_up(thinner, blocker.row_unit)), columns)
    total = replace(plan, phase="total", blocks=blocks, threads=threads, cycles=cycles)
    return replace(plan, phase="segments", epilogue=None), total, stride * number
