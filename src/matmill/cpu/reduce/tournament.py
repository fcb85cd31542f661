"""The best values of a row so far, as a tournament that the worst of them wins.

Node 0 has the winner, and each other node the loser of one match. The children of node n are 2n
and 2n + 1, and the numbers past the last node are the leaves at which values come in. Unlike a
heap's, the path of a new value is known beforehand, so no load or branch waits for a comparison.

A key is one 128-bit integer, so that the better of two is just the greater. Its upper half is
the value's rank. Its lower half counts the value's place down, and ends with the sign of a zero.
"""

from matmill.expr.reductions import Ranking
from matmill.jit.function import Function
from matmill.jit.types import Type, f64, i64, u64
from matmill.jit.values import Operand, Value

KEY = Type("int", 128)
#: A key, and the leaf that it came from.
NODE_BYTES = KEY.size + i64.size
_LEAST, _GREATEST = i64.bounds
_FIRST_PLACE = 1 << 62
#: Worse than any value at any place.
_VACANT = _LEAST << 64
#: Better than any, so that it wins no more.
_GONE = ~_VACANT


class Tournament:
    def __init__(
        self, fn: Function, memory: Value, size: Value, type: Type, ranking: Ranking
    ) -> None:
        self.fn, self.memory, self.size, self.type, self.ranking = fn, memory, size, type, ranking

    def clear(self) -> None:
        """Let the left side win each match, so that a node has the first leaf of its right."""
        fn = self.fn
        with fn.loop(self.size) as node:
            leaf = fn.variable(2 * node + 1)
            with fn.repeat(lambda: leaf.value < self.size):
                leaf.value *= 2
            self._store(node, fn.constant(KEY, _VACANT), leaf.value)

    def is_full(self) -> Value:
        return self._load(0)[0] != _VACANT

    def threshold(self) -> Value:
        """The worst value."""
        return self._decode(self._load(0)[0])[0]

    def offer(self, value: Value, place: Value) -> None:
        key = self._encode(value, place)
        with self.fn.when(key > self._load(0)[0]):
            self._replace_worst(key)

    def pop(self) -> tuple[Value, Value]:
        """The worst value and its place."""
        worst = self._decode(self._load(0)[0])
        self._replace_worst(self.fn.constant(KEY, _GONE))
        return worst

    def _replace_worst(self, new: Value) -> None:
        fn = self.fn
        key, leaf = fn.variable(new), fn.variable(self._load(0)[1])
        node = fn.variable(leaf.value >> 1)
        with fn.repeat(lambda: node.value > 0):
            other, other_leaf = self._load(node.value)
            loses = other < key.value
            stays = loses.select(key.value, other), loses.select(leaf.value, other_leaf)
            self._store(node.value, *stays)
            key.value = loses.select(other, key.value)
            leaf.value = loses.select(other_leaf, leaf.value)
            node.value >>= 1
        self._store(0, key.value, leaf.value)

    def _load(self, node: Operand) -> tuple[Value, Value]:
        address = self.memory + node * NODE_BYTES
        return address.load(KEY), (address + KEY.size).load(i64)

    def _store(self, node: Operand, key: Value, leaf: Value) -> None:
        address = self.memory + node * NODE_BYTES
        address.store(key)
        (address + KEY.size).store(leaf)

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
        return rank.cast(KEY) << 64 | low.cast(u64).cast(KEY)

    def _decode(self, key: Value) -> tuple[Value, Value]:
        rank, low = (key >> 64).cast(i64), key.cast(u64)
        rank = rank if self.ranking.largest else ~rank
        if self.type.is_float:
            value = (_ordered(rank) | (low << 63).cast(i64)).bitcast(f64)
        else:
            value = rank ^ _LEAST * (self.type == u64)
        return value.cast(self.type), _FIRST_PLACE - (low >> 1).cast(i64)


def _ordered(bits: Value) -> Value:
    """Map a float's bits to an integer of the same order, and back. Both ends are NaN."""
    return bits ^ bits >> 63 & _GREATEST
