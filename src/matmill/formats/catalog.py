"""The names of the formats, and the blocks in which other programs store each of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, get_args

from matmill.formats.blocks import EXPONENT, Blocks
from matmill.jit.types import bf16, f16, f32, i8
from matmill.typing import Format, Narrowing, Side

#: An import reads so many bytes at once, so no block may be shorter.
SHORTEST_BLOCK = 16
#: Formats stored as `Panels` of one element type.
ELEMENT_FORMATS = {"f32": f32, "f16": f16, "bf16": bf16, "int8": i8}
#: What `pack` can make. ggml's other formats can only be imported.
FORMATS: tuple[Format, ...] = get_args(Format)
#: What `from_quantized` makes of groups: their bits, and whether they have zero points.
GROUP_FORMATS = {"g4": (4, False), "g4_zp": (4, True), "g8": (8, False), "g8_zp": (8, True)}

SIDES: tuple[Side, ...] = get_args(Side)
ACTIVATIONS: tuple[Narrowing, ...] = get_args(Narrowing)


class Bits(NamedTuple):
    """So many bits of a foreign block, from a byte's `shift`-th on."""

    byte: int
    shift: int
    length: int


class Source(NamedTuple):
    """Where the numbers of one of our fields lie in a foreign block."""

    #: For a number's index, its bits, the lowest first.
    find: Callable[[int], Sequence[Bits]]
    #: What is added to each. The sum wraps in the field's type, and for codes in a byte.
    plus: int = 0


@dataclass(frozen=True, repr=False)
class Interchange:
    name: str
    #: In a GGUF file.
    type_number: int | None = field(compare=False)
    block_bytes: int = field(compare=False)
    #: Our layout for the same values, and a source for each of its fields.
    blocks: Blocks = field(compare=False)
    sources: Mapping[str, Source] = field(compare=False)

    def __repr__(self) -> str:
        return self.name


def _whole(start: int, size: int = 2, plus: int = 0) -> Source:
    """Numbers of `size` bytes, one after another."""
    return Source(lambda index: [Bits(start + index * size, 0, 8 * size)], plus)


def _planes(*planes: tuple[int, int, int], plus: int = 0) -> Source:
    """Numbers that are split into planes, each a (start, bits, span).

    `span` bytes hold as many numbers in their lowest bits, the next ones above those, and so on.
    When they are full, another span follows.
    """

    def in_plane(index: int, start: int, bits: int, span: int) -> Bits:
        full, rest = divmod(index, span * 8 // bits)
        return Bits(start + full * span + rest % span, rest // span * bits, bits)

    return Source(lambda index: [in_plane(index, *plane) for plane in planes], plus)


def _six_bits(start: int, shift: int) -> Source:
    """Eight numbers. The first four have a byte each, whose top bits they lend to the others."""

    def find(index: int) -> list[Bits]:
        if index < 4:
            return [Bits(start + index, 0, 6)]
        return [Bits(8 + index, shift, 4), Bits(start + index - 4, 6, 2)]

    return Source(find)


def _row(name: str, number: int, size: int, blocks: Blocks, **sources: Source) -> Interchange:
    fields = {key.replace("_", " "): source for key, source in sources.items()}
    return Interchange(name, number, size, blocks, fields)


#: Added to a float16, it turns the sign. K-quants subtract their minima, where we add them.
_NEGATED = 0x8000
_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
#: Twice the floats with two bits of exponent and one of mantissa.
_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

# fmt: off
_ROWS = (
    _row("q4_0", 2, 18, Blocks(4, 32, zero=8),
         scale=_whole(0), codes=_planes((2, 4, 16))),
    _row("q4_1", 3, 20, Blocks(4, 32, offset="minimum"),
         scale=_whole(0), minimum=_whole(2), codes=_planes((4, 4, 16))),
    _row("q5_0", 6, 22, Blocks(5, 32, zero=16),
         scale=_whole(0), codes=_planes((6, 4, 16), (2, 1, 1))),
    _row("q5_1", 7, 24, Blocks(5, 32, offset="minimum"),
         scale=_whole(0), minimum=_whole(2), codes=_planes((8, 4, 16), (4, 1, 1))),
    _row("q8_0", 8, 34, Blocks(8, 32, zero=128),
         scale=_whole(0), codes=_whole(2, 1, plus=128)),
    _row("q2_k", 10, 84, Blocks(2, 16, offset="minimum", groups=16, in_nibbles=True),
         scale=_whole(80), minimum=_whole(82, plus=_NEGATED), group_scale=_whole(0, 1),
         codes=_planes((16, 2, 32))),
    _row("q3_k", 11, 110, Blocks(3, 16, zero=4, groups=16),
         scale=_whole(108), group_scale=_planes((96, 4, 8), (104, 2, 4), plus=-32),
         codes=_planes((32, 2, 32), (0, 1, 32))),
    _row("q4_k", 12, 144, Blocks(4, 32, offset="minimum", groups=8),
         scale=_whole(0), minimum=_whole(2, plus=_NEGATED), group_scale=_six_bits(4, 0),
         group_minimum=_six_bits(8, 4), codes=_planes((16, 4, 32))),
    _row("q5_k", 13, 176, Blocks(5, 32, offset="minimum", groups=8),
         scale=_whole(0), minimum=_whole(2, plus=_NEGATED), group_scale=_six_bits(4, 0),
         group_minimum=_six_bits(8, 4), codes=_planes((48, 4, 32), (16, 1, 32))),
    _row("q6_k", 14, 210, Blocks(6, 16, zero=32, groups=16),
         scale=_whole(208), group_scale=_whole(192, 1), codes=_planes((0, 4, 64), (128, 2, 32))),
    _row("iq4_nl", 20, 18, Blocks(4, 32, zero=128, values=_NON_LINEAR),
         scale=_whole(0), codes=_planes((2, 4, 16))),
    _row("iq4_xs", 23, 136, Blocks(4, 32, zero=128, groups=8, values=_NON_LINEAR),
         scale=_whole(0), group_scale=_planes((4, 4, 1), (2, 2, 1), plus=-32),
         codes=_planes((8, 4, 16))),
    _row("tq2_0", 35, 66, Blocks(2, 256, zero=1),
         scale=_whole(64), codes=_planes((0, 2, 32))),
    _row("mxfp4", 39, 17, Blocks(4, 32, EXPONENT, zero=12, values=_E2M1),
         scale=_whole(0, 1), codes=_planes((1, 4, 16))),
)
# fmt: on
GGML = {kind.name: kind for kind in _ROWS}


def unpacked_codes(blocks: Blocks) -> Interchange:
    """A float32 scale, a zero point as a word, and then a byte for each code."""
    sources = {"scale": _whole(0, 4), "zero point": _whole(4, 1), "codes": _whole(8, 1)}
    size = max(8 + blocks.padded, SHORTEST_BLOCK)
    return Interchange(f"unpacked {blocks}", None, size, blocks, sources)


def has_scales(format: str | None) -> bool:
    return format == "int8" or format in GGML or format in GROUP_FORMATS


def group_blocks(format: str, group_size: int) -> Blocks:
    bits, zero_points = GROUP_FORMATS[format]
    if zero_points:
        return Blocks(bits, group_size, f32, offset="zero point")
    return Blocks(bits, group_size, f32, zero=1 << bits - 1)
