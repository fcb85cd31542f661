"""`matmul`. A call that looks like an earlier one goes straight to that one's job."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from matmill.expr.functions import ACTIVATION_NAMES
from matmill.formats.elements import Array, DType, has_element, is_number, is_real
from matmill.kernels.grid import FIRST_SLOT
from matmill.layout.axes import Shape, broadcast_shapes, compact_strides
from matmill.layout.overlap import same_elements
from matmill.ops.arrays import NotYet, as_array, as_output, check_choice, is_lazy
from matmill.ops.launch import Launch, prepared_calls
from matmill.ops.lowering import Argument, Lowering
from matmill.ops.operands import (
    Frame,
    Operand,
    Typed,
    are_integers,
    as_zero_point,
    check_extras,
    must_unpack_one,
    natural_dtype,
    product_frame,
    with_one_unpacked,
)
from matmill.ops.packed import Packed
from matmill.plan.problem import Problem
from matmill.runtime.memory import this_thread
from matmill.runtime.threads import get_num_threads

_A, _B, _OUT, _EXTRAS = range(FIRST_SLOT, FIRST_SLOT + 4)


class Request(NamedTuple):
    """A checked call. It has no problem if the result is empty, or is NumPy's to compute."""

    shape: Shape
    dtype: DType
    problem: Problem | None


def matmul(
    a: Any,
    b: Any,
    /,
    out: Any = None,
    *,
    dtype: DTypeLike | None = None,
    bias: Any = None,
    activation: str | None = None,
    a_zero_point: Any = None,
    b_zero_point: Any = None,
) -> Any:
    """`activation((a - a_zero_point) @ (b - b_zero_point) + bias)`, shaped as by `np.matmul`.

    Args:
        a, b: Arrays of any strides, or `Packed` operands. With a Dask array the result is lazy.
        out: Where to store the result. It may overlap the inputs.
        dtype: The result's type. By default it is `out`'s, or else NumPy's choice, except that
            8-bit integers give int32 when one is packed or has a zero point. Sums are taken in
            the widest type involved, at least 32 bits, and converted once. Integers wrap.
        bias: Added to the product, against which it broadcasts.
        activation: "relu", "gelu", "gelu_tanh", "silu", "sigmoid" or "tanh".
        a_zero_point: For an integer `a`: a scalar, or shape (m,) or (..., m, 1).
        b_zero_point: For an integer `b`: a scalar, or shape (n,) or (..., 1, n).
    """
    # This is the whole cost of a small product, so the usual cases avoid every call they can.
    a_key: Hashable
    b_key: Hashable
    result = out_key = extras_key = None
    extras: dict[str, Array] = _NO_EXTRAS
    try:
        if type(a) is np.ndarray and type(b) is Packed:
            a_memory, a_key, b_memory, b_key = a, (a.shape, a.strides, a.dtype), b._bytes, b._key
        elif type(a) is type(b) is np.ndarray:
            a_memory, a_key = a, (a.shape, a.strides, a.dtype)
            b_memory, b_key = b, (b.shape, b.strides, b.dtype)
        elif is_lazy(a) or is_lazy(b):
            from matmill.ops.lazy import lazy_matmul

            return lazy_matmul(a, b, out, dtype, activation, bias, a_zero_point, b_zero_point)
        else:
            a, b = with_one_unpacked(a, b) if must_unpack_one(a, b) else (a, b)
            (a, a_memory, a_key), (b, b_memory, b_key) = describe(a), describe(b)
        if not (bias is None and a_zero_point is None and b_zero_point is None):
            extras = as_extras(a, b, bias, a_zero_point, b_zero_point)
            extras_key = (*[(name, x.shape, x.strides, x.dtype) for name, x in extras.items()],)
        if out is not None:
            result = as_output("matmul", out)
            out_key = (result.shape, result.strides, result.dtype)
    except NotYet as signal:
        points = {"a_zero_point": a_zero_point, "b_zero_point": b_zero_point}
        options = {"dtype": dtype, "bias": bias, "activation": activation, **points}
        return signal.value.defer(matmul, a, b, out=out, **options)
    if dtype is not None:
        dtype = np.dtype(dtype)

    key = (a_key, b_key, out_key, extras_key, activation, dtype is None or dtype, get_num_threads())
    prepared = prepared_calls.get(key)
    if prepared is None:
        shape, result_type, problem = check_matmul(a, b, result, dtype, activation, extras)
        launch = problem and Launch(problem, 3 + len(extras))
        prepared = prepared_calls.remember(key, (shape, result_type, launch))
    shape, result_type, launch = prepared

    if result is None:
        result = np.empty(shape, result_type)
    elif result.dtype != result_type or overlaps(result, (a_memory, b_memory), extras):
        result[...] = matmul(a, b, np.empty(shape, result_type), activation=activation, **extras)
        return out
    if launch is None:
        _with_numpy(a, b, result, extras.get("bias"))
    elif extras_key is None:
        launch.run(launch.job, this_thread.scratch, a_memory, b_memory, result)
    else:
        launch.run(launch.job, this_thread.scratch, a_memory, b_memory, result, *extras.values())
    if out is not None:
        return out
    return result if shape else result[()]


_NO_EXTRAS: dict[str, Array] = {}


def describe(value: Any) -> tuple[Operand, Array, Hashable]:
    """An operand, the array that holds it, and all that a plan needs to know of it."""
    if type(value) is Packed:
        return value, value._bytes, value._key
    array = as_array(value)
    return array, array, (array.shape, array.strides, array.dtype)


def as_extras(a: Typed, b: Typed, bias: Any, a_points: Any, b_points: Any) -> dict[str, Array]:
    """Those of the optional arrays that are given, by their parameters' names."""
    extras = {} if bias is None else {"bias": as_array(bias)}
    if a_points is not None:
        extras["a_zero_point"] = as_zero_point("a_zero_point", a_points, a.dtype)
    if b_points is not None:
        extras["b_zero_point"] = as_zero_point("b_zero_point", b_points, b.dtype)
    return extras


def check_matmul(
    a: Operand,
    b: Operand,
    out: Array | None,
    dtype: DType | None,
    activation: str | None,
    extras: dict[str, Array],
) -> Request:
    frame, bias = _frame(a, b, out), extras.get("bias")
    check_extras(frame, {name: x.shape for name, x in extras.items()})
    asked = dtype if dtype is not None or out is None else out.dtype
    result = result_dtype(a, b, asked, bias, activation, len(extras) > (bias is not None))
    if out is not None:
        check_kind("matmul", "dtype", result, "out", out.dtype)
    if not (has_kernels(a, b, result, bias) and all(frame.shape)):
        return Request(frame.shape, result, None)

    lowering = Lowering(frame)
    given = {name: Argument(x, slot) for slot, (name, x) in enumerate(extras.items(), _EXTRAS)}
    value = lowering.matmul(Argument(a, _A), Argument(b, _B), result, activation, given)
    compact = out is None or out.dtype != result
    strides = (
        compact_strides(frame.shape, result.itemsize) if out is None or compact else out.strides
    )
    problem = lowering.problem([value], [frame.strided(result, strides, _OUT)])
    return Request(frame.shape, result, problem)


def result_dtype(
    a: Typed,
    b: Typed,
    asked: DType | None,
    bias: Typed | None,
    activation: str | None,
    zero_points: bool,
) -> DType:
    """The type of a product's result, checked against the call's other arguments."""
    check_choice("matmul", "activation", activation, (None, *ACTIVATION_NAMES))
    natural = natural_dtype(a, b, zero_points)
    result = natural if asked is None else asked
    check_kind(
        "matmul", "the product", a.dtype if are_integers(a, b) else natural, "the result", result
    )
    if bias is not None:
        check_kind("matmul", "bias", bias.dtype, "the result", result)
    if zero_points and not (are_integers(a, b) and has_kernels(a, b, result, bias)):
        raise TypeError(
            f"matmul: zero points are for integers, not {a.dtype} @ {b.dtype} -> {result}"
        )
    if activation and not (
        has_kernels(a, b, result, bias) and (is_real(result) or activation == "relu")
    ):
        raise TypeError(
            f"matmul: activation {activation!r} is not for {a.dtype} @ {b.dtype} -> {result}"
        )
    return result


def has_kernels(a: Typed, b: Typed, result: DType, bias: Typed | None) -> bool:
    numbers = is_number(a.dtype) and is_number(b.dtype) and is_number(result)
    return numbers and (bias is None or has_element(bias.dtype))


def check_kind(
    function: str, source_name: str, source: DType, target_name: str, target: DType
) -> None:
    """Refuse to make an integer of a float, or a real number of a complex one."""
    ranks = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3, "O": 4}
    source_rank, target_rank = (
        2 if is_real(t) else ranks.get(t.kind, -1) for t in (source, target)
    )
    if not 0 <= source_rank <= target_rank:
        raise TypeError(
            f"{function}: {source_name} is {source}, which does not fit {target_name}'s {target}"
        )


def overlaps(out: Array, factors: Sequence[Array], extras: dict[str, Array]) -> bool:
    """Whether writing `out` could spoil an input that is still to be read."""
    if np.may_share_memory(out, factors[0]) or np.may_share_memory(out, factors[1]):
        return True
    return any(np.may_share_memory(out, x) and not same_elements(out, x) for x in extras.values())


def _frame(a: Operand, b: Operand, out: Array | None) -> Frame:
    frame = product_frame("matmul", a, b)
    if out is None:
        return frame
    core = len(frame.shape) - len(frame.full_shape[:-2])
    fits = out.shape[out.ndim - core :] == frame.shape[len(frame.shape) - core :]
    if not fits or broadcast_shapes(frame.shape, out.shape) != out.shape:
        raise ValueError(
            f"matmul: out has shape {out.shape}, but the result has shape {frame.shape}"
        )
    return frame._replace(shape=out.shape)  # As in NumPy, the batch may stretch to fit it.


def _with_numpy(a: Operand, b: Operand, result: Array, bias: Array | None) -> None:
    if result.size:
        arrays = [x.unpack() if isinstance(x, Packed) else x for x in (a, b)]
        natural = np.matmul.resolve_dtypes((arrays[0].dtype, arrays[1].dtype, None))[2]
        widest = np.promote_types(natural, np.float32 if result.dtype.kind == "V" else result.dtype)
        product = np.matmul(*arrays, dtype=widest)
        result[...] = product if bias is None else product + bias
