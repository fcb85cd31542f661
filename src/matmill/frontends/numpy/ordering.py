"""Lowerings of cumulative totals, sorting and searching."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from matmill.compiler.builder import Builder
from matmill.formats.elements import BFLOAT16, has_element
from matmill.frontends.numpy.creating import as_value
from matmill.frontends.numpy.operands import array, integer
from matmill.ir import operators as op
from matmill.ir.graph import Unsupported, Value
from matmill.ir.promotion import kind_of, result_type

_SORTS = (None, "quicksort", "stable", "mergesort", "heapsort")


def accumulate(
    function: np.ufunc, ir: Builder, array: Any, axis: Any = 0, dtype: Any = None
) -> Value:
    if axis is None:
        raise Unsupported
    return cumulative(function, ir, array, axis, dtype)


def cumulative(
    function: np.ufunc, ir: Builder, a: Any, axis: Any = None, dtype: Any = None
) -> Value:
    a, axis = _along(ir, a, axis)
    total = result_type(function.accumulate, kind_of(a)) if dtype is None else np.dtype(dtype)
    if not has_element(total) or (total.kind == "b" and function not in (np.maximum, np.minimum)):
        raise Unsupported
    a = a if np.can_cast(a.dtype, total) else ir.cast(a, total)
    name: Any = function.__name__
    return ir.add(op.Cumulative(name, axis, total, total), a)


def sort(ir: Builder, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Value:
    a, axis = _for_sorting(ir, a, axis, kind, stable)
    return ir.add(op.Sort(axis), a)


def sort_in_place(ir: Builder, a: Any, axis: Any = -1, kind: Any = None) -> None:
    ir.assign(a, sort(ir, a, integer(axis), kind))


def argsort(ir: Builder, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Value:
    a, axis = _for_sorting(ir, a, axis, kind, stable)
    return ir.add(op.ArgSort(axis), a)


def searchsorted(ir: Builder, a: Any, v: Any, side: Any = "left") -> Value:
    a, v = as_value(ir, a), as_value(ir, v)
    if a.ndim != 1 or side not in ("left", "right") or BFLOAT16 in (a.dtype, v.dtype):
        raise Unsupported
    dtype = np.result_type(a.dtype, v.dtype)
    a, v = (x if x.dtype == dtype else ir.cast(x, dtype) for x in (a, v))
    return ir.add(op.SearchSorted(side == "right"), a, v).as_returned()


def _for_sorting(ir: Builder, a: Any, axis: Any, kind: Any, stable: Any) -> tuple[Value, int]:
    if kind not in _SORTS or not (kind is None or stable is None) or type(stable) is Value:
        raise Unsupported
    return _along(ir, a, axis)


def _along(ir: Builder, a: Any, axis: Any) -> tuple[Value, int]:
    """The axis None is that of the flattened array."""
    if not array(a).ndim:
        raise Unsupported
    if axis is None:
        return ir.reshape(a, -1), 0
    return a, normalize_axis_index(integer(axis), a.ndim)
