"""The steps that make loops and branches. Each tells the executor whether to take its jump."""

from typing import Literal, NamedTuple, TypeAlias

from matmill.cpu.runtime.grid import GridPlan
from matmill.cpu.runtime.job import FIRST_SLOT, JOB_SLOT, WORK, Integer, Invocation, Job
from matmill.jit.compiler import BASELINE
from matmill.jit.function import Function, signed
from matmill.jit.isa import Isa
from matmill.jit.types import i64, u8
from matmill.layout.axes import Axis

#: The first two keep a counter of turns, and the third reads a boolean.
When: TypeAlias = Literal["if no turn is due", "if a turn is left", "unless", "always", "never"]
#: What a turn takes beyond its jobs' estimates. Signals are looked for by those.
_CYCLES = 200


class JumpTest(NamedTuple):
    target: Isa
    when: When

    @signed(WORK)
    def generate(self, fn: Function) -> None:
        invocation = Invocation(fn.arguments[0])
        job, memory = Job(invocation.arrays[JOB_SLOT].value), invocation.arrays[FIRST_SLOT].value
        turns, counter = Integer(job.address + job.details).value, Integer(memory)
        match self.when:
            case "if no turn is due":
                counter.value, invocation.jumps = 0, (turns == 0).cast(i64)
            case "if a turn is left":
                counter.value += 1
                invocation.jumps = (counter.value < turns).cast(i64)
            case "unless":
                invocation.jumps = (memory.load(u8) == 0).cast(i64)
            case _:
                invocation.jumps = int(self.when == "always")


def plan_jump(when: When, turns: int) -> GridPlan:
    verb = {"never": "start or end a block", "unless": "jump unless a condition holds"}
    what, details = verb.get(when, f"jump {when}"), Integer.pack(value=turns)
    return GridPlan(JumpTest(BASELINE, when), what, (), (Axis(1, (0, 0)),), details, _CYCLES, 1)
