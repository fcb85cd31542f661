"""The pieces of a trace: subgraphs, and the graph breaks that run in Python between them."""

import copy
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from matmill.frontends.numpy.pytrees import Arguments, Options, leaves, mapped
from matmill.ir.graph import Graph, Operand, Unsupported
from matmill.lazy import lazy
from matmill.program import calls
from matmill.program.calls import Report
from matmill.program.drafts import ERRORS, Request
from matmill.weights.packed import Packed

ARRAYS = (np.ndarray, Packed)
_Values = Sequence[Any]


class Stale(Exception):
    """The trace does not hold for this call. Nothing that the caller can see has changed yet."""

    #: Whether work on arrays has been done in vain.
    is_late = False


class Tag:
    """Where a traced value goes among a call's arguments."""

    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        self.number = number

    def __repr__(self) -> str:
        return f"<tag {self.number}>"


def filled(template: Any, values: Any) -> Any:
    return mapped(template, lambda x: values[x.number] if type(x) is Tag else x)


def tags_in(template: Any) -> list[int]:
    return [x.number for x in leaves(template) if type(x) is Tag]


class PythonCall(NamedTuple):
    function: Callable[..., Any]
    arguments: Arguments
    options: Options
    #: For the leaves of its result.
    tags: Sequence[int]
    #: What the rest of the trace assumes of its result, and how to tell that.
    expected: Any
    judge: Callable[[Any], Any]
    #: For `explain`. Empty if it only works on numbers.
    name: str = ""


def types_of(result: Any) -> Any:
    return mapped(result, type)


class Kind(NamedTuple):
    type: type
    dtype: Any


def is_fixed(x: Any) -> bool:
    """Whether it is a result for which there is no tracer, so that later ones must equal it."""
    return x is None or type(x) is bool


def dtypes_of(result: Any) -> Any:
    return mapped(result, lambda x: x if is_fixed(x) else Kind(type(x), getattr(x, "dtype", None)))


def exact_value(result: Any) -> Any:
    """A float as text, which tells -0.0 from 0.0 and equals itself if it is NaN."""
    is_inexact = isinstance(result, float | complex | np.generic)
    return type(result), repr(result) if is_inexact else result


class Inputs(NamedTuple):
    """The tags of a subgraph's inputs, in the graph's order."""

    arrays: list[int]
    numbers: list[int]
    integers: list[int]


class Subgraph:
    def __init__(
        self,
        graph: Graph,
        inputs: Inputs,
        results: dict[int, Operand],
        aliases: set[int],
        stores_outside: bool,
    ) -> None:
        """`results` are by their tags. `aliases` are those of them that view an input."""
        self.inputs, self.outputs, self.stores_outside = inputs, list(results), stores_outside
        self.whole, self.results, self._aliases = graph, results, aliases

    def giving(self, outputs: Sequence[int]) -> "Subgraph":
        results = {tag: self.results[tag] for tag in outputs}
        return Subgraph(self.whole, self.inputs, results, self._aliases, self.stores_outside)

    @lazy
    def graph(self) -> Graph:
        """Subgraphs that are alike share it, and so their programs."""
        graph = copy.copy(self.whole)
        graph.outputs = tuple(self.results.values())
        graph.may_alias = frozenset(i for i, tag in enumerate(self.outputs) if tag in self._aliases)
        return _graphs.setdefault(graph.structure(), graph)

    def run(self, arrays: _Values, numbers: _Values, integers: _Values) -> list[Any]:
        sizes = tuple(map(int, integers)) if integers else ()
        call = calls.prepared(self.graph, (), arrays, numbers, sizes)
        if call is None:
            raise Stale
        try:
            bound = call.bind(arrays, numbers)
        except ERRORS:
            raise Stale from None
        return call.run(bound)

    def report(self, arrays: _Values, numbers: _Values, integers: _Values) -> Report:
        try:
            return calls.report(Request(self.graph, (), arrays, numbers, tuple(map(int, integers))))
        except Unsupported:
            raise Stale from None


_graphs: weakref.WeakValueDictionary[Hashable, Graph] = weakref.WeakValueDictionary()


Piece = PythonCall | Subgraph


def python_report(entry: PythonCall, arguments: Arguments, options: Options) -> Report:
    def measure() -> list[float]:
        start = time.perf_counter()
        entry.function(*arguments, **options)
        return [time.perf_counter() - start]

    return Report([entry.name], measure)
