"""The shape and type of a product, and its operands as a plan sees them."""

from typing import NamedTuple, TypeAlias

import numpy as np

from matmill.formats.elements import BFLOAT16, Array, DType, element_of, is_number, is_real
from matmill.formats.header import lines_first
from matmill.jit.types import Type, bf16, f32, f64
from matmill.layout.axes import Shape, Strides, broadcast_shapes, broadcast_strides
from matmill.ops.packed import Packed
from matmill.plan.problem import Factor, Product, View

Operand: TypeAlias = Array | Packed


class Frame(NamedTuple):
    """A result's shape, and which of the axes (rows, columns) it lacks for a vector operand."""

    shape: Shape
    lacks_rows: bool = False
    lacks_columns: bool = False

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


def product_frame(function: str, a: Operand, b: Operand) -> Frame:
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
    return Frame((*batch, *[m] * (a.ndim > 1), *[n] * (b.ndim > 1)), a.ndim == 1, b.ndim == 1)


def natural_dtype(a: Operand, b: Operand) -> DType:
    """The type of `a @ b` when nobody asks for another."""
    named = [isinstance(operand, Packed) and operand.format is not None for operand in (a, b)]
    if named[0] != named[1]:
        other = (b if named[0] else a).dtype
        if is_number(other):
            return other.newbyteorder("=") if is_real(other) else np.dtype(np.float32)
    if a.dtype.newbyteorder("=") == b.dtype.newbyteorder("=") == BFLOAT16:
        return BFLOAT16
    return np.matmul.resolve_dtypes((a.dtype, b.dtype, None))[2]


def accumulator(a: Operand, b: Operand, result: DType) -> Type:
    """The type of the sums: the widest there is, and at least 32 bits."""
    widest = max(a.dtype.itemsize, b.dtype.itemsize, result.itemsize)
    return f64 if widest == 8 or natural_dtype(a, b).itemsize == 8 else f32


def product_of(a: Operand, b: Operand, slots: tuple[int, int], rank: int, sums: Type) -> Product:
    """`a @ b` within a result of `rank` axes, none of them lacking."""
    factors = []
    for operand, side, slot in zip((a, b), ("lhs", "rhs"), slots, strict=True):
        factor = factor_of(operand, side, slot)
        *batch, line = factor.view.strides
        lengths = lines_first(operand.shape, side)[:-2]
        spread = broadcast_strides(lengths, tuple(batch), rank - 2)
        strides = (*spread, line, 0) if side == "lhs" else (*spread, 0, line)
        factors.append(factor._replace(view=factor.view._replace(strides=strides)))
    weights = b if isinstance(b, Packed) else a
    narrowed = bf16 if isinstance(weights, Packed) and weights.activations != "exact" else None
    return Product(factors[0], factors[1], a.shape[-1], sums, narrowed)


def factor_of(operand: Operand, side: str, slot: int) -> Factor:
    """One side of a product, with strides for (*batch, lines)."""
    if isinstance(operand, Packed):
        return operand._factor(slot)
    *lines, depth_stride = lines_first(operand.strides, side, 0)
    if lines_first(operand.shape, side)[-1] <= 1:
        depth_stride = operand.itemsize
    view = View(slot, element_of(operand.dtype), tuple(lines), not operand.dtype.isnative)
    return Factor(view, depth_stride)
