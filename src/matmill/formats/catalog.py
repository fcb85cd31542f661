"""The names that users give to `pack`, and that `Packed.format` reports."""

from typing import get_args

from matmill.formats.blocks import Blocks
from matmill.formats.interchange import GGML
from matmill.jit.types import bf16, f16, f32, i8
from matmill.typing import Format, Narrowing, Side

#: Formats stored as `Panels` of one element type.
ELEMENT_FORMATS = {"f32": f32, "f16": f16, "bf16": bf16, "int8": i8}
#: What `pack` can make. ggml's other formats can only be imported.
FORMATS: tuple[Format, ...] = get_args(Format)
#: What `from_quantized` makes of groups: their bits, and whether they have zero points.
GROUP_FORMATS = {"g4": (4, False), "g4_zp": (4, True), "g8": (8, False), "g8_zp": (8, True)}

SIDES: tuple[Side, ...] = get_args(Side)
ACTIVATIONS: tuple[Narrowing, ...] = get_args(Narrowing)


def has_scales(format: str | None) -> bool:
    return format == "int8" or format in GGML or format in GROUP_FORMATS


def group_blocks(format: str, group_size: int) -> Blocks:
    bits, zero_points = GROUP_FORMATS[format]
    if zero_points:
        return Blocks(bits, group_size, f32, offset="zero point")
    return Blocks(bits, group_size, f32, zero=1 << bits - 1)
