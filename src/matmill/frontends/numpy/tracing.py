"""A traced call from start to end."""

import threading
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np

from matmill.frontends.numpy import copies, effects, trust
from matmill.frontends.numpy.captured import Captured
from matmill.frontends.numpy.copies import Copies
from matmill.frontends.numpy.history import Obstacle
from matmill.frontends.numpy.pytrees import is_branch, leaves, with_children
from matmill.frontends.numpy.recorder import Recorder
from matmill.frontends.numpy.recording import TOO_SMALL, NotFused, tag_of
from matmill.frontends.numpy.replay import Trace
from matmill.frontends.numpy.trace import Subgraph, Tag
from matmill.frontends.numpy.tracers import cell_of, is_tracer, real, recorders


class TracedCall:
    """After `run`, `outcome` is what later calls can reuse. Making one may raise `Opaque`."""

    def __init__(self, captured: Captured, arity: int, strict: bool, may_write: bool) -> None:
        self._captured, self._arity, self._may_write = captured, arity, may_write
        self._objects = len(captured.objects) + len(captured.foreign)
        self._recorder = Recorder(self._objects, strict, may_write, captured.names.catches)
        self._copies = Copies(captured, self._recorder.tracers_for(captured))
        self._recorder.copies = self._copies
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
        recording = self.recording
        if not recording.obstacle:
            try:
                if change := next(self._copies.changes(), None):
                    raise NotFused(effects.described(change))
                template = self._template(self._copies.places(), result)
            except NotFused as error:
                recording.give_up(error.reason)
        closing, costs = recording.open, recording.costs
        pieces = [*recording.pieces, *([] if closing.is_empty else [recording.close(closing)])]
        has_breaks = any(not isinstance(x, Subgraph) and x.name for x in pieces)
        if (has_breaks or costs.programs > 1) and not (
            recording.obstacle or recording.strict or costs.pays
        ):
            recording.give_up(TOO_SMALL)
        if recording.obstacle:
            self.outcome = Obstacle.of(self._captured, recording.obstacle)
            return
        guards = self._captured.guards()
        guards.stored = self._recorder.stored
        trace = Trace(guards, self._objects, recording.constants, pieces, template, costs)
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
            self._recorder.build(result)
            if not cell_of(result).is_constant:
                return self._recorder.returned(tag_of(result))
            result = real(result)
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
