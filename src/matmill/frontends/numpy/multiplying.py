"""Lowerings of products, contractions, convolutions and attention."""

from typing import Any

import numpy as np

from matmill.api.conv import conv_options
from matmill.api.rows import attention_operator
from matmill.compiler.builder import Builder
from matmill.formats.elements import BFLOAT16
from matmill.frontends.numpy import operands
from matmill.frontends.numpy.creating import as_value
from matmill.frontends.numpy.operands import array, array_or_packed, check_no_array
from matmill.ir import operators as op
from matmill.ir.graph import Unsupported, Value
from matmill.ir.promotion import result_type
from matmill.ir.subscripts import Equation, equation_of, split_operands, summed_axes


def matmul(
    ir: Builder,
    a: Any,
    b: Any,
    /,
    out: Any = None,
    *,
    dtype: Any = None,
    bias: Any = None,
    activation: str | None = None,
    a_zero_point: Any = None,
    b_zero_point: Any = None,
) -> Value:
    operator = op.MatMul(None if dtype is None else np.dtype(dtype), activation)
    out = None if out is None else array(out)
    result = ir.add(operator, a, b, out, bias, a_zero_point, b_zero_point)
    return out or result.as_returned()


def numpy_matmul(ir: Builder, a: Any, b: Any, /, out: Any = None, *, dtype: Any = None) -> Value:
    """`a @ b`: matmill's product if one is a `Packed`, and otherwise with NumPy's types."""
    a, b = (as_value(ir, x) if type(x) in (list, tuple) else x for x in (a, b))
    if type(a) is not Value or type(b) is not Value:
        raise Unsupported
    if out is None and dtype is None:
        return ir.add(op.MatMulOperator(), a, b).as_returned()
    out = operands.target(out)
    if a.header or b.header:
        return matmul(ir, a, b, out, dtype=dtype)
    natural = result_type(np.matmul, a.dtype, b.dtype)
    if dtype is not None and not np.can_cast(natural, dtype, "safe"):
        raise Unsupported  # NumPy would narrow the operands first.
    dtype = natural if dtype is None else np.dtype(dtype)
    if out is not None and not np.can_cast(dtype, out.dtype, "same_kind"):
        raise Unsupported
    return matmul(ir, a, b, out, dtype=dtype)


def in_place(ir: Builder, a: Any, b: Any, /) -> Value:
    if type(b) is not Value or b.ndim != 2:
        raise Unsupported
    return numpy_matmul(ir, a, b, a)


def dot(ir: Builder, a: Any, b: Any, /) -> Value:
    a, b = (as_value(ir, x) if type(x) in (list, tuple) else x for x in (a, b))
    if type(a) is not Value or type(b) is not Value or not (a.ndim and 1 <= b.ndim <= 2):
        raise Unsupported
    if a.header and b.header:
        raise Unsupported
    if a.dtype == b.dtype == np.bool_:
        return numpy_matmul(ir, a, b)
    dtype = None if a.header or b.header else result_type(np.dot, a.dtype, b.dtype)
    return matmul(ir, a, b, dtype=dtype)


def vdot(ir: Builder, a: Any, b: Any, /) -> Value:
    a, b = (ir.reshape(array(x), -1) for x in (a, b))
    return dot(ir, ir.ufunc(np.conjugate, a) if a.dtype.kind == "c" else a, b)


def outer(ir: Builder, a: Any, b: Any, /) -> Value:
    column, row = (ir.reshape(array(x), -1) for x in (a, b))
    return ir.ufunc(np.multiply, ir.index(column, ..., None), row)


def einsum(
    ir: Builder, /, *given: Any, out: Any = None, dtype: Any = None, optimize: Any = True
) -> Value:
    subscripts, factors = split_operands(given)
    equation = equation_of(subscripts, list(map(array_or_packed, factors)))
    if isinstance(optimize, list):
        optimize = tuple(tuple(x) if isinstance(x, list) else x for x in optimize)
    return _contract(ir, op.Einsum("einsum", equation, dtype, optimize), factors, out)


def numpy_einsum(ir: Builder, /, *given: Any, optimize: Any = False) -> Value:
    """The order of the sums is ours to choose. As in NumPy, it is a view if it sums nothing."""
    subscripts, factors = split_operands(given)
    equation = equation_of(subscripts, list(map(array, factors)))
    if len(factors) == 1 and set(equation.inputs[0]) == set(equation.output):
        if not equation.output:
            raise Unsupported
        return ir.add(op.Diagonal(equation), *factors)
    if any(x.dtype == BFLOAT16 for x in factors):
        raise Unsupported
    dtype, order = np.result_type(*(x.dtype for x in factors)), (subscripts, bool(optimize))
    return _contract(ir, op.Einsum("einsum", equation, dtype, True, order), factors, None)


def tensordot(
    ir: Builder, a: Any, b: Any, axes: Any = 2, *, out: Any = None, dtype: Any = None
) -> Value:
    return _contract(ir, op.Einsum("tensordot", _pairing(a, b, axes), dtype, False), (a, b), out)


def numpy_tensordot(ir: Builder, a: Any, b: Any, axes: Any = 2) -> Value:
    dtype = result_type(np.dot, array(a).dtype, array(b).dtype)
    try:
        equation = _pairing(a, b, axes)
    except np.exceptions.AxisError:
        raise Unsupported from None
    return ir.add(op.Einsum("tensordot", equation, dtype, False, "C"), (a, b), None)


def conv(ir: Builder, options: Any, x: Any, bias: Any, packing: Any, *weights: Any) -> Value:
    check_no_array(options)
    if type(weights[0]) is not Value or bool(weights[0].header) != (packing is not None):
        raise Unsupported
    operator = op.Conv(packing, *conv_options(*options))
    return ir.add(operator, array(x), weights, None if bias is None else array(bias))


def attention(
    ir: Builder,
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    causal: Any = False,
    scale: Any = None,
    lengths: Any = None,
    ragged: Any = False,
    activations: Any = "exact",
    out: Any = None,
) -> Value:
    check_no_array(causal, ragged, activations)
    lengths = operands.indices(ir, lengths) if type(lengths) is list else lengths
    out = None if out is None else array(out)
    result = ir.add(
        attention_operator(causal, ragged, activations), q, k, v, mask, scale, lengths, out
    )
    return out or result


def _contract(ir: Builder, operator: op.Einsum, factors: tuple[Value, ...], out: Any) -> Value:
    dtype = None if operator.dtype is None else np.dtype(operator.dtype)
    out = None if out is None else array(out)
    result = ir.add(operator._replace(dtype=dtype), factors, out)
    return out or result.as_returned()


def _pairing(a: Any, b: Any, axes: Any) -> Equation:
    check_no_array(axes)
    ranks = (array_or_packed(x).ndim for x in (a, b))
    return equation_of(summed_axes(axes, *ranks), (a, b))
