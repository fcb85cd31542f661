"""What is to be computed, in terms of strides, with nothing yet decided."""

import math
from itertools import chain, zip_longest
from typing import NamedTuple

from matmill.cpu.gemm.kernels.outliers import planes_for
from matmill.expr.expression import Expression
from matmill.expr.reductions import Reduction
from matmill.expr.tables import Table, tables_for
from matmill.formats.elements import flipped
from matmill.formats.header import Layout
from matmill.jit.types import Type, i8
from matmill.layout.axes import Axis, Gather, Shape, Strides, merge_axes, planned_stride
from matmill.layout.sizes import Dim, is_symbolic, largest
from matmill.targets.target import Target

#: Element-wise work on rows that are so short goes down the columns, whose vectors are full.
_SHORT_ROW = 4

#: With fewer results, filling a table of 256 takes a good part of what it saves.
_WORTH_TABLES = 4096


class View(NamedTuple):
    """An array of the job, with a stride for each axis of the result: (*batch, rows, columns)."""

    slot: int
    element: Type
    strides: Strides
    swapped: bool = False
    offset: int = 0
    #: Whether each pair of columns is in reverse order. Its strides are as if they were not.
    crossed: bool = False

    def at_largest(self) -> "View":
        if not is_symbolic(self.strides):
            return self
        return self._replace(strides=tuple(map(planned_stride, self.strides)))


#: A view with this slot is the length of the sum of the product whose number is its offset.
DEPTH_SLOT = -1


class Statistic(NamedTuple):
    """A number that the epilogue needs for each line of a factor: its sum or its int8 scale."""

    result: Type
    #: Its place among the problem's statistics.
    number: int
    #: A factor for a sum.
    times: int = 1
    #: For scales: how many outliers of a line may be set apart.
    outliers: int = 0

    @property
    def planes(self) -> int:
        """How many numbers it may give for each line."""
        return planes_for(self.outliers)


class Factor(NamedTuple):
    """One side of a product. Its view's stride is zero along the other side's lines."""

    view: View
    depth_stride: int
    #: The layout, if it is prepacked.
    layout: Layout | None = None
    statistic: Statistic | None = None
    #: Whether the dot gets its bytes with the other signedness, 128 away from their values.
    flips: bool = False
    gather: Gather | None = None
    #: Whether its conjugate is meant.
    conjugated: bool = False

    def at_largest(self) -> "Factor":
        gather = self.gather and Gather(int(self.gather.run), self.gather.outer)
        along_k = planned_stride(self.depth_stride)
        return self._replace(view=self.view.at_largest(), depth_stride=along_k, gather=gather)

    @property
    def in_panels(self) -> bool:
        """Whether strides alone do not describe it."""
        return self.layout is not None and self.layout.width > 1

    @property
    def quantizes(self) -> bool:
        """Whether each line is rounded to int8, by its measured scale."""
        return self.statistic is not None and self.statistic.result.is_float

    @property
    def element(self) -> Type:
        """The type of the values that are multiplied."""
        element = i8 if self.quantizes else self.view.element
        return flipped(element) if self.flips else element

    @property
    def is_raw(self) -> bool:
        """Whether a microkernel could read the values where they are."""
        return not (self.view.swapped or self.flips or self.quantizes or self.gather)


class Product(NamedTuple):
    lhs: Factor
    rhs: Factor
    depth: int
    accumulator: Type
    #: The type to which lhs may be rounded, where that allows a faster instruction.
    narrowed: Type | None = None

    @property
    def factors(self) -> tuple[Factor, Factor]:
        """A *side* is an index into this."""
        return self.lhs, self.rhs

    def at_largest(self) -> "Product":
        """A symbolic depth of narrow elements is odd, so that no plan counts on whole pairs."""
        is_odd = type(self.depth) is Dim and self.lhs.view.element.size < self.accumulator.size
        depth = largest(self.depth) | is_odd
        return Product(self.lhs.at_largest(), self.rhs.at_largest(), depth, *self[3:])


class Problem(NamedTuple):
    """outputs = expression(each product's sums, then the statistics, then the operands)"""

    shape: Shape
    products: tuple[Product, ...]
    operands: tuple[View, ...]
    outputs: tuple[View, ...]
    expression: Expression
    #: Its axis counts from the end. A reduced output has the results along that axis.
    reduction: Reduction | None = None
    #: Whether the results below the diagonal may be anything.
    is_triangle: bool = False

    @property
    def rows(self) -> int:
        return self.shape[-2]

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def matrices(self) -> int:
        return math.prod(self.shape[:-2])

    @property
    def reduced_outputs(self) -> list[bool]:
        """For each output, whether it has the results of a reduction that its job cannot use."""
        is_final = self.reduction and self.reduction.kind != "rows"
        reductions = self.expression.reductions if is_final else ()
        return [result in reductions for result in self.expression.results]

    @property
    def statistics(self) -> list[tuple[Statistic, bool]]:
        """The statistics in the expression's order, each with whether it is one per row."""
        sides = [(p.lhs.statistic, True) for p in self.products]
        sides += [(p.rhs.statistic, False) for p in self.products]
        return sorted(((s, rows) for s, rows in sides if s), key=lambda pair: pair[0].number)

    @property
    def is_symbolic(self) -> bool:
        factors = [factor for product in self.products for factor in product.factors]
        views = *self.operands, *self.outputs, *(factor.view for factor in factors)
        along_k = [x.depth_stride for x in factors] + [x.depth for x in self.products]
        return is_symbolic(chain(self.shape, along_k, *(view.strides for view in views)))

    def tables(self, target: Target) -> tuple[Table, ...]:
        """The parts of the expression that an epilogue should look up."""
        if not target.isa.picks_floats or largest(math.prod(self.shape)) < _WORTH_TABLES:
            return ()
        inputs = sum(term.name == "input" for term in self.expression.terms)
        operands = enumerate(self.operands, inputs - len(self.operands))
        scalars = [n for n, x in operands if all(type(s) is int and not s for s in x.strides)]
        return tables_for(self.expression, scalars)

    def at_largest(self) -> "Problem":
        """What the planner sees. A plan for it must be `fitted` to the real sizes."""
        if not self.is_symbolic:
            return self
        return self._replace(
            shape=tuple(map(largest, self.shape)),
            products=tuple(product.at_largest() for product in self.products),
            operands=tuple(view.at_largest() for view in self.operands),
            outputs=tuple(view.at_largest() for view in self.outputs),
            reduction=self.reduction and self.reduction._replace(size=largest(self.reduction.size)),
        )

    def transposed(self) -> "Problem":
        """The same values, as (b.T @ a.T).T."""
        axes = self._axes()
        swapped = self._over([*axes[:-2], axes[-1], axes[-2]])
        return swapped._replace(
            products=tuple(p._replace(lhs=p.rhs, rhs=p.lhs) for p in swapped.products),
            reduction=self.reduction and self.reduction._replace(axis=-3 - self.reduction.axis),
        )

    def simplified(self) -> "Problem":
        """The same values over fewer axes: a batch that shares its rhs becomes more rows."""
        if self.products and len(self.shape) == 2:
            return self
        *batch, rows, columns = axes = self._axes()
        if not self.products:
            return self._in_memory_order(axes)
        batch = merge_axes(batch)
        keeps_rows = self.is_triangle or (self.reduction and self.reduction.axis == -2)
        if not keeps_rows and not any(p.lhs.in_panels for p in self.products):
            for axis in sorted(batch, key=lambda axis: abs(axis.strides[0])):
                shares_rhs = not any(axis.strides[1 : 2 * len(self.products) : 2])
                if shares_rhs and (rows.length == 1 or axis.encloses(rows)):
                    (rows,) = merge_axes([axis, rows])
                    batch.remove(axis)
        return self._over([*batch, rows, columns])

    def _in_memory_order(self, axes: list[Axis]) -> "Problem":
        """A reduction's axis stays apart, and goes where its kernel wants it."""
        reduction, still = self.reduction, Axis(1, (0,) * len(axes[0].strides))
        reduced = [axes.pop(reduction.axis)] if reduction else []
        axes = merge_axes(sorted(axes, key=lambda axis: -abs(axis.strides[-1])))
        axes = [still] * (2 - len(axes) - len(reduced)) + axes
        rows, columns = (largest(axis.length) for axis in (axes + reduced)[-2:])
        if not reduction and columns <= _SHORT_ROW and rows > 4 * columns:
            return self._in_pairs(axes) or self._over([*axes[:-2], axes[-1], axes[-2]])
        if reduction and reduction.kind == "columns":
            result = self._over([*axes[:-1], *reduced, axes[-1]])
            return result._replace(reduction=reduction._replace(axis=-2))
        reduction = reduction and reduction._replace(axis=-1)
        return self._over(axes + reduced)._replace(reduction=reduction)

    def _in_pairs(self, axes: list[Axis]) -> "Problem | None":
        """Rows of two as one long row, if only operands that reverse them stood in the way."""
        *outer, (length, strides) = axes
        crossed = [x == -view.element.size for view, x in zip(self.operands, strides, strict=False)]
        forwards = [-x if flag else x for x, flag in zip_longest(strides, crossed)]
        if length != 2 or not outer[-1].encloses(pair := Axis(2, tuple(forwards))):
            return None
        merged = merge_axes([*outer, pair])
        result = self._over([Axis(1, (0,) * len(strides))] * (len(merged) < 2) + merged)
        operands = zip(result.operands, crossed, strict=True)
        return result._replace(operands=tuple(x._replace(crossed=flag) for x, flag in operands))

    def _axes(self) -> list[Axis]:
        factors = [factor.view for product in self.products for factor in product.factors]
        strides = [view.strides for view in (*factors, *self.operands, *self.outputs)]
        return [Axis(*axis) for axis in zip(self.shape, zip(*strides, strict=True), strict=True)]

    def _over(self, axes: list[Axis]) -> "Problem":
        """The inverse of `_axes`."""
        strides = zip(*[axis.strides for axis in axes], strict=True)

        def view(old: View) -> View:
            return View(old.slot, old.element, next(strides), old.swapped, old.offset)

        def factor(old: Factor) -> Factor:
            return Factor(view(old.view), *old[1:])

        shape = tuple([axis.length for axis in axes])
        products = tuple([Product(factor(p.lhs), factor(p.rhs), *p[2:]) for p in self.products])
        operands, outputs = tuple(map(view, self.operands)), tuple(map(view, self.outputs))
        return Problem(shape, products, operands, outputs, *self[4:])
