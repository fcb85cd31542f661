"""Winograd's transforms of one tile, with lanes across the channels."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from matmill.cpu.gemm.kernels.tile import DOT
from matmill.formats.winograd import PAIRS, TILES, divisors, points_for
from matmill.jit.function import Function, Signature
from matmill.jit.records import Field, Nested, Record
from matmill.jit.types import Type, pointer
from matmill.jit.values import Value
from matmill.targets.target import Target


class Side(Record):
    """One of a tile's two axes. Only the pixels from `first` to before `end` exist."""

    step = Field()
    first = Field()
    end = Field()


class TileCall(Record):
    """Both the pixels and the points have room for whole vectors."""

    corner = Field(pointer)
    sides = Nested(Side, 2)
    channels = Field()
    points = Field(pointer)
    point_pitch = Field()
    zeros = Field(pointer)
    #: Set by `FromPoints` if it stores a NaN or an infinity.
    is_spoilt = Field()


class ToPoints(NamedTuple):
    """From the pixels that a tile reads to its values at the points."""

    target: Target
    type: Type
    tile: tuple[int, int]

    @property
    def signature(self) -> Signature:
        return DOT

    def generate(self, fn: Function) -> None:
        fn.align_spills()
        call, type = TileCall(fn.arguments[0]), self.type.vector(self.target.lanes(self.type))
        down, across = (_places(call.sides[i], len(points_for(n))) for i, n in enumerate(self.tile))
        columns = [
            [
                (has_row & has_column).select(call.corner + (y + x), call.zeros)
                for y, has_row in down
            ]
            for x, has_column in across
        ]
        points, pitch = call.points, call.point_pitch
        with fn.loop(call.channels * self.type.size, step=type.size) as offset:
            pixels = [[(pixel + offset).load(type) for pixel in column] for column in columns]
            place = points + offset
            for row in zip(*map(_evaluated, pixels), strict=True):
                for value in _evaluated(row):
                    place.store(value)
                    place += pitch


class FromPoints(NamedTuple):
    """From a tile's products at the points to its outputs."""

    target: Target
    type: Type
    tile: tuple[int, int]

    @property
    def signature(self) -> Signature:
        return DOT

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


def _places(side: Side, count: int) -> list[tuple[Value, Value]]:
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
    """Each point's is the dot of x with a polynomial that vanishes at all other finite points."""
    if len(x) == 1:
        return list(x)
    pairs = PAIRS[: len(x) // 2 - 1]

    def vanishing(start: int, roots: Sequence[float]) -> Value:
        """For t**start times the product of (t**2 - root**2)."""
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
