"""A traced call from start to end, and the traces that a function keeps of its calls."""

import threading
from collections.abc import Callable, Hashable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from matmill.frontends.numpy import copies, effects, trust
from matmill.frontends.numpy.captured import Captured, Changing
from matmill.frontends.numpy.copies import Copies
from matmill.frontends.numpy.guards import Guards, getter
from matmill.frontends.numpy.pytrees import Arguments, Options, is_branch, leaves, with_children
from matmill.frontends.numpy.recorder import Recorder
from matmill.frontends.numpy.recording import NotFused, tag_of
from matmill.frontends.numpy.trace import Shortcut, Subgraph, Tag, Trace
from matmill.frontends.numpy.tracers import cell_of, is_tracer, recorders

#: A call that suits none of a function's traces has tried them all.
_MOST_TRACES = 32
#: With more, an integer among the attributes may be what changes, so those get tracers too.
_FEW_TRACES = 2
#: A function may be traced so often in a row. Then it earns one more trace for so many calls,
#: which is about what a trace costs in small calls of NumPy.
_FREE_TRACES, _CALLS_PER_TRACE = 40, 1000


class Obstacle(NamedTuple):
    """Calls like this one run undecorated."""

    guards: Guards
    reason: str
    #: What picks the arrays among its objects, and their types and ranks.
    arrays: Callable[[list[Any]], Any]
    kinds: list[Any]

    @classmethod
    def of(cls, captured: Captured, reason: str) -> "Obstacle":
        arrays = getter([x for x in captured.leaves if type(captured.objects[x]) is np.ndarray])
        return cls(captured.guards(), reason, arrays, _kinds(arrays(captured.objects)))

    def holds_for(self, arguments: Arguments, options: Options) -> bool:
        objects = self.guards.find(arguments, options)
        return objects is not None and _kinds(self.arrays(objects)) == self.kinds


def _kinds(arrays: Any) -> list[Any]:
    return [(x.dtype, x.ndim) for x in arrays]


class TracedCall:
    """After `run`, `outcome` is what later calls can reuse. Making one may raise `Opaque`."""

    def __init__(self, captured: Captured, arity: int, strict: bool, may_write: bool) -> None:
        self._captured, self._arity, self._may_write = captured, arity, may_write
        self._objects = len(captured.objects) + len(captured.foreign)
        self._recorder = Recorder(self._objects, strict, may_write, captured.names.catches)
        self._copies = Copies(captured, self._recorder.tracers_for(captured))
        self.recording = self._recorder.recording
        self.outcome: Trace | Obstacle | None = None

    def run(self) -> Any:
        """The body's result. It is None if the call may not write."""
        try:
            try:
                result = self._run_body()
                if not self.recording.refusal:
                    self._finish(result)
            except BaseException as error:
                if not self.recording.refusal:
                    self._keep_effects(error)
                if not (self.recording.refusal and isinstance(error, Exception)):
                    raise
            if self.recording.refusal:
                raise self.recording.refusal
            return effects.commit(self._copies, result) if self._may_write else None
        finally:
            self._copies.retire()
            self._recorder.let_go()

    def _run_body(self) -> Any:
        copies, thread = self._copies, threading.get_ident()
        arguments = map(copies.at, range(1, self._arity + 1))
        try:
            recorders[thread] = self._recorder
            return copies.of(self._captured.fused).undecorated(*arguments, **copies.at(0))
        finally:
            recorders.pop(thread, None)

    def _keep_effects(self, error: BaseException) -> None:
        """What the body did before it raised still counts."""
        recording, is_interrupt = self.recording, not isinstance(error, Exception)
        has_effects = recording.open.stores_outside or any(self._copies.changes())
        if not self._may_write or (is_interrupt and not has_effects):
            return
        # An interrupt may land anywhere in the recorder, and must not be hidden by what follows.
        with suppress(Exception) if is_interrupt else nullcontext():
            recording.flush()
            effects.commit(self._copies, error)

    def _finish(self, result: Any) -> None:
        recording, closing = self.recording, self.recording.open
        if not recording.obstacle:
            try:
                if change := next(self._copies.changes(), None):
                    raise NotFused(effects.described(change))
                template = self._template(self._copies.places(), result)
            except NotFused as error:
                recording.give_up(error.reason)
        if recording.obstacle:
            self.outcome = Obstacle.of(self._captured, recording.obstacle)
            return
        guards = self._captured.guards()
        guards.stored = self._recorder.stored
        pieces = [*recording.pieces, *[closing.closed()] * (not closing.is_empty)]
        trace = Trace(guards, self._objects, recording.constants, pieces, template)
        self.outcome = None if recording.has_raised else trace
        if not closing.is_empty:
            last = trace.pieces[-1]
            assert isinstance(last, Subgraph)
            if self._may_write:
                recording.run(closing, last)
            else:
                recording.reports.append(last.report(*closing.arguments()))

    def _template(self, places: dict[int, int], result: Any) -> Any:
        """What a later call returns."""
        if is_tracer(result) and cell_of(result).recorder is self._recorder:
            return self._recorder.returned(tag_of(result))
        if id(result) in places and not trust.is_frozen(result):
            return Tag(places[id(result)])
        if type(result) is np.ndarray:
            return result.copy("K")
        if isinstance(result, type):
            return copies.original_of(result)
        if trust.is_frozen(result):
            return result
        if type(result) is dict and not all(map(trust.is_frozen, leaves(list(result)))):
            raise NotFused("it returns a dict whose keys it has computed")
        if not is_branch(result := effects.with_its_real_class(result)):
            raise NotFused(f"it returns a {type(result).__name__}")
        return with_children(result, partial(self._template, places))


class History:
    """A function's traces and obstacles. They are replaced whole, since other threads read them."""

    def __init__(self) -> None:
        #: The latest first.
        self.traces: tuple[Trace, ...] = ()
        self.obstacles: tuple[Obstacle, ...] = ()
        self.shortcut: Shortcut | None = None
        #: Since the last one that suited no trace.
        self.calls = 0
        self._allowance = float(_FREE_TRACES)
        self._rebound: set[Hashable] = set()

    def remember(self, outcome: Trace | Obstacle) -> None:
        if isinstance(outcome, Trace):
            self.traces = (outcome, *[x for x in self.traces if x is not outcome])[:_MOST_TRACES]
            self.shortcut = outcome.shortcut
        else:
            self.obstacles = (outcome, *self.obstacles)[:_MOST_TRACES]

    def changing(self) -> Changing:
        known: tuple[Trace | Obstacle, ...] = (*self.traces, *self.obstacles)
        self._rebound = self._rebound.union(*(x.guards.bindings.rebound() for x in known))
        return Changing(self._rebound, integers=len(known) > _FEW_TRACES)

    @property
    def is_restless(self) -> bool:
        """Whether it has been traced too often to be traced now."""
        return self._allowance + self.calls / _CALLS_PER_TRACE < 1

    def allows_a_trace(self) -> bool:
        """If not, it forgets all, since trying traces that do not suit takes time too."""
        if self.is_restless:
            self.traces, self.obstacles, self.shortcut = (), (), None
            return False
        self._allowance = min(self._allowance + self.calls / _CALLS_PER_TRACE, _FREE_TRACES) - 1
        self.calls = 0
        return True
