"""Attributes that are computed when they are first read."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

T = TypeVar("T")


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
