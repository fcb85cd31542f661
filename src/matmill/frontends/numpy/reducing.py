"""Rules for NumPy's reductions."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from matmill.compiler.buffers import Graph, Tensor, Unsupported
from matmill.compiler.operands import kind_of, refuse_complex, result_type
from matmill.compiler.ops import complex_numbers, elementwise, pooling, reductions
from matmill.expr.folds import Ranking
from matmill.formats.elements import DTYPES, DType, arithmetic, element_of, is_real
from matmill.frontends.numpy.arithmetic import delivered
from matmill.jit.types import boolean, i32

_BOOL = np.dtype(np.bool_)
_REAL_NUMBERS = (bool, int, float)
_UFUNCS = {"max": "maximum", "min": "minimum"}


class _Reduction:
    """The arguments that all have in common, and steps in the type that the result is made in."""

    def __init__(
        self, graph: Graph, like: Callable[..., Any], x: Any, axis: Any, dtype: Any = None
    ) -> None:
        """The result has the type that the function `like` gives."""
        entries = axis if type(axis) is tuple else () if axis is None else (axis,)
        if type(x) is not Tensor or (entries and not x.shape):
            raise Unsupported
        if not all(type(entry) is int or isinstance(entry, np.integer) for entry in entries):
            raise Unsupported
        if dtype is not None and np.dtype(dtype).kind != "c":
            refuse_complex(x)
        self.dtype = result_type(like if dtype is None else _in(like, np.dtype(dtype)), kind_of(x))
        self.axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(entries, x.ndim)
        self.graph, self.count = graph, reductions.count_along(x.shape, self.axes)
        element = element_of(self.dtype)
        self.working = i32 if element == boolean else arithmetic(element)
        self.x = x if dtype is None else elementwise.cast(graph, x, self.dtype)

    def step(self, operation: str, *operands: Any, dtype: DType | None = None) -> Tensor:
        common = DTYPES[self.working]
        types = elementwise.Typing(common if dtype is None else dtype, self.working, common)
        return elementwise.apply(self.graph, operation, types, operands)

    def total(self, name: str, x: Tensor) -> Tensor:
        if pooling.are_windows(x, self.axes):
            return pooling.pooled(self.graph, name, x, self.axes, self.working)
        return reductions.total(self.graph, name, x, self.axes, self.working)

    def mean(self, x: Tensor, less: float = 0) -> Tensor:
        if not is_real(self.dtype) and self.dtype.kind != "c":
            raise Unsupported
        return self.step("divide", self.total("sum", x), float(max(self.count - less, 0)))

    def result(self, x: Tensor, out: Any, keepdims: Any) -> Tensor:
        if type(keepdims) not in (bool, int):
            raise Unsupported
        if self.dtype == _BOOL:
            x = elementwise.cast(self.graph, x, _BOOL)
        elif x.dtype != self.dtype:
            x = self.step("positive", x, dtype=self.dtype)
        if not keepdims:
            kept = [axis for axis in range(x.ndim) if axis not in self.axes]
            x = x.view(tuple(x.shape[i] for i in kept), tuple(x.strides[i] for i in kept))
        target = out[0] if type(out) is tuple else out
        # NumPy would sum in the type of `out`, and does not broadcast to it.
        if out is not None and (
            type(target) is not Tensor or (target.dtype, target.shape) != (x.dtype, x.shape)
        ):
            raise Unsupported
        return delivered(self.graph, x, out)


def total(
    graph: Graph,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
) -> Tensor:
    reduction = _Reduction(graph, np.sum, a, axis, dtype)
    return reduction.result(reduction.total("sum", reduction.x), out, keepdims)


def mean(
    graph: Graph,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
) -> Tensor:
    reduction = _Reduction(graph, np.mean, a, axis, dtype)
    return reduction.result(reduction.mean(reduction.x), out, keepdims)


def spread(
    like: Callable[..., Any],
    graph: Graph,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
) -> Tensor:
    """`like` is `np.var` or `np.std`."""
    if type(ddof) not in _REAL_NUMBERS and not isinstance(ddof, np.integer):
        raise Unsupported
    refuse_complex(a)
    reduction = _Reduction(graph, like, a, axis, dtype)
    centred = reduction.step("subtract", a, reduction.mean(reduction.x))
    result = reduction.mean(reduction.step("square", centred), less=float(ddof))
    return reduction.result(
        reduction.step("sqrt", result) if like is np.std else result, out, keepdims
    )


def extreme(
    name: str, graph: Graph, a: Any, axis: Any = None, out: Any = None, keepdims: Any = False
) -> Tensor:
    """`name` is "max" or "min"."""
    refuse_complex(a)
    reduction = _Reduction(graph, np.max, a, axis)
    if not reduction.count:
        raise ValueError(
            f"zero-size array to reduction operation {_UFUNCS[name]} which has no identity"
        )
    return reduction.result(reduction.total(name, a), out, keepdims)


def truth(
    like: Callable[..., Any],
    graph: Graph,
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: Any = False,
) -> Tensor:
    """`like` is `np.any` or `np.all`. All are true if it is not so that any is false."""
    reduction = _Reduction(graph, like, a, axis)
    if like is np.any:
        flags = elementwise.apply(graph, "cast", elementwise.Typing(_BOOL, boolean, _BOOL), [a])
    else:
        flags = elementwise.ufunc(graph, np.logical_not, a, in_place=True)
    found = reduction.total("max", flags)
    return reduction.result(
        found if like is np.any else reduction.step("subtract", 1, found), out, keepdims
    )


def place(
    name: str, graph: Graph, a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False
) -> Tensor:
    """`name` is "argmax" or "argmin"."""
    if type(axis) is tuple:
        raise Unsupported
    reduction, ranking = _Reduction(graph, np.argmax, a, axis), Ranking(name == "argmax", True)
    if not reduction.count:
        raise ValueError(f"attempt to get {name} of an empty sequence")
    if axis is None:
        index = reductions.flat_best_index(graph, a, ranking).view((1,) * a.ndim, (0,) * a.ndim)
    else:
        _, index = reductions.best(graph, a, reduction.axes[0], 1, ranking)
    return reduction.result(index, out, keepdims)


def norm(graph: Graph, x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Tensor:
    """`np.linalg.norm`, where it is the root of a sum of squares."""
    rank = len(_Reduction(graph, np.linalg.norm, x, axis).axes)
    is_usual = ord is None and (axis is None or rank in (1, 2))
    if type(ord) is Tensor or not (is_usual or (ord, rank) in ((2, 1), ("fro", 2))):
        raise Unsupported
    return vector_norm(graph, x, axis=axis, keepdims=keepdims)


def vector_norm(
    graph: Graph, x: Any, /, *, axis: Any = None, keepdims: Any = False, ord: Any = 2
) -> Tensor:
    if type(ord) not in _REAL_NUMBERS or ord != 2:
        raise Unsupported
    reduction = _Reduction(graph, np.linalg.norm, x, axis)
    if x.dtype.kind == "c":
        parts = (complex_numbers.part(graph, name, x) for name in ("real", "imag"))
        squares = reduction.step("add", *(reduction.step("square", part) for part in parts))
    else:
        squares = reduction.step("square", x)
    return reduction.result(reduction.step("sqrt", reduction.total("sum", squares)), None, keepdims)


def reduce(
    rule: Callable[..., Tensor], graph: Graph, array: Any, axis: Any = 0, *, keepdims: Any = False
) -> Tensor:
    """A ufunc's method."""
    return rule(graph, array, axis, keepdims=keepdims)


@cache
def _in(function: Callable[..., Any], dtype: DType) -> Callable[..., Any]:
    return partial(function, dtype=dtype)
