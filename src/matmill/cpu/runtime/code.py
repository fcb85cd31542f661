"""The bytes that the executor runs: their records, and how steps are assembled into them.

The executor is called as `run(program, scratch, *arguments)`. A step runs one job, whose slots it
binds to places in those arguments. So layers that are alike share one job.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from matmill.cpu.runtime.cpython import Objects
from matmill.cpu.runtime.grid import EncodedJob
from matmill.cpu.runtime.job import FIRST_SLOT, WeightBlocks
from matmill.jit.records import WORD, Field, Nested, Record, pack_words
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
    #: How many steps it skips if its job says so. A loop's is negative.
    jump = Field()
    #: From the start of the program to the `Binding` of the next weights that a later step reads.
    upcoming = Field()
    upcoming_blocks = Nested(WeightBlocks)


class Binding(Record):
    #: Or else ~n, for the nth of the addresses that the first argument lists.
    argument = Field()
    offset = Field()


class Move(Record):
    """Moves what a binding gave by so many bytes for each unit of an int64 that is checked."""

    binding = Field()
    stride = Field()
    index = Nested(Binding)


#: In cycles. Letting go of the GIL and taking it again costs about a fiftieth of this.
_WORTH_THE_GIL = 12_000
_CYCLES_PER_STEP = 100
#: Where a program's literal numbers lie in its own bytes.
LITERALS_OFFSET = ProgramHead.size
_NO_ARENA = -1


class ErrorCallback(NamedTuple):
    """How a job that checks indices reports a bad one."""

    function: Callable[[bytes], object] | None = None
    limit: int = 0


class Step(NamedTuple):
    job: EncodedJob
    #: For each of the job's slots, an argument's number and then an offset into it.
    bindings: Sequence[int]
    on_error: ErrorCallback = ErrorCallback()
    #: The words of each `Move`.
    moves: Sequence[tuple[int, int, int, int]] = ()
    jump: int = 0


class Code(NamedTuple):
    content: bytes
    #: The jobs and callbacks to which it points. It runs only while they are alive.
    held: tuple[object, ...]
    #: The words that point to its own copies of symbolic jobs, and count from its start.
    relative: list[int]

    @property
    def nbytes(self) -> int:
        return sum(len(x) for x in (self.content, *self.held) if type(x) is bytes)


def assemble(steps: Sequence[Step], data: bytes = b"", arena: int = _NO_ARENA) -> Code:
    """`data` goes to `LITERALS_OFFSET`."""
    first_step = LITERALS_OFFSET + len(data)
    end = first_step + len(steps) * StepRecord.size
    own_jobs: dict[bytes, int] = {}
    for job, *_ in steps:
        if job.is_symbolic and job.code not in own_jobs:
            own_jobs[job.code], end = end, end + len(job.code)
    records: list[int] = []
    words: list[int] = []
    relative, held, contents = [], list[object](), Objects().contents
    for step, upcoming in zip(steps, _upcoming(steps, end), strict=True):
        job, bindings, on_error, moves, jump = step
        if job.is_symbolic:
            relative.append(first_step // WORD + len(records))
        address = own_jobs[job.code] if job.is_symbolic else id(job.code) + contents
        count = len(bindings) // 2
        # The fields of a `StepRecord`. Packing each by name would take twice as long.
        records += address, end, count, len(moves), id(on_error.function), on_error.limit, jump
        records += upcoming
        words += bindings
        for move in moves:
            words += move
        end += _binding_bytes(step)
        held += on_error.function, None if job.is_symbolic else job.code
    threads = max((step.job.threads for step in steps), default=1)
    cycles = sum(step.job.cycles + _CYCLES_PER_STEP for step in steps)
    is_long = cycles > _WORTH_THE_GIL or any(step.jump < 0 for step in steps)
    needs = {"threads": threads, "releases_gil": is_long or threads > 1}
    head = ProgramHead.pack(first_step=first_step, steps=len(steps), arena=arena, **needs)
    content = b"".join([head, data, pack_words(records), *own_jobs, pack_words(words)])
    return Code(content, tuple({id(x): x for x in held}.values()), relative)


def _binding_bytes(step: Step) -> int:
    return len(step.bindings) * WORD + len(step.moves) * Move.size


def _upcoming(steps: Sequence[Step], first_binding: int) -> list[tuple[int, int, int]]:
    """For each step, the fields of its record that tell which weights come after it."""
    fields: list[tuple[int, int, int]] = []
    for number, step in enumerate(steps):
        if step.job.weights and not step.moves:
            slot, blocks, stride = step.job.weights
            binding = first_binding + (slot - FIRST_SLOT) * Binding.size
            fields += [(binding, blocks, stride)] * (number - len(fields))
        first_binding += _binding_bytes(step)
    return fields + [(0, 0, 0)] * (len(steps) - len(fields))
