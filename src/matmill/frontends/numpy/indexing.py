"""Lowerings of indexing, and of the other gathers, scatters and selections."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from matmill.compiler.builder import Builder
from matmill.frontends.numpy import creating, operands
from matmill.frontends.numpy.creating import as_value
from matmill.frontends.numpy.operands import array, integer, is_integer, unless_it_overflows
from matmill.ir import operators as op
from matmill.ir.graph import Operand, Unsupported, Value
from matmill.ir.promotion import BOOL, kind_of, result_type


def get_item(ir: Builder, x: Any, index: Any) -> Value:
    entries = _entries(ir, index)
    if type(x) is Value and x.scalar and all(each is None or each is ... for each in entries):
        x = ir.cast(x, x.dtype)  # A scalar has no views.
    if any(map(_is_mask, entries)):
        raise Unsupported
    x, entries = _picked(ir, array(x), entries)
    result = ir.index(x, *entries)
    if result.ndim or any(entry is ... for entry in entries):
        return result
    return ir.cast(result, result.dtype).as_returned()


def set_item(ir: Builder, x: Any, index: Any, value: Any) -> None:
    x, entries = _picked(ir, array(x), _entries(ir, index))
    ir.add_any(op.Assign(as_numpy=True), x, entries, _source(ir, value, x))


def at(function: np.ufunc, ir: Builder, a: Any, index: Any, b: Any, /) -> None:
    """A ufunc's method. The operand is converted first, where NumPy converts each result."""
    entries, b = _entries(ir, index), _source(ir, b, None)
    common = result_type(function, kind_of(array(a)), kind_of(b))
    if not np.can_cast(common, a.dtype, "same_kind") or any(map(_is_mask, entries)):
        raise Unsupported
    if common != a.dtype and common.kind in "iu" and function in (np.maximum, np.minimum):
        raise Unsupported
    with unless_it_overflows():
        ir.add_any(op.Assign(function=function.__name__), a, entries, b)


def take(ir: Builder, a: Any, indices: Any, axis: Any = None) -> Value:
    table, axis = (ir.reshape(array(a), -1), 0) if axis is None else (array(a), integer(axis))
    if not -table.ndim <= axis < table.ndim or not table.size:
        raise Unsupported
    return ir.add(op.Take(axis % table.ndim), table, operands.indices(ir, indices)).as_returned()


def take_along_axis(ir: Builder, arr: Any, indices: Any, axis: Any) -> Value:
    axis = normalize_axis_index(integer(axis), array(arr).ndim)
    return ir.add(op.TakeAlong(axis), arr, operands.indices(ir, array(indices)))


def put_along_axis(ir: Builder, arr: Any, indices: Any, values: Any, axis: Any) -> None:
    axis, places = normalize_axis_index(integer(axis), array(arr).ndim), array(indices)
    ir.add_any(op.PutAlong(axis), arr, operands.indices(ir, places), _source(ir, values, arr))


def select(ir: Builder, x: Any, mask: Any, count: Any) -> Value:
    return ir.add(op.Select(), x and array(x), array(mask), integer(count))


def refuse_if(ir: Builder, condition: Any, error: type[Exception], message: str) -> None:
    ir.add(op.CheckIndices(message, error), as_value(ir, condition), 1)


def _source(ir: Builder, value: Any, destination: Value | None) -> Operand:
    if type(value) not in (list, tuple):
        return value
    return creating.array(ir, value, destination and destination.dtype)


def _entries(ir: Builder, index: Any) -> tuple[Operand, ...]:
    def entry(x: Any) -> Operand:
        if type(x) is slice:
            return slice(*(y if y is None else integer(y) for y in (x.start, x.stop, x.step)))
        if x is None or x is ... or _is_mask(x):
            return x
        if type(x) is list and x and not all(map(is_integer, x)):
            return entry(as_value(ir, x))
        return integer(x) if is_integer(x) else operands.indices(ir, x)

    return tuple(map(entry, index if type(index) is tuple else (index,)))


def _is_mask(x: Any) -> bool:
    return type(x) is Value and x.dtype == BOOL


def _picked(
    ir: Builder, x: Value, entries: tuple[Operand, ...]
) -> tuple[Value, tuple[Operand, ...]]:
    """Scalars that the graph computes pick views, as any integer does. Give what is left to do."""
    values = [entry for entry in entries if type(entry) is Value]
    named = [entry for entry in entries if entry is not None and entry is not ...]
    if not all(value.scalar and not _is_mask(value) for value in values) or len(named) > x.ndim:
        return x, entries
    axis, skipped, rest = 0, x.ndim - len(named), []
    for entry in entries:
        if type(entry) is Value:
            x = ir.add(op.Pick(axis), x, entry)
        else:
            axis += skipped if entry is ... else entry is not None
            rest.append(entry)
    return x, tuple(rest)
