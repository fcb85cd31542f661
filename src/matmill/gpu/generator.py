"""The two GPU kernels, written once for every back end. Indices count items, not bytes."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from matmill.gpu.tile_shapes import TileShape

#: In a block of the general kernel.
THREADS = 256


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


class Kernel(NamedTuple):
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
        source, destination = (
            source + place * source_stride,
            destination + place * destination_stride,
        )
    return source, destination
