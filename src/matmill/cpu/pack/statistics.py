"""One number for each line of an operand: its sum, or the scale that makes it int8."""

from typing import NamedTuple

from matmill.cpu.pack.records import LARGEST_CODE, PACK, PackWindow
from matmill.formats.panels import Panels
from matmill.formats.strided import Strided
from matmill.jit.function import Function, signed
from matmill.jit.types import Type, f32, u32
from matmill.jit.values import Value
from matmill.jit.vectors import Count, load_vector, store_vector, sweep
from matmill.targets.target import Target


def magnitude(x: Value) -> Value:
    """|x| as the bits of a float32. In their order, NaN lies above infinity and so is not lost."""
    return abs(x.cast(f32)).bitcast(u32)


def scale_for(largest: Value) -> Value:
    """The scale that takes a magnitude to 127. It always has an inverse."""
    return (largest.bitcast(f32) / float(LARGEST_CODE)).at_least(2.0**-126)


class LineStatistic(NamedTuple):
    """Row sums or absmax. If the window's `scales` is not null, it continues earlier results."""

    target: Target
    source: Strided | Panels
    along_depth: bool
    #: An integer type for sums, which wrap. float32 for scales.
    result: Type
    #: A factor for sums.
    times: int = 1

    @signed(PACK)
    def generate(self, fn: Function) -> None:
        window, sums, size = PackWindow(fn), self.result.is_integer, self.result.size
        lanes = self.target.lanes(self.result)
        if isinstance(self.source, Panels):
            lanes = min(lanes, self.source.width)
        type = (self.result if sums else u32).vector(lanes)

        def include(total: Value, line: Value, k: Value, count: Count) -> Value:
            x = window.read(self.source, self.along_depth, (line, k), lanes, count)
            return total + x.cast(self.result) if sums else total.at_least(magnitude(x))

        def merged(total: Value, earlier: Value) -> Value:
            if sums:
                return total * self.times + earlier
            return scale_for(total).bitcast(u32).at_least(earlier)

        resumes = window.scales != 0
        if self.along_depth:
            with fn.loop(window.lines) as line:
                total = fn.variable(fn.constant(type, 0))

                def step(k: Value, count: Count) -> None:
                    total.value = include(total.value, line, k, count)

                sweep(fn, window.depth, lanes, step)
                address = window.destination + line * size
                earlier = resumes.select(address.load(type.scalar), 0)
                address.store(merged(total.value.reduce("add" if sums else "umax"), earlier))
            return

        # Lines run across the lanes. Their totals wait in the destination for the next few k.
        with fn.loop(window.depth.at_least(1), step=32) as first:

            def some_lines(line: Value, count: Count) -> None:
                total = fn.variable(fn.constant(type, 0))
                with fn.loop((first + 32).at_most(window.depth), start=first) as k:
                    total.value = include(total.value, line, k, count)
                address = window.destination + line * size
                earlier = (resumes | (first > 0)).select(load_vector(fn, address, type, count), 0)
                store_vector(fn, address, merged(total.value, earlier), count)

            sweep(fn, window.lines, lanes, some_lines)
