"""A contraction with packed operands. Each is multiplied as it lies, along its k."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from matmill.compiler.buffers import BufferGraph, Tensor
from matmill.compiler.ops import products, stores
from matmill.compiler.ops.contraction import contract
from matmill.compiler.ops.views import broadcast, transposed, transposed_packed
from matmill.compiler.orders import numpys_strides
from matmill.formats.elements import DType
from matmill.ir.subscripts import Equation, Labels
from matmill.layout.axes import Shape, Strides


class _Term(NamedTuple):
    labels: Labels
    tensor: Tensor


def einsum(
    graph: BufferGraph,
    operands: Sequence[Tensor],
    out: Tensor | None,
    function: str,
    equation: Equation,
    dtype: DType | None,
    optimize: Hashable,
    order: Any,
) -> Tensor:
    """`contract`, after the products with packed operands, which follow no given path."""

    def layout(shape: Shape, itemsize: int) -> Strides | None:
        return (
            None if order == "C" else numpys_strides(shape, itemsize, operands, _einsum_of, *order)
        )

    asked = dtype
    if not any(x.header for x in operands):
        arguments = equation, operands, asked, optimize, out
        return contract(graph, function, *arguments, None if order == "any" else layout)
    equation.lengths([x.shape for x in operands])
    dtype = asked if asked is not None else None if out is None else out.dtype
    terms = [_on_the_right(*pair) for pair in zip(equation.inputs, operands, strict=True)]
    while packed := [term for term in terms if term.tensor.header]:
        w = next((term for term in packed if _is_ready(term, terms, equation.output)), None)
        if w is None:
            raise ValueError(
                f"{function}: a Packed must be summed along its k with arrays that lack its "
                "channels, and have no index twice. For anything else, unpack() it"
            )
        x = _as_one(graph, function, _partners_of(w, terms), dtype)
        terms = [term for term in terms if _k_of(w) not in term.labels]
        terms.append(_multiplied(graph, x, w, dtype))

    labels, tensors = zip(*terms, strict=True)
    if out is None and len(terms) == 1 and sorted(labels[0]) == sorted(equation.output):
        return transposed(tensors[0], tuple(map(labels[0].index, equation.output)))
    return contract(graph, function, Equation(labels, equation.output), tensors, asked, True, out)


def _einsum_of(arrays: list[Any], subscripts: str, optimize: bool) -> Any:
    return np.einsum(subscripts, *arrays, optimize=optimize)


def _on_the_right(labels: Labels, x: Tensor) -> _Term:
    if x.header and x.header.side == "lhs":
        return _Term((*labels[:-2], *labels[:-3:-1]), transposed_packed(x))
    return _Term(labels, x)


def _k_of(w: _Term) -> int:
    return w.labels[-min(len(w.labels), 2)]


def _channels_of(w: _Term) -> Labels:
    """A vector has none."""
    return w.labels[-1:] if len(w.labels) > 1 else ()


def _partners_of(w: _Term, terms: Sequence[_Term]) -> list[_Term]:
    """The others that have its k."""
    return [term for term in terms if term is not w and _k_of(w) in term.labels]


def _is_ready(w: _Term, terms: Sequence[_Term], output: Labels) -> bool:
    partners = _partners_of(w, terms)
    return (
        bool(partners)
        and _k_of(w) not in output
        and len(set(w.labels)) == len(w.labels)
        and not any(x.tensor.header or set(_channels_of(w)) & set(x.labels) for x in partners)
    )


def _as_one(
    graph: BufferGraph, function: str, terms: Sequence[_Term], dtype: DType | None
) -> _Term:
    """Their product, element by element, with each label once."""
    inputs, tensors = zip(*terms, strict=True)
    labels = tuple(dict.fromkeys(label for each in inputs for label in each))
    if inputs == (labels,):
        return terms[0]
    if dtype is None and all(x.dtype.kind in "iu" for x in tensors):  # Bytes must not wrap yet.
        dtype = np.result_type(np.int32, *(x.dtype for x in tensors))
    equation = Equation(inputs, labels)
    return _Term(labels, contract(graph, function, equation, tensors, dtype, True, None))


def _multiplied(graph: BufferGraph, x: _Term, w: _Term, dtype: DType | None) -> _Term:
    """The axes of `x` that `w` lacks are the rows."""
    batch, k = w.labels[:-2], _k_of(w)
    lengths = dict(zip(x.labels, x.tensor.shape, strict=True))
    free = tuple(label for label in x.labels if label not in w.labels)
    order = [label for label in (*batch, *free, k) if label in lengths]
    rows = transposed(x.tensor, tuple(map(x.labels.index, order)))
    free_shape = [lengths[label] for label in free]
    outer = (*(lengths.get(label, 1) for label in batch), math.prod(free_shape))
    rows = stores.reshape(graph, rows, (*outer, lengths[k]))
    if lengths[k] == 1:
        rows = broadcast(rows, (*outer, w.tensor.shape[w.labels.index(k)]))
    result = products.matmul(graph, rows, w.tensor, dtype=dtype)
    shape = (*result.shape[: len(batch)], *free_shape, *result.shape[len(batch) + 1 :])
    return _Term((*batch, *free, *_channels_of(w)), stores.reshape(graph, result, shape))
