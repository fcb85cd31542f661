"""The online softmax between attention's two products: for one row, and for a row in each lane."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import reduce
from typing import NamedTuple

from matmill.cpu.attention.records import PART_VALUES
from matmill.cpu.runtime.job import Address
from matmill.expr.transcendental import decay
from matmill.formats.strided import Strided
from matmill.jit.function import Function
from matmill.jit.types import Type, boolean, i32, i64, u32
from matmill.jit.values import Value
from matmill.jit.vectors import (
    Count,
    concatenate,
    first_lanes,
    for_bfloat16_dot,
    halved,
    sweep,
    sweep_abreast,
    transpose,
)

#: The lowest finite float of so many bits. As the largest score, it leaves -inf a weight of zero.
LOWEST = {32: -3.4028234663852886e38, 64: -1.7976931348623157e308}
#: Maxima that are taken side by side, so that none waits for the one before.
_CHAINS = 4
#: Lines after the last key that a panel of scores has room for.
SPARE_LINES = 16


class MaskRow(NamedTuple):
    access: Strided
    start: Value
    step: Value

    def load(self, fn: Function, key: Value, lanes: int, count: Count) -> Value:
        return self.access.load(fn, self.start + key * self.step, self.step, lanes, count)


class Weighing:
    """Emits the softmax of one row. Scores and partial results have room for whole vectors."""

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
            is_kept = kept & first_lanes(fn, lanes, count)
            ends = is_kept.select(fn.table(u32, range(1, lanes + 1)), 0)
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
        total = fn.variable(fn.constant(self.vector, 0))
        whole = keys + (self.lanes - 1) & -self.lanes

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

    def start(self, total: Value, sink: Value | None) -> None:
        """Give a total that has no values yet the weight of a sink, if any."""
        lowest = self.fn.constant(self.type, LOWEST[self.type.bits])
        total.store(lowest if sink is None else sink.at_least(lowest))
        (total + self.type.size).store(lowest.like(float(sink is not None)))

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
    """The larger of two partial maxima, and a function that adds their rescaled sums.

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


class Lane(NamedTuple):
    """Rows in an array, one for each lane."""

    access: Strided
    starts: Address
    step: Value


class LaneWeighing:
    """Emits the softmax of a row in each lane. The lines of a panel are `pitch` bytes apart.

    A part's lines are the largest score, the sum of the weights, and the weighted values.
    """

    def __init__(
        self, fn: Function, vector: Type, abreast: int, pitch: Value, in_pairs: bool
    ) -> None:
        """If `in_pairs`, each two lines of queries and of weights become one of bfloat16."""
        self.fn, self.vector, self.pitch, self.in_pairs = fn, vector, pitch, in_pairs
        self.type, self.lanes = vector.scalar, vector.lanes
        self.abreast = min(abreast, vector.lanes)

    def scale(self, q: Lane, depth: Value, scale: Value, panel: Value) -> None:
        def store(first: Value, lines: list[Value]) -> None:
            self._store(panel, first, [x * scale.splat(self.lanes) for x in lines])

        self._each_square(q, depth, store)

    def weigh(
        self, scores: Value, keys: Value, seen: Value, mask: Lane | None, part: Value
    ) -> None:
        """Turn scores into weights, and start a part. `seen` has each lane's own count of keys."""
        if mask:
            self._apply(mask, scores, keys)
        padded = (keys + (_CHAINS - 1)) & -_CHAINS
        with self.fn.loop(padded, start=seen.reduce("smin").cast(i64)) as key:
            address, is_seen = scores + key * self.pitch, seen > key.cast(i32).splat(self.lanes)
            address.store(is_seen.select(address.load(self.vector), -math.inf))
        top = self._top(scores, padded)
        part.store(top)
        (part + self.pitch).store(self._convert(scores, padded, top))

    def join(self, total: Value, part: Value, length: Value) -> None:
        top, add = joining(total.load(self.vector), part.load(self.vector))
        total.store(top)
        with self.fn.loop((length + 2) * self.pitch, start=self.pitch, step=self.pitch) as offset:
            (total + offset).store(add(*((x + offset).load(self.vector) for x in (total, part))))

    def deliver(self, total: Value, length: Value, out: Lane) -> None:
        divide = divided((total + self.pitch).load(self.vector))

        def store(first: Value, count: Count) -> None:
            addresses = (total + (first + 2 + line) * self.pitch for line in range(self.lanes))
            rows = transpose([divide(address.load(self.vector)) for address in addresses])
            for lane, row in enumerate(rows):
                start = out.starts[lane].value + first * out.step
                out.access.store(self.fn, start, out.step, row, count)

        sweep(self.fn, length, self.lanes, store)

    def _apply(self, mask: Lane, scores: Value, keys: Value) -> None:
        def apply(first: Value, lines: list[Value]) -> None:
            for line, x in enumerate(lines):
                address = scores + (first + line) * self.pitch
                score = address.load(self.vector)
                is_flag = mask.access.element == boolean
                address.store((x != 0.0).select(score, -math.inf) if is_flag else score + x)

        def has_effect(rows: list[Value]) -> Value:
            """Most squares of a mask keep all their keys, and need no transposing."""
            flags = (~x if x.type.scalar == boolean else x.cast(self.type) != 0.0 for x in rows)
            return reduce(Value.__or__, flags).reduce("or")

        self._each_square(mask, keys, apply, has_effect)

    def _top(self, scores: Value, keys: Value) -> Value:
        fn = self.fn
        lowest = fn.constant(self.vector, LOWEST[self.type.bits])
        tops = [fn.variable(lowest) for _ in range(_CHAINS)]
        with fn.loop(keys * self.pitch, step=_CHAINS * self.pitch) as offset:
            for line, top in enumerate(tops):
                address = scores + offset + line * self.pitch
                top.value = top.value.at_least(address.load(self.vector))
        return reduce(Value.at_least, [top.value for top in tops])

    def _convert(self, scores: Value, keys: Value, top: Value) -> Value:
        """Give the weights' sums. Each key adds to the one that it would if keys were the lanes."""
        fn, size, wide = self.fn, self.vector.size, self.type.vector(self.abreast * self.lanes)
        sums = fn.stack(self.lanes * size)
        sums.store(fn.constant(self.type.vector(self.lanes**2), 0))
        with fn.loop(keys, step=self.abreast) as key:
            addresses = [scores + (key + line) * self.pitch for line in range(self.abreast)]
            lines = [address.load(self.vector) - top for address in addresses]
            while len(lines) > 1:
                pairs = zip(lines[0::2], lines[1::2], strict=True)
                lines = [a.shuffle(range(2 * a.type.lanes), b) for a, b in pairs]
            weights, own = decay(lines[0], flushes=True), sums + key % self.lanes * size
            own.store(own.load(wide) + weights)
            firsts = range(0, wide.lanes, self.lanes)
            self._store(scores, key, [weights.shuffle(range(i, i + self.lanes)) for i in firsts])
        return halved(sums.load(self.type.vector(self.lanes**2)), self.lanes, Value.__add__)

    def _store(self, panel: Value, first: Value, lines: list[Value]) -> None:
        if self.in_pairs:
            order = [lane // 2 + lane % 2 * self.lanes for lane in range(2 * self.lanes)]
            pairs = (concatenate(lines[i : i + 2]) for i in range(0, len(lines), 2))
            first, lines = first // 2, [for_bfloat16_dot(x).shuffle(order) for x in pairs]
        for line, x in enumerate(lines):
            (panel + (first + line) * self.pitch).store(x)

    def _each_square(
        self,
        rows: Lane,
        length: Value,
        use: Callable[[Value, list[Value]], None],
        is_wanted: Callable[[list[Value]], Value] | None = None,
    ) -> None:
        """Transpose the rows in squares, or in the wanted ones. Lines after the last are zeros."""

        def square(first: Value, count: Count) -> None:
            starts = (rows.starts[lane].value + first * rows.step for lane in range(self.lanes))
            loaded = [rows.access.load(self.fn, x, rows.step, self.lanes, count) for x in starts]
            with self.fn.when(is_wanted(loaded)) if is_wanted else nullcontext():
                use(first, transpose([x.cast(self.type) for x in loaded]))

        sweep(self.fn, length, self.lanes, square)
