"""The sizes of a convolution, from its arguments."""

import operator
from collections.abc import Iterable
from typing import Any

from matmill.layout.axes import Shape
from matmill.layout.extent import Extent

_LARGEST_OPTION = 1 << 31
_RANKS = (1, 2, 3)


def check_weight(shape: Shape, groups: int) -> None:
    if len(shape) - 2 not in _RANKS or 0 in (shape[0], *shape[2:]):
        raise ValueError(f"conv: w has shape {shape}, but must be (out, in / groups, *kernel)")
    if groups < 1 or shape[0] % groups:
        raise ValueError(f"conv: groups is {groups}, but must divide w's {shape[0]} outputs")


def extents(
    lengths: Shape, kernel: Shape, stride: Any, padding: Any, dilation: Any
) -> tuple[Extent, ...]:
    """One for each axis of the kernel."""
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
    result = tuple(map(Extent._make, axes))
    if any(extent.outputs < 1 for extent in result):
        reach = tuple(extent.reach for extent in result)
        raise ValueError(
            f"conv: the kernel spreads over {reach}, more than the padded input {lengths}"
        )
    return result


def _per_axis(name: str, value: Any, rank: int, least: int) -> Shape:
    if type(value) is int and least <= value < _LARGEST_OPTION:
        return (value,) * rank
    values = tuple(map(operator.index, value if isinstance(value, Iterable) else [value]))
    if len(values) not in (1, rank) or not all(least <= v < _LARGEST_OPTION for v in values):
        raise ValueError(
            f"conv: {name} is {value!r}, but must be 1 or {rank} numbers from {least} up"
        )
    return values * (rank // len(values))
