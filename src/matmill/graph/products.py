"""The shape and type of a product, and its operands as a plan sees them."""

from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from matmill.arguments import as_array, check_choice
from matmill.cpu.schedule.problem import View
from matmill.expr.functions import ACTIVATION_NAMES
from matmill.formats.catalog import has_scales
from matmill.formats.elements import (
    BFLOAT16,
    Array,
    DType,
    element_of,
    has_element,
    is_number,
    is_real,
)
from matmill.formats.header import lines_first
from matmill.layout.axes import Shape, Strides, broadcast_shapes, broadcast_strides
from matmill.weights.packed import Packed

Operand: TypeAlias = Array | Packed


class Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...


class Typed(Protocol):
    @property
    def dtype(self) -> DType: ...


class Frame(NamedTuple):
    """A result's shape, and which of the axes (rows, columns) it lacks for a vector operand."""

    shape: Shape
    lacks_rows: bool = False
    lacks_columns: bool = False

    @classmethod
    def of(cls, shape: Shape) -> "Frame":
        """For a result with no product."""
        return cls(shape, len(shape) < 2, not shape)

    @property
    def full_shape(self) -> Shape:
        return self._filled(self.shape, 1)

    def view(self, array: Array, slot: int) -> View:
        """`array`, broadcast against the result."""
        strides = broadcast_strides(array.shape, array.strides, len(self.shape))
        return self.strided(array.dtype, strides, slot)

    def strided(self, dtype: DType, strides: Strides, slot: int) -> View:
        return View(slot, element_of(dtype), self._filled(strides, 0), not dtype.isnative)

    def _filled(self, axes: tuple[int, ...], missing: int) -> tuple[int, ...]:
        if self.lacks_columns:
            axes = (*axes, missing)
        return (*axes[:-1], missing, axes[-1]) if self.lacks_rows else axes


def product_frame(function: str, a: Shaped, b: Shaped) -> Frame:
    """The shape of `a @ b`, with the errors of `np.matmul`."""
    for name, operand, side in (("a", a, "lhs"), ("b", b, "rhs")):
        if not operand.shape:
            raise ValueError(f"{function}: {name} is a scalar, but must have at least one axis")
        if isinstance(operand, Packed) and operand.side != side:
            raise ValueError(
                f"{function}: {name} was packed with side={operand.side!r}, but stands on the "
                f"other side. Pack it with side={side!r}, or use its .T"
            )
    *a_batch, m, a_depth = lines_first(a.shape, "lhs")
    *b_batch, n, b_depth = lines_first(b.shape, "rhs")
    if a_depth != b_depth:
        raise ValueError(
            f"{function}: a has {a_depth} columns but b has {b_depth} rows "
            f"(shapes {a.shape} and {b.shape})"
        )
    batch = broadcast_shapes(tuple(a_batch), tuple(b_batch))
    if batch is None:
        raise ValueError(f"{function}: the batch axes of {a.shape} and {b.shape} do not broadcast")
    has_rows, has_columns = len(a.shape) > 1, len(b.shape) > 1
    return Frame((*batch, *[m] * has_rows, *[n] * has_columns), not has_rows, not has_columns)


def natural_dtype(a: Typed, b: Typed, zero_points: bool = False) -> DType:
    """The type of `a @ b` when nobody asks for another."""
    packed = [operand for operand in (a, b) if isinstance(operand, Packed)]
    named = [isinstance(operand, Packed) and operand.format is not None for operand in (a, b)]
    if named[0] != named[1]:
        other = (b if named[0] else a).dtype
        if is_number(other):
            return other.newbyteorder("=") if is_real(other) else np.dtype(np.float32)
    if a.dtype.newbyteorder("=") == b.dtype.newbyteorder("=") == BFLOAT16:
        return BFLOAT16
    if are_bytes(a, b) and (packed or zero_points):
        return np.dtype(np.int32)
    return np.matmul.resolve_dtypes((a.dtype, b.dtype, None))[2]


def are_integers(a: Typed, b: Typed) -> bool:
    return a.dtype.kind in "iu" and b.dtype.kind in "iu"


def are_bytes(a: Typed, b: Typed) -> bool:
    return are_integers(a, b) and a.dtype.itemsize == b.dtype.itemsize == 1


def must_unpack_one(a: Any, b: Any) -> bool:
    """A format with scales multiplies plain arrays only."""
    both = type(a) is type(b) is Packed and (a.side, b.side) == ("lhs", "rhs")
    return both and (has_scales(a.format) or has_scales(b.format))


def with_one_unpacked(a: Packed, b: Packed) -> tuple[Operand, Operand]:
    return (a.unpack(), b) if has_scales(b.format) else (a, b.unpack())


def as_zero_point(name: str, value: Any, dtype: DType) -> Array:
    """Zero points in their operand's type, shaped to broadcast against (..., m, n)."""
    points = as_array(value)
    if dtype.kind not in "iu":
        raise TypeError(f"matmul: {name} is for integer operands, not for {dtype}")
    if points.dtype.kind not in "iu" and type(value) is not int:
        raise TypeError(f"matmul: {name} must be integers, not {points.dtype}")
    if points.dtype != dtype and points.size:
        low, high = element_of(dtype).bounds
        for extreme in (int(points.min()), int(points.max())) if points.ndim else (int(points),):
            if not low <= extreme <= high:
                raise ValueError(f"matmul: {name} has {extreme}, outside the range of {dtype}")
        points = points.astype(dtype)
    return points[:, None] if points.ndim == 1 and name == "a_zero_point" else points


def check_extras(frame: Frame, shapes: dict[str, Shape]) -> None:
    """That a bias, and what belongs to `a_` or to `b_`, broadcast as they must."""
    *batch, m, n = frame.full_shape
    for name, shape in shapes.items():
        wanted = {"a_": (*batch, m, 1), "b_": (*batch, 1, n)}.get(name[:2], frame.shape)
        if broadcast_shapes(shape, wanted) != wanted:
            raise ValueError(
                f"matmul: {name} has shape {shape}, which does not broadcast to {wanted}"
            )


def as_operand(value: Any) -> Operand:
    return value if type(value) is Packed else as_array(value)


def check_activation(function: str, activation: str | None) -> None:
    check_choice(function, "activation", activation, (None, *ACTIVATION_NAMES))


def result_dtype(
    a: Typed,
    b: Typed,
    asked: DType | None,
    bias: Typed | None,
    activation: str | None,
    zero_points: bool,
) -> DType:
    """The type of a product's result, checked against the call's other arguments."""
    check_activation("matmul", activation)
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
