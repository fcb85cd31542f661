"""The item of a job that a driver is working on."""

from collections.abc import Iterator
from contextlib import contextmanager

from matmill.cpu.runtime.job import (
    JOB_SLOT,
    MAX_OPERANDS,
    SCRATCH_SLOT,
    Address,
    Integer,
    Invocation,
    Job,
    Origin,
)
from matmill.jit.function import Function
from matmill.jit.records import WORD
from matmill.jit.types import boolean
from matmill.jit.values import Operand, Value

#: Each axis of a grid has two items or more, and their number fits in a word.
_MOST_AXES = 64


class Item:
    """The current item of a task, inside a function with the signature `WORK`."""

    def __init__(self, fn: Function) -> None:
        invocation, self._task, self.scratch, self.fresh = fn.arguments
        self.fn = fn
        self.invocation = Invocation(invocation)
        self.job = Job(self.invocation.arrays[JOB_SLOT].value)
        self.details = self.job.address + self.job.details
        self._offsets = Integer(fn.stack(MAX_OPERANDS * WORD))
        self._indices = Integer(fn.stack(_MOST_AXES * WORD))
        self.addresses = Address(fn.stack(MAX_OPERANDS * WORD))

    def address(self, operand: Operand) -> Value:
        return self.addresses[operand].value

    def number(self, operand: Operand) -> Value:
        """The position of an operand that only counts."""
        return self._offsets[operand].value

    @contextmanager
    def each(self) -> Iterator[None]:
        """Loop over the items of the task."""
        fn, job = self.fn, self.job
        first = self._task * job.items_per_task
        with fn.loop((first + job.items_per_task).at_most(job.items), start=first) as item:
            with fn.branch(item == first) as (starting, going_on):
                with starting:
                    self._locate(item)
                with going_on:
                    self._advance()
            self._find_addresses()
            yield

    def _locate(self, item: Value) -> None:
        fn, job = self.fn, self.job
        with fn.loop(job.operands) as operand:
            self._offsets[operand].value = self._origin(operand).offset
        rest = fn.variable(item)
        with fn.loop(job.rank) as number:
            length = self._axis(number).value
            index = self._indices[number].value = rest.value % length
            rest.value //= length
            self._move(number, index)

    def _advance(self) -> None:
        """As an odometer does, which takes no division and seldom more than one axis."""
        fn, number = self.fn, self.fn.variable(0)
        carries = fn.variable(fn.constant(boolean, 1))
        with fn.repeat(lambda: carries.value):
            index = self._indices[number.value].value
            carries.value = index + 1 == self._axis(number.value).value
            distance = carries.value.select(-index, 1)
            self._indices[number.value].value = index + distance
            self._move(number.value, distance)
            number.value += 1

    def _move(self, number: Value, distance: Value) -> None:
        axis = self._axis(number)
        with self.fn.loop(self.job.operands) as operand:
            self._offsets[operand].value += distance * axis[operand + 1].value

    def _find_addresses(self) -> None:
        with self.fn.loop(self.job.operands) as operand:
            slot = self._origin(operand).slot
            base = (slot == SCRATCH_SLOT).select(self.scratch, self.invocation.arrays[slot].value)
            self.addresses[operand].value = base + self._offsets[operand].value

    def _origin(self, operand: Value) -> Origin:
        return Origin(self.job.address + self.job.origins)[operand]

    def _axis(self, number: Value) -> Integer:
        """Its length, and then each operand's stride. The innermost axis is the first."""
        return Integer(self.job.address + self.job.axes)[number * (self.job.operands + 1)]
