"""Encodes a job's grid of items and its operands."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from matmill.cpu.runtime.job import (
    BETWEEN_SIGNALS,
    FIRST_SLOT,
    JOB_SLOT,
    MAX_OPERANDS,
    TASKS_PER_THREAD,
    Job,
)
from matmill.jit.compiler import Kernel, address_of
from matmill.jit.records import pack_words, placeholders_in
from matmill.layout.axes import Axis, Shape, Strides, ceil_div
from matmill.layout.sizes import largest, maximum, minimum

#: In cycles. Claiming a task takes about a fiftieth of this.
_SHORTEST_TASK = 4_000


class WeightReads(NamedTuple):
    """The prepacked operand that a job reads first, in blocks that its threads share out."""

    slot: int
    blocks: int
    stride: int


class EncodedJob(NamedTuple):
    #: If it has placeholders, a program needs its own copy. Any other is shared.
    code: bytes
    is_symbolic: bool
    #: On one core, for all its tasks.
    cycles: int
    threads: int
    #: The size of one more array, after its own, for tournaments that do not fit in scratch.
    shared_bytes: int = 0
    #: For the steps before it to prefetch.
    weights: WeightReads | None = None


def address_or_null(kernel: Kernel | None) -> int:
    return 0 if kernel is None else address_of(kernel)


class _Cursor(NamedTuple):
    """How an operand of the job moves through the grid."""

    slot: int
    offset: int
    strides: Strides


class Grid:
    """The items of a job, outermost axis first, and the operands that move with them."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self._lengths = lengths
        self._operands: list[_Cursor] = []

    def operand(self, slot: int, offset: int, strides: Strides | None = None) -> int:
        """Add an operand, and give its number. Without strides it is the same for every item."""
        self._operands.append(_Cursor(slot, offset, strides or (0,) * len(self._lengths)))
        return len(self._operands) - 1

    def counter(self, strides: Strides, start: int = 0) -> int:
        return self.operand(JOB_SLOT, start, strides)

    def job(
        self, driver: Kernel, details: bytes, cycles: float, threads: int, together: int = 1
    ) -> EncodedJob:
        """The job that runs `driver` on every item, in about `cycles` at the largest sizes.

        A task has a multiple of `together` items.
        """
        assert len(self._operands) <= MAX_OPERANDS
        items, most_items = math.prod(self._lengths), math.prod(map(largest, self._lengths))
        per_item = max(cycles, 1) / max(most_items, 1)
        longest = min(cycles / (TASKS_PER_THREAD * threads), BETWEEN_SIGNALS / 8)
        items_per_task = max(1, int(max(longest, _SHORTEST_TASK) / per_item), most_items >> 30)
        items_per_task = max(1, items_per_task // largest(together)) * together
        most_tasks = max(ceil_div(most_items, largest(items_per_task)), 1)
        tasks, threads = ceil_div(items, items_per_task), min(threads, most_tasks)
        task_cycles = int(min(cycles / most_tasks, BETWEEN_SIGNALS + 1))

        words = [word for operand in self._operands for word in operand[:2]]
        origins_size = 8 * len(words)
        axes = [axis for axis, length in enumerate(self._lengths) if largest(length) > 1]
        for axis in reversed(axes):
            words += [self._lengths[axis], *[operand.strides[axis] for operand in self._operands]]
        header = Job.pack(
            work=address_of(driver),
            tasks=tasks,
            threads=minimum(threads, maximum(tasks, 1)),
            task_cycles=task_cycles,
            items=items,
            items_per_task=items_per_task,
            rank=len(axes),
            operands=len(self._operands),
            details=Job.size,
            origins=Job.size + len(details),
            axes=Job.size + len(details) + origins_size,
        )
        code = header + details + pack_words(words)
        return EncodedJob(code, bool(placeholders_in(code)), int(cycles), threads)


class GridPlan(NamedTuple):
    """A job that leaves a planner nothing to search for: one kernel, on each item of a grid."""

    driver: Kernel
    #: For `explain`.
    verb: str
    shape: Shape
    #: Outermost first. Their strides are for the counters, and then for each array.
    axes: tuple[Axis, ...]
    details: bytes
    cycles: float
    threads: int
    counters: int = 1

    @property
    def arrays(self) -> int:
        return len(self.axes[0].strides) - self.counters

    def encoded(self) -> EncodedJob:
        grid = Grid([axis.length for axis in self.axes])
        operands = list(zip(*(axis.strides for axis in self.axes), strict=True))
        for strides in operands[: self.counters]:
            grid.counter(strides)
        for slot, strides in enumerate(operands[self.counters :], FIRST_SLOT):
            grid.operand(slot, 0, strides)
        return grid.job(self.driver, self.details, self.cycles, self.threads)


def in_blocks(outer: Sequence[Axis], inner: Axis, block: int) -> tuple[Axis, ...]:
    """The axes of a `GridPlan` whose items are blocks of `inner`. Its counter is their start."""
    blocks = Axis(ceil_div(inner.length, block), (block, *(block * x for x in inner.strides)))
    return *(Axis(length, (0, *strides)) for length, strides in outer), blocks
