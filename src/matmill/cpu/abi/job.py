"""A job, as the thread pool and every driver see it.

A job is a grid of *items*, such as (batch, block of rows, block of columns). A task is a run of
consecutive items. Each item has a *position* in every operand, found from the operand's stride
along each axis of the grid. An operand is usually an array, and its position an address; one that
belongs to no array serves to count, say, an item's first row.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from matmill.jit.atomics import Atomic
from matmill.jit.function import Function, Signature
from matmill.jit.records import WORD, Field, Nested, Record
from matmill.jit.types import i64, pointer
from matmill.jit.values import Operand, Value

MAX_OPERANDS = 128

# The arrays of a call are known by their slots. These come before the caller's own.
JOB_SLOT, SCRATCH_SLOT, FIRST_SLOT = 0, 1, 2

#: work(call, task, scratch, fresh). `fresh` says that the scratch holds nothing of this call.
WORK = Signature((pointer, i64, pointer, i64))


class Address(Record):
    value = Field(pointer)


class Integer(Record):
    value = Field()


class Call(Record):
    """What differs between two runs of one job."""

    #: Zero at the start, for a driver's own use.
    counter = Nested(Atomic)
    arrays = Nested(Address, MAX_OPERANDS)


class Origin(Record):
    """Where an operand's first item lies."""

    slot = Field()
    offset = Field()


class Job(Record):
    work = Field(pointer)
    tasks = Field()
    threads = Field()
    #: The caller looks for signals after this many tasks. Zero: too brief to release the GIL.
    tasks_between_signals = Field()
    items = Field()
    items_per_task = Field()
    rank = Field()
    operands = Field()
    # Offsets from the start of the job: an Origin for each operand; for each axis, innermost
    # first, its length and then each operand's stride; the driver's own record.
    origins = Field()
    axes = Field()
    details = Field()


class Item:
    """The current item of a task, inside a function with the signature `WORK`."""

    def __init__(self, fn: Function) -> None:
        call, self._task, self.scratch, self.fresh = fn.arguments
        self.fn = fn
        self.call = Call(call)
        self.job = Job(self.call.arrays[JOB_SLOT].value)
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
            base = (slot == SCRATCH_SLOT).select(self.scratch, self.call.arrays[slot].value)
            self.addresses[operand].value = base + offsets[operand].value
