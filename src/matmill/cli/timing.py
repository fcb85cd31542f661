"""Timing, for the commands that compare matmill with NumPy."""

import statistics
import time
from collections.abc import Callable, Sequence

from matmill.cpu.runtime.threads import get_num_threads
from matmill.targets import host, selection

# The spinning workers of whoever ran last would slow the next contestant.
_PAUSE = 0.12
_SAMPLE = 0.05


def race(contestants: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """Each contestant's median seconds for a call. They take turns."""
    samples = [[_sample(run) for run in contestants] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def _sample(run: Callable[[], object]) -> float:
    time.sleep(_PAUSE)
    times: list[float] = []
    deadline = time.perf_counter() + _SAMPLE
    while (start := time.perf_counter()) < deadline or not times:
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def machine() -> str:
    return f"{host.name()}, {selection.current().name}, {get_num_threads()} thread(s)"
