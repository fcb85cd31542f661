"""The one cache of programs. It drops those that were used least recently."""

import itertools
import threading
from collections.abc import Hashable
from typing import Any, TypeVar

from matmill.lazy import on_fork

CAPACITY_BYTES = 32 << 20
#: The Python objects of an entry with a short program, its key among them.
_ENTRY_BYTES = 8 << 10
#: Whoever uses an entry stamps it with `tick()`. That is cheaper than keeping them in order.
tick = itertools.count().__next__


class Entry:
    __slots__ = ("held", "nbytes", "stamp")

    def __init__(self, held: object = None, nbytes: int = 0) -> None:
        """`held` has the objects whose addresses are in its key."""
        self.held, self.stamp, self.nbytes = held, tick(), _ENTRY_BYTES + nbytes


E = TypeVar("E", bound=Entry)

entries: dict[Hashable, Any] = {}
#: At least those of the entries.
_nbytes = 0
_lock = threading.RLock()  # A signal's handler may multiply.


def remember(key: Hashable, entry: E) -> E:
    global _nbytes
    with _lock:
        if _nbytes + entry.nbytes > CAPACITY_BYTES:
            oldest_first = sorted(entries.copy().items(), key=lambda item: item[1].stamp)
            _nbytes = sum(old.nbytes for _, old in oldest_first)
            for old_key, old in oldest_first:
                if _nbytes + entry.nbytes <= CAPACITY_BYTES * 7 // 8:  # So that sorting is rare.
                    break
                entries.pop(old_key, None)
                _nbytes -= old.nbytes
        entries[key] = entry
        _nbytes += entry.nbytes
    return entry


def _unlock() -> None:
    global _lock
    _lock = threading.RLock()


on_fork(after_in_child=_unlock)
