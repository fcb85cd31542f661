"""Block-quantized weights: one family of layouts, the same on every machine.

A weight is `scale * (code - zero) + minimum`. A *group* of weights along k shares the scale, and a
*block* is one group, or several under a second level of scales. A panel holds 16 lines, block after
block. A block is a list of fields, and each field holds its value for all 16 lines side by side.
The codes come last, as 32-bit words whose bytes belong to four consecutive k: a *step*. Narrow
codes are split into planes of 4, 2 or 1 bits, so that a word holds one plane of several steps.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from matmill.jit.types import Type, f16, f32, i8, i32, u8, u32
from matmill.jit.values import Operand, Value
from matmill.layout.axes import ceil_div, round_up

WIDTH = 16
#: Longer groups are stored as several, which repeat the scale.
LONGEST_GROUP = 256

_PLANES = {4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}
_EACH_BYTE = 0x01010101


class Line(NamedTuple):
    """One line's share of a block, as scalars of generated code."""

    #: The values of each field but the codes.
    fields: dict[str, Sequence[Value]]
    #: A word of four codes for each step.
    steps: Sequence[Value]


class Blocks(NamedTuple):
    bits: int
    group_size: int
    scale: Type = f16
    zero: int = 0
    #: What each group has besides its scale.
    offset: Literal["minimum", "zero point"] | None = None
    #: Groups in a block. If several, their scales and minima are integer multiples of the block's.
    groups: int = 1
    #: Whether each code has a byte to itself, as in scratch.
    in_bytes: bool = False

    @property
    def planes(self) -> tuple[int, ...]:
        return _PLANES[8 if self.in_bytes else self.bits]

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
        """A group's codes, with the zeros that fill its last words."""
        return round_up(self.group_size, 32 // _PLANES[self.bits][-1])

    @property
    def run(self) -> int:
        """How many codes are laid out together, plane after plane."""
        return math.gcd(self.padded, 32)

    @property
    def fields(self) -> dict[str, tuple[Type, int]]:
        """Each field's type, and how many of it a line has in a block."""
        nested = self.groups if self.groups > 1 else 0
        has_minimum = self.offset == "minimum"
        return {
            "scale": (self.scale, 1),
            "minimum": (self.scale, has_minimum),
            "group scale": (i8, nested),
            "group minimum": (u8, nested * has_minimum),
            "zero point": (u8, self.offset == "zero point"),
            "codes": (u32, self.groups * self.padded * sum(self.planes) // 32),
        }

    @property
    def step_bytes(self) -> int:
        """What one line takes in a block."""
        return sum(type.size * count for type, count in self.fields.values())

    def line_bytes(self, depth: int) -> int:
        return ceil_div(depth, self.step_depth) * self.step_bytes

    def matrix_bytes(self, lines: int, depth: int) -> int:
        return round_up(lines, WIDTH) * self.line_bytes(depth)

    def step_stride(self, lines: int = WIDTH) -> int:
        """From one block to the next."""
        return WIDTH * self.step_bytes

    def address(self, block: Value, field: str, index: Operand, line: Operand) -> Value:
        start = 0
        for name, (type, count) in self.fields.items():
            if name == field:
                break
            start += type.size * count
        return block + (index * (WIDTH * type.size) + line * type.size + WIDTH * start)

    def write(self, block: Value, line: Value, content: Line) -> None:
        words = []
        for first in range(0, len(content.steps), self.run // 4):
            run, below = content.steps[first : first + self.run // 4], 0
            for plane in self.planes:
                parts = [step >> below & _mask(plane) for step in run]
                for start in range(0, len(parts), 8 // plane):
                    shifted = [parts[start + i] << i * plane for i in range(8 // plane)]
                    words.append(sum(shifted[1:], shifted[0]))
                below += plane
        for field, values in {**content.fields, "codes": words}.items():
            for index, value in enumerate(values):
                self.address(block, field, index, line).store(value)


class Lanes(NamedTuple):
    """A vector of neighbouring lines within one block, as generated code reads it."""

    format: Blocks
    block: Value
    line: Operand
    lanes: int

    def scale(self, group: Operand) -> Value:
        return self._two_levels("scale", group)

    def block_scale(self) -> Value:
        return self._load("scale", 0).cast(f32)

    def group_scale(self, group: Operand) -> Value:
        """The integer by which the block's scale is multiplied."""
        return self._load("group scale", group)

    def minimum(self, group: Operand) -> Value:
        return self._two_levels("minimum", group)

    def zero_point(self) -> Value:
        return self._load("zero point", 0).cast(f32)

    def steps(self, group: Operand, first_k: Operand) -> Iterator[Value]:
        """The words of four codes for each step of a run, loaded as they are needed."""
        format = self.format
        first_word = (group * format.padded + first_k) * sum(format.planes) // 32
        words: dict[int, Value] = {}
        for step in range(format.run // 4):
            parts, below = [], 0
            for plane in format.planes:
                index, part = divmod(step, 8 // plane)
                index += format.run * below // 32
                if index not in words:
                    words[index] = self._load("codes", first_word + index)
                shift = part * plane - below
                moved = words[index] >> shift if shift >= 0 else words[index] << -shift
                parts.append(moved & _mask(plane) << below)
                below += plane
            yield parts[0] | parts[1] if parts[1:] else parts[0]

    def _two_levels(self, field: str, group: Operand) -> Value:
        value = self._load(field, 0).cast(f32)
        if self.format.groups == 1:
            return value
        return value * self._load(f"group {field}", group).cast(f32)

    def _load(self, field: str, index: Operand) -> Value:
        type = self.format.fields[field][0].vector(self.lanes)
        return self.format.address(self.block, field, index, self.line).load(type)


class CodedRows(NamedTuple):
    """Activations quantized for a block format.

    Each group is its int8 codes and then three words: the "scale" of its block; the codes' "sum"
    as a float; and that sum times `-zero`, from which the integer dot must "start".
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


def _mask(bits: int) -> int:
    return ((1 << bits) - 1) * _EACH_BYTE
