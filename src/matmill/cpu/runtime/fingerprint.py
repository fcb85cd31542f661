"""A generated CPython builtin that describes a call's arrays.

Asking two arrays for their shapes, strides and types costs Python more than a small product does,
and a model has hundreds. This reads NumPy's structures.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from matmill.cpu.runtime.cpython import FASTCALL, NEW_BYTES, builtin, function_address
from matmill.cpu.runtime.job import Address, Integer
from matmill.cpu.runtime.objects import Objects, Wrapper
from matmill.jit.compiler import Kernel
from matmill.jit.function import Function, Signature
from matmill.jit.isa import Isa
from matmill.jit.records import WORD, Field, Record
from matmill.jit.types import boolean, i64, pointer
from matmill.jit.values import Operand, Value

_WRITEABLE = 0x400
#: Marks an array that starts where the argument before it does, as `x.T` and `x` do.
TWIN = 0x800
#: Goes before a wrapper's key. Neither an address nor an array's first word equals it.
_WRAPPED = -1
#: How many words an array has before its lengths and strides, and how many a wrapper has.
ARRAY_WORDS, WRAPPER_WORDS = 3, 2


class Needs(Record):
    """The `self` of a builtin that describes arrays is an array with this in it."""

    ndarray = Field(pointer)
    wrapper = Field(pointer)
    PyBytes_FromStringAndSize = Field(pointer)

    def new_bytes(self, fn: Function, contents: Operand, size: Value) -> Value:
        return fn.call(self.PyBytes_FromStringAndSize, NEW_BYTES, contents, size)


class Fingerprint(NamedTuple):
    """`fingerprint(*objects)` gives bytes that are equal for arrays of the same layout and type.

    It also tells each array that starts where the argument before it does.
    Any other object goes by its address, so whoever keeps a fingerprint must keep those alive too,
    and each `Wrapper`'s key.
    """

    target: Isa
    objects: Objects
    #: Whether it leaves out the strides, and tells only the range of each length.
    by_range: bool = False

    @property
    def signature(self) -> Signature:
        return FASTCALL

    def generate(self, fn: Function) -> Value:
        needs, used = Needs(self.objects.array(fn.arguments[0]).data), fn.variable(0)

        def count(word: Operand) -> None:
            used.value += 1

        def append(word: Operand) -> None:
            Integer(result + self.objects.contents)[used.value].value = word
            used.value += 1

        self._describe(fn, needs, count)
        result = needs.new_bytes(fn, 0, used.value * WORD)
        used.value = 0
        with fn.when(result != 0):
            self._describe(fn, needs, append)
        return result

    def _describe(self, fn: Function, needs: Needs, emit: Callable[[Operand], None]) -> None:
        _, arguments, count = fn.arguments
        objects, last_start = self.objects, fn.variable(fn.constant(pointer, 0))
        with fn.loop(count) as index:
            value = Address(arguments)[index].value
            kind, before = objects.type_of(value), last_start.value
            last_start.value = 0
            with fn.when(kind == needs.ndarray):
                array = objects.array(value)
                last_start.value, twin = array.data, (array.data == before).select(TWIN, 0)
                emit((array.rank | array.flags & _WRITEABLE).cast(i64) | twin)
                emit(objects.dtype(array).identity)
                emit(objects.dtype(array).itemsize)
                with fn.loop(array.rank.cast(i64)) as axis:
                    length = Integer(array.shape)[axis].value
                    if self.by_range:
                        emit(fn.intrinsic("ctlz.i64", i64, length - 1, fn.constant(boolean, 0)))
                    else:
                        emit(length)
                        emit(Integer(array.strides)[axis].value)
            with fn.when(kind == needs.wrapper):
                emit(_WRAPPED)
                emit(objects.wrapper(value).key.as_integer())
            with fn.when((kind != needs.ndarray) & (kind != needs.wrapper)):
                emit(value.as_integer())


def describer(kernel: Kernel, wrapper: type[Wrapper]) -> Callable[..., Any]:
    """The builtin of a `Fingerprint` or of `Overlaps`."""
    new_bytes = function_address("PyBytes_FromStringAndSize")
    needs = Needs.pack(
        ndarray=id(np.ndarray), wrapper=id(wrapper), PyBytes_FromStringAndSize=new_bytes
    )
    return builtin(type(kernel).__name__.lower(), kernel, np.frombuffer(needs, "u1"))
