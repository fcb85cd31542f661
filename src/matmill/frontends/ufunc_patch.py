"""`patch_numpy`: our loops in the place of those that `np.matmul` has for types with no BLAS."""

import atexit
import ctypes
import importlib
import struct
import sys
import threading
from contextlib import AbstractContextManager, ExitStack
from functools import cache, partial

import numpy as np

from matmill.api.matmul import matmul
from matmill.cpu.runtime.cpython import function_address
from matmill.cpu.runtime.memory import immortal
from matmill.cpu.runtime.ufunc_loop import WORDS, Detour, UfuncLoop
from matmill.formats.elements import DType
from matmill.jit.compiler import BASELINE, address_of
from matmill.layout.overlap import at_address, strides_overlap

#: For NumPy's code of each type, the fewest multiply-adds at which we are faster: in a call, which
#: takes us 20 us, and in each matrix of a stack, which costs 30 ns if it must be widened.
_LEAST = {
    "e": (1 << 13, 8),
    **dict.fromkeys("bBhH", (1 << 16, 128)),
    **dict.fromkeys("iIlLqQ", (1 << 16, 1)),
}
#: The place of `PyUFunc_ReplaceLoopBySignature` in NumPy's table of functions.
_REPLACE_LOOP = 30
_OFFER = struct.Struct(f"={sum(WORDS)}q")

_lock = threading.RLock()
_is_patched = False


def patch_numpy() -> AbstractContextManager[object]:
    """From now on, `a @ b` and `np.matmul` run on matmill for float16 and the integer types.

    It holds for all threads. Types and integer results are NumPy's. As a context manager, it puts
    things back as they were at the end of the block.
    """
    undo = ExitStack()
    undo.callback(_set_patched, _set_patched(True))
    return undo


def unpatch_numpy() -> None:
    """Give NumPy its own loops back."""
    _set_patched(False)


def _set_patched(wanted: bool) -> bool:
    """Gives what it was."""
    global _is_patched
    with _lock:
        was, _is_patched = _is_patched, wanted
        for loop in _loops() if was or wanted else ():
            loop.install() if wanted else loop.remove()
    return was


class _Loop:
    """Our loop for one type. It is never freed, since a thread may be in it when it is removed."""

    def __init__(self, char: str) -> None:
        runtime = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
        functions = {name: function_address(name) for name in vars(Detour) if name.startswith("Py")}
        functions |= {name: function_address(name, runtime) for name in ("fegetenv", "fesetenv")}
        self._handler, (least_work, least_each) = partial(_multiply, np.dtype(char)), _LEAST[char]
        limits = {"least_work": least_work, "least_each": least_each}
        detour = Detour.pack(handler=id(self._handler), true=id(True), **limits, **functions)
        self._detour = ctypes.create_string_buffer(detour)
        self._original = ctypes.c_void_p.from_buffer(self._detour, Detour.offset_of("original"))
        self._types = (ctypes.c_int * 3)(*[np.dtype(char).num] * 3)
        self._address = address_of(UfuncLoop(BASELINE, char))
        ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(self._address)(0, 0, 0, self._detour)

    def install(self) -> None:
        """The first time, NumPy writes its own loop's address into the detour, and then swaps."""
        self._replace(self._address, None if self._original else ctypes.byref(self._original))

    def remove(self) -> None:
        if self._original:
            self._replace(self._original, None)

    def _replace(self, loop: object, old: object) -> None:
        table_type = ctypes.POINTER(ctypes.c_void_p)
        unwrap = ctypes.PYFUNCTYPE(table_type, ctypes.py_object, ctypes.c_void_p)
        capsule = importlib.import_module("numpy._core._multiarray_umath")._UFUNC_API
        table = unwrap(function_address("PyCapsule_GetPointer"))(capsule, None)
        replace = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, *[ctypes.c_void_p] * 3)
        if replace(table[_REPLACE_LOOP])(np.matmul, loop, self._types, old):
            raise RuntimeError(f"patch_numpy: NumPy {np.__version__} lacks a loop that is expected")


@cache
def _loops() -> list[_Loop]:
    atexit.register(unpatch_numpy)  # Our modules are torn down before the last finalizers run.
    return immortal([_Loop(char) for char in _LEAST])


def _multiply(dtype: DType, offer: int) -> bool:
    """Store a stack of products, unless NumPy should."""
    a, b, out, count, m, k, n, *strides = _OFFER.unpack(ctypes.string_at(offer, _OFFER.size))
    a_strides, b_strides, out_strides = ((strides[i], *strides[3 + 2 * i :][:2]) for i in range(3))
    if strides_overlap((count, m, n), out_strides, dtype.itemsize):
        return False
    result = at_address(out, (count, m, n), out_strides, dtype)
    lhs = at_address(a, (count, m, k), a_strides, dtype)
    matmul(lhs, at_address(b, (count, k, n), b_strides, dtype), result)
    # Only NumPy's own loop can tell whether to warn of an overflow, or of an invalid value.
    return dtype.kind != "f" or bool(np.isfinite(result).all())
