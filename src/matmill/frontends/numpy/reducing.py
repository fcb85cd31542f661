"""Lowerings of reductions, and of matmill's functions of rows."""

import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from matmill.api.rows import add_topk
from matmill.compiler.builder import Builder
from matmill.expr.reductions import Ranking
from matmill.formats.elements import DType
from matmill.frontends.numpy import operands
from matmill.frontends.numpy.arithmetic import choose, delivered
from matmill.frontends.numpy.creating import as_value
from matmill.ir import operators as op
from matmill.ir.graph import Unsupported, Value
from matmill.ir.promotion import kind_of, refuse_complex, result_type

_REAL_NUMBERS = (bool, int, float)


def _operator(
    function: op.Reducer, like: Callable[..., Any], x: Any, axis: Any, dtype: Any, keepdims: Any
) -> op.Reduce:
    """The result has the type that the function `like` gives."""
    if type(x) is not Value or (axis not in (None, ()) and not x.ndim):
        raise Unsupported
    if type(axis) is list or type(keepdims) not in (bool, int):
        raise Unsupported
    is_to_real = dtype is not None and np.dtype(dtype).kind != "c"
    if is_to_real or function in ("var", "std", "max", "min", "prod", "logsumexp"):
        refuse_complex(x)
    result = result_type(like if dtype is None else _in(like, np.dtype(dtype)), kind_of(x))
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(operands.integers(axis), x.ndim)
    return op.Reduce(function, tuple(axes), result, bool(keepdims))


def _delivered(ir: Builder, result: Value, out: Any) -> Value:
    """NumPy would sum in the type of `out`, and does not broadcast to it."""
    target = operands.target(out)
    if target and (target.type != result.type or target.shape != result.shape):
        raise Unsupported
    return delivered(ir, result, out)


def sum_mean(
    function: str,
    ir: Builder,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
) -> Value:
    return var_std(function, ir, a, axis, dtype, out, 0, keepdims)


def var_std(
    function: str,
    ir: Builder,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
) -> Value:
    if type(ddof) not in _REAL_NUMBERS and not isinstance(ddof, np.integer):
        raise Unsupported
    name: Any = function.removeprefix("nan")
    a = as_value(ir, a) if type(a) in (list, tuple) else a
    operator = _operator(name, getattr(np, name), a, axis, dtype, keepdims)
    skips_nan = name != function and a.dtype.kind == "f"
    if name != function and (a.dtype.kind not in "fiub" or operator.dtype.kind not in "fiub"):
        raise Unsupported
    if skips_nan and operator.dtype.kind != "f":
        raise Unsupported
    x = a if dtype is None else ir.cast(a, operator.dtype)
    operator = operator._replace(correction=float(ddof), skips_nan=skips_nan)
    return _delivered(ir, ir.add(operator, x), out)


def max_min_any_all(
    function: str,
    ir: Builder,
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = None,
) -> Value:
    if initial is None:
        return var_std(function, ir, a, axis, None, out, 0, keepdims)
    if function not in ("max", "min") or out is not None or type(initial) not in _REAL_NUMBERS:
        raise Unsupported
    start = ir.constant(np.array(initial, operands.array(a).dtype))
    if not a.size:
        shape = var_std("sum", ir, a, axis, keepdims=keepdims).shape
        return ir.add(op.Full(a.dtype), shape, start).as_returned()
    extreme = var_std(function, ir, a, axis, keepdims=keepdims)
    return ir.ufunc(np.maximum if function == "max" else np.minimum, extreme, start).as_returned()


def argmax_argmin(
    name: str, ir: Builder, a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False
) -> Value:
    if type(axis) is tuple:
        raise Unsupported
    axes = _operator("max", np.argmax, a, axis, None, keepdims).axes
    ranking = Ranking(name == "argmax", True)
    if axis is None:
        index = ir.reshape(ir.add(op.FlatArgMax(ranking), a), *[1] * a.ndim * bool(keepdims))
    elif not a.shape[axes[0]]:
        raise ValueError(f"attempt to get {name} of an empty sequence")
    else:
        _, index = ir.add_any(op.TopK(axes[0], 1, ranking), a)
        index = index if keepdims else ir.along(index, axes[0], 0)
    return _delivered(ir, index, out)


def norm(ir: Builder, x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Value:
    """`np.linalg.norm`, where it is the root of a sum of squares."""
    rank = len(_operator("norm", np.linalg.norm, x, axis, None, keepdims).axes)
    is_usual = ord is None and (axis is None or rank in (1, 2))
    if type(ord) is Value or not (is_usual or (ord, rank) in ((2, 1), ("fro", 2))):
        raise Unsupported
    return vector_norm(ir, x, axis=axis, keepdims=keepdims)


def vector_norm(
    ir: Builder, x: Any, /, *, axis: Any = None, keepdims: Any = False, ord: Any = 2
) -> Value:
    if type(ord) not in _REAL_NUMBERS or ord != 2:
        raise Unsupported
    return ir.add(_operator("norm", np.linalg.norm, x, axis, None, keepdims), x).as_returned()


def reduce(
    lowering: Callable[..., Value], ir: Builder, array: Any, axis: Any = 0, *, keepdims: Any = False
) -> Value:
    """A ufunc's method."""
    return lowering(ir, array, axis, keepdims=keepdims)


def logsumexp(ir: Builder, a: Any, axis: Any = None, *, keepdims: Any = False) -> Value:
    a = _for_scipy(ir, a)
    if not a.size:
        raise Unsupported
    return ir.add(_operator("logsumexp", np.max, a, axis, None, keepdims), a).as_returned()


def scipy_softmax(is_log: bool, ir: Builder, x: Any, axis: Any = None) -> Value:
    """SciPy shifts a logarithm's row by its largest value only if that is finite."""
    if not (x := _for_scipy(ir, x)).size:
        raise Unsupported
    if axis is None:
        return ir.reshape(scipy_softmax(is_log, ir, ir.reshape(x, -1), 0), *x.shape)
    if not is_log:
        return ir.add(op.Softmax(operands.integer(axis)), x)
    largest = max_min_any_all("max", ir, x, operands.integer(axis), keepdims=True)
    shifted = ir.ufunc(np.subtract, x, choose(ir, ir.ufunc(np.isfinite, largest), largest, 0))
    total = sum_mean("sum", ir, ir.ufunc(np.exp, shifted), axis, keepdims=True)
    return ir.ufunc(np.subtract, shifted, ir.ufunc(np.log, total))


def _for_scipy(ir: Builder, x: Any) -> Value:
    """Its releases differ on the type that integers give."""
    result = as_value(ir, x)
    if result.dtype.kind != "f" or not result.ndim:
        raise Unsupported
    return result


def softmax(ir: Builder, x: Any, axis: Any = -1) -> Value:
    return ir.add(op.Softmax(operands.integer(axis)), x)


def layer_norm(ir: Builder, x: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Value:
    return ir.add(op.LayerNorm(), x, weight, bias, eps)


def rms_norm(ir: Builder, x: Any, weight: Any = None, eps: Any = 1e-6) -> Value:
    return ir.add(op.RmsNorm(), x, weight, eps)


def topk(ir: Builder, x: Any, k: Any, *, largest: Any = True) -> tuple[Value, ...]:
    operands.check_some_array(x)
    operands.check_no_array(k, largest)
    return add_topk(ir, x, operator.index(k), bool(largest))


@cache
def _in(function: Callable[..., Any], dtype: DType) -> Callable[..., Any]:
    return partial(function, dtype=dtype)
