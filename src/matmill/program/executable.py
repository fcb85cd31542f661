"""A compiled program, and one call of it."""

import struct
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from matmill.cpu.gate.plan import GatePlan
from matmill.cpu.runtime.code import LITERALS_OFFSET, assemble
from matmill.cpu.runtime.memory import this_thread
from matmill.cpu.runtime.patches import formulas_for
from matmill.cpu.runtime.pool import runner
from matmill.cpu.transpose.plan import TransposePlan
from matmill.jit.records import pack_words
from matmill.layout.overlap import twin
from matmill.program import results
from matmill.program.drafts import Draft
from matmill.weights.mapped import checking
from matmill.weights.packed import Packed

_BYTE = np.dtype(np.uint8)
#: The plans that run at the speed of memory. Their last array is the one that they write.
_MOVES = (TransposePlan, GatePlan)
#: About what the Python objects for one result or number take.
_READER_BYTES = 400


class Executable:
    """A compiled program. It runs on any arguments that pass its guards."""

    def __init__(self, draft: Draft) -> None:
        buffers, lowered, signature = draft.buffers, draft.lowered, draft.signature
        steps, arena_bytes = lowered.steps()
        #: The sizes that a call needs in Python come after those that kernels read.
        exports = results.Exports(buffers.sizes)
        moved = {x.locations[-1][0] for x in lowered.actions if type(x.planned.plan) in _MOVES}
        makers = dict.fromkeys(moved, results.new_array) | dict.fromkeys(lowered.zeroed, np.zeros)
        self.allocations = [
            results.allocation(x, makers.get(x, np.empty), exports) for x in lowered.results
        ]
        if arena_bytes:
            self.allocations.append((np.empty, exports.add([arena_bytes]), _BYTE))
        self.numbers = [(results.scalar(name, exports), dtype) for name, dtype in buffers.numbers]
        self.readers = results.readers(draft, exports)
        self.written = np.array(draft.written, np.int64) if draft.written else None
        files = {x._file.identity for x in draft.request.arguments if type(x) is Packed and x._file}
        self.execute = checking(files, runner())
        literals = bytes(buffers.literals)
        self.code = assemble(steps, literals + pack_words(exports.sizes), lowered.arena_argument)
        #: It gives the exported sizes of some code.
        layout = f"={LITERALS_OFFSET + len(literals)}x{len(exports.sizes)}q"
        self.sizes_in = struct.Struct(layout).unpack_from
        scope, expected = signature.scope, signature.expected
        self.formulas = formulas_for(scope, expected, self.code, len(literals)) if expected else b""
        objects = len(self.readers) + len(self.numbers)
        self.nbytes = self.code.nbytes + len(self.formulas) + objects * _READER_BYTES


class Call:
    """An executable at one call's sizes."""

    __slots__ = ("code", "executable", "sizes")

    def __init__(self, executable: Executable, code: bytes) -> None:
        self.executable, self.code, self.sizes = executable, code, executable.sizes_in(code)

    def bind(self, arguments: Sequence[Any], numbers: Sequence[Any] = ()) -> list[Any]:
        """All the arrays that the program takes. It raises if a number overflows its type."""
        executable, sizes, bound = self.executable, self.sizes, [*arguments]
        for scalar, dtype in executable.numbers:
            bound.append(np.asarray(scalar(numbers, sizes), dtype))
        for make, shape, dtype in executable.allocations:
            bound.append(make(sizes[shape], dtype))
        return bound

    def run(self, bound: Sequence[Any]) -> list[Any]:
        executable = self.executable
        executable.execute(self.code, this_thread.scratch, *bound)
        readers = executable.readers
        if len(readers) == 1 and type(place := readers[0]) is int:
            return [bound[place]]
        return [bound[x] if isinstance(x, int) else x(bound, self.sizes) for x in readers]


def step_seconds(draft: Draft) -> list[float]:
    """Run each step of a draft with exact sizes once, on copies of the arguments that it writes."""
    executable, request, lowered = Executable(draft), draft.request, draft.lowered
    bound = Call(executable, executable.code.content).bind(request.arguments, request.numbers)
    for number in draft.written:
        bound[number] = twin(bound[number])
    literals, seconds, (steps, arena_bytes) = bytes(draft.buffers.literals), [], lowered.steps()
    if arena_bytes:
        bound[-1].fill(0)  # Or the first steps would pay for its new pages.
    steps = [step._replace(jump=0) for step in steps]
    for code in [assemble([step], literals, lowered.arena_argument) for step in steps]:
        given = (code.content, this_thread.scratch, *bound)
        start = time.perf_counter()
        executable.execute(*given)
        seconds.append(time.perf_counter() - start)
    return seconds
