"""Lowerings of element-wise functions."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Literal

import numpy as np

from matmill.api.activations import add_function
from matmill.compiler.builder import Builder
from matmill.compiler.ops.powers import is_by_steps
from matmill.compiler.ops.views import broadcasts
from matmill.expr.functions import FUNCTIONS
from matmill.expr.rounding import ROUNDINGS
from matmill.formats.elements import DType, has_element, is_real
from matmill.frontends.numpy.creating import as_value, scalar_type
from matmill.frontends.numpy.operands import array, check_some_array, target, unless_it_overflows
from matmill.ir import operators as op
from matmill.ir import promotion
from matmill.ir.graph import Unsupported, Value
from matmill.layout.sizes import hint

_INT32 = np.dtype(np.int32)
#: Up to here, the powers of ten are exact.
_MOST_DECIMALS = 22


def delivered(ir: Builder, result: Value, out: Any) -> Value:
    """What a ufunc does with its result."""
    if out is None:
        return result.as_returned()
    destination = _target(out, result.dtype)
    if not broadcasts(*(tuple(map(hint, x.shape)) for x in (result, destination))):
        raise ValueError(
            f"non-broadcastable output operand with shape {destination.shape} doesn't match the "
            f"broadcast shape {result.shape}"
        )
    ir.assign(destination, result)
    return destination


def ufunc(
    function: np.ufunc,
    ir: Builder,
    /,
    *operands: Any,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
) -> Value:
    if any(type(x) is Value and not x.scalar for x in operands):  # A scalar may repeat a list.
        operands = tuple(as_value(ir, x) if type(x) in (list, tuple) else x for x in operands)
    check_some_array(*operands)
    operator = promotion.ufunc_operator(function, *map(promotion.kind_of, operands))
    if dtype is not None:
        operator = _in_type(operator, np.dtype(dtype))
        operands = tuple(
            ir.cast(x, operator.types.dtype) if type(x) is Value else x for x in operands
        )
    if out is not None:  # NumPy minds the type before the shapes.
        _target(out, operator.types.dtype)
        operator = operator._replace(is_in_place=True)
    # NumPy compares with integers of any size.
    with unless_it_overflows() if FUNCTIONS[operator.function].tests else nullcontext():
        result = ir.add(operator, *operands)
    if where is not True:
        if out is None or type(where) is not Value or where.dtype != promotion.BOOL:
            raise Unsupported
        old = _target(out, result.dtype)
        result = choose(ir, where, ir.cast(result, old.dtype), old)
    return delivered(ir, result, out)


def _in_type(operator: op.Elementwise, dtype: DType) -> op.Elementwise:
    """A ufunc's `dtype=`, where that is a float type."""
    if (
        not is_real(dtype)
        or FUNCTIONS[operator.function].tests
        or operator.types.dtype.kind not in "fiu"
    ):
        raise Unsupported
    types = promotion.typing(operator.function, dtype, dtype)._replace(numbers=dtype)
    return operator._replace(types=types)


def outer(function: np.ufunc, ir: Builder, a: Any, b: Any, /) -> Value:
    a, b = as_value(ir, a), as_value(ir, b)
    return ufunc(function, ir, ir.index(a, ..., *[None] * b.ndim), b)


def larger_or_smaller(test: np.ufunc, ir: Builder, a: Any, b: Any, /) -> Value:
    """Python's `max` or `min`. It gives one of the two, so they must have one type."""
    kinds = promotion.kind_of(a), promotion.kind_of(b)
    if not all(isinstance(kind, np.dtype) for kind in kinds) or kinds[0] != kinds[1]:
        raise Unsupported
    return choose(ir, ufunc(test, ir, b, a), b, a).as_returned()


def scalar_astype(ir: Builder, x: Any, /, dtype: Any) -> Value:
    """A scalar's `astype`."""
    return scalar_type(np.dtype(dtype).type, ir, x)


def power(
    like: Callable[..., Any], ir: Builder, x: Any, exponent: Any, /, out: Any = None
) -> Value:
    """`like` is the operator or the ufunc, whose types may differ."""
    check_some_array(x, exponent)
    kinds = promotion.kind_of(x), promotion.kind_of(exponent)
    if type(exponent) is Value:
        dtype = promotion.result_type(like, *kinds)
        if out is not None:  # NumPy minds the type before the shapes.
            _target(out, dtype)
    else:
        with np.errstate(all="ignore"):
            dtype = like(promotion.sample(kinds[0]), promotion.value_of(exponent)).dtype
    if not has_element(dtype):
        raise Unsupported
    return delivered(ir, ir.add(op.Power(dtype), x, exponent), out)


def is_general_exponent(exponent: Any) -> bool:
    """Whether neither NumPy's type nor our steps depend on just which it is."""
    if isinstance(exponent, float | np.floating):
        return not is_by_steps(exponent) and bool(exponent)
    is_positive = isinstance(exponent, int | np.integer) and bool(exponent > 0)
    return is_positive and not is_by_steps(exponent)


def in_place(lowering: Callable[..., Value], ir: Builder, x: Any, other: Any, /) -> Value:
    return lowering(ir, x, other, out=x)


def choose(ir: Builder, condition: Any, x: Any, y: Any, /) -> Value:
    dtype = promotion.result_type(np.where, *map(promotion.kind_of, (condition, x, y)))
    if type(condition) is not Value:
        condition = ir.add(op.FromNumber(promotion.BOOL), condition)
    if condition.dtype.kind == "c":
        condition = ir.cast(condition, promotion.BOOL)
    with unless_it_overflows():  # Some releases of NumPy let the number wrap.
        return ir.add(
            op.Elementwise("where", promotion.typing("where", dtype, dtype)), condition, x, y
        )


def clip(
    ir: Builder,
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Value:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    check_some_array(a)
    if low is None and high is None:
        raise Unsupported
    dtype = promotion.result_type(
        np.clip, *(None if x is None else promotion.kind_of(x) for x in (a, low, high))
    )
    with unless_it_overflows():
        result = ir.add(op.Clip(dtype), a, low, high)
    return delivered(ir, result, out)


def astype(ir: Builder, x: Any, /, dtype: Any, *, copy: Any = True) -> Value:
    x, dtype = array(x), np.dtype(dtype)
    if type(copy) is not bool or not has_element(dtype):
        raise Unsupported
    return x if dtype == x.dtype and not copy else ir.add(op.AsType(dtype), x)


def part(name: Literal["real", "imag"], ir: Builder, x: Any, /) -> Value:
    check_some_array(x)
    if x.dtype.kind == "c" and not x.header:
        result = ir.add(op.ComplexPart(name), x)
        return ir.cast(result, result.dtype).as_returned() if x.scalar else result
    if name == "real":
        return array(x)
    zeros = ir.add(op.FullLike(array(x).dtype, "A"), x, 0)
    return ir.add(op.Broadcast(), zeros, zeros.shape)


def conjugate(ir: Builder, x: Any, /) -> Value:
    """The method, which gives a real array itself."""
    check_some_array(x)
    return ufunc(np.conjugate, ir, x) if x.dtype.kind == "c" else array(x)


def round(ir: Builder, a: Any, decimals: Any = 0) -> Value:
    check_some_array(a)
    is_float = a.dtype.kind == "f" and not a.header
    if type(decimals) is not int or abs(decimals) > _MOST_DECIMALS or not is_float:
        raise Unsupported
    return ir.add(op.Round(decimals), a).as_returned()


def rescale(ir: Builder, x: Any, multiplier: Any, shift: Any, rounding: Any = "even") -> Value:
    """Factors of a wider type would need their values checked."""
    if rounding not in ROUNDINGS or array(x).dtype.kind not in "iu":
        raise Unsupported
    for kind in map(promotion.kind_of, (multiplier, shift)):
        if kind is not int and (
            kind is bool or promotion.result_type(np.add, _INT32, kind) != _INT32
        ):
            raise Unsupported
    with unless_it_overflows():
        return add_function(ir, "rescale", _INT32, x, multiplier, shift, detail=rounding)


def _target(out: Any, dtype: DType) -> Value:
    destination = target(out)
    if not (destination and has_element(destination.dtype)):
        raise Unsupported
    if not np.can_cast(dtype, destination.dtype, "same_kind"):
        raise Unsupported
    return destination
