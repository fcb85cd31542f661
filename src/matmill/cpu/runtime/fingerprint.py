"""Generated builtins that describe a call's arrays: their layouts, and which of them overlap.

Asking two arrays for their shapes, strides and types costs Python more than a small product does,
and a model has hundreds. This reads NumPy's structures.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from matmill.cpu.runtime import cpython
from matmill.cpu.runtime.cpython import FASTCALL, ArrayFields, Objects, Wrapper
from matmill.cpu.runtime.job import Address, Integer
from matmill.jit.compiler import Kernel
from matmill.jit.function import Function, Variable, signed
from matmill.jit.isa import Isa
from matmill.jit.records import WORD, Field, Record
from matmill.jit.types import boolean, i64, pointer, u8
from matmill.jit.values import Operand, Value
from matmill.layout.overlap import ELSEWHERE, SAME_START

_WRITEABLE = 0x400
#: Marks an array that starts where the argument before it does, as `x.T` and `x` do.
TWIN = 0x800
#: Goes before a wrapper's key. Neither an address nor an array's first word equals it.
_WRAPPED = -1
#: How many words an array has before its lengths and strides, and how many a wrapper has.
ARRAY_WORDS, WRAPPER_WORDS = 3, 2
#: Each takes up to 41 bytes of the scratch.
MOST_ARGUMENTS = 250_000


class Needs(Record):
    """The `self` of a builtin that describes arrays is an array with this in it."""

    ndarray = Field(pointer)
    wrapper = Field(pointer)
    PyBytes_FromStringAndSize = Field(pointer)

    def new_bytes(self, fn: Function, contents: Operand, size: Value) -> Value:
        return fn.call(self.PyBytes_FromStringAndSize, cpython.NEW_BYTES, contents, size)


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

    @signed(cpython.FASTCALL)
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
    new_bytes = cpython.function_address("PyBytes_FromStringAndSize")
    types = {"ndarray": id(np.ndarray), "wrapper": id(wrapper)}
    needs = Needs.pack(PyBytes_FromStringAndSize=new_bytes, **types)
    return cpython.builtin(type(kernel).__name__.lower(), kernel, np.frombuffer(needs, "u1"))


class _Range(Record):
    """An object's first element, and the bounds of its memory, which are equal if it has none."""

    start = Field()
    low = Field()
    high = Field()


class _Written(Record):
    """An object that is stored into, and how far it and all that start before it reach."""

    number = Field()
    reach = Field()


class Overlaps(NamedTuple):
    """`overlaps(scratch, written, *objects)`, where `written` holds some objects' numbers as int64.

    It gives a byte for each object, as `layout.overlap` defines them, or no bytes if all are zero.
    """

    target: Isa
    objects: Objects

    @signed(FASTCALL)
    def generate(self, fn: Function) -> Value:
        objects, arguments, count = self.objects, Address(fn.arguments[1]), fn.arguments[2] - 2
        needs = Needs(objects.array(fn.arguments[0]).data)
        ranges = _Range(objects.array(arguments[0].value).data)
        written, order = objects.array(arguments[1].value), _Written(ranges[count].address)
        stores = Integer(written.shape).value
        marks = order[stores].address
        with fn.loop(count) as index:
            (marks + index).store(fn.constant(u8, 0))
            ranges[index].low = ranges[index].high = 0
            value = arguments[index + 2].value
            kind = objects.type_of(value)
            with fn.when((kind == needs.ndarray) | (kind == needs.wrapper)):
                self._measure(fn, objects.memory(value, needs.ndarray), ranges[index])

        self._sort(fn, order, Integer(written.data), stores, ranges)
        length = fn.variable(0)
        with fn.loop(count) as other:
            b = ranges[other]
            which = self._starting_below(fn, order, stores, ranges, b.high)
            with fn.repeat(lambda: (which.value > 0) & (order[which.value - 1].reach > b.low)):
                which.value -= 1
                one = order[which.value].number
                a = ranges[one]
                with fn.when((b.low < a.high) & (one != other)):
                    mark = (a.start == b.start).select(SAME_START, ELSEWHERE).cast(u8)
                    for place in (marks + one, marks + other):
                        place.store(place.load(u8).at_least(mark))
                    length.value = count
        return needs.new_bytes(fn, marks, length.value)

    def _sort(
        self, fn: Function, order: _Written, numbers: Integer, count: Value, ranges: _Range
    ) -> None:
        """Shell's sort, by where they start."""
        with fn.loop(count) as index:
            order[index].number = numbers[index].value
        gap = fn.variable(count)
        with fn.repeat(lambda: gap.value > 1):
            gap.value = (gap.value + 1) // 3 | 1
            with fn.loop(count, start=gap.value) as index:
                number, place = order[index].number, fn.variable(index)

                def is_out_of_order() -> Value:
                    before = order[(place.value - gap.value).at_least(0)].number
                    return (place.value >= gap.value) & (ranges[before].low > ranges[number].low)

                with fn.repeat(is_out_of_order):
                    order[place.value].number = order[place.value - gap.value].number
                    place.value -= gap.value
                order[place.value].number = number
        reach = fn.variable(0)
        with fn.loop(count) as index:
            reach.value = reach.value.at_least(ranges[order[index].number].high)
            order[index].reach = reach.value

    def _starting_below(
        self, fn: Function, order: _Written, count: Value, ranges: _Range, address: Value
    ) -> Variable:
        """How many do, by bisection."""
        low, high = fn.variable(0), fn.variable(count)
        with fn.repeat(lambda: low.value < high.value):
            middle = (low.value + high.value) // 2
            is_below = ranges[order[middle].number].low < address
            low.value = is_below.select(middle + 1, low.value)
            high.value = is_below.select(high.value, middle)
        return low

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
