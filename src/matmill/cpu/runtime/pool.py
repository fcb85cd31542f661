"""The process's one pool of workers, and the builtin that runs programs on it."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from functools import cache

import numpy as np

from matmill.cpu.runtime.blas import Blas, blas_symbols, likely_clock
from matmill.cpu.runtime.cpython import (
    acquire,
    builtin,
    function_address,
    held_lock,
    new_lock,
    release,
)
from matmill.cpu.runtime.executor import BlasGuest, Executor, Pool
from matmill.cpu.runtime.memory import aligned_bytes, immortal, new_scratch
from matmill.cpu.runtime.objects import Objects
from matmill.cpu.runtime.records import ProgramHead
from matmill.cpu.runtime.team import MAX_THREADS, Guest, Seat, Team, Worker
from matmill.jit.compiler import BASELINE, address_of
from matmill.jit.records import WORD

#: The last to be set is the one by which the executor knows that all are.
_OPENMP = ("omp_get_max_threads", "GOMP_parallel_end", "GOMP_parallel_start")
_first_process = os.getpid()


class _Workers:
    """The Python side of `Pool`. Workers are daemon threads that never leave generated code."""

    def __init__(self) -> None:
        self.memory = immortal(aligned_bytes(Pool.size + MAX_THREADS * Seat.size))
        self._hire = immortal(self.hire)
        self.reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=lambda: acquire(self._blas_lock),
                after_in_parent=lambda: release(self._blas_lock),
                after_in_child=self.reset,
            )

    def reset(self) -> None:
        """Begin with no workers, as a forked child does."""
        self._hiring = threading.RLock()
        self._threads, self._blas_lock = 1, new_lock()
        self.memory[:] = 0
        functions = {name: function_address(name) for name in vars(Pool) if name.startswith("Py")}
        pool = Pool.pack(
            threads=1,
            hire=id(self._hire),
            none=id(None),
            ndarray=id(np.ndarray),
            blas=Blas.pack(lock=self._blas_lock, **blas_symbols()),
            team=Team.pack(
                PyThread_release_lock=function_address("PyThread_release_lock"),
                make_way=_make_way(),
                bed=held_lock(),
            ),
            **functions,
        )
        self._write(0, pool)

    def hire(self, program: bytes) -> None:
        """Start the workers that `program` wants, or as many as the system allows."""
        wanted = memoryview(program).cast("q")[ProgramHead.offset_of("threads") // WORD]
        serve = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(address_of(Worker(BASELINE)))
        team = self.memory.ctypes.data + Pool.offset_of("team")
        with self._hiring:
            self.set("guest", address_of(Guest(BASELINE)))
            self.set("blas_guest", address_of(BlasGuest(BASELINE)))
            for member, value in (("is_guess", 1), ("clock", likely_clock())):
                self._set_word(Pool.offset_of("blas") + Blas.offset_of(member), value)
            while self._threads < wanted:
                number, scratch = self._threads, immortal(new_scratch())
                seat = Seat.pack(
                    lock=held_lock(), guest_scratch=immortal(new_scratch()).ctypes.data
                )
                self._write(Pool.size + number * Seat.size, seat)
                # Counted first: if Ctrl-C lands in `start`, the seat must not be given out twice.
                self._threads += 1
                self.set("threads", self._threads)
                arguments = (
                    team,
                    number,
                    scratch.ctypes.data,
                    function_address("PyThread_acquire_lock"),
                )
                thread = threading.Thread(
                    target=serve, args=arguments, name=f"matmill-{number}", daemon=True
                )
                try:
                    thread.start()
                except RuntimeError:
                    return  # The others will steal an empty seat's tasks.

    def set(self, member: str, value: int) -> None:
        self._set_word(Pool.offset_of(member), value)

    def _set_word(self, offset: int, value: int) -> None:
        self.memory[offset:][:8].view(np.int64)[0] = value

    def _write(self, offset: int, content: bytes) -> None:
        self.memory[offset : offset + len(content)] = np.frombuffer(content, np.uint8)


def _make_way() -> int:
    if sys.platform == "win32":
        return function_address("SwitchToThread", ctypes.windll.kernel32)
    return function_address("sched_yield", ctypes.CDLL(None))


@cache
def _workers() -> _Workers:
    return _Workers()


@cache
def runner() -> Callable[..., None]:
    """The builtin `run(program, scratch, *arguments)`."""
    return builtin("run", Executor(BASELINE, Objects()), _workers().memory)


@cache
def share_openmp(library: str) -> None:
    """From now on, borrow the threads of the OpenMP runtime that a loaded `library` links to.

    Two pools that both spin would take each other's cores. Nothing changes if there is no such
    runtime, or in a forked child, where it would hang.
    """
    loaded = ctypes.CDLL(library)
    if os.getpid() == _first_process and all(hasattr(loaded, name) for name in _OPENMP):
        for name in _OPENMP:
            _workers().set(name, function_address(name, loaded))
