"""Sums, means, variances, norms and their kin, as reductions and element-wise nodes."""

from typing import Any

import numpy as np

from matmill.compiler.buffers import BufferGraph, Tensor
from matmill.compiler.ops import complex_numbers, elementwise, pooling, reductions
from matmill.compiler.ops.views import transposed
from matmill.expr.reductions import neutral
from matmill.formats.elements import DTYPES, DType, arithmetic, element_of, is_real
from matmill.ir.graph import Unsupported
from matmill.ir.operators import Reduce, Typing
from matmill.ir.promotion import BOOL, cast_operator
from matmill.jit.types import i32, i64

_UFUNCS = {"max": "maximum", "min": "minimum"}


def reduce(graph: BufferGraph, x: Tensor, **attributes: Any) -> Tensor:
    function, axes, dtype, keepdims, correction, is_compensated, skips_nan = Reduce(**attributes)
    steps = _Steps(graph, x, axes, dtype, skips_nan)
    match function:
        case "max" | "min" if not steps.count:
            raise ValueError(
                f"zero-size array to reduction operation {_UFUNCS[function]} which has no identity"
            )
        case "max" | "min" if steps.is_nan:
            is_empty = elementwise.ufunc(graph, np.equal, steps.counted(), 0)
            result = steps.apply("where", is_empty, np.nan, steps.total(function, x))
        case "logsumexp":
            result = steps.logsumexp(x)
        case "sum" | "prod" | "max" | "min":
            result = steps.total(function, x)
        case "mean":
            result = steps.mean(x)
        case "any":
            result = steps.total("max", elementwise.apply(graph, *cast_operator(BOOL)[:2], [x]))
        case "all":  # It is not so that any is false.
            any_false = steps.total("max", elementwise.ufunc(graph, np.logical_not, x))
            result = steps.apply("subtract", 1, any_false)
        case "var" | "std":
            result = steps.variance(x, correction, is_compensated)
        case "norm":
            result = steps.total("sum", steps.squared_magnitude(x))
    result = steps.rounded(steps.apply("sqrt", result) if function in ("std", "norm") else result)
    kept = [axis for axis in range(x.ndim) if keepdims or axis not in axes]
    return result if keepdims else transposed(result, tuple(kept))


class _Steps:
    """Adds the nodes of one reduction, in the type that its result is computed in."""

    def __init__(
        self, graph: BufferGraph, x: Tensor, axes: tuple[int, ...], dtype: DType, skips_nan: bool
    ) -> None:
        self.graph, self.axes, self.dtype = graph, axes, dtype
        self.count = reductions.count_along(x.shape, axes)
        self.working = i32 if dtype == BOOL else arithmetic(element_of(dtype))
        #: The elements that do not count.
        self.is_nan = elementwise.ufunc(graph, np.isnan, x) if skips_nan else None

    def apply(self, operation: str, *operands: Any, dtype: DType | None = None) -> Tensor:
        common = DTYPES[self.working]
        types = Typing(common if dtype is None else dtype, self.working, common)
        return elementwise.apply(self.graph, operation, types, operands)

    def total(self, name: str, x: Tensor) -> Tensor:
        if self.is_nan:
            x = self.apply("where", self.is_nan, neutral(name, self.working), x)
        return pooling.total(self.graph, name, x, self.axes, self.working)

    def counted(self) -> Tensor:
        """How many elements are numbers."""
        assert self.is_nan
        numbers = elementwise.ufunc(self.graph, np.logical_not, self.is_nan)
        return pooling.total(self.graph, "sum", numbers, self.axes, i64)

    def logsumexp(self, x: Tensor) -> Tensor:
        largest = self.total("max", x)
        shift = self.apply("where", elementwise.ufunc(self.graph, np.isfinite, largest), largest, 0)
        powers = self.apply("exp", self.apply("subtract", x, shift))
        return self.apply("add", self.apply("log", self.total("sum", powers)), shift)

    def mean(self, x: Tensor, correction: float = 0) -> Tensor:
        if not is_real(self.dtype) and self.dtype.kind != "c":
            raise Unsupported
        less: Any = int(correction) if float(correction).is_integer() else correction
        if self.is_nan:
            count = self.apply("subtract", self.counted(), less)
            count = self.apply(
                "where", elementwise.ufunc(self.graph, np.greater, count, 0), count, np.nan
            )
            return self.apply("divide", self.total("sum", x), count)
        return self.apply("divide", self.total("sum", x), max(self.count - less, 0))

    def variance(self, x: Tensor, correction: float, is_compensated: bool) -> Tensor:
        centred = self.apply("subtract", x, self.mean(x))
        if is_compensated:  # Without it, large equal values would have a variance.
            centred = self.apply("subtract", centred, self.mean(centred))
        return self.mean(self.apply("square", centred), correction)

    def squared_magnitude(self, x: Tensor) -> Tensor:
        if x.dtype.kind != "c":
            return self.apply("square", x)
        parts = (complex_numbers.part(self.graph, x, name) for name in ("real", "imag"))
        return self.apply("add", *(self.apply("square", part) for part in parts))

    def rounded(self, x: Tensor) -> Tensor:
        if self.dtype == BOOL:
            return elementwise.cast(self.graph, x, BOOL)
        return x if x.dtype == self.dtype else self.apply("positive", x, dtype=self.dtype)
