"""The bytes at the start of a packed buffer, which say what the rest holds."""

import math
import struct
from typing import NamedTuple

from matmill.formats.catalog import ACTIVATIONS, FORMATS, SIDES
from matmill.formats.elements import DTYPES, Array, is_number
from matmill.formats.panels import SLACK, Panels
from matmill.jit.types import bf16
from matmill.layout.axes import Shape, round_up

_MAGIC = b"matmill\0"
_VERSION = 1
# Magic, version, panel width, group, rank; names of the element, format, side and activations.
_FIXED = struct.Struct("<8s4H8s8s8s8s")
_ALIGNMENT = 64
_MAX_RANK = 64
_ELEMENTS = {dtype.name: element for element, dtype in DTYPES.items() if is_number(dtype)}


class Header(NamedTuple):
    """The logical shape follows the fixed part, and the data begins at the next 64 bytes."""

    shape: Shape
    panels: Panels
    format: str | None
    side: str
    activations: str

    @property
    def stored_shape(self) -> Shape:
        """(*batch, lines, depth)"""
        return lines_first(self.shape, self.side)

    @property
    def data_offset(self) -> int:
        return round_up(_FIXED.size + 8 * len(self.shape), _ALIGNMENT)

    @property
    def data_end(self) -> int:
        *lines, depth = self.stored_shape
        return self.data_offset + math.prod(lines) * self.panels.line_bytes(depth)

    @property
    def nbytes(self) -> int:
        return round_up(self.data_end, _ALIGNMENT) + SLACK

    def to_bytes(self) -> bytes:
        element, width, group = self.panels
        names = (DTYPES[element].name, self.format or "", self.side, self.activations)
        fixed = _FIXED.pack(
            _MAGIC, _VERSION, width, group, len(self.shape), *map(str.encode, names)
        )
        return (fixed + struct.pack(f"<{len(self.shape)}q", *self.shape)).ljust(
            self.data_offset, b"\0"
        )


def lines_first(axes: tuple[int, ...], side: str, missing: int = 1) -> tuple[int, ...]:
    """An operand's shape or strides as (*batch, lines, depth). A vector is one line."""
    if len(axes) == 1:
        return (missing, *axes)
    return axes if side == "lhs" else (*axes[:-2], axes[-1], axes[-2])


def parse_header(buffer: Array) -> Header:
    """The header of `buffer`, checked so that no kernel can be led outside it."""
    if buffer.size < _FIXED.size or buffer[: len(_MAGIC)].tobytes() != _MAGIC:
        raise ValueError("the buffer does not hold a packed operand")
    _, version, width, group, rank, *names = _FIXED.unpack_from(buffer.data)
    if version != _VERSION:
        raise ValueError(
            f"the buffer has layout version {version}, but this matmill reads {_VERSION}"
        )
    element, format, side, activations = (name.rstrip(b"\0").decode("latin-1") for name in names)
    if not 1 <= rank <= min(_MAX_RANK, (buffer.size - _FIXED.size) // 8):
        raise ValueError(f"the buffer's header is damaged: its rank is {rank}")
    shape = struct.unpack_from(f"<{rank}q", buffer.data, _FIXED.size)
    stored = _ELEMENTS.get(element)
    checks = {
        f"element type {element!r}": stored is not None,
        f"format {format!r}": not format or FORMATS.get(format, False) == stored,
        f"side {side!r}": side in SIDES,
        f"activations {activations!r}": activations in ACTIVATIONS,
        f"panel width {width}": width in (1, 2, 4, 8, 16, 32, 64),
        f"group {group}": group in ((1, 2) if stored == bf16 and width > 1 else (1,)),
        f"shape {shape}": min(shape) >= 0 and math.prod(filter(None, shape)) < 1 << 56,
    }
    for what, valid in checks.items():
        if not valid:
            raise ValueError(f"the buffer's header is damaged: it gives {what}")
    header = Header(
        shape, Panels(_ELEMENTS[element], width, group), format or None, side, activations
    )
    if buffer.size < header.nbytes:
        raise ValueError(
            f"the buffer has {buffer.size} bytes, but its header describes {header.nbytes}"
        )
    return header
