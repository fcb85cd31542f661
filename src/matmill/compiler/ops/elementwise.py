"""Element-wise nodes, with NumPy's rules for their types."""

from collections.abc import Hashable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from matmill.compiler.buffers import Graph, Tensor, Unsupported, current
from matmill.compiler.operands import (
    as_tensor,
    common_shape,
    kind_of,
    result_type,
    sample,
    value_of,
)
from matmill.compiler.orders import Layout, following_strides, ufunc_result
from matmill.expr.functions import FUNCTIONS, function_for
from matmill.formats.elements import DTYPES, DType, arithmetic, element_of, has_element
from matmill.jit.types import Type
from matmill.layout.axes import Shape, Strides, dense_strides

_MOST_REMEMBERED = 4096
_BOOL = np.dtype(np.bool_)
_OF_BOOLEANS: dict[np.ufunc, np.ufunc] = {np.add: np.logical_or, np.multiply: np.logical_and}


class Typing(NamedTuple):
    dtype: DType
    working: Type
    #: What a Python number among the operands becomes.
    numbers: DType


@cache
def typing(operation: str, dtype: DType, common: DType) -> Typing:
    """For an operation in the type `common` that gives `dtype`."""
    if not (has_element(dtype) and has_element(common)):
        raise Unsupported
    working = arithmetic(element_of(common))
    kind = DTYPES[working].kind.replace("u", "i")
    if operation in FUNCTIONS and kind not in function_for(operation, working).kinds:
        raise Unsupported
    # A number that is compared with a half is rounded to one. NumPy rounds it for any ufunc.
    return Typing(dtype, working, common if dtype != common else DTYPES[working])


def apply(
    graph: Graph, operation: str, types: Typing, operands: Sequence[Any], detail: str = ""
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
    graph: Graph, operation: str, types: Typing, operands: Sequence[Any], detail: str = ""
) -> Tensor:
    """`apply`. If its one array only rearranges a node, it goes to that node, and so joins it."""
    arrays = [x for x in operands if type(x) is Tensor and x.shape]
    if not arrays or not _rearranges(x := arrays[0]) or arrays.count(x) < len(arrays):
        return apply(graph, operation, types, operands, detail)
    node = current(x).node
    whole = Tensor(node, node.shape, node.strides, node.dtype)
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
    if not x.node.working or x.is_whole or x.offset or not x.writeable:
        return False
    return x.size * x.dtype.itemsize == x.node.nbytes


def ufunc(graph: Graph, function: np.ufunc, *operands: Any, in_place: bool = False) -> Tensor:
    kinds = tuple(map(kind_of, operands))
    if function in _OF_BOOLEANS and result_type(function, *kinds) == _BOOL:
        function = _OF_BOOLEANS[function]
    types = _ufunc_typing(function, *kinds)
    try:
        return (apply if in_place else apply_before_view)(graph, function.__name__, types, operands)
    except OverflowError:
        if FUNCTIONS[function.__name__].tests:  # NumPy compares with integers of any size.
            raise Unsupported from None
        raise


@lru_cache(_MOST_REMEMBERED, typed=True)
def _ufunc_typing(function: np.ufunc, *kinds: Hashable) -> Typing:
    common = dtype = result_type(function, *kinds)
    if FUNCTIONS[function.__name__].tests:
        common = result_type(np.maximum, kinds[0], kinds[-1])
        if all(np.result_type(sample(kind)).kind in "iub" for kind in kinds):
            if any(kind is int for kind in kinds):  # It may lie outside the array's range.
                common = np.promote_types(common, np.int64)
            if common.kind == "f":
                raise Unsupported
    elif function is np.absolute:  # That of a complex number is real.
        common = result_type(np.maximum, kinds[0], kinds[0])
    return typing(function.__name__, dtype, common)._replace(numbers=common)


def where(graph: Graph, condition: Any, x: Any, y: Any, /) -> Tensor:
    dtype = result_type(np.where, *map(kind_of, (condition, x, y)))
    if type(condition) is Tensor and condition.dtype.kind == "c":
        condition = cast(graph, condition, _BOOL)
    operands = as_tensor(graph, condition, _BOOL), x, y
    try:
        return apply(graph, "where", typing("where", dtype, dtype), operands)
    except OverflowError:  # Some releases of NumPy let the number wrap.
        raise Unsupported from None


def clip(graph: Graph, x: Any, low: Any, high: Any) -> Tensor:
    """Either bound may be None."""
    if low is None and high is None:
        raise Unsupported
    dtype = result_type(np.clip, *(None if y is None else kind_of(y) for y in (x, low, high)))
    arrays = [y for y in (x, low, high) if type(y) is Tensor]
    for operation, bound in (("maximum", low), ("minimum", high)):
        if bound is None:
            continue
        if dtype.kind in "iu" and type(bound) is int:  # One beyond the range leaves that side open.
            least, most = element_of(dtype).bounds
            bound = max(bound, least) if operation == "maximum" else min(bound, most)
        try:
            x = apply_before_view(graph, operation, typing(operation, dtype, dtype), (x, bound))
        except OverflowError:
            raise Unsupported from None
    result: Tensor = x
    if len(arrays) < 3:
        return result
    # NumPy takes one step, in which all three have their say on the order.
    strides = following_strides(result.shape, dtype.itemsize, arrays, ufunc_result)
    return graph.add("cast", (result,), result.shape, dtype, strides, working=result.node.working)


def cast(graph: Graph, x: Any, dtype: DType) -> Tensor:
    """As `astype`."""
    kind_of(x)
    if not has_element(dtype):
        raise Unsupported
    return apply_before_view(graph, "cast", Typing(dtype, element_of(dtype), dtype), [x])


def primitive_typing(operation: str, like: Any, kinds: Sequence[Hashable]) -> Typing:
    """For one of our own functions, whose result has the type `like`, or that of that ufunc's."""
    dtype = result_type(like, *kinds) if isinstance(like, np.ufunc) else like
    return typing(operation, dtype, dtype)


def primitive(
    graph: Graph, operation: str, like: Any, x: Any, *others: Any, detail: str = ""
) -> Tensor:
    kind_of(x)
    if type(x) is not Tensor:
        x = as_tensor(graph, x, np.asarray(value_of(x)).dtype)
    types = primitive_typing(operation, like, [kind_of(y) for y in (x, *others)])
    return apply_before_view(graph, operation, types, (x, *others), detail)
