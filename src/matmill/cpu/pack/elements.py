"""Packing: copying part of an operand into the type and layout that a microkernel reads."""

import math
from collections.abc import Callable
from typing import NamedTuple

from matmill.cpu.pack.records import PACK, PackWindow, quantize
from matmill.formats.elements import flipped
from matmill.formats.panels import Panels
from matmill.formats.strided import Strided
from matmill.jit.function import Function, signed
from matmill.jit.types import Type, boolean, f32
from matmill.jit.values import Operand, Value
from matmill.jit.vectors import (
    Count,
    first_lanes,
    interleave,
    store_vector,
    sweep,
    sweep_abreast,
    transpose,
)
from matmill.layout.axes import CACHE_LINE
from matmill.targets.target import Target

# Rows of a source that is read across are too far apart for the hardware to prefetch.
_ROWS_AHEAD = 8
#: Rows of k that are copied together, so that each visit to a panel fills several lines.
_ROWS_ABREAST = 4


class Packer(NamedTuple):
    """Copies into panels, with zeros after the last k. Panels of width 1 are plain rows."""

    target: Target
    source: Strided | Panels
    #: Whether the source is read along k, or else across its lines.
    along_depth: bool
    destination: Panels
    #: Write nothing after the last line, or a row's last k. Scratch has room for whole vectors.
    exact: bool = False
    #: Divide each line by its scale, and round to int8.
    quantizes: bool = False
    #: Add or take 128, to give bytes of the other signedness.
    flips: bool = False
    #: The source's rows follow each other, and are too short for the hardware to prefetch.
    reads_on: bool = False
    #: The source may be so few lines with no gaps, as a matrix of two columns is.
    interleaved: int = 0
    #: Prefetch `step_stride` beyond each square that goes to rows, which have no other use for it.
    looks_ahead: bool = False

    @property
    def lanes(self) -> int:
        """The side of the squares that the kernel moves."""
        types = [self.source.element, self.destination.element]
        turns = self.along_depth != (self.destination.width == 1)
        is_plain = self.along_depth or isinstance(self.source, Strided)
        if turns or not is_plain or self.quantizes or not all(x.is_integer for x in types):
            types.append(f32)
        widest = max(types, key=lambda type: type.bits)
        widths = [p.width for p in (self.source, self.destination) if isinstance(p, Panels)]
        return math.gcd(self.target.lanes(widest), *(width for width in widths if width > 1))

    @signed(PACK)
    def generate(self, fn: Function) -> None:
        copy = _Copy(fn, self)
        if self.destination.width == 1:
            copy.rows_from_rows() if self.along_depth else copy.rows_from_columns()
        else:
            copy.panels_from_rows() if self.along_depth else copy.panels_from_columns()


class _Copy(PackWindow):
    """The four loop nests. A row runs along k, and a column across the lines."""

    def __init__(self, fn: Function, spec: Packer) -> None:
        super().__init__(fn)
        self.spec, self.lanes = spec, spec.lanes

    def rows_from_rows(self) -> None:
        is_dense = isinstance(self.spec.source, Strided) and self.spec.source.spacing == "dense"
        # Floats narrow to bytes in fewer shuffles if they fill a whole vector with them.
        abreast = f32.size if self.spec.quantizes and is_dense else 1
        with self.fn.loop(self.lines) as line:

            def move(k: Value, lanes: int, count: Count) -> None:
                self._write(line, k, self._read(line, k, lanes, count), count)

            sweep_abreast(self.fn, self.depth, self.lanes, abreast, move)

    def panels_from_columns(self) -> None:
        step_depth, fn = self.spec.destination.step_depth, self.fn

        def steps(first: Value, number: int, present: Count) -> None:
            def move(line: Value, count: Count) -> None:
                for k in (first + i * step_depth for i in range(number)):
                    if isinstance(self.spec.source, Strided):
                        self.address(line, k + _ROWS_AHEAD).prefetch(level=2)
                    columns = self._read_several(line, k, step_depth, present, self.lanes, count)
                    written = None if count is None else count * step_depth
                    self._write(line, k, interleave(columns), written)

            sweep(fn, self.lines, self.lanes, move)

        abreast = max(_ROWS_ABREAST, step_depth)
        whole = self.depth - self.depth % abreast
        with fn.loop(whole, step=abreast) as k:
            steps(k, abreast // step_depth, None)
        with fn.loop(self.depth, start=whole, step=step_depth) as k:
            steps(k, 1, self.depth - k if step_depth > 1 else None)

    def rows_from_columns(self) -> None:
        done = self._deinterleave() if self.spec.interleaved else 0
        fn, lanes, lines = self.fn, self.lanes, self.lines
        depth = (lines >= lanes).select(self.depth - self.depth % lanes, done)
        # The last square overlaps the one before it, unless a vector could straddle two panels.
        whole = lines - lines % lanes if isinstance(self.spec.source, Panels) else lines
        # Each visit to a row fills a cache line of it.
        visit = max(CACHE_LINE // self.spec.destination.element.size, lanes)
        with (
            fn.loop(depth, start=done, step=visit) as first_k,
            fn.loop(whole, step=lanes) as first,
            fn.loop((first_k + visit).at_most(depth), start=first_k, step=lanes) as k,
        ):
            line = first.at_most(whole - lanes)
            place = self.place(self.spec.destination, line, k)
            for row in transpose(self._square(line, k)):
                place.store(row)
                place += self.panel_stride
        with (
            fn.loop(self.depth, start=(whole < lines).select(done, depth), step=lanes) as k,
            fn.loop(lines, start=(k < depth).select(whole, 0), step=lanes) as line,
        ):
            real_lines, real_depth = (lines - line).at_most(lanes), (self.depth - k).at_most(lanes)
            columns = self._read_several(line, k, lanes, real_depth, lanes, real_lines)
            for index, row in enumerate(transpose(columns)):
                with fn.when(real_lines > index):
                    self._write(line + index, k, row, real_depth)

    def _square(self, line: Value, k: Value) -> list[Value]:
        """Load the columns of a square. One address walks along k, to save registers."""
        spec, lanes = self.spec, self.lanes
        if isinstance(spec.source, Panels):
            return self._read_several(line, k, lanes, None, lanes, None)
        address, columns = self.address(line, k), []
        for _ in range(lanes):
            if spec.looks_ahead:
                (address + self.step_stride).prefetch()
            column = spec.source.load(self.fn, address, self.line_stride, lanes, None)
            columns.append(self._converted(column, line, None))
            address += self.depth_stride
        return columns

    def _deinterleave(self) -> Value:
        """Copy the whole vectors of such lines, and give the k where they end."""
        count, first = self.spec.interleaved, self.lines.like(0)
        whole = (self.lines == count).select(self.depth - self.depth % self.lanes, 0)
        with self.fn.loop(whole, step=self.lanes) as k:
            mixed = self._read(first, k, count * self.lanes, None)
            for line in range(count):
                row = mixed.shuffle(range(line, mixed.type.lanes, count))
                self._write(first + line, k, row, None)
        return whole

    def panels_from_rows(self) -> None:
        element, _, step_depth = self.spec.destination
        word = element if element.is_complex else Type("uint", element.bits * step_depth)
        tile_depth = self.lanes * step_depth
        with (
            self.fn.loop(self.lines, step=self.lanes) as line,
            self.fn.loop(self.depth, step=tile_depth) as k,
        ):
            lines, depth = self.lines - line, self.depth - k
            if self.spec.reads_on:
                ahead = self.address(line + 2 * _ROWS_AHEAD, k * self.lanes)
                square = self.lanes * tile_depth * self.spec.source.element.size
                for offset in range(0, square, CACHE_LINE):
                    (ahead + offset).prefetch(level=2)

            def move(real_lines: Count, real_depth: Count) -> None:
                rows = self._read_several(line, k, self.lanes, real_lines, tile_depth, real_depth)
                for index, step in enumerate(transpose([row.bitcast(word) for row in rows])):
                    with self.fn.when(self._before(index * step_depth, real_depth)):
                        self._write(line, k + index * step_depth, step, real_lines)

            self._whole_or_edge(lines, depth, tile_depth, move)

    def _whole_or_edge(
        self, lines: Value, depth: Value, tile_depth: int, move: Callable[[Count, Count], None]
    ) -> None:
        with self.fn.branch((lines >= self.lanes) & (depth >= tile_depth)) as (whole, edge):
            with whole:
                move(None, None)
            with edge:
                move(lines.at_most(self.lanes), depth.at_most(tile_depth))

    def _before(self, index: int, count: Count) -> Value:
        return self.fn.constant(boolean, 1) if count is None else count > index

    def _read(self, line: Value, k: Value, lanes: int, count: Count) -> Value:
        spec = self.spec
        vector = self.read(spec.source, spec.along_depth, (line, k), lanes, count)
        return self._converted(vector, line, count)

    def _converted(self, vector: Value, line: Value, count: Count) -> Value:
        spec, lanes = self.spec, vector.type.lanes
        if spec.quantizes:
            type = f32.vector(1 if spec.along_depth else lanes)
            scales = (self.scales + line * f32.size).load(type)
            inverse = 1.0 / scales
            inverse = inverse.splat(lanes) if spec.along_depth else inverse
            vector = quantize(vector, inverse, clips=True)
        if spec.flips:
            vector = (vector ^ -128).bitcast(flipped(vector.type.scalar))
            if count is not None:
                vector = first_lanes(self.fn, lanes, count).select(vector, 0)
        return vector.cast(spec.destination.element)

    def _read_several(
        self, line: Value, k: Value, number: int, present: Count, lanes: int, count: Count
    ) -> list[Value]:
        """`number` neighbouring vectors of the source. Those after the first `present` are zero."""
        vectors = []
        for index in range(number):
            offset: Operand = index if present is None else (present - 1).at_most(index)
            place = (line + offset, k) if self.spec.along_depth else (line, k + offset)
            vector = self._read(*place, lanes, count)
            vectors.append(vector if present is None else (present > index).select(vector, 0))
        return vectors

    def _write(self, line: Value, k: Value, vector: Value, count: Count) -> None:
        address = self.place(self.spec.destination, line, k)
        store_vector(self.fn, address, vector, count if self.spec.exact else None)
