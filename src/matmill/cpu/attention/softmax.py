"""What attention does to one row between its two products, and after them."""

import math
from collections.abc import Callable
from typing import NamedTuple

from matmill.cpu.attention.records import PART_VALUES
from matmill.expr.transcendental import decay
from matmill.formats.strided import Strided
from matmill.jit.function import Function
from matmill.jit.types import Type, boolean, i64, u32
from matmill.jit.values import Value
from matmill.jit.vectors import Count, first_lanes, halved, sweep, sweep_abreast

#: The lowest finite float of so many bits. As the largest score, it leaves -inf a weight of zero.
LOWEST = {32: -3.4028234663852886e38, 64: -1.7976931348623157e308}


class MaskRow(NamedTuple):
    access: Strided
    start: Value
    step: Value

    def load(self, fn: Function, key: Value, lanes: int, count: Count) -> Value:
        return self.access.load(fn, self.start + key * self.step, self.step, lanes, count)


class Weighing:
    """A row of scores has room for whole vectors, and so has a part."""

    def __init__(self, fn: Function, vector: Type, abreast: int) -> None:
        self.fn, self.vector, self.abreast = fn, vector, abreast
        self.type, self.lanes = vector.scalar, vector.lanes

    def trimmed(self, mask: MaskRow, keys: Value) -> Value:
        """How many of the keys are left without those at the end that the mask rules out."""
        fn, lanes = self.fn, self.lanes
        left, found = fn.variable(keys), fn.variable(0)
        with fn.repeat(lambda: (left.value > 0) & (found.value == 0)):
            first = (left.value - 1) & -lanes
            count = left.value - first
            loaded = mask.load(fn, first, lanes, count)
            kept = loaded if mask.access.element == boolean else loaded.cast(self.type) != -math.inf
            ends = (kept & first_lanes(fn, lanes, count)).select(
                fn.table(u32, range(1, lanes + 1)), 0
            )
            found.value = ends.reduce("umax").cast(i64)
            left.value = first + found.value
        return left.value

    def find_top(self, scores: Value, keys: Value, mask: MaskRow | None, part: Value) -> None:
        """Apply the mask, and start a part with the largest score."""
        fn = self.fn
        top = fn.variable(fn.constant(self.vector, LOWEST[self.type.bits]))

        def look(key: Value, lanes: int, count: Count) -> None:
            address = scores + key * self.type.size
            x = address.load(self.type.vector(lanes))
            if mask and mask.access.element == boolean:
                x = mask.load(fn, key, lanes, count).select(x, -math.inf)
            elif mask:
                x += mask.load(fn, key, lanes, count).cast(self.type)
            if count is not None:
                x = first_lanes(fn, lanes, count).select(x, -math.inf)
            if mask or count is not None:
                address.store(x)
            top.value = top.value.at_least(halved(x, self.lanes, Value.at_least))

        has_gaps = mask and mask.access.has_gaps
        sweep_abreast(fn, keys, self.lanes, 1 if has_gaps else 4, look)
        part.store(halved(top.value, 1, Value.at_least))

    def weigh(self, scores: Value, keys: Value, padded: Value, part: Value) -> None:
        """Turn the scores into weights, with zeros up to `padded`, and note their sum."""
        fn, size, top = self.fn, self.type.size, part.load(self.type)
        total, whole = (
            fn.variable(fn.constant(self.vector, 0)),
            keys + (self.lanes - 1) & -self.lanes,
        )

        def convert(key: Value, lanes: int) -> None:
            address = scores + key * size
            weights = decay(address.load(self.type.vector(lanes)) - top.splat(lanes), flushes=True)
            address.store(weights)
            for first in range(0, lanes, self.lanes):  # In turn, however many are abreast.
                total.value += weights.shuffle(range(first, first + self.lanes))

        wide = self.abreast * self.lanes
        with fn.loop(whole & -wide, step=wide) as key:
            convert(key, wide)
        with fn.loop(whole, start=whole & -wide, step=self.lanes) as key:
            convert(key, self.lanes)
        with fn.loop(padded, start=whole, step=self.lanes) as key:
            (scores + key * size).store(fn.constant(self.vector, 0))
        (part + size).store(halved(total.value, 1, Value.__add__))

    def join(self, total: Value, part: Value, length: Value) -> None:
        """Add `part` to `total`."""
        top, add = joining(*(x.load(self.type).splat(self.lanes) for x in (total, part)))
        total.store(top[0])
        weights = [(x + self.type.size).load(self.type).splat(self.lanes) for x in (total, part)]
        (total + self.type.size).store(add(*weights)[0])
        with self.fn.loop(length, step=self.lanes) as index:
            offset = index * self.type.size + PART_VALUES
            (total + offset).store(add(*((x + offset).load(self.vector) for x in (total, part))))

    def deliver(self, total: Value, length: Value, out: Strided, start: Value, step: Value) -> None:
        divide = divided((total + self.type.size).load(self.type).splat(self.lanes))

        def store(index: Value, count: Count) -> None:
            values = (total + (index * self.type.size + PART_VALUES)).load(self.vector)
            out.store(self.fn, start + index * step, step, divide(values), count)

        sweep(self.fn, length, self.lanes, store)


def joining(old: Value, new: Value) -> tuple[Value, Callable[[Value, Value], Value]]:
    """Of two parts' largest scores the larger, and what adds their sums.

    A part with no weight changes no bit of the other.
    """
    top = old.at_least(new)
    lower = decay(old.at_most(new) - top, flushes=True)
    first, second = (old < new).select(lower, 1.0), (old < new).select(1.0, lower)
    return top, lambda earlier, later: later.multiply_add(second, earlier * first)


def divided(weight: Value) -> Callable[[Value], Value]:
    """What turns weighted values into their mean, or into zeros if there is no weight."""
    inverse, is_empty = 1.0 / weight, weight == 0.0
    return lambda values: is_empty.select(0.0, values * inverse)
