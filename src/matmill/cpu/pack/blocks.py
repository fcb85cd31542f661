"""Into and out of block formats: activations quantized, and weights expanded or decoded."""

import operator
from typing import NamedTuple

from matmill.cpu.pack.records import PACK, LineAndK, PackWindow, quantize
from matmill.cpu.pack.statistics import magnitude, scale_for
from matmill.formats.blocks import WIDTH, Blocks, CodedRows, Group
from matmill.formats.lanes import Lanes
from matmill.formats.panels import Panels
from matmill.formats.strided import Strided
from matmill.jit.function import Function, signed
from matmill.jit.types import f32, i8, i16, i32, u8, u32
from matmill.jit.values import Value
from matmill.jit.vectors import Count, halved, sweep
from matmill.layout.axes import CACHE_LINE
from matmill.targets.target import Target

#: In bytes: the hardware's prefetcher stops at the end of a page.
_AHEAD = 4096


class QuantizeGroups(NamedTuple):
    """Rows of activations as int8, with a scale for each block."""

    target: Target
    source: Strided
    destination: CodedRows

    @signed(PACK)
    def generate(self, fn: Function) -> None:
        window, rows = PackWindow(fn), self.destination
        block_size = rows.groups * rows.group_size
        with fn.loop(window.lines) as line, fn.loop(window.depth, step=block_size) as k:
            start = window.destination + line * window.panel_stride
            start += k // rows.group_size * rows.group_bytes
            if rows.groups > 1:  # Such blocks are never cut short.
                scale = self._scale(window, (line, k), k.like(block_size))
                with fn.loop(rows.groups) as group:
                    place, size = (line, k + group * rows.group_size), k.like(rows.group_size)
                    self._group(window, place, size, scale, start + group * rows.group_bytes)
                return
            lengths = k.like(block_size), (window.depth - k).at_most(block_size)
            with fn.branch(window.depth - k >= rows.padded) as whole_and_short:
                for arm, length in zip(whole_and_short, lengths, strict=True):
                    with arm:
                        scale = self._scale(window, (line, k), length)
                        self._group(window, (line, k), length, scale, start)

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
