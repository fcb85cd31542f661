"""Running a product by a plan of one's own choice, for the tools that judge the planner."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

from matmill.api.matmul import matmul_request
from matmill.compiler.jobs.actions import Machine, this_machine
from matmill.cpu.gemm.plan import Plan
from matmill.cpu.gemm.problem import Problem
from matmill.cpu.runtime.memory import this_thread
from matmill.program import drafts
from matmill.program.drafts import Draft
from matmill.program.executable import Call, Executable
from matmill.program.families import exact_signature


@dataclass(frozen=True, eq=False)
class _Steered(Machine):
    choose: Callable[[Problem], Plan]

    def plan(self, problem: Problem) -> Plan:
        return self.choose(problem)


def drafted(a: Any, b: Any, choose: Callable[[Problem], Plan], **options: Any) -> Draft:
    """`mm.matmul(a, b, **options)`, with the plan that `choose` gives."""
    machine, request = this_machine(), matmul_request(a, b, **options)
    machine = _Steered(machine.target, machine.caches, max(machine.threads, 2), choose)
    with mock.patch.object(drafts, "this_machine", return_value=machine):
        return Draft(request, exact_signature(request.arguments, ()), b"")


def steered(a: Any, b: Any, choose: Callable[[Problem], Plan], **options: Any) -> Call:
    executable = Executable(drafted(a, b, choose, **options))
    return Call(executable, executable.code.content)


def problem_of(a: Any, b: Any, **options: Any) -> Problem:
    seen = []

    def note(problem: Problem) -> Plan:
        seen.append(problem)
        return this_machine().plan(problem)

    drafted(a, b, note, **options)
    return seen[0]


def relative_seconds(calls: Sequence[Call], arguments: Sequence[Any], rounds: int) -> list[float]:
    """Each one's time, without Python's. All write the same result.

    The machine's speed drifts, so each time is taken over the median of its round.
    """
    result = calls[0].bind(arguments)[len(arguments)]
    bound = [call.bind(arguments) for call in calls]
    for each in bound:
        each[len(arguments)] = result

    def seconds(number: int, repeats: int) -> float:
        call, given = calls[number], (calls[number].code, this_thread.scratch, *bound[number])
        start = time.perf_counter()
        for _ in range(repeats):
            call.executable.execute(*given)
        return (time.perf_counter() - start) / repeats

    repeats = [max(1, int(2e-4 / min(seconds(i, 1), seconds(i, 1)))) for i in range(len(calls))]
    shares, medians, order = [[] for _ in calls], [], list(range(len(calls)))
    for _ in range(rounds):
        random.shuffle(order)
        times = {}
        for number in order:
            seconds(number, 1)
            times[number] = seconds(number, repeats[number])
        medians.append(statistics.median(times.values()))
        for number, value in times.items():
            shares[number].append(value / medians[-1])
    return [statistics.median(each) * min(medians) for each in shares]
