"""What the pieces of a convolution take, in cycles. They were measured on Zen 3."""

from typing import NamedTuple

from matmill.layout.axes import CACHE_LINE
from matmill.targets.host import Caches

#: For an item, for a call of a kernel, and for each row or run that a kernel starts.
ITEM, CALL, ROW = 250, 25, 6
#: For a vector that is copied, and for one that is transposed.
COPIED, TRANSPOSED = 1.5, 5
#: For an entry of a table, for testing a tap against the padding, and for starting a tile.
ENTRY, TEST, TILE = 5, 9, 25
#: For starting a run in an array that is larger than L2, before the hardware prefetches it.
FAR_RUN = 24
#: Bytes in a cycle from L3, and from memory.
FROM_L3, FROM_MEMORY = 20, 7
#: A multiply-add's latency. Two start in a cycle, and so do two loads.
LATENCY = 4
#: A load that is not aligned, over one that is.
UNALIGNED = 1.75

#: For a gathered value that shares its cache line, and for one that does not: from L1, and from L3.
_CLOSE_VALUE, _NEAR_VALUE, _FAR_VALUE = 1.5, 2, 8
#: Values that are further apart than this take no more pages, or sets of a cache.
_FARTHEST = 1024


class Cycles(NamedTuple):
    """An item's own, and what a thread spends on each new input: a box of one group."""

    item: float
    input: float = 0


def step(rows: float, vectors: int, cycles: float = 1) -> float:
    """One k of a tile. A tile with few sums to spare stalls now and then."""
    return max(rows * vectors * cycles / 2, (rows + vectors) / 2, LATENCY) + 2 / rows / vectors


def gathered(distance: int, values: int, caches: Caches) -> float:
    """One of so many values that lie so far apart. The next item has their neighbours."""
    if abs(distance) < CACHE_LINE:
        return _CLOSE_VALUE
    span = values * min(abs(distance), _FARTHEST)
    return _NEAR_VALUE + (_FAR_VALUE - _NEAR_VALUE) * min(span / caches.l2 / 2, 1)


def spilt(size: float, caches: Caches) -> float:
    """For passing once over something that shares L2 with all else."""
    beyond_l2 = min(max(2 * size / caches.l2 - 0.5, 0), 1)
    return size / FROM_L3 * (beyond_l2 / 2 + min(size / caches.l2 / 4, 1))
