"""The threads of NumPy's OpenBLAS, which spin for a tenth of a second after each of its calls.

Our workers would have to fight them for the cores, so while they spin, they do our jobs instead.
OpenBLAS does not say whether they do. Linux does: the clock of a running thread advances.
"""

import ctypes
import importlib
import mmap
import os
import sys
import threading
from collections.abc import Collection
from functools import cache
from typing import Any

import numpy as np

from matmill.cpu.runtime.cpython import function_address
from matmill.cpu.runtime.job import Integer
from matmill.jit.function import Function, Signature
from matmill.jit.records import WORD, Field, Record
from matmill.jit.types import boolean, i32, i64, pointer
from matmill.jit.values import Operand, Value

_MAGIC_OF_64_BITS = b"\x7fELF\x02\x01"
_HEADER = np.dtype({"names": ["table", "count"], "formats": ["<u8", "<u2"], "offsets": [40, 60]})
_FIELDS: Any = {"type": ("<u4", 4), "start": ("<u8", 24), "size": ("<u8", 32)}
_SECTION = np.dtype(_FIELDS | {"strings": ("<u4", 40), "entry_size": ("<u8", 56)})
_SYMBOL = np.dtype([("name", "<u4"), ("kind", "<u4"), ("value", "<u8"), ("size", "<u8")])
_SYMBOL_TABLE = 2
_THREADS = "/proc/self/task"
#: A fork ends them, and OpenBLAS starts new ones later. So many calls pass between two searches.
_BETWEEN_SEARCHES = 64
#: Our own jobs would keep them spinning for ever, and each costs microseconds more there. So at the
#: end of each period of their time they get none, for long enough to fall asleep. In nanoseconds.
_PERIOD, _REST = 4_000_000_000, 150_000_000
#: If it takes so many nanoseconds to get them, they are at work for another caller. They are then
#: left alone for many times as long.
_KEPT_WAITING, _SHUNNING = 1_000_000, 100
_MONOTONIC = 1
#: From NumPy 2.5.5 on, its OpenBLAS exports only functions such as this. Its public callback would
#: not do for us: that moves all of NumPy's own work to other threads.
_PUBLIC = "scipy_openblas_get_num_threads64_"


class _Origin(ctypes.Structure):
    """What `dladdr` tells."""

    _fields_ = (("path", ctypes.c_char_p), ("base", ctypes.c_size_t), ("rest", ctypes.c_void_p * 2))


def hidden_symbols(library: ctypes.CDLL, exported: str, names: Collection[str]) -> dict[str, int]:
    """The addresses of those names that the file with the function `exported` has just once."""
    address, origin = function_address(exported, library), _Origin()
    if not library.dladdr(ctypes.c_void_p(address), ctypes.byref(origin)):
        return {}
    try:
        with open(origin.path, "rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        found = _values(content, {exported, *names})
    except (OSError, ValueError):
        return {}
    is_the_loaded_file = found.pop(exported, None) == address - origin.base
    return {name: origin.base + value for name, value in found.items() if is_the_loaded_file}


def _values(content: mmap.mmap, names: Collection[str]) -> dict[str, int]:
    if content[: len(_MAGIC_OF_64_BITS)] != _MAGIC_OF_64_BITS:
        return {}
    table, count = np.frombuffer(content, _HEADER, 1).item()
    sections, found = np.frombuffer(content, _SECTION, count, table).tolist(), {}
    for _, start, size, strings, _ in (x for x in sections if x[0] == _SYMBOL_TABLE):
        symbols = np.frombuffer(content, _SYMBOL, size // _SYMBOL.itemsize, start)
        _, first, length, *_ = sections[strings]
        for name in names:
            text, places, at = name.encode() + b"\0", [], first - 1
            while (at := content.find(text, at + 1, first + length)) >= 0:
                places.append(at - first)  # A name may also be the end of a longer one.
            values = {int(x) for at in places for x in symbols["value"][symbols["name"] == at]}
            if len(values) == 1:
                found[name] = values.pop()
    return found


class Blas(Record):
    """What the pool knows of NumPy's OpenBLAS. It is all zero unless that has its own threads."""

    gotoblas_pthread = Field(pointer)
    #: They point to its limit on threads, and to whether it has started them.
    blas_cpu_number = Field(pointer)
    blas_server_avail = Field(pointer)
    pthread_self = Field(pointer)
    pthread_getcpuclockid = Field(pointer)
    clock_gettime = Field(pointer)
    #: That of its first thread, and the nanoseconds that it showed last.
    clock = Field()
    seen = Field()
    #: Whether that may be another library's thread.
    is_guess = Field()
    #: The thread that has called `run`, and when.
    caller = Field()
    asked_at = Field()
    shunned_until = Field()
    #: How many more calls may find the clock gone, until it is time to search for it.
    patience = Field()
    #: Held while its threads work for us, and during a fork, which would hang then.
    lock = Field(pointer)

    def is_to_be_used(self, fn: Function, threads: Value) -> Value:
        """Whether it spins, and may use so many threads. A race of callers only costs time."""
        spins = fn.variable(fn.constant(boolean, 0))
        with fn.when(self.clock != 0), fn.when(self.blas_cpu_number.load(i32) >= threads.cast(i32)):
            before, self.seen = self.seen, self._nanoseconds(fn, self.clock)
            with fn.when(self.seen != before):
                before, self.seen = self.seen, self._nanoseconds(fn, self.clock)
                spins.value = (self.seen > before) & (self.seen % _PERIOD < _PERIOD - _REST)
            with fn.when(self.seen == 0):
                self.clock = 0
        return spins.value

    def is_search_due(self, fn: Function) -> Value:
        is_due = fn.variable(fn.constant(boolean, 0))
        with (
            fn.when((self.gotoblas_pthread != 0) & (self.clock == 0)),
            fn.when((self.blas_cpu_number.load(i32) > 1) & (self.blas_server_avail.load(i32) != 0)),
        ):
            is_due.value = self.patience <= 0
            self.patience = is_due.value.select(_BETWEEN_SEARCHES, self.patience - 1)
        return is_due.value

    def is_shunned(self, fn: Function) -> Value:
        return self._nanoseconds(fn, _MONOTONIC) < self.shunned_until

    def run(self, fn: Function, threads: Value, function: Value, argument: Value) -> None:
        """Call `function(argument)` on so many threads, this one included, and wait for them."""
        signature = Signature((i32, pointer, pointer, i32), i32)
        self.caller = fn.call(self.pthread_self, Signature((), i64))
        self.asked_at = self._nanoseconds(fn, _MONOTONIC)
        fn.call(self.gotoblas_pthread, signature, threads.cast(i32), function, argument, 0)

    def greet(self, fn: Function) -> None:
        """What each thread of `run` does first."""
        me = fn.call(self.pthread_self, Signature((), i64))
        with fn.when(me == self.caller):
            now = self._nanoseconds(fn, _MONOTONIC)
            with fn.when(now - self.asked_at > _KEPT_WAITING):
                self.shunned_until = now + _SHUNNING * (now - self.asked_at)
        with fn.when((me != self.caller) & (self.is_guess != 0)):
            clock = fn.stack(i32.size)
            fn.call(self.pthread_getcpuclockid, Signature((i64, pointer), i32), me, clock)
            self.clock, self.is_guess = clock.load(i32).cast(i64), 0

    def _nanoseconds(self, fn: Function, clock: Operand) -> Value:
        """Zero, if there is no such clock."""
        time, number = Integer(fn.stack(2 * WORD)), fn.coerce(clock, i64).cast(i32)
        time[0].value = time[1].value = 0
        fn.call(self.clock_gettime, Signature((i32, pointer), i32), number, time.address)
        return time[0].value * 1_000_000_000 + time[1].value


@cache
def blas_symbols() -> dict[str, int]:
    """The members of a `Blas` that never change."""
    if sys.platform != "linux" or not os.path.isdir(_THREADS):
        return {}
    library = ctypes.CDLL(importlib.import_module("numpy.linalg._umath_linalg").__file__)
    names = [x for x in vars(Blas) if x.startswith(("gotoblas_", "blas_", "pthread_", "clock_"))]
    found = {name: function_address(name, library) for name in names if hasattr(library, name)}
    if (missing := set(names) - found.keys()) and hasattr(library, _PUBLIC):
        found |= hidden_symbols(library, _PUBLIC, missing)
    return found if len(found) == len(names) else {}


def likely_clock() -> int:
    """The clock of OpenBLAS's first thread, or zero. Asking the threads would wake them.

    They start as NumPy is imported, so the oldest thread that is not Python's is taken for it.
    """
    known = {os.getpid(), *(thread.native_id for thread in threading.enumerate())}
    tasks = map(int, os.listdir(_THREADS) if blas_symbols() else ())
    # This is how Linux names the clock of a thread's time on a core.
    return next((~task << 3 | 6 for task in tasks if task not in known), 0)
