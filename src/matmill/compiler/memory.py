"""Plans the arena: intermediates whose lifetimes do not overlap share memory."""

import bisect
import heapq
import itertools
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

from matmill.compiler.buffers import Node
from matmill.layout.axes import CACHE_LINE, round_up
from matmill.layout.sizes import Dim, bounds_of, is_symbolic, largest, maximum

#: Results lend their memory until they are written. More lenders would only slow the search.
_MOST_LENDERS = 8
#: Buffers are filed by the periods of so many steps in which they live.
_PERIOD = 16
#: Placing the largest first takes time with the square of the buffers that live at once.
_CROWD = 128
FOR_EVER = 1 << 62


class Buffer:
    """Memory that holds something from one step to another, both included."""

    __slots__ = ("first", "last", "most", "offset", "result", "size")

    def __init__(self, size: int, first: int = 0, last: int = 0) -> None:
        self.size, self.first, self.last = size, first, last
        #: Its size at the top of the range, by which it is placed.
        self.most = largest(size)
        #: The number of the result in whose memory it lies, or None for the arena.
        self.result: int | None = None
        self.offset = 0


def place(temporaries: Sequence[Buffer], results: Sequence[Buffer]) -> int:
    """Give each temporary its place, and tell the size of the arena."""
    if not temporaries:
        return 0
    if _most_alive(temporaries) > _CROWD:
        _place_in_order(temporaries)
    elif not _place_largest_first(temporaries, results):
        _place_largest_first(temporaries, ())
    ends = (x.offset + x.size for x in temporaries if x.result is None)
    return round_up(reduce(maximum, dict.fromkeys(ends), 0), CACHE_LINE)


def _most_alive(buffers: Sequence[Buffer]) -> int:
    changes = sorted([*((x.first, 1) for x in buffers), *((x.last + 1, -1) for x in buffers)])
    return max(itertools.accumulate(change for _, change in changes))


def _place_in_order(temporaries: Sequence[Buffer]) -> None:
    """First fit: put each buffer in the lowest gap that is free when it is first written."""
    gaps = [(0, FOR_EVER * len(temporaries))]
    living: list[tuple[int, int, int]] = []
    for buffer in sorted(temporaries, key=lambda x: x.first):
        while living and living[0][0] < buffer.first:
            _free(gaps, *heapq.heappop(living)[1:])
        size = round_up(max(buffer.most, 1), CACHE_LINE)
        number = next(i for i, (start, end) in enumerate(gaps) if end - start >= size)
        start, end = gaps.pop(number)
        if start + size != end:
            bisect.insort(gaps, (start + size, end))
        buffer.offset = start
        heapq.heappush(living, (buffer.last, start, start + size))


def _free(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    number = bisect.bisect(gaps, (start, end))
    if number < len(gaps) and gaps[number][0] == end:
        end = gaps.pop(number)[1]
    if number and gaps[number - 1][1] == start:
        number -= 1
        start = gaps.pop(number)[0]
    gaps.insert(number, (start, end))


def _place_largest_first(temporaries: Sequence[Buffer], results: Sequence[Buffer]) -> bool:
    """Place by size. Return whether those that borrow a result fit it at this call's sizes."""
    lenders = sorted(results, key=lambda result: -result.most)[:_MOST_LENDERS]
    regions = [_Region(x.result, x.size, x.first) for x in lenders]
    regions.append(_Region(None, FOR_EVER, FOR_EVER))
    # Among equals the last goes first: a chain then alternates backwards from its result.
    for buffer in sorted(temporaries, key=lambda x: (-x.most, -x.last)):
        for region in regions:
            if region.suits(buffer) and buffer.last < region.free_until and region.take(buffer):
                break
    if not is_symbolic(x.size for x in (*temporaries, *lenders)):
        return True
    for region in regions:
        region.close_gaps()
    room = {x.result: x.size for x in lenders}
    return all(x.result is None or x.offset + x.size <= room[x.result] for x in temporaries)


def unfused_peak(nodes: Sequence[Node], results: Sequence[Node]) -> int:
    """The least memory that NumPy would need, if it freed each array after its last use."""
    last_users = {x.node: node for node in nodes for x in node.inputs if not x.node.is_given}
    for result in results:
        last_users.pop(result, None)
    held = peak = 0
    for node in nodes:
        dying = {x.node for x in node.inputs if last_users.get(x.node) is node}
        freed, size = sum(largest(x.nbytes) for x in dying), largest(node.nbytes)
        in_place = node.working and node.operation not in ("product", "convolution")
        peak = max(peak, held + size - (freed if in_place else 0))
        held += size - freed
    return peak


class _Region:
    def __init__(self, result: int | None, size: int, free_until: int) -> None:
        self.result, self.size, self.free_until = result, largest(size), free_until
        self._is_symbolic = type(size) is Dim
        self._residents: defaultdict[int, list[Buffer]] = defaultdict(list)

    def suits(self, buffer: Buffer) -> bool:
        """Whether the buffer fits at every size. In a region that shrinks, it must shrink too."""
        shrinks = type(buffer.size) is Dim and bounds_of(buffer.size % CACHE_LINE) == (0, 0)
        return buffer.most <= self.size and (shrinks or not self._is_symbolic)

    def take(self, buffer: Buffer) -> bool:
        """Put it in the lowest gap that is free for all its life, if there is one."""
        first, last = buffer.first, buffer.last
        periods = [self._residents[i] for i in range(first // _PERIOD, last // _PERIOD + 1)]
        others = itertools.chain.from_iterable(periods)
        occupied = {(x.offset, x.most) for x in others if x.first <= last and first <= x.last}
        offset = 0
        for start, size in sorted(occupied):
            if offset + buffer.most <= start:
                break
            offset = max(offset, round_up(start + size, CACHE_LINE))
        if offset + buffer.most > self.size:
            return False
        buffer.result, buffer.offset = self.result, offset
        for residents in periods:
            residents.append(buffer)
        return True

    def close_gaps(self) -> None:
        """Keep the order, but start each where those below it end at a call's real sizes."""
        residents = dict.fromkeys(x for period in self._residents.values() for x in period)
        ends: defaultdict[int, list[tuple[Buffer, int]]] = defaultdict(list)
        for buffer in sorted(residents, key=lambda x: x.offset):
            first, last = buffer.first, buffer.last
            periods = [ends[i] for i in range(first // _PERIOD, last // _PERIOD + 1)]
            below = (end for x in periods for y, end in x if y.first <= last and first <= y.last)
            buffer.offset = reduce(maximum, dict.fromkeys(below), 0)
            end = buffer.offset + round_up(buffer.size, CACHE_LINE)
            for period in periods:
                period.append((buffer, end))
