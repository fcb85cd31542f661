"""Winograd's method: the transforms of a tile, and one product of all tiles at each point."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from matmill.cpu.conv.kernels.box import Box, dotted, nested_loops
from matmill.cpu.conv.records import AXES, FIRST_LINE, MOST_ROWS, TRANSFORMED
from matmill.cpu.gemm.kernels.tile import MICROKERNEL, KernelCall
from matmill.cpu.runtime.job import Integer
from matmill.formats.winograd import PAIRS, TILES, divisors, points_for
from matmill.jit.function import Function, signed
from matmill.jit.records import Field, Nested, Record
from matmill.jit.types import Type, pointer
from matmill.jit.values import Value
from matmill.targets.target import Target

#: The axes before those of a tile.
_OUTER = AXES - 2


class TransformSide(Record):
    """One of a tile's two axes. Only the pixels from `first` to before `end` exist."""

    step = Field()
    first = Field()
    end = Field()


class TileCall(Record):
    """Both the pixels and the points have room for whole vectors."""

    corner = Field(pointer)
    sides = Nested(TransformSide, 2)
    channels = Field()
    points = Field(pointer)
    point_pitch = Field()
    zeros = Field(pointer)
    #: Set by `FromPoints` if it stores a NaN or an infinity.
    is_spoilt = Field()


class ToPoints(NamedTuple):
    """The input transform: from the pixels of a tile to its values at the points."""

    target: Target
    type: Type
    tile: tuple[int, int]
    #: The type of the pixels.
    source: Type

    @signed(MICROKERNEL)
    def generate(self, fn: Function) -> None:
        fn.align_spills()
        call, type = TileCall(fn.arguments[0]), self.source.vector(self.target.lanes(self.type))
        down, across = (_places(call.sides[i], len(points_for(n))) for i, n in enumerate(self.tile))
        columns = [
            [(has_y & has_x).select(call.corner + (y + x), call.zeros) for y, has_y in down]
            for x, has_x in across
        ]
        points, pitch = call.points, call.point_pitch
        with fn.loop(call.channels * self.source.size, step=type.size) as offset:
            pixels = [[(x + offset).load(type).cast(self.type) for x in xs] for xs in columns]
            place = points + offset * (self.type.size // self.source.size)
            for row in zip(*map(_evaluated, pixels), strict=True):
                for value in _evaluated(row):
                    place.store(value)
                    place += pitch


class FromPoints(NamedTuple):
    """The output transform: from a tile's products at the points to its pixels."""

    target: Target
    type: Type
    tile: tuple[int, int]

    @signed(MICROKERNEL)
    def generate(self, fn: Function) -> None:
        fn.align_spills()
        call, type = TileCall(fn.arguments[0]), self.type.vector(self.target.lanes(self.type))
        height, width = (len(points_for(n)) for n in self.tile)
        down, across = (_places(call.sides[i], n) for i, n in enumerate(self.tile))
        total = fn.variable(fn.constant(type, 0))
        with fn.loop(call.channels * self.type.size, step=type.size) as offset:
            read = _reader(call.points + offset, call.point_pitch, type)
            rows = [_interpolated([read() for _ in range(width)]) for _ in range(height)]
            corner = call.corner + offset
            for column, (x, has_column) in zip(zip(*rows, strict=True), across, strict=True):
                with fn.when(has_column):
                    values = _interpolated(column)
                    total.value += sum(values[1:], values[0])
                    for value, (y, has_row) in zip(values, down, strict=True):
                        with fn.when(has_row):
                            (corner + (y + x)).store(value)
        with fn.when((total.value * 0.0 != 0.0).reduce("or")):
            call.is_spoilt = 1


def _places(side: TransformSide, count: int) -> list[tuple[Value, Value]]:
    """Each pixel's offset, and whether it exists."""
    step, first, end = side.step, side.first, side.end
    return [(step * i, (first <= i) & (end > i)) for i in range(count)]


def _reader(start: Value, pitch: Value, type: Type) -> Callable[[], Value]:
    def read() -> Value:
        nonlocal start
        value, start = start.load(type), start + pitch
        return value

    return read


def _evaluated(x: Sequence[Value]) -> list[Value]:
    """At each point: x times a polynomial that vanishes at all other finite points."""
    if len(x) == 1:
        return list(x)
    pairs = PAIRS[: len(x) // 2 - 1]

    def vanishing(start: int, roots: Sequence[float]) -> Value:
        """Evaluate for the polynomial t**start times the product of (t**2 - root**2)."""
        if not roots:
            return x[start]
        low, high = vanishing(start, roots[1:]), vanishing(start + 2, roots[1:])
        return low.multiply_add(-(roots[0] ** 2), high)

    values = [vanishing(0, pairs)]
    for p in pairs:
        odd, even = (vanishing(start, [q for q in pairs if q != p]) for start in (1, 2))
        values += [odd.multiply_add(p, even), odd.multiply_add(-p, even)]
    return [*values, vanishing(1, pairs)]


def _interpolated(products: Sequence[Value]) -> list[Value]:
    """Output i is the sum of each product times its point to the power of i."""
    if len(products) == 1:
        return list(products)
    at_zero, *finite, at_infinity = products
    tile = len(finite)
    # The weights were divided as for the largest tile.
    amends = [a / b for a, b in zip(divisors(TILES[-1]), divisors(tile), strict=False)]
    by_parity = [(a + b, a - b) for a, b in zip(finite[0::2], finite[1::2], strict=True)]
    outputs = []
    for i in range(tile):
        terms = [(at_zero, amends[0])] if i == 0 else [(at_infinity, 1.0)] if i == tile - 1 else []
        for pair, p, amend in zip(by_parity, PAIRS, amends[1::2], strict=False):
            terms.append((pair[i % 2], amend * p**i))
        (total, factor), *others = terms
        total = total if factor == 1 else total * factor
        for value, factor in others:
            total = total + value if factor == 1 else value.multiply_add(factor, total)
        outputs.append(total)
    return outputs


class Tiles:
    def __init__(self, box: Box) -> None:
        self.fn, self.box, self.job, self.plan = box.fn, box, box.job, box.job.winograd
        self.sizes = [box.pixels.like(1)] * _OUTER + [self.plan.tile[i].value for i in range(2)]
        self.counts = [(n + m - 1) // m for n, m in zip(box.counts, self.sizes, strict=True)]
        self.call = TileCall(self.fn.stack(TileCall.size))

    def transform(self, origin: Value) -> None:
        """Fill the inputs at each point. `origin` is the corner of the box's first patch."""
        box, plan, call = self.box, self.plan, self.call
        steps = [axis.output_step for axis in box.axes]
        call.points, call.point_pitch = box.scratch + plan.inputs, plan.input_point_pitch
        call.channels, call.zeros = self.job.channels, box.scratch + self.job.zeros
        with self._each(plan.input_pitch) as pixel:
            call.corner = origin + dotted(pixel, steps)
            for axis in range(_OUTER, AXES):
                side, start = call.sides[axis - _OUTER], box.starts[axis] + pixel[axis]
                side.step, side.first, side.end = steps[axis], -start, box.axes[axis].length - start
            self.fn.call(plan.to_points, MICROKERNEL, call.address)

    def multiply(self, sums: Value) -> Value:
        """Fill the box's sums, a panel at a time, and tell whether any is not finite."""
        box, job, plan, call = self.box, self.job, self.plan, self.call
        strides, call.is_spoilt = box.dense_strides(job.sums_pitch), 0
        with self.fn.loop(box.columns, step=job.width) as column:
            call.channels = (box.columns - column).at_most(job.width)
            self._multiply_panel(box.item.number(FIRST_LINE) + column, call.channels)
            call.points, call.point_pitch = box.scratch + plan.products, plan.product_point_pitch
            with self._each(job.width * job.sum_bytes) as pixel:
                call.corner = sums + (dotted(pixel, strides) + column * job.sum_bytes)
                for axis in range(_OUTER, AXES):
                    side = call.sides[axis - _OUTER]
                    side.step, side.first = strides[axis], 0
                    side.end = box.counts[axis] - pixel[axis]
                self.fn.call(plan.from_points, MICROKERNEL, call.address)
        return call.is_spoilt != 0

    def _multiply_panel(self, line: Value, columns: Value) -> None:
        """The tiles are cut into passes as evenly as can be. Those prefetch the next point's."""
        fn, box, job, plan = self.fn, self.box, self.job, self.plan
        tiles = math.prod(self.counts[1:], start=self.counts[0])
        passes = (tiles + plan.most_rows - 1) // plan.most_rows
        short, tall_passes = tiles // passes, tiles % passes
        dots = plan.dots[(columns < job.width).select(MOST_ROWS + 1, 0)]
        panel = box.item.address(TRANSFORMED) + line * job.channels * job.sum_bytes
        matrices = Integer(box.item.job.address + plan.matrices)

        call = KernelCall(fn.stack(KernelCall.size))
        call.partial.start = call.addend.start = call.claimed.start = 0
        call.depth, call.warms = job.channels, 0
        call.lhs.stride, call.out.stride = plan.input_pitch, job.width * job.sum_bytes
        call.rhs.stride, call.rhs.next = columns * job.sum_bytes, 0
        call.ahead.stride = (call.rhs.stride + passes - 1) // passes
        call.ahead.next = call.ahead.stride * job.channels
        with fn.loop(plan.points) as point:
            call.rhs.start = panel + matrices[point].value
            call.ahead.start = panel + matrices[point + 1].value
            call.lhs.start = box.scratch + (plan.inputs + point * plan.input_point_pitch)
            call.out.start = box.scratch + (plan.products + point * plan.product_point_pitch)
            for height, count in ((short + 1, tall_passes), (short, passes - tall_passes)):
                with fn.when(count > 0):
                    call.tiles = count
                    call.lhs.next, call.out.next = (x.stride * height for x in (call.lhs, call.out))
                    fn.call(dots[height].value, MICROKERNEL, call.address)
                    for rows in (call.lhs, call.out, call.ahead):
                        rows.start += rows.next * count

    @contextmanager
    def _each(self, pitch: Value) -> Iterator[list[Value]]:
        """Loop over the tiles' first pixels, and move the call's points along."""
        with nested_loops(self.fn, self.counts) as index:
            yield [i * size for i, size in zip(index, self.sizes, strict=True)]
            self.call.points += pitch
