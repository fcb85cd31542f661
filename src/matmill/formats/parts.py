"""Parts of a packed operand: what an index asks for, and where that lies."""

import math
import operator
from typing import Any, NamedTuple

from matmill.formats.header import PER_LINE, Header
from matmill.layout.axes import Shape

_ALL = slice(None)
#: For an index of a matrix that is out of range.
OUT_OF_RANGE = "index {index} is out of range for a stack of {length}"


class PartIndex(NamedTuple):
    """An entry for each leading axis that is dropped, a slice of the next, and some channels."""

    picks: tuple[Any, ...]
    stack: slice
    channels: range


def parse_index(header: Header, index: Any) -> PartIndex:
    """The picks are as they were given, since they may be known only at run time."""
    if len(header.shape) == 1:
        raise IndexError("a packed vector cannot be indexed: unpack() it first")
    *batch, rows, columns = _for_each_axis(index, header.shape)
    channels, along_k = (columns, rows) if header.side == "rhs" else (rows, columns)
    *lengths, lines, depth = header.stored_shape
    usage = "w[..., start:stop]" if header.side == "rhs" else "w[..., start:stop, :]"
    if not _takes_all(along_k, depth):
        raise IndexError(
            f"a Packed of shape {header.shape} cannot be cut along k. With side={header.side!r}, "
            f"its output channels are {usage}"
        )
    if not _is_run(channels):
        raise IndexError(
            f"a Packed takes a slice of neighbouring channels, {usage}. "
            "For the values of any others, call its channels()"
        )
    count = next((i for i, entry in enumerate(batch) if type(entry) is slice), len(batch))
    stack, *rest = batch[count:] or [_ALL]
    if not (_is_run(stack) and all(map(_takes_all, rest, lengths[count + 1 :]))):
        raise IndexError("a packed stack takes integers, and then one slice without a step")
    return PartIndex(tuple(batch[:count]), stack, _as_range(channels, lines))


def _for_each_axis(index: Any, shape: Shape) -> list[Any]:
    entries = list(index) if type(index) is tuple else [index]
    if any(entry is None for entry in entries):
        raise IndexError("a Packed takes no new axes")
    ellipses = [place for place, entry in enumerate(entries) if entry is ...]
    missing = len(shape) - len(entries) + len(ellipses)
    if missing < 0 or len(ellipses) > 1:
        raise IndexError(f"too many indices for a Packed of shape {shape}")
    place = ellipses[0] if ellipses else len(entries)
    return [*entries[:place], *[_ALL] * missing, *entries[place + 1 :]]


def _is_run(entry: Any) -> bool:
    return type(entry) is slice and entry.indices(0)[2] == 1


def _takes_all(entry: Any, length: int) -> bool:
    return _is_run(entry) and len(_as_range(entry, length)) == length


def _as_range(entry: slice, length: int) -> range:
    return range(length)[entry] or range(0)


def matrix_number(entry: Any, length: int) -> int:
    """A pick that is known now, counted from the start."""
    try:
        number = operator.index(None if isinstance(entry, bool) else entry)  # type: ignore[arg-type]
    except TypeError:
        raise IndexError(
            f"a matrix of a packed stack is picked by one integer, not by {type(entry).__name__}"
        ) from None
    if not -length <= number < length:
        raise IndexError(OUT_OF_RANGE.format(index=number, length=length))
    return number % length


class Spacing(NamedTuple):
    """From one entry of a stack to the next: in the panels, and in the sums and scales."""

    panels: int
    per_line: int

    @classmethod
    def of(cls, header: Header) -> "Spacing":
        _, *batch, lines, depth = header.stored_shape
        matrices = math.prod(batch)
        return cls(matrices * header.layout.matrix_bytes(lines, depth), matrices * lines * PER_LINE)


class Part(NamedTuple):
    """An operand within another's bytes. It has no header there, and counts from `offset`."""

    header: Header
    offset: int = 0

    def entry(self, number: int) -> "Part":
        """One entry of a stack."""
        return self._shaped(self.header.shape[1:]).moved(Spacing.of(self.header), number)

    def entries(self, wanted: slice) -> "Part":
        length, *rest = self.header.shape
        if _takes_all(wanted, length):
            return self
        numbers = _as_range(wanted, length)
        return self._shaped((len(numbers), *rest)).moved(Spacing.of(self.header), numbers.start)

    def channels(self, wanted: range) -> "Part | None":
        """If they are whole panels of one matrix. Any others must be copied."""
        header = self.header
        *batch, lines, depth = header.stored_shape
        if len(wanted) == lines:
            return self
        width = header.layout.width
        if batch or wanted.start % width or (wanted.stop % width and wanted.stop < lines):
            return None
        strides = Spacing(header.layout.line_bytes(depth), PER_LINE)
        return self._shaped(header.with_lines(len(wanted)).shape).moved(strides, wanted.start)

    def moved(self, strides: Spacing, count: int) -> "Part":
        header = self.header
        if header.apart:
            lag = count * (strides.per_line - strides.panels)
            header = header._replace(apart=(header.sums_offset + lag, header.scales_offset + lag))
        return Part(header, self.offset + count * strides.panels)

    def _shaped(self, shape: Shape) -> "Part":
        """Fewer lines or matrices, from the first on."""
        whole, header = self.header, self.header._replace(shape=shape)
        shorter = whole.data_offset - header.data_offset
        if whole.has_sums:
            apart = whole.sums_offset - shorter, whole.scales_offset - shorter
            header = header._replace(apart=apart)
        return Part(header, self.offset + shorter)
