"""The kernels that check indices, gather, scatter and interpolate."""

from typing import Literal, NamedTuple

from matmill.cpu.pack.records import PACK, Packing
from matmill.cpu.runtime.job import WORK, Integer, Item
from matmill.expr.functions import function_for
from matmill.formats.elements import arithmetic
from matmill.formats.strided import Strided
from matmill.jit.function import Function, signed
from matmill.jit.isa import Isa
from matmill.jit.records import WORD, Field, Nested, Record
from matmill.jit.types import Type, f64, i64, u8, u64
from matmill.jit.values import Value
from matmill.jit.vectors import Count, load_vector, store_vector, sweep
from matmill.targets.target import Target

#: The grid's operands. The first counts how many indices come before the item's.
FIRST_INDEX, TABLE, INDICES, PICKED, WEIGHTS = range(5)
#: Bytes of the entries to come that are on their way. A short one takes a cache line or two.
_AHEAD, _SHORT_ENTRY = 8192, 128
#: An address, and the step from one item to the next.
_Walk = tuple[Value, Value]


class GatherJob(Record):
    """The `details` of a job. An item is a block of neighbouring indices."""

    indices = Field()
    block = Field()
    #: The length of the axis that is indexed.
    entries = Field()
    #: From one entry of the table to the next.
    entry_stride = Field()
    #: From one index to the next, in each array.
    table_stride = Field()
    index_stride = Field()
    picked_stride = Field()
    #: The items of an entry, and from one to the next on either side.
    run = Field()
    table_step = Field()
    picked_step = Field()
    #: What reads an entry, if the table is prepacked.
    packing = Nested(Packing)

    def in_item(self, item: Item) -> Value:
        return (self.indices - item.number(FIRST_INDEX)).at_most(self.block)


class IndexChecker(NamedTuple):
    """Copies dense indices, counted from the start. Nobody can change the copy while it is used."""

    target: Target
    indices: Strided
    #: Whether a negative index counts from the end.
    wraps: bool

    @signed(WORK)
    def generate(self, fn: Function) -> None:
        item, lanes, size = Item(fn), self.target.lanes(i64), self.indices.element.size
        job = GatherJob(item.details)
        entries, step = job.entries.splat(lanes), job.index_stride
        with item.each():
            given, checked, count = item.address(INDICES), item.address(PICKED), job.in_item(item)
            is_outside = fn.variable(entries < 0)

            def check(first: Value, count: Count) -> None:
                index = self.indices.load(fn, given + first * size, step, lanes, count).cast(i64)
                position = _from_the_start(index, entries) if self.wraps else index
                is_outside.value |= ~_is_within(position, entries)
                store_vector(fn, checked + first * WORD, position, count)

            sweep(fn, count, lanes, check)
            with fn.when(is_outside.value.reduce("or")), fn.loop(count) as number:
                index = self.indices.load(fn, given + number * size, step, 1, None).cast(i64)
                with fn.when(~_is_within(Integer(checked)[number].value, job.entries)):
                    _report(item, index)


def _from_the_start(index: Value, entries: Value) -> Value:
    return index + (index >> 63 & entries)


def _is_within(position: Value, entries: Value) -> Value:
    return position.bitcast(u64) < entries.bitcast(u64)


def _report(item: Item, index: Value) -> None:
    with item.fn.when(item.invocation.failed == 0):
        item.invocation.failed, item.invocation.culprit = 1, index


class GatherKernel(NamedTuple):
    """Copies entries out of a table, or into it, in the order of their indices."""

    target: Target
    #: Of the items, and of the indices. If it checks those, they may count from the end.
    element: Type
    indices: Strided
    needs_checks: bool
    #: How the items of an entry lie, on both sides.
    entry: Literal["single", "dense", "spaced"]
    into_table: bool
    #: The function that combines what is stored with what was there.
    function: str | None = None

    @signed(WORK)
    def generate(self, fn: Function) -> None:
        item = Item(fn)
        job = GatherJob(item.details)
        entries, run, step = job.entries, job.run, job.index_stride
        strides = job.entry_stride, job.table_stride, job.picked_stride
        ahead = run.like(_AHEAD) // (run * self.element.size).at_least(_SHORT_ENTRY) + 1
        with item.each():
            table, indices, picked = map(item.address, (TABLE, INDICES, PICKED))
            last = job.indices - item.number(FIRST_INDEX) - 1

            def index_at(number: Value) -> Value:
                return self.indices.load(fn, indices + number * step, step, 1, None).cast(i64)

            def move(number: Value, position: Value) -> None:
                entry = table + (position * strides[0] + number * strides[1])
                sides = (entry, job.table_step), (picked + number * strides[2], job.picked_step)
                read, written = reversed(sides) if self.into_table else sides
                later = table + index_at((number + ahead).at_most(last)) * strides[0]
                self._copy(fn, read, written, run, later)

            with fn.loop(job.in_item(item)) as number:
                index = index_at(number)
                if not self.needs_checks:
                    move(number, index)
                else:
                    position = _from_the_start(index, entries)
                    with fn.branch(_is_within(position, entries)) as (inside, outside):
                        with inside:
                            move(number, position)
                        with outside:
                            _report(item, index)

    def _copy(
        self, fn: Function, read: _Walk, written: _Walk, run: Value, later_entry: Value
    ) -> None:
        """Copy one run of items."""
        (source, step), (destination, stride), size = read, written, self.element.size

        def move(source: Value, destination: Value, type: Type, count: Count) -> None:
            value = load_vector(fn, source, type, count)
            if self.function:
                old, working = load_vector(fn, destination, type, count), arithmetic(self.element)
                combine = function_for(self.function, working).emit
                value = combine(old.cast(working), value.cast(working)).cast(self.element)
            store_vector(fn, destination, value, count)

        if self.entry == "single":
            move(source, destination, self.element, None)
        elif self.entry == "spaced":
            with fn.loop(run) as number:
                move(source + number * step, destination + number * stride, self.element, None)
        else:
            unit = self.element if self.function else u8
            type = unit.vector(self.target.lanes(unit))

            def move_vector(first: Value, count: Count) -> None:
                offset = first * unit.size
                (later_entry + offset).prefetch()
                move(source + offset, destination + offset, type, count)

            sweep(fn, run * (size // unit.size), type.lanes, move_vector)


class Interpolator(NamedTuple):
    """Sums a few weighted entries of a table. Their checked indices are adjacent words.

    The weights are float64, and lie as the indices do.
    """

    target: Target
    element: Type
    taps: int
    entry: Literal["single", "dense", "spaced"]

    @signed(WORK)
    def generate(self, fn: Function) -> None:
        item, working = Item(fn), arithmetic(self.element)
        job = GatherJob(item.details)
        run, steps = job.run, (job.table_step, job.picked_step)
        strides = job.entry_stride, job.index_stride, job.picked_stride
        access = Strided(self.element, "dense" if self.entry == "dense" else "spaced")
        with item.each():
            table, indices, picked, weights = map(item.address, (TABLE, INDICES, PICKED, WEIGHTS))
            with fn.loop(job.in_item(item)) as number:
                places = [number * strides[1] + tap * WORD for tap in range(self.taps)]
                entries = [table + (indices + x).load(i64) * strides[0] for x in places]
                factors = [(weights + x).load(f64).cast(working) for x in places]
                result = picked + number * strides[2]

                def blend(first: Value, count: Count) -> None:
                    total = fn.constant(working.vector(lanes), -0.0)
                    for entry, factor in zip(entries, factors, strict=True):
                        x = access.load(fn, entry + first * steps[0], steps[0], lanes, count)
                        total = x.cast(working).multiply_add(factor.splat(lanes), total)
                    access.store(fn, result + first * steps[1], steps[1], total, count)

                lanes = self.target.lanes(working) if self.entry == "dense" else 1
                if self.entry == "single":
                    blend(run.like(0), None)
                else:
                    sweep(fn, run, lanes, blend)


class ChannelGather(NamedTuple):
    """Gathers lines of a prepacked matrix, by calling a packing kernel for each index."""

    target: Isa

    @signed(WORK)
    def generate(self, fn: Function) -> None:
        item = Item(fn)
        job = GatherJob(item.details)
        packing = job.packing
        with item.each(), fn.loop(job.in_item(item)) as number:
            window = Integer(item.address(INDICES))[number].value, 1, 0, packing.depth
            destination = item.address(PICKED) + number * job.picked_stride
            table = item.address(TABLE)
            fn.call(packing.kernel, PACK, packing.address, table, *window, destination, 0)
