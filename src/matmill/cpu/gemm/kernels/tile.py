"""What the microkernels share: how they are called, and their tile of accumulators."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from matmill.jit.function import Function, Signature
from matmill.jit.records import Field, Nested, Record
from matmill.jit.types import Type, pointer
from matmill.jit.values import Value
from matmill.jit.vectors import Count, load_vector, store_vector
from matmill.layout.axes import CACHE_LINE
from matmill.targets.target import Dot

MICROKERNEL = Signature((pointer,))


class Rows(Record):
    """Where a microkernel finds one operand. All strides are in bytes."""

    start = Field(pointer)
    #: To the next row. In a panel, a row is a step along k.
    stride = Field()
    #: To the next element of a row, for the kernels that do not take it to be adjacent.
    step = Field()
    #: To the next tile's start.
    next = Field()


#: Gives an operand's address in the current tile.
StartOf = Callable[[Rows], Value]
Values = list[Value]


class KernelCall(Record):
    """out = (lhs @ rhs + partial) + addend, for `tiles` tiles. A null operand is left out."""

    lhs = Nested(Rows)
    rhs = Nested(Rows)
    partial = Nested(Rows)
    addend = Nested(Rows)
    out = Nested(Rows)
    tiles = Field()
    depth = Field()
    columns = Field()
    #: Memory to prefetch: a little for each step along k.
    ahead = Nested(Rows)
    #: Whether `partial` and `out` are far away, and worth asking for before a tile is summed.
    warms = Field()
    #: Where the tile's results end up, to be claimed meanwhile. Its `step` is a row's bytes.
    claimed = Nested(Rows)


@contextmanager
def each_tile(fn: Function, call: KernelCall) -> Iterator[StartOf]:
    """Loop over the tiles, with a function that gives an operand's address in the current one."""
    with fn.loop(call.tiles) as tile:
        yield lambda rows: rows.start + tile * rows.next


@contextmanager
def if_present(fn: Function, rows: Rows) -> Iterator[None]:
    with fn.when(rows.start != 0):
        yield


def claim(fn: Function, call: KernelCall, start_of: StartOf, rows: int) -> None:
    """Ask to own the cache lines of the tile's results, if the call wants that."""
    with if_present(fn, call.claimed):
        start, stride = start_of(call.claimed), call.claimed.stride
        with fn.loop(call.claimed.step, step=CACHE_LINE) as offset:
            for row in range(rows):
                (start + offset + stride * row).prefetch(write=True)


def warm(fn: Function, call: KernelCall, start_of: StartOf, rows: int, row_bytes: int) -> None:
    """Prefetch the tile's places in memory, if the call asks for that."""
    claim(fn, call, start_of, rows)
    with fn.when(call.warms != 0):
        for operand in (call.partial, call.out):
            with if_present(fn, operand):
                start, stride = start_of(operand), operand.stride
                for row in range(rows):
                    for offset in (*range(0, row_bytes, CACHE_LINE), row_bytes - 1):
                        (start + stride * row + offset).prefetch()


class Tile:
    """A rectangle of vector sums, which stay in registers."""

    def __init__(self, fn: Function, type: Type, rows: int, columns: int) -> None:
        self.cells = [(row, column) for row in range(rows) for column in range(columns)]
        self._sums = {cell: fn.variable(fn.constant(type, 0)) for cell in self.cells}

    def __getitem__(self, cell: tuple[int, int]) -> Value:
        return self._sums[cell].value

    def __setitem__(self, cell: tuple[int, int], value: Value) -> None:
        self._sums[cell].value = value

    def column(self, number: int) -> "Tile":
        """One column of accumulators, as a tile of its own."""
        part = copy.copy(self)
        part.cells = [(row, 0) for row, column in self.cells if column == number]
        part._sums = {cell: self._sums[cell[0], number] for cell in part.cells}
        return part

    def joined(self, fn: Function, dot: Dot) -> "Tile":
        """The results, of a tile that has a row of sums for each part of each row of lhs."""
        if not dot.accumulator.is_complex:
            return self
        (last_row, last_column), parts = self.cells[-1], dot.lhs_parts
        tile = Tile(fn, self[0, 0].type, (last_row + 1) // parts, last_column + 1)
        for row, column in tile.cells:
            tile[row, column] = dot.join(*(self[row * parts + i, column] for i in range(parts)))
        return tile

    def store(
        self,
        fn: Function,
        call: KernelCall,
        start_of: StartOf,
        last: Count,
        rounded_to: Type | None = None,
    ) -> None:
        """Add what the call asks for, and store rows whose last vector has `last` real lanes."""
        type, last_vector = self[0, 0].type, self.cells[-1][1]
        stored = rounded_to or type.scalar

        def places(rows: Rows, element: Type) -> Iterator[tuple[tuple[int, int], Value, Count]]:
            start, stride, size = start_of(rows), rows.stride, element.size * type.lanes
            for row, vector in self.cells:
                count = last if vector == last_vector else None
                yield (row, vector), start + stride * row + vector * size, count

        def add(rows: Rows) -> None:
            for cell, address, count in places(rows, type.scalar):
                self[cell] += load_vector(fn, address, type, count)

        with if_present(fn, call.partial):
            add(call.partial)
        with if_present(fn, call.addend), fn.branch(call.addend.step != 0) as (dense, uniform):
            with dense:
                add(call.addend)
            with uniform:
                for row, vector in self.cells:
                    address = start_of(call.addend) + call.addend.stride * row
                    self[row, vector] += address.load(type.scalar).splat(type.lanes)
        for cell, address, count in places(call.out, stored):
            store_vector(fn, address, self[cell].cast(stored), count)
