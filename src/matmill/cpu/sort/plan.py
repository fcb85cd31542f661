"""Plans the jobs of a sort, whose arrays are all dense, and of a search in sorted keys."""

import math

from matmill.cpu.runtime.grid import GridPlan, in_blocks
from matmill.cpu.runtime.job import threads_for
from matmill.cpu.sort.kernels import Bisector, ChunkSorter, Keys, RunMerger, SortJob
from matmill.jit.records import WORD
from matmill.jit.types import Type
from matmill.layout.axes import Axis
from matmill.layout.sizes import largest
from matmill.targets.target import Target

#: The keys of a chunk. With its copy in scratch it stays in the L2 cache, also with indices.
CHUNK = 1 << 13
#: Vectors in a network. With their partners they fill 16 registers.
_VECTORS = 8
#: For each vector in each round of merging, and for each step of a search.
_MERGE_CYCLES, _SEARCH_CYCLES = 10, 3
_SEARCHED_AT_ONCE = 256


def plan_sort(
    rows: int, length: int, run: int, key: Type, has_indices: bool, target: Target, threads: int
) -> GridPlan:
    """Merge each two runs of that length, or sort the chunks if it is 0."""
    lanes, most = target.lanes(key), _VECTORS >> has_indices
    enough = 1 << (max(largest(length), 2) - 1).bit_length()
    keys = Keys(key.vector(min(lanes, enough)), has_indices, min(max(enough // lanes, 1), most))
    rounds = 1 if run else math.log2(min(enough, CHUNK))
    cycles = largest(rows * length) / lanes * rounds * _MERGE_CYCLES * (1 + 2 * has_indices)
    kernel = RunMerger(target, keys) if run else ChunkSorter(target, keys, enough > keys.block)
    size = key.size
    axes = in_blocks([Axis(rows, (length * size,) * 2)], Axis(length, (size, size)), CHUNK)
    details = SortJob.pack(length=length, chunk=CHUNK, plane=rows * length * size, run=run)
    verb = f"merge runs of {run} in" if run else "sort"
    return GridPlan(
        kernel, verb, (rows, length), axes, details, cycles, threads_for(cycles, threads)
    )


def plan_search(
    count: int, entries: int, key: Type, counts_equals: bool, target: Target, threads: int
) -> GridPlan:
    """Its arrays are the keys to look for, the result and the sorted keys."""
    cycles = largest(count) * (largest(entries).bit_length() + 1) * _SEARCH_CYCLES
    axes = in_blocks([], Axis(count, (key.size, WORD, 0)), _SEARCHED_AT_ONCE)
    details = SortJob.pack(length=count, chunk=_SEARCHED_AT_ONCE, run=entries)
    kernel, threads = Bisector(target, key, counts_equals), threads_for(cycles, threads)
    return GridPlan(kernel, "search in order for", (count,), axes, details, cycles, threads)
