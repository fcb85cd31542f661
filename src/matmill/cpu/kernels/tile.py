"""What the two dot kernels have in common: how they are called, and their sums."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from matmill.jit.function import Function, Signature
from matmill.jit.records import Field, Nested, Record
from matmill.jit.types import Type, pointer
from matmill.jit.values import Value
from matmill.jit.vectors import Count, load_vector, store_vector

DOT = Signature((pointer,))


class Rows(Record):
    """Where a dot kernel finds one operand. All strides are in bytes."""

    start = Field(pointer)
    #: To the next row. In a panel, a row is a step along k.
    stride = Field()
    #: To the next element of a row, for the kernels that do not take it to be adjacent.
    step = Field()
    #: To the next tile's start.
    next = Field()


class DotCall(Record):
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


@contextmanager
def each_tile(fn: Function, call: DotCall) -> Iterator[Callable[[Rows], Value]]:
    """Loop over the tiles, with a function that gives an operand's address in the current one."""
    with fn.loop(call.tiles) as tile:
        yield lambda rows: rows.start + tile * rows.next


@contextmanager
def if_present(fn: Function, rows: Rows) -> Iterator[None]:
    with fn.when(rows.start != 0):
        yield


class Tile:
    """A rectangle of vector sums, which stay in registers."""

    def __init__(self, fn: Function, type: Type, rows: int, columns: int) -> None:
        self.cells = [(row, column) for row in range(rows) for column in range(columns)]
        self._sums = {cell: fn.variable(fn.constant(type, 0)) for cell in self.cells}

    def __getitem__(self, cell: tuple[int, int]) -> Value:
        return self._sums[cell].value

    def __setitem__(self, cell: tuple[int, int], value: Value) -> None:
        self._sums[cell].value = value

    def store(
        self, fn: Function, call: DotCall, start_of: Callable[[Rows], Value], last: Count
    ) -> None:
        """Add what the call asks for, and store rows whose last vector has `last` real lanes."""
        size, last_vector = self[0, 0].type.size, self.cells[-1][1]

        def places(rows: Rows) -> Iterator[tuple[tuple[int, int], Value, Count]]:
            start, stride = start_of(rows), rows.stride
            for row, vector in self.cells:
                count = last if vector == last_vector else None
                yield (row, vector), start + stride * row + vector * size, count

        for rows in (call.partial, call.addend):
            with if_present(fn, rows):
                for cell, address, count in places(rows):
                    self[cell] += load_vector(fn, address, self[cell].type, count)
        for cell, address, count in places(call.out):
            store_vector(fn, address, self[cell], count)
