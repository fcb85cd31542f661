"""`concatenate`, and the other ways to copy the channels of a `Packed`."""

from collections.abc import Iterable
from typing import cast

from matmill.arguments import Deferred
from matmill.compiler.buffers import Graph, Tensor
from matmill.compiler.ops import packed_joins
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


def _reorder(graph: Graph, tensors: list[Tensor], *order: int) -> list[Tensor]:
    return [packed_joins.reordered(graph, tensors[0], order)]


def _join(graph: Graph, tensors: list[Tensor]) -> list[Tensor]:
    return [packed_joins.concatenate(graph, tensors)]


def _slice(graph: Graph, tensors: list[Tensor], wanted: range) -> list[Tensor]:
    return [packed_joins.channels_of(graph, tensors[0], wanted)]
