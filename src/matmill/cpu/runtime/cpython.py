"""What generated code needs of CPython, and generated code as a builtin function."""

import ctypes
from collections.abc import Callable
from typing import Any

from matmill.cpu.runtime.memory import immortal
from matmill.formats.elements import Array
from matmill.jit.compiler import Kernel, address_of
from matmill.jit.function import Signature
from matmill.jit.types import i64, pointer

_METH_FASTCALL = 0x80
#: builtin(self, arguments, their count)
FASTCALL = Signature((pointer, pointer, i64), pointer)
#: Those of most of CPython's functions that generated code calls.
TAKES_POINTER = Signature((pointer,))
GIVES_POINTER = Signature((), pointer)
NEW_BYTES = Signature((pointer, i64), pointer)
CALL_ONE = Signature((pointer, pointer), pointer)


def function_address(name: str, library: ctypes.CDLL = ctypes.pythonapi) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def new_lock() -> int:
    """One that generated code can take too."""
    lock: int = ctypes.PYFUNCTYPE(ctypes.c_void_p)(function_address("PyThread_allocate_lock"))()
    return lock


def acquire(lock: int) -> None:
    """Other threads run while it waits."""
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
    prototype(function_address("PyThread_acquire_lock"))(lock, 1)


def release(lock: int) -> None:
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(function_address("PyThread_release_lock"))(lock)


def held_lock() -> int:
    acquire(lock := new_lock())
    return lock


def builtin(name: str, kernel: Kernel, own: Array) -> Callable[..., Any]:
    """A function whose `self` is `own`. It costs a fiftieth of a call through ctypes."""
    text = immortal(ctypes.create_string_buffer(name.encode()))
    members = (ctypes.addressof(text), address_of(kernel), _METH_FASTCALL, None)
    definition = immortal((ctypes.c_void_p * 4)(*members))
    create = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    function: Callable[..., Any] = create(function_address("PyCFunction_NewEx"))(
        definition, own, None
    )
    return function
