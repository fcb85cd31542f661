"""One traced call from start to end: the copies, the body, and the way back to the real objects."""

import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from matmill.frontends.numpy import code_copies, effects, trust
from matmill.frontends.numpy.copies import Copies
from matmill.frontends.numpy.graph_breaks import Tag
from matmill.frontends.numpy.pattern import Pattern, getter
from matmill.frontends.numpy.reach import Reach
from matmill.frontends.numpy.recorder import Recorder
from matmill.frontends.numpy.recording import NotFused, tag_of
from matmill.frontends.numpy.stand_ins import cell_of, is_stand_in, tracers
from matmill.frontends.numpy.subgraphs import Subgraph
from matmill.frontends.numpy.trace import Trace
from matmill.frontends.numpy.trees import is_branch, leaves, with_children


class Obstacle(NamedTuple):
    """Calls like this one run undecorated."""

    pattern: Pattern
    reason: str
    #: What picks the arrays among its objects, and their types and ranks.
    arrays: Callable[[list[Any]], Any]
    kinds: list[Any]

    @classmethod
    def of(cls, reach: Reach, reason: str) -> "Obstacle":
        arrays = getter(
            [place for place in reach.leaves if type(reach.objects[place]) is np.ndarray]
        )
        return cls(reach.pattern(), reason, arrays, _kinds(arrays(reach.objects)))

    def holds_for(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
        objects = self.pattern.find(arguments, options)
        return objects is not None and _kinds(self.arrays(objects)) == self.kinds


def _kinds(arrays: Any) -> list[Any]:
    return [(x.dtype, x.ndim) for x in arrays]


class TracedCall:
    """After `run`, `outcome` is what later calls can reuse. Making one may raise `Opaque`."""

    def __init__(self, reach: Reach, arity: int, strict: bool, may_write: bool) -> None:
        self._reach, self._arity, self._may_write = reach, arity, may_write
        self._objects = len(reach.objects) + len(reach.foreign)
        self._recorder = Recorder(self._objects, strict, may_write, reach.names.catches)
        self._copies = Copies(reach, self._recorder.stand_ins_for(reach))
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
            tracers[thread] = self._recorder
            return copies.of(self._reach.fused).undecorated(*arguments, **copies.at(0))
        finally:
            tracers.pop(thread, None)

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
            self.outcome = Obstacle.of(self._reach, recording.obstacle)
            return
        pattern = self._reach.pattern()
        pattern.stored = self._recorder.stored
        pieces = [*recording.pieces, *[closing.closed()] * (not closing.is_empty)]
        trace = Trace(pattern, self._objects, recording.constants, pieces, template)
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
        if is_stand_in(result) and cell_of(result).tracer is self._recorder:
            return self._recorder.returned(tag_of(result))
        if id(result) in places and not trust.is_frozen(result):
            return Tag(places[id(result)])
        if type(result) is np.ndarray:
            return result.copy("K")
        if isinstance(result, type):
            return code_copies.original_of(result)
        if trust.is_frozen(result):
            return result
        if type(result) is dict and not all(map(trust.is_frozen, leaves(list(result)))):
            raise NotFused("it returns a dict whose keys it has computed")
        if not is_branch(result := effects.with_its_real_class(result)):
            raise NotFused(f"it returns a {type(result).__name__}")
        return with_children(result, partial(self._template, places))
