"""Rules for products, contractions and convolutions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from matmill.api.conv import conv_options
from matmill.compiler.buffers import Graph, Tensor, Unsupported
from matmill.compiler.operands import result_type
from matmill.compiler.ops import elementwise, products, stores
from matmill.compiler.ops.contraction import contract
from matmill.compiler.ops.convolution import Packing, Weight, convolve
from matmill.compiler.ops.packed_contraction import contract_any
from matmill.compiler.ops.views import check_plain, indexed
from matmill.compiler.orders import numpys_strides
from matmill.formats.elements import BFLOAT16, DType
from matmill.frontends.numpy.trees import leaves
from matmill.ir.subscripts import Equation, equation_of, split_operands, summed_axes
from matmill.layout.axes import Shape, Strides, dense_strides

matmul = products.matmul


def numpy_matmul(graph: Graph, a: Any, b: Any, /, out: Any = None, *, dtype: Any = None) -> Tensor:
    """With a `Packed` it is matmill's, and otherwise it has NumPy's types."""
    if type(a) is not Tensor or type(b) is not Tensor:
        raise Unsupported
    if out is None and dtype is None:
        return products.operator_product(graph, a, b)
    out = out[0] if type(out) is tuple else out
    if a.header or b.header:
        return matmul(graph, a, b, out, dtype=dtype)
    natural = result_type(np.matmul, a.dtype, b.dtype)
    if dtype is not None and not np.can_cast(natural, dtype, "safe"):
        raise Unsupported  # NumPy would narrow the operands first.
    dtype = natural if dtype is None else np.dtype(dtype)
    if out is not None and not np.can_cast(dtype, check_plain(out).dtype, "same_kind"):
        raise Unsupported
    return matmul(graph, a, b, out, dtype=dtype)


def in_place(graph: Graph, a: Any, b: Any, /) -> Tensor:
    if type(b) is not Tensor or b.ndim != 2:
        raise Unsupported
    return numpy_matmul(graph, a, b, a)


def dot(graph: Graph, a: Any, b: Any, /) -> Tensor:
    if type(a) is not Tensor or type(b) is not Tensor or not (a.ndim and 1 <= b.ndim <= 2):
        raise Unsupported
    if a.header and b.header:
        raise Unsupported
    return matmul(
        graph, a, b, dtype=None if a.header or b.header else result_type(np.dot, a.dtype, b.dtype)
    )


def vdot(graph: Graph, a: Any, b: Any, /) -> Tensor:
    a, b = (stores.reshape(graph, x, [-1]) for x in (a, b))
    return dot(graph, elementwise.ufunc(graph, np.conjugate, a) if a.dtype.kind == "c" else a, b)


def outer(graph: Graph, a: Any, b: Any, /) -> Tensor:
    column, row = (stores.reshape(graph, x, [-1]) for x in (a, b))
    return elementwise.ufunc(graph, np.multiply, indexed(column, (slice(None), None)), row)


def einsum(
    graph: Graph, /, *given: Any, out: Any = None, dtype: Any = None, optimize: Any = True
) -> Tensor:
    subscripts, operands = split_operands(given)
    equation = equation_of(subscripts, list(map(_plain_or_packed, operands)))
    if isinstance(optimize, list):
        optimize = tuple(tuple(x) if isinstance(x, list) else x for x in optimize)
    return _contract(graph, "einsum", equation, operands, dtype, optimize, out)


def numpy_einsum(graph: Graph, /, *given: Any, optimize: Any = False) -> Tensor:
    """The order of the sums is ours to choose. As in NumPy, it is a view if it sums nothing."""
    subscripts, operands = split_operands(given)
    equation = equation_of(subscripts, list(map(check_plain, operands)))
    if len(operands) > 1 or set(equation.inputs[0]) != set(equation.output):

        def layout(shape: Shape, itemsize: int) -> Strides | None:
            return numpys_strides(shape, itemsize, operands, _einsum_of, subscripts, bool(optimize))

        return contract(
            graph, "einsum", equation, operands, _numpy_type(operands), True, None, layout
        )
    (x,), (labels,), lengths = operands, equation.inputs, equation.lengths([operands[0].shape])
    if not equation.output:
        raise Unsupported
    strides = [
        sum(s for own, s in zip(labels, x.strides, strict=True) if own == label)
        for label in equation.output
    ]
    result: Tensor = x.view(tuple(lengths[label] for label in equation.output), tuple(strides))
    return result


def tensordot(
    graph: Graph, a: Any, b: Any, axes: Any = 2, *, out: Any = None, dtype: Any = None
) -> Tensor:
    return _contract(graph, "tensordot", _pairing(a, b, axes), (a, b), dtype, False, out)


def numpy_tensordot(graph: Graph, a: Any, b: Any, axes: Any = 2) -> Tensor:
    dtype = result_type(np.dot, check_plain(a).dtype, check_plain(b).dtype)
    try:
        equation = _pairing(a, b, axes)
    except np.exceptions.AxisError:
        raise Unsupported from None
    result = contract(graph, "tensordot", equation, (a, b), dtype, False, None, dense_strides)
    return result._replace(scalar=False)


def conv(graph: Graph, options: Any, x: Any, bias: Any, packing: Any, *weights: Any) -> Tensor:
    weight = Weight(*weights)
    if (
        type(weight.values) is not Tensor
        or bool(weight.values.header) != (packing is not None)
        or Tensor in map(type, leaves(options))
    ):
        raise Unsupported
    bias, packing = None if bias is None else check_plain(bias), packing and Packing(*packing)
    return convolve(graph, check_plain(x), weight, bias, packing, *conv_options(*options))


def _contract(
    graph: Graph,
    function: str,
    equation: Equation,
    operands: Sequence[Tensor],
    dtype: Any,
    optimize: Any,
    out: Any,
) -> Tensor:
    asked, out = (
        None if dtype is None else np.dtype(dtype),
        None if out is None else check_plain(out),
    )
    return contract_any(graph, function, equation, operands, asked, optimize, out)


def _pairing(a: Any, b: Any, axes: Any) -> Equation:
    if Tensor in map(type, leaves([axes])):
        raise Unsupported
    ranks = (_plain_or_packed(x).ndim for x in (a, b))
    return equation_of(summed_axes(axes, *ranks), (a, b))


def _plain_or_packed(x: Any) -> Tensor:
    return x if type(x) is Tensor and x.header else check_plain(x)


def _einsum_of(arrays: list[Any], subscripts: str, optimize: bool) -> Any:
    return np.einsum(subscripts, *arrays, optimize=optimize)


def _numpy_type(operands: Sequence[Tensor]) -> DType:
    if any(x.dtype == BFLOAT16 for x in operands):
        raise Unsupported
    return np.result_type(*(x.dtype for x in operands))
