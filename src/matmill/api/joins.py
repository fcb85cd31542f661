"""`concatenate`, and the other ways to copy the channels of a `Packed`."""

from collections.abc import Iterable
from typing import Any, cast

from matmill.arguments import Deferred
from matmill.compiler.builder import Builder
from matmill.ir import operators as op
from matmill.ir.graph import Value
from matmill.program.calls import run
from matmill.weights.packed import Packed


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
