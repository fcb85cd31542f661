"""The layouts and functions of CPython that generated code uses, and generated builtins."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

from matmill.cpu.runtime.memory import immortal
from matmill.formats.elements import Array
from matmill.jit.compiler import Kernel, address_of
from matmill.jit.function import Signature
from matmill.jit.records import WORD, Field, Record
from matmill.jit.types import i32, i64, pointer
from matmill.jit.values import Value

_METH_FASTCALL = 0x80
#: builtin(self, arguments, their count)
FASTCALL = Signature((pointer, pointer, i64), pointer)
#: Those of most of CPython's functions that generated code calls.
TAKES_POINTER = Signature((pointer,))
GIVES_POINTER = Signature((), pointer)
NEW_BYTES = Signature((pointer, i64), pointer)
CALL_ONE = Signature((pointer, pointer), pointer)


class Wrapper:
    """An object that generated code takes in place of an array. `Packed` is the only kind."""

    __slots__ = ("_bytes", "_key")  # CPython lays them out in this order, after the header.

    _bytes: Array
    #: An interned string that stands for all that a plan depends on.
    _key: str


class WrapperFields(Record):
    bytes = Field(pointer)
    key = Field(pointer)


class ArrayFields(Record):
    """The first fields of an ndarray, in NumPy 2."""

    data = Field(pointer)
    rank = Field(i32)
    shape = Field(pointer)
    strides = Field(pointer)
    base = Field(pointer)
    dtype = Field(pointer)
    flags = Field(i32)


class DTypeFields(Record):
    scalar_type = Field(pointer)
    #: Its kind, code, byte order and number.
    identity = Field()
    flags = Field()
    itemsize = Field()


class Objects(NamedTuple):
    """How this build of CPython lays objects out."""

    #: The size of an object's header, which ends with its type.
    header: int = object.__basicsize__
    #: From a bytes object to its contents.
    contents: int = bytes.__basicsize__ - 1

    def type_of(self, value: Value) -> Value:
        return (value + (self.header - WORD)).load(pointer)

    def array(self, value: Value) -> ArrayFields:
        return ArrayFields(value + self.header)

    def dtype(self, array: ArrayFields) -> DTypeFields:
        return DTypeFields(array.dtype + self.header)

    def wrapper(self, value: Value) -> WrapperFields:
        return WrapperFields(value + self.header)

    def memory(self, value: Value, ndarray: Value) -> ArrayFields:
        """The data address of an ndarray or a `Wrapper`."""
        is_array = self.type_of(value) == ndarray
        return self.array(is_array.select(value, self.wrapper(value).bytes))


def function_address(name: str, library: ctypes.CDLL = ctypes.pythonapi) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def new_lock() -> int:
    """A lock that generated code can take too."""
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
    new_function = create(function_address("PyCFunction_NewEx"))
    function: Callable[..., Any] = new_function(definition, own, None)
    return function
