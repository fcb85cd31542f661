"""A traced function as steps to run: regions of kernels, with Python calls between them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from matmill.cpu.schedule.problem import Problem
from matmill.ops.fusion.graph import Node, ancestry, cone, in_order, worth_keeping
from matmill.ops.fusion.region import Outs, Region
from matmill.weights.packed import Packed


class Stale(Exception):
    """The trace does not hold for these arguments."""


class Call(NamedTuple):
    function: Callable[..., Any]
    #: For `explain`. Empty if it only works on scalars and shapes.
    name: str = ""
    #: The `kind_of` its result when it was traced, if that could differ another time.
    kind: Hashable = None


def kind_of(value: Any) -> Hashable:
    """All that a trace may depend on."""
    kind: Any = type(value)
    if kind is np.ndarray:
        return value.dtype, value.ndim
    if kind is Packed:
        return value.dtype, value.ndim, value.format, value.side
    return (kind, len(value)) if isinstance(value, tuple | list) else kind


class Script:
    def __init__(self, arguments: list[Node], results: list[Node], guards: list[Node]) -> None:
        self.arguments, self.results = arguments, results
        nodes = ancestry([*results, *guards])
        self._constants = {node: node.detail for node in nodes if node.operation == "constant"}
        self._steps: list[Node | Region] = []
        known: set[Node] = set()

        def region(wanted: Sequence[Node], finished: Sequence[Node] = ()) -> Region | None:
            roots = [node for node in dict.fromkeys(wanted) if node.fusable and node not in known]
            inside = cone(roots, known)
            kept = worth_keeping(inside, set(nodes) - known) | set(finished).intersection(inside)
            roots += in_order(kept.difference(roots))
            known.update(roots)
            return Region(inside, roots) if roots else None

        for node in nodes:
            if node.operation == "call":
                before = any(x.fusable for x in node.inputs) and region(node.inputs, results)
                self._steps += [before, node] if before else [node]
        self._last = region(results)
        #: Whether the last region gives all the results, and so can store them in `out`.
        self._direct = self._last is not None and self._last.results == results
        #: If that region is all there is: its inputs' places among the arguments and constants.
        self._places: list[int] = []
        if self._last and self._direct and not self._steps:
            self._places = list(map([*arguments, *self._constants].index, self._last.inputs))

    def run(self, arguments: Sequence[Any], outs: Outs = ()) -> list[Any]:
        last = self._last
        if last and self._places:
            given = (*arguments, *self._constants.values())
            return last.run([given[place] for place in self._places], outs)
        values = self._begin(arguments, None)
        if last is None:
            return [values[node] for node in self.results]
        inputs = [values[node] for node in last.inputs]
        if self._direct:
            return last.run(inputs, outs)
        values.update(zip(last.results, last.run(inputs), strict=True))
        return [values[node] for node in self.results]

    def describe(self, arguments: Sequence[Any], outs: Outs) -> list[Problem | str]:
        """The steps. All but the last region are run, since later shapes depend on them."""
        steps: list[Problem | str] = []
        values = self._begin(arguments, steps)
        if self._last:
            inputs = [values[node] for node in self._last.inputs]
            steps += self._last.problems(inputs, outs if self._direct else ())
        return steps

    def _begin(self, arguments: Sequence[Any], log: list[Problem | str] | None) -> dict[Node, Any]:
        values = self._constants.copy()
        values.update(zip(self.arguments, arguments))  # noqa: B905 - `strict` costs 0.2 us.
        for step in self._steps:
            inputs = [values[node] for node in step.inputs]
            if isinstance(step, Region):
                if log is not None:
                    log += step.problems(inputs)
                values.update(zip(step.results, step.run(inputs), strict=True))
            else:
                function, name, kind = step.detail
                if log is not None and name:
                    log.append(f"{name}, unfused")
                values[step] = value = function(*inputs)
                if kind is not None and kind_of(value) != kind:
                    raise Stale
        return values
