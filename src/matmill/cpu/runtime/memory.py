"""Aligned buffers, and each thread's scratch."""

import ctypes
import threading
from typing import TypeVar

import numpy as np

from matmill.cpu.runtime.job import SCRATCH_BYTES
from matmill.formats.elements import Array

_ALIGNMENT = 128
_HUGE_PAGE = 2 << 20

T = TypeVar("T")


def aligned_bytes(size: int, alignment: int = _ALIGNMENT) -> Array:
    raw = np.empty(size + alignment, np.uint8)
    start = -raw.ctypes.data % alignment
    return raw[start : start + size]


def new_scratch() -> Array:
    # On huge pages, which NumPy asks for, a block that should fit the L2 cache really does.
    return aligned_bytes(SCRATCH_BYTES, _HUGE_PAGE)


def immortal(value: T) -> T:
    """Keep `value` through the interpreter's shutdown, for generated code that points to it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.scratch = new_scratch()


this_thread = _PerThread()
