"""Loops over strided arrays, and how to make them fewer."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

Shape = tuple[int, ...]
Strides = tuple[int, ...]

CACHE_LINE = 64
_MOST_REMEMBERED = 1024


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
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def even_share(total: int, most: int) -> int:
    """The size of the parts when `total` is cut into as few as possible, and as evenly."""
    return ceil_div(total, ceil_div(total, most))


def padded_pitch(size: int) -> int:
    """An odd number of cache lines, so that rows spread over all the sets of the cache."""
    return (ceil_div(size, CACHE_LINE) | 1) * CACHE_LINE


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


def offset_table(axes: Iterable[tuple[int, int]]) -> bytes:
    """Every offset, as int64, of axes given as (length, stride), outermost first."""
    offsets = np.zeros(1, np.int64)
    for length, stride in axes:
        offsets = np.add.outer(offsets, np.arange(length) * stride).ravel()
    return offsets.tobytes()


def compact_strides(shape: Shape, itemsize: int) -> Strides:
    """The strides of a new array in C order."""
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= length
    return tuple(reversed(strides))


@lru_cache(_MOST_REMEMBERED)
def dense_strides(shape: Shape, itemsize: int) -> Strides:
    """`compact_strides`, with 0 for an axis of length 1."""
    return broadcast_strides(shape, compact_strides(shape, itemsize), len(shape))


def reshaped_strides(shape: Shape, strides: Strides, new: Shape) -> Strides | None:
    """The strides of the same elements in another shape, in C order, if strides can do that."""
    if 0 in shape:
        return (0,) * len(new)
    runs = merge_axes(
        Axis(length, (stride,)) for length, stride in zip(shape, strides, strict=True)
    )
    result, left, stride = [], 1, 0
    for length in reversed(new):
        if left == 1 and length > 1:
            left, (stride,) = runs.pop()
        if left % length:
            return None
        result.append(stride if length > 1 else 0)
        left, stride = left // length, stride * length
    return tuple(reversed(result))


def ordered_strides(shape: Shape, itemsize: int, order: str) -> Strides:
    """The strides of a new array in order "C" or "F"."""
    return (
        compact_strides(shape, itemsize)
        if order == "C"
        else compact_strides(shape[::-1], itemsize)[::-1]
    )


def broadcast_strides(shape: Shape, strides: Strides, rank: int) -> Strides:
    """The strides of an array when it is broadcast to `rank` axes."""
    kept = [0 if length == 1 else stride for length, stride in zip(shape, strides, strict=True)]
    return (0,) * (rank - len(shape)) + tuple(kept)


def broadcast_shapes(a: Shape, b: Shape) -> Shape | None:
    """The shape to which both broadcast, if there is one. NumPy's own stops at 32 axes."""
    shape = []
    for x, y in zip_longest(reversed(a), reversed(b), fillvalue=1):
        if x != y and x != 1 and y != 1:
            return None
        shape.append(y if x == 1 else x)
    return tuple(reversed(shape))
