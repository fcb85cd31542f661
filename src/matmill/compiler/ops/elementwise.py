"""Element-wise operators, with NumPy's rules for scalars, broadcasting and types."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from matmill.compiler.buffers import BufferGraph, Tensor, current
from matmill.compiler.ops.views import indexed
from matmill.compiler.orders import Layout, following_strides, ufunc_result
from matmill.formats.elements import DType, element_of
from matmill.ir import promotion
from matmill.ir.graph import Number
from matmill.ir.operators import Typing
from matmill.layout.axes import Shape, Strides, broadcast_shapes, ceil_div, dense_strides
from matmill.layout.sizes import Dim, largest
from matmill.lazy import remembered

#: The items of an iota that a program holds in its own bytes, which each call may have to copy.
_LONGEST_LITERAL = 1024


def as_tensor(graph: BufferGraph, x: Any, dtype: DType) -> Tensor:
    """An operand of a checked kind. A Python number takes `dtype`, or raises OverflowError."""
    if type(x) is Tensor:
        return x
    if type(x) is Dim:
        return _size_as(graph, x, dtype)
    value = promotion.value_of(x)
    array = np.asarray(value, dtype if type(value) in promotion.PYTHON_NUMBERS else None)
    return graph.number(x.name, array.dtype) if type(x) is Number else graph.literal(array)


def _size_as(graph: BufferGraph, size: Dim, dtype: DType) -> Tensor:
    element = element_of(dtype)
    if element.is_integer and not element.bounds[0] <= size <= element.bounds[1]:
        raise OverflowError(f"Python integer {size} out of bounds for {dtype}")
    word = graph.size(size)
    return (
        word if dtype == promotion.INDEX else graph.add("cast", (word,), (), dtype, working=element)
    )


def as_factor(graph: BufferGraph, name: str, x: Any, dtype: DType) -> Tensor:
    """A scalar that has no say in a result's type. Only a tensor keeps its own."""
    promotion.refuse_complex(x)
    if type(x) is Tensor:
        if x.shape:
            raise ValueError(f"{name} has shape {x.shape}, but must be a scalar")
        return x
    if type(x) is Dim:
        return _size_as(graph, x, dtype)
    return graph.number(x.name, dtype) if type(x) is Number else graph.literal(np.asarray(x, dtype))


def common_shape(operation: str, operands: Sequence[Layout]) -> Shape:
    shape = operands[0].shape
    for x in operands:
        if x.shape and x.shape != shape:
            if (both := broadcast_shapes(shape, x.shape)) is None:
                listed = " and ".join(str(x.shape) for x in operands)
                raise ValueError(f"{operation}: operands of shapes {listed} do not broadcast")
            shape = both
    return shape


def apply(
    graph: BufferGraph, operation: str, types: Typing, operands: Sequence[Any], detail: str = ""
) -> Tensor:
    inputs = tuple([as_tensor(graph, x, types.numbers) for x in operands])
    shape, strides = _result_layout(operation, types.dtype.itemsize, *[x[1:3] for x in inputs])
    return graph.add(operation, inputs, shape, types.dtype, strides, detail, types.working)


@remembered
def _result_layout(
    operation: str, itemsize: int, *layouts: tuple[Shape, Strides]
) -> tuple[Shape, Strides]:
    operands = [Layout(*layout) for layout in layouts]
    shape = common_shape(operation, operands)
    strides = following_strides(shape, itemsize, operands, ufunc_result)
    return shape, strides or dense_strides(shape, itemsize)


def apply_before_view(
    graph: BufferGraph, operation: str, types: Typing, operands: Sequence[Any], detail: str = ""
) -> Tensor:
    """`apply`. If its one array only rearranges a node, it goes to that node, and so joins it."""
    arrays = [x for x in operands if type(x) is Tensor and x.shape]
    if not arrays or not rearranges(x := arrays[0]) or arrays.count(x) < len(arrays):
        return apply(graph, operation, types, operands, detail)
    node = current(x).node
    whole = node.whole
    tensors = (as_tensor(graph, y, types.numbers) for y in operands)
    inputs = tuple(whole if y.shape else y for y in tensors)

    def scaled(strides: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(stride // x.dtype.itemsize * types.dtype.itemsize for stride in strides)

    strides = scaled(node.strides)
    result = graph.add(operation, inputs, node.shape, types.dtype, strides, detail, types.working)
    return result.view(x.shape, scaled(x.strides))


def rearranges(x: Tensor) -> bool:
    """A view that can be written repeats no element, so one of the full size has them all."""
    if not x.node.working or x.is_whole or not x.writeable:
        return False
    return x.size * x.dtype.itemsize == x.node.nbytes and not x.offset


def ufunc(graph: BufferGraph, function: np.ufunc, *operands: Any) -> Tensor:
    operation, types, *_ = promotion.ufunc_operator(function, *map(promotion.kind_of, operands))
    return apply(graph, operation, types, operands)


def step(graph: BufferGraph, operation: str, dtype: DType, *operands: Any) -> Tensor:
    """One step of a composite operator, computed in `dtype`."""
    return apply(graph, operation, promotion.typing(operation, dtype, dtype), operands)


def elementwise(
    graph: BufferGraph, *operands: Any, function: str, types: Typing, detail: str, is_in_place: bool
) -> Tensor:
    return (apply if is_in_place else apply_before_view)(graph, function, types, operands, detail)


def clip(graph: BufferGraph, x: Any, low: Any, high: Any, dtype: DType) -> Tensor:
    arrays = [y for y in (x, low, high) if type(y) is Tensor]
    for operation, bound in (("maximum", low), ("minimum", high)):
        if bound is None:
            continue
        if dtype.kind in "iu" and type(bound) in (int, Dim):  # Out of range, it does not clip.
            least, most = element_of(dtype).bounds
            bound = max(bound, least) if operation == "maximum" else min(bound, most)
        x = apply_before_view(
            graph, operation, promotion.typing(operation, dtype, dtype), (x, bound)
        )
    result: Tensor = x
    if len(arrays) < 3:
        return result
    # NumPy takes one step, in which all three have their say on the order.
    strides = following_strides(result.shape, dtype.itemsize, arrays, ufunc_result)
    return graph.add("cast", (result,), result.shape, dtype, strides, working=result.node.working)


def cast(graph: BufferGraph, x: Tensor, dtype: DType) -> Tensor:
    """Convert as `astype` does."""
    promotion.kind_of(x)
    return apply_before_view(graph, "cast", promotion.cast_operator(dtype).types, [x])


def iota(graph: BufferGraph, length: int) -> Tensor:
    """A long one is the sums of two short ones, so that no program holds much memory."""
    most = largest(length)
    if most <= _LONGEST_LITERAL:
        numbers = graph.literal(np.arange(most, dtype=promotion.INDEX))
    else:
        rows = iota(graph, ceil_div(length, _LONGEST_LITERAL))
        starts = step(
            graph, "multiply", promotion.INDEX, indexed(rows, (..., None)), _LONGEST_LITERAL
        )
        numbers = step(graph, "add", promotion.INDEX, starts, iota(graph, _LONGEST_LITERAL))
    return numbers.view((length,), (promotion.INDEX.itemsize,))


def round_to(graph: BufferGraph, x: Tensor, decimals: int) -> Tensor:
    dtype, factor = x.dtype.newbyteorder("="), 10.0 ** abs(decimals)
    there, back = ("multiply", "divide")[:: 1 if decimals >= 0 else -1]
    whole = step(graph, "rint", dtype, step(graph, there, dtype, x, factor) if decimals else x)
    return step(graph, back, dtype, whole, factor) if decimals else whole


def triangle(graph: BufferGraph, x: Tensor, diagonal: int, is_lower: bool) -> Tensor:
    """A vector counts as each row of a square."""
    rows, columns = (iota(graph, x.shape[axis]) for axis in (-min(x.ndim, 2), -1))
    ends = step(graph, "add", promotion.INDEX, indexed(rows, (..., None)), diagonal)
    is_kept = ufunc(graph, np.less_equal if is_lower else np.greater_equal, columns, ends)
    return step(graph, "where", x.dtype.newbyteorder("="), is_kept, x, False)
