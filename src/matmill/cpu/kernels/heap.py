"""The best values of a row so far, as a binary heap with the worst of them on top.

An entry is one 128-bit integer, so that the better of two is just the greater. Its upper half is
the value's rank. Its lower half counts the value's place down, and ends with the sign of a zero.
"""

from matmill.expr.folds import Ranking
from matmill.jit.function import Function
from matmill.jit.types import Type, f64, i64, u64
from matmill.jit.values import Operand, Value

ENTRY = Type("int", 128)
_LEAST, _GREATEST = i64.bounds
_FIRST_PLACE = 1 << 62
#: Worse than any value at any place.
_VACANT = _LEAST << 64


class Heap:
    def __init__(
        self, fn: Function, memory: Value, size: Value, type: Type, ranking: Ranking
    ) -> None:
        self.fn, self.memory, self.size, self.type, self.ranking = fn, memory, size, type, ranking

    def clear(self) -> None:
        with self.fn.loop(self.size) as index:
            self._at(index).store(self.fn.constant(ENTRY, _VACANT))

    def is_full(self) -> Value:
        return self._at(0).load(ENTRY) != _VACANT

    def threshold(self) -> Value:
        """The worst value."""
        return self._decode(self._at(0).load(ENTRY))[0]

    def offer(self, value: Value, place: Value) -> None:
        entry = self._encode(value, place)
        with self.fn.when(entry > self._at(0).load(ENTRY)):
            self._replace_top(entry, self.size)

    def pop(self, left: Value) -> tuple[Value, Value]:
        """The worst value and its place. So many are `left` after it."""
        worst = self._decode(self._at(0).load(ENTRY))
        self._replace_top(self._at(left).load(ENTRY), left)
        return worst

    def _replace_top(self, entry: Value, size: Value) -> None:
        fn, hole = self.fn, self.fn.variable(0)
        end = fn.variable(size)
        with fn.repeat(lambda: 2 * hole.value + 1 < end.value):
            left = 2 * hole.value + 1
            right = (left + 1).at_most(size - 1)
            child = left + (self._at(right).load(ENTRY) < self._at(left).load(ENTRY)).cast(i64)
            worse = self._at(child).load(ENTRY)
            with fn.branch(worse < entry) as (rises, stays):
                with rises:
                    self._at(hole.value).store(worse)
                    hole.value = child
                with stays:
                    end.value = 0
        self._at(hole.value).store(entry)

    def _at(self, index: Operand) -> Value:
        return self.memory + index * ENTRY.size

    def _encode(self, value: Value, place: Value) -> Value:
        low = (_FIRST_PLACE - place) << 1
        if self.type.is_float:
            bits = value.cast(f64).bitcast(i64)
            rank = (value == 0.0).select(0, _ordered(bits))
            low |= (bits == _LEAST).cast(i64)
        else:
            rank = value.cast(i64) ^ _LEAST * (self.type == u64)
        rank = rank if self.ranking.largest else ~rank
        rank = (value != value).select(_GREATEST if self.ranking.nan_wins else _LEAST, rank)
        return rank.cast(ENTRY) << 64 | low.cast(u64).cast(ENTRY)

    def _decode(self, entry: Value) -> tuple[Value, Value]:
        rank, low = (entry >> 64).cast(i64), entry.cast(u64)
        rank = rank if self.ranking.largest else ~rank
        if self.type.is_float:
            value = (_ordered(rank) | (low << 63).cast(i64)).bitcast(f64)
        else:
            value = rank ^ _LEAST * (self.type == u64)
        return value.cast(self.type), _FIRST_PLACE - (low >> 1).cast(i64)


def _ordered(bits: Value) -> Value:
    """From a float's bits to an integer of the same order, and back. Both ends are NaN."""
    return bits ^ bits >> 63 & _GREATEST
