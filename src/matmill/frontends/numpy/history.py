"""What a fused function keeps of its calls, and when it is worth another trace."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from matmill.frontends.numpy.captured import Captured, Changing
from matmill.frontends.numpy.costs import Costs
from matmill.frontends.numpy.guards import Guards, getter
from matmill.frontends.numpy.pytrees import Arguments, Options
from matmill.frontends.numpy.recording import TOO_SMALL
from matmill.frontends.numpy.replay import Shortcut, Trace

#: A call that suits none of a function's traces has tried them all.
_MOST_TRACES = 32
#: With more, an integer among the attributes may be what changes, so those get tracers too.
_FEW_TRACES = 2
#: Any function may be traced so often in a row, and a short one for so many nanoseconds.
_FREE_TRACES, _FREE_TIME = 3, 40e6
#: The share of an undecorated call's time that each call earns for more, if it was fused or not.
_EARNED_FUSED, _EARNED_UNDECORATED = 1 / 2, 1 / 25
#: After so many calls in a row that suit no trace, trying the traces is not worth its time.
_MOST_MISSES = 16
#: For every so many undecorated calls in a row, one more is made without a look at the guards.
_CALLS_PER_REST, _LONGEST_REST = 8, 64
#: Pieces that were too small to pay are tried again on arrays that are so much larger.
_GROWTH = 4


class Obstacle(NamedTuple):
    """Calls like this one run undecorated."""

    guards: Guards
    reason: str
    #: What picks the arrays among its objects, their types and ranks, and their most elements.
    arrays: Callable[[list[Any]], Any]
    kinds: list[Any]
    size: float

    @classmethod
    def of(cls, captured: Captured, reason: str) -> "Obstacle":
        pick = getter([x for x in captured.leaves if type(captured.objects[x]) is np.ndarray])
        arrays = pick(captured.objects)
        size = _GROWTH * _size(arrays) if reason == TOO_SMALL else math.inf
        return cls(captured.guards(), reason, pick, _kinds(arrays), size)

    def holds_for(self, arguments: Arguments, options: Options) -> bool:
        if (objects := self.guards.find(arguments, options)) is None:
            return False
        return _kinds(arrays := self.arrays(objects)) == self.kinds and _size(arrays) <= self.size


def _kinds(arrays: Any) -> list[Any]:
    return [(x.dtype, x.ndim) for x in arrays]


def _size(arrays: Any) -> int:
    return sum(x.size for x in arrays)


class History:
    """A function's traces and obstacles. They are replaced whole, since other threads read them."""

    def __init__(self) -> None:
        #: The latest first.
        self.traces: tuple[Trace, ...] = ()
        self.obstacles: tuple[Obstacle, ...] = ()
        self.shortcut: Shortcut | None = None
        #: The calls since the latest that suited no trace, and the next ones that need not try.
        self.calls = self.rest = 0
        #: The calls in a row that have suited none.
        self._misses = 0
        #: What tracing has cost and calls have not yet earned, by the costs of the latest trace.
        self._debt, self._costs = 0.0, Costs()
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
        price = self._costs.tracing
        return self._debt + price > max(_FREE_TRACES * price, _FREE_TIME)

    def note_trace(self, costs: Costs) -> None:
        self._debt, self._costs = self._debt + costs.tracing, costs

    def note_waste(self, trace: Trace) -> None:
        """A trace has proved stale when some of its work was done."""
        self._settle()
        was_restless, self._debt = self.is_restless, self._debt + trace.costs.undecorated
        if was_restless:
            self._forget()

    def note_miss(self) -> None:
        """A call has suited no trace."""
        self._misses = 1 if self.calls > 1 else self._misses + 1
        self._settle()
        if self._misses > _MOST_MISSES and self.is_restless:
            self._forget()
        if not self.traces:
            self.rest = min(self._misses // _CALLS_PER_REST, _LONGEST_REST)
        self._earn((1 + self.rest) * _EARNED_UNDECORATED)

    def _settle(self) -> None:
        self._earn(max(self.calls - 1, 0) * _EARNED_FUSED)
        self.calls = 0

    def _earn(self, calls: float) -> None:
        self._debt = max(self._debt - calls * self._costs.undecorated, 0)

    def _forget(self) -> None:
        self.traces, self.shortcut = (), None
