"""Bitonic networks, which sort or merge a few vectors in registers without a branch."""

from collections.abc import Sequence

from matmill.jit.values import Value


def sorted_block(vectors: list[Value]) -> list[Value]:
    lanes = vectors[0].type.lanes
    sizes = [2 << power for power in range((len(vectors) * lanes).bit_length() - 1)]
    vectors = _within(vectors, [x for size in sizes if size <= lanes for x in _stages(size)])
    for size in (size // lanes for size in sizes if size > lanes):
        runs = (vectors[first : first + size] for first in range(0, len(vectors), size))
        vectors = [x for run in runs for x in merged(run)]
    return vectors


def merged(vectors: list[Value]) -> list[Value]:
    """Sort vectors whose two halves are sorted."""
    lanes, distance = vectors[0].type.lanes, len(vectors) // 2
    backwards = [x.shuffle(range(lanes)[::-1]) for x in reversed(vectors[distance:])]
    vectors = [*vectors[:distance], *backwards]
    while distance:
        for low in (number for number in range(len(vectors)) if not number & distance):
            vectors[low], vectors[low + distance] = _ordered(vectors[low], vectors[low + distance])
        distance //= 2
    return _within(vectors, _stages(2 * lanes)[1:])


def _stages(size: int) -> list[int]:
    """What merges runs to that size. A stage orders the positions that differ in its bits."""
    return [size - 1, *(size >> shift for shift in range(2, size.bit_length()))]


def _within(vectors: list[Value], stages: Sequence[int]) -> list[Value]:
    """Stages within each vector. Two go together, so that no lane's comparison is made twice."""
    lanes, result = vectors[0].type.lanes, []
    for a, b in zip(vectors[::2], vectors[1::2], strict=True):
        positions = list(range(2 * lanes))  # Of what the lanes of a, and then of b, have now.
        for difference in stages:
            by_lane = sorted(positions, key=lambda x: positions.index(x) % lanes)
            lows = [x for x in by_lane if x < x ^ difference]
            sides = lows, [x ^ difference for x in lows]
            a, b = _ordered(*(a.shuffle([*map(positions.index, side)], b) for side in sides))
            positions = [*sides[0], *sides[1]]
        halves = range(lanes), range(lanes, 2 * lanes)
        result += [a.shuffle([*map(positions.index, half)], b) for half in halves]
    return result


def _ordered(a: Value, b: Value) -> tuple[Value, Value]:
    return a.apply("smin", b), a.apply("smax", b)
