"""The two GPU kernels, written once for every back end. Indices count items, not bytes."""

import os
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

_VARIABLE = "MATMILL_TRANSPOSE_TILE"
#: In a block of the general kernel.
THREADS = 256


class TileShape(NamedTuple):
    side: int
    #: Rows of threads. Each thread moves `side // rows` accesses.
    rows: int
    #: Unused columns in shared memory, which spread a column over the banks.
    padding: int
    #: Items in one access to global memory.
    width: int

    def __str__(self) -> str:
        return f"{self.side}x{self.rows}-p{self.padding}-v{self.width}"

    @property
    def threads(self) -> tuple[int, int]:
        return self.side // self.width, self.rows

    @property
    def shared_items(self) -> int:
        return self.side * (self.side + self.padding)


#: By item size, the best first: a warp's access covers whole 128-byte lines.
_DEFAULTS = {
    1: (TileShape(128, 8, 4, 4), TileShape(32, 8, 1, 4)),
    2: (TileShape(64, 8, 2, 2), TileShape(32, 8, 1, 2)),
    4: (TileShape(64, 8, 1, 2), TileShape(32, 8, 1, 1)),
    8: (TileShape(32, 8, 1, 1),),
    16: (TileShape(32, 8, 1, 1), TileShape(16, 8, 1, 1)),
}


def chosen_tiles() -> tuple[TileShape, ...] | None:
    """What the environment asks for: one tile, none for the general kernel, or None for no wish."""
    name = os.environ.get(_VARIABLE, "").strip()
    if name in ("", "generic"):
        return () if name else None
    if match := re.fullmatch(r"(8|16|32|64|128)x(1|2|4|8|16|32)-p([0-8])-v([124])", name):
        tile = TileShape(*map(int, match.groups()))
        if tile.rows <= tile.side and tile.side // tile.width * tile.rows <= 1024:
            return (tile,)
    raise ValueError(
        f"{_VARIABLE} is {name!r}, but must be generic or TILExROWS-pPAD-vWIDTH, such as "
        "8x8-p1-v1, 16x8-p1-v1, 16x8-p1-v2, 32x8-p1-v1, 32x8-p1-v2 or 32x8-p1-v4. TILE is a power "
        "of two from 8 to 128, ROWS one up to TILE and 32, PAD up to 8, and WIDTH 1, 2 or 4"
    )


def tiles_for(size: int, shorter_side: int) -> tuple[TileShape, ...]:
    """The tiles to try in turn, for items of `size` bytes."""
    chosen = chosen_tiles()
    if chosen is not None:
        return chosen
    small = (TileShape(16, 8, 1, 1), TileShape(8, 8, 1, 1))
    return tuple(tile for tile in (*_DEFAULTS[size], *small) if tile.side <= 2 * shorter_side)


class Device(Protocol):
    """A back end. Its integers have +, *, //, %, <, & and `at_most`."""

    thread: tuple[Any, Any]
    #: The block's number. A folded grid has a few more blocks than are needed.
    block: Any
    parameters: Sequence[Any]

    def load(self, index: Any, width: int) -> Sequence[Any]: ...
    def store(self, index: Any, items: Sequence[Any]) -> None: ...
    def load_shared(self, index: Any) -> Any: ...
    def store_shared(self, index: Any, item: Any) -> None: ...
    def barrier(self) -> None: ...
    def when(self, condition: Any) -> AbstractContextManager[None]: ...


class GpuKernel(NamedTuple):
    """Its parameters: the count of blocks or items; where both arrays start; then for each axis,
    innermost first, the length and both strides. A tiled kernel's first axis is dense in the
    destination, and its second in the source.
    """

    size: int
    rank: int
    #: None for the general kernel.
    tile: TileShape | None
    #: Whether indices need 64 bits.
    wide: bool

    @property
    def threads(self) -> tuple[int, int]:
        return self.tile.threads if self.tile else (THREADS, 1)

    @property
    def parameters(self) -> int:
        return 3 + 3 * self.rank

    def generate(self, device: Device) -> None:
        count, source, destination, *rest = device.parameters
        axes = [rest[first : first + 3] for first in range(0, len(rest), 3)]
        if self.tile:
            _tiled(device, self.tile, count, (source, destination), axes)
            return
        index = device.block * THREADS + device.thread[0]
        with device.when(index < count):
            source, destination = _locate(index, axes, (source, destination))
            device.store(destination, device.load(source, 1))


def _tiled(
    device: Device, tile: TileShape, count: Any, starts: tuple[Any, Any], axes: list[Any]
) -> None:
    """Read a square along the source's rows, and write it along the destination's."""
    (rows, row_stride, _), (columns, _, column_stride), *batch = axes
    side, pitch = tile.side, tile.side + tile.padding
    x, y = device.thread[0] * tile.width, device.thread[1]
    block = device.block.at_most(count + -1)
    down, across = (rows + (side - 1)) // side, (columns + (side - 1)) // side
    first_column, first_row = block % across * side, block // across % down * side
    source, destination = _locate(block // across // down, batch, starts)

    # Reads beyond an edge are moved back inside, so that none waits for a branch.
    column = (first_column + x).at_most(columns + -tile.width)
    offsets = range(0, side, tile.rows)
    lines = [(first_row + y + offset).at_most(rows + -1) for offset in offsets]
    loaded = [device.load(source + line * row_stride + column, tile.width) for line in lines]
    for offset, items in zip(offsets, loaded, strict=True):
        for lane, item in enumerate(items):
            device.store_shared((y + offset) * pitch + x + lane, item)
    device.barrier()
    for offset in offsets:
        column, row = first_column + y + offset, first_row + x
        with device.when((device.block < count) & (column < columns) & (row < rows)):
            items = [device.load_shared((x + i) * pitch + y + offset) for i in range(tile.width)]
            device.store(destination + column * column_stride + row, items)


def _locate(index: Any, axes: list[Any], starts: tuple[Any, Any]) -> tuple[Any, Any]:
    source, destination = starts
    for number, (length, source_stride, destination_stride) in enumerate(axes, start=1):
        place, index = (index % length, index // length) if number < len(axes) else (index, None)
        source = source + place * source_stride
        destination = destination + place * destination_stride
    return source, destination
