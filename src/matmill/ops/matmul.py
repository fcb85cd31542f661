"""`matmul`. A call that looks like an earlier one goes straight to that one's job."""

from collections.abc import Hashable
from typing import Any, NamedTuple, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike

from matmill.expr.program import ProgramBuilder
from matmill.formats.elements import Array, DType, element_of, has_element, is_number, is_real
from matmill.kernels.grid import FIRST_SLOT
from matmill.layout.axes import Shape, broadcast_shapes, compact_strides
from matmill.layout.overlap import same_elements
from matmill.ops.arrays import as_array, as_output
from matmill.ops.launch import Launch, Memo
from matmill.ops.operands import Operand, accumulator, natural_dtype, product_frame, product_of
from matmill.ops.packed import Packed
from matmill.plan.problem import Problem
from matmill.runtime.memory import this_thread
from matmill.runtime.threads import get_num_threads

Out = TypeVar("Out")

_A, _B, _OUT, _BIAS = range(FIRST_SLOT, FIRST_SLOT + 4)


class Request(NamedTuple):
    """A checked call. It has no problem if the result is empty, or is NumPy's to compute."""

    shape: Shape
    dtype: DType
    problem: Problem | None


_prepared: Memo[tuple[Shape, DType, Launch | None]] = Memo()


@overload
def matmul(
    a: Any, b: Any, /, out: None = None, *, dtype: DTypeLike | None = None, bias: Any = None
) -> Array: ...
@overload
def matmul(
    a: Any, b: Any, /, out: Out, *, dtype: DTypeLike | None = None, bias: Any = None
) -> Out: ...
def matmul(
    a: Any, b: Any, /, out: Any = None, *, dtype: DTypeLike | None = None, bias: Any = None
) -> Any:
    """The matrix product `a @ b + bias`, with the shapes and broadcasting of `np.matmul`.

    Args:
        a, b: Arrays of any strides, or `Packed` operands.
        out: Where to store the result. It may overlap the inputs.
        dtype: The result's type. By default it is `out`'s, or else NumPy's choice. Sums are taken
            in the widest type involved, at least 32 bits, and converted once.
        bias: Added to the product, against which it broadcasts.
    """
    # This is the whole cost of a small product, so the usual cases avoid every call they can.
    a_key: Hashable
    b_key: Hashable
    if type(a) is np.ndarray:
        a_memory, a_key = a, (a.shape, a.strides, a.dtype)
    else:
        a, a_memory, a_key = describe(a)
    if type(b) is np.ndarray:
        b_memory, b_key = b, (b.shape, b.strides, b.dtype)
    elif type(b) is Packed:
        b_memory, b_key = b._bytes, b._key
    else:
        b, b_memory, b_key = describe(b)
    result = out_key = bias_key = None
    if bias is not None:
        bias = bias if type(bias) is np.ndarray else as_array(bias)
        bias_key = (bias.shape, bias.strides, bias.dtype)
    if out is not None:
        result = as_output("matmul", out)
        out_key = (result.shape, result.strides, result.dtype)
    if dtype is not None:
        dtype = np.dtype(dtype)

    key = (a_key, b_key, out_key, bias_key, dtype is None or dtype, get_num_threads())
    prepared = _prepared.get(key)
    if prepared is None:
        shape, result_type, problem = check_matmul(a, b, result, dtype=dtype, bias=bias)
        launch = problem and Launch(problem, 3 if bias is None else 4)
        prepared = _prepared.remember(key, (shape, result_type, launch))
    shape, result_type, launch = prepared

    if result is None:
        result = np.empty(shape, result_type)
    elif result.dtype != result_type or overlaps(result, a_memory, b_memory, bias):
        result[...] = matmul(a, b, np.empty(shape, result_type), bias=bias)
        return out
    if launch is None:
        _with_numpy(a, b, result, bias)
    elif bias is None:
        launch.run(launch.job, this_thread.scratch, a_memory, b_memory, result)
    else:
        launch.run(launch.job, this_thread.scratch, a_memory, b_memory, result, bias)
    if out is not None:
        return out
    return result if shape else result[()]


def describe(value: Any) -> tuple[Operand, Array, Any]:
    """An operand, the array that holds it, and all that a plan needs to know of it."""
    if isinstance(value, Packed):
        return value, value._bytes, value._key
    array = as_array(value)
    return array, array, (array.shape, array.strides, array.dtype)


def check_matmul(
    a: Operand,
    b: Operand,
    out: Array | None = None,
    *,
    dtype: DType | None = None,
    bias: Array | None = None,
) -> Request:
    frame = product_frame("matmul", a, b)
    if out is not None:  # As in NumPy, the batch may stretch to fit it.
        core = len(frame.shape) - len(frame.full_shape[:-2])
        fits = out.shape[out.ndim - core :] == frame.shape[len(frame.shape) - core :]
        if not fits or broadcast_shapes(frame.shape, out.shape) != out.shape:
            raise ValueError(
                f"matmul: out has shape {out.shape}, but the result has shape {frame.shape}"
            )
        frame = frame._replace(shape=out.shape)
    if bias is not None and broadcast_shapes(bias.shape, frame.shape) != frame.shape:
        raise ValueError(
            f"matmul: bias has shape {bias.shape}, "
            f"which does not broadcast to the result's {frame.shape}"
        )

    natural = natural_dtype(a, b)
    result = dtype if dtype is not None else natural if out is None else out.dtype
    _check_kind("the product", natural, "the result", result)
    if bias is not None:
        _check_kind("bias", bias.dtype, "the result", result)
    if out is not None:
        _check_kind("dtype", result, "out", out.dtype)
    ours = is_number(a.dtype) and is_number(b.dtype) and is_real(result)
    if not (ours and all(frame.shape) and (bias is None or has_element(bias.dtype))):
        return Request(frame.shape, result, None)

    sums = accumulator(a, b, result)
    product = product_of(a, b, (_A, _B), len(frame.full_shape), sums)
    program = ProgramBuilder()
    value = program.input(0, sums)
    if bias is not None:
        value = program.apply("add", sums, value, program.input(1, element_of(bias.dtype)))
    operands = () if bias is None else (frame.view(bias, _BIAS),)
    strides = (
        out.strides
        if out is not None and out.dtype == result
        else compact_strides(frame.shape, result.itemsize)
    )
    output = frame.strided(result, strides, _OUT)
    problem = Problem(frame.full_shape, (product,), operands, (output,), program.build(value))
    return Request(frame.shape, result, problem)


def _check_kind(source_name: str, source: DType, target_name: str, target: DType) -> None:
    """Refuse to make an integer of a float, or a real number of a complex one."""

    def rank(dtype: DType) -> int:
        return (
            2
            if is_real(dtype)
            else {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3, "O": 4}.get(dtype.kind, -1)
        )

    if not 0 <= rank(source) <= rank(target):
        raise TypeError(
            f"matmul: {source_name} is {source}, which does not fit {target_name}'s {target}"
        )


def overlaps(out: Array, a: Array, b: Array, bias: Array | None) -> bool:
    if np.may_share_memory(out, a) or np.may_share_memory(out, b):
        return True
    return bias is not None and np.may_share_memory(out, bias) and not same_elements(out, bias)


def _with_numpy(a: Operand, b: Operand, result: Array, bias: Array | None) -> None:
    if result.size:
        arrays = [x.unpack() if isinstance(x, Packed) else x for x in (a, b)]
        natural = np.matmul.resolve_dtypes((arrays[0].dtype, arrays[1].dtype, None))[2]
        widest = np.promote_types(natural, np.float32 if result.dtype.kind == "V" else result.dtype)
        product = np.matmul(*arrays, dtype=widest)
        result[...] = product if bias is None else product + bias
