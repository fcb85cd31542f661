"""Where arrays lie: whether they share memory, and views that only strides describe."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from matmill.layout.axes import Shape, Strides

# The exact test is NP-complete. Strides that defeat this many tries count as overlapping.
_MAX_WORK = 100_000
#: Far enough from both ends of the address space for any strides.
_PHANTOM_ADDRESS = 1 << 61

#: How one array of a call lies to the others: it meets none that is written, nor is it written and
#: meets any; all that it so meets start where it does; or neither.
APART, SAME_START, ELSEWHERE = range(3)


def overlaps_itself(array: NDArray[Any]) -> bool:
    """Whether two elements of `array` share a byte."""
    return not array.flags.forc and strides_overlap(array.shape, array.strides, array.itemsize)


def _nests(shape: Shape, strides: Strides, itemsize: int) -> bool:
    """Whether each axis steps over all the finer ones, as after slicing and transposing."""
    span = itemsize
    for stride, length in sorted(zip(map(abs, strides), shape, strict=True)):
        if length > 1 and stride < span:
            return False
        span += stride * (length - 1)
    return True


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


_DType = np.dtype[Any]


class _Interface:
    """Makes NumPy lay an array over any address, and keeps its owner alive."""

    def __init__(
        self,
        address: int,
        shape: Shape,
        strides: Strides,
        itemsize: int,
        writeable: bool,
        owner: object = None,
    ) -> None:
        self.owner = owner
        layout = {"shape": shape, "strides": strides, "typestr": f"|V{itemsize}"}
        self.__array_interface__ = {"data": (address, not writeable), "version": 3, **layout}


def phantom(shape: Shape, strides: Strides) -> NDArray[Any]:
    """An array that only describes a layout. Its items have no bytes, so reading it is harmless."""
    return np.asarray(_Interface(_PHANTOM_ADDRESS, shape, strides, 0, True))


def strided(
    base: NDArray[Any], shape: Shape, strides: Strides, dtype: _DType, offset: int, writeable: bool
) -> NDArray[Any]:
    """A view of checked elements of `base`. `offset` counts from its first."""
    address = base.__array_interface__["data"][0] + offset
    interface = _Interface(address, shape, strides, dtype.itemsize, writeable, base)
    return np.asarray(interface).view(dtype)


def at_address(address: int, shape: Shape, strides: Strides, dtype: np.dtype[Any]) -> NDArray[Any]:
    """An array on memory that somebody else keeps alive."""
    return np.asarray(_Interface(address, shape, strides, dtype.itemsize, True)).view(dtype)


def twin(array: NDArray[Any]) -> NDArray[Any]:
    """A copy with the very same strides."""
    low, high = bounds(array.shape, array.strides, array.itemsize)
    memory = np.empty(high - low, np.uint8)
    copy = strided(memory, array.shape, array.strides, array.dtype, -low, True)
    copy[...] = array
    return copy


def bounds(shape: Shape, strides: Strides, itemsize: int, offset: int = 0) -> tuple[int, int]:
    """An array's first byte, and the one after its last."""
    if 0 in shape:
        return 0, 0
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    low, high = sum(x for x in reaches if x < 0), sum(x for x in reaches if x > 0)
    return offset + low, offset + high + itemsize


def strides_overlap(shape: Shape, strides: Strides, itemsize: int) -> bool:
    """`overlaps_itself` for an array that is not in this memory."""
    if 0 in shape or _nests(shape, strides, itemsize):
        return False
    return _collides(np.asarray(_Interface(_PHANTOM_ADDRESS, shape, strides, itemsize, False)))
