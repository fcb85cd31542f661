"""A merge sort on vectors. One job sorts chunks of each row, and later ones merge pairs of runs.

Indices, if they are wanted, lie in a second plane with the layout of the keys.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from matmill.cpu.runtime.job import WORK, Integer, Item
from matmill.cpu.sort.network import Lanes, merged, precedes, sorted_block
from matmill.jit.function import Function, signed
from matmill.jit.records import Field, Record
from matmill.jit.types import Type, i64
from matmill.jit.values import Operand, Value
from matmill.jit.vectors import Count, first_lanes, load_vector, store_vector, sweep_abreast
from matmill.targets.target import Target

FIRST, SOURCE, RESULT = range(3)
SORTED = 3
#: Searches that go together, so that each one's cache misses overlap the others'.
_SEARCHES = 8


class SortJob(Record):
    """The `details` of a job. An item is a chunk of one row of the result."""

    length = Field()
    chunk = Field()
    #: The bytes from a key to its index.
    plane = Field()
    #: The length of the runs that are merged, or of the sorted array that is searched.
    run = Field()


class Keys(NamedTuple):
    type: Type
    has_indices: bool
    #: How many go through a network at once.
    vectors: int

    @property
    def block(self) -> int:
        return self.vectors * self.type.lanes


class _Run(NamedTuple):
    """Some elements in memory."""

    keys: Keys
    address: Value
    plane: Value
    length: Value

    def after(self, count: Value) -> "_Run":
        address = self.address + count * self.keys.type.scalar.size
        return self._replace(address=address, length=(self.length - count).at_least(0))

    def up_to(self, count: Value) -> "_Run":
        return self._replace(length=self.length.at_most(count))

    def planes(self) -> list[Value]:
        return [self.address, self.address + self.plane][: 1 + self.keys.has_indices]

    def head(self) -> Lanes:
        return tuple(x.load(self.keys.type.scalar) for x in self.planes())

    def load(self, fn: Function, vectors: int) -> list[Lanes]:
        """Beyond its end stands the largest number."""
        type = self.keys.type
        slots = [[fn.variable(fn.constant(type, 0)) for _ in self.planes()] for _ in range(vectors)]
        with fn.branch(self.length >= vectors * type.lanes) as arms:
            for arm, is_whole in zip(arms, (True, False), strict=True):
                with arm:
                    for number, own in enumerate(slots):
                        count = None if is_whole else self._in_vector(number)
                        for slot, start in zip(own, self.planes(), strict=True):
                            slot.value = _padded(fn, start + number * type.size, type, count)
        return [tuple(slot.value for slot in own) for own in slots]

    def store(self, fn: Function, vectors: list[Lanes]) -> None:
        """As many as it has room for."""
        type = self.keys.type
        with fn.branch(self.length >= len(vectors) * type.lanes) as arms:
            for arm, is_whole in zip(arms, (True, False), strict=True):
                with arm:
                    for number, lanes in enumerate(vectors):
                        count = None if is_whole else self._in_vector(number)
                        for x, start in zip(lanes, self.planes(), strict=True):
                            store_vector(fn, start + number * type.size, x, count)

    def _in_vector(self, number: int) -> Value:
        lanes = self.keys.type.lanes
        return (self.length - number * lanes).at_least(0).at_most(lanes)


def _padded(fn: Function, address: Value, type: Type, count: Count) -> Value:
    vector = load_vector(fn, address, type, count)
    if count is None:
        return vector
    return first_lanes(fn, type.lanes, count).select(vector, type.bounds[1])


def _merge(fn: Function, a: _Run, b: _Run, result: _Run) -> None:
    """Fill `result` with the least elements of both.

    The larger half of each merged block stays in registers, and meets the block that starts lower.
    """
    keys, half = a.keys, a.keys.vectors // 2
    step = keys.block // 2
    larger = [[fn.variable(x) for x in lanes] for lanes in a.load(fn, half)]
    of_a, of_b = fn.variable(step), fn.variable(0)
    with fn.loop(result.length, step=step) as done:
        left, right = a.after(of_a.value), b.after(of_b.value)
        # One that has ended must not be read. The result is a harmless place to read instead.
        heads = (_either(x.length > 0, x, result) for x in (left, right))
        is_left = (left.length > 0) & (precedes(*(x.head() for x in heads)) | (right.length == 0))
        of_a.value += is_left.select(step, 0)
        of_b.value += is_left.select(0, step)
        new = _either(is_left, left, right).load(fn, half)
        both = merged([*(tuple(x.value for x in own) for own in larger), *new], keys.block)
        result.after(done).store(fn, both[:half])
        for own, lanes in zip(larger, both[half:], strict=True):
            for variable, x in zip(own, lanes, strict=True):
                variable.value = x


class ChunkSorter(NamedTuple):
    """Sorts blocks in registers, and merges those back and forth between scratch and the result."""

    target: Target
    keys: Keys
    #: Whether a chunk may have more than one block.
    merges: bool

    @signed(WORK)
    def generate(self, fn: Function) -> None:
        item, keys = Item(fn), self.keys
        job = SortJob(item.details)
        with item.each():
            first = item.number(FIRST)
            length = (job.length - first).at_most(job.chunk)
            source = _Run(keys._replace(has_indices=False), item.address(SOURCE), job.plane, length)
            result = _Run(keys, item.address(RESULT), job.plane, length)
            spare = _Run(keys, item.scratch, job.chunk * keys.type.scalar.size, length)
            is_odd = fn.variable(length < 0)
            with self._rounds(fn, length):
                is_odd.value = ~is_odd.value
            with fn.loop(length, step=keys.block) as start:
                vectors = source.after(start).load(fn, keys.vectors)
                if keys.has_indices:
                    vectors = self._with_indices(fn, vectors, first + start)
                _either(is_odd.value, spare, result).after(start).store(fn, sorted_block(vectors))
            if not self.merges:
                return
            with self._rounds(fn, length) as run:
                old, new = (
                    _either(is_odd.value, spare, result),
                    _either(is_odd.value, result, spare),
                )
                with fn.loop(length, step=2 * run) as start:
                    a, b = (old.after(x).up_to(run) for x in (start, start + run))
                    _merge(fn, a, b, new.after(start).up_to(2 * run))
                is_odd.value = ~is_odd.value

    @contextmanager
    def _rounds(self, fn: Function, length: Value) -> Iterator[Value]:
        """Loop over the lengths of the runs that are to be merged."""
        run = fn.variable(self.keys.block)
        with fn.repeat(lambda: run.value < length):
            yield run.value
            run.value *= 2

    def _with_indices(self, fn: Function, vectors: list[Lanes], first: Value) -> list[Lanes]:
        lanes = self.keys.type.lanes
        indices = fn.table(i64, range(lanes)) + first.splat(lanes)
        return [(*x, indices + number * lanes) for number, x in enumerate(vectors)]


def _either(condition: Value, a: _Run, b: _Run) -> _Run:
    return _Run(a.keys, *map(condition.select, a[1:], b[1:]))


class RunMerger(NamedTuple):
    """Each item finds by bisection where its chunk of the result starts in the two runs."""

    target: Target
    keys: Keys

    @signed(WORK)
    def generate(self, fn: Function) -> None:
        item = Item(fn)
        job, size = SortJob(item.details), self.keys.type.scalar.size
        with item.each():
            first, run = item.number(FIRST), job.run
            before, left = first % (2 * run), job.length - first
            pair = _Run(self.keys, item.address(SOURCE) + -before * size, job.plane, left + before)
            a, b = pair.up_to(run), pair.after(run).up_to(run)
            low, high = fn.variable((before - b.length).at_least(0)), fn.variable(before)
            high.value = high.value.at_most(a.length)
            with fn.repeat(lambda: low.value < high.value):
                middle = (low.value + high.value) // 2
                needs_more = precedes(a.after(middle).head(), b.after(before - middle - 1).head())
                low.value = needs_more.select(middle + 1, low.value)
                high.value = needs_more.select(high.value, middle)
            result = _Run(self.keys, item.address(RESULT), job.plane, left.at_most(job.chunk))
            _merge(fn, a.after(low.value), b.after(before - low.value), result)


class Bisector(NamedTuple):
    """For each key, how many of a sorted vector's are below it. That vector is not empty."""

    target: Target
    type: Type
    counts_equals: bool

    @signed(WORK)
    def generate(self, fn: Function) -> None:
        item = Item(fn)
        job, size = SortJob(item.details), self.type.size
        with item.each():
            table = item.address(SORTED)

            def search(first: Value, searches: int, count: Count) -> None:
                keys = [
                    (item.address(SOURCE) + (first + i) * size).load(self.type)
                    for i in range(searches)
                ]
                lows, left = [fn.variable(0) for _ in keys], fn.variable(job.run)

                def advance(probe: Operand, distance: Operand) -> None:
                    for low, key in zip(lows, keys, strict=True):
                        found = (table + (low.value + probe) * size).load(self.type)
                        is_below = found <= key if self.counts_equals else found < key
                        low.value += (-is_below.cast(i64)).settled() & distance

                with fn.repeat(lambda: left.value > 1):
                    half = left.value // 2
                    advance(half - 1, half)
                    left.value -= half
                advance(0, 1)
                for number, low in enumerate(lows):
                    Integer(item.address(RESULT))[first + number].value = low.value

            length = (job.length - item.number(FIRST)).at_most(job.chunk)
            sweep_abreast(fn, length, 1, _SEARCHES, search)
