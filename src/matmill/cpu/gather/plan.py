"""Plans and encodes gathers and scatters. A job takes the table, the indices and the rows."""

import math
from typing import NamedTuple

from matmill.cpu.gather.kernels import (
    ChannelGather,
    GatherJob,
    GatherKernel,
    IndexChecker,
    Interpolator,
)
from matmill.cpu.gemm.problem import Factor
from matmill.cpu.pack.blocks import Expand
from matmill.cpu.pack.elements import Packer
from matmill.cpu.pack.plan import plan_packer
from matmill.cpu.pack.records import Packing
from matmill.cpu.runtime.grid import EncodedJob, Grid
from matmill.cpu.runtime.job import COLD_BYTES_PER_CYCLE, FIRST_SLOT, threads_for
from matmill.formats.panels import Panels
from matmill.formats.strided import Strided
from matmill.jit.compiler import BASELINE, address_of
from matmill.jit.records import WORD
from matmill.jit.types import Type
from matmill.layout.axes import Axis, Shape, ceil_div, merge_axes
from matmill.layout.sizes import largest
from matmill.targets.target import Target

#: The places of the three arrays in an axis's strides.
TABLE, INDICES, PICKED = range(3)

_STILL = Axis(1, (0, 0, 0))
#: The cycles of one item: long beside the cost of finding it, and short beside a task.
_ITEM_CYCLES = 2_000
_CYCLES_PER_INDEX, _CYCLES_PER_CHECK = 3, 1


class PrepackedTable(NamedTuple):
    factor: Factor
    depth: int
    packer: Packer | Expand


class GatherPlan(NamedTuple):
    driver: IndexChecker | GatherKernel | Interpolator | ChannelGather
    #: The length of the axis that is indexed, and its stride in the table.
    entries: int
    entry_stride: int
    #: The axes, outermost first: those of the grid, the one along the indices, and an entry's run.
    outer: tuple[Axis, ...]
    indices: Axis
    run: Axis
    cycles_per_index: float
    thread_limit: int
    prepacked: PrepackedTable | None = None

    @property
    def block(self) -> int:
        return math.ceil(_ITEM_CYCLES / self.cycles_per_index)

    @property
    def cycles(self) -> float:
        indices = math.prod(largest(x.length) for x in (*self.outer, self.indices))
        return indices * self.cycles_per_index

    @property
    def threads(self) -> int:
        return threads_for(self.cycles, self.thread_limit)

    def in_order(self) -> "GatherPlan":
        """Make the later of two stores to one entry win. Threads may share only other axes."""
        is_spread = any(axis.strides[INDICES] for axis in self.outer)
        items_share_entries = is_spread or largest(self.indices.length) > self.block
        return self._replace(thread_limit=1) if items_share_entries else self


def plan_check(
    count: int, index: Strided, entries: int, wraps: bool, target: Target, thread_limit: int
) -> GatherPlan:
    indices = Axis(count, (0, index.element.size, WORD))
    checker = IndexChecker(target, index, wraps)
    return GatherPlan(checker, entries, 0, (), indices, _STILL, _CYCLES_PER_CHECK, thread_limit)


def plan_gather(
    kernel: GatherKernel | Interpolator,
    axes: list[Axis],
    indexed: tuple[int, int],
    thread_limit: int,
) -> GatherPlan:
    """`axes` are those of what is picked, and `indexed` is the table's (length, stride).

    The kernel's kind of entry is filled in.
    """
    outer, size = merge_axes(axes), kernel.element.size
    run = outer.pop() if outer and not outer[-1].strides[INDICES] else _STILL
    along = [number for number, axis in enumerate(outer) if axis.strides[INDICES]]
    indices = outer.pop(along[-1]) if along else _STILL
    is_dense = run.strides[TABLE] == run.strides[PICKED] == size
    kernel = kernel._replace(entry="single" if run is _STILL else "dense" if is_dense else "spaced")
    # A table that is large enough for threads to matter, as a key-value cache is, is seldom in L2.
    per_item = size / COLD_BYTES_PER_CYCLE if is_dense else 1
    cycles = _CYCLES_PER_INDEX + largest(run.length) * per_item
    return GatherPlan(kernel, *indexed, tuple(outer), indices, run, cycles, thread_limit)


def plan_channels(
    factor: Factor, shape: Shape, rows: Axis, element: Type, target: Target, thread_limit: int
) -> GatherPlan:
    """Lines of a prepacked matrix of (lines, depth), as rows of `element`."""
    lines, depth = shape
    packer = plan_packer(factor, factor.view.strides[-1], Panels(element, 1), target)
    packer = packer._replace(exact=True) if isinstance(packer, Packer) else packer
    table = PrepackedTable(factor, depth, packer)
    run = Axis(depth, (0, 0, element.size))
    cycles = _CYCLES_PER_INDEX + 2 * depth
    return GatherPlan(ChannelGather(BASELINE), lines, 0, (), rows, run, cycles, thread_limit, table)


def encode_gather(plan: GatherPlan) -> EncodedJob:
    indices, run, block = plan.indices, plan.run, plan.block
    grid = Grid([*(axis.length for axis in plan.outer), ceil_div(indices.length, block)])
    grid.counter((*[0] * len(plan.outer), block))
    packing, table_offset = b"", 0
    if plan.prepacked:
        factor, depth, packer = plan.prepacked
        table_offset = factor.view.offset
        packing = Packing.pack(
            kernel=address_of(packer),
            lines=plan.entries,
            depth=depth,
            line_stride=factor.view.strides[-1],
            depth_stride=factor.depth_stride,
            step_stride=run.strides[PICKED],
        )
    weights = [INDICES] * isinstance(plan.driver, Interpolator)
    for slot, array in enumerate((TABLE, INDICES, PICKED, *weights), FIRST_SLOT):
        strides = (*(axis.strides[array] for axis in plan.outer), block * indices.strides[array])
        grid.operand(slot, table_offset * (array == TABLE), strides)
    details = GatherJob.pack(
        indices=indices.length,
        block=block,
        entries=plan.entries,
        entry_stride=plan.entry_stride,
        table_stride=indices.strides[TABLE],
        index_stride=indices.strides[INDICES],
        picked_stride=indices.strides[PICKED],
        run=run.length,
        table_step=run.strides[TABLE],
        picked_step=run.strides[PICKED],
        packing=packing,
    )
    return grid.job(plan.driver, details, plan.cycles, plan.threads)
