"""Records a graph break: a call without a lowering, which runs in Python between two programs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from matmill.frontends.numpy import lowerings, trace, trust
from matmill.frontends.numpy.pytrees import Arguments, Options, leaves, mapped
from matmill.frontends.numpy.recording import NotFused, Recording, read_only, tag_of
from matmill.frontends.numpy.trace import ARRAYS, PythonCall
from matmill.frontends.numpy.tracers import cell_of, is_tracer, real


class Unrecordable(Exception):
    """The call cannot be part of a trace."""


def run(
    recording: Recording, function: Callable[..., Any], given: Arguments, named: Options
) -> Any:
    name = lowerings.name_of(function)
    if recording.strict:
        recording.refuse(NotFused(f"{name} would run in Python"))
    if recording.open.stores_outside:  # That could not be taken back if the trace proved stale.
        raise Unrecordable(f"{name} would run in Python, after a store into an argument")
    if lowerings.has_effects(function):
        raise Unrecordable(f"{name} changes an array")
    given, named = mapped((given, named), recording.snapshot)
    cells = [cell_of(x) for x in leaves((given, named)) if is_tracer(x)]
    if recording.open.written or any(map(recording.open.computes, cells)):
        recording.flush()

    arguments, options = mapped((given, named), real)
    value = _without_writing(name, function, arguments, options)
    viewed = [cell for cell in cells if any(_views(x, cell.value) for x in leaves(value))]
    if any(cell.tag in recording.constants for cell in viewed):
        raise Unrecordable(f"{name} makes a view of an array that the function made")
    value = function(*arguments, **options) if viewed else value

    if (errors := np.geterr()) != recording.errors:
        function = partial(_with_errors, errors, function)
    template = mapped(given, tag_of), mapped(named, tag_of)
    if viewed and value is arguments[0]:
        result = given[0]
        entry = PythonCall(partial(_gives_its_argument, function), *template, [], True, bool, name)
    else:
        result = mapped(value, lambda x: recording.new(type(x), x))
        results = [cell_of(x) for x in leaves(result)]
        for cell in results:
            cell.is_fresh = all(x.is_fresh for x in viewed)
        tags = [cell.tag for cell in results]
        entry = PythonCall(function, *template, tags, trace.dtypes_of(value), trace.dtypes_of, name)
    recording.pieces.append(entry)
    if not recording.may_write:
        recording.reports.append(trace.python_report(entry, arguments, options))
    return result


def _without_writing(name: str, function: Callable[..., Any], arguments: Any, options: Any) -> Any:
    try:
        value = function(*mapped(arguments, read_only), **mapped(options, read_only))
    except Exception:  # The body gets the error when the call is repeated, if it is a real one.
        raise Unrecordable(f"{name} stores into an array, or fails") from None
    for x in leaves(value):
        if not (type(x) in ARRAYS or (isinstance(x, np.generic) and trust.is_scalar(x))):
            raise Unrecordable(f"{name} makes a {type(x).__name__} of an array")
    return value


def _views(x: Any, other: Any) -> bool:
    """An empty view shares no memory, but has become read-only."""
    if not type(x) is type(other) is np.ndarray:
        return False
    return np.may_share_memory(x, other) or not x.flags.writeable


def _gives_its_argument(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> bool:
    return function(*arguments, **options) is arguments[0]


def _with_errors(
    errors: Any, function: Callable[..., Any], /, *arguments: Any, **options: Any
) -> Any:
    with np.errstate(**errors):
        return function(*arguments, **options)
