"""The item of a job that a driver is working on."""

from collections.abc import Iterator
from contextlib import contextmanager

from matmill.cpu.abi.job import (
    JOB_SLOT,
    MAX_OPERANDS,
    SCRATCH_SLOT,
    Address,
    Integer,
    Invocation,
    Job,
    Origin,
)
from matmill.jit.function import Function
from matmill.jit.records import WORD
from matmill.jit.values import Operand, Value


class Item:
    """The current item of a task, inside a function with the signature `WORK`."""

    def __init__(self, fn: Function) -> None:
        invocation, self._task, self.scratch, self.fresh = fn.arguments
        self.fn = fn
        self.invocation = Invocation(invocation)
        self.job = Job(self.invocation.arrays[JOB_SLOT].value)
        self.details = self.job.address + self.job.details
        self._offsets = Integer(fn.stack(MAX_OPERANDS * WORD))
        self.addresses = Address(fn.stack(MAX_OPERANDS * WORD))

    def address(self, operand: Operand) -> Value:
        return self.addresses[operand].value

    def number(self, operand: Operand) -> Value:
        """The position of an operand that only counts."""
        return self._offsets[operand].value

    @contextmanager
    def each(self) -> Iterator[None]:
        """Loop over the items of the task."""
        job = self.job
        first = self._task * job.items_per_task
        with self.fn.loop((first + job.items_per_task).at_most(job.items), start=first) as item:
            self._locate(item)
            yield

    def _locate(self, item: Value) -> None:
        fn, job, offsets = self.fn, self.job, self._offsets
        operands, origins = job.operands, Origin(job.address + job.origins)
        with fn.loop(operands) as operand:
            offsets[operand].value = origins[operand].offset
        rest = fn.variable(item)
        with fn.loop(job.rank) as number:
            axis = Integer(job.address + job.axes)[number * (operands + 1)]
            index = rest.value % axis.value
            rest.value //= axis.value
            with fn.loop(operands) as operand:
                offsets[operand].value += index * axis[operand + 1].value
        with fn.loop(operands) as operand:
            slot = origins[operand].slot
            base = (slot == SCRATCH_SLOT).select(self.scratch, self.invocation.arrays[slot].value)
            self.addresses[operand].value = base + offsets[operand].value
