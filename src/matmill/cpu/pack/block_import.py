"""Converts another program's blocks to ours, a vector of lines at a time."""

import operator
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from matmill.cpu.pack.records import PACK, PackWindow
from matmill.formats.blocks import WIDTH, moved_bits
from matmill.formats.catalog import SHORTEST_BLOCK, Bits, Interchange, Source
from matmill.jit.function import Function, signed
from matmill.jit.types import Type, u8, u32
from matmill.jit.values import Value
from matmill.jit.vectors import concatenate, first_lanes, transpose
from matmill.layout.axes import CACHE_LINE, round_up
from matmill.targets.target import Target

#: The words of a line that are loaded at once.
_SIDE = SHORTEST_BLOCK // u32.size


class Import(NamedTuple):
    """Writes whole panels. The source's stride along k is from block to block."""

    target: Target
    source: Interchange

    @signed(PACK)
    def generate(self, fn: Function) -> None:
        window, format, lanes = PackWindow(fn), self.source.blocks, self.target.lanes(u32)
        with (
            fn.loop(window.lines, step=WIDTH) as first,
            fn.loop(window.depth) as number,
            fn.loop(WIDTH, step=lanes) as line,
        ):
            block = window.destination + first // WIDTH * window.panel_stride
            block += number * format.step_stride()
            # Lanes beyond the last line read that one again, and store zeros.
            lines = [(first + line + lane).at_most(window.lines - 1) for lane in range(lanes)]
            is_real = first_lanes(fn, lanes, window.lines - first - line)
            starts = [window.address(each, number) for each in lines]
            for start in starts:  # So many short streams are beyond the hardware's prefetcher.
                for offset in range(0, self.source.block_bytes, CACHE_LINE):
                    (start + (WIDTH * window.line_stride + offset)).prefetch(level=2)
            foreign = _Foreign(self.source, starts)
            for field, (type, count) in format.fields.items():
                for index, words in enumerate(foreign.field(field, count)):
                    stored = is_real.select(words, 0).cast(Type("uint", type.bits))
                    format.address(block, field, index, line).store(stored)


class _Foreign:
    """One block of several lines. Each of its numbers is a vector of words, a line in each lane."""

    def __init__(self, kind: Interchange, blocks: list[Value]) -> None:
        self._kind, self._blocks = kind, blocks
        self._words: dict[int, Value] = {}

    def field(self, name: str, count: int) -> Iterator[Value]:
        """What our layout has in that field."""
        format, sources = self._kind.blocks, self._kind.sources
        if name != "codes":
            yield from (self._number(sources[name], index) for index in range(count))
            return
        for first in range(0, format.groups * format.padded, format.run):
            steps = [self._step(sources[name], k) for k in range(first, first + format.run, 4)]
            yield from format.words(steps)

    def _number(self, source: Source, index: int) -> Value:
        parts, below = [], 0
        for bits in source.find(index):
            parts.append(self._bits(bits) << below)
            below += bits.length
        return reduce(operator.or_, parts) + source.plus

    def _step(self, source: Source, first: int) -> Value:
        """Four codes, in the bytes of a word."""
        parts, below = [], 0
        for four in zip(*map(source.find, range(first, first + 4)), strict=True):
            byte, shift, count = four[0]
            if four == tuple(Bits(byte + i, shift, count) for i in range(4)):
                parts.append(moved_bits(self._word(byte), shift, below, count))
            else:
                parts += [self._bits(bits) << 8 * i + below for i, bits in enumerate(four)]
            below += count
        return (reduce(operator.or_, parts).bitcast(u8) + source.plus).bitcast(u32)

    def _bits(self, bits: Bits) -> Value:
        """Extract bits that do not straddle a multiple of four bytes."""
        start = min(bits.byte - bits.byte % u32.size, self._kind.block_bytes - u32.size)
        assert 8 * (bits.byte - start) + bits.shift + bits.length <= u32.bits
        return self._word(start) >> 8 * (bits.byte - start) + bits.shift & (1 << bits.length) - 1

    def _word(self, offset: int) -> Value:
        """Load one word of each line. Its neighbours come with it, as a transposed square."""
        if offset not in self._words:
            excess = max(offset + SHORTEST_BLOCK - self._kind.block_bytes, 0)
            start = offset - round_up(excess, u32.size)
            assert start >= 0
            rows = [(block + start).load(u32.vector(_SIDE)) for block in self._blocks]
            squares = [concatenate(rows[row::_SIDE]) for row in range(_SIDE)]
            for number, words in enumerate(transpose(squares, len(rows) // _SIDE)):
                self._words.setdefault(start + number * u32.size, words)
        return self._words[offset]
