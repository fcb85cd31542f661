"""Pauses Python's garbage collector while a program is compiled.

A draft is many objects that die together. Collections on the way would age them, and so bring on a
full one, which takes 0.2 to 0.5 s in a process that has PyTorch.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from matmill.lazy import on_fork

#: The threads that have paused it.
_pausing: set[int] = set()


@contextmanager
def paused() -> Iterator[None]:
    if not gc.isenabled():
        yield
        return
    try:
        _pausing.add(threading.get_ident())
        gc.disable()
        yield
    finally:
        gc.enable()
        _pausing.discard(threading.get_ident())


def _resume() -> None:
    if _pausing:
        gc.enable()
        _pausing.clear()


on_fork(after_in_child=_resume)  # The child lacks the thread that would end the pause.
