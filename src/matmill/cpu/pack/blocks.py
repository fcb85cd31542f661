"""Into and out of block formats: activations quantized, and weights expanded or decoded."""

import operator
from collections.abc import Callable
from typing import NamedTuple

from matmill.cpu.pack.records import PACK, LineAndK, PackWindow, quantize
from matmill.cpu.pack.statistics import magnitude, scale_for
from matmill.formats.blocks import WIDTH, Blocks, CodedRows, Group
from matmill.formats.lanes import Lanes
from matmill.formats.panels import Panels
from matmill.formats.strided import Strided
from matmill.jit.function import Function, signed
from matmill.jit.types import Type, f32, i8, i16, i32, u8, u32
from matmill.jit.values import Value
from matmill.jit.vectors import Count, halved, join_lanes, sweep
from matmill.layout.axes import CACHE_LINE
from matmill.targets.target import Target

#: In bytes: the hardware's prefetcher stops at the end of a page.
_AHEAD = 4096
#: So few values cost less to quantize than their scale and their sum take to find.
_SHORT_GROUP = 32


class QuantizeGroups(NamedTuple):
    """Rows of activations as int8, with a scale for each block."""

    target: Target
    source: Strided
    destination: CodedRows

    @signed(PACK)
    def generate(self, fn: Function) -> None:
        window, rows = PackWindow(fn), self.destination
        block_size = rows.groups * rows.group_size
        lanes = self.target.lanes(f32)
        is_plain = rows.groups == 1 and rows.group_size == rows.padded == _SHORT_GROUP
        with fn.loop(window.lines) as line:
            start, done = window.destination + line * window.panel_stride, window.depth.like(0)
            if is_plain and not self.source.has_gaps:
                done = window.depth - window.depth % (lanes * block_size)
                with fn.loop(done, step=lanes * block_size) as k:
                    self._abreast(window, (line, k), start + k // block_size * rows.group_bytes)
            with fn.loop(window.depth, start=done, step=block_size) as k:
                self._block(window, (line, k), start + k // rows.group_size * rows.group_bytes)

    def _block(self, window: PackWindow, place: LineAndK, start: Value) -> None:
        fn, rows, (line, k) = window.fn, self.destination, place
        block_size = k.like(rows.groups * rows.group_size)
        if rows.groups > 1:  # Such blocks are never cut short.
            scale = self._scale(window, place, block_size)
            with fn.loop(rows.groups) as group:
                own, size = (line, k + group * rows.group_size), k.like(rows.group_size)
                self._group(window, own, size, scale, start + group * rows.group_bytes)
            return
        lengths = block_size, (window.depth - k).at_most(block_size)
        with fn.branch(window.depth - k >= rows.padded) as whole_and_short:
            for arm, length in zip(whole_and_short, lengths, strict=True):
                with arm:
                    self._group(window, place, length, self._scale(window, place, length), start)

    def _abreast(self, window: PackWindow, place: LineAndK, start: Value) -> None:
        """A group for each lane, so that they share the reductions and the divisions."""
        fn, rows, lanes = window.fn, self.destination, self.target.lanes(f32)
        (line, first), size = place, self.target.vector_bytes
        totals, words = fn.stack(lanes * size, size), fn.stack(3 * size, size)

        def read(group: Value) -> Value:
            own = line, first + group * rows.group_size
            return window.read(self.source, True, own, rows.group_size, None)

        def joined(type: Type, join: Callable[[Value, Value], Value]) -> Value:
            vectors = [(totals + n * size).load(type.vector(lanes)) for n in range(lanes)]
            return join_lanes(vectors, join)[0]

        with fn.loop(lanes) as group:
            (totals + group * size).store(halved(magnitude(read(group)), lanes, Value.at_least))
        scales = scale_for(joined(u32, Value.at_least))
        words.store(1.0 / scales)
        # The last two codes of each step are summed in the upper halves, if they are wanted apart.
        shifts = fn.table(i32, (16 * rows.is_halved * (lane % 4 > 1) for lane in range(lanes)))
        with fn.loop(lanes) as group:
            inverse = (words + group * f32.size).load(f32).splat(rows.group_size)
            codes = quantize(read(group), inverse)
            (start + group * rows.group_bytes).store(codes)
            (totals + group * size).store(halved(codes.cast(i32), lanes, operator.add) << shifts)
        sums = both = joined(i32, operator.add)
        starts = sums * -rows.zero
        if rows.is_halved:
            low = both << 16 >> 16
            sums = low + (high := (both - low) >> 16)
            starts = (low * -rows.zero & 0xFFFF) | high * -rows.zero << 16
        float_sums = scales * sums.cast(f32) if rows.scales_sum else sums.cast(f32)
        for word, values in enumerate((scales, float_sums, starts)):
            (words + word * size).store(values)
        with fn.loop(lanes) as group:
            for word in range(3):
                value = (words + (word * size + group * i32.size)).load(i32)
                (start + (group * rows.group_bytes + rows.padded + 4 * word)).store(value)

    def _scale(self, window: PackWindow, place: tuple[Value, Value], length: Value) -> Value:
        fn, lanes, (line, first) = window.fn, self.target.lanes(f32), place
        largest = fn.variable(fn.constant(u32.vector(lanes), 0))

        def measure(k: Value, count: Count) -> None:
            x = window.read(self.source, True, (line, first + k), lanes, count)
            largest.value = largest.value.at_least(magnitude(x))

        sweep(fn, length, lanes, measure)
        return scale_for(largest.value.reduce("umax"))

    def _group(
        self, window: PackWindow, place: LineAndK, length: Value, scale: Value, group: Value
    ) -> None:
        fn, rows, lanes = window.fn, self.destination, self.target.lanes(f32)
        (line, first), inverse = place, (1.0 / scale).splat(lanes)
        total = fn.variable(fn.constant(i32.vector(lanes), 0))

        def convert(k: Value, count: Count) -> None:
            values = window.read(self.source, True, (line, first + k), lanes, count)
            codes = quantize(values, inverse)
            (group + k).store(codes)
            total.value += codes.cast(i32)

        sweep(fn, length, lanes, convert)
        with fn.loop(rows.padded, start=length) as k:
            (group + k).store(fn.constant(i8, 0))
        by_place = halved(total.value, 4, operator.add)
        halves = by_place.shuffle([0, 2]) + by_place.shuffle([1, 3])
        codes_sum = halves[0] + halves[1]
        float_sum = scale * codes_sum.cast(f32) if rows.scales_sum else codes_sum.cast(f32)
        start = (halves * -rows.zero).cast(i16) if rows.is_halved else codes_sum * -rows.zero
        for word, value in enumerate((scale, float_sum, start)):
            (group + (rows.padded + 4 * word)).store(value)


class Expand(NamedTuple):
    """Weights as floats. It writes whole blocks and whole vectors of lines."""

    target: Target
    source: Blocks
    destination: Panels

    @signed(PACK)
    def generate(self, fn: Function) -> None:
        window, format = PackWindow(fn), self.source
        lanes = min(self.target.lanes(f32), self.destination.width)
        with (
            fn.loop(window.lines, step=lanes) as line,
            fn.loop(window.depth, step=format.group_size * format.groups_in_run) as k,
        ):
            within = (window.first_line + line) % WIDTH
            number = (window.first_k + k) // format.step_depth
            panel = window.source + (window.first_line + line - within) * window.line_stride
            weights = Lanes(format, panel + number * format.step_stride(), within, lanes)
            for group in format.groups_from(k // format.group_size % format.groups):
                self._group(window, weights, group, line, k + group.place * format.group_size)

    def _group(
        self, window: PackWindow, weights: Lanes, group: Group, line: Value, k: Value
    ) -> None:
        fn, format = window.fn, self.source
        scale, start = weights.block_scale(), window.place(self.destination, line, k)
        zero = weights.zero_point() if format.offset == "zero point" else float(format.zero)
        minimum = weights.block_minimum() if format.offset == "minimum" else -0.0
        if format.groups > 1:
            scale *= weights.group_scale(group.number).cast(f32)
            if format.offset:
                minimum *= weights.group_minimum(group.number).cast(f32)
        with fn.loop(format.padded, step=format.run) as first:
            for step, words in enumerate(weights.steps(group, first)):
                for byte in range(4):
                    code = (words >> 8 * byte & 255).bitcast(i32).cast(f32)
                    value = (code - zero).multiply_add(scale, minimum)
                    index = first + (4 * step + byte)
                    is_real = (index < format.group_size) | (format.padded == format.group_size)
                    with fn.when(is_real):
                        address = start + index * window.step_stride
                        address.store(value.cast(self.destination.element))


class Decode(NamedTuple):
    """Each level as a byte, with the other fields as they are. It writes whole panels."""

    target: Target
    source: Blocks

    @property
    def destination(self) -> Blocks:
        return self.source._replace(in_bytes=True)

    @signed(PACK)
    def generate(self, fn: Function) -> None:
        window, format = PackWindow(fn), self.source
        with (
            fn.loop(window.lines, step=WIDTH) as line,
            fn.loop(window.depth, step=format.step_depth) as k,
        ):
            source = window.source + (window.first_line + line) * window.line_stride
            source += (window.first_k + k) // format.step_depth * format.step_stride()
            block = window.destination + line // WIDTH * window.panel_stride
            block += k // format.step_depth * self.destination.step_stride()
            fields_bytes = format.step_stride() - WIDTH * u32.size * format.fields["codes"][1]
            for offset in range(0, fields_bytes, WIDTH):
                (block + offset).store((source + offset).load(u8.vector(WIDTH)))
            for group in format.each_group(fn):
                with fn.loop(format.padded, step=format.run) as first:
                    self._run(source, block, group, first)

    def _run(self, source: Value, block: Value, group: Group, first_k: Value) -> None:
        format, lanes = self.source, self.target.lanes(u32)
        first_step = (first_k + group.number * format.padded) // 4
        for offset in range(0, WIDTH * format.run_in_group * format.bits // 8, CACHE_LINE):
            codes = format.address(source, "codes", first_step * format.bits // 8, 0)
            (codes + (offset + _AHEAD)).prefetch(level=2)
        for line in range(0, WIDTH, lanes):
            for step, words in enumerate(Lanes(format, source, line, lanes).steps(group, first_k)):
                self.destination.address(block, "codes", first_step + step, line).store(words)
