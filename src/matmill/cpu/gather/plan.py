"""Plans for look-ups. Each job takes the table, the indices and what they pick, in that order."""

import math
from typing import NamedTuple

from matmill.cpu.gather.kernels import ChannelPicker, Checker, Picker
from matmill.cpu.gemm.problem import Factor
from matmill.cpu.pack.blocks import Expand
from matmill.cpu.pack.elements import Stage
from matmill.cpu.pack.selection import plan_stage
from matmill.cpu.runtime.tasks import COLD_BYTES_PER_CYCLE, threads_for
from matmill.formats.panels import Panels
from matmill.jit.compiler import BASELINE
from matmill.jit.records import WORD
from matmill.jit.types import Type
from matmill.layout.axes import Axis, merge_axes
from matmill.layout.sizes import largest
from matmill.targets.target import Target

#: The places of the three arrays in an axis's strides.
TABLE, INDICES, PICKED = range(3)

_STILL = Axis(1, (0, 0, 0))
#: The cycles of one item: long beside the cost of finding it, and short beside a task.
_ITEM_CYCLES = 2_000
_CYCLES_PER_INDEX = 4


class PackedTable(NamedTuple):
    factor: Factor
    depth: int
    stage: Stage | Expand


class Lookup(NamedTuple):
    driver: Checker | Picker | ChannelPicker
    #: The length of the axis that is indexed, and its stride in the table.
    entries: int
    entry_stride: int
    #: The axes, outermost first: those of the grid, the one along the indices, and an entry's run.
    outer: tuple[Axis, ...]
    indices: Axis
    run: Axis
    cycles_per_index: float
    thread_limit: int
    packed: PackedTable | None = None

    @property
    def block(self) -> int:
        return math.ceil(_ITEM_CYCLES / self.cycles_per_index)

    @property
    def cycles(self) -> float:
        return (
            math.prod(largest(x.length) for x in (*self.outer, self.indices))
            * self.cycles_per_index
        )

    @property
    def threads(self) -> int:
        return threads_for(self.cycles, self.thread_limit)

    def in_order(self) -> "Lookup":
        """So that the later of two stores to one entry wins. Threads may share only other axes."""
        is_spread = any(axis.strides[INDICES] for axis in self.outer)
        items_share_entries = is_spread or largest(self.indices.length) > self.block
        return self._replace(thread_limit=1) if items_share_entries else self


def plan_check(count: int, entries: int, wraps: bool) -> Lookup:
    """On one thread, so that the first bad index is the one that is reported."""
    indices = Axis(count, (0, WORD, WORD))
    return Lookup(Checker(BASELINE, wraps), entries, 0, (), indices, _STILL, _CYCLES_PER_INDEX, 1)


def plan_pick(
    axes: list[Axis],
    indexed: tuple[int, int],
    size: int,
    into_table: bool,
    target: Target,
    thread_limit: int,
) -> Lookup:
    """`axes` are those of what is picked, and `indexed` is the table's (length, stride)."""
    outer = merge_axes(axes)
    run = outer.pop() if outer and not outer[-1].strides[INDICES] else _STILL
    along = [number for number, axis in enumerate(outer) if axis.strides[INDICES]]
    indices = outer.pop(along[-1]) if along else _STILL
    dense = run.strides[TABLE] == run.strides[PICKED] == size
    # A table that is large enough for threads to matter, as a key-value cache is, is seldom in L2.
    cycles = _CYCLES_PER_INDEX + largest(run.length) * (size / COLD_BYTES_PER_CYCLE if dense else 1)
    driver = Picker(target, size, dense, into_table)
    return Lookup(driver, *indexed, tuple(outer), indices, run, cycles, thread_limit)


def plan_channels(
    factor: Factor,
    shape: tuple[int, int],
    rows: Axis,
    element: Type,
    target: Target,
    thread_limit: int,
) -> Lookup:
    """Lines of a packed matrix of (lines, depth), as rows of `element`."""
    lines, depth = shape
    stage = plan_stage(factor, factor.view.strides[-1], Panels(element, 1), target)
    table = PackedTable(
        factor, depth, stage._replace(exact=True) if isinstance(stage, Stage) else stage
    )
    run = Axis(depth, (0, 0, element.size))
    cycles = _CYCLES_PER_INDEX + 2 * depth
    return Lookup(ChannelPicker(BASELINE), lines, 0, (), rows, run, cycles, thread_limit, table)
