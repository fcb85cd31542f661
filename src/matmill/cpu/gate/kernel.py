"""The gate kernel. A quantum gate's k is tiny and strided, so it bypasses the microkernels.

A *tile* is all the elements along those axes, at as many other places as a vector has lanes. It is
read and written as whole vectors, and shuffled so that the lanes run along those other places.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

from matmill.cpu.runtime.job import WORK, Integer, Item
from matmill.formats.strided import Strided
from matmill.jit.function import Function, signed
from matmill.jit.records import Field, Nested, Record
from matmill.jit.values import Value
from matmill.targets.target import Dot, Target

#: The grid's operands. The first counts the places before the item, along the axis that is cut.
FIRST, SOURCE, DESTINATION, MATRIX = range(4)
#: The most rows and columns of a matrix. A tile's vectors then fill half the registers, or all.
LONGEST = 16
#: Bytes to prefetch ahead of each vector. The hardware stops at the end of each page.
_AHEAD = 512

#: For each vector to be made, and each of its lanes: a lane of the given vectors, counted through.
Picks = tuple[tuple[int, ...], ...]


class Offsets(Record):
    source = Field()
    destination = Field()


class GateJob(Record):
    """The `details` of a job. The `Offsets` of an item's tiles follow it."""

    tiles = Field()
    #: The last item along the axis that is cut moves back to start here, by these strides.
    last_first = Field()
    strides = Nested(Offsets)
    #: From a tile's start to its vectors, and from the matrix's to its elements, row by row.
    source_vectors = Nested(Integer, LONGEST)
    destination_vectors = Nested(Integer, LONGEST)
    elements = Nested(Integer, LONGEST * LONGEST)


class GateKernel(NamedTuple):
    target: Target
    #: Its lhs is the matrix.
    dot: Dot
    matrix: Strided
    #: From the source's vectors to one for each column, and from one for each row to those stored.
    gathers: Picks
    scatters: Picks

    @signed(WORK)
    def generate(self, fn: Function) -> None:
        fn.align_spills()
        item = Item(fn)
        mix, tiles = GateJob(item.details), Offsets(item.details + GateJob.size)
        with item.each():
            with fn.loop(len(self.scatters) * len(self.gathers)) as index:
                address = item.address(MATRIX) + mix.elements[index].value
                element = self.matrix.load(fn, address, index.like(0), 1, None)
                (item.scratch + index * self.dot.lhs.size).store(element.cast(self.dot.lhs))
            back = (mix.last_first - item.number(FIRST)).at_most(0)
            source = item.address(SOURCE) + back * mix.strides.source
            destination = item.address(DESTINATION) + back * mix.strides.destination
            with fn.loop(mix.tiles) as number:
                tile = tiles[number]
                self._mix(item, mix, source + tile.source, destination + tile.destination)

    def _mix(self, item: Item, mix: GateJob, source: Value, destination: Value) -> None:
        type = self.dot.accumulator.vector(self.target.lanes(self.dot.accumulator))
        sources = [source + mix.source_vectors[i].value for i in range(len(self.gathers))]
        places = [destination + mix.destination_vectors[i].value for i in range(len(self.scatters))]
        for address in (*sources, *places):
            (address + _AHEAD).prefetch()
        loaded = [address.load(type) for address in sources]
        columns = [_picked(loaded.__getitem__, lanes) for lanes in self.gathers]
        row = cache(partial(self._row, item, columns))  # As late as can be, to spare registers.
        for place, lanes in zip(places, self.scatters, strict=True):
            place.store(_picked(row, lanes))

    def _row(self, item: Item, columns: list[Value], number: int) -> Value:
        """The matrix lies in scratch."""
        dot, part = self.dot, self.dot.lhs.part
        sums = [columns[0].like(0)] * dot.lhs_parts
        for index, x in enumerate(columns, number * len(columns)):
            for i in range(dot.lhs_parts):
                element = (item.scratch + (index * dot.lhs.size + i * part.size)).load(part)
                sums[i] = dot.emit(sums[i], element.splat(self.target.lanes(part)), x)
        return dot.join(*sums)


def shuffles(picks: Picks) -> int:
    """How many it takes to make those vectors."""
    return sum(len({lane // len(lanes) for lane in lanes}) - 1 for lanes in picks)


def _picked(vector: Callable[[int], Value], lanes: Sequence[int]) -> Value:
    count = len(lanes)
    first, *others = dict.fromkeys(lane // count for lane in lanes)
    result = vector(first).shuffle([lane % count for lane in lanes])
    for other in others:
        mask = [count + x % count if x // count == other else i for i, x in enumerate(lanes)]
        result = result.shuffle(mask, vector(other))
    return result
