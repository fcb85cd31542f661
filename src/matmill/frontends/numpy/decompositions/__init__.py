"""Functions without a lowering, in terms of others. They run on tracers, as a body does.

Ours give NotImplemented for arguments that they are not for. Some of NumPy's are Python that can be
traced as it is.
"""

import functools
import inspect
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from matmill.frontends.numpy.copies import function_like
from matmill.frontends.numpy.decompositions import building, selecting, special, statistics
from matmill.frontends.numpy.interception import replacement_for
from matmill.frontends.numpy.pytrees import Arguments, Options
from matmill.frontends.numpy.recording import Abandoned, Recording
from matmill.frontends.numpy.redirects import redirected
from matmill.lazy import remembered

#: `tests/frontends/numpy/test_everyday.py` tries each.
_TRACED = """angle atleast_1d atleast_2d atleast_3d column_stack corrcoef cov
diff dstack fliplr flipud gradient isclose isneginf isposinf linalg.norm
polyval rot90 sinc trapezoid tri""".split()
_OURS = building.DECOMPOSITIONS | selecting.DECOMPOSITIONS | statistics.DECOMPOSITIONS


@functools.cache
def _numpys() -> dict[Any, Callable[..., Any]]:
    """Copies of NumPy's functions, with their calls redirected."""
    table = {}
    for function in (operator.attrgetter(name)(np) for name in _TRACED):
        own = inspect.unwrap(function)
        table[function] = function_like(own, own.__globals__, own.__closure__)
        table[function].__code__ = redirected(own, replacement_for)
    return table


def _ours(function: Callable[..., Any]) -> Callable[..., Any] | None:
    return _OURS.get(function) or special.decomposition_for(function)


def has(function: Callable[..., Any]) -> bool:
    return function in _numpys() or _ours(function) is not None


def attempt(
    recording: Recording, function: Callable[..., Any], arguments: Arguments, options: Options
) -> Any:
    """The call's result, or NotImplemented."""
    if (ours := _ours(function)) and accepts(ours, len(arguments), *options):
        return ours(*arguments, **options)
    if theirs := _numpys().get(function):
        with suppress(Abandoned), recording.trial():
            return theirs(*arguments, **options)
    return NotImplemented


@remembered
def accepts(function: Callable[..., Any], count: int, *keywords: str) -> bool:
    try:
        inspect.signature(function).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True
