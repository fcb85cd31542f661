"""Lowerings of the functions that make an array: of sizes, of numbers, or of lists of arrays."""

from typing import Any

import numpy as np

from matmill.compiler.builder import Builder
from matmill.formats.elements import DType, has_element
from matmill.frontends.numpy.operands import integer, integers, unless_it_overflows
from matmill.frontends.numpy.pytrees import is_branch, leaves
from matmill.ir import operators as op
from matmill.ir.graph import Number, Unsupported, Value
from matmill.ir.promotion import INDEX, kind_of, value_of
from matmill.layout.axes import ceil_div
from matmill.layout.sizes import Dim, maximum, same_shapes

_FLOAT64 = np.dtype(np.float64)


def as_value(ir: Builder, x: Any, dtype: DType | None = None) -> Value:
    """An array, a number, or nested lists of those, as a value. An array keeps its own type."""
    if type(x) is Value and not x.header:
        return x
    dtype = _natural_type(x) if dtype is None else dtype
    if {Value, Number, Dim}.isdisjoint(map(type, leaves(x))):
        return ir.constant(np.array(x, dtype))
    if type(x) not in (list, tuple):
        return _converted(ir, ir.add(op.FromNumber(dtype), x), dtype)
    first, *others = parts = [_converted(ir, as_value(ir, item, dtype), dtype) for item in x]
    if not all(same_shapes(first.shape, other.shape) for other in others):
        raise Unsupported
    result = ir.add(op.Full(dtype), (len(parts), *first.shape), None)
    for number, part in enumerate(parts):
        ir.assign(result, part, number)
    return result


def _natural_type(tree: Any) -> DType:
    """Here a Python number does not adapt to the others."""
    if not (items := leaves(tree)) or (is_branch(tree) and type(tree) not in (list, tuple)):
        raise Unsupported
    types: list[Any] = [kind_of(x) for x in items]
    kinds = dict.fromkeys(map(np.dtype, types))
    if not all(-(1 << 63) <= x < 1 << 63 for x in map(value_of, items) if type(x) is int):
        raise Unsupported
    return _checked(np.result_type(*kinds))


def _converted(ir: Builder, x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else ir.cast(x, dtype)


def _checked(dtype: Any, default: DType = _FLOAT64) -> DType:
    result: DType = default if dtype is None else np.dtype(dtype)
    if not has_element(result):
        raise Unsupported
    return result


def array(
    ir: Builder,
    object: Any,
    dtype: Any = None,
    *,
    copy: Any = True,
    order: Any = "K",
    ndmin: Any = 0,
    subok: Any = False,
) -> Value:
    if order not in (None, "K", "C") or copy not in (True, None) or type(ndmin) is not int:
        raise Unsupported
    natural, is_array = _natural_type(object), type(object) is Value and not object.scalar
    natural = object.dtype if is_array else natural  # One array keeps its byte order.
    wanted = _checked(dtype, natural)
    if is_array:
        x = object
        if copy or wanted != natural:
            x = ir.add(op.Copy(wanted, order or "K"), x)
        elif order == "C":
            x = ir.add(op.Contiguous(), x)
    elif natural.kind in "fc" and wanted.kind in "iu" and type(object) is not Value:
        raise Unsupported  # NumPy checks each number.
    else:
        with unless_it_overflows():
            x = as_value(ir, object, wanted)
        is_new = type(object) in (list, tuple) and ir.example.operand(x).writeable
        x = x if is_new else ir.add(op.Copy(wanted, "C"), x)
    return ir.index(x, *[None] * (ndmin - x.ndim), ...) if ndmin > x.ndim else x


def asarray(
    ir: Builder, a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None
) -> Value:
    return array(ir, a, dtype, copy=copy, order=order)


def ascontiguousarray(ir: Builder, a: Any, dtype: Any = None) -> Value:
    return array(ir, a, dtype, copy=None, order="C", ndmin=1)


def scalar_type(kind: type, ir: Builder, x: Any, /) -> Value:
    """`np.float32(x)` and its like."""
    if type(x) is not Value or x.header or not (x.scalar or x.ndim):
        raise Unsupported
    return x if x.dtype == kind else ir.add(op.AsType(_checked(kind)), x).as_returned()


def filled_with(value: Any, ir: Builder, shape: Any, dtype: Any = None) -> Value:
    return ir.add(op.Full(_checked(dtype)), integers(shape), value)


def full(ir: Builder, shape: Any, fill_value: Any, dtype: Any = None) -> Value:
    natural = _natural_type(fill_value)
    wanted = _checked(dtype, natural)
    if wanted.kind in "iu" and natural.kind not in "iub":
        raise Unsupported
    with unless_it_overflows():  # Releases of NumPy differ on a number that the type cannot hold.
        value = as_value(ir, fill_value, wanted if wanted.kind in "iu" else natural)
    return filled_with(value, ir, shape, wanted)


def arange(ir: Builder, /, *bounds: Any, dtype: Any = None) -> Value:
    """Of integers."""
    if not 1 <= len(bounds) <= 3 or np.uint64 in (type(x) for x in bounds):
        raise Unsupported
    start, stop, step = map(integer, (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3])
    dtype, step = _checked(dtype, INDEX), int(step)
    if not step or dtype.kind not in "if" or dtype.itemsize < 4:
        raise Unsupported
    x = ir.add(op.Iota(), maximum(ceil_div((stop - start) * (1 if step > 0 else -1), abs(step)), 0))
    return _converted(ir, ir.ufunc(np.add, ir.ufunc(np.multiply, x, step), start), dtype)


def linspace(ir: Builder, start: Any, stop: Any, num: Any = 50, endpoint: Any = True) -> Value:
    first, last = (as_value(ir, x) for x in (start, stop))
    is_wide = all(not x.ndim and x.dtype in (INDEX, _FLOAT64) for x in (first, last))
    if not is_wide or type(endpoint) is not bool or (count := integer(num)) < 2:
        raise Unsupported
    first, last = (_converted(ir, x, _FLOAT64) for x in (first, last))
    step = ir.ufunc(np.divide, ir.ufunc(np.subtract, last, first), count - endpoint)
    x = ir.ufunc(np.add, ir.ufunc(np.multiply, ir.add(op.Iota(), count), step), first)
    if endpoint:
        ir.assign(x, last, -1)
    return x


def eye(ir: Builder, N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Value:
    lengths = integers((N, N if M is None else M))
    if any(length < 0 for length in lengths):
        raise Unsupported
    rows, columns = (ir.add(op.Iota(), length) for length in lengths)
    diagonal = ir.ufunc(np.add, ir.index(rows, ..., None), integer(k))
    return _converted(ir, ir.ufunc(np.equal, diagonal, columns), _checked(dtype))


def identity(ir: Builder, n: Any, dtype: Any = None) -> Value:
    return eye(ir, n, dtype=dtype)
