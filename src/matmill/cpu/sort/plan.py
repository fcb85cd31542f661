"""Plans the jobs of a sort, whose arrays are all dense, and of a search in sorted keys."""

import math

from matmill.cpu.runtime.grid import GridPlan, in_blocks
from matmill.cpu.runtime.job import threads_for
from matmill.cpu.sort.kernels import Bisector, ChunkSorter, Mender, RunMerger, SortJob
from matmill.jit.records import WORD
from matmill.jit.types import Type
from matmill.layout.axes import Axis
from matmill.layout.sizes import largest
from matmill.targets.target import Target

#: The keys of a chunk. With its copy in scratch it stays in the L2 cache.
CHUNK = 1 << 13
#: Networks work on pairs of vectors, which have two lanes or more.
_SMALLEST_BLOCK = 4
#: For each vector in each round of merging, each step of a search, and each index that is mended.
_MERGE_CYCLES, _SEARCH_CYCLES, _MENDING_CYCLES = 7, 3, 3
_SEARCHED_AT_ONCE = 256


def plan_sort(
    rows: int, length: int, run: int, key: Type, target: Target, threads: int
) -> GridPlan:
    """Merge each two runs of that length, or sort the chunks if it is 0."""
    enough = 1 << (max(largest(length), _SMALLEST_BLOCK) - 1).bit_length()
    lanes, size = min(target.lanes(key), enough // 2), key.size
    block = key.vector(lanes), min(enough // lanes, target.registers // 2)
    rounds = 1 if run else math.log2(min(enough, CHUNK))
    cycles = largest(rows * length) / lanes * rounds * _MERGE_CYCLES
    kernel = (
        RunMerger(target, *block) if run else ChunkSorter(target, *block, enough > lanes * block[1])
    )
    axes = in_blocks([Axis(rows, (length * size,) * 2)], Axis(length, (size, size)), CHUNK)
    details = SortJob.pack(length=length, chunk=CHUNK, run=run)
    verb, threads = f"merge runs of {run} in" if run else "sort", threads_for(cycles, threads)
    return GridPlan(kernel, verb, (rows, length), axes, details, cycles, threads)


def plan_mending(rows: int, length: int, index_bits: int, target: Target, threads: int) -> GridPlan:
    """Its arrays are the sorted words, the result and the keys."""
    cycles, axes = (
        largest(rows * length) * _MENDING_CYCLES,
        (Axis(rows, (0, *[length * WORD] * 3)),),
    )
    details, threads = (
        SortJob.pack(length=length, run=(1 << index_bits) - 1),
        threads_for(cycles, threads),
    )
    return GridPlan(
        Mender(target), "settle near ties in", (rows, length), axes, details, cycles, threads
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
