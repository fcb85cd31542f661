"""Recording work on static numbers: those that come from scalar arguments and from sizes.

Work on sizes is done when a graph is made, and the rest in each call, before the stretch runs.
A guard is such work whose result the body has seen: the trace holds only where it is the same.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from matmill.compiler.buffers import Tensor, Unsupported
from matmill.formats.elements import has_element
from matmill.frontends.numpy import entries, trust
from matmill.frontends.numpy.entries import Entry
from matmill.frontends.numpy.recording import Recording, tag_of
from matmill.frontends.numpy.stand_ins import StandIn, cell_of, is_stand_in, real
from matmill.frontends.numpy.trees import leaves, mapped


def compute(recording: Recording, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    value = recording.attempt(function, *map(real, arguments))
    if type(value) is not bool and not trust.is_scalar(value):
        return function(*[pinned(recording, x) for x in arguments])
    return _note(recording, function, arguments, value, is_guard=type(value) is bool)


def guard(recording: Recording, function: Callable[[Any], Any], x: StandIn) -> Any:
    return _note(recording, function, (x,), recording.attempt(function, real(x)), is_guard=True)


def pinned(recording: Recording, x: Any) -> Any:
    """Its value, to which the trace is tied from now on."""
    if is_stand_in(x) and not cell_of(x).is_pinned:
        guard(recording, _itself, x)
        cell_of(x).is_pinned = True
    return real(x)


def describe(recording: Recording, x: StandIn, name: str, is_size: bool) -> Any:
    """An attribute that does not depend on an array's elements."""
    function, cell = _reader_of(name), cell_of(x)
    return _note(recording, function, (x,), function(cell.tensor or cell.value), not is_size)


def _note(
    recording: Recording,
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    value: Any,
    is_guard: bool,
) -> Any:
    result = value if is_guard else mapped(value, lambda x: recording.new(type(x), x, True))
    results = [] if is_guard else [cell_of(x) for x in leaves(result)]
    judge = entries.value_of if is_guard else entries.types_of
    entry = Entry(
        function, mapped(arguments, tag_of), {}, [x.tag for x in results], judge(value), judge
    )
    cells, stretch = [cell_of(x) for x in arguments if is_stand_in(x)], recording.open
    if any(stretch.computes(x) or (not x.is_static and has_element(x.value.dtype)) for x in cells):
        entry = entry._replace(function=_without_graph(function))
        stretch.add(entry, [(cell, False) for cell in cells], results)
    else:
        recording.pieces.append(entry)
    return result


def _attribute(name: str, x: Any) -> Any:
    if type(x) is not Tensor:
        return getattr(x, name)
    if x.header and name != "ndim":
        return getattr(x.header, name)
    if name in ("itemsize", "nbytes"):
        return x.dtype.itemsize * (x.size if name == "nbytes" else 1)
    if not hasattr(x, name):
        raise Unsupported
    return getattr(x, name)


@cache  # Entries that are alike must have the very same function.
def _reader_of(name: str) -> Callable[[Any], Any]:
    return partial(_attribute, name)


@cache
def _without_graph(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda graph, *arguments: function(*arguments)


def _itself(value: Any) -> Any:
    return value
