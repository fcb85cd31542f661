"""Selection by a mask: the values where it is true, or their positions, one after another."""

from typing import NamedTuple

from matmill.cpu.runtime.grid import GridPlan
from matmill.cpu.runtime.job import WORK, Item
from matmill.jit.function import Function, signed
from matmill.jit.records import Field, Record
from matmill.jit.types import Type, i64, u8
from matmill.jit.values import Value
from matmill.jit.vectors import Count, load_vector, store_vector, sweep
from matmill.layout.axes import Axis
from matmill.layout.sizes import largest
from matmill.targets.target import Target

MASK, RESULT, VALUES = range(1, 4)
#: A stretch of the mask without a true is skipped. That is seldom mispredicted for so many.
_STRETCH = 64
_LANES = 8


class SelectionJob(Record):
    length = Field()
    #: Of the result. What does not fit is left out, and what is left over becomes zero.
    room = Field()


class Selection(NamedTuple):
    """All of its arrays are dense vectors."""

    target: Target
    #: None for the positions.
    element: Type | None

    @signed(WORK)
    def generate(self, fn: Function) -> None:
        item = Item(fn)
        job, type = SelectionJob(item.details), (self.element or i64).vector(_LANES)
        length, room, size, done = job.length, job.room, type.scalar.size, fn.variable(0)
        with item.each():
            mask, result = item.address(MASK), item.address(RESULT)
            source = item.address(VALUES if self.element else MASK)

            def select(first: Value, count: Count) -> None:
                keep = load_vector(fn, mask + first, u8.vector(_LANES), count) != 0
                if self.element:
                    values = load_vector(fn, source + first * size, type, count)
                else:
                    values = fn.table(i64, range(_LANES)) + first.splat(_LANES)
                name, end = (
                    f"experimental.vector.compress.{type.suffix}",
                    result + done.value * size,
                )
                kept = fn.intrinsic(name, type, values, keep, values)
                with fn.branch(done.value + _LANES <= room) as (roomy, tight):
                    with roomy:
                        end.store(kept)
                    with tight:
                        store_vector(fn, end, kept, room - done.value)
                done.value = (done.value + keep.bitcast(u8).cast(i64).apply("ctpop")).at_most(room)

            whole = length - length % _STRETCH
            with (
                fn.loop(whole, step=_STRETCH) as start,
                fn.when((mask + start).load(i64.vector(_STRETCH // 8)).reduce("or") != 0),
                fn.loop(start + _STRETCH, start=start, step=_LANES) as first,
            ):
                select(first, None)
            sweep(fn, length, _LANES, select, start=whole)
            with fn.loop(room, start=done.value) as place:
                (result + place * size).store(fn.constant(type.scalar, 0))


def plan_selection(length: int, room: int, element: Type | None, target: Target) -> GridPlan:
    """One item, since each place in the result depends on all of the mask before it."""
    axes = (Axis(1, (0,) * (4 if element else 3)),)
    verb, details = "select by a mask from", SelectionJob.pack(length=length, room=room)
    return GridPlan(Selection(target, element), verb, (length,), axes, details, largest(length), 1)
