"""The `fuse` decorator."""

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from matmill.api.explain import Description, Explainable
from matmill.frontends.numpy import outs
from matmill.frontends.numpy.captured import Captured
from matmill.frontends.numpy.costs import Costs
from matmill.frontends.numpy.history import History, Obstacle
from matmill.frontends.numpy.naming import Leftover, Opaque, Wrapping
from matmill.frontends.numpy.pytrees import Arguments, Options, leaves
from matmill.frontends.numpy.recording import NotFused
from matmill.frontends.numpy.trace import Stale
from matmill.frontends.numpy.tracers import apply, current_recorder, is_tracer, recorders
from matmill.frontends.numpy.tracing import TracedCall
from matmill.frontends.numpy.trust import raises_float_errors
from matmill.program.calls import Report, prepared

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R", covariant=True)


class Fused(Explainable, Wrapping, Generic[P, R]):
    """A function that runs as a program. See `fuse`."""

    def __init__(self, function: Callable[P, R], strict: bool = False) -> None:
        theirs = getattr(function, "__dict__", {})
        vars(self).update({name: x for name, x in theirs.items() if not hasattr(Fused, name)})
        functools.update_wrapper(self, function, updated=())
        self._strict, self._has_own_out = strict, _has_out(function)
        #: None for a copy that is part of a trace.
        self._history: History | None = History()

    @overload
    def __call__(self, /, *arguments: P.args, **options: P.kwargs) -> R: ...
    @overload
    def __call__(self, /, *arguments: Any, out: object, **options: Any) -> R: ...
    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        history = self._history
        # Each step counts in a call of a few microseconds.
        if not history or (recorders and current_recorder()) or raises_float_errors():
            return self.undecorated(*arguments, **options)
        if history.rest > 0:
            history.rest -= 1
            return (self.undecorated if options else self.__wrapped__)(*arguments, **options)
        history.calls += 1
        if (shortcut := history.shortcut) and not options:
            read_variables, kinds, pick, graph = shortcut
            if (
                (variables := read_variables()) is not None
                and [*map(type, given := arguments + variables)] == kinds
                and (call := prepared(graph, (), arrays := pick(given)))
            ):
                return call.run(call.bind(arrays))[0]
        is_unchecked = options and type(options.get("out")) is not _Outs
        if is_unchecked and (given := self._take_outs(options)):
            return outs.substituted(self(*arguments, **options), given)
        for trace in history.traces:
            if (values := trace.guards.match(arguments, options)) is not None:
                try:
                    result = trace.play(values)
                except Stale as stale:
                    if stale.is_late and not self._strict:
                        history.note_waste(trace)
                    continue
                if history.traces and history.traces[:1] != (trace,):
                    history.remember(trace)
                return result
        if not self._strict:
            history.note_miss()
        is_known = any(obstacle.holds_for(arguments, options) for obstacle in history.obstacles)
        if is_known or (history.is_restless and not self._strict):
            return self.undecorated(*arguments, **options)
        traced = self._prepare_trace(history, arguments, options, may_write=True)
        if isinstance(traced, TracedCall):
            return _run(traced, history)
        if traced and self._strict:
            raise NotFused(traced.reason)
        if traced:
            history.remember(traced)
            history.note_trace(Costs())
        return self.undecorated(*arguments, **options)

    def describe(self, /, *arguments: Any, **options: Any) -> Description:
        history = self._history or History()
        self._take_outs(options)
        for trace in history.traces:
            if (values := trace.guards.match(arguments, options)) is not None:
                try:
                    return repr(self), trace.reports(values)
                except Stale:
                    continue
        try:
            if known := [x for x in history.obstacles if x.holds_for(arguments, options)]:
                raise NotFused(known[0].reason)
            if history.is_restless and not self._strict:
                raise NotFused("it has had to be traced again in too many of its calls")
            call = self._prepare_trace(history, arguments, options, may_write=False)
            if not isinstance(call, TracedCall):
                raise NotFused(call.reason if call else "it is part of another's first call")
            _run(call, history)
        except NotFused as error:
            if self._strict:
                raise
            return repr(self), [Report([f"the whole function, unfused: {error.reason}"])]
        return repr(self), call.recording.reports

    def inlined(self) -> Self:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), _history=None)
        return copy

    def _take_outs(self, options: Options) -> tuple[Any, ...]:
        """Check an `out` that is ours, and leave it among the options. Give it as it was."""
        if self._has_own_out or (out := options.pop("out", None)) is None:
            return ()
        given = out if type(out) is tuple else (out,)
        options["out"] = _Outs(outs.checked(given))
        return given

    def undecorated(self, /, *arguments: Any, **options: Any) -> Any:
        out = None if self._has_own_out else options.pop("out", None)
        result = self.__wrapped__(*arguments, **options)
        if out is None:
            return result
        given = tuple(out) if isinstance(out, tuple) else (out,)
        outs.check_count(result, given)
        results = leaves(result)
        if all(is_tracer(x) or target is None for x, target in zip(results, given, strict=True)):
            apply(outs.deliver, results, given)
        else:
            outs.deliver(results, given)
        return outs.substituted(result, given)

    def _prepare_trace(
        self, history: History, arguments: Arguments, options: Options, may_write: bool
    ) -> TracedCall | Obstacle | None:
        """Start a trace. None if a body that has given up tracing passes its tracers on."""
        try:
            captured = Captured(self, arguments, options, history.changing(), self._strict)
        except Leftover:
            return None
        if captured.obstacle:
            return Obstacle.of(captured, captured.obstacle)
        try:
            return TracedCall(captured, len(arguments), self._strict, may_write)
        except Opaque as error:
            return Obstacle.of(captured, str(error))

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Fused[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> "Fused[Q, R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        decorator = functools.partial(fuse, strict=self._strict)
        return name if found is self else (decorator, (self.__wrapped__,))

    def __repr__(self) -> str:
        return f"fuse({getattr(self.__wrapped__, '__qualname__', self.__wrapped__)})"


class _Outs(tuple[Any, ...]):
    """An `out=` that has been checked."""

    __slots__ = ()


def _run(call: TracedCall, history: History) -> Any:
    try:
        return call.run()
    finally:
        history.note_trace(call.recording.costs)
        if call.outcome:
            history.remember(call.outcome)


def _has_out(function: Callable[..., Any]) -> bool:
    is_own = isinstance(function, types.FunctionType | types.MethodType)
    return is_own and "out" in inspect.signature(function).parameters


@overload
def fuse(function: Callable[P, R], *, strict: bool = False) -> Fused[P, R]: ...
@overload
def fuse(*, strict: bool = False) -> Callable[[Callable[P, R]], Fused[P, R]]: ...
def fuse(function: Any = ..., *, strict: bool = False) -> Any:
    """Compile a NumPy function into one program, with its element-wise work in its products.

    A fused call gives what the undecorated call gives, up to float rounding, and has the same
    effects on its arguments and on variables outside. It also takes `out=`, an array or a tuple
    of them.

    What cannot be fused runs in Python, and `explain` says what. With `strict`, that raises
    TypeError instead.
    """
    if function is ...:
        return functools.partial(fuse, strict=strict)
    if not callable(function):
        raise TypeError(f"fuse: {function!r} is not a function")
    return Fused(function, strict)


fuse.__module__ = "matmill"
