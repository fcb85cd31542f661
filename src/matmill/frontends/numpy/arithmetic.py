"""Rules for element-wise work."""

from collections.abc import Callable
from typing import Any

import numpy as np

from matmill.compiler.buffers import Graph, Tensor, Unsupported
from matmill.compiler.operands import kind_of, result_type
from matmill.compiler.ops import complex_numbers, elementwise, powers, stores
from matmill.compiler.ops.views import broadcast, check_plain
from matmill.compiler.orders import strides_in_order_a, strides_like
from matmill.expr.rounding import ROUNDINGS
from matmill.formats.elements import DType, element_of, has_element
from matmill.layout.axes import broadcast_shapes

_INT32 = np.dtype(np.int32)


def as_returned(result: Tensor) -> Tensor:
    """NumPy gives a scalar where a result has no axes."""
    return result if result.shape else result._replace(scalar=True)


def delivered(graph: Graph, result: Tensor, out: Any) -> Tensor:
    """What a ufunc does with its result."""
    if out is None:
        return as_returned(result)
    target = _target(out, result.dtype)
    if not target.writeable:
        raise ValueError("output array is read-only")
    stores.check_writeable(target)
    if broadcast_shapes(result.shape, target.shape) != target.shape:
        raise ValueError(
            f"non-broadcastable output operand with shape {target.shape} doesn't match the "
            f"broadcast shape {result.shape}"
        )
    stores.store(graph, target, broadcast(result, target.shape))
    return target


def ufunc(function: np.ufunc, graph: Graph, /, *operands: Any, out: Any = None) -> Tensor:
    _check_some_tensor(*operands)
    if out is not None:  # NumPy minds the type before the shapes.
        _target(out, result_type(function, *map(kind_of, operands)))
    return delivered(
        graph, elementwise.ufunc(graph, function, *operands, in_place=out is not None), out
    )


def power(
    like: Callable[..., Any], graph: Graph, x: Any, exponent: Any, /, out: Any = None
) -> Tensor:
    _check_some_tensor(x, exponent)
    if out is not None and type(exponent) is Tensor:  # NumPy minds the type before the shapes.
        _target(out, result_type(like, kind_of(x), kind_of(exponent)))
    return delivered(graph, powers.power(graph, like, x, exponent), out)


def in_place(rule: Callable[..., Tensor], graph: Graph, x: Any, other: Any, /) -> Tensor:
    return rule(graph, x, other, out=x)


def clip(
    graph: Graph,
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Tensor:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    _check_some_tensor(a)
    return delivered(graph, elementwise.clip(graph, a, low, high), out)


def astype(graph: Graph, x: Any, /, dtype: Any, *, copy: Any = True) -> Tensor:
    array, dtype = check_plain(x), np.dtype(dtype)
    if type(copy) is not bool:
        raise Unsupported
    if not copy and dtype == array.dtype:
        return array
    is_broadcast = any(
        n > 1 and not stride for n, stride in zip(array.shape, array.strides, strict=True)
    )
    result = elementwise.cast(graph, array, dtype)
    return (
        stores.copy(graph, result, strides_like(array.shape, array.strides, dtype.itemsize))
        if is_broadcast
        else result
    )


def part(name: str, graph: Graph, x: Any, /) -> Tensor:
    """`name` is "real" or "imag"."""
    _check_some_tensor(x)
    if x.dtype.kind == "c" and not x.header:
        return complex_numbers.part(graph, name, x)
    array = check_plain(x)
    if name == "real":
        return array
    shape, dtype = array.shape, array.dtype
    zeros, strides = stores.assigned(graph, 0, shape, dtype), strides_in_order_a(array, shape)
    result = graph.add("cast", (zeros,), shape, dtype, strides, working=element_of(dtype))
    return result._replace(writeable=False)


def conjugate(graph: Graph, x: Any, /) -> Tensor:
    """The method, which gives a real array itself."""
    _check_some_tensor(x)
    return ufunc(np.conjugate, graph, x) if x.dtype.kind == "c" else check_plain(x)


def round(graph: Graph, a: Any, decimals: Any = 0) -> Tensor:
    if type(decimals) is not int or decimals or check_plain(a).dtype.kind != "f":
        raise Unsupported
    return ufunc(np.rint, graph, a)


def primitive(
    graph: Graph, operation: str, like: Any, x: Any, *others: Any, detail: str = ""
) -> Tensor:
    return as_returned(elementwise.primitive(graph, operation, like, x, *others, detail=detail))


def rescale(graph: Graph, x: Any, multiplier: Any, shift: Any, rounding: Any = "even") -> Tensor:
    """Factors of a wider type would need their values checked."""
    if rounding not in ROUNDINGS or check_plain(x).dtype.kind not in "iu":
        raise Unsupported
    for factor in (multiplier, shift):
        if kind_of(factor) is not int and (
            kind_of(factor) is bool or result_type(np.add, _INT32, kind_of(factor)) != _INT32
        ):
            raise Unsupported
    try:
        return primitive(graph, "rescale", _INT32, x, multiplier, shift, detail=rounding)
    except OverflowError:
        raise Unsupported from None


def _target(out: Any, dtype: DType) -> Tensor:
    target = check_plain(out[0] if type(out) is tuple else out)
    if not has_element(target.dtype) or not np.can_cast(dtype, target.dtype, "same_kind"):
        raise Unsupported
    return target


def _check_some_tensor(*operands: Any) -> None:
    """Work on scalars alone is Python's."""
    if Tensor not in map(type, operands):
        raise Unsupported
