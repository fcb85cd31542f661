"""Values that are computed, or imported, when they are first needed."""

import os
import threading
from collections.abc import Callable, Mapping
from functools import lru_cache
from importlib import import_module
from typing import Any, Generic, TypeVar, cast

T = TypeVar("T")
#: Memoizes a pure function of shapes or types. A large model has a few hundred distinct ones.
remembered = lru_cache(1024)
on_fork = getattr(os, "register_at_fork", lambda **_: None)  # Windows has no fork.

#: A child that is forked in the middle of another thread's import would hang in the same one.
_importing = threading.RLock()
_release = _importing.release
on_fork(before=_importing.acquire, after_in_parent=_release, after_in_child=_release)


def on_demand(namespace: dict[str, Any], homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A module's `__getattr__`. `homes` has the module of each name."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        with _importing:
            value = namespace[name] = getattr(import_module(homes[name]), name)
        return value

    return find


class lazy(Generic[T]):
    """`functools.cached_property` without the lock that it has in Python 3.11.

    All instances share that lock, so a child that is forked while a thread holds it would hang.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type) -> T:
        if instance is None:  # As for `help`.
            return cast(T, self)
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
