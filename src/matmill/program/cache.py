"""The one cache of prepared calls. It drops those that were used least recently."""

import itertools
import os
import threading
from collections.abc import Hashable
from typing import Any, TypeVar

#: In steps of programs, each of which takes some hundred bytes besides its shared job.
_CAPACITY = 1 << 16
#: What a call weighs before its steps are counted, so that there are at most 4096.
_OVERHEAD = 16

#: Whoever uses a call stamps it with `tick()`. That is cheaper than keeping them in order.
tick = itertools.count().__next__


class Cached:
    __slots__ = ("held", "stamp", "weight")

    def __init__(self, held: object = None, steps: int = 0) -> None:
        """`held` has the objects whose addresses are in the call's key."""
        self.held, self.stamp, self.weight = held, tick(), _OVERHEAD + steps


E = TypeVar("E", bound=Cached)

calls: dict[Hashable, Any] = {}
_weight = 0
_lock = threading.RLock()  # A signal's handler may multiply.


def remember(key: Hashable, call: E) -> E:
    global _weight
    with _lock:
        if _weight + call.weight > _CAPACITY:
            oldest_first = sorted(calls.copy().items(), key=lambda item: item[1].stamp)
            _weight = sum(old.weight for _, old in oldest_first)
            for old_key, old in oldest_first:
                if _weight + call.weight <= _CAPACITY * 7 // 8:  # So that sorting is rare.
                    break
                calls.pop(old_key, None)
                _weight -= old.weight
        calls[key] = call
        _weight += call.weight
    return call


def _unlock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock)
