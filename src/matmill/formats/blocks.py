"""Block-quantized weights: one family of layouts, the same on every machine.

A weight is `scale * (level - zero) + minimum`, where a code's *level* is the code itself or its
entry in a table. A *group* of weights along k shares the scale, and a *block* is one group, or
several under a second level of scales. A panel holds 16 lines, block after block. A block is a list
of fields, and each field holds its value for all 16 lines side by side. The codes come last, as
32-bit words whose bytes belong to four consecutive k: a *step*. Narrow codes share their words
with the other steps of a *run*, which may span groups.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import groupby
from typing import Literal, NamedTuple

from matmill.jit.function import Function
from matmill.jit.types import Type, f16, f32, i8, i32, u8, u32
from matmill.jit.values import Operand, Value
from matmill.layout.axes import ceil_div, round_up

WIDTH = 16
#: Longer groups are stored as several, which repeat the scale.
LONGEST_GROUP = 256
EACH_BYTE = 0x01010101
#: As the type of a scale: a byte e that stands for 2 ** (e - 128).
EXPONENT = u8


class Piece(NamedTuple):
    """Some bits of a step's four codes, in each byte of one of the run's words."""

    word: int
    shift: int
    bits: int


#: The fewest codes that fill whole words, by their bits.
_FILLING = {2: 16, 3: 32, 4: 8, 5: 32, 6: 16, 8: 4}
#: Codes are split into planes. A word holds one plane of several steps, the earliest lowest.
_PLANES = {2: (2,), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}
#: Six steps lie whole, and two get what those leave. Planes would take twice as long to decode.
_THREE_BITS = (
    *([Piece(word, shift, 3)] for word in range(3) for shift in (0, 3)),
    [Piece(0, 6, 2), Piece(2, 6, 1)],
    [Piece(1, 6, 2), Piece(2, 7, 1)],
)


class Group(NamedTuple):
    """One of a block's groups. Its place in a run is known when code is generated."""

    first_of_run: Operand = 0
    place: int = 0

    @property
    def number(self) -> Operand:
        return self.first_of_run + self.place


class Blocks(NamedTuple):
    bits: int
    group_size: int
    scale: Type = f16
    zero: int = 0
    #: What each group has besides its scale.
    offset: Literal["minimum", "zero point"] | None = None
    #: Groups in a block. If several, their scales and minima are integer multiples of the block's.
    groups: int = 1
    #: Whether those two integers are the low and the high half of one byte.
    in_nibbles: bool = False
    #: For each of 16 codes, `level - zero`. Without them the level is the code.
    values: tuple[int, ...] = ()
    #: Whether each code has a byte to itself, which holds its level, as in scratch.
    in_bytes: bool = False

    @property
    def stored_bits(self) -> int:
        return 8 if self.in_bytes else self.bits

    @property
    def levels(self) -> Sequence[int]:
        """The level of each code, from 0 to 255."""
        return [value + self.zero for value in self.values] or range(1 << self.bits)

    @property
    def level_bits(self) -> int:
        return max(self.levels).bit_length()

    @property
    def width(self) -> int:
        return WIDTH

    @property
    def element(self) -> Type:
        return u8

    @property
    def step_depth(self) -> int:
        """The k of a block, which is one step of a panel."""
        return self.group_size * self.groups

    @property
    def padded(self) -> int:
        """A group's codes. If it is the whole block, zeros fill its last words."""
        return round_up(self.step_depth, _FILLING[self.bits]) // self.groups

    @property
    def run(self) -> int:
        """How many codes are laid out together."""
        return max(math.gcd(self.padded, 32), _FILLING[self.stored_bits])

    @property
    def run_in_group(self) -> int:
        """How many of those belong to one group."""
        return min(self.run, self.padded)

    @property
    def groups_in_run(self) -> int:
        return self.run // self.run_in_group

    @property
    def fields(self) -> dict[str, tuple[Type, int]]:
        """Each field's type, and how many of it a line has in a block."""
        nested = self.groups if self.groups > 1 else 0
        has_minimum = self.offset == "minimum"
        return {
            "scale": (self.scale, 1),
            "minimum": (self.scale, has_minimum),
            "group scale": (u8 if self.in_nibbles else i8, nested),
            "group minimum": (u8, nested * (has_minimum and not self.in_nibbles)),
            "zero point": (u8, self.offset == "zero point"),
            "codes": (u32, self.groups * self.padded * self.stored_bits // 32),
        }

    @property
    def items(self) -> list[tuple[int, int]]:
        """The fields as (size, count), with neighbours of one size together."""
        by_size = groupby(self.fields.values(), lambda field: field[0].size)
        totals = [(size, sum(count for _, count in fields)) for size, fields in by_size]
        return [(size, count) for size, count in totals if count]

    @property
    def step_bytes(self) -> int:
        """What one line takes in a block."""
        return sum(type.size * count for type, count in self.fields.values())

    def line_bytes(self, depth: int) -> int:
        return ceil_div(depth, self.step_depth) * self.step_bytes

    def matrix_bytes(self, lines: int, depth: int) -> int:
        return round_up(lines, WIDTH) * self.line_bytes(depth)

    def step_stride(self, lines: int = WIDTH) -> int:
        """The bytes from one block to the next."""
        return WIDTH * self.step_bytes

    def pieces(self, step: int) -> Sequence[Piece]:
        """Where the codes of one of a run's steps lie, their lowest bits first."""
        if self.stored_bits == 3:
            return _THREE_BITS[step]
        pieces, first_word = [], 0
        for plane in _PLANES[self.stored_bits]:
            word, part = divmod(step, 8 // plane)
            pieces.append(Piece(first_word + word, part * plane, plane))
            first_word += self.run * plane // 32
        return pieces

    @property
    def pieces_of_step(self) -> float:
        """On average. Each takes a few instructions to decode."""
        steps = self.run // 4
        return sum(len(self.pieces(step)) for step in range(steps)) / steps

    def address(self, block: Value, field: str, index: Operand, line: Operand) -> Value:
        start = 0
        for name, (type, count) in self.fields.items():
            if name == field:
                break
            start += type.size * count
        return block + (index * (WIDTH * type.size) + line * type.size + WIDTH * start)

    def groups_from(self, first: Operand) -> list[Group]:
        """The groups that share a run with the `first`."""
        return [Group(first, place) for place in range(self.groups_in_run)]

    def each_group(self, fn: Function) -> Iterator[Group]:
        """A loop over those of a block."""
        with fn.loop(self.groups, step=self.groups_in_run) as first:
            yield from self.groups_from(first)

    def words(self, steps: Sequence[Value]) -> list[Value]:
        """The words of a run, from a word of four codes for each of its steps."""
        parts: list[list[Value]] = [[] for _ in range(self.run * self.stored_bits // 32)]
        for step, codes in enumerate(steps):
            below = 0
            for word, shift, bits in self.pieces(step):
                parts[word].append(moved_bits(codes, below, shift, bits))
                below += bits
        return [reduce(operator.or_, each) for each in parts]


class CodedRows(NamedTuple):
    """Activations quantized for a block format.

    Each group is its int8 codes and then three words: the "scale" of its block; the codes' "sum"
    as a float; and that sum times `-zero`, from which the integer dot must "start".
    A whole block shares one scale, so that the weights' group scales stay integer factors.
    """

    group_size: int
    padded: int
    #: In a block.
    groups: int
    zero: int
    #: Whether the float sum is multiplied by the scale, as a format with minima needs.
    scales_sum: bool
    #: Whether the start is two int16: for the first two codes of each step, and for the others.
    is_halved: bool

    def word(self, group: Value, name: str) -> Value:
        offset = self.padded + 4 * ("scale", "sum", "start").index(name)
        return (group + offset).load(i32 if name == "start" else f32)

    @property
    def group_bytes(self) -> int:
        return self.padded + 12

    def line_bytes(self, depth: int) -> int:
        return ceil_div(depth, self.group_size) * self.group_bytes + WIDTH  # A last whole vector.


def moved_bits(words: Value, source: int, target: int, bits: int) -> Value:
    """Move some bits within each byte. All other bits become zero."""
    moved = words >> source - target if source >= target else words << target - source
    return moved & ((1 << bits) - 1 << target) * EACH_BYTE
