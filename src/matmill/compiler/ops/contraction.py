"""`einsum` and `tensordot` as products. A packed operand is multiplied as it lies, along k."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from matmill.compiler.buffers import BufferGraph, Tensor, current
from matmill.compiler.jobs.actions import MOST_PLANS, Machine, Spec, this_machine
from matmill.compiler.ops import elementwise, products, stores
from matmill.compiler.ops.arrangement import Arrangement, Pairing
from matmill.compiler.ops.complex_numbers import unconjugated
from matmill.compiler.ops.products import product
from matmill.compiler.ops.views import broadcast, transposed, transposed_packed
from matmill.compiler.orders import numpys_strides
from matmill.formats.elements import BFLOAT16, DType, has_element, is_factor
from matmill.ir.graph import Unsupported
from matmill.ir.operators import Einsum
from matmill.ir.product_types import check_kind
from matmill.ir.promotion import typing
from matmill.ir.subscripts import Equation, Labels, choose_path
from matmill.layout.axes import Shape, Strides, dense_strides
from matmill.layout.sizes import same_shapes


def contraction_result(
    function: str,
    equation: Equation,
    operands: Sequence[Spec | Tensor],
    asked: DType | None,
    out: Spec | Tensor | None,
) -> tuple[Shape, DType]:
    """The result's shape and type, with all arguments checked."""
    lengths = equation.lengths([x.shape for x in operands])
    shape = tuple(lengths[label] for label in equation.output)
    natural = reduce(_promoted, (x.dtype for x in operands), operands[0].dtype)
    dtype = asked if asked is not None else natural if out is None else out.dtype
    check_kind(function, "the product", natural, "the result", dtype)
    if out is not None:
        if not same_shapes(out.shape, shape):
            raise ValueError(f"{function}: out has shape {out.shape}, but the result {shape}")
        check_kind(function, "dtype", dtype, "out", out.dtype)
    return shape, dtype


def contract(
    graph: BufferGraph,
    function: str,
    equation: Equation,
    operands: Sequence[Tensor],
    asked: DType | None,
    optimize: Hashable,
    out: Tensor | None,
    layout: Callable[[Shape, int], Strides | None] | None = None,
) -> Tensor:
    """`layout` gives a new result's strides, by its shape and item size. Else we choose them."""
    shape, dtype = contraction_result(function, equation, operands, asked, out)
    if not all(is_factor(x) for x in (dtype, *(x.dtype for x in operands))):
        raise Unsupported
    if out is not None:
        if not has_element(out.dtype):
            raise Unsupported
        stores.check_writeable(out)
    direct = out if out is not None and out.dtype == dtype else None
    if all(x.size for x in operands):
        wanted = direct and Spec(*direct[1:4])
        if layout:
            strides = layout(shape, dtype.itemsize) or dense_strides(shape, dtype.itemsize)
            wanted = Spec(shape, strides, dtype)
        specs = tuple(Spec(*x[1:4]) for x in operands)
        twins = _twins(graph, operands)
        plan = _arrange(equation, specs, twins, dtype, optimize, wanted, this_machine())
        memory: dict[int, Tensor] = dict(enumerate([*operands, graph.literal(np.ones((), dtype))]))
        if direct:
            memory[plan.result] = direct
        for step in plan.steps:
            _emit(graph, step, memory)
        result = direct or memory[plan.result].view(shape, plan.strides)
    else:
        result = stores.full(graph, shape, 0, dtype)
    if out is None:
        return result
    if result is not out:
        stores.store(graph, out, elementwise.cast(graph, result, dtype))
    return out


@lru_cache(MOST_PLANS)
def _arrange(
    equation: Equation,
    operands: tuple[Spec, ...],
    twins: frozenset[tuple[int, int]],
    dtype: DType,
    optimize: Hashable,
    out: Spec | None,
    machine: Machine,
) -> Arrangement:
    lengths = equation.lengths([x.shape for x in operands])
    path = choose_path(equation, lengths, optimize)
    return Arrangement(equation, lengths, operands, twins, path, dtype, out, machine)


def _twins(graph: BufferGraph, operands: Sequence[Tensor]) -> frozenset[tuple[int, int]]:
    """The neighbours that view the same elements, with or without conjugation, by their numbers."""
    plain = [unconjugated(graph, x, None) or current(x) for x in operands]
    alike = (a.dtype == b.dtype and graph.start_together(a, b) for a, b in pairwise(plain))
    return frozenset((number, number + 1) for number, is_twin in enumerate(alike) if is_twin)


def _emit(graph: BufferGraph, step: Pairing, memory: dict[int, Tensor]) -> None:
    """`memory` has the arrays by their numbers. One that is written is there only as `out`."""
    *read, written = step.arrays
    *specs, (shape, strides, dtype, _) = step.specs
    inputs = tuple(memory[i].view(x.shape, x.strides) for i, x in zip(read, specs, strict=True))
    out = memory.get(written)
    own_strides = None if out else strides
    if step.gathers:
        result = product(graph, inputs, dtype, step.options, own_strides)
    elif len(inputs) > 1:
        working = typing("multiply", dtype, dtype).working
        result = graph.add("multiply", inputs, shape, dtype, own_strides, working=working)
    else:
        result = inputs[0] if out else stores.copy(graph, inputs[0], strides, dtype)
    if out:
        stores.store(graph, out.view(shape, strides), result)
    memory[written] = out or result


def _promoted(a: DType, b: DType) -> DType:
    return BFLOAT16 if a == b == BFLOAT16 else np.matmul.resolve_dtypes((a, b, None))[2]


class _Term(NamedTuple):
    labels: Labels
    tensor: Tensor


def einsum(graph: BufferGraph, operands: Sequence[Tensor], out: Any, **attributes: Any) -> Tensor:
    """`contract`, after the products with packed operands, which follow no given path."""

    function, equation, asked, optimize, order = Einsum(**attributes)

    def layout(shape: Shape, itemsize: int) -> Strides | None:
        is_c = order == "C"
        return None if is_c else numpys_strides(shape, itemsize, operands, _einsum_of, *order)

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
    if not partners or _k_of(w) in output or len(set(w.labels)) < len(w.labels):
        return False
    return not any(x.tensor.header or set(_channels_of(w)) & set(x.labels) for x in partners)


def _as_one(
    graph: BufferGraph, function: str, terms: Sequence[_Term], dtype: DType | None
) -> _Term:
    """Multiply the terms element by element, so that each label appears once."""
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
