"""What the commands share: timing, progress and tables."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from matmill.cpu.runtime.threads import get_num_threads
from matmill.formats.elements import Array, is_real
from matmill.targets import host, selection

T = TypeVar("T")
# The spinning workers of whoever ran last would slow the next contestant.
PAUSE = 0.12
_SAMPLE = 0.05


def printable(text: str) -> str:
    """`text` with the characters that a terminal would obey spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def is_matrix(tensor: Any) -> bool:
    """Whether a tensor from a file is worth packing."""
    return bool(tensor.ndim == 2 and min(tensor.shape) > 1 and is_real(tensor.dtype))


def relative_error(result: Array, exact: Array) -> float:
    """The size of the error beside the size of the exact result, both as root mean squares."""
    return float(np.linalg.norm(result.astype(np.float64) - exact) / (np.linalg.norm(exact) or 1))


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def with_progress(console: Console, items: Sequence[T], description: str) -> Iterable[T]:
    # No refreshing thread: it would take a core from the contestants.
    return track(items, description, auto_refresh=False, console=console, transient=True)


def table_of(labels: Sequence[str], figures: Sequence[str], title: str | None = None) -> Table:
    table = Table(title=title, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for label in labels:
        table.add_column(label, overflow="fold")
    for figure in figures:
        table.add_column(figure, justify="right", no_wrap=True)
    return table


def race(contestants: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """Each contestant's median seconds for a call. They take turns."""
    samples = [[_sample(run) for run in contestants] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def _sample(run: Callable[[], object]) -> float:
    time.sleep(PAUSE)
    times: list[float] = []
    deadline = time.perf_counter() + _SAMPLE
    while (start := time.perf_counter()) < deadline or not times:
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def machine() -> str:
    return f"{host.name()}, {selection.current().name}, {get_num_threads()} thread(s)"
