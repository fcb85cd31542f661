"""Looking up, slicing and joining the channels of a `Packed`."""

from collections.abc import Iterable
from typing import Any, cast

import numpy as np

from matmill.arguments import Deferred, as_array, deferrable
from matmill.compiler.builder import Builder
from matmill.formats.elements import Array, DType, has_element
from matmill.ir import operators as op
from matmill.ir.graph import Value
from matmill.program.calls import run
from matmill.weights.packed import Packed, as_operand


@deferrable
def channels(packed: Packed, indices: Any, dtype: Any = None) -> Array:
    if as_operand(packed).ndim != 2:
        raise ValueError(f"channels: the operand has shape {packed.shape}, but must be one matrix")
    wanted, dtype = as_array(indices), packed.dtype if dtype is None else np.dtype(dtype)
    if wanted.dtype.kind not in "iu":
        if wanted.size:
            raise TypeError(f"channels: indices must be integers, not {wanted.dtype}")
        wanted = wanted.astype(np.int64)
    converts = has_element(dtype) and (dtype.kind == "c" or packed.dtype.kind != "c")
    (rows,) = run(_build, (dtype if converts else packed.dtype,), (packed, wanted))
    result: Array = rows.astype(dtype, order="C", copy=False)
    return result


def _build(ir: Builder, values: list[Any], dtype: DType) -> list[Value]:
    return [ir.add(op.Channels(dtype), *values)]


def concatenate(operands: Iterable[Packed]) -> Packed:
    """One `Packed` with the output channels of all, in turn, and the same codes and scales.

    They must have the same format, side, k and activations.
    """
    if isinstance(operands, Packed):
        raise TypeError("concatenate: operands is one Packed, but must be a list of them")
    given = list(operands)
    for number, x in enumerate(given):
        if not isinstance(x, Packed):
            raise TypeError(
                f"concatenate: operand {number} is of type {type(x).__name__}, but must be a Packed"
            )
    if traced := [x for x in given if isinstance(x, Deferred)]:
        return cast(Packed, traced[0].__matmill_defer__(concatenate, given))
    return cast(Packed, run(_join, (), given)[0])


def copy_channels(packed: Packed, wanted: range) -> Packed:
    return cast(Packed, run(_slice, (wanted,), (packed,))[0])


def reorder_channels(packed: Packed, order: tuple[int, ...]) -> Packed:
    return cast(Packed, run(_reorder, order, (packed,))[0])


def _reorder(ir: Builder, values: list[Any], *order: int) -> list[Value]:
    return [ir.add(op.PackedReorder(order), *values)]


def _join(ir: Builder, values: list[Any]) -> list[Value]:
    return [ir.add(op.PackedConcatenate(), *values)]


def _slice(ir: Builder, values: list[Any], wanted: range) -> list[Value]:
    (packed,) = values
    return [channels_of(ir, packed, wanted)]


def channels_of(ir: Builder, packed: Value, wanted: range) -> Value:
    assert packed.header
    channels, is_rhs = slice(wanted.start, wanted.stop), packed.header.side == "rhs"
    entries = (..., channels) if is_rhs else (..., channels, slice(None))
    return ir.add(op.PackedIndex(), packed, entries)
