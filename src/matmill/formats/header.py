"""The bytes at the start of a packed buffer, which say what the rest holds."""

import math
import struct
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from matmill.formats import catalog
from matmill.formats.blocks import LONGEST_GROUP, Blocks
from matmill.formats.catalog import GGML
from matmill.formats.elements import DTYPES, Array, DType, is_factor
from matmill.formats.panels import SLACK, Panels
from matmill.jit.types import c64, c128, f16, f32
from matmill.layout.axes import Shape, round_up

Layout: TypeAlias = Panels | Blocks

#: The bytes of a line's sum, and of its scale.
PER_LINE = 4

_MAGIC = b"matmill\0"
_VERSION = 1
# Magic, version, panel width, group, rank; names of the element, format, side and activations.
_FIXED = struct.Struct("<8s4H8s8s8s8s")
_ALIGNMENT = 64
_MAX_RANK = 64
_NAMES = {element: dtype.name for element, dtype in DTYPES.items() if is_factor(dtype)}
_NAMES |= {c64: "c64", c128: "c128"}  # NumPy's would not fit.
_ELEMENTS = {name: element for element, name in _NAMES.items()}


class Header(NamedTuple):
    """After it come the panels, the lines' int32 sums and their float32 scales, each aligned."""

    shape: Shape
    layout: Layout
    format: str | None
    side: str
    activations: str
    #: The offsets of the sums and the scales, if they lie among those of a larger operand.
    apart: tuple[int, int] | None = None

    @property
    def stored_shape(self) -> Shape:
        """(*batch, lines, depth)"""
        return lines_first(self.shape, self.side)

    @property
    def dtype(self) -> DType:
        """The type of the values."""
        return DTYPES[f32 if catalog.has_scales(self.format) else self.layout.element]

    @property
    def has_sums(self) -> bool:
        return isinstance(self.layout, Panels) and self.layout.element.bits == 8

    @property
    def data_offset(self) -> int:
        return round_up(_FIXED.size + 8 * len(self.shape), _ALIGNMENT)

    @property
    def data_end(self) -> int:
        *batch, lines, depth = self.stored_shape
        return self.data_offset + math.prod(batch) * self.layout.matrix_bytes(lines, depth)

    @property
    def sums_offset(self) -> int:
        return self.apart[0] if self.apart else round_up(self.data_end, _ALIGNMENT)

    @property
    def scales_offset(self) -> int:
        return self.apart[1] if self.apart else self.sums_offset + self.has_sums * self._per_lines

    @property
    def nbytes(self) -> int:
        """The size in a buffer of its own."""
        numbers = self.has_sums + (self.format == "int8")
        return round_up(self.data_end, _ALIGNMENT) + numbers * self._per_lines + SLACK

    @property
    def extent(self) -> int:
        """Where the last of its contents ends, also if those lie in a larger operand."""
        if not self.has_sums:
            return self.data_end
        start = self.scales_offset if self.format == "int8" else self.sums_offset
        return start + PER_LINE * math.prod(self.stored_shape[:-1])

    @property
    def _per_lines(self) -> int:
        return round_up(PER_LINE * math.prod(self.stored_shape[:-1]), _ALIGNMENT)

    def with_lines(self, lines: int) -> "Header":
        """The header of a separate buffer with this many lines."""
        *batch, _, depth = self.stored_shape
        return self._replace(shape=lines_first((*batch, lines, depth), self.side), apart=None)

    def transposed(self) -> "Header":
        """The same bytes as each matrix's transpose, for the other side."""
        shape = (*self.shape[:-2], *self.shape[:-3:-1])
        return self._replace(shape=shape, side="lhs" if self.side == "rhs" else "rhs")

    def to_bytes(self) -> bytes:
        layout, rank = self.layout, len(self.shape)
        names = (_NAMES[layout.element], self.format or "", self.side, self.activations)
        numbers = (_VERSION, layout.width, layout.step_depth, rank)
        fixed = _FIXED.pack(_MAGIC, *numbers, *map(str.encode, names))
        return (fixed + struct.pack(f"<{rank}q", *self.shape)).ljust(self.data_offset, b"\0")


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
    layout = _layout(element, format, width, group)
    checks = {
        f"format {format!r} of {element!r}, {width} wide in groups of {group}": layout is not None,
        f"side {side!r}": side in catalog.SIDES,
        f"activations {activations!r}": activations in catalog.ACTIVATIONS,
        f"shape {shape}": min(shape) >= 0 and math.prod(filter(None, shape)) < 1 << 48,
    }
    if layout is None or not all(checks.values()):
        fault = next(what for what, valid in checks.items() if not valid)
        raise ValueError(f"the buffer's header is damaged: it gives {fault}")
    header = Header(shape, layout, format or None, side, activations)
    if buffer.size < header.nbytes:
        raise ValueError(
            f"the buffer has {buffer.size} bytes, but its header describes {header.nbytes}"
        )
    return header


def serialized(header: Header, memory: Array) -> Iterator[Array]:
    """The bytes of a buffer of its own, piece by piece. `memory` may be another operand's."""
    own = header._replace(apart=None)
    size = PER_LINE * math.prod(header.stored_shape[:-1])
    sums, scales = size * header.has_sums, size * (header.format == "int8")
    yield np.frombuffer(header.to_bytes(), np.uint8)
    for start, length, room in (
        (own.data_offset, own.data_end - own.data_offset, own.sums_offset - own.data_offset),
        (header.sums_offset, sums, own.scales_offset - own.sums_offset),
        (header.scales_offset, scales, own.nbytes - own.scales_offset),
    ):
        yield memory[start : start + length]
        yield np.zeros(room - length, np.uint8)


def _layout(element_name: str, format: str, width: int, group: int) -> Layout | None:
    """The layout with these numbers, if some machine may have written it."""
    element = _ELEMENTS.get(element_name)
    if format in GGML or (format in catalog.GROUP_FORMATS and 0 < group <= LONGEST_GROUP):
        blocks = GGML[format].blocks if format in GGML else catalog.group_blocks(format, group)
        fits = (element, width, group) == (blocks.element, blocks.width, blocks.step_depth)
        return blocks if fits else None
    if element is None or (format and catalog.ELEMENT_FORMATS.get(format) != element):
        return None
    groups = {8: (1, 2, 4, 8), 16: (1, 2)}.get(element.bits, (1,))
    valid = width in (2, 4, 8, 16, 32, 64) and group in ((1,) if element == f16 else groups)
    return Panels(element, width, group) if valid or width == group == 1 else None
