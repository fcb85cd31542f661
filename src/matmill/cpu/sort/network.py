"""Bitonic networks, which sort or merge a few vectors in registers without a branch."""

from matmill.jit.types import boolean
from matmill.jit.values import Value

#: A vector of keys, and perhaps one of their indices, which settle ties.
Lanes = tuple[Value, ...]


def precedes(a: Lanes, b: Lanes) -> Value:
    return a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | (a[0] == b[0]) & (a[1] < b[1])


def sorted_block(vectors: list[Lanes]) -> list[Lanes]:
    size = 1
    while (size := 2 * size) <= len(vectors) * vectors[0][0].type.lanes:
        vectors = merged(vectors, size)
    return vectors


def merged(vectors: list[Lanes], size: int) -> list[Lanes]:
    """Sort each run of `size` elements, whose halves are sorted."""
    vectors, distance = _exchanged(vectors, size - 1), size // 2
    while distance := distance // 2:
        vectors = _exchanged(vectors, distance)
    return vectors


def _exchanged(vectors: list[Lanes], difference: int) -> list[Lanes]:
    """Order each element with the one whose position differs in these bits."""
    lanes = vectors[0][0].type.lanes
    apart, within = divmod(difference, lanes)

    def partners(vector: Lanes) -> Lanes:
        return tuple(x.shuffle([i ^ within for i in range(lanes)]) if within else x for x in vector)

    if not apart:
        return [_within(x, partners(x), within) for x in vectors]
    result = list(vectors)
    for number, vector in enumerate(vectors):
        if number < number ^ apart:
            low, high = _ordered(vector, partners(vectors[number ^ apart]))
            result[number], result[number ^ apart] = low, partners(high)
    return result


def _within(vector: Lanes, partners: Lanes, difference: int) -> Lanes:
    code, lanes = vector[0].code, vector[0].type.lanes
    is_upper = code.table(boolean, [int(lane > lane ^ difference) for lane in range(lanes)])
    if len(vector) == 1:
        (low,), (high,) = _ordered(vector, partners)
        return (is_upper.select(high, low),)
    stays = precedes(vector, partners) ^ is_upper
    return tuple(map(stays.select, vector, partners))


def _ordered(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    if len(a) == 1:
        return (a[0].apply("smin", *b),), (a[0].apply("smax", *b),)
    is_in_order = precedes(a, b)
    return tuple(map(is_in_order.select, a, b)), tuple(map(is_in_order.select, b, a))
