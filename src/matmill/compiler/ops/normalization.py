"""softmax, the norms and top-k, made of folds and element-wise nodes."""

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from matmill.compiler.buffers import Graph, Tensor, Unsupported
from matmill.compiler.operands import as_factor, common_float, kind_of, refuse_complex, result_type
from matmill.compiler.ops import elementwise, reductions, stores
from matmill.compiler.orders import innermost, strides_like
from matmill.expr.folds import Ranking
from matmill.formats.elements import DTYPES, DType, arithmetic, element_of
from matmill.layout.axes import broadcast_shapes

#: Each thread keeps a tree of so many, and a tree that leaves the caches is slower than a sort.
MOST_SELECTED = 1 << 24


def softmax(graph: Graph, x: Any, axis: Any = -1) -> Tensor:
    rows = _Rows(graph, "softmax", x, axis)
    if not x.size:
        return rows.result(rows.x)
    powers = rows.step(np.exp, rows.step(np.subtract, rows.x, rows.total("max", rows.x)))
    return rows.result(rows.step(np.divide, powers, rows.total("sum", powers)))


def log_softmax(graph: Graph, x: Tensor, axis: int) -> Tensor:
    """The largest value goes first. Added to the logarithm, it would swallow that."""
    rows = _Rows(graph, "log_softmax", x, axis)
    if not x.size:
        return rows.result(rows.x)
    shifted = rows.step(np.subtract, rows.x, rows.total("max", rows.x))
    total = rows.total("sum", rows.step(np.exp, shifted))
    return rows.result(rows.step(np.subtract, shifted, rows.step(np.log, total)))


def layer_norm(
    graph: Graph, x: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Tensor:
    rows = _Rows(graph, "layer_norm", x, -1, weight=weight, bias=bias)
    centred = rows.step(np.subtract, rows.x, rows.mean(rows.x))
    # What rounding left of the mean. Without it, a constant row would not give zeros.
    drift = rows.mean(centred)
    squares = rows.mean(rows.step(np.square, centred))
    variance = rows.step(
        np.maximum, rows.step(np.subtract, squares, rows.step(np.square, drift)), 0
    )
    return rows.normalized(rows.step(np.subtract, centred, drift), variance, eps, weight, bias)


def rms_norm(graph: Graph, x: Any, weight: Any = None, eps: Any = 1e-6) -> Tensor:
    rows = _Rows(graph, "rms_norm", x, -1, weight=weight)
    return rows.normalized(rows.x, rows.mean(rows.step(np.square, rows.x)), eps, weight, None)


def topk(graph: Graph, x: Any, k: Any, *, largest: Any = True) -> tuple[Tensor, Tensor]:
    _check_rows("topk", x)
    if Tensor in (type(k), type(largest)):
        raise Unsupported
    count, length = operator.index(k), x.shape[-1]
    if not 0 <= count <= length:
        raise ValueError(f"topk: k is {count}, but the last axis has {length} values")
    if count > MOST_SELECTED:
        raise ValueError(f"topk: k is {count}, but must be at most {MOST_SELECTED}. Sort instead")
    return reductions.best(
        graph, x, x.ndim - 1, count, Ranking(bool(largest), nan_wins=bool(largest))
    )


class _Rows:
    """`x` in the type to compute in, and with its rows innermost, so that their bits never vary."""

    def __init__(self, graph: Graph, function: str, x: Any, axis: Any, **others: Any) -> None:
        _check_rows(function, x)
        if type(axis) is Tensor:
            raise Unsupported
        given = {name: other for name, other in others.items() if other is not None}
        for name, other in given.items():
            refuse_complex(other)
            if type(other) is Tensor and broadcast_shapes(other.shape, x.shape) != x.shape:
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
        types = elementwise.typing(ufunc.__name__, DTYPES[self.working], DTYPES[self.working])
        return elementwise.apply(self.graph, ufunc.__name__, types, operands)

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
        return stores.copy(
            self.graph, x, strides_like(x.shape, self.given.strides, self.dtype.itemsize)
        )

    def _as(self, x: Tensor, dtype: DType) -> Tensor:
        types = elementwise.Typing(dtype, element_of(dtype), dtype)
        return x if x.dtype == dtype else elementwise.apply(self.graph, "cast", types, [x])


def _check_rows(function: str, x: Any) -> None:
    if type(x) is not Tensor:
        raise Unsupported
    refuse_complex(x)
    if not x.shape:
        raise ValueError(f"{function}: x is a scalar, but must have at least one axis")
