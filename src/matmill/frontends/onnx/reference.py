"""The rare operators that run in `onnx.reference`, between two stages."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from matmill.formats.elements import Array
from matmill.frontends.onnx.nodes import Node
from matmill.program.calls import Report
from matmill.program.interface import Interface, Port

#: The tests compare each with ONNX Runtime.
RARE = frozenset((
    "Col2Im", "DeformConv", "Det", "DFT", "MelWeightMatrix", "NonMaxSuppression", "RoiAlign",
    "TfIdfVectorizer", "Unique",
))  # fmt: skip


class ReferenceStage:
    """It stands in for a `Stage`."""

    def __init__(self, node: Node) -> None:
        from onnx.reference import ReferenceEvaluator

        self._title, self.digest = str(node), id(node)
        self._node = node  # So that no other has its id.
        proto = onnx.NodeProto()
        proto.CopyFrom(node.proto)
        proto.input[:] = [name and f"x{number}" for number, name in enumerate(node.inputs)]
        proto.output[:] = [f"y{number}" for number in range(len(node.outputs))]
        self._names = list(filter(None, proto.input))
        inputs, outputs = (
            list(map(onnx.helper.make_empty_tensor_value_info, x))
            for x in (self._names, proto.output)
        )
        graph = onnx.helper.make_graph([proto], "rare", inputs, outputs)
        self._evaluator = ReferenceEvaluator(graph, opsets={"": node.opset})
        self.interface = Interface(
            (), (), tuple(Port(x, np.dtype(object), ()) for x in proto.output)
        )

    def run(self, given: Sequence[Array]) -> list[Array]:
        try:
            results: Any = self._evaluator.run(None, dict(zip(self._names, given, strict=True)))
        except Exception as error:
            raise ValueError(f"the {self._title} fails: {error.__cause__ or error}") from error
        return [np.require(x, requirements="C") for x in results]

    def refusal(self, given: Sequence[Array]) -> str:
        return ""

    def report(self, given: Sequence[Array]) -> Report:
        return Report([f"the {self._title}, in onnx.reference"])

    def prepare(self, bounds: object, in_logs: bool) -> int:
        return 0
