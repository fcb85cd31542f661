"""Records a graph break: a call without a lowering, which runs in Python between two programs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from matmill.frontends.numpy import lowerings, trace, trust
from matmill.frontends.numpy.pytrees import Arguments, Options, leaves, mapped
from matmill.frontends.numpy.recording import (
    NotFused,
    Recording,
    Unrecordable,
    located,
    read_only,
    tag_of,
)
from matmill.frontends.numpy.trace import ARRAYS, PythonCall
from matmill.frontends.numpy.tracers import Tracer, cell_of, is_tracer, real


def is_infallible(function: Callable[..., Any], arguments: Arguments) -> bool:
    """Whether it only makes a Python float. That may follow a store into an argument."""
    is_one = function in (float, np.generic.item) and len(arguments) == 1 and is_tracer(*arguments)
    return is_one and issubclass(cell_of(*arguments).kind, np.floating)


def run(
    recording: Recording, function: Callable[..., Any], given: Arguments, named: Options
) -> Any:
    name = lowerings.name_of(function)
    why = f"{name} would run in Python"
    recording.end_any_trial(why)
    if recording.strict:
        recording.refuse(NotFused(located(why)))
    if lowerings.has_effects(function, named):
        raise Unrecordable(f"{name} changes an array")
    given, named = mapped((given, named), recording.snapshot)
    cells = [cell_of(x) for x in leaves((given, named)) if is_tracer(x)]
    if is_infallible(function, given):
        recording.flush()
    elif recording.open.written or recording.is_sealed or any(map(recording.open.computes, cells)):
        recording.pause(why)
    arguments, options = mapped((given, named), real)
    value = _without_writing(name, function, arguments, options)
    viewed = [cell for cell in cells if any(_views(x, cell.value) for x in leaves(value))]
    if any(cell.tag in recording.constants for cell in viewed):
        raise Unrecordable(f"{name} makes a view of an array that the function made")
    value = function(*arguments, **options) if viewed else value
    if (errors := np.geterr()) != recording.errors:
        function = partial(_with_errors, errors, function)
    template, name = (mapped(given, tag_of), mapped(named, tag_of)), located(f"{name}, unfused")
    if viewed and value is arguments[0]:
        result = given[0]
        entry = PythonCall(partial(_gives_its_argument, function), *template, [], True, bool, name)
    else:
        result = mapped(value, lambda x: x if trace.is_fixed(x) else recording.new(type(x), x))
        for cell in (cell_of(x) for x in leaves(result) if is_tracer(x)):
            cell.is_fresh = all(x.is_fresh for x in viewed)
        tags = [cell_of(x).tag if is_tracer(x) else recording.next_tag() for x in leaves(result)]
        entry = PythonCall(function, *template, tags, trace.dtypes_of(value), trace.dtypes_of, name)
    _add(recording, entry, arguments, options)
    return result


def branch(recording: Recording, x: Tracer) -> bool:
    """`bool(x)`. Later calls are expected to take the same way, and else the trace is stale."""
    why = "it branches on an array's value"
    recording.end_any_trial(why)
    if recording.strict:
        raise Unrecordable(f"{why}. Use np.where or matmill.while_loop, or branch outside it")
    recording.pause(why)
    outcome, name = recording.attempt(bool, real(x)), located("a branch on a value, unfused")
    _add(recording, PythonCall(bool, (tag_of(x),), {}, [], outcome, bool, name), (real(x),), {})
    return bool(outcome)


def note(recording: Recording, text: str) -> None:
    """Add a step that does nothing, for `explain` to show."""
    _add(recording, PythonCall(bool, (), {}, [], False, bool, text), (), {})


def _add(recording: Recording, entry: PythonCall, arguments: Arguments, options: Options) -> None:
    recording.pieces.append(entry)
    if not recording.may_write:
        recording.reports.append(trace.python_report(entry, arguments, options))


def _without_writing(name: str, function: Callable[..., Any], arguments: Any, options: Any) -> Any:
    try:
        value = function(*mapped(arguments, read_only), **mapped(options, read_only))
    except Exception:  # The body gets the error when the call is repeated, if it is a real one.
        raise Unrecordable(f"{name} stores into an array, or fails") from None
    if type(value) is list and name == "tolist":
        raise Unrecordable("tolist takes the values out of an array")
    for x in leaves(value):
        if not (type(x) in ARRAYS or trust.is_scalar(x) or trace.is_fixed(x)):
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
