"""Matrices and channels of packed operands, where they lie. A matrix may be picked at run time."""

from typing import Any, NamedTuple

import numpy as np

from matmill.compiler.buffers import BufferGraph, Node, Tensor
from matmill.formats.elements import DTYPES
from matmill.formats.header import PER_LINE
from matmill.formats.parts import Part, Spacing
from matmill.ir.graph import Unsupported
from matmill.jit.types import f32, i32
from matmill.layout.axes import dense_strides

_BYTE = np.dtype(np.uint8)


class PickOrigin(NamedTuple):
    """Where the memory of a "pick" node is: in another's, and moved by each checked index."""

    node: Node
    offset: int
    moves: tuple[tuple[Node, Spacing], ...]


def origin_of(node: Node) -> PickOrigin:
    if node.operation != "pick":
        return PickOrigin(node, 0, ())
    stack, index = node.inputs
    root, offset, moves = origin_of(stack.node)
    return PickOrigin(root, offset + stack.offset, (*moves, (index.node, node.detail)))


def part_of(x: Tensor) -> Part:
    assert x.header
    return Part(x.header, x.offset)


def as_tensor(node: Node, part: Part) -> Tensor:
    header = part.header
    return Tensor(node, header.shape, (), header.dtype, part.offset, False, header)


def pick(graph: BufferGraph, stack: Tensor, checked: Tensor) -> Tensor:
    """`stack[checked]`. Nothing is copied: the steps that read it find it when they start."""
    header = part_of(stack).header
    memory = graph.add("pick", (stack, checked), (), _BYTE, detail=Spacing.of(header))
    return as_tensor(memory.node, Part(header).entry(0))


def line_numbers(graph: BufferGraph, x: Tensor) -> dict[str, Tensor]:
    """The "sums" and "scales" that a packed operand keeps for its lines, as (*batch, lines)."""
    header = part_of(x).header
    if not header.has_sums:
        return {}
    node, shape = _following_lines(graph, x.node), header.stored_shape[:-1]
    places: dict[str, Any] = {"sums": (i32, header.sums_offset)}
    if header.format == "int8":
        places["scales"] = f32, header.scales_offset
    strides = dense_strides(shape, PER_LINE)
    return {
        name: Tensor(node, shape, strides, DTYPES[type], x.offset + offset, False)
        for name, (type, offset) in places.items()
    }


def _following_lines(graph: BufferGraph, node: Node) -> Node:
    """Repeat the picks of `node` for the sums and scales, which have other strides."""
    if node.operation != "pick":
        return node
    (stack, checked), stride = node.inputs, node.detail.per_line
    stack = stack._replace(node=_following_lines(graph, stack.node))
    return graph.add("pick", (stack, checked), (), _BYTE, detail=Spacing(stride, stride)).node


def require_trait(graph: BufferGraph, x: Tensor, name: str, value: Any) -> None:
    if getattr(x.header, name) != value:
        raise Unsupported
