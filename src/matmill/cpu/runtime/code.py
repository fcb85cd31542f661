"""Jobs in order, as the bytes that the executor runs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from matmill.cpu.runtime.grid import EncodedJob
from matmill.cpu.runtime.records import Binding, Move, ProgramHead, StepRecord
from matmill.jit.records import pack_words

#: In cycles. Letting go of the GIL and taking it again costs about a fiftieth of this.
_WORTH_THE_GIL = 12_000
_CYCLES_PER_STEP = 100
#: Where a program's literal numbers lie in its own bytes.
LITERALS_OFFSET = ProgramHead.size
_NO_ARENA = -1


class Step(NamedTuple):
    job: EncodedJob
    #: For each of the job's slots, an argument's number and then an offset into it.
    bindings: Sequence[int]
    complaint: Callable[[int], NoReturn] | None = None
    #: The words of each `Move`.
    moves: Sequence[tuple[int, int, int, int]] = ()


class Program:
    """`code` points to the jobs and complaints of `steps`, so it runs only while this is alive."""

    __slots__ = ("arena", "code", "literals", "steps")

    def __init__(
        self, steps: Sequence[Step], literals: bytes = b"", arena: int = _NO_ARENA
    ) -> None:
        self.steps, self.literals, self.arena = steps, literals, arena
        first_step = LITERALS_OFFSET + len(literals)
        offset = first_step + len(steps) * StepRecord.size
        records: list[bytes] = []
        words: list[int] = []
        cycles, threads = 0, 1
        for job, bindings, complaint, moves in steps:
            count = len(bindings) // 2
            records.append(
                StepRecord.pack(
                    job=job.address,
                    first_binding=offset,
                    bindings=count,
                    moves=len(moves),
                    complaint=id(complaint),
                )
            )
            words += bindings
            for move in moves:
                words += move
            offset += count * Binding.size + len(moves) * Move.size
            cycles, threads = cycles + job.cycles + _CYCLES_PER_STEP, max(threads, job.threads)
        head = ProgramHead.pack(
            first_step=first_step,
            steps=len(steps),
            threads=threads,
            releases_gil=cycles > _WORTH_THE_GIL or threads > 1,
            arena=arena,
        )
        parts = [head, literals, *records, pack_words(words)]
        self.code = np.frombuffer(b"".join(parts), np.uint8)

    def part(self, start: int, stop: int) -> "Program":
        """Some of the steps, for the same arguments."""
        return Program(self.steps[start:stop], self.literals, self.arena)
