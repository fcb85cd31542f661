"""Into and out of block formats: activations quantized, weights imported, and weights expanded."""

from typing import NamedTuple

from matmill.cpu.abi.window import STAGE, Window, quantize
from matmill.cpu.kernels.survey import magnitude, scale_for
from matmill.formats.blocks import WIDTH, Blocks, CodedRows, Lanes
from matmill.formats.interchange import Interchange
from matmill.formats.panels import Panels
from matmill.formats.strided import Strided
from matmill.jit.function import Function, Signature
from matmill.jit.isa import Isa
from matmill.jit.types import f32, i8, i32, u32
from matmill.jit.values import Value
from matmill.jit.vectors import Count, sweep
from matmill.targets.target import Target


class QuantizeGroups(NamedTuple):
    """Rows of activations as int8, with a scale for each group."""

    target: Target
    source: Strided
    destination: CodedRows

    @property
    def isa(self) -> Isa:
        return self.target.isa

    @property
    def signature(self) -> Signature:
        return STAGE

    def generate(self, fn: Function) -> None:
        window, rows = Window(fn), self.destination
        with fn.loop(window.lines) as line, fn.loop(window.depth, step=rows.group_size) as k:
            group = window.destination + line * window.panel_stride
            group += k // rows.group_size * rows.group_bytes
            with fn.branch(window.depth - k >= rows.padded) as (whole, short):
                with whole:
                    self._group(window, (line, k), k.like(rows.group_size), group)
                with short:
                    self._group(
                        window, (line, k), (window.depth - k).at_most(rows.group_size), group
                    )

    def _group(
        self, window: Window, place: tuple[Value, Value], length: Value, group: Value
    ) -> None:
        fn, rows, lanes = window.fn, self.destination, self.target.lanes(f32)
        line, first = place
        largest = fn.variable(fn.constant(u32.vector(lanes), 0))
        total = fn.variable(fn.constant(i32.vector(lanes), 0))

        def measure(k: Value, count: Count) -> None:
            x = window.read(self.source, True, (line, first + k), lanes, count)
            largest.value = largest.value.at_least(magnitude(x))

        sweep(fn, length, lanes, measure)
        scale = scale_for(largest.value.reduce("umax"))
        inverse = (1.0 / scale).splat(lanes)

        def convert(k: Value, count: Count) -> None:
            codes = quantize(
                window.read(self.source, True, (line, first + k), lanes, count), inverse
            )
            (group + k).store(codes)
            total.value += codes.cast(i32)

        sweep(fn, length, lanes, convert)
        with fn.loop(rows.padded, start=length) as k:
            (group + k).store(fn.constant(i8, 0))
        codes_sum = total.value.reduce("add")
        float_sum = scale * codes_sum.cast(f32) if rows.scales_sum else codes_sum.cast(f32)
        for word, value in enumerate((scale, float_sum, codes_sum * -rows.zero)):
            (group + (rows.padded + 4 * word)).store(value)


class Expand(NamedTuple):
    """Weights as floats. It writes whole blocks and whole vectors of lines."""

    target: Target
    source: Blocks
    destination: Panels

    @property
    def isa(self) -> Isa:
        return self.target.isa

    @property
    def signature(self) -> Signature:
        return STAGE

    def generate(self, fn: Function) -> None:
        window, format = Window(fn), self.source
        lanes = min(self.target.lanes(f32), self.destination.width)
        with (
            fn.loop(window.lines, step=lanes) as line,
            fn.loop(window.depth, step=format.group_size) as k,
        ):
            within, number = (
                (window.first_line + line) % WIDTH,
                (window.first_k + k) // format.step_depth,
            )
            panel = window.source + (window.first_line + line - within) * window.line_stride
            weights = Lanes(format, panel + number * format.step_stride(), within, lanes)
            self._group(window, weights, k // format.group_size % format.groups, line, k)

    def _group(self, window: Window, weights: Lanes, group: Value, line: Value, k: Value) -> None:
        fn, format = window.fn, self.source
        scale, start = weights.scale(group), window.place(self.destination, line, k)
        zero = weights.zero_point() if format.offset == "zero point" else float(format.zero)
        minimum = weights.minimum(group) if format.offset == "minimum" else -0.0
        with fn.loop(format.padded, step=format.run) as first:
            for step, words in enumerate(weights.steps(group, first)):
                for byte in range(4):
                    code = (words >> 8 * byte & 255).bitcast(i32).cast(f32)
                    value = (code - zero).multiply_add(scale, minimum)
                    index = first + (4 * step + byte)
                    with fn.when(
                        (index < format.group_size) | (format.padded == format.group_size)
                    ):
                        address = start + index * window.step_stride
                        address.store(value.cast(self.destination.element))


class Import(NamedTuple):
    """Another program's blocks as ours. The source's stride along k is from block to block."""

    isa: Isa
    source: Interchange

    @property
    def signature(self) -> Signature:
        return STAGE

    def generate(self, fn: Function) -> None:
        window, format = Window(fn), self.source.blocks
        with fn.loop(window.lines) as line, fn.loop(window.depth) as number:
            panel = window.destination + line // WIDTH * window.panel_stride
            content = self.source.read(window.address(line, number))
            format.write(panel + number * format.step_stride(), line % WIDTH, content)
