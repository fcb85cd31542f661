"""The steps of a contraction. For each pair, the cheapest of a few arrangements is chosen."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from matmill.api.permute import tiling_for
from matmill.cpu.abi.job import FIRST_SLOT
from matmill.cpu.schedule.problem import Gather, Problem
from matmill.cpu.schedule.tiling import Tiling
from matmill.formats.elements import DTYPES, Array, DType, arithmetic, element_of
from matmill.graph.products import Frame
from matmill.layout.axes import Axis, compact_strides, merge_axes
from matmill.layout.overlap import stand_in
from matmill.lower.product import Argument, Lowering
from matmill.lower.subscripts import Equation, Labels
from matmill.ops.launch import plan_here

#: Shorter runs of k are not worth gathering.
_SHORTEST_RUN = 16
#: A copy, in the planner's cycles: a launch, and then for each byte, fresh pages included.
_COPY_CYCLES = (6000, 0.35)


class Labelled(NamedTuple):
    """An array by its labels. Those of length 1 are left out."""

    #: Arrays are numbered: the operands, the constant one, the result, and then temporaries.
    number: int
    dtype: DType
    strides: dict[int, int]

    def order(self, labels: Sequence[int]) -> Labels:
        """Some labels as they lie in this array, outermost first."""
        return tuple(sorted(labels, key=lambda label: -abs(self.strides[label])))


class Step(NamedTuple):
    work: Problem | Tiling
    #: The last is written.
    arrays: tuple[int, ...]


class Schedule:
    def __init__(
        self,
        equation: Equation,
        lengths: dict[int, int],
        operands: Sequence[Array],
        path: list[tuple[int, ...]],
        dtype: DType,
        out: Array | None,
    ) -> None:
        self.lengths, self.dtype = lengths, dtype
        self.steps: list[Step] = []
        #: The items and the type of each temporary.
        self.temporaries: list[tuple[int, DType]] = []
        self._one, self._result = len(operands), len(operands) + 1
        self._output = tuple(label for label in equation.output if lengths[label] > 1)
        self._out = None if out is None else _term(self._result, equation.output, out)

        terms = [
            _term(i, *pair) for i, pair in enumerate(zip(equation.inputs, operands, strict=True))
        ]
        for step in path:
            chosen = [terms.pop(index) for index in sorted(step, reverse=True)]
            while len(chosen) > 1 or (chosen[0].number != self._result and not terms):
                a, b = chosen.pop(), chosen.pop() if chosen else self._ones()
                chosen.append(self._contract(a, b, [*terms, *chosen]))
            terms += chosen
        #: The result's strides, if it is for us to choose them.
        self.strides = tuple(
            terms[0].strides.get(label, dtype.itemsize) for label in equation.output
        )

    def _ones(self) -> Labelled:
        return Labelled(self._one, self.dtype, {})

    def _contract(self, a: Labelled, b: Labelled, others: list[Labelled]) -> Labelled:
        needed = set(self._output).union(*(term.strides for term in others))
        if b.number != self._one:  # What only one of them has is summed first.
            if a.strides.keys() - b.strides.keys() - needed:
                a = self._contract(a, self._ones(), [b, *others])
            if b.strides.keys() - a.strides.keys() - needed:
                b = self._contract(b, self._ones(), [a, *others])
        summed = [label for label in a.strides if label not in needed]
        b = b._replace(strides=dict.fromkeys(summed, 0) | b.strides)
        batch = a.order([label for label in a.strides if label in b.strides and label in needed])
        rows = a.order([label for label in a.strides if label not in b.strides])
        columns = b.order([label for label in b.strides if label not in a.strides])

        dtype = DTYPES[arithmetic(element_of(self.dtype))] if others else self.dtype
        natural = self._compact(-1, dtype, (*batch, *rows, *columns))
        final = None if others else self._out or self._compact(self._result, dtype, self._output)
        if not summed:
            result = final or self._new(natural)
            self.steps.append(
                Step(self._elementwise(result, a, b), (a.number, b.number, result.number))
            )
            return result

        _, problem, new_a, new_b, result = min(
            self._arrangements(a, b, (batch, rows, columns, tuple(summed)), natural, final),
            key=lambda arrangement: arrangement[0],
        )
        a, b = (
            old if new is old else self._copy(old, self._new(new))
            for old, new in ((a, new_a), (b, new_b))
        )
        if result is natural:
            result = (
                natural._replace(number=self._result)
                if final and not self._out
                else self._new(natural)
            )
        self.steps.append(Step(problem, (a.number, b.number, result.number)))
        return self._copy(result, final) if final and result.number != self._result else result

    def _arrangements(
        self,
        a: Labelled,
        b: Labelled,
        labels: tuple[Labels, ...],
        natural: Labelled,
        final: Labelled | None,
    ) -> Iterator[tuple[float, Problem, Labelled, Labelled, Labelled]]:
        """Each with its cost: operands in place or permuted first, and either layout of result."""
        batch, rows, columns, summed = labels
        for result in (final, natural) if final else (natural,):
            for depth in dict.fromkeys((a.order(summed), b.order(summed))):
                new_a = self._compact(-1, a.dtype, (*batch, *result.order(rows), *depth))
                new_bs = [
                    self._compact(-1, b.dtype, (*batch, *order))
                    for order in (
                        (*depth, *result.order(columns)),
                        (*result.order(columns), *depth),
                    )
                ]
                for lhs, rhs in itertools.product((a, new_a), (b, *new_bs)):
                    copied = [new for new, old in ((lhs, a), (rhs, b)) if new is not old]
                    copied += [result] if final and self._out and result is natural else []
                    cycles = sum(map(self._copy_cycles, copied))
                    # A result in C order is worth a little.
                    handicap = 1.03 if result is natural else 1
                    for problem in self._products(
                        (lhs, rhs, result), (batch, rows, columns, depth)
                    ):
                        yield (
                            handicap * (cycles + plan_here(problem).cycles),
                            problem,
                            lhs,
                            rhs,
                            result,
                        )

    def _products(
        self, terms: tuple[Labelled, Labelled, Labelled], labels: tuple[Labels, ...]
    ) -> Iterator[Problem]:
        """One axis of m and one of n make the matrices. The others join the batch."""
        a, b, result = terms
        batch, rows, columns = (self._axes(result.order(group), terms) for group in labels[:3])
        depths = [self._axes(labels[3], [term]) for term in (a, b)]
        narrow = min(a.dtype.itemsize, b.dtype.itemsize) <= 2
        gathers = []
        for *outer, (run, _) in depths:
            if outer and (run < _SHORTEST_RUN or (narrow and run % 8)):
                return
            gathers.append(Gather(run, tuple((n, s) for n, (s,) in outer)) if outer else None)
        k = math.prod(axis.length for axis in depths[0])
        for row, column in itertools.product(_inner_choices(rows, 0), _inner_choices(columns, 1)):
            outer_axes = [
                axis for axis in (*batch, *rows, *columns) if axis is not row and axis is not column
            ]
            lengths, *strides = zip(*((n, *s) for n, s in (*outer_axes, row, column)), strict=True)
            a_strides = (*strides[0][:-1], depths[0][-1].strides[0])
            b_strides = (*strides[1][:-2], depths[1][-1].strides[0], strides[1][-1])
            lhs = Argument(stand_in((*lengths[:-1], k), a_strides, a.dtype), FIRST_SLOT, gathers[0])
            rhs_shape = (*lengths[:-2], k, lengths[-1])
            rhs = Argument(stand_in(rhs_shape, b_strides, b.dtype), FIRST_SLOT + 1, gathers[1])
            lowering = Lowering(Frame(lengths))
            value = lowering.product(lhs, rhs, result.dtype)
            yield lowering.problem(
                [value], [lowering.frame.strided(result.dtype, strides[2], FIRST_SLOT + 2)]
            )

    def _elementwise(self, result: Labelled, *factors: Labelled) -> Problem:
        """The product of `factors`, with nothing summed."""
        *arrays, out = (self._stand_in(term, tuple(result.strides)) for term in (*factors, result))
        lowering, type = Lowering(Frame.of(out.shape)), arithmetic(element_of(result.dtype))
        values = [
            lowering.array(Argument(array, slot)) for slot, array in enumerate(arrays, FIRST_SLOT)
        ]
        value = lowering.expression.apply("multiply" if values[1:] else "cast", type, *values)
        return lowering.problem([value], [lowering.view(Argument(out, FIRST_SLOT + len(arrays)))])

    def _copy(self, source: Labelled, destination: Labelled) -> Labelled:
        labels = tuple(destination.strides)
        tiling = tiling_for(self._stand_in(destination, labels), self._stand_in(source, labels))
        work = tiling or self._elementwise(destination, source)
        self.steps.append(Step(work, (source.number, destination.number)))
        return destination

    def _copy_cycles(self, term: Labelled) -> float:
        return _COPY_CYCLES[0] + _COPY_CYCLES[1] * self._items(term) * term.dtype.itemsize

    def _new(self, layout: Labelled) -> Labelled:
        self.temporaries.append((self._items(layout), layout.dtype))
        return layout._replace(number=self._result + len(self.temporaries))

    def _compact(self, number: int, dtype: DType, labels: Labels) -> Labelled:
        strides = compact_strides(tuple(self.lengths[label] for label in labels), dtype.itemsize)
        return Labelled(number, dtype, dict(zip(labels, strides, strict=True)))

    def _items(self, term: Labelled) -> int:
        return math.prod(self.lengths[label] for label in term.strides)

    def _axes(self, labels: Labels, terms: Sequence[Labelled]) -> list[Axis]:
        strides = (tuple(term.strides.get(label, 0) for term in terms) for label in labels)
        return merge_axes(map(Axis, map(self.lengths.__getitem__, labels), strides))

    def _stand_in(self, term: Labelled, labels: Labels) -> Array:
        shape = tuple(self.lengths[label] for label in labels)
        return stand_in(shape, tuple(term.strides.get(label, 0) for label in labels), term.dtype)


def _term(number: int, labels: Labels, array: Array) -> Labelled:
    """A label that repeats is a diagonal, whose stride is the sum."""
    strides: dict[int, int] = {}
    for label, length, stride in zip(labels, array.shape, array.strides, strict=True):
        if length > 1:
            strides[label] = strides.get(label, 0) + stride
    return Labelled(number, array.dtype, strides)


def _inner_choices(axes: list[Axis], operand: int) -> list[Axis]:
    """The longest axis, and those along which the operand and the result move least."""
    if not axes:
        return [Axis(1, (0, 0, 0))]
    closest = min(axes, key=lambda axis: abs(axis.strides[operand]))
    return list(dict.fromkeys((max(axes), closest, axes[-1])))
