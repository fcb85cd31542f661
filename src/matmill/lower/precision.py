"""Halves that are computed in float32 stay so from one job to the next."""

from collections.abc import Iterable, Sequence

from matmill.formats.elements import DTYPES
from matmill.graph.nodes import Node, Tensor
from matmill.jit.types import f32
from matmill.lower.actions import Location
from matmill.lower.factors import Spec

_FLOAT32 = DTYPES[f32]


class Storage:
    """How each node really lies in memory."""

    def __init__(self, nodes: Sequence[Node], results: Iterable[Node]) -> None:
        self._widened = {x for x in nodes if x.dtype.itemsize == 2 and x.working == f32}
        if self._widened:
            self._widened.difference_update(results)
            for node in nodes:
                self._widened.difference_update(x.node for x in _needed_as_they_are(node))

    def spec(self, x: Tensor) -> Spec:
        if x.node in self._widened:
            return Spec(x.shape, tuple([2 * stride for stride in x.strides]), _FLOAT32)
        return Spec(x.shape, x.strides, x.dtype, x.header)

    def location(self, x: Tensor) -> Location:
        return x.node, 2 * x.offset if x.node in self._widened else x.offset

    def nbytes(self, node: Node) -> int:
        return 2 * node.nbytes if node in self._widened else node.nbytes


def _needed_as_they_are(node: Node) -> Sequence[Tensor]:
    """The inputs that it writes, moves without converting, or finds by offsets of its own."""
    if node.operation == "product":
        return [x for x, gather in zip(node.inputs, node.detail.gathers, strict=False) if gather]
    if node.operation == "store":
        return node.inputs[:1]
    return () if node.working else node.inputs
