"""How intermediates really lie in memory: as the graph says, or else with their channels last."""

from collections.abc import Sequence

from matmill.compiler.buffers import Node, Tensor
from matmill.compiler.fusion import Part
from matmill.compiler.jobs.actions import Location
from matmill.compiler.jobs.factors import Spec
from matmill.compiler.layouts import turned_nodes


class Storage:
    def __init__(self, nodes: Sequence[Node], parts: list[Part], results: Sequence[Node]) -> None:
        self._turns = turned_nodes(nodes, parts, results)

    def spec(self, x: Tensor) -> Spec:
        x = self._turned(x)
        return Spec(x.shape, x.strides, x.dtype, x.header)

    def location(self, x: Tensor) -> Location:
        return x.node, self._turned(x).offset

    def _turned(self, x: Tensor) -> Tensor:
        if x.node not in self._turns:
            return x
        view = self._turns[x.node].view(x)
        assert view
        return x._replace(strides=view[0], offset=view[1])
