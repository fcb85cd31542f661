"""Recording work on numbers that are known: scalar arguments, sizes, and what steps in Python give.

Work on sizes is part of the graph. The rest is done in Python in each call, before that runs.
A guard is such work whose result the body has seen: the trace holds only where it is the same.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from matmill.formats.elements import has_element
from matmill.frontends.numpy import trace, trust
from matmill.frontends.numpy.pytrees import Arguments, leaves, mapped
from matmill.frontends.numpy.recording import Recording, Use, tag_of
from matmill.frontends.numpy.trace import ARRAYS, PythonCall
from matmill.frontends.numpy.tracers import Cell, Tracer, cell_of, is_tracer, real
from matmill.ir import operators as op
from matmill.ir.graph import Formula, Number, Operand, Value
from matmill.layout.sizes import Dim, hint, maximum, minimum

#: Of integers, these give formulas of the sizes, or guards on them.
_ON_SIZES: dict[Any, Callable[..., Any]] = {
    x: x
    for x in map(
        vars(operator).__getitem__, "add sub mul floordiv mod neg abs lt le gt ge eq ne".split()
    )
}
_ON_SIZES |= {min: minimum, max: maximum, int: lambda size: size}
_ON_SIZES |= {getattr(operator, f"i{x}"): getattr(operator, x) for x in ("add", "sub", "mul")}


def compute(recording: Recording, function: Callable[..., Any], arguments: Arguments) -> Any:
    """Of numbers that are all known by now."""
    value, subgraph = recording.attempt(function, *map(real, arguments)), recording.open
    cells = [cell_of(x) for x in arguments if is_tracer(x)]
    is_guard, is_of_sizes = type(value) is bool, any(map(subgraph.computes, cells))
    if not is_of_sizes and (is_guard or all(map(trust.is_scalar, leaves(value)))):
        names = (cell_of(x).tag if is_tracer(x) else (type(x), repr(x)) for x in arguments)
        key: tuple[Any, ...] = function, *names
        if key not in recording.known_numbers:  # A loop may repeat it in every turn.
            recording.known_numbers[key] = _in_python(
                recording, function, arguments, value, is_guard
            )
        return mapped(recording.known_numbers[key], lambda x: x)
    if function in _ON_SIZES and {type(real(x)) for x in arguments} == {int}:
        size = _ON_SIZES[function](*(operand(recording, x, "size") for x in arguments))
        return value if is_guard else _in_graph(recording, value, size, cells)
    if is_guard or not trust.is_scalar(value):
        return function(*[pinned(recording, x) for x in arguments])
    formula = Formula(function, tuple(operand(recording, x, "operand") for x in arguments))
    result = _in_graph(recording, value, Number(formula, value), cells)
    cell_of(result).sources = arguments
    return result


def operand(recording: Recording, x: Any, use: Use) -> Operand:
    """What a lowering is given for a leaf of a call's arguments."""
    if not is_tracer(x):
        return x
    cell = cell_of(x)
    if cell.kind in ARRAYS or type(cell.operand) is Value:
        return recording.open.operand(cell, use)
    is_integer = cell.kind is int or issubclass(cell.kind, np.integer)
    is_size = is_integer and type(cell.operand) is not Number
    if cell.is_pinned or use == "constant" or (use == "size" and not is_size):
        return pinned(recording, x)
    return recording.open.operand(cell, use)


def guard(recording: Recording, function: Callable[[Any], Any], x: Tracer) -> Any:
    """`function(x)`, to whose result the trace is tied."""
    cell = cell_of(x)
    if not recording.open.computes(cell):
        return _in_python(recording, function, (x,), recording.attempt(function, real(x)), True)
    is_truth_of_size = function is bool and type(cell.operand) is Dim
    return function(cell.operand if is_truth_of_size else pinned(recording, x))


def pinned(recording: Recording, x: Any) -> Any:
    """Return the value of `x`, and guard the trace on it."""
    if is_tracer(x) and not (cell := cell_of(x)).is_pinned:
        if not recording.open.computes(cell):
            guard(recording, _itself, x)
        elif type(cell.operand) is Dim:
            cell.operand.narrow(cell.value, cell.value)
        for source in cell.sources:
            pinned(recording, source)
        cell.is_pinned = True
    return real(x)


def describe(recording: Recording, x: Tracer, name: str, is_size: bool) -> Any:
    """An attribute that does not depend on an array's elements."""
    cell, subgraph = cell_of(x), recording.open
    if not (subgraph.computes(cell) or has_element(cell.value.dtype)):
        function = operator.attrgetter(name)
        return _in_python(recording, function, (x,), function(cell.value), not is_size)
    value = subgraph.operand(cell, "operand")
    if name in ("dtype", "ndim", "itemsize"):  # The graph is for one type and rank.
        return getattr(value.dtype if name == "itemsize" else value, name)
    if value.header and name not in ("shape", "size"):
        subgraph.ir.add_any(op.RequireTrait(name, trait := getattr(value.header, name)), value)
        return trait
    sizes = value.size * value.dtype.itemsize if name == "nbytes" else getattr(value, name)
    return mapped(sizes, lambda size: _in_graph(recording, hint(size), size))


def _in_graph(
    recording: Recording, value: Any, operand: Operand, sources: Sequence[Cell] = ()
) -> Any:
    if type(operand) is int:
        return operand
    x = recording.new(type(value), value, all(cell.is_static for cell in sources))
    recording.open.add(cell_of(x), operand)
    return x


def _in_python(
    recording: Recording,
    function: Callable[..., Any],
    arguments: Arguments,
    value: Any,
    is_guard: bool,
) -> Any:
    cells = (cell_of(x) for x in arguments if is_tracer(x))
    is_static = all(x.is_static or x.kind in ARRAYS for x in cells)
    result = value if is_guard else mapped(value, lambda x: recording.new(type(x), x, is_static))
    tags = [] if is_guard else [cell_of(x).tag for x in leaves(result)]
    judge = trace.exact_value if is_guard else trace.types_of
    template = mapped(arguments, tag_of)
    recording.pieces.append(PythonCall(function, template, {}, tags, judge(value), judge))
    return result


def _itself(value: Any) -> Any:
    return value
