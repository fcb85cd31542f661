"""The kernels that check indices, gather and scatter."""

from typing import NamedTuple

from matmill.cpu.pack.records import PACK, Packing
from matmill.cpu.runtime.job import WORK, Integer, Item
from matmill.jit.function import Function, signed
from matmill.jit.isa import Isa
from matmill.jit.records import Field, Nested, Record
from matmill.jit.types import Type, u8
from matmill.jit.values import Value
from matmill.jit.vectors import Count, load_vector, store_vector, sweep
from matmill.targets.target import Target

#: The grid's operands. The first counts how many indices come before the item's.
FIRST_INDEX, TABLE, INDICES, PICKED = range(4)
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
    #: From one entry of the table to the next, and from one picked entry to the next.
    entry_stride = Field()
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
    """Copies int64 indices, counted from the start. Nobody can change the copy while it is used."""

    target: Isa
    #: Whether a negative index counts from the end.
    wraps: bool

    @signed(WORK)
    def generate(self, fn: Function) -> None:
        item = Item(fn)
        job, invocation = GatherJob(item.details), item.invocation
        entries = job.entries
        with item.each():
            given, checked = Integer(item.address(INDICES)), Integer(item.address(PICKED))
            with fn.loop(job.in_item(item)) as number:
                index = given[number].value
                position = (index < 0).select(index + entries, index) if self.wraps else index
                checked[number].value = position
                is_outside = (position < 0) | (position >= entries)
                with fn.when(is_outside), fn.when(invocation.failed == 0):
                    invocation.failed, invocation.culprit = 1, index


class GatherKernel(NamedTuple):
    """Copies entries out of a table, or into it, in the order of their checked indices."""

    target: Target
    #: Bytes of one item.
    size: int
    #: Whether the items of an entry are adjacent on both sides.
    dense: bool
    into_table: bool

    @signed(WORK)
    def generate(self, fn: Function) -> None:
        item = Item(fn)
        job = GatherJob(item.details)
        ahead = job.run.like(_AHEAD) // (job.run * self.size).at_least(_SHORT_ENTRY) + 1
        with item.each(), fn.loop(job.in_item(item)) as number:
            later = (number + ahead).at_most(job.indices - item.number(FIRST_INDEX) - 1)
            table, indices = item.address(TABLE), Integer(item.address(INDICES))
            entry, later_entry = (
                table + indices[x].value * job.entry_stride for x in (number, later)
            )
            picked = item.address(PICKED) + number * job.picked_stride
            sides = (entry, job.table_step), (picked, job.picked_step)
            read, written = reversed(sides) if self.into_table else sides
            self._copy(fn, read, written, job.run, later_entry)

    def _copy(
        self, fn: Function, read: _Walk, written: _Walk, run: Value, later_entry: Value
    ) -> None:
        """Copy one run of items."""
        (source, step), (destination, stride) = read, written
        if self.dense:
            type = u8.vector(self.target.vector_bytes)

            def move(offset: Value, count: Count) -> None:
                (later_entry + offset).prefetch()
                vector = load_vector(fn, source + offset, type, count)
                store_vector(fn, destination + offset, vector, count)

            sweep(fn, run * self.size, type.lanes, move)
            return
        with fn.loop(run) as number:
            value = (source + number * step).load(Type("uint", 8 * self.size))
            (destination + number * stride).store(value)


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
