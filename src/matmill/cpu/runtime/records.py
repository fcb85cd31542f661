"""A program, as the executor reads it.

The executor is called as `run(program, scratch, *arguments)`. A step runs one job, whose slots it
binds to places in those arguments. So layers that are alike share one job.
"""

from matmill.jit.records import Field, Nested, Record
from matmill.jit.types import pointer

PROGRAM_ARGUMENT, SCRATCH_ARGUMENT, FIRST_ARGUMENT = 0, 1, 2


class ProgramHead(Record):
    """The program's literal numbers follow it, and then the sizes that it reads or exports."""

    #: The offset of the first `StepRecord`, and how many there are.
    first_step = Field()
    steps = Field()
    #: The most threads that a step wants.
    threads = Field()
    releases_gil = Field()
    #: The argument that counts from its first whole cache line.
    arena = Field()


class StepRecord(Record):
    job = Field(pointer)
    #: From the start of the program to a `Binding` for each slot, and how many there are.
    first_binding = Field()
    bindings = Field()
    #: How many `Move`s follow those.
    moves = Field()
    #: A Python function that raises, given the bad index and this limit as the bytes of two words.
    on_error = Field(pointer)
    limit = Field()


class Binding(Record):
    argument = Field()
    offset = Field()


class Move(Record):
    """Moves what a binding gave by so many bytes for each unit of an int64 that is checked."""

    binding = Field()
    stride = Field()
    index = Nested(Binding)
