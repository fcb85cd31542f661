"""New packed operands from the channels of others. Their codes and scales are only moved."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from matmill.compiler.buffers import BufferGraph, Tensor
from matmill.compiler.ops import elementwise, gathering, stores
from matmill.compiler.ops.packed_parts import as_tensor, line_numbers, part_of, pick
from matmill.cpu.pack.panels import choose_panels
from matmill.formats.blocks import Blocks
from matmill.formats.header import Header, Layout
from matmill.formats.panels import Panels
from matmill.formats.parts import OUT_OF_RANGE, Part, matrix_number, parse_index
from matmill.ir.graph import Number, Unsupported
from matmill.ir.promotion import INDEX, value_of
from matmill.layout.axes import round_up
from matmill.layout.sizes import Dim
from matmill.targets import selection

_BYTE = np.dtype(np.uint8)


def get_item(graph: BufferGraph, x: Tensor, entries: tuple[Any, ...]) -> Tensor:
    picks, stack, channels = parse_index(part_of(x).header, entries)
    for entry in picks:
        x = _entry(graph, x, entry)
    return channels_of(graph, as_tensor(x.node, part_of(x).entries(stack)), channels)


def _entry(graph: BufferGraph, stack: Tensor, entry: Any) -> Tensor:
    length = stack.shape[0]
    if type(entry) is not Tensor:
        number = matrix_number(value_of(entry), length)
        if type(entry) not in (Number, Dim):
            return as_tensor(stack.node, part_of(stack).entry(number))
        entry = elementwise.as_tensor(graph, entry, INDEX)
    if entry.shape:
        raise IndexError("a matrix of a packed stack is picked by one integer, not by ndarray")
    if entry.dtype.kind not in "iu":
        raise Unsupported
    index = gathering.as_signed(graph, entry)
    return pick(
        graph, stack, gathering.checked(graph, index, gathering.Bounds(length, OUT_OF_RANGE))
    )


def channels_of(graph: BufferGraph, x: Tensor, wanted: range) -> Tensor:
    part = part_of(x)
    if view := part.channels(wanted):
        return as_tensor(x.node, view)
    result = _new(graph, part.header.with_lines(len(wanted)))
    _copy(graph, x, wanted, result, 0)
    return result


def concatenate(graph: BufferGraph, *packed: Tensor) -> Tensor:
    headers = [part_of(x).header for x in packed]
    _check_alike(headers)
    counts = [header.stored_shape[-2] for header in headers]
    header = headers[0].with_lines(sum(counts))
    if isinstance(header.layout, Panels):  # More lines may call for wider panels.
        element, (lines, depth) = header.layout.element, header.stored_shape[-2:]
        panels = choose_panels(element, lines, depth, selection.current(), header.format)
        header = header._replace(layout=panels)
    result, first = _new(graph, header), 0
    for x, count in zip(packed, counts, strict=True):
        _copy(graph, x, range(count), result, first)
        first += count
    return result


def reordered(graph: BufferGraph, x: Tensor, order: Sequence[int]) -> Tensor:
    """Permute each group of `len(order)` neighbouring channels. The groups must divide them."""
    header = part_of(x).header
    (lines, _), width = header.stored_shape[-2:], header.layout.width
    result, period = _new(graph, header.with_lines(lines)), math.lcm(width, len(order))
    numbers = zip(*(line_numbers(graph, y).values() for y in (x, result)), strict=True)
    runs = ([stores.reshape(graph, y, (-1, len(order))) for y in pair] for pair in numbers)
    for old, new in runs:
        for place, taken in enumerate(order):
            written = stores.narrowed(new, 1, place, 1)
            stores.store(graph, written, stores.narrowed(old, 1, taken, 1))
    periods = min(_in_full_panels(x), lines) // period
    repeated = [_Run(line, 1, periods, period // width) for line in range(period) if periods]
    for run in (*repeated, *(_Run(line, 1) for line in range(periods * period, lines))):
        place = run.first % len(order)
        source = run._replace(first=run.first - place + order[place])
        for pair in zip(_views(result, run), _views(x, source), strict=True):
            stores.store(graph, *pair)
    return result


def _check_alike(headers: Sequence[Header]) -> None:
    if not headers:
        raise ValueError("concatenate: there is nothing to join")
    first = _traits(headers[0])
    for number, header in enumerate(headers):
        if len(header.shape) < 2:
            raise ValueError(f"concatenate: operand {number} is a vector, but must be a matrix")
        for name, trait in _traits(header).items():
            if trait != first[name]:
                raise ValueError(
                    f"concatenate: operand {number} has {name} {trait!r}, "
                    f"but operand 0 has {first[name]!r}"
                )


def _traits(header: Header) -> dict[str, object]:
    """What the operands of a join must have in common."""
    *batch, _, depth = header.stored_shape
    return {
        "side": header.side,
        "format": header.format,
        "dtype": header.dtype.name,
        "a stack of shape": tuple(batch),
        "a k of": depth,
        "groups of": header.layout.group_size if isinstance(header.layout, Blocks) else None,
        "activations": header.activations,
    }


def _new(graph: BufferGraph, header: Header) -> Tensor:
    """Allocate a packed operand, with zeros in the lines that pad its last panel."""
    memory = graph.add("empty", (), (header.nbytes,), _BYTE, detail=header)
    result, lines = as_tensor(memory.node, Part(header)), header.stored_shape[-2]
    if isinstance(header.layout, Blocks) and (rest := lines % header.layout.width):
        (last,) = _views(result, _Run(lines - rest, header.layout.width))
        stores.store(graph, last, stores.assigned(graph, 0, last.shape, last.dtype))
    return result


def _copy(graph: BufferGraph, source: Tensor, wanted: range, result: Tensor, first: int) -> None:
    """The `wanted` lines of `source` into those of `result` from the `first` on."""
    numbers = zip(*(line_numbers(graph, x).values() for x in (source, result)), strict=True)
    for old, new in numbers:
        axis, count = old.ndim - 1, len(wanted)
        written = stores.narrowed(new, axis, first, count)
        stores.store(graph, written, stores.narrowed(old, axis, wanted.start, count))

    source = _in_layout(graph, source, part_of(result).header.layout)
    for run in _runs(source, wanted, result, first):
        there, here = (run._replace(first=run.first + x) for x in (first, wanted.start))
        for pair in zip(_views(result, there), _views(source, here), strict=True):
            stores.store(graph, *pair)


def _in_layout(graph: BufferGraph, x: Tensor, layout: Layout) -> Tensor:
    """Repack the panels in `layout`. The sums and scales are not copied."""
    header = part_of(x).header
    if header.layout == layout:
        return x
    header = header._replace(layout=layout, format=None, apart=None)
    memory = graph.add("pack", (x,), (header.nbytes,), _BYTE, detail=header)
    return as_tensor(memory.node, Part(header))


class _Run(NamedTuple):
    """Neighbouring lines of a panel, and those in the same place of the next few."""

    first: int
    lines: int
    panels: int = 1
    #: How many panels apart those are.
    apart: int = 1


def _runs(source: Tensor, wanted: range, result: Tensor, first: int) -> Iterator[_Run]:
    """Runs that lie within a panel on both sides. Their lines count from the first that moves."""
    width, starts = part_of(result).header.layout.width, (wanted.start, first)
    room = min(_in_full_panels(x) - at for x, at in zip((source, result), starts, strict=True))
    periods = max(min(room, len(wanted)), 0) // width
    for begin, end, panels in ((0, width, periods), (periods * width, len(wanted), 1)):
        edges = {x for at in starts for x in range(begin + -(at + begin) % width, end, width)}
        for low, high in pairwise(sorted({begin, end} | edges)) if panels else ():
            yield _Run(low, high - low, panels)


def _in_full_panels(x: Tensor) -> int:
    """How many of its lines are. Only a last panel of plain elements is narrower."""
    header = part_of(x).header
    lines, width = header.stored_shape[-2], header.layout.width
    return round_up(lines, width) if isinstance(header.layout, Blocks) else lines - lines % width


def _views(x: Tensor, run: _Run) -> Iterator[Tensor]:
    """The bytes of a run, as arrays of (matrices, panels, steps, items, lines)."""
    header = part_of(x).header
    layout, (*batch, lines, depth) = header.layout, header.stored_shape
    within, line_bytes = run.first % layout.width, layout.line_bytes(depth)
    first = run.first - within
    across = layout.width if first < _in_full_panels(x) else lines - first
    outer = (math.prod(batch), run.panels, line_bytes // layout.step_bytes)
    strides = layout.matrix_bytes(lines, depth), run.apart * layout.width * line_bytes
    start = x.offset + header.data_offset + first * line_bytes
    for size, count in [(1, layout.step_bytes)] if run.lines == layout.width else layout.items:
        item = np.dtype(f"u{size}" if size < 16 else "c16")  # It is only moved.
        items = Tensor(x.node, (), (), item, start + within * size)
        inner = layout.step_stride(across), across * size, size
        yield items.view((*outer, count, run.lines), (*strides, *inner))
        start += count * across * size
