"""How intermediates really lie in memory. Halves that are computed in float32 stay so."""

from collections.abc import Sequence

from matmill.formats.elements import DTYPES
from matmill.graph.nodes import Node, Tensor
from matmill.graph.partition import Part
from matmill.jit.types import f32
from matmill.lower.actions import Location
from matmill.lower.factors import Spec
from matmill.lower.layouts import turned_nodes

_FLOAT32 = DTYPES[f32]


class Storage:
    """How each node really lies in memory."""

    def __init__(self, nodes: Sequence[Node], parts: list[Part], results: Sequence[Node]) -> None:
        self._turns = turned_nodes(nodes, parts, results)
        self._widened = {x for x in nodes if x.dtype.itemsize == 2 and x.working == f32}
        if self._widened:
            self._widened.difference_update(results)
            for node in nodes:
                self._widened.difference_update(x.node for x in _needed_as_they_are(node))

    def spec(self, x: Tensor) -> Spec:
        x = self._turned(x)
        if x.node in self._widened:
            return Spec(x.shape, tuple([2 * stride for stride in x.strides]), _FLOAT32)
        return Spec(x.shape, x.strides, x.dtype, x.header)

    def location(self, x: Tensor) -> Location:
        x = self._turned(x)
        return x.node, 2 * x.offset if x.node in self._widened else x.offset

    def nbytes(self, node: Node) -> int:
        return 2 * node.nbytes if node in self._widened else node.nbytes

    def _turned(self, x: Tensor) -> Tensor:
        if x.node not in self._turns:
            return x
        view = self._turns[x.node].view(x)
        assert view
        return x._replace(strides=view[0], offset=view[1])


def _needed_as_they_are(node: Node) -> Sequence[Tensor]:
    """The inputs that it writes, moves without converting, or finds by offsets of its own."""
    if node.operation == "product":
        return [x for x, gather in zip(node.inputs, node.detail.gathers, strict=False) if gather]
    if node.operation == "store":
        return node.inputs[:1]
    return () if node.working else node.inputs
