"""The kernel of `permute`. An item is a tile: it is gathered in scratch, and written row by row.

A *row* is a run of the destination. A *column* is the same place in every row of the tile, and in a
transposition it is a run of the source. Tables say where each lies, so either may span many axes.
"""

from typing import Literal, NamedTuple

from matmill.cpu.runtime.job import WORK, Integer, Item
from matmill.jit.atomics import finish_streaming
from matmill.jit.function import Function, signed
from matmill.jit.records import Field, Record
from matmill.jit.types import Type, f32, u8, u32
from matmill.jit.values import Operand, Value
from matmill.jit.vectors import (
    Count,
    concatenate,
    interleave_any,
    load_vector,
    store_vector,
    sweep,
    transpose,
)
from matmill.layout.axes import CACHE_LINE
from matmill.targets.target import Target

#: The grid's operands. The first two count how many rows and columns come before the tile.
FIRST_ROW, FIRST_COLUMN, SOURCE, DESTINATION = range(4)

Fill = Literal["direct", "transposed", "interleaved", "deinterleaved", "gathered"]


class TransposeJob(Record):
    """The `details` of a job."""

    rows = Field()
    columns = Field()
    tile_rows = Field()
    tile_columns = Field()
    #: Where the tile lies in scratch, and from one row to the next there.
    buffer = Field()
    pitch = Field()
    #: From one column to the next in the destination.
    step = Field()
    #: From this tile to the next in the source.
    following = Field()
    # Offsets from this record to tables of offsets from the tile's corner.
    source_columns = Field()
    source_rows = Field()
    destination_rows = Field()


class TransposeKernel(NamedTuple):
    target: Target
    fill: Fill
    #: Bytes of one item in the source.
    size: int
    #: The side of a transposed square, or the length of the short axis that is (de)interleaved.
    side: int = 1
    #: The types that are read and written, if they differ.
    conversion: tuple[Type, Type] | None = None
    dense: bool = True
    streams: bool = False
    #: Whether a transposed square goes straight to the destination, and not through scratch.
    straight: bool = False
    #: Whether the arrays lie beyond the L2 cache, so that a transposition fetches its next tile.
    prefetches: bool = False
    #: Squares that one vector spans, and whether they lie down a column, or else along a row.
    squares: int = 1
    tall: bool = False
    #: Whether rows follow each other in the destination and in scratch, so that the cache lines
    #: between them can be streamed too.
    joins_rows: bool = False

    @property
    def word(self) -> Type:
        """The widest integer of which an item is a whole number."""
        return Type("uint", 8 * min(self.size & -self.size, 8))

    @signed(WORK)
    def generate(self, fn: Function) -> None:
        item = Item(fn)
        with item.each():
            tile = _Tile(self, item)
            if self.fill != "direct":
                getattr(tile, f"fill_{self.fill}")()
            if not self.straight:
                tile.drain()
        if self.streams:
            finish_streaming(fn)


class _Tile:
    def __init__(self, spec: TransposeKernel, item: Item) -> None:
        self.spec, self.fn, move = spec, item.fn, TransposeJob(item.details)
        self.rows = (move.rows - item.number(FIRST_ROW)).at_most(move.tile_rows)
        self.columns = (move.columns - item.number(FIRST_COLUMN)).at_most(move.tile_columns)
        self.source, self.destination = item.address(SOURCE), item.address(DESTINATION)
        self.buffer, self.pitch, self.step = item.scratch + move.buffer, move.pitch, move.step
        self.following = move.following
        tables = move.source_columns, move.source_rows, move.destination_rows
        starts = (Integer(move.address + table) for table in tables)
        self.source_columns, self.source_rows, self.destination_rows = starts

    # The last vector along a run is moved back to end with it. Scratch and the tables have
    # margins for that, which reach into the tile before.

    def fill_transposed(self) -> None:
        fn, spec = self.fn, self.spec
        longer = spec.side * spec.squares
        height, width = (longer, spec.side) if spec.tall else (spec.side, longer)
        size, abreast = spec.size, max(width, 4)
        rows_each = (self.rows * abreast + self.columns - 1) // self.columns
        with fn.loop(self.columns, step=abreast) as nominal_column:
            if spec.prefetches and not spec.streams:
                self._prefetch_rows(nominal_column // abreast * rows_each, rows_each)
            column = nominal_column.at_most(self.columns - abreast)
            starts = [self._column(column + i) for i in range(abreast)]
            with fn.loop(self.rows, step=height) as nominal:
                row = nominal.at_most(self.rows - height) if height > 1 else nominal
                for first in range(0, abreast, width):
                    sources = [x + row * size for x in starts[first:][:width]]
                    places = [self._target(row + i, column + first) for i in range(height)]
                    if spec.side == 1:
                        self._move_item(sources[0], places[0])
                    else:
                        self._move_square(sources, places)

    def _target(self, row: Value, column: Value) -> Value:
        if not self.spec.straight:
            return self._cell(row, column)
        return self.destination + (self.destination_rows[row].value + column * self.spec.size)

    def _move_square(self, sources: list[Value], destinations: list[Value]) -> None:
        side, size, word = self.spec.side, self.spec.size, self.spec.word
        if size & size - 1 == 0:
            down, across = (len(x) * size // word.size for x in (destinations, sources))
            pieces = [x.load(word.vector(down)) for x in sources]
            columns = [concatenate(pieces[first::side]) for first in range(side)]
            rows = transpose(columns, self.spec.squares)
            firsts = range(0, rows[0].type.lanes, across)
            vectors = [x.shuffle(range(first, first + across)) for first in firsts for x in rows]
        else:  # Items such as pixels are spread to a power of two, and closed up again.
            loaded = [_spread(x.load(u32.vector(side * size // 4)), size) for x in sources]
            vectors = [_closed(x, size) for x in transpose(loaded)]
        for destination, vector in zip(destinations, vectors, strict=True):
            destination.store(vector)

    def fill_interleaved(self) -> None:
        """Few columns, and rows that follow each other in the destination."""
        spec, lanes = self.spec, self.spec.target.lanes(self.spec.word)
        starts = [self._column(column) for column in range(spec.side)]
        with self.fn.loop(self.rows, step=lanes) as nominal:
            offset = nominal.at_most(self.rows - lanes) * spec.size
            vectors = [(start + offset).load(spec.word.vector(lanes)) for start in starts]
            (self.buffer + offset * spec.side).store(interleave_any(vectors))
        self.rows, self.columns = self.rows.like(1), self.rows * spec.side

    def fill_deinterleaved(self) -> None:
        """Few rows, and columns that follow each other in the source."""
        spec, lanes = self.spec, self.spec.target.lanes(self.spec.word)
        with self.fn.loop(self.columns, step=lanes) as nominal:
            column = nominal.at_most(self.columns - lanes)
            address = self.source + column * (spec.side * spec.size)
            wide = address.load(spec.word.vector(lanes * spec.side))
            for row in range(spec.side):
                self._cell(row, column).store(wide.shuffle(range(row, wide.type.lanes, spec.side)))

    def fill_gathered(self) -> None:
        fn, unrolled = self.fn, self.columns - self.columns % 4
        with fn.loop(self.rows) as row:
            offset = self.source_rows[row].value
            for start, stop, step in ((0, unrolled, 4), (unrolled, self.columns, 1)):
                with fn.loop(stop, start=start, step=step) as first:
                    for column in (first + i for i in range(step)):
                        self._move_item(self._column(column) + offset, self._cell(row, column))

    def drain(self) -> None:
        columns_each = (self.columns + self.rows - 1) // self.rows
        with self.fn.loop(self.rows) as row:
            if self.spec.prefetches:
                self._prefetch_columns(row * columns_each, columns_each)
            direct = self.spec.fill == "direct"
            source = self.source + self.source_rows[row].value if direct else self._cell(row, 0)
            destination = self.destination + self.destination_rows[row].value
            if self.spec.joins_rows:
                self._write_lines(row)
            elif self.spec.dense:
                self._write_dense(source, destination, self.columns)
            else:
                self._write_spaced(source, destination)

    def _write_lines(self, row: Value) -> None:
        """Write from the cache line in which this row starts to the one in which the next does."""

        def line_start(row: Value) -> Value:
            item = row * self.columns
            into_line = (self.destination + item * self.step).as_integer() % CACHE_LINE
            return (row < self.rows).select((item - into_line // written).at_least(0), item)

        written = self.spec.conversion[1].size if self.spec.conversion else self.spec.size
        first, end = line_start(row), line_start(row + 1)
        source, destination = self._cell(0, first), self.destination + first * written
        self._write_dense(source, destination, end - first)

    def _prefetch_columns(self, first: Value, count: Operand) -> None:
        """Prefetch some of the next tile's source."""
        with self.fn.loop((first + count).at_most(self.columns), start=first) as column:
            self._prefetch(self._column(column) + self.following, self.rows * self.spec.size)

    def _prefetch_rows(self, first: Value, count: Value) -> None:
        """Prefetch some of this tile's destination."""
        with self.fn.loop((first + count).at_most(self.rows), start=first) as row:
            start = self.destination + self.destination_rows[row].value
            self._prefetch(start, self.columns * self.step)

    def _prefetch(self, start: Value, length: Value) -> None:
        with self.fn.loop(length + (CACHE_LINE - 1), step=CACHE_LINE) as offset:
            (start + offset.at_most(length - 1)).prefetch(level=2)

    def _move_item(self, source: Value, destination: Value) -> None:
        """Move an item in pieces of one instruction each. The last may overlap the one before."""
        size = self.spec.size
        piece = min(1 << size.bit_length() - 1, self.spec.target.vector_bytes)
        type = Type("uint", 8 * min(piece, 8), max(piece // 8, 1))
        for offset in range(0, size, piece):
            offset = min(offset, size - piece)
            (destination + offset).store((source + offset).load(type))

    def _write_spaced(self, source: Value, destination: Value) -> None:
        with self.fn.loop(self.columns) as column:
            places = source + column * self.spec.size, destination + column * self.step
            if self.spec.conversion:
                read, written = self.spec.conversion
                places[1].store(places[0].load(read).cast(written))
            else:
                self._move_item(*places)

    def _write_dense(self, source: Value, destination: Value, items: Value) -> None:
        fn, spec = self.fn, self.spec
        unit = spec.word
        read, written = spec.conversion or (unit, unit)
        lanes = min(spec.target.lanes(t) for t in (read, written, f32 if spec.conversion else unit))
        length = items * (spec.size // read.size)

        def load(index: Value, count: Count = None) -> Value:
            address = source + index * read.size
            return load_vector(fn, address, read.vector(lanes), count).cast(written)

        def copy(first: Value, end: Value) -> None:
            def move(index: Value, count: Count) -> None:
                address = destination + (first + index) * written.size
                store_vector(fn, address, load(first + index, count), count)

            sweep(fn, end - first, lanes, move)

        if not spec.streams:
            copy(length.like(0), length)
            return
        # Only whole cache lines are streamed.
        to_line, per_line = -destination.as_integer() % CACHE_LINE, CACHE_LINE // written.size
        is_aligned = to_line % written.size == 0
        head = is_aligned.select((to_line // written.size).at_most(length), length)
        end = length - (length - head) % per_line
        copy(length.like(0), head)
        with fn.loop(end, start=head, step=per_line) as first:
            for index in (first + offset for offset in range(0, per_line, lanes)):
                (destination + index * written.size).stream(load(index))
        copy(end, length)

    def _column(self, column: Operand) -> Value:
        return self.source + self.source_columns[column].value

    def _cell(self, row: Operand, column: Operand) -> Value:
        return self.buffer + (self.pitch * row + column * self.spec.size)


def _spread(words: Value, size: int) -> Value:
    """Items of 3 or 6 bytes as 4 or 8. Words move to their 16-byte piece, and bytes within it."""
    pieces, room = words.type.lanes // 3, size * 4 // 3
    words = words.shuffle([i // 4 * 3 + min(i % 4, 2) for i in range(4 * pieces)]).settled()
    within = [i // room * size + min(i % room, size - 1) for i in range(16)]
    spread = words.bitcast(u8).shuffle([16 * piece + i for piece in range(pieces) for i in within])
    return spread.settled().bitcast(Type("uint", 8 * room))


def _closed(items: Value, size: int) -> Value:
    """The reverse of `_spread`."""
    pieces, room = items.type.size // 16, items.type.scalar.size
    within = [min(i // size * room + i % size, 15) for i in range(16)]
    places = [16 * piece + i for piece in range(pieces) for i in within]
    words = items.settled().bitcast(u8).shuffle(places).settled().bitcast(u32)
    return words.shuffle([i // 3 * 4 + i % 3 for i in range(3 * pieces)])
