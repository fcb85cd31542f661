"""A job, as the thread pool and the drivers see it: a grid of items, shared out in tasks.

A job is a grid of *items*, such as (batch, block of rows, block of columns). A task is a run of
consecutive items. Each item has a *position* in every operand, found from the operand's stride
along each axis of the grid. An operand is usually an array, and its position an address; one that
belongs to no array serves to count, say, an item's first row.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from matmill.jit.function import Function, Signature
from matmill.jit.records import WORD, Field, Nested, Record
from matmill.jit.types import boolean, i64, pointer
from matmill.jit.values import Operand, Value

#: In cycles. Waking and joining a spinning worker takes about a quarter of this.
_WORTH_A_THREAD = 12_000

#: What one core reads from beyond its own caches.
COLD_BYTES_PER_CYCLE = 4

#: Enough for a thread that falls behind to be relieved of most of its share.
TASKS_PER_THREAD = 16
MAX_OPERANDS = 128
#: All the working memory that one thread ever has. Only the pages that it touches are backed.
SCRATCH_BYTES = 12 << 20
#: Some 50 ms, in cycles: how long Ctrl-C may have to wait.
BETWEEN_SIGNALS = 150_000_000

# The arrays of a job are known by their slots. These come before those that a step binds.
JOB_SLOT, SCRATCH_SLOT, FIRST_SLOT = 0, 1, 2

#: work(invocation, task, scratch, fresh). `fresh` says that the scratch holds nothing of this job.
WORK = Signature((pointer, i64, pointer, i64))
#: Each axis of a grid has two items or more, and their number fits in a word.
_MOST_AXES = 64


def threads_for(cycles: float, limit: int) -> int:
    """How many threads that much work keeps busy."""
    return max(1, min(limit, int(cycles / _WORTH_A_THREAD)))


class Address(Record):
    value = Field(pointer)


class Integer(Record):
    value = Field()


class WeightBlocks(Record):
    """Weights that the threads of a job share out: how many blocks, and from one to the next."""

    count = Field()
    stride = Field()


class Invocation(Record):
    """What differs between two runs of one job."""

    #: Set by a job that finds an index out of range, with that index. It stops the program.
    failed = Field()
    culprit = Field()
    #: Set by a job whose step has a jump, if that is to be taken.
    jumps = Field()
    #: The weights of a later step, to be prefetched. There may be no blocks.
    upcoming = Field(pointer)
    upcoming_blocks = Nested(WeightBlocks)
    arrays = Nested(Address, MAX_OPERANDS)

    def upcoming_share(self, seat: Value, threads: Value) -> Value:
        """How far into those weights a thread's part starts, in bytes."""
        blocks = self.upcoming_blocks
        offset: Value = blocks.count * seat // threads * blocks.stride
        return offset


class Origin(Record):
    """Where an operand's first item lies."""

    slot = Field()
    offset = Field()


class Job(Record):
    work = Field(pointer)
    tasks = Field()
    threads = Field()
    #: An estimate, by which the caller knows when to look for signals.
    task_cycles = Field()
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
        invocation, self._task, self.scratch, self.fresh = fn.arguments
        self.fn = fn
        self.invocation = Invocation(invocation)
        self.job = Job(self.invocation.arrays[JOB_SLOT].value)
        self.details = self.job.address + self.job.details
        self._offsets = Integer(fn.stack(MAX_OPERANDS * WORD))
        self._indices = Integer(fn.stack(_MOST_AXES * WORD))
        self.addresses = Address(fn.stack(MAX_OPERANDS * WORD))

    def address(self, operand: Operand) -> Value:
        return self.addresses[operand].value

    def number(self, operand: Operand) -> Value:
        """The position of an operand that only counts."""
        return self._offsets[operand].value

    @contextmanager
    def each(self) -> Iterator[None]:
        """Loop over the items of the task."""
        fn, job = self.fn, self.job
        first = self._task * job.items_per_task
        end = (first + job.items_per_task).at_most(job.items)
        with fn.loop(end, start=first) as item:
            self._ends_task = item + 1 == end
            with fn.branch(item == first) as (starting, going_on):
                with starting:
                    self._locate(item)
                with going_on:
                    self._advance()
            self._find_addresses()
            yield

    def upcoming(self) -> Value:
        """Where this thread will start in a later step's weights. Null until its last item."""
        fn, job, call = self.fn, self.job, self.invocation
        start = fn.variable(fn.constant(pointer, 0))
        with fn.when(self._ends_task & (call.upcoming_blocks.count > 0)):
            done = self._task + 1
            seat = (done * job.threads - 1) // job.tasks
            with fn.when(done == job.tasks * (seat + 1) // job.threads):
                start.value = call.upcoming + call.upcoming_share(seat, job.threads)
        return start.value

    def _locate(self, item: Value) -> None:
        fn, job = self.fn, self.job
        with fn.loop(job.operands) as operand:
            self._offsets[operand].value = self._origin(operand).offset
        rest = fn.variable(item)
        with fn.loop(job.rank) as number:
            length = self._axis(number).value
            index = self._indices[number].value = rest.value % length
            rest.value //= length
            self._move(number, index)

    def _advance(self) -> None:
        """Step to the next item like an odometer, which needs no division."""
        fn, number = self.fn, self.fn.variable(0)
        carries = fn.variable(fn.constant(boolean, 1))
        with fn.repeat(lambda: carries.value):
            index = self._indices[number.value].value
            carries.value = index + 1 == self._axis(number.value).value
            distance = carries.value.select(-index, 1)
            self._indices[number.value].value = index + distance
            self._move(number.value, distance)
            number.value += 1

    def _move(self, number: Value, distance: Value) -> None:
        axis = self._axis(number)
        with self.fn.loop(self.job.operands) as operand:
            self._offsets[operand].value += distance * axis[operand + 1].value

    def _find_addresses(self) -> None:
        with self.fn.loop(self.job.operands) as operand:
            slot = self._origin(operand).slot
            base = (slot == SCRATCH_SLOT).select(self.scratch, self.invocation.arrays[slot].value)
            self.addresses[operand].value = base + self._offsets[operand].value

    def _origin(self, operand: Value) -> Origin:
        return Origin(self.job.address + self.job.origins)[operand]

    def _axis(self, number: Value) -> Integer:
        """An axis's length, and then each operand's stride. The innermost axis is the first."""
        return Integer(self.job.address + self.job.axes)[number * (self.job.operands + 1)]
