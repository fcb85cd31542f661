"""The part of a trace between two graph breaks. It is one graph, and one native call."""

import copy
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from matmill.frontends.numpy.graph_breaks import Stale
from matmill.ir.graph import Graph, Operand, Unsupported
from matmill.lazy import lazy
from matmill.program import calls
from matmill.program.calls import Report
from matmill.program.drafts import ERRORS, Request
from matmill.weights.packed import Packed

ARRAYS = (np.ndarray, Packed)


class Inputs(NamedTuple):
    """Their tags, in the graph's order."""

    arrays: list[int]
    numbers: list[int]
    integers: list[int]


class Subgraph:
    def __init__(
        self, graph: Graph, inputs: Inputs, results: dict[int, Operand], aliases: set[int]
    ) -> None:
        """`results` are by their tags. `aliases` are those of them that view an input."""
        self.inputs, self.outputs = inputs, list(results)
        self._whole, self._results, self._aliases = graph, results, aliases

    def giving(self, outputs: Sequence[int]) -> "Subgraph":
        results = {tag: self._results[tag] for tag in outputs}
        return Subgraph(self._whole, self.inputs, results, self._aliases)

    @lazy
    def graph(self) -> Graph:
        """Subgraphs that are alike share it, and so their programs."""
        graph = copy.copy(self._whole)
        graph.outputs = tuple(self._results.values())
        graph.may_alias = frozenset(i for i, tag in enumerate(self.outputs) if tag in self._aliases)
        return _graphs.setdefault(graph.structure(), graph)

    def run(
        self, arrays: Sequence[Any], numbers: Sequence[Any], integers: Sequence[Any]
    ) -> list[Any]:
        call = calls.prepared(
            self.graph, (), arrays, numbers, tuple(map(int, integers)) if integers else ()
        )
        if call is None:
            raise Stale
        try:
            bound = call.bind(arrays, numbers)
        except ERRORS:
            raise Stale from None
        return call.run(bound)

    def report(
        self, arrays: Sequence[Any], numbers: Sequence[Any], integers: Sequence[Any]
    ) -> Report:
        try:
            return calls.report(Request(self.graph, (), arrays, numbers, tuple(map(int, integers))))
        except Unsupported:
            raise Stale from None


_graphs: weakref.WeakValueDictionary[Hashable, Graph] = weakref.WeakValueDictionary()
