"""A job, as the thread pool and every driver see it.

A job is a grid of *items*, such as (batch, block of rows, block of columns). A task is a run of
consecutive items. Each item has a *position* in every operand, found from the operand's stride
along each axis of the grid. An operand is usually an array, and its position an address; one that
belongs to no array serves to count, say, an item's first row.
"""

from matmill.jit.function import Signature
from matmill.jit.records import Field, Nested, Record
from matmill.jit.types import i64, pointer

MAX_OPERANDS = 128
#: All the working memory that one thread ever has. Only the pages that it touches are backed.
SCRATCH_BYTES = 12 << 20
#: Some 50 ms, in cycles: how long Ctrl-C may have to wait.
BETWEEN_SIGNALS = 150_000_000

# The arrays of a job are known by their slots. These come before those that a step binds.
JOB_SLOT, SCRATCH_SLOT, FIRST_SLOT = 0, 1, 2

#: work(invocation, task, scratch, fresh). `fresh` says that the scratch holds nothing of this job.
WORK = Signature((pointer, i64, pointer, i64))


class Address(Record):
    value = Field(pointer)


class Integer(Record):
    value = Field()


class Invocation(Record):
    """What differs between two runs of one job."""

    #: Set by a job that finds an index out of range, with that index. It stops the program.
    failed = Field()
    culprit = Field()
    arrays = Nested(Address, MAX_OPERANDS)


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
