"""Arranges a contraction as pairwise products, and chooses the cheapest layout for each."""

import itertools
import math
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from matmill.compiler.jobs.actions import Machine, Spec
from matmill.compiler.jobs.fused import GroupKey, plan_group
from matmill.compiler.ops.products import Frame, ProductOptions, are_mirrored
from matmill.cpu.gate.kernel import LONGEST
from matmill.cpu.gate.plan import FEWEST_ELEMENTS, GatePlan
from matmill.cpu.gemm.plan import Plan
from matmill.cpu.report import AnyPlan
from matmill.formats.elements import DTYPES, DType, arithmetic, element_of
from matmill.ir.subscripts import Equation, Labels
from matmill.layout.axes import Axis, Gather, compact_strides, merge_axes, planned_stride
from matmill.layout.sizes import is_symbolic, largest, smallest

#: Shorter runs of k are not worth gathering.
_SHORTEST_RUN = 16
#: A copy, in the planner's cycles: a launch, and then for each byte.
_COPY_CYCLES = (6000, 0.35)
#: From this size on, malloc reuses no memory, and each byte of new pages costs so much more.
_ALWAYS_NEW, _NEW_PAGES = 32 << 20, 0.6
#: The planner's prices are for whole matrices. Many small ones, stored through strides, cost more.
_SCATTERED = 1.15


class Labelled(NamedTuple):
    """An array by its labels. Those of length 1 are left out."""

    #: Arrays are numbered: the operands, the constant one, the result, and then temporaries.
    number: int
    dtype: DType
    strides: dict[int, int]

    def order(self, labels: Sequence[int]) -> Labels:
        """These labels in this array's memory order, outermost first."""
        return tuple(sorted(labels, key=lambda label: -abs(self.strides[label])))


class Pairing(NamedTuple):
    """A product if it has `gathers`. Else it multiplies two arrays item by item, or copies one."""

    #: The arrays' numbers, and how it sees them. The last is written.
    arrays: tuple[int, ...]
    specs: tuple[Spec, ...]
    gathers: tuple[Gather | None, Gather | None] | None = None
    #: As in `ProductOptions`.
    is_gate: bool = False

    @property
    def options(self) -> ProductOptions:
        assert self.gathers
        frame = Frame(self.specs[-1].shape)
        return ProductOptions(frame, gathers=self.gathers, is_gate=self.is_gate)


class Arrangement:
    def __init__(
        self,
        equation: Equation,
        lengths: dict[int, int],
        operands: Sequence[Spec],
        twins: Container[tuple[int, int]],
        path: list[tuple[int, ...]],
        dtype: DType,
        out: Spec | None,
        machine: Machine,
    ) -> None:
        self.lengths, self.dtype, self.machine = lengths, dtype, machine
        self.steps: list[Pairing] = []
        self._twins = twins
        self._one, self.result = len(operands), len(operands) + 1
        self._temporaries = itertools.count(self.result + 1)
        self._output = tuple(label for label in equation.output if lengths[label] > 1)
        self._out = None if out is None else _term(self.result, equation.output, out)

        terms = list(map(_term, itertools.count(), equation.inputs, operands))
        for step in path:
            chosen = [terms.pop(index) for index in sorted(step, reverse=True)]
            while len(chosen) > 1 or (chosen[0].number != self.result and not terms):
                a, b = chosen.pop(), chosen.pop() if chosen else self._ones()
                chosen.append(self._contract(a, b, [*terms, *chosen]))
            terms += chosen
        #: The result's strides, if it is for us to choose them.
        self.strides = tuple(terms[0].strides.get(x, dtype.itemsize) for x in equation.output)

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
        final = None if others else self._out or self._compact(self.result, dtype, self._output)
        if not summed:
            result = final or self._new(natural)
            return self._itemwise(result, *([a] if b.number == self._one else [a, b]))

        labels = batch, rows, columns, tuple(summed)
        # A product may be computed as its transpose, which then stores the other way round.
        turned = self._compact(-1, dtype, (*batch, *columns, *rows))
        layouts = final, natural, turned if rows and columns else None
        choice = a, b, labels, [layout for layout in layouts if layout]
        chosen = self._as_gate(*choice) or self._as_triangle(*choice) or self._cheapest(*choice)
        pairing, new_a, new_b, result = chosen
        a = a if new_a is a else self._itemwise(self._new(new_a), a)
        b = b if new_b is b else self._itemwise(self._new(new_b), b)
        if result is not final:
            is_result = final and not self._out
            result = result._replace(number=self.result) if is_result else self._new(result)
        self.steps.append(pairing._replace(arrays=(a.number, b.number, result.number)))
        return self._itemwise(final, result) if final and result.number != self.result else result

    def _as_gate(
        self, a: Labelled, b: Labelled, labels: tuple[Labels, ...], layouts: list[Labelled]
    ) -> tuple[Pairing, Labelled, Labelled, Labelled] | None:
        """If one is a tiny matrix that is applied in one pass, which no copy can improve on."""
        _, *others, depth = (math.prod(largest(self.lengths[i]) for i in x) for x in labels)
        if max(min(others), depth) > LONGEST or max(others) * depth < FEWEST_ELEMENTS:
            return None
        for result in layouts:
            pairing = next(self._products((a, b, result), labels, in_any_runs=True))
            pairing = pairing._replace(is_gate=any(pairing.options.gathers))
            if isinstance(self._plan(pairing), GatePlan):
                return pairing, a, b, result
        return None

    def _as_triangle(
        self, a: Labelled, b: Labelled, labels: tuple[Labels, ...], layouts: list[Labelled]
    ) -> tuple[Pairing, Labelled, Labelled, Labelled] | None:
        """If it is a matrix times its own transpose, which a copy of either would hide."""
        if (min(a.number, b.number), max(a.number, b.number)) not in self._twins:
            return None
        for result in layouts:
            for pairing in self._products((a, b, result), labels):
                lhs, rhs, _ = pairing.specs
                if are_mirrored(lhs[:2], rhs[:2], pairing.options):
                    return pairing, a, b, result
        return None

    def _cheapest(
        self, a: Labelled, b: Labelled, labels: tuple[Labels, ...], layouts: list[Labelled]
    ) -> tuple[Pairing, Labelled, Labelled, Labelled]:
        """Price each result layout, with the operands in place or permuted, and take the best."""
        least = math.inf
        batch, rows, columns, summed = labels
        for result in layouts:
            for depth in dict.fromkeys((a.order(summed), b.order(summed))):
                new_a = self._compact(-1, a.dtype, (*batch, *result.order(rows), *depth))
                across = result.order(columns)
                orders = (*batch, *depth, *across), (*batch, *across, *depth)
                new_bs = [self._compact(-1, b.dtype, order) for order in orders]
                for lhs, rhs in itertools.product((a, new_a), (b, *new_bs)):
                    copied = [new for new, old in ((lhs, a), (rhs, b)) if new is not old]
                    if layouts[0] is self._out and result is not self._out:
                        copied.append(result)
                    cycles = sum(map(self._copy_cycles, copied))
                    # A result in C order is worth a little.
                    handicap = 1 if result is layouts[0] else 1.03
                    groups = batch, rows, columns, depth
                    for pairing in self._products((lhs, rhs, result), groups):
                        total = (
                            handicap * (cycles + self._cycles(pairing)) if cycles < least else least
                        )
                        if total < least:
                            least, best = total, (pairing, lhs, rhs, result)
        return best

    def _cycles(self, pairing: Pairing) -> float:
        plan = self._plan(pairing)
        is_scattered = type(plan) is Plan and plan.epilogue and largest(plan.problem.matrices) > 1
        return plan.cycles * (_SCATTERED if is_scattered else 1)

    def _plan(self, pairing: Pairing) -> AnyPlan:
        (a, b, result), options = pairing.specs, pairing.options
        term = ("product", (0, 1), options, result.dtype, arithmetic(element_of(result.dtype)))
        recipe = GroupKey(options.frame, (a, b), (term,), ((2, result),))
        return plan_group(recipe, self.machine).plan

    def _products(
        self,
        terms: tuple[Labelled, Labelled, Labelled],
        labels: tuple[Labels, ...],
        in_any_runs: bool = False,
    ) -> Iterator[Pairing]:
        """Each way to choose one axis as m and one as n. The other axes join the batch."""
        a, b, result = terms
        batch, rows, columns = (self._axes(result.order(group), terms) for group in labels[:3])
        depths = [self._axes(labels[3], [term]) for term in (a, b)]
        narrow = min(a.dtype.itemsize, b.dtype.itemsize) <= 2
        gathers = []
        for *outer, (run, _) in depths:
            is_gathered = outer and not in_any_runs
            if is_gathered and (smallest(run) < _SHORTEST_RUN or (narrow and run % 8)):
                return
            if outer and not in_any_runs and is_symbolic([run, *(axis.length for axis in outer)]):
                return  # A table of its runs would tie the program to one size.
            gathers.append(Gather(run, tuple((n, s) for n, (s,) in outer)) if outer else None)
        k = math.prod(axis.length for axis in depths[0])
        for row, column in itertools.product(_inner_choices(rows, 0), _inner_choices(columns, 1)):
            outer_axes = [x for x in (*batch, *rows, *columns) if x is not row and x is not column]
            lengths, *strides = zip(*((n, *s) for n, s in (*outer_axes, row, column)), strict=True)
            a_strides = (*strides[0][:-1], depths[0][-1].strides[0])
            b_strides = (*strides[1][:-2], depths[1][-1].strides[0], strides[1][-1])
            lhs = Spec((*lengths[:-1], k), a_strides, a.dtype)
            rhs = Spec((*lengths[:-2], k, lengths[-1]), b_strides, b.dtype)
            specs = lhs, rhs, Spec(lengths, strides[2], result.dtype)
            yield Pairing((), specs, (gathers[0], gathers[1]))

    def _itemwise(self, result: Labelled, *factors: Labelled) -> Labelled:
        """The product of `factors`, with nothing summed."""
        terms, labels = (*factors, result), tuple(result.strides)
        numbers = tuple(term.number for term in terms)
        self.steps.append(Pairing(numbers, tuple(self._spec(term, labels) for term in terms)))
        return result

    def _copy_cycles(self, term: Labelled) -> float:
        size = largest(self._items(term)) * term.dtype.itemsize
        return _COPY_CYCLES[0] + size * (_COPY_CYCLES[1] + _NEW_PAGES * (size >= _ALWAYS_NEW))

    def _new(self, layout: Labelled) -> Labelled:
        return layout._replace(number=next(self._temporaries))

    def _compact(self, number: int, dtype: DType, labels: Labels) -> Labelled:
        strides = compact_strides(tuple(self.lengths[label] for label in labels), dtype.itemsize)
        return Labelled(number, dtype, dict(zip(labels, strides, strict=True)))

    def _items(self, term: Labelled) -> int:
        return math.prod(self.lengths[label] for label in term.strides)

    def _axes(self, labels: Labels, terms: Sequence[Labelled]) -> list[Axis]:
        strides = (tuple(term.strides.get(label, 0) for term in terms) for label in labels)
        return merge_axes(map(Axis, map(self.lengths.__getitem__, labels), strides))

    def _spec(self, term: Labelled, labels: Labels) -> Spec:
        shape = tuple(self.lengths[label] for label in labels)
        return Spec(shape, tuple(term.strides.get(label, 0) for label in labels), term.dtype)


def _term(number: int, labels: Labels, array: Spec) -> Labelled:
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
    longest = max(axes, key=lambda axis: (largest(axis.length), *map(planned_stride, axis.strides)))
    return list(dict.fromkeys((longest, closest, axes[-1])))
