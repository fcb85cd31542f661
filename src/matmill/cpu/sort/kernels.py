"""A merge sort on vectors. One job sorts chunks of each row, and later ones merge pairs of runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from matmill.cpu.runtime.job import WORK, Integer, Item
from matmill.cpu.sort.network import merged, sorted_block
from matmill.jit.function import Function, signed
from matmill.jit.records import Field, Record
from matmill.jit.types import Type, boolean, i64
from matmill.jit.values import Operand, Value
from matmill.jit.vectors import Count, first_lanes, load_vector, store_vector, sweep_abreast
from matmill.targets.target import Target

#: The grid's operands. Only a search and a `Mender` have the last.
FIRST, SOURCE, RESULT, KEYS = range(4)
#: Searches that go together, so that each one's cache misses overlap the others'.
_SEARCHES = 8


class SortJob(Record):
    """The `details` of a job. An item is a chunk of one row of the result."""

    length = Field()
    chunk = Field()
    #: The length of the runs that are merged, or of the sorted array that is searched.
    run = Field()


class _Run(NamedTuple):
    """Some keys in memory, and the type of a vector of them."""

    type: Type
    address: Value
    length: Value

    def after(self, count: Value) -> "_Run":
        address = self.address + count * self.type.scalar.size
        return _Run(self.type, address, (self.length - count).at_least(0))

    def up_to(self, count: Value) -> "_Run":
        return self._replace(length=self.length.at_most(count))

    def head(self) -> Value:
        return self.address.load(self.type.scalar)

    def load(self, fn: Function, vectors: int) -> list[Value]:
        """Beyond its end stands the largest number."""
        type, slots = self.type, [fn.variable(fn.constant(self.type, 0)) for _ in range(vectors)]
        for number, count in self._each_vector(fn, vectors):
            x = load_vector(fn, self.address + number * type.size, type, count)
            is_inside = None if count is None else first_lanes(fn, type.lanes, count)
            slots[number].value = x if is_inside is None else is_inside.select(x, type.bounds[1])
        return [slot.value for slot in slots]

    def store(self, fn: Function, vectors: list[Value]) -> None:
        """As many as it has room for."""
        for number, count in self._each_vector(fn, len(vectors)):
            store_vector(fn, self.address + number * self.type.size, vectors[number], count)

    def _each_vector(self, fn: Function, vectors: int) -> Iterator[tuple[int, Count]]:
        """Each one's number and count, in the code for whole vectors and then in that for fewer."""
        lanes = self.type.lanes
        with fn.branch(self.length >= vectors * lanes) as (whole, short):
            with whole:
                yield from ((number, None) for number in range(vectors))
            with short:
                for number in range(vectors):
                    yield number, (self.length - number * lanes).at_least(0).at_most(lanes)


def _either(condition: Value, a: _Run, b: _Run) -> _Run:
    return _Run(a.type, *map(condition.select, a[1:], b[1:]))


def _merge(fn: Function, a: _Run, b: _Run, result: _Run, vectors: int) -> None:
    """Fill `result` with the least elements of both.

    The larger half of each merged block stays in registers, and meets the block that starts lower.
    """
    half = vectors // 2
    step, larger = half * a.type.lanes, list(map(fn.variable, a.load(fn, half)))
    of_a, of_b = fn.variable(step), fn.variable(0)
    with fn.loop(result.length, step=step) as done:
        left, right = a.after(of_a.value), b.after(of_b.value)
        # One that has ended must not be read. The result is a harmless place to read instead.
        first, second = (_either(x.length > 0, x, result).head() for x in (left, right))
        is_left = (left.length > 0) & ((first < second) | (right.length == 0))
        of_a.value += is_left.select(step, 0)
        of_b.value += is_left.select(0, step)
        both = merged([*(x.value for x in larger), *_either(is_left, left, right).load(fn, half)])
        result.after(done).store(fn, both[:half])
        for variable, x in zip(larger, both[half:], strict=True):
            variable.value = x


class ChunkSorter(NamedTuple):
    """Sorts blocks in registers, and merges those back and forth between scratch and the result."""

    target: Target
    #: A block is so many vectors of that type.
    type: Type
    vectors: int
    #: Whether a chunk may have more than one block.
    merges: bool

    @signed(WORK)
    def generate(self, fn: Function) -> None:
        item = Item(fn)
        job = SortJob(item.details)
        with item.each():
            length = (job.length - item.number(FIRST)).at_most(job.chunk)
            places = item.address(SOURCE), item.address(RESULT), item.scratch
            source, result, spare = (_Run(self.type, address, length) for address in places)
            is_odd = fn.variable(fn.constant(boolean, 0))
            with self._rounds(fn, length):
                is_odd.value = ~is_odd.value
            with fn.loop(length, step=self.vectors * self.type.lanes) as start:
                block = sorted_block(source.after(start).load(fn, self.vectors))
                _either(is_odd.value, spare, result).after(start).store(fn, block)
            if self.merges:
                with self._rounds(fn, length) as run:
                    old, new = (
                        _either(is_odd.value, *x) for x in ((spare, result), (result, spare))
                    )
                    with fn.loop(length, step=2 * run) as start:
                        a, b = (old.after(x).up_to(run) for x in (start, start + run))
                        _merge(fn, a, b, new.after(start).up_to(2 * run), self.vectors)
                    is_odd.value = ~is_odd.value

    @contextmanager
    def _rounds(self, fn: Function, length: Value) -> Iterator[Value]:
        """Loop over the lengths of the runs that are to be merged."""
        run = fn.variable(self.vectors * self.type.lanes)
        with fn.repeat(lambda: run.value < length):
            yield run.value
            run.value *= 2


class RunMerger(NamedTuple):
    """Each item finds by bisection where its chunk of the result starts in the two runs."""

    target: Target
    type: Type
    vectors: int

    @signed(WORK)
    def generate(self, fn: Function) -> None:
        item = Item(fn)
        job, size = SortJob(item.details), self.type.scalar.size
        with item.each():
            first, run = item.number(FIRST), job.run
            before, left = first % (2 * run), job.length - first
            pair = _Run(self.type, item.address(SOURCE) + -before * size, left + before)
            a, b = pair.up_to(run), pair.after(run).up_to(run)
            low, high = map(
                fn.variable, ((before - b.length).at_least(0), before.at_most(a.length))
            )
            with fn.repeat(lambda: low.value < high.value):
                middle = (low.value + high.value) // 2
                needs_more = a.after(middle).head() < b.after(before - middle - 1).head()
                low.value = needs_more.select(middle + 1, low.value)
                high.value = needs_more.select(high.value, middle)
            result = _Run(self.type, item.address(RESULT), left.at_most(job.chunk))
            _merge(fn, a.after(low.value), b.after(before - low.value), result, self.vectors)


class Mender(NamedTuple):
    """Finishes an `argsort` of 64-bit keys. An item is a whole row, and `run` masks an index.

    What was sorted is each key's leading bits, with its index in the place of the others. Where
    those bits are equal, the indices are now put in the order of the whole keys.
    """

    target: Target

    @signed(WORK)
    def generate(self, fn: Function) -> None:
        item = Item(fn)
        job = SortJob(item.details)
        length, mask = job.length, job.run
        with item.each():
            words, result, keys = (Integer(item.address(x)) for x in (SOURCE, RESULT, KEYS))
            start, is_in_order = fn.variable(0), fn.variable(fn.constant(boolean, 1))
            result.value = words.value & mask

            def end_run(end: Value) -> None:
                with fn.when(~is_in_order.value):
                    _shell_sort(fn, result[start.value], end - start.value, keys)
                start.value, is_in_order.value = end, fn.constant(boolean, 1)

            with fn.loop(length + 1, start=1) as place:
                word, before = words[place.at_most(length - 1)].value, words[place - 1].value
                with fn.when(place < length):
                    result[place].value = word & mask
                with fn.branch((place < length) & ((word ^ before) & ~mask == 0)) as (tied, apart):
                    with tied:
                        is_in_order.value &= keys[before & mask].value <= keys[word & mask].value
                    with apart:
                        end_run(place)


def _shell_sort(fn: Function, indices: Integer, length: Value, keys: Integer) -> None:
    """By their keys, and then by themselves. Such runs are rare, and nearly always short."""
    gap = fn.variable(length)
    with fn.repeat(lambda: gap.value > 1):
        gap.value = step = (gap.value * 5 // 11).at_least(1)
        with fn.loop(length, start=step) as first:
            index, place = indices[first].value, fn.variable(first)

            def goes_earlier() -> Value:
                other = indices[(place.value - step).at_least(0)].value
                ours, theirs = keys[index].value, keys[other].value
                return (place.value >= step) & (
                    (ours < theirs) | (ours == theirs) & (index < other)
                )

            with fn.repeat(goes_earlier):
                indices[place.value].value = indices[place.value - step].value
                place.value -= step
            indices[place.value].value = index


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
            table = item.address(KEYS)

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
