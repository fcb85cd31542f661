"""Loops over strided arrays, and how to make them fewer."""

from collections.abc import Iterable
from itertools import zip_longest
from typing import NamedTuple

from matmill.layout.sizes import Dim, largest, same
from matmill.lazy import remembered

Shape = tuple[int, ...]
Strides = tuple[int, ...]

#: As in NumPy.
MOST_AXES = 64
CACHE_LINE = 64


class Axis(NamedTuple):
    """One loop that several arrays take together: its length and each array's stride in bytes."""

    length: int
    strides: Strides

    def encloses(self, inner: "Axis") -> bool:
        """Whether a step along this axis continues where `inner` ends, in every array."""
        return self.strides == tuple(inner.length * stride for stride in inner.strides)


class Gather(NamedTuple):
    """How a factor's k spans more axes than its own strides describe."""

    #: The length of the innermost axis of k, and the others as (length, stride), outermost first.
    run: int
    outer: tuple[tuple[int, int], ...]


def ceil_div(value: int, divisor: int) -> int:
    return (value + (divisor - 1)) // divisor


def round_up(value: int, multiple: int) -> int:
    return (value + (multiple - 1)) // multiple * multiple


def even_share(total: int, most: int) -> int:
    """The size of the parts when `total` is cut into as few as possible, and as evenly."""
    return ceil_div(total, ceil_div(total, most))


def planned_stride(stride: int) -> int:
    """What a planner may take for a stride. A symbolic one is long, and no power of two."""
    if type(stride) is not Dim:
        return stride
    return (largest(abs(stride)) + 2 * CACHE_LINE) * (1 if stride > 0 else -1)


def padded_pitch(size: int) -> int:
    """An odd number of cache lines, so that rows spread over all the sets of the cache."""
    return (ceil_div(size, CACHE_LINE) // 2 * 2 + 1) * CACHE_LINE


def merge_axes(axes: Iterable[Axis]) -> list[Axis]:
    """Drop the axes of length 1, and join neighbours that are one run in every array."""
    merged: list[Axis] = []
    for axis in axes:
        if axis.length == 1:
            continue
        if merged and merged[-1].encloses(axis):
            merged[-1] = Axis(merged[-1].length * axis.length, axis.strides)
        else:
            merged.append(axis)
    return merged


def offset_table(axes: Iterable[tuple[int, int]]) -> list[int]:
    """Every offset of axes that are given as (length, stride), outermost first."""
    offsets = [0]
    for length, stride in axes:
        steps = [index * stride for index in range(length)]
        offsets = [offset + step for offset in offsets for step in steps]
    return offsets


def compact_strides(shape: Shape, itemsize: int) -> Strides:
    """The strides of a new array in C order."""
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= length
    return tuple(reversed(strides))


@remembered
def dense_strides(shape: Shape, itemsize: int) -> Strides:
    """`compact_strides`, with 0 for an axis of length 1."""
    return broadcast_strides(shape, compact_strides(shape, itemsize), len(shape))


def reshaped_strides(shape: Shape, strides: Strides, new: Shape) -> Strides | None:
    """The strides of the same elements in another shape, in C order, if strides can do that."""
    if 0 in shape:
        return (0,) * len(new)
    axes = [axis for axis in zip(shape, strides, strict=True) if axis[0] != 1]
    result, left, stride = [], 1, 0
    for length in reversed(new):
        if left == 1 and length > 1:
            left, stride = axes.pop()
        while left % length:
            outer, outer_stride = axes.pop()
            if not same(outer_stride, left * stride):
                return None
            left *= outer
        result.append(stride if length > 1 else 0)
        left, stride = left // length, stride * length
    return tuple(reversed(result))


def ordered_strides(shape: Shape, itemsize: int, order: str) -> Strides:
    """The strides of a new array in order "C" or "F"."""
    step = 1 if order == "C" else -1
    return compact_strides(shape[::step], itemsize)[::step]


def broadcast_strides(shape: Shape, strides: Strides, rank: int) -> Strides:
    """The strides of an array when it is broadcast to `rank` axes."""
    kept = [0 if length == 1 else stride for length, stride in zip(shape, strides, strict=True)]
    return (0,) * (rank - len(shape)) + tuple(kept)


def broadcast_shapes(a: Shape, b: Shape) -> Shape | None:
    """The shape to which both broadcast, if there is one. NumPy's own stops at 32 axes."""
    shape = []
    for x, y in zip_longest(reversed(a), reversed(b), fillvalue=1):
        if x is not y and x != 1 and y != 1 and not same(x, y):
            return None
        shape.append(y if x == 1 else x)
    return tuple(reversed(shape))
