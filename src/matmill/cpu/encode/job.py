"""Writing down a job for generated code."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from matmill.cpu.abi.job import JOB_SLOT, MAX_OPERANDS, Job
from matmill.formats.elements import Array
from matmill.jit.compiler import Kernel, address_of
from matmill.layout.axes import Strides, ceil_div

# All in cycles of one core.
_WORTH_A_THREAD = 12_000  # Waking and joining a spinning worker takes about a quarter of this.
_WORTH_THE_GIL = 12_000
_SHORTEST_TASK = 4_000
_BETWEEN_SIGNALS = 150_000_000

#: Enough for a thread that falls behind to be relieved of most of its share.
TASKS_PER_THREAD = 16


def threads_for(cycles: float, limit: int) -> int:
    """How many threads that much work keeps busy."""
    return max(1, min(limit, int(cycles / _WORTH_A_THREAD)))


class _Operand(NamedTuple):
    slot: int
    offset: int
    strides: Strides


class Grid:
    """The items of a job, outermost axis first, and the operands that move with them."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self._lengths = lengths
        self._operands: list[_Operand] = []

    def operand(self, slot: int, offset: int, strides: Strides | None = None) -> int:
        """Add an operand, and give its number. Without strides it is the same for every item."""
        self._operands.append(_Operand(slot, offset, strides or (0,) * len(self._lengths)))
        return len(self._operands) - 1

    def counter(self, strides: Strides, start: int = 0) -> int:
        return self.operand(JOB_SLOT, start, strides)

    def job(self, driver: Kernel, details: bytes, cycles: float, threads: int) -> Array:
        """The job that runs `driver` on every item, in about `cycles` all told."""
        assert len(self._operands) <= MAX_OPERANDS
        items = math.prod(self._lengths)
        per_item = max(cycles, 1) / max(items, 1)
        task_cycles = min(cycles / (TASKS_PER_THREAD * threads), _BETWEEN_SIGNALS / 8)
        items_per_task = max(1, int(max(task_cycles, _SHORTEST_TASK) / per_item), items >> 30)
        tasks = ceil_div(items, items_per_task)
        between_signals = math.ceil(_BETWEEN_SIGNALS / (per_item * items_per_task))

        words = [word for operand in self._operands for word in operand[:2]]
        origins_size = 8 * len(words)
        axes = [axis for axis, length in enumerate(self._lengths) if length > 1]
        for axis in reversed(axes):
            words += [self._lengths[axis], *[operand.strides[axis] for operand in self._operands]]
        header = Job.pack(
            work=address_of(driver),
            tasks=tasks,
            threads=max(1, min(threads, tasks)),
            tasks_between_signals=between_signals if cycles > _WORTH_THE_GIL else 0,
            items=items,
            items_per_task=items_per_task,
            rank=len(axes),
            operands=len(self._operands),
            details=Job.size,
            origins=Job.size + len(details),
            axes=Job.size + len(details) + origins_size,
        )
        return np.frombuffer(header + details + struct.pack(f"={len(words)}q", *words), np.uint8)
