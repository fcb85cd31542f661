"""The one decoder of block formats."""

import operator
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from matmill.formats.blocks import EACH_BYTE, EXPONENT, Blocks, Group, moved_bits
from matmill.jit.types import f32, i16, i32, u8, u32
from matmill.jit.values import Operand, Value
from matmill.jit.vectors import look_up


class Lanes(NamedTuple):
    """A vector of neighbouring lines within one block, as generated code reads it."""

    format: Blocks
    block: Value
    line: Operand
    lanes: int

    def block_scale(self) -> Value:
        scale = self._load("scale", 0)
        if self.format.scale != EXPONENT:
            return scale.cast(f32)
        exponent = scale.cast(i32)
        normal, subnormal = exponent - 1 << 23, exponent + 1 << 21  # The second is for 0 and 1.
        return normal.at_least(subnormal).bitcast(f32)

    def group_scale(self, group: Operand) -> Value:
        """The integer by which the block's scale is multiplied."""
        scale = self._load("group scale", group)
        return scale & 15 if self.format.in_nibbles else scale

    def group_scale_twice(self, group: Operand) -> Value:
        """The group's scale as a pair of int16 in each lane."""
        scale = self._load("group scale", group)
        pairs = scale.shuffle([byte // 4 for byte in range(4 * self.lanes)]).settled().bitcast(i16)
        return pairs & 15 if self.format.in_nibbles else pairs >> 8

    def block_minimum(self) -> Value:
        return self._load("minimum", 0).cast(f32)

    def group_minimum(self, group: Operand) -> Value:
        """The integer factor of the block's minimum, for one group."""
        if self.format.in_nibbles:
            both = self._load("group scale", group).cast(i32)
            # LLVM would shift the bytes, which takes a mask too.
            return (both.settled() if self.lanes >= 4 else both) >> 4
        return self._load("group minimum", group).cast(i32)

    def zero_point(self) -> Value:
        return self._load("zero point", 0).cast(f32)

    def steps(self, group: Group, first_k: Operand, flips: bool = False) -> Iterator[Value]:
        """A word of four levels for each of the group's steps in a run, loaded as it is needed.

        If it `flips` them, they are 128 less, as int8.
        """
        format, count = self.format, self.format.run_in_group // 4
        first_word = (group.first_of_run * format.padded + first_k) * format.stored_bits // 32
        words: dict[int, Value] = {}
        for step in range(group.place * count, (group.place + 1) * count):
            parts, below = [], 0
            for word, shift, bits in format.pieces(step):
                if word not in words:
                    words[word] = self._load("codes", first_word + word)
                parts.append(moved_bits(words[word], shift, below, bits))
                below += bits
            codes = reduce(operator.or_, parts)
            if format.values and not format.in_bytes:
                table = [level ^ 128 * flips for level in format.levels]
                yield look_up(table, codes.bitcast(u8)).bitcast(u32)
            else:
                yield codes ^ 128 * flips * EACH_BYTE

    def _load(self, field: str, index: Operand) -> Value:
        type = self.format.fields[field][0].vector(self.lanes)
        return self.format.address(self.block, field, index, self.line).load(type)
