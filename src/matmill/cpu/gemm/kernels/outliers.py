"""int8 activations whose few outliers do not spoil the rest of their row.

A row's scale is fitted to its ordinary values, and the packer clips the others to 127.
`FindOutliers` lists what each of those loses, and `AddOutliers` adds that times its weights to the
sums. The scale is the plain one over a power of two, so a value that was exact stays exact.

The results are planes with a word for each row: the scales, the counts, and then the k and the
excess of each outlier in turn.
"""

from typing import NamedTuple

from matmill.cpu.gemm.records import ADD_OUTLIERS, Outliers
from matmill.cpu.pack.records import LARGEST_CODE, PACK, PackWindow, clipped
from matmill.cpu.pack.statistics import magnitude, scale_for
from matmill.formats.panels import Panels
from matmill.formats.strided import Strided
from matmill.jit.function import Function, signed
from matmill.jit.types import Type, boolean, f32, i32, i64, u32
from matmill.jit.values import Operand, Value
from matmill.jit.vectors import Count, halved, load_vector, store_vector, sweep
from matmill.targets.target import Target

#: An outlier is more than so many times its row's mean magnitude. Normal values never are.
_RATIO = 16
#: Each costs as much as some 20 other k. With so many, a row's list takes 512 bytes.
_MOST_OUTLIERS = 63
#: The sizes of a row's codes add up to no more than this, so that its sums fit int32.
_LARGEST_TOTAL = 1 << 23
#: A sum of magnitudes in another order is off by less than this, up to the longest k.
_DOUBT = 1.02
#: Rows that are read across are visited for so many k at a time.
_VISIT = 32
_MANTISSA_BITS = 23
_SCALE, _COUNT, _FIRST_OUTLIER = range(3)


def most_outliers(depth: int) -> int:
    return min(depth // _RATIO, _MOST_OUTLIERS)


def planes_for(outliers: int) -> int:
    return _FIRST_OUTLIER + 2 * outliers if outliers else 1


class _Listing(NamedTuple):
    """The addresses of one row's results."""

    scale: Value
    plane: Value

    @property
    def found(self) -> Value:
        return self.scale + self.plane * _COUNT

    def outlier(self, number: Value) -> tuple[Value, Value]:
        """The addresses of an outlier's k and of its excess."""
        place = self.scale + self.plane * (2 * number + _FIRST_OUTLIER)
        return place, place + self.plane


class FindOutliers(NamedTuple):
    """Finds each row's scale and outliers. `panel_stride` leads from plane to plane."""

    target: Target
    source: Strided
    along_depth: bool

    @signed(PACK)
    def generate(self, fn: Function) -> None:
        window = PackWindow(fn)
        per_total = float(_RATIO) / window.depth.cast(f32)
        if not self.along_depth:
            self._total_across(fn, window)
        with fn.loop(window.lines) as line:
            listing = _Listing(window.destination + line * f32.size, window.panel_stride)
            row = _Row(fn, window, self, line)
            if self.along_depth:
                row.measure(listing, per_total)
            else:  # Only a total in the row's own order may decide, or strides would change bits.
                largest, total = listing.scale.load(u32), listing.found.load(f32)
                listing.scale.store(scale_for(largest))
                listing.found.store(fn.constant(i32, 0))
                is_ordinary = largest.bitcast(f32) * _DOUBT <= total * per_total
                with fn.when(~is_ordinary | (total > 2.0**126)):
                    row.measure(listing, per_total)

    def _total_across(self, fn: Function, window: PackWindow) -> None:
        """Leave each row's largest magnitude in the first plane, and their total in the second."""
        lanes = self.target.lanes(f32)
        with fn.loop(window.depth, step=_VISIT) as first:

            def some_lines(line: Value, count: Count) -> None:
                listing = _Listing(window.destination + line * f32.size, window.panel_stride)
                places = (listing.scale, u32), (listing.found, f32)
                so_far = (load_vector(fn, at, type.vector(lanes), count) for at, type in places)
                largest, total = (fn.variable((first > 0).select(x, 0)) for x in so_far)
                with fn.loop((first + _VISIT).at_most(window.depth), start=first) as k:
                    size = magnitude(window.read(self.source, False, (line, k), lanes, count))
                    largest.value = largest.value.at_least(size)
                    total.value += size.bitcast(f32)
                store_vector(fn, listing.scale, largest.value, count)
                store_vector(fn, listing.found, total.value, count)

            sweep(fn, window.lines, lanes, some_lines)


class _Row:
    """The passes along one row. All but the first are for a row that has outliers."""

    def __init__(self, fn: Function, window: PackWindow, kernel: FindOutliers, line: Value) -> None:
        self.fn, self.window, self.line = fn, window, line
        spaced = kernel.source._replace(spacing="spaced")
        self.source = kernel.source if kernel.along_depth else spaced
        self.room = (window.depth // _RATIO).at_most(_MOST_OUTLIERS)
        self.lanes = 2 * kernel.target.lanes(f32)  # One chain of additions would wait on itself.

    def measure(self, listing: _Listing, per_total: Value) -> None:
        fn = self.fn
        largest, total = self._largest_and_total()
        limit = (total * per_total).at_least(2.0**-126)
        listing.scale.store(scale_for(largest))
        listing.found.store(fn.constant(i32, 0))
        with fn.when(largest.bitcast(f32) > limit):
            least = (total * (LARGEST_CODE / _LARGEST_TOTAL)).at_least(2.0**-119)
            ordinary = self._largest_ordinary(limit).at_least(least.bitcast(u32)).at_most(largest)
            halvings = (largest - ordinary) >> _MANTISSA_BITS
            with fn.when(halvings != 0):
                listing.scale.store(scale := scale_for(largest - (halvings << _MANTISSA_BITS)))
                self._list(listing, 1.0 / scale)

    def _read(self, k: Value, count: Count) -> Value:
        return self.window.read(self.source, True, (self.line, k), self.lanes, count).cast(f32)

    def _zeros(self, type: Type) -> Value:
        return self.fn.constant(type.vector(self.lanes), 0)

    def _largest_and_total(self) -> tuple[Value, Value]:
        largest, total = self.fn.variable(self._zeros(u32)), self.fn.variable(self._zeros(f32))

        def include(k: Value, count: Count) -> None:
            size = magnitude(self._read(k, count))
            largest.value = largest.value.at_least(size)
            total.value += size.bitcast(f32)

        sweep(self.fn, self.window.depth, self.lanes, include)
        return largest.value.reduce("umax"), halved(total.value, 1, Value.__add__)

    def _largest_ordinary(self, first_limit: Value) -> Value:
        """The limit is doubled until the list has room for all that lie beyond it."""
        fn, room = self.fn, self.room.cast(u32)
        limit, beyond = fn.variable(first_limit), fn.variable(room + 1)
        largest = fn.variable(self._zeros(u32))
        with fn.repeat(lambda: beyond.value > room):
            largest.value, counts = self._zeros(u32), fn.variable(self._zeros(u32))

            def include(k: Value, count: Count) -> None:
                size = magnitude(self._read(k, count))
                is_beyond = size > limit.value.bitcast(u32).splat(self.lanes)
                largest.value = largest.value.at_least(is_beyond.select(size.like(0), size))
                counts.value += is_beyond.cast(u32)

            sweep(fn, self.window.depth, self.lanes, include)
            beyond.value = counts.value.reduce("add")
            limit.value *= 2.0
        return largest.value.reduce("umax")

    def _list(self, listing: _Listing, inverse: Value) -> None:
        fn, found = self.fn, self.fn.variable(0)
        lane_values = fn.stack(self.lanes * f32.size)

        def include(k: Value, count: Count) -> None:
            codes = self._read(k, count) * inverse.splat(self.lanes)
            is_clipped = abs(codes) >= LARGEST_CODE + 0.5
            left = fn.variable(is_clipped.bitcast(Type("uint", self.lanes)).cast(i64))
            lane_values.store(codes)
            # The list is full only if another thread is writing to the row.
            with fn.repeat(lambda: (left.value != 0) & (found.value < self.room)):
                lane = fn.intrinsic("cttz.i64", i64, left.value, fn.constant(boolean, 1))
                code = (lane_values + lane * f32.size).load(f32)
                half = (code > 0.0).select(code.like(0.5), -0.5)
                place, excess = listing.outlier(found.value)
                place.store((k + lane).cast(i32))
                excess.store((code - clipped(code) + half).cast(i32))
                found.value += 1
                left.value &= left.value - 1

        sweep(fn, self.window.depth, self.lanes, include)
        listing.found.store(found.value.cast(i32))


class AddOutliers(NamedTuple):
    """Adds the outliers' products to a block of int32 sums, whose rows have room for vectors."""

    target: Target
    weights: Panels
    has_dense_rows: bool

    @signed(ADD_OUTLIERS)
    def generate(self, fn: Function) -> None:
        address, scales, matrix, sums, rows, first_column, columns = fn.arguments
        record = Outliers(address)
        shape, plane, row_stride = (record.lines, record.depth), record.plane, record.row_stride
        lanes = min(self.target.lanes(i32), self.weights.width) if self.has_dense_rows else 1
        step: Operand = i32.size if self.has_dense_rows else record.column_stride

        def add(row: Value, listing: _Listing, column: Value, lanes: int) -> None:
            place, line = sums + (row * row_stride + column * step), first_column + column
            total = fn.variable(place.load(i32.vector(lanes)))
            with fn.loop(listing.found.load(i32).cast(i64)) as number:
                k, excess = (at.load(i32) for at in listing.outlier(number))
                w = self.weights.read(matrix, shape, line, k.cast(u32).cast(i64), lanes)
                total.value += w.cast(i32) * excess.splat(lanes)
            place.store(total.value)

        # Finding a weight costs more than multiplying a vector, so whole panels go at once.
        width = self.weights.width if self.has_dense_rows else 1
        in_panels = (first_column % width == 0).select(columns - columns % width, 0)
        with fn.loop(rows) as row:
            listing = _Listing(scales + row * f32.size, plane)
            with fn.when(listing.found.load(i32) != 0):
                with fn.loop(in_panels, step=width) as column:
                    add(row, listing, column, width)
                with fn.loop(columns, start=in_panels, step=lanes) as column:
                    add(row, listing, column, lanes)
