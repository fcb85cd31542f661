"""How many threads a call may use."""

import operator
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import threadpoolctl

from matmill.cpu.runtime.team import MAX_THREADS
from matmill.targets import host

local_limit: ContextVar[int] = ContextVar("matmill_num_threads", default=0)
_global = 0


def get_num_threads() -> int:
    """The most threads that a call made here will use."""
    return local_limit.get() or _global or _set_default()


def set_num_threads(n: int) -> None:
    """Limit the threads of every call in this process, outside `num_threads` blocks."""
    global _global
    _global = _checked("set_num_threads: n", operator.index(n))


@contextmanager
def num_threads(n: int) -> Iterator[None]:
    """Limit the threads of the calls in this block. Other contexts are not affected."""
    token = local_limit.set(_checked("num_threads: n", operator.index(n)))
    try:
        yield
    finally:
        local_limit.reset(token)


def _set_default() -> int:
    global _global
    if chosen := os.environ.get("MATMILL_NUM_THREADS", "").strip():
        _global = _checked("MATMILL_NUM_THREADS", int(chosen) if chosen.isdecimal() else chosen)
    else:
        # OpenMP's variable lists a number for each level of nesting. It is not ours to refuse.
        openmp = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        limit = int(openmp) if openmp.isdecimal() else 0
        _global = min(host.cores(), limit or MAX_THREADS, MAX_THREADS)
    return _global


def _checked(name: str, n: int | str) -> int:
    if isinstance(n, str) or not 1 <= n <= MAX_THREADS:
        raise ValueError(f"{name} is {n!r}, but must be a whole number from 1 to {MAX_THREADS}")
    return n


class _Controller(threadpoolctl.LibController):  # type: ignore[misc]
    """threadpoolctl knows pools by their shared libraries. The nearest that we have is LLVM's."""

    user_api = internal_api = "matmill"
    filename_prefixes = ("libllvmlite", "llvmlite")

    def get_num_threads(self) -> int:
        return _global or _set_default()

    def set_num_threads(self, num_threads: int) -> None:
        set_num_threads(min(max(num_threads, 1), MAX_THREADS))

    def get_version(self) -> str:
        return str(sys.modules["matmill"].__version__)


threadpoolctl.register(_Controller)
