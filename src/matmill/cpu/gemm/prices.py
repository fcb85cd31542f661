"""What the cost model counts, and the price of each count.

A *cycle*, here and in all plans, is the time of one vector multiply-add in a large product.
The prices come from `python -m benchmarks.planner --fit`.
"""

import operator
from dataclasses import dataclass, field, fields
from typing import Any

from matmill.targets.host import Caches


def _priced(slow_l3: float, quick_l3: float, small_l2: float) -> Any:
    """A count, with its prices on three kinds of machine. Zero is for a count that one lacks.

    `slow_l3` was fitted on Ice Lake, and the matrix unit's are estimates from Emerald Rapids.
    `quick_l3` was fitted on Zen 5, with AVX-512 and with AVX2, and `small_l2` on Zen 3. Few random
    products show `crowded` and `distant_runs`, so those come from racing the plans they change.
    """
    return field(default=0, metadata={"prices": (slow_l3, quick_l3, small_l2)})


@dataclass
class Work:
    """Counts for a whole problem. *Far* bytes come from beyond the L2 cache."""

    #: In the microkernel: cycles of its busiest ports, and loads.
    dots: float = _priced(0.79, 0.9, 0.93)
    loads: float = _priced(0.43, 0.21, 0.14)
    #: What it takes beyond that to widen narrow elements, unless other ports do it.
    widening: float = _priced(0.79, 0.9, 0.32)
    #: The loads that may straddle two cache lines, and those of an lhs with gaps along k.
    loose_loads: float = _priced(1.7, 0.22, 0.65)
    spaced_loads: float = _priced(0.46, 0.012, 0.04)
    #: On the matrix unit: instructions, rows loaded, those of them that may straddle two cache
    #: lines, ends of k that must be copied, and calls, each of which sets it up.
    matrix_dots: float = _priced(40, 0, 0)
    matrix_loads: float = _priced(2.5, 0, 0)
    loose_rows: float = _priced(2.5, 0, 0)
    rests: float = _priced(400, 0, 0)
    setups: float = _priced(600, 0, 0)
    #: After each chunk: tiles, their vectors, those stored in pieces, and sums across lanes.
    tiles: float = _priced(15, 12, 6.9)
    sums: float = _priced(6.1, 2.2, 3.2)
    edges: float = _priced(7, 6.2, 4.9)
    joins: float = _priced(5.3, 4.8, 6.8)
    #: In the driver.
    calls: float = _priced(130, 120, 190)
    items: float = _priced(320, 370, 170)
    #: Instructions of the packing kernels, without and with a transposition, and of the epilogue.
    copying: float = _priced(2.7, 1.8, 2)
    turning: float = _priced(1.7, 1.3, 1.3)
    epilogue: float = _priced(1.8, 1.2, 1.8)
    epilogue_rows: float = _priced(3.9, 2.5, 3.2)
    #: Bytes that the microkernel reads from the L2 cache, and those that it finds in short runs.
    near_lhs: float = _priced(0.018, 0.0066, 0.017)
    near_rhs: float = _priced(0.0021, 0.0087, 0.0011)
    near_strided: float = _priced(0.027, 0.018, 0.023)
    #: Bytes that are packed, or summed, in more scratch than L1 holds.
    near_written: float = _priced(0, 0.018, 0.0076)
    #: Far bytes: for a packing kernel, for the microkernel, and of the result.
    far_packed: float = _priced(0.25, 0.05, 0.08)
    far_read: float = _priced(0.08, 0.016, 0.014)
    far_written: float = _priced(0.3, 0.073, 0.048)
    #: Of `far_read`, what the arithmetic is too short to hide.
    awaited: float = _priced(0.076, 0.019, 0.01)
    #: Also of it: rhs, where a block's first row of tiles must bring it all.
    at_once: float = _priced(0.12, 0.01, 0.0038)
    #: The same of lhs, and a block's first panel.
    lhs_at_once: float = _priced(0, 0.014, 0.022)
    #: Bytes of the operands that come from beyond L3 too. Those of `lhs_at_once` count twice.
    distant: float = _priced(0, 0.2, 0.094)
    #: Of `far_read`, what comes in more streams than the sets of L1 that they share have ways.
    crowded: float = _priced(0, 0.1, 0.28)
    #: The runs in which the three kinds of far bytes lie. The prefetcher starts anew with each.
    packed_runs: float = _priced(71, 24, 24)
    read_runs: float = _priced(57, 7.6, 18)
    written_runs: float = _priced(27, 2, 3.6)
    #: Of `read_runs`, those from beyond L3 that lie in too many rows for the hardware to follow.
    distant_runs: float = _priced(0, 120, 0)
    #: Of `written_runs`, those that come too fast for their prefetches, since k is so short.
    hurried_runs: float = _priced(0, 15, 0)
    #: Likewise, the runs that end where another thread writes, whose lines the prefetcher takes.
    seams: float = _priced(0, 1500, 0)

    def cycles(self, prices: "Work") -> float:
        return float(sum(map(operator.mul, vars(self).values(), vars(prices).values())))


SLOW_L3, QUICK_L3, SMALL_L2 = map(Work, *(count.metadata["prices"] for count in fields(Work)))


def prices_for(caches: Caches) -> Work:
    if not caches.is_l3_quick:
        return SLOW_L3
    return QUICK_L3 if caches.is_since_zen_4 else SMALL_L2
