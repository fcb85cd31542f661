"""Blocks as other programs store them, one line after another: a function reads each kind."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from matmill.formats.blocks import Blocks, Line
from matmill.jit.types import f16, f32, i8, u8, u16, u32
from matmill.jit.values import Value


@dataclass(frozen=True, eq=False, repr=False)
class Interchange:
    name: str
    #: Our layout for the same values.
    blocks: Blocks
    block_bytes: int
    read: Callable[[Value], Line]

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Interchange) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)


def _words(start: Value, count: int, shift: int = 0, bits: int = 8) -> list[Value]:
    """`count` words, with `bits` bits from each of their bytes."""
    mask = ((1 << bits) - 1) * 0x01010101
    return [(start + 4 * i).load(u32) >> shift & mask for i in range(count)]


def _joined(low: list[Value], high: list[Value]) -> list[Value]:
    return [nibbles | rest << 4 for nibbles, rest in zip(low, high, strict=True)]


def _nibbles(block: Value, *, minimum: bool, fifth_bits: bool) -> Line:
    fields = {"scale": [block.load(f16)], "minimum": [(block + 2).load(f16)] if minimum else []}
    extra = block + (4 if minimum else 2)
    codes = extra + (4 if fifth_bits else 0)
    steps = _words(codes, 4, 0, 4) + _words(codes, 4, 4, 4)
    if fifth_bits:  # The product moves four adjacent bits into four bytes.
        spread = [(extra.load(u32) >> 4 * i & 15) * 0x204081 & 0x01010101 for i in range(8)]
        steps = _joined(steps, spread)
    return Line({**fields}, steps)


def _q8_0(block: Value) -> Line:
    return Line({"scale": [block.load(f16)]}, [word ^ 0x80808080 for word in _words(block + 2, 8)])


def _k_nibbles(block: Value, *, fifth_bits: bool) -> Line:
    # Sixteen 6-bit numbers in twelve bytes: the last eight lend their top bits to the first eight.
    packed = [(block + (4 + i)).load(u8) for i in range(12)]
    scales, minima = (
        [byte & 63 for byte in packed[start : start + 4]]
        + [packed[8 + i] >> start & 15 | packed[start + i] >> 6 << 4 for i in range(4)]
        for start in (0, 4)
    )
    steps = []
    for group in range(8):
        low = _words(block + (16 + 32 * fifth_bits + group // 2 * 32), 8, group % 2 * 4, 4)
        steps += _joined(low, _words(block + 16, 8, group, 1)) if fifth_bits else low
    fields = {"scale": [block.load(f16)], "minimum": [(block + 2).load(u16) ^ 0x8000]}
    return Line({**fields, "group scale": scales, "group minimum": minima}, steps)


def _q6_k(block: Value) -> Line:
    steps = []
    for half in range(2):
        for quarter in range(4):
            low = _words(block + (64 * half + quarter % 2 * 32), 8, quarter // 2 * 4, 4)
            steps += _joined(low, _words(block + (128 + 32 * half), 8, 2 * quarter, 2))
    scales = [(block + (192 + i)).load(i8) for i in range(16)]
    return Line({"scale": [(block + 208).load(f16)], "group scale": scales}, steps)


def _legacy(name: str, bits: int, minimum: bool) -> Interchange:
    blocks = Blocks(bits, 32, offset="minimum") if minimum else Blocks(bits, 32, zero=1 << bits - 1)
    read = partial(_nibbles, minimum=minimum, fifth_bits=bits == 5)
    return Interchange(name, blocks, blocks.step_bytes, read)


def _k_quant(name: str, bits: int) -> Interchange:
    blocks = Blocks(bits, 32, offset="minimum", groups=8)
    return Interchange(name, blocks, 16 + 32 * bits, partial(_k_nibbles, fifth_bits=bits == 5))


GGML = {
    kind.name: kind
    for kind in (
        _legacy("q4_0", 4, minimum=False),
        _legacy("q4_1", 4, minimum=True),
        _legacy("q5_0", 5, minimum=False),
        _legacy("q5_1", 5, minimum=True),
        Interchange("q8_0", Blocks(8, 32, zero=128), 34, _q8_0),
        _k_quant("q4_k", 4),
        _k_quant("q5_k", 5),
        Interchange("q6_k", Blocks(6, 16, zero=32, groups=16), 210, _q6_k),
    )
}


def unpacked_codes(blocks: Blocks) -> Interchange:
    """A float32 scale, a zero point, and then a byte for each code."""

    def read(block: Value) -> Line:
        zero_points = [(block + 4).load(u8)] if blocks.offset else []
        fields = {"scale": [block.load(f32)], "zero point": zero_points}
        return Line({**fields}, _words(block + 5, blocks.padded // 4))

    return Interchange(f"unpacked {blocks}", blocks, 5 + blocks.padded, read)
