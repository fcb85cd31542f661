"""A generated CPython builtin that tells which of a call's arrays meet one that is written."""

from typing import NamedTuple

from matmill.cpu.runtime.cpython import FASTCALL
from matmill.cpu.runtime.fingerprint import Needs
from matmill.cpu.runtime.job import Address, Integer
from matmill.cpu.runtime.objects import ArrayFields, Objects
from matmill.jit.function import Function, Signature, Variable
from matmill.jit.isa import Isa
from matmill.jit.records import Field, Record
from matmill.jit.types import i64, u8
from matmill.jit.values import Value
from matmill.layout.overlap import ELSEWHERE, SAME_START

#: Each takes up to 41 bytes of the scratch.
MOST_ARGUMENTS = 250_000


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

    @property
    def signature(self) -> Signature:
        return FASTCALL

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
            low.value, high.value = (
                is_below.select(middle + 1, low.value),
                is_below.select(high.value, middle),
            )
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
