"""The calls that are redirected to the recorder, since they would not ask a tracer what to do."""

import math
import types
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from matmill.frontends.numpy import trust
from matmill.frontends.numpy.pytrees import leaves
from matmill.frontends.numpy.tracers import apply, cell_of, current_recorder, is_tracer

#: They make an array of sizes and numbers.
CREATORS = (np.zeros, np.ones, np.empty, np.full, np.arange, np.linspace, np.eye, np.identity)
#: They make one of anything.
CONVERTERS = (np.array, np.asarray, np.asanyarray, np.ascontiguousarray)
_MAKERS = (*CREATORS, *CONVERTERS, np.tri, np.diag, np.tile, np.repeat, np.meshgrid)


def replacement_for(function: Any) -> Any:
    if function is len:
        return _length
    if any(function is x for x in _MAKERS):
        return partial(_making, function)
    if function is np.r_ or function is np.c_:
        return _Joiner(function)
    if function is min or function is max:
        return partial(_of_scalars, function)
    is_number_type = type(function) is type and trust.is_scalar_type(function)
    if is_number_type or is_of_math(function) or trust.is_of_scipy(function):
        return partial(_of_tracers, function)
    return None


class _Joiner:
    """`np.r_` or `np.c_`, which are indexed and not called."""

    def __init__(self, joiner: Any) -> None:
        self._joiner = joiner

    def __getitem__(self, index: Any) -> Any:
        items: Any = index if type(index) is tuple else (index,)
        is_traced = current_recorder() and any(map(is_tracer, leaves(items)))
        if not is_traced or any(type(x) in (slice, str) for x in items):
            return self._joiner[index]
        items = [x if np.isscalar(x) else apply(np.asarray, x) for x in items]
        dtype = np.result_type(*items)
        parts = [apply(np.array, x, dtype, copy=None, ndmin=1) for x in items]
        return np.concatenate(parts) if self._joiner is np.r_ else np.column_stack(parts)


def is_of_math(function: Any) -> bool:
    return type(function) is types.BuiltinFunctionType and function.__self__ is math


def _length(x: Any, /) -> Any:
    is_array = is_tracer(x) and cell_of(x).kind is np.ndarray and x.ndim
    return x.shape[0] if is_array else len(x)


def _making(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    call = partial(apply, function) if current_recorder() else function
    return call(*arguments, **options)


def _of_tracers(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    is_traced = current_recorder() and any(map(is_tracer, leaves((arguments, options))))
    return apply(function, *arguments, **options) if is_traced else function(*arguments, **options)


def _of_scalars(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    kinds = (cell_of(x).kind if is_tracer(x) else type(x) for x in arguments)
    if len(arguments) >= 2 and not options and all(map(trust.is_scalar_type, kinds)):
        return reduce(partial(_of_tracers, function), arguments)
    return function(*arguments, **options)
