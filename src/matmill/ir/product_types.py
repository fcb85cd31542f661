"""The type of a product's result."""

from typing import Any, Protocol, get_args

import numpy as np

from matmill.arguments import as_array, check_choice
from matmill.formats import elements
from matmill.formats.elements import Array, DType
from matmill.formats.header import Header
from matmill.typing import Activation

_FLOAT32 = np.dtype(np.float32)


class Typed(Protocol):
    @property
    def dtype(self) -> DType: ...

    @property
    def header(self) -> Header | None: ...


def natural_dtype(a: Typed, b: Typed, zero_points: bool = False) -> DType:
    """The type of `a @ b` when nobody asks for another."""
    if a.dtype is b.dtype is _FLOAT32:
        return _FLOAT32
    packed = a.header or b.header
    named = [bool(operand.header and operand.header.format) for operand in (a, b)]
    if named[0] != named[1]:
        other = (b if named[0] else a).dtype
        if elements.is_factor(other):
            return _FLOAT32 if other.kind in "iu" else other.newbyteorder("=")
    if a.dtype.newbyteorder("=") == b.dtype.newbyteorder("=") == elements.BFLOAT16:
        return elements.BFLOAT16
    if are_bytes(a, b) and (packed or zero_points):
        return np.dtype(np.int32)
    return np.matmul.resolve_dtypes((a.dtype, b.dtype, None))[2]


def are_integers(a: Typed, b: Typed) -> bool:
    return a.dtype.kind in "iu" and b.dtype.kind in "iu"


def are_bytes(a: Typed, b: Typed) -> bool:
    return are_integers(a, b) and a.dtype.itemsize == b.dtype.itemsize == 1


def as_zero_point(name: str, value: Any, dtype: DType) -> Array:
    """Zero points in their operand's type."""
    points = as_array(value)
    if dtype.kind not in "iu":
        raise TypeError(f"matmul: {name} is for integer operands, not for {dtype}")
    if points.dtype.kind not in "iu" and type(value) is not int:
        raise TypeError(f"matmul: {name} must be integers, not {points.dtype}")
    if points.dtype != dtype and points.size:
        low, high = elements.element_of(dtype).bounds
        for extreme in (int(points.min()), int(points.max())) if points.ndim else (int(points),):
            if not low <= extreme <= high:
                raise ValueError(f"matmul: {name} has {extreme}, outside the range of {dtype}")
        points = points.astype(dtype)
    return points


def check_activation(function: str, activation: str | None) -> None:
    check_choice(function, "activation", activation, (None, *get_args(Activation)))


def result_dtype(
    a: Typed, b: Typed, asked: Any, bias: Typed | None, activation: str | None, zero_points: bool
) -> DType:
    """The type of a product's result, checked against the call's other arguments."""
    check_activation("matmul", activation)
    natural = natural_dtype(a, b, zero_points)
    result = natural if asked is None else asked
    summed = a.dtype if are_integers(a, b) else natural
    check_kind("matmul", "the product", summed, "the result", result)
    if bias is not None:
        check_kind("matmul", "bias", bias.dtype, "the result", result)
    if zero_points and not (are_integers(a, b) and has_kernels(a, b, result, bias)):
        raise TypeError(
            f"matmul: zero points are for integers, not {a.dtype} @ {b.dtype} -> {result}"
        )
    suits = elements.is_real(result) or (activation == "relu" and result.kind != "c")
    if activation and not (suits and has_kernels(a, b, result, bias)):
        raise TypeError(
            f"matmul: activation {activation!r} is not for {a.dtype} @ {b.dtype} -> {result}"
        )
    return result


def has_kernels(a: Typed, b: Typed, result: DType, bias: Typed | None) -> bool:
    numbers = (
        elements.is_factor(a.dtype) and elements.is_factor(b.dtype) and elements.is_factor(result)
    )
    return numbers and (bias is None or elements.has_element(bias.dtype))


def check_kind(
    function: str, source_name: str, source: DType, target_name: str, target: DType
) -> None:
    """Refuse to make an integer of a float, or a real number of a complex one."""
    ranks = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3, "O": 4}
    source_rank, target_rank = (
        2 if elements.is_real(t) else ranks.get(t.kind, -1) for t in (source, target)
    )
    if not 0 <= source_rank <= target_rank:
        raise TypeError(
            f"{function}: {source_name} is {source}, which does not fit {target_name}'s {target}"
        )
