"""Shows the progress of work that turns out to be long."""

import sys
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from typing import TypeVar

T = TypeVar("T")
#: In seconds: until anything is shown, and between two lines of a log.
PATIENCE, _BETWEEN_LINES = 2.0, 10.0


def announce(text: str, in_logs: bool = False) -> None:
    """For a long step that has no parts to count. It goes where `shown` would."""
    if sys.stderr and (in_logs or sys.stderr.isatty()):
        print(text, file=sys.stderr, flush=True)


def shown(items: Collection[T], description: str, in_logs: bool = False) -> Iterator[T]:
    """On standard error: as a bar if that is a terminal, and else as lines if `in_logs`."""
    due, bar = time.monotonic() + PATIENCE, None
    with ExitStack() as stack:
        for done, item in enumerate(items):
            if not bar and sys.stderr and time.monotonic() >= due:
                if sys.stderr.isatty():
                    from rich.console import Console
                    from rich.progress import Progress

                    # No refreshing thread: it would take a core from the work.
                    bar = Progress(console=Console(stderr=True), auto_refresh=False, transient=True)
                    task = stack.enter_context(bar).add_task(description, total=len(items))
                elif in_logs:
                    print(f"{description}: {done} of {len(items)}", file=sys.stderr, flush=True)
                    due = time.monotonic() + _BETWEEN_LINES
            if bar:
                bar.update(task, completed=done, refresh=True)
            yield item
