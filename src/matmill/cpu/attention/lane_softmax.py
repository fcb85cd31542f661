"""What attention does before, between and after its products, where each row is a lane."""

import math
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from matmill.cpu.attention.softmax import LOWEST, divided, joining
from matmill.cpu.runtime.job import Address
from matmill.expr.transcendental import decay
from matmill.formats.strided import Strided
from matmill.jit.function import Function
from matmill.jit.types import Type, boolean, i32, i64
from matmill.jit.values import Value
from matmill.jit.vectors import Count, halved, sweep, transpose

#: Maxima that are taken side by side, so that none waits for the one before.
_CHAINS = 4
#: Lines after the last key that a panel of scores has room for.
SPARE_LINES = 16


class Lane(NamedTuple):
    """Rows in an array, one for each lane."""

    access: Strided
    starts: Address
    step: Value


class LaneWeighing:
    """It takes one vector of each line of a panel. Lines are `pitch` bytes apart.

    A part's lines are the largest score, the sum of the weights, and the weighted values.
    """

    def __init__(self, fn: Function, vector: Type, abreast: int, pitch: Value) -> None:
        self.fn, self.vector, self.pitch = fn, vector, pitch
        self.type, self.lanes, self.abreast = (
            vector.scalar,
            vector.lanes,
            min(abreast, vector.lanes),
        )

    def scale(self, q: Lane, depth: Value, scale: Value, panel: Value) -> None:
        def store(line: Value, x: Value) -> None:
            (panel + line * self.pitch).store(x * scale.splat(self.lanes))

        self._each_line(q, depth, store)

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
        def apply(key: Value, x: Value) -> None:
            address = scores + key * self.pitch
            score = address.load(self.vector)
            is_flag = mask.access.element == boolean
            address.store((x != 0.0).select(score, -math.inf) if is_flag else score + x)

        self._each_line(mask, keys, apply)

    def _top(self, scores: Value, keys: Value) -> Value:
        fn = self.fn
        tops = [
            fn.variable(fn.constant(self.vector, LOWEST[self.type.bits])) for _ in range(_CHAINS)
        ]
        with fn.loop(keys * self.pitch, step=_CHAINS * self.pitch) as offset:
            for line, top in enumerate(tops):
                top.value = top.value.at_least(
                    (scores + offset + line * self.pitch).load(self.vector)
                )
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
            for line, address in enumerate(addresses):
                address.store(weights.shuffle(range(line * self.lanes, (line + 1) * self.lanes)))
        return halved(sums.load(self.type.vector(self.lanes**2)), self.lanes, Value.__add__)

    def _each_line(self, rows: Lane, length: Value, use: Callable[[Value, Value], None]) -> None:
        """Transpose the rows in squares. The lines after the last are zeros."""

        def square(first: Value, count: Count) -> None:
            starts = (rows.starts[lane].value + first * rows.step for lane in range(self.lanes))
            loaded = [rows.access.load(self.fn, x, rows.step, self.lanes, count) for x in starts]
            for line, x in enumerate(transpose([x.cast(self.type) for x in loaded])):
                use(first + line, x)

        sweep(self.fn, length, self.lanes, square)
