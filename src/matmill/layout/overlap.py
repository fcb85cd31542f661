"""Whether arrays share memory with themselves or with each other."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

# The exact test is NP-complete. Strides that defeat this many tries count as overlapping.
_MAX_WORK = 100_000


def overlaps_itself(array: NDArray[Any]) -> bool:
    """Whether two elements of `array` share a byte."""
    if array.flags.forc:
        return False
    # In a view that comes of slicing and transposing, each axis steps over all the finer ones.
    span = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < span:
            return _collides(array)
        span += stride * (length - 1)
    return False


def _collides(array: NDArray[Any]) -> bool:
    # Two colliding indices first differ along some axis; shift both so that one is 0 there.
    for axis in range(array.ndim):
        rest = array[(0,) * axis]
        try:
            if np.shares_memory(rest[:1], rest[1:], max_work=_MAX_WORK):  # type: ignore[arg-type]
                return True
        except np.exceptions.TooHardError:
            return True
    return False


def stand_in(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]
) -> NDArray[Any]:
    """An array that only describes a layout. It has no memory, and must never be read."""
    return as_strided(np.empty(1, dtype), shape, strides, writeable=False)


def strides_overlap(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    """`overlaps_itself` for an array that is not in this memory."""
    return overlaps_itself(stand_in(shape, strides, np.dtype(f"V{itemsize}")))


def same_elements(a: NDArray[Any], b: NDArray[Any]) -> bool:
    """Whether each element of `a` lies exactly on the same element of `b`."""
    return a is b or (
        (a.shape, a.strides, a.itemsize) == (b.shape, b.strides, b.itemsize)
        and a.ctypes.data == b.ctypes.data
    )
