"""One traced call from start to end: stand-ins in, the body, stand-ins out."""

import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from matmill.frontends.numpy import trust
from matmill.frontends.numpy.entries import Tag
from matmill.frontends.numpy.patching import Patch
from matmill.frontends.numpy.pattern import Pattern, getter
from matmill.frontends.numpy.reach import Reach
from matmill.frontends.numpy.recorder import Recorder
from matmill.frontends.numpy.recording import NotFused, tag_of
from matmill.frontends.numpy.stand_ins import Tracing, cell_of, is_stand_in
from matmill.frontends.numpy.stretches import Stretch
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
        objects = self.pattern.match(arguments, options)
        return objects is not None and _kinds(self.arrays(objects)) == self.kinds


def _kinds(arrays: Any) -> list[Any]:
    return [(x.dtype, x.ndim) for x in arrays]


class TracedCall:
    """The caller holds `Tracing.lock`, once. Then `outcome` is what later calls can reuse."""

    def __init__(self, reach: Reach, arity: int, strict: bool, may_write: bool) -> None:
        self._reach, self._arity, self._may_write = reach, arity, may_write
        self._pattern = reach.pattern()
        self._recorder = Recorder(len(reach.objects), strict, may_write, reach.names.catches)
        self.recording = self._recorder.recording
        self.outcome: Trace | Obstacle | None = None
        self._has_made_way = False

    def run(self, body: Callable[..., Any]) -> Any:
        """The body's result. It is None if the call may not write."""
        recording, patch = self.recording, Patch(self._reach, self._recorder)
        result, is_complete = None, False
        recording.after_giving_up = partial(self._make_way, patch)
        try:
            Tracing.thread, Tracing.tracer = threading.get_ident(), self._recorder
            patch.apply()
            try:
                result = body(*map(patch.at, range(1, self._arity + 1)), **patch.at(0))
            except Exception:
                if recording.refusal is None and self._may_write:
                    recording.flush()  # What it did before it raised still counts.
                    is_complete = True
                if recording.refusal is None:
                    raise
            if recording.refusal:
                raise recording.refusal
            self._finish(result, patch)
            is_complete = self._may_write
        finally:
            if self._has_made_way:
                Tracing.lock.acquire()
            Tracing.thread, Tracing.tracer = 0, None
            self._recorder.announce_unseen_stores()
            self._recorder.let_go()
            if not (is_complete or self._has_made_way):
                patch.roll_back()
            result = patch.lift(result if is_complete else None)
        return result

    def _make_way(self, patch: Patch) -> None:
        """The rest of the body may wait for another thread, which may have to trace."""
        self._recorder.watch_tensors()
        patch.lift(None)
        Tracing.thread, self._has_made_way = 0, True
        Tracing.lock.release()

    def _finish(self, result: Any, patch: Patch) -> None:
        recording, closing = self.recording, self.recording.open
        if not recording.obstacle:
            try:
                if change := patch.change():
                    raise NotFused(change)
                template = self._template(patch, result)
            except NotFused as error:
                recording.give_up(error.reason)
        if recording.obstacle:
            self.outcome = Obstacle.of(self._reach, recording.obstacle)
            return
        self._pattern.stored = self._recorder.stored
        pieces = [*recording.pieces, *[closing.closed()] * bool(closing.entries)]
        trace = Trace(
            self._pattern, len(self._reach.objects), recording.constants, pieces, template
        )
        self.outcome = None if recording.has_raised else trace
        if closing.entries:
            last = trace.pieces[-1]
            assert isinstance(last, Stretch)
            if self._may_write:
                closing.run(last)
            else:
                recording.reports.append(last.report(*closing.arguments(last)))

    def _template(self, patch: Patch, result: Any) -> Any:
        """What a later call returns."""
        if is_stand_in(result) and cell_of(result).tracer is self._recorder:
            return tag_of(result)
        if id(result) in patch.places and not trust.is_frozen(result):
            return Tag(patch.places[id(result)])
        if type(result) is np.ndarray:
            return result.copy("K")
        if trust.is_frozen(result) or isinstance(result, type):
            return result
        if type(result) is dict and any(map(is_stand_in, leaves(list(result)))):
            raise NotFused("it returns a dict whose keys it has computed")
        if not is_branch(result):
            raise NotFused(f"it returns a {type(result).__name__}")
        return with_children(result, partial(self._template, patch))


def _after_fork() -> None:
    if Tracing.thread != threading.get_ident():
        Tracing.lock, Tracing.thread, Tracing.tracer = threading.RLock(), 0, None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
