"""Softmax and the norms, as reductions and element-wise nodes."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from matmill.compiler.buffers import BufferGraph, Tensor
from matmill.compiler.ops import elementwise, reductions, stores
from matmill.compiler.ops.elementwise import as_factor
from matmill.compiler.ops.views import broadcasts, check_plain, indexed
from matmill.compiler.orders import innermost, strides_like
from matmill.formats.elements import DTYPES, DType, arithmetic, element_of
from matmill.ir.promotion import cast_operator, common_float, kind_of, refuse_complex, result_type


def softmax(graph: BufferGraph, x: Tensor, axis: int, is_log: bool) -> Tensor:
    """The largest value goes first. Added to the logarithm, it would swallow that."""
    rows = _Rows(graph, "softmax", x, axis)
    if not x.size:
        return rows.result(rows.x)
    shifted = rows.step(np.subtract, rows.x, rows.total("max", rows.x))
    powers = rows.step(np.exp, shifted)
    if not is_log:
        return rows.result(rows.step(np.divide, powers, rows.total("sum", powers)))
    # The largest has the power 1, beside which the sum would lose the small ones.
    ones = rows.step(np.floor, powers)
    ties = rows.step(np.subtract, rows.total("sum", ones), 1)
    others = rows.step(np.add, rows.total("sum", rows.step(np.subtract, powers, ones)), ties)
    return rows.result(rows.step(np.subtract, shifted, rows.step(np.log1p, others)))


def layer_norm(graph: BufferGraph, x: Any, weight: Any, bias: Any, eps: Any) -> Tensor:
    rows = _Rows(graph, "layer_norm", x, -1, weight=weight, bias=bias)
    centred = rows.step(np.subtract, rows.x, rows.mean(rows.x))
    # What rounding left of the mean. Without it, a constant row would not give zeros.
    drift = rows.mean(centred)
    squares = rows.mean(rows.step(np.square, centred))
    spread = rows.step(np.subtract, squares, rows.step(np.square, drift))
    variance = rows.step(np.maximum, spread, 0)
    return rows.normalized(rows.step(np.subtract, centred, drift), variance, eps, weight, bias)


def rms_norm(graph: BufferGraph, x: Any, weight: Any, eps: Any) -> Tensor:
    rows = _Rows(graph, "rms_norm", x, -1, weight=weight)
    return rows.normalized(rows.x, rows.mean(rows.step(np.square, rows.x)), eps, weight, None)


def group_norm(
    graph: BufferGraph, x: Tensor, groups: int, weight: Any, bias: Any, eps: Any
) -> Tensor:
    working = DTYPES[arithmetic(element_of(x.dtype))]
    rows = stores.reshape(graph, x, (x.shape[0], groups, math.prod(x.shape[1:]) // groups))
    rows = rows if rows.dtype == working else elementwise.cast(graph, rows, working)
    result = stores.reshape(graph, layer_norm(graph, rows, None, None, eps), x.shape)
    for function, vector in (("multiply", weight), ("add", bias)):
        if vector is not None:
            per_channel = indexed(vector, (..., *[None] * (x.ndim - 2)))
            result = elementwise.step(graph, function, working, result, per_channel)
    return result if result.dtype == x.dtype else elementwise.cast(graph, result, x.dtype)


class _Rows:
    """Holds `x` in the working type, with its rows innermost, so that layouts change no bits."""

    def __init__(self, graph: BufferGraph, function: str, x: Any, axis: Any, **others: Any) -> None:
        refuse_complex(check_plain(x))
        if not x.shape:
            raise ValueError(f"{function}: x is a scalar, but must have at least one axis")
        given = {name: other for name, other in others.items() if other is not None}
        for name, other in given.items():
            refuse_complex(other)
            if type(other) is Tensor and not broadcasts(other.shape, x.shape):
                raise ValueError(
                    f"{function}: {name} has shape {other.shape}, which does not broadcast to "
                    f"{x.shape}"
                )
        self.graph, self.given, self.axis = graph, x, normalize_axis_index(axis, x.ndim)
        kinds = [kind for kind in map(kind_of, (x, *given.values())) if isinstance(kind, np.dtype)]
        self.dtype = common_float([result_type(np.exp, kind) for kind in kinds])
        self.working = arithmetic(element_of(self.dtype))
        if x.shape[self.axis] > 1 and innermost(x) != self.axis:
            model = tuple(0 if i == self.axis else abs(s) + 1 for i, s in enumerate(x.strides))
            x = stores.copy(graph, x, strides_like(x.shape, model, x.dtype.itemsize))
        self.x = self._as(x, DTYPES[self.working])

    def step(self, ufunc: np.ufunc, *operands: Any) -> Tensor:
        return elementwise.step(self.graph, ufunc.__name__, DTYPES[self.working], *operands)

    def total(self, name: str, x: Tensor) -> Tensor:
        return reductions.total(self.graph, name, x, [self.axis], self.working)

    def mean(self, x: Tensor) -> Tensor:
        return self.step(np.divide, self.total("sum", x), x.shape[self.axis])

    def normalized(self, x: Tensor, variance: Tensor, eps: Any, weight: Any, bias: Any) -> Tensor:
        eps = as_factor(self.graph, "eps", eps, DTYPES[self.working])
        scale = self.step(np.reciprocal, self.step(np.sqrt, self.step(np.add, variance, eps)))
        x = self.step(np.multiply, x, scale)
        x = x if weight is None else self.step(np.multiply, x, weight)
        return self.result(x if bias is None else self.step(np.add, x, bias))

    def result(self, x: Tensor) -> Tensor:
        """Laid out as the given array is."""
        if not x.size:
            return self.graph.add("empty", (), x.shape, self.dtype)
        x = self._as(x, self.dtype)
        if innermost(x) == innermost(self.given):
            return x
        strides = strides_like(x.shape, self.given.strides, self.dtype.itemsize)
        return stores.copy(self.graph, x, strides)

    def _as(self, x: Tensor, dtype: DType) -> Tensor:
        types = cast_operator(dtype).types
        return x if x.dtype == dtype else elementwise.apply(self.graph, "cast", types, [x])
