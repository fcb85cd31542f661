"""A contraction as nodes."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, reduce
from itertools import pairwise

import numpy as np

from matmill.compiler.buffers import BufferGraph, Tensor, current
from matmill.compiler.jobs.actions import MOST_PLANS, Machine, this_machine
from matmill.compiler.jobs.factors import Spec
from matmill.compiler.ops import elementwise, indexing, stores
from matmill.compiler.ops.arrangement import Arrangement, Pairing
from matmill.compiler.ops.complex_numbers import unconjugated
from matmill.compiler.ops.products import product
from matmill.formats.elements import BFLOAT16, DType, has_element, is_factor
from matmill.ir.graph import Unsupported
from matmill.ir.product_types import check_kind
from matmill.ir.promotion import typing
from matmill.ir.subscripts import Equation, choose_path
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
            wanted = Spec(
                shape, layout(shape, dtype.itemsize) or dense_strides(shape, dtype.itemsize), dtype
            )
        specs = tuple(Spec(*x[1:4]) for x in operands)
        plan = _arrange(
            equation, specs, _twins(graph, operands), dtype, optimize, wanted, this_machine()
        )
        memory: dict[int, Tensor] = dict(enumerate([*operands, graph.literal(np.ones((), dtype))]))
        if direct:
            memory[plan.result] = direct
        for step in plan.steps:
            _emit(graph, step, memory)
        result = direct or memory[plan.result].view(shape, plan.strides)
    else:
        result = indexing.zeros(graph, shape, dtype)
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
    return frozenset(
        (number, number + 1)
        for number, (a, b) in enumerate(pairwise(plain))
        if a.dtype == b.dtype and graph.start_together(a, b)
    )


def _emit(graph: BufferGraph, step: Pairing, memory: dict[int, Tensor]) -> None:
    """`memory` has the arrays by their numbers. One that is written is there only as `out`."""
    *read, written = step.arrays
    *specs, (shape, strides, dtype, _) = step.specs
    inputs = tuple(
        memory[number].view(x.shape, x.strides) for number, x in zip(read, specs, strict=True)
    )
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
