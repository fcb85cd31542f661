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


def function_address(name: str, library: ctypes.CDLL = ctypes.pythonapi) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def held_lock() -> int:
    lock: int = ctypes.PYFUNCTYPE(ctypes.c_void_p)(function_address("PyThread_allocate_lock"))()
    acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
    acquire(function_address("PyThread_acquire_lock"))(lock, 1)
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
