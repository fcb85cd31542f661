"""The calls of a trace that run in Python: graph breaks, and arithmetic on scalar arguments."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from matmill.frontends.numpy.trees import leaves, mapped


class Stale(Exception):
    """The trace does not hold for this call. Nothing that the caller can see has changed yet."""


class Tag:
    """Where a traced value goes among a call's arguments."""

    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        self.number = number

    def __repr__(self) -> str:
        return f"<tag {self.number}>"


def filled(template: Any, values: Any) -> Any:
    return mapped(template, lambda x: values[x.number] if type(x) is Tag else x)


def tags_in(template: Any) -> list[int]:
    return [x.number for x in leaves(template) if type(x) is Tag]


class PythonCall(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    #: For the leaves of its result.
    tags: Sequence[int]
    #: What the rest of the trace assumes of its result, and how to tell that.
    expected: Any
    judge: Callable[[Any], Any]
    #: For `explain`. Empty if it only works on numbers.
    name: str = ""


def types_of(result: Any) -> Any:
    return mapped(result, type)


def dtypes_of(result: Any) -> Any:
    return mapped(result, lambda x: (type(x), getattr(x, "dtype", None)))


def exact_value(result: Any) -> Any:
    """A float as text, which tells -0.0 from 0.0 and equals itself if it is NaN."""
    return type(result), repr(result) if isinstance(
        result, float | complex | np.generic
    ) else result
