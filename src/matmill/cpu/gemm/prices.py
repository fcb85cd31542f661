"""What the cost model counts, and the price of each count.

A *cycle*, here and in all plans, is the time of one vector multiply-add in a large product.
The prices come from `python -m benchmarks.planner --fit`.
"""

import operator
from dataclasses import dataclass

from matmill.targets.host import Caches


@dataclass
class Work:
    """Counts for a whole problem. *Far* bytes come from beyond the L2 cache."""

    #: In the dot kernel: cycles of its busiest ports, and loads.
    dots: float = 0
    loads: float = 0
    #: What it takes beyond that to widen narrow elements, unless other ports do it.
    widening: float = 0
    #: The loads that may straddle two cache lines, and those of an lhs with gaps along k.
    loose_loads: float = 0
    spaced_loads: float = 0
    #: On the matrix unit: instructions, rows loaded, those of them that may straddle two cache
    #: lines, ends of k that must be copied, and calls, each of which sets it up.
    matrix_dots: float = 0
    matrix_loads: float = 0
    loose_rows: float = 0
    rests: float = 0
    setups: float = 0
    #: After each chunk: tiles, their vectors, those stored in pieces, and sums across lanes.
    tiles: float = 0
    sums: float = 0
    edges: float = 0
    joins: float = 0
    #: In the driver.
    calls: float = 0
    items: float = 0
    #: Instructions of the stage kernels, without and with a transposition, and of the finish.
    copying: float = 0
    turning: float = 0
    finishing: float = 0
    finished_rows: float = 0
    #: Bytes that the dot kernel reads from the L2 cache, and those that it finds in short runs.
    near_lhs: float = 0
    near_rhs: float = 0
    near_strided: float = 0
    #: Bytes that are staged, or summed, in more scratch than L1 holds.
    near_written: float = 0
    #: Far bytes: for a stage kernel, for the dot kernel, and of the result.
    far_staged: float = 0
    far_read: float = 0
    far_written: float = 0
    #: Of `far_read`, what the arithmetic is too short to hide.
    awaited: float = 0
    #: Also of it: rhs, where a block's first row of tiles must bring it all.
    at_once: float = 0
    #: The same of lhs, and a block's first panel.
    lhs_at_once: float = 0
    #: Bytes of the operands that come from beyond L3 too. Those of `lhs_at_once` count twice.
    distant: float = 0
    #: Of `far_read`, what comes in more streams than the sets of L1 that they share have ways.
    crowded: float = 0
    #: The runs in which the three kinds of far bytes lie. The prefetcher starts anew with each.
    staged_runs: float = 0
    read_runs: float = 0
    written_runs: float = 0
    #: Of `read_runs`, those from beyond L3 that lie in too many rows for the hardware to follow.
    distant_runs: float = 0
    #: Of `written_runs`, those that come too fast for their prefetches, since k is so short.
    hurried_runs: float = 0
    #: Likewise, the runs that end where another thread writes, whose lines the prefetcher takes.
    seams: float = 0

    def cycles(self, prices: "Work") -> float:
        return float(sum(map(operator.mul, vars(self).values(), vars(prices).values())))


def prices_for(caches: Caches) -> Work:
    if not caches.is_l3_quick:
        return SLOW_L3
    return QUICK_L3 if caches.is_since_zen_4 else SMALL_L2


#: Fitted on Ice Lake. The matrix unit's are estimates from timings on Emerald Rapids.
SLOW_L3 = Work(
    dots=0.79,
    loads=0.43,
    widening=0.79,
    loose_loads=1.7,
    spaced_loads=0.46,
    matrix_dots=40,
    matrix_loads=2.5,
    loose_rows=2.5,
    rests=400,
    setups=600,
    tiles=15,
    sums=6.1,
    edges=7,
    joins=5.3,
    calls=130,
    items=320,
    copying=2.7,
    turning=1.7,
    finishing=1.8,
    finished_rows=3.9,
    near_lhs=0.018,
    near_rhs=0.0021,
    near_strided=0.027,
    far_staged=0.25,
    far_read=0.08,
    far_written=0.3,
    awaited=0.076,
    at_once=0.12,
    staged_runs=71,
    read_runs=57,
    written_runs=27,
)

#: Fitted on Zen 5, with AVX-512 and with AVX2. It has no matrix unit. Few random products show
#: `crowded` and `distant_runs`, so their prices come from racing the plans that they change.
QUICK_L3 = Work(
    dots=0.9,
    loads=0.21,
    widening=0.9,
    loose_loads=0.22,
    spaced_loads=0.012,
    tiles=12,
    sums=2.2,
    edges=6.2,
    joins=4.8,
    calls=120,
    items=370,
    copying=1.8,
    turning=1.3,
    finishing=1.2,
    finished_rows=2.5,
    near_lhs=0.0066,
    near_rhs=0.0087,
    near_strided=0.018,
    near_written=0.018,
    far_staged=0.05,
    far_read=0.016,
    far_written=0.073,
    awaited=0.019,
    at_once=0.01,
    lhs_at_once=0.014,
    distant=0.2,
    crowded=0.1,
    staged_runs=24,
    read_runs=7.6,
    written_runs=2,
    distant_runs=120,
    hurried_runs=15,
    seams=1500,
)

#: Fitted on Zen 3.
SMALL_L2 = Work(
    dots=0.93,
    loads=0.14,
    widening=0.32,
    loose_loads=0.65,
    spaced_loads=0.04,
    tiles=6.9,
    sums=3.2,
    edges=4.9,
    joins=6.8,
    calls=190,
    items=170,
    copying=2,
    turning=1.3,
    finishing=1.8,
    finished_rows=3.2,
    near_lhs=0.017,
    near_rhs=0.0011,
    near_strided=0.023,
    near_written=0.0076,
    far_staged=0.08,
    far_read=0.014,
    far_written=0.048,
    awaited=0.01,
    at_once=0.0038,
    lhs_at_once=0.022,
    distant=0.094,
    crowded=0.28,
    staged_runs=24,
    read_runs=18,
    written_runs=3.6,
)
