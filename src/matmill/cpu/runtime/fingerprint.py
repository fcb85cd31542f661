"""Two generated CPython builtins that describe a call's arrays.

Asking two arrays for their shapes, strides and types costs Python more than a small product does,
and a model has hundreds. These read NumPy's structures.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from matmill.cpu.abi.job import Address, Integer
from matmill.cpu.abi.objects import ArrayFields, Objects, Wrapper
from matmill.cpu.runtime.cpython import FASTCALL, builtin, function_address
from matmill.jit.compiler import BASELINE
from matmill.jit.function import Function, Signature
from matmill.jit.isa import Isa
from matmill.jit.records import WORD, Field, Record
from matmill.jit.types import i64, pointer, u8
from matmill.jit.values import Operand, Value
from matmill.layout.overlap import ELSEWHERE, SAME_START

_WRITEABLE = 0x400
#: Goes before a wrapper's key. Neither an address nor an array's first word equals it.
_WRAPPED = -1


class _Needs(Record):
    """The `self` of both builtins is an array with this in it."""

    ndarray = Field(pointer)
    wrapper = Field(pointer)
    PyBytes_FromStringAndSize = Field(pointer)

    def new_bytes(self, fn: Function, contents: Operand, size: Value) -> Value:
        signature = Signature((pointer, i64), pointer)
        return fn.call(self.PyBytes_FromStringAndSize, signature, contents, size)


class Fingerprint(NamedTuple):
    """`fingerprint(*objects)` gives bytes that are equal for arrays of the same layout and type.

    Any other object goes by its address, so whoever keeps a fingerprint must keep those alive too,
    and each `Wrapper`'s key.
    """

    isa: Isa
    objects: Objects

    @property
    def signature(self) -> Signature:
        return FASTCALL

    def generate(self, fn: Function) -> Value:
        needs, used = _Needs(self.objects.array(fn.arguments[0]).data), fn.variable(0)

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

    def _describe(self, fn: Function, needs: _Needs, emit: Callable[[Operand], None]) -> None:
        _, arguments, count = fn.arguments
        objects = self.objects
        with fn.loop(count) as index:
            value = Address(arguments)[index].value
            kind = objects.type_of(value)
            with fn.when(kind == needs.ndarray):
                array = objects.array(value)
                emit((array.rank | array.flags & _WRITEABLE).cast(i64))
                emit(objects.dtype(array).identity)
                emit(objects.dtype(array).itemsize)
                with fn.loop(array.rank.cast(i64)) as axis:
                    emit(Integer(array.shape)[axis].value)
                    emit(Integer(array.strides)[axis].value)
            with fn.when(kind == needs.wrapper):
                emit(_WRAPPED)
                emit(objects.wrapper(value).key.as_integer())
            with fn.when((kind != needs.ndarray) & (kind != needs.wrapper)):
                emit(value.as_integer())


class _Range(Record):
    """An object's first element, and the bounds of its memory, which are equal if it has none."""

    start = Field()
    low = Field()
    high = Field()


class Overlaps(NamedTuple):
    """`overlaps(scratch, written, *objects)`, where `written` holds some objects' numbers as int64.

    It gives a byte for each object, as `layout.overlap` defines them, or no bytes if all are zero.
    """

    isa: Isa
    objects: Objects

    @property
    def signature(self) -> Signature:
        return FASTCALL

    def generate(self, fn: Function) -> Value:
        objects, arguments, count = self.objects, Address(fn.arguments[1]), fn.arguments[2] - 2
        needs = _Needs(objects.array(fn.arguments[0]).data)
        ranges = _Range(objects.array(arguments[0].value).data)
        written, marks = objects.array(arguments[1].value), ranges[count].address
        with fn.loop(count) as index:
            (marks + index).store(fn.constant(u8, 0))
            ranges[index].low = ranges[index].high = 0
            value = arguments[index + 2].value
            kind = objects.type_of(value)
            with fn.when((kind == needs.ndarray) | (kind == needs.wrapper)):
                self._measure(fn, objects.memory(value, needs.ndarray), ranges[index])

        length = fn.variable(0)
        with fn.loop(Integer(written.shape).value) as which, fn.loop(count) as other:
            one = Integer(written.data)[which].value
            a, b = ranges[one], ranges[other]
            with fn.when((a.low < b.high) & (b.low < a.high) & (one != other)):
                mark = (a.start == b.start).select(SAME_START, ELSEWHERE).cast(u8)
                for place in (marks + one, marks + other):
                    place.store(place.load(u8).at_least(mark))
                length.value = count
        return needs.new_bytes(fn, marks, length.value)

    def _measure(self, fn: Function, array: ArrayFields, bounds: _Range) -> None:
        bounds.start = bounds.low = array.data.as_integer()
        bounds.high = bounds.low + self.objects.dtype(array).itemsize
        items = fn.variable(1)
        with fn.loop(array.rank.cast(i64)) as axis:
            length = Integer(array.shape)[axis].value
            reach = (length - 1) * Integer(array.strides)[axis].value
            bounds.low += reach.at_most(0)
            bounds.high += reach.at_least(0)
            items.value *= length
        with fn.when(items.value == 0):
            bounds.low = bounds.high = 0


@cache
def describer(kind: type[Fingerprint | Overlaps], wrapper: type[Wrapper]) -> Callable[..., Any]:
    """One of the two builtins."""
    new_bytes = function_address("PyBytes_FromStringAndSize")
    needs = _Needs.pack(
        ndarray=id(np.ndarray), wrapper=id(wrapper), PyBytes_FromStringAndSize=new_bytes
    )
    return builtin(kind.__name__.lower(), kind(BASELINE, Objects()), np.frombuffer(needs, "u1"))
