"""A copy between two layouts, reduced to its essentials. All devices start from this."""

import math
import operator
from collections.abc import Iterable
from typing import Literal, NamedTuple

from numpy.exceptions import AxisError

from matmill.layout.axes import (
    Axis,
    Shape,
    Strides,
    broadcast_shapes,
    broadcast_strides,
    merge_axes,
)

#: The places of the two arrays in an axis's strides, and in other pairs.
SOURCE, DESTINATION = 0, 1


class Permutation(NamedTuple):
    #: In the destination's order, outermost first. Its strides are positive.
    axes: tuple[Axis, ...]
    #: From each array's first element to where the copy starts, in bytes.
    offsets: tuple[int, int]
    sizes: tuple[int, int]

    @property
    def shape(self) -> Shape:
        return tuple(axis.length for axis in self.axes)

    @property
    def items(self) -> int:
        return math.prod(self.shape)

    @property
    def kind(self) -> Literal["linear copy", "tiled transpose", "strided copy"]:
        if self.axes[-1].strides == self.sizes:
            return "linear copy" if len(self.axes) == 1 else "strided copy"
        return "strided copy" if self.across is None else "tiled transpose"

    @property
    def across(self) -> Axis | None:
        """The axis along which the source is dense, if the destination is dense along another."""
        dense = (axis for axis in self.axes[:-1] if axis.strides[SOURCE] == self.sizes[SOURCE])
        return next(dense, None) if self.axes[-1].strides[1] == self.sizes[1] else None

    def widened(self, factor: int) -> "Permutation":
        """Treat `factor` items as one, out of an innermost axis that is dense in both arrays."""
        sizes = (self.sizes[0] * factor, self.sizes[1] * factor)
        axes = merge_axes([*self.axes[:-1], Axis(self.axes[-1].length // factor, sizes)])
        return Permutation(tuple(axes) or (Axis(1, sizes),), self.offsets, sizes)

    def __str__(self) -> str:
        return f"{self.kind} of shape {self.shape}, in items of {self.sizes[DESTINATION]} bytes"


def plan_permutation(
    shape: Shape, source: Strides, destination: Strides, sizes: tuple[int, int]
) -> Permutation:
    """Drop the axes of length 1, and merge those that are one run in both arrays."""
    axes, offsets = [], [0, 0]
    for length, *strides in zip(shape, source, destination, strict=True):
        if strides[DESTINATION] < 0:
            offsets = [o + (length - 1) * s for o, s in zip(offsets, strides, strict=True)]
            strides = [-stride for stride in strides]
        axes.append(Axis(length, tuple(strides)))
    merged = merge_axes(sorted(axes, key=lambda axis: -axis.strides[DESTINATION]))
    return Permutation(tuple(merged) or (Axis(1, sizes),), (offsets[0], offsets[1]), sizes)


def checked_axes(axes: Iterable[int] | int | None, rank: int) -> tuple[int, ...]:
    """`axes` as `ndarray.transpose` takes them, none negative."""
    if axes is None:
        return tuple(reversed(range(rank)))
    given = tuple(map(operator.index, axes if isinstance(axes, Iterable) else [axes]))
    for axis in given:
        if not -rank <= axis < rank:
            raise AxisError(axis, rank, "permute")
    result = tuple(axis % rank for axis in given)
    if sorted(result) != list(range(rank)):
        raise ValueError(f"permute: axes is {given}, but must name each of {rank} axes once")
    return result


def source_strides(shape: Shape, strides: Strides, destination: Shape) -> Strides:
    """The strides of a source that is broadcast as by `np.copyto`."""
    extra = max(len(shape) - len(destination), 0)
    if set(shape[:extra]) - {1} or broadcast_shapes(shape[extra:], destination) != destination:
        raise ValueError(
            f"copyto: src has shape {shape}, which does not broadcast to {destination}"
        )
    return broadcast_strides(shape[extra:], strides[extra:], len(destination))
