"""A planned problem, ready to run on any arrays of the same shapes, strides and types."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from matmill.cpu.abi.job import FIRST_SLOT
from matmill.cpu.encode.product import encode
from matmill.cpu.runtime.memory import this_thread
from matmill.cpu.runtime.pool import runner
from matmill.cpu.runtime.threads import get_num_threads
from matmill.cpu.schedule.problem import Problem
from matmill.cpu.schedule.product import Plan, plan_product
from matmill.cpu.schedule.tiling import Tiling, encode_tiling
from matmill.formats.elements import Array
from matmill.targets import host, selection

_MOST_REMEMBERED = 4096


def plan_here(problem: Problem) -> Plan:
    """The plan for this machine and the current limit on threads."""
    return plan_product(problem, selection.current(), host.caches(), get_num_threads())


class Launch:
    """`run(job, scratch, *arrays)` computes the problem, given the arrays in their slots' order."""

    __slots__ = ("job", "run")

    def __init__(self, work: Problem | Tiling, arrays: int) -> None:
        if isinstance(work, Tiling):
            self.job, shared_bytes = encode_tiling(work), 0
        else:
            self.job, shared_bytes = encode(plan_here(work), FIRST_SLOT + arrays)
        self.run = run = runner()
        if shared_bytes:
            self.run = lambda *arguments: run(*arguments, np.empty(shared_bytes, np.uint8))

    def __call__(self, *arrays: Array) -> None:
        self.run(self.job, this_thread.scratch, *arrays)


class Memo(dict[Hashable, Any]):
    """Prepared calls by their arguments' descriptions. When it is full, it starts afresh."""

    def remember(self, key: Hashable, value: Any) -> Any:
        if len(self) >= _MOST_REMEMBERED:
            self.clear()
        self[key] = value
        return value


prepared_calls = Memo()
#: Those calls of `matmul` that need no check at all, by their fingerprints.
shortcuts = Memo()


def run_job(job: Array, *arrays: Any) -> None:
    runner()(job, this_thread.scratch, *arrays)
