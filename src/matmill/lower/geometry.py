"""The sizes of a convolution. One dimension is two, with a width of 1."""

import operator
from collections.abc import Iterable
from itertools import product, starmap
from typing import Any, NamedTuple

from matmill.layout.axes import Shape, ceil_div

#: How much of the input is padded and turned channels-last at a time.
_BAND_BYTES = 2 << 20
_LARGEST_OPTION = 1 << 31


class Extent(NamedTuple):
    """One spatial axis."""

    length: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def reach(self) -> int:
        """How far a patch spreads."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def outputs(self) -> int:
        return (self.before + self.length + self.after - self.reach) // self.stride + 1

    def thinned(self) -> tuple[int, "Extent"]:
        """A step through the input that skips only what no patch reads, and the axis it leaves."""
        if self.taps > 1 or self.before or self.after:
            return 1, self
        return self.stride, Extent(self.outputs)

    def needed(self, outputs: int) -> int:
        """How much padded input so many outputs read."""
        return (outputs - 1) * self.stride + self.reach

    def overlap(self, first: int, count: int) -> tuple[slice, slice]:
        """What a range of the padded axis has of the input: as a part of it, and of the input."""
        start = min(max(self.before - first, 0), count)
        stop = max(min(self.before + self.length - first, count), start)
        begin = max(first - self.before, 0)
        return slice(start, stop), slice(begin, begin + stop - start)


class Band(NamedTuple):
    """A part of the input that is padded at once: several whole images, or some rows of one."""

    images: slice
    #: The rows of the result that it gives.
    outputs: slice
    #: Its rows, with the padding.
    height: int
    #: Its rows that are not padding, and where they are in the input.
    within: slice
    source: slice


def check_weight(shape: Shape, groups: int) -> None:
    if len(shape) not in (3, 4) or 0 in shape:
        raise ValueError(f"conv: w has shape {shape}, but must be (out, in / groups, *kernel)")
    if groups < 1 or shape[0] % groups:
        raise ValueError(f"conv: groups is {groups}, but must divide w's {shape[0]} outputs")


def extents(
    lengths: Shape, kernel: Shape, stride: Any, padding: Any, dilation: Any
) -> tuple[Extent, ...]:
    """Height and width, from `conv`'s arguments."""
    rank = len(kernel)
    return _extents(
        lengths,
        kernel,
        _per_axis("stride", stride, rank, 1),
        padding if isinstance(padding, str) else _per_axis("padding", padding, rank, 0),
        _per_axis("dilation", dilation, rank, 1),
    )


def _extents(
    lengths: Shape, kernel: Shape, strides: Shape, padding: Shape | str, dilations: Shape
) -> tuple[Extent, ...]:
    if not isinstance(padding, str):
        pads = [(amount, amount) for amount in padding]
    elif padding == "valid" or (padding == "same" and set(strides) == {1}):
        totals = [
            (taps - 1) * d * (padding == "same") for taps, d in zip(kernel, dilations, strict=True)
        ]
        pads = [(total // 2, total - total // 2) for total in totals]
    else:
        raise ValueError(f"conv: padding is {padding!r}, but may be 'valid', or 'same' at stride 1")
    axes = zip(lengths, kernel, strides, dilations, *zip(*pads, strict=True), strict=True)
    result = list(map(Extent._make, axes))
    if any(extent.outputs < 1 for extent in result):
        reach = tuple(extent.reach for extent in result)
        raise ValueError(
            f"conv: the kernel spreads over {reach}, more than the padded input {lengths}"
        )
    return (*result, Extent(1))[:2]


def bands(images: int, height: Extent, row_bytes: int) -> tuple[Band, ...]:
    most = max((_BAND_BYTES // row_bytes - height.reach) // height.stride + 1, 1)
    rows = ceil_div(height.outputs, ceil_div(height.outputs, most))
    together = max(_BAND_BYTES // (height.needed(height.outputs) * row_bytes), 1)

    def band(image: int, row: int) -> Band:
        outputs = slice(row, min(row + rows, height.outputs))
        count = height.needed(outputs.stop - row)
        within, source = height.overlap(row * height.stride, count)
        return Band(slice(image, min(image + together, images)), outputs, count, within, source)

    starts = product(range(0, images, together), range(0, height.outputs, rows))
    return tuple(starmap(band, starts))


def _per_axis(name: str, value: Any, rank: int, least: int) -> Shape:
    if type(value) is int and least <= value < _LARGEST_OPTION:
        return (value,) * rank
    values = tuple(map(operator.index, value if isinstance(value, Iterable) else [value]))
    if len(values) not in (1, rank) or not all(least <= v < _LARGEST_OPTION for v in values):
        raise ValueError(
            f"conv: {name} is {value!r}, but must be 1 or {rank} numbers from {least} up"
        )
    return values * (rank // len(values))
