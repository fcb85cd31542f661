"""The plan for a whole problem: its orientation, methods, blocks and finish."""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from matmill.cpu.gemm.blocking import Blocking
from matmill.cpu.gemm.kernels.epilogue import Finish
from matmill.cpu.gemm.method import Method
from matmill.cpu.gemm.problem import Problem, View
from matmill.cpu.reduce.columns import ColumnTotals
from matmill.cpu.reduce.rows import RowTotals
from matmill.cpu.reduce.topk import Selector
from matmill.formats.strided import Strided
from matmill.layout.axes import ceil_div
from matmill.layout.sizes import largest
from matmill.lazy import lazy
from matmill.targets.host import Caches
from matmill.targets.target import Target

AnyFinish: TypeAlias = Finish | RowTotals | ColumnTotals | Selector


@dataclass(frozen=True)
class Plan:
    target: Target
    caches: Caches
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
    #: The factors that were staged beforehand: the product's number, the side, and a slot.
    staged_before: tuple[tuple[int, int, int], ...] = ()
    #: Which of the two jobs of a split product this is.
    phase: Literal["whole", "segments", "total"] = "whole"
    #: The slot of the sums that those two exchange.
    segments_slot: int = 0

    @lazy
    def at_largest(self) -> "Plan":
        """For the choices that only speed depends on."""
        if not self.problem.is_symbolic:
            return self
        methods = tuple(x._replace(tile_rows=largest(x.tile_rows)) for x in self.methods)
        rows, columns = map(largest, self.blocks[:2])
        blocks = self.blocks._replace(rows=rows, columns=columns)
        return replace(self, problem=self.problem.at_largest(), methods=methods, blocks=blocks)

    @property
    def strips(self) -> int:
        """In how many the best of a row are selected."""
        if not (self.problem.fold and self.blocks.strip):
            return 1
        axis = self.problem.fold.axis
        return ceil_div(self.problem.shape[axis], self.blocks.strip * self.blocks[:2][axis])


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
