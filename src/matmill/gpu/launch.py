"""From a permutation to a kernel, its grid and its parameters, within a device's limits."""

import math
from typing import NamedTuple

from matmill.gpu.generator import THREADS, GpuKernel, TileShape, tiles_for
from matmill.layout.axes import ceil_div
from matmill.layout.permutation import Permutation

_LARGEST_ACCESS = 16


class Limits(NamedTuple):
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    #: The least that an item takes in shared memory.
    shared_item: int = 1


class Launch(NamedTuple):
    permutation: Permutation
    kernel: GpuKernel
    grid: tuple[int, int, int]
    parameters: tuple[int, ...]

    def __str__(self) -> str:
        kernel = f"tiles of {self.kernel.tile}" if self.kernel.tile else "the general kernel"
        bits = 32 << self.kernel.wide
        return f"{self.permutation}: {kernel}, grid {self.grid}, {bits}-bit indices"


def plan_launch(
    permutation: Permutation, starts: tuple[int, int], alignment: int, limits: Limits
) -> Launch:
    """`starts` are bytes from two bases to the arrays, and `alignment` divides both bases."""
    starts = (starts[0] + permutation.offsets[0], starts[1] + permutation.offsets[1])
    *outer, inner = permutation.axes
    size, across = permutation.sizes[0], permutation.across
    every_stride = [stride for axis in permutation.axes for stride in axis.strides]
    if math.gcd(size, alignment, *starts, *every_stride) != size or _LARGEST_ACCESS % size:
        raise ValueError(f"permute: a GPU needs items of 1 to 16 bytes, aligned; these have {size}")
    strides = [stride for axis in outer if axis is not across for stride in axis.strides]
    access = math.gcd(_LARGEST_ACCESS, alignment, *starts, *strides, inner.length * size)
    if inner.strides == permutation.sizes and access > size and across is None:
        wider = permutation.widened(access // size)._replace(offsets=(0, 0))
        return plan_launch(wider, starts, alignment, limits)

    axes, tile, count = list(reversed(permutation.axes)), None, permutation.items
    if across:
        access = math.gcd(access, across.length * size, inner.strides[0], across.strides[1])
        candidates = tiles_for(size, min(inner.length, across.length))
        fitted = (t._replace(width=min(t.width, access // size)) for t in candidates)
        tile = next((tile for tile in fitted if _fits(tile, size, limits)), None)
    if across and tile:
        batch = [axis for axis in axes[1:] if axis is not across]
        count = math.prod(ceil_div(axis.length, tile.side) for axis in (inner, across))
        axes, count = [inner, across, *batch], count * math.prod(axis.length for axis in batch)

    numbers = [n for length, (a, b) in axes for n in (length, a // size, b // size)]
    reach = max(starts[i] + sum(x.length * abs(x.strides[i]) for x in axes) for i in range(2))
    grid = _reduced(count if tile else ceil_div(count, THREADS), limits.grid)
    indices = max(reach // size, math.prod(grid) * (1 if tile else THREADS))
    kernel = GpuKernel(size, len(axes), tile, wide=indices + THREADS >= 1 << 31)
    parameters = count, starts[0] // size, starts[1] // size, *numbers
    return Launch(permutation, kernel, grid, parameters)


def _fits(tile: TileShape, size: int, limits: Limits) -> bool:
    shared_bytes = tile.shared_items * max(size, limits.shared_item)
    return math.prod(tile.threads) <= limits.threads and shared_bytes <= limits.shared_bytes


def _reduced(blocks: int, most: tuple[int, int, int]) -> tuple[int, int, int]:
    if blocks > math.prod(most):
        raise ValueError(
            f"permute: {blocks} blocks are more than the device's grid of {most} holds"
        )
    z = ceil_div(blocks, most[0] * most[1])
    y = ceil_div(blocks, most[0] * z)
    return ceil_div(blocks, y * z), y, z
