"""`einsum` and `tensordot`."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from matmill.arguments import as_output, deferrable
from matmill.compiler.builder import Builder
from matmill.compiler.jobs.factors import Spec
from matmill.compiler.ops.contraction import contraction_result
from matmill.formats.elements import BFLOAT16, Array, DType
from matmill.ir import operators as op
from matmill.ir.graph import Unsupported, Value
from matmill.ir.subscripts import Spelling, choose_path, equation_of, split_operands, summed_axes
from matmill.program.calls import Report, report, run
from matmill.program.drafts import Request
from matmill.typing import ArrayLike
from matmill.weights.packed import Operand, Packed, as_operand


@deferrable
def einsum(
    *operands: Any,
    out: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    optimize: Any = True,
) -> Array:
    """`np.einsum`, as a sequence of products that read their operands where they are.

    Types follow `matmul`. As with NumPy's `optimize`, a new result may have any order in memory.
    `optimize` takes the values of `np.einsum_path`, and those of `opt_einsum` if it is installed.
    An operand may be a `Packed` that is summed along its k.
    """
    return einsum_call(*operands, out=out, dtype=dtype, optimize=optimize).run()


@deferrable
def tensordot(
    a: ArrayLike | Packed,
    b: ArrayLike | Packed,
    axes: int | Sequence[int | Sequence[int]] = 2,
    *,
    out: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """`np.tensordot`, as one product. Types follow `matmul`."""
    return tensordot_call(a, b, axes, out=out, dtype=dtype).run()


class Contraction(NamedTuple):
    """One call. Its equation is worked out from the `spelling` only if the call is new."""

    spelling: Spelling
    arrays: list[Operand]
    out: Any
    dtype: Any
    optimize: Any

    def run(self) -> Array:
        request = self._request()
        (made,) = run(*request) or self._with_numpy(request)
        result: Array = made if self.out is None else self.out
        return result

    def describe(self) -> tuple[str, list[Report]]:
        try:
            return _function(self.spelling), [report(self._request())]
        except Unsupported:
            return _function(self.spelling), [Report(["handed to NumPy"])]

    def _request(self) -> Request:
        out = None if self.out is None else as_output(_function(self.spelling), self.out)
        dtype = () if self.dtype is None else (np.dtype(self.dtype),)
        optimize = self.optimize
        if not isinstance(
            optimize, bool | str | None
        ):  # It may be a list, or an object that changes.
            equation = equation_of(self.spelling, self.arrays)
            optimize = (
                "einsum_path",
                *choose_path(equation, equation.lengths([x.shape for x in self.arrays]), optimize),
            )
        return Request(_build, (self.spelling, dtype, optimize), (out, *self.arrays))

    def _with_numpy(self, request: Request) -> list[Any]:
        out, spelling = request.arguments[0], self.spelling
        arrays = [x.unpack() if isinstance(x, Packed) else x for x in self.arrays]
        specs = [None if x is None else Spec(x.shape, x.strides, x.dtype) for x in (out, *arrays)]
        asked = None if self.dtype is None else np.dtype(self.dtype)
        equation = equation_of(spelling, self.arrays)
        shape, dtype = contraction_result(
            _function(spelling), equation, list(filter(None, specs[1:])), asked, specs[0]
        )
        result = np.zeros(shape, dtype)
        if all(array.size for array in arrays):
            wide = np.dtype(np.float32) if dtype == BFLOAT16 else dtype
            arrays = [array.astype(wide, copy=False) for array in arrays]
            if isinstance(spelling, str):
                shapes = [array.shape for array in arrays]
                path = choose_path(equation, equation.lengths(shapes), request.options[-1])
                result[...] = np.einsum(spelling, *arrays, optimize=["einsum_path", *path])
            else:
                result[...] = np.tensordot(arrays[0], arrays[1], spelling)
        if out is not None:
            out[...] = result
        return [result[()] if not shape else result]


def einsum_call(
    *operands: Any, out: Any = None, dtype: Any = None, optimize: Any = True
) -> Contraction:
    subscripts, operands = split_operands(operands)
    return Contraction(subscripts, [as_operand(x) for x in operands], out, dtype, optimize)


def tensordot_call(
    a: Any, b: Any, axes: Any = 2, *, out: Any = None, dtype: Any = None
) -> Contraction:
    a, b = as_operand(a), as_operand(b)
    return Contraction(summed_axes(axes, a.ndim, b.ndim), [a, b], out, dtype, False)


def _build(
    ir: Builder,
    values: list[Any],
    spelling: Spelling,
    dtype: tuple[DType, ...],
    optimize: Hashable,
) -> list[Value]:
    out, *operands = values
    equation, asked = equation_of(spelling, operands), dtype[0] if dtype else None
    einsum = op.Einsum(_function(spelling), equation, asked, optimize)
    result = ir.add(einsum, tuple(operands), out)
    return [out or result.as_returned()]


def _function(spelling: Spelling) -> Literal["einsum", "tensordot"]:
    return "einsum" if isinstance(spelling, str) else "tensordot"
