"""The process's one pool of workers, and the builtin that runs programs on it."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from functools import cache

import numpy as np

from matmill.cpu.runtime import cpython
from matmill.cpu.runtime.blas import Blas, blas_symbols, likely_clock
from matmill.cpu.runtime.code import ProgramHead
from matmill.cpu.runtime.cpython import Objects
from matmill.cpu.runtime.executor import BlasGuest, Executor, ThreadPool
from matmill.cpu.runtime.memory import aligned_bytes, immortal, new_scratch
from matmill.cpu.runtime.team import MAX_THREADS, Guest, Seat, Team, Worker
from matmill.jit.compiler import BASELINE, address_of
from matmill.jit.records import WORD
from matmill.lazy import on_fork

#: The last to be set is the one by which the executor knows that all are.
_OPENMP = ("omp_get_max_threads", "GOMP_parallel_end", "GOMP_parallel_start")
_first_process = os.getpid()


class _Workers:
    """The Python side of the pool. Workers are daemon threads that never leave generated code."""

    def __init__(self) -> None:
        self.memory = immortal(aligned_bytes(ThreadPool.size + MAX_THREADS * Seat.size))
        self._hire = immortal(self.hire)
        self.reset()
        on_fork(
            before=lambda: cpython.acquire(self._blas_lock),
            after_in_parent=lambda: cpython.release(self._blas_lock),
            after_in_child=self.reset,
        )

    def reset(self) -> None:
        """Begin with no workers, as a forked child does."""
        self._hiring = threading.RLock()
        self._threads, self._blas_lock = 1, cpython.new_lock()
        self.memory[:] = 0
        functions = {x: cpython.function_address(x) for x in vars(ThreadPool) if x.startswith("Py")}
        pool = ThreadPool.pack(
            threads=1,
            hire=id(self._hire),
            none=id(None),
            ndarray=id(np.ndarray),
            blas=Blas.pack(lock=self._blas_lock, **blas_symbols()),
            team=Team.pack(
                PyThread_release_lock=cpython.function_address("PyThread_release_lock"),
                make_way=_make_way(),
                bed=cpython.held_lock(),
            ),
            **functions,
        )
        self._write(0, pool)

    def hire(self, program: bytes) -> None:
        """Start the workers that `program` wants, or as many as the system allows."""
        wanted = memoryview(program).cast("q")[ProgramHead.offset_of("threads") // WORD]
        serve = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(address_of(Worker(BASELINE)))
        team = self.memory.ctypes.data + ThreadPool.offset_of("team")
        with self._hiring:
            self.set("guest", address_of(Guest(BASELINE)))
            self.set("blas_guest", address_of(BlasGuest(BASELINE)))
            for member, value in (("is_guess", 1), ("clock", likely_clock())):
                self._set_word(ThreadPool.offset_of("blas") + Blas.offset_of(member), value)
            while self._threads < wanted:
                number, scratch = self._threads, immortal(new_scratch())
                guest = immortal(new_scratch())
                seat = Seat.pack(lock=cpython.held_lock(), guest_scratch=guest.ctypes.data)
                self._write(ThreadPool.size + number * Seat.size, seat)
                # Counted first: if Ctrl-C lands in `start`, the seat must not be given out twice.
                self._threads += 1
                self.set("threads", self._threads)
                wait = cpython.function_address("PyThread_acquire_lock")
                arguments = team, number, scratch.ctypes.data, wait
                thread = threading.Thread(None, serve, f"matmill-{number}", arguments, daemon=True)
                try:
                    thread.start()
                except RuntimeError:
                    return  # The others will steal an empty seat's tasks.

    def set(self, member: str, value: int) -> None:
        self._set_word(ThreadPool.offset_of(member), value)

    def _set_word(self, offset: int, value: int) -> None:
        self.memory[offset:][:8].view(np.int64)[0] = value

    def _write(self, offset: int, content: bytes) -> None:
        self.memory[offset : offset + len(content)] = np.frombuffer(content, np.uint8)


def _make_way() -> int:
    if sys.platform == "win32":
        return cpython.function_address("SwitchToThread", ctypes.windll.kernel32)
    return cpython.function_address("sched_yield", ctypes.CDLL(None))


@cache
def _workers() -> _Workers:
    return _Workers()


@cache
def runner() -> Callable[..., None]:
    """The builtin `run(program, scratch, *arguments)`."""
    return cpython.builtin("run", Executor(BASELINE, Objects()), _workers().memory)


def link_pool() -> None:
    """Compile all that `runner` and its workers can need."""
    runner()
    for kernel in (Worker, Guest, BlasGuest):
        address_of(kernel(BASELINE))


@cache
def share_openmp(library: str) -> None:
    """Borrow the threads of the OpenMP runtime that a loaded `library` links to.

    Two pools that both spin would take each other's cores. Nothing changes if there is no such
    runtime, or in a forked child, where it would hang.
    """
    loaded = ctypes.CDLL(library)
    if os.getpid() == _first_process and all(hasattr(loaded, name) for name in _OPENMP):
        for name in _OPENMP:
            _workers().set(name, cpython.function_address(name, loaded))
