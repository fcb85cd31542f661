"""Timing and checking, for the commands that compare matmill with NumPy."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from matmill.formats.elements import Array
from matmill.runtime.threads import get_num_threads
from matmill.targets import host, selection

T = TypeVar("T")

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


def relative_error(result: Array, exact: Array) -> float:
    """The size of the error beside the size of the exact result, both as root mean squares."""
    return float(np.linalg.norm(result.astype(np.float64) - exact) / (np.linalg.norm(exact) or 1))


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def with_progress(console: Console, items: Sequence[T], description: str) -> Iterable[T]:
    # No refreshing thread: it would take a core from the contestants.
    return track(items, description, auto_refresh=False, console=console, transient=True)


def results_table(labels: Sequence[str], figures: Sequence[str]) -> Table:
    title = f"{host.name()}, {selection.current().name}, {get_num_threads()} thread(s)"
    table = Table(title=title, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for label in labels:
        table.add_column(label, overflow="fold")
    for figure in figures:
        table.add_column(figure, justify="right", no_wrap=True)
    return table
