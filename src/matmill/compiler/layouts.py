"""Between two convolutions the channels stay last in memory, whatever order the graph gives them.

The graph keeps NumPy's layouts, since those decide what is a view. Only a value that nobody else
sees is *turned*, and only if each view of it can be expressed in the other order.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from matmill.compiler.buffers import Node, Tensor
from matmill.compiler.fusion import FusionGroup
from matmill.layout.axes import Strides, dense_strides

#: Fewer channels do not fill the vectors of the work that lies between two convolutions.
_FEWEST_CHANNELS = 16


class ChannelsLast(NamedTuple):
    """A node of (anything, channels, pixels) in C order, which lies with the last two exchanged."""

    channels: int
    pixels: int

    def view(self, x: Tensor) -> tuple[Strides, int] | None:
        """The strides and offset of `x`, or None if it runs across the end of an axis."""
        size, start = x.dtype.itemsize, self._split(x.offset // x.dtype.itemsize)
        steps = [self._split(stride // size) for stride in x.strides]
        for axis, length in enumerate(self, start=1):
            reaches = [step[axis] * (n - 1) for step, n in zip(steps, x.shape, strict=True)]
            low, high = (sum(extreme(reach, 0) for reach in reaches) for extreme in (min, max))
            if start[axis] + low < 0 or start[axis] + high >= length:
                return None
        *strides, offset = (self._joined(*indices) * size for indices in (*steps, start))
        return tuple(strides), offset

    def axis_of(self, x: Tensor) -> int | None:
        """The one along which it goes through the channels, counted from the end."""
        stride = self.pixels * x.dtype.itemsize
        return x.strides.index(stride) - x.ndim if stride in x.strides else None

    def _split(self, items: int) -> tuple[int, int, int]:
        rest, pixel = divmod(abs(items), self.pixels)
        outer, channel = divmod(rest, self.channels)
        sign = -1 if items < 0 else 1
        return sign * outer, sign * channel, sign * pixel

    def _joined(self, outer: int, channel: int, pixel: int) -> int:
        return (outer * self.pixels + pixel) * self.channels + channel


def channels_last_nodes(
    nodes: Sequence[Node], groups: Iterable[FusionGroup], results: Iterable[Node]
) -> dict[Node, ChannelsLast]:
    """The nodes on a path between two convolutions that can keep their channels last."""
    if not any(node.operation == "convolution" for node in nodes):
        return {}
    turns, fixed = _after_convolutions(nodes), set(results)
    fixed.update(node.inputs[0].node for node in nodes if node.operation == "pick")
    for group in groups:
        is_free = not (group.reduction or group.frame) and all(map(_takes_any_order, group.nodes))
        for node in (*group.nodes, *group.stores):
            for x in node.inputs:
                if x.node in turns and not (is_free and turns[x.node].view(x)):
                    fixed.add(x.node)
            if not is_free:
                fixed.add(node)

    wanted: set[Node] = set()
    for node in reversed(nodes):
        if node.operation == "convolution":
            wanted.add(node.inputs[0].node)
        elif (target := _written_by(node)) in wanted and target not in fixed:
            wanted.update(x.node for x in node.inputs)
    return {node: turn for node, turn in turns.items() if node in wanted and node not in fixed}


def _after_convolutions(nodes: Sequence[Node]) -> dict[Node, ChannelsLast]:
    turns: dict[Node, ChannelsLast] = {}

    def consider(node: Node, axis: int) -> None:
        turn = ChannelsLast(node.shape[axis], math.prod(node.shape[axis:][1:]))
        is_dense = node.strides == dense_strides(node.shape, node.dtype.itemsize)
        is_free = not node.is_given and node.dtype.kind != "c"  # Its parts have views of their own.
        if is_dense and is_free and turn.channels >= _FEWEST_CHANNELS and turn.pixels > 1:
            turns.setdefault(node, turn)

    for node in nodes:
        if node.operation == "convolution":
            consider(node, node.detail.channel_axis)
            continue
        for x in node.inputs[node.operation == "store" :] if _takes_any_order(node) else ():
            if x.node in turns and (axis := turns[x.node].axis_of(x)) is not None:
                if node.operation != "store":
                    consider(node, axis)
                elif (stride := node.inputs[0].strides[axis]) in _written_by(node).strides:
                    consider(_written_by(node), _written_by(node).strides.index(stride))
    return turns


def _written_by(node: Node) -> Node:
    return node.inputs[0].node if node.operation == "store" else node


def _takes_any_order(node: Node) -> bool:
    if node.operation == "convolution":
        return not node.detail.method.is_narrow
    return node.operation == "store" or (node.working is not None and type(node.detail) is str)
