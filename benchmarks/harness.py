"""Checking and timing the contestants of one case."""

import operator
import os
import statistics
import time
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

import matmill as mm
from matmill.arguments import as_array
from matmill.targets import host
from matmill.targets.target import Dot

OURS = "matmill"
SAMPLE = 0.02

Contestant = Callable[[], Any]


@dataclass
class Case:
    name: str
    contestants: dict[str, Contestant]
    expected: np.ndarray
    #: The largest error allowed, relative to the largest expected value.
    tolerance: float
    #: For the ceiling: the instruction, its multiply-adds, and the bytes that must move.
    dot: Dot | None
    multiply_adds: int
    nbytes: int
    #: Or else plain copies of the same bytes, the fastest of which is the ceiling.
    copies: dict[str, Contestant] = field(default_factory=dict)
    #: From a result to what is compared with `expected`.
    read: Callable[[np.ndarray], np.ndarray] = np.asarray


class SelfTimed(NamedTuple):
    """A contestant that tells its own seconds, since it cannot simply be called again."""

    seconds: Callable[[], float]


def cold_bytes() -> int:
    """A size of weights that no cache here holds, and that ONNX's format still does."""
    return min(max(4 * host.caches().l3, 192 << 20), 768 << 20)


def is_held_to_avx2() -> bool:
    """Whether this is a run of `make bench-avx2`."""
    return "avx2_only" in os.environ.get("LD_PRELOAD", "")


def pause() -> None:
    """Spinning workers slow whoever runs next. Without any, a long pause only lets speeds drift."""
    time.sleep(0.1 if mm.get_num_threads() > 1 else 0.002)


def wrong_results(case: Case) -> dict[str, float]:
    """The contestants whose error is too large, with that error."""
    scale = max(np.abs(case.expected).max(), 1e-30)
    errors = {
        name: np.abs(
            case.read(as_array(run())).astype(np.result_type(float, case.expected)) - case.expected
        ).max()
        / scale
        for name, run in case.contestants.items()
    }
    return {name: error for name, error in errors.items() if not error <= case.tolerance}


def sample(run: Contestant, seconds: float = SAMPLE) -> float:
    """The median seconds of a call, over calls that take `seconds` together."""
    if isinstance(run, SelfTimed):
        return run.seconds()
    start = time.perf_counter()
    run()
    if (first := time.perf_counter() - start) > 1:
        return first
    start = time.perf_counter()
    run()
    batch = max(1, int(2e-4 / (time.perf_counter() - start)))
    times = []
    while len(times) < 3 or sum(times) * batch < seconds:
        start = time.perf_counter()
        for _ in range(batch):
            run()
        times.append((time.perf_counter() - start) / batch)
        if times[-1] > 0.5:
            break
    return statistics.median(times)


def race(
    contestants: dict[str, Contestant],
    rounds: int,
    aside: Container[str] = (),
    repeats: bool = True,
) -> dict[str, float]:
    """Each one's median seconds. One that takes twice as long as a peer runs no more.

    Those that are set `aside` are no peers. Unless the work `repeats`, all run in every round.
    """
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds):
        right = [t for name, t in times.items() if name != OURS and name not in aside]
        best = min(min(t, default=0) for t in right)
        for name, run in contestants.items():
            if name == OURS or not repeats or min(times[name], default=0) <= 2 * best:
                pause()
                times[name].append(sample(run))
    return paired(times)


def paired(times: dict[str, list[float]]) -> dict[str, float]:
    """Medians. The machine's speed drifts, so each time is taken over ours of the same round."""
    ours = times[OURS]
    ratios = {name: statistics.median(map(operator.truediv, t, ours)) for name, t in times.items()}
    return {name: ratio * statistics.median(ours) for name, ratio in ratios.items()}
