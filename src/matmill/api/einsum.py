"""`einsum` and `tensordot`."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import DTypeLike

from matmill.arguments import as_output, deferrable
from matmill.compiler.builder import Builder
from matmill.compiler.jobs.actions import Spec
from matmill.compiler.ops.contraction import contraction_result
from matmill.formats.elements import BFLOAT16, Array, DType
from matmill.ir import operators as op
from matmill.ir.graph import Value
from matmill.ir.subscripts import Spelling, choose_path, equation_of, split_operands, summed_axes
from matmill.program.calls import run
from matmill.typing import ArrayLike
from matmill.weights.packed import Packed, as_operand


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
    subscripts, operands = split_operands(operands)
    return _contract(subscripts, list(map(as_operand, operands)), out, dtype, optimize)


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
    lhs, rhs = as_operand(a), as_operand(b)
    return _contract(summed_axes(axes, lhs.ndim, rhs.ndim), [lhs, rhs], out, dtype, False)


def _contract(spelling: Spelling, operands: list[Any], out: Any, dtype: Any, path: Any) -> Array:
    """The equation is worked out from the `spelling` only if the call is new."""
    target = None if out is None else as_output(_function(spelling), out)
    asked = () if dtype is None else (np.dtype(dtype),)
    if not isinstance(path, bool | str | None):  # It may be a list, or an object that changes.
        equation = equation_of(spelling, operands)
        lengths = equation.lengths([x.shape for x in operands])
        path = "einsum_path", *choose_path(equation, lengths, path)
    results = run(_build, (spelling, asked, path), (target, *operands))
    made = results[0] if results else _with_numpy(spelling, operands, target, dtype, path)
    return cast(Array, made if out is None else out)


def _with_numpy(spelling: Spelling, operands: list[Any], out: Any, dtype: Any, path: Any) -> Any:
    arrays = [x.unpack() if isinstance(x, Packed) else x for x in operands]
    specs = [Spec(x.shape, x.strides, x.dtype) for x in arrays]
    equation, asked = equation_of(spelling, operands), None if dtype is None else np.dtype(dtype)
    shape, dtype = contraction_result(_function(spelling), equation, specs, asked, out)
    result = np.zeros(shape, dtype)
    if all(array.size for array in arrays):
        wide = np.dtype(np.float32) if dtype == BFLOAT16 else dtype
        arrays = [array.astype(wide, copy=False) for array in arrays]
        if isinstance(spelling, str):
            steps = choose_path(equation, equation.lengths([x.shape for x in arrays]), path)
            result[...] = np.einsum(spelling, *arrays, optimize=["einsum_path", *steps])
        else:
            result[...] = np.tensordot(arrays[0], arrays[1], spelling)
    if out is not None:
        out[...] = result
    return result if shape else result[()]


def _build(
    ir: Builder, values: list[Any], spelling: Spelling, dtype: tuple[DType, ...], optimize: Hashable
) -> list[Value]:
    out, *operands = values
    equation, asked = equation_of(spelling, operands), dtype[0] if dtype else None
    einsum = op.Einsum(_function(spelling), equation, asked, optimize)
    result = ir.add(einsum, tuple(operands), out)
    return [out or result.as_returned()]


def _function(spelling: Spelling) -> Literal["einsum", "tensordot"]:
    return "einsum" if isinstance(spelling, str) else "tensordot"
