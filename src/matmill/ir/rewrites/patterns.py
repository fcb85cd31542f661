"""Patterns of operations, and their matching.

A pattern is a function of a `View`, an operand and the names that are bound so far. It yields
each way in which it can bind the rest. A string matches any value, and binds it to that name.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from matmill.formats.elements import DType
from matmill.ir import operators as op
from matmill.ir.graph import Operand, Operation, Value

Bound: TypeAlias = Mapping[str, Any]
Pattern: TypeAlias = "str | float | Callable[[View, Operand, Bound], Iterator[Bound]]"

#: In units of the type's precision, how far a constant that was rounded twice may be off.
_CLOSE = 2
#: The multiplications and divisions that one product is sought in.
_DEEPEST_PRODUCT = 4


class View(NamedTuple):
    """What a match may look at."""

    #: By the numbers of their values, the operations since the last store.
    makers: Mapping[int, Operation]
    constants: Mapping[int, Any]
    #: Every operation of a match computes in this type.
    dtype: DType

    def maker(self, x: Operand, *kinds: type) -> Operation | None:
        found = self.makers.get(x.number) if type(x) is Value and x.dtype == self.dtype else None
        return found if found and type(found.operator) in kinds else None

    def function(self, x: Operand) -> tuple[str, tuple[Operand, ...]]:
        """The element-wise function that makes it, if any, and its operands."""
        found = self.maker(x, op.Elementwise)
        return (found.operator.function, found.inputs) if found else ("", ())

    def number(self, x: Operand) -> float | None:
        """If it is a constant without axes."""
        if type(x) is Value and not x.ndim:
            x = self.constants.get(x.number)
        is_number = isinstance(x, int | float | np.generic | np.ndarray) and not np.iscomplexobj(x)
        return float(x) if is_number else None


def matches(pattern: Pattern, view: View, x: Operand, bound: Bound) -> Iterator[Bound]:
    if callable(pattern):
        yield from pattern(view, x, bound)
    elif isinstance(pattern, str):
        is_plain = type(x) is Value and x.dtype == view.dtype and not x.header
        if is_plain and bound.get(pattern, x).number == x.number:
            yield {**bound, pattern: x}
    elif (given := view.number(x)) is not None:
        precision = float(ml_dtypes.finfo(view.dtype).eps)  # type: ignore[no-untyped-call]
        if math.isclose(given, pattern, rel_tol=_CLOSE * precision):
            yield bound


def _all(
    patterns: Sequence[Pattern], view: View, xs: Sequence[Operand], bound: Bound
) -> Iterator[Bound]:
    if not patterns:
        yield bound
    for first in matches(patterns[0], view, xs[0], bound) if patterns else ():
        yield from _all(patterns[1:], view, xs[1:], first)


def number(name: str) -> Pattern:
    """Any constant without axes, which is bound as a float."""

    def match(view: View, x: Operand, bound: Bound) -> Iterator[Bound]:
        if (found := view.number(x)) is not None:
            yield {**bound, name: found}

    return match


def anything(name: str) -> Pattern:
    """A value of any type."""
    return lambda view, x, bound: iter([{**bound, name: x}] * (type(x) is Value))


def named(name: str, pattern: Pattern) -> Pattern:
    return lambda view, x, bound: _all((name, pattern), view, (x, x), bound)


def either(*patterns: Pattern) -> Pattern:
    return lambda view, x, bound: (y for each in patterns for y in matches(each, view, x, bound))


def call(function: str, *operands: Pattern) -> Pattern:
    """An element-wise function. A sum matches in either order."""

    def match(view: View, x: Operand, bound: Bound) -> Iterator[Bound]:
        found, given = view.function(x)
        orders = [given, given[::-1]] if function == "add" else [given]
        for order in orders if found == function and len(given) == len(operands) else ():
            yield from _all(operands, view, order, bound)

    return match


def operation(
    kinds: tuple[type, ...], holds: Callable[[Operation], bool], *operands: Pattern
) -> Pattern:
    """One of some operators, whose first operands match these."""

    def match(view: View, x: Operand, bound: Bound) -> Iterator[Bound]:
        if (found := view.maker(x, *kinds)) and holds(found):
            yield from _all(operands, view, found.inputs, bound)

    return match


def product(constant: Pattern, *factors: Pattern) -> Pattern:
    """However it is grouped and ordered, and with any powers, and divisions by constants."""

    def match(view: View, x: Operand, bound: Bound) -> Iterator[Bound]:
        for scale, found in _factorings(view, x, _DEEPEST_PRODUCT, len(factors)):
            for order in itertools.permutations(found) if len(found) == len(factors) else ():
                yield from _all((constant, *factors), view, (scale, *order), bound)

    return match


def _factorings(
    view: View, x: Operand, depth: int, most: int
) -> Iterator[tuple[float, tuple[Operand, ...]]]:
    """Each way to see it as a constant times at most so many values."""
    if (constant := view.number(x)) is not None:
        yield constant, ()
        return
    function, operands = view.function(x)
    if (power := view.maker(x, op.Power)) and (exponent := view.number(power.inputs[1])) in (2, 3):
        yield 1.0, power.inputs[:1] * int(exponent)
    elif function == "square":
        yield 1.0, operands * 2
    elif function == "divide" and depth and (divisor := view.number(operands[1])):
        yield from (
            (scale / divisor, own) for scale, own in _factorings(view, operands[0], depth - 1, most)
        )
    elif function == "multiply" and depth:
        sides = (_factorings(view, y, depth - 1, most) for y in operands)
        for (a, left), (b, right) in itertools.product(*sides):
            if len(left) + len(right) <= most:
                yield a * b, left + right
    yield 1.0, (x,)
