"""Element-wise nodes, with NumPy's rules for their types."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from matmill.compiler.buffers import BufferGraph, Tensor, current
from matmill.compiler.operands import as_tensor, common_shape
from matmill.compiler.ops.views import indexed
from matmill.compiler.orders import Layout, following_strides, ufunc_result
from matmill.formats.elements import DType, element_of
from matmill.ir.operators import Typing
from matmill.ir.promotion import INDEX, cast_operator, kind_of, typing, ufunc_operator
from matmill.layout.axes import Shape, Strides, ceil_div, dense_strides
from matmill.layout.sizes import Dim, largest

_MOST_REMEMBERED = 4096
#: The items of an iota that a program holds in its own bytes, which each call may have to copy.
_LONGEST_LITERAL = 1024


def apply(
    graph: BufferGraph, operation: str, types: Typing, operands: Sequence[Any], detail: str = ""
) -> Tensor:
    inputs = tuple(
        [x if type(x) is Tensor else as_tensor(graph, x, types.numbers) for x in operands]
    )
    shape, strides = _result_layout(operation, types.dtype.itemsize, *[x[1:3] for x in inputs])
    return graph.add(operation, inputs, shape, types.dtype, strides, detail, types.working)


@lru_cache(_MOST_REMEMBERED)
def _result_layout(
    operation: str, itemsize: int, *layouts: tuple[Shape, Strides]
) -> tuple[Shape, Strides]:
    operands = [Layout(*layout) for layout in layouts]
    shape = common_shape(operation, operands)
    return shape, following_strides(shape, itemsize, operands, ufunc_result) or dense_strides(
        shape, itemsize
    )


def apply_before_view(
    graph: BufferGraph, operation: str, types: Typing, operands: Sequence[Any], detail: str = ""
) -> Tensor:
    """`apply`. If its one array only rearranges a node, it goes to that node, and so joins it."""
    arrays = [x for x in operands if type(x) is Tensor and x.shape]
    if not arrays or not _rearranges(x := arrays[0]) or arrays.count(x) < len(arrays):
        return apply(graph, operation, types, operands, detail)
    node = current(x).node
    whole = node.whole
    inputs = tuple(
        whole if type(y) is Tensor and y.shape else as_tensor(graph, y, types.numbers)
        for y in operands
    )

    def scaled(strides: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(stride // x.dtype.itemsize * types.dtype.itemsize for stride in strides)

    strides = scaled(node.strides)
    result = graph.add(operation, inputs, node.shape, types.dtype, strides, detail, types.working)
    return result.view(x.shape, scaled(x.strides))


def _rearranges(x: Tensor) -> bool:
    """A view that can be written repeats no element, so one of the full size has them all."""
    if not x.node.working or x.is_whole or not x.writeable:
        return False
    return x.size * x.dtype.itemsize == x.node.nbytes and not x.offset


def ufunc(graph: BufferGraph, function: np.ufunc, *operands: Any) -> Tensor:
    operation, types, *_ = ufunc_operator(function, *map(kind_of, operands))
    return apply(graph, operation, types, operands)


def step(graph: BufferGraph, operation: str, dtype: DType, *operands: Any) -> Tensor:
    """Within a composite, which has settled on one type."""
    return apply(graph, operation, typing(operation, dtype, dtype), operands)


def elementwise(
    graph: BufferGraph, *operands: Any, function: str, types: Typing, detail: str, is_in_place: bool
) -> Tensor:
    return (apply if is_in_place else apply_before_view)(graph, function, types, operands, detail)


def clip(graph: BufferGraph, x: Any, low: Any, high: Any, dtype: DType) -> Tensor:
    arrays = [y for y in (x, low, high) if type(y) is Tensor]
    for operation, bound in (("maximum", low), ("minimum", high)):
        if bound is None:
            continue
        if dtype.kind in "iu" and type(bound) in (
            int,
            Dim,
        ):  # One beyond the range leaves that side open.
            least, most = element_of(dtype).bounds
            bound = max(bound, least) if operation == "maximum" else min(bound, most)
        x = apply_before_view(graph, operation, typing(operation, dtype, dtype), (x, bound))
    result: Tensor = x
    if len(arrays) < 3:
        return result
    # NumPy takes one step, in which all three have their say on the order.
    strides = following_strides(result.shape, dtype.itemsize, arrays, ufunc_result)
    return graph.add("cast", (result,), result.shape, dtype, strides, working=result.node.working)


def cast(graph: BufferGraph, x: Tensor, dtype: DType) -> Tensor:
    """As `astype`."""
    kind_of(x)
    return apply_before_view(graph, "cast", cast_operator(dtype).types, [x])


def iota(graph: BufferGraph, length: int) -> Tensor:
    """A long one is the sums of two short ones, so that no program holds much memory."""
    most = largest(length)
    if most <= _LONGEST_LITERAL:
        numbers = graph.literal(np.arange(most, dtype=INDEX))
    else:
        rows = iota(graph, ceil_div(length, _LONGEST_LITERAL))
        starts = step(graph, "multiply", INDEX, indexed(rows, (..., None)), _LONGEST_LITERAL)
        numbers = step(graph, "add", INDEX, starts, iota(graph, _LONGEST_LITERAL))
    return numbers.view((length,), (INDEX.itemsize,))
