"""A trace is subgraphs, with graph breaks that run in Python between them. It has no sizes."""

import copy
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from matmill.frontends.numpy.guards import Getter, Guards, getter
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


def dtypes_of(result: Any) -> Any:
    return mapped(result, lambda x: (type(x), getattr(x, "dtype", None)))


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


class Shortcut(NamedTuple):
    """The fast path of a trace that is one program from arguments and variables to one result."""

    read_variables: Callable[[], tuple[Any, ...] | None]
    types: list[type]
    arrays: Getter
    graph: Graph


class Trace:
    """A call's values are its guarded objects, the constants, and then what each piece gives."""

    def __init__(
        self,
        guards: Guards,
        objects: int,
        constants: dict[int, Any],
        pieces: list[Piece],
        result: Any,
    ) -> None:
        """The tags of the objects are their places. `result` is a template."""
        self.guards, self._constants = guards, list(constants.values())
        wanted, dying = set(tags_in(result)), []
        self.pieces: list[Piece] = []
        for piece in reversed(pieces):
            if isinstance(piece, Subgraph):
                piece = piece.giving([tag for tag in piece.outputs if tag in wanted])
            read = chain(*piece.inputs) if isinstance(piece, Subgraph) else tags_in(piece[1:3])
            inputs = dict.fromkeys(read)
            computed = (tag for tag in inputs if tag >= objects and tag not in constants)
            dying.append([tag for tag in computed if tag not in wanted])
            wanted.update(inputs)
            self.pieces.append(piece)
        self.pieces.reverse()

        places = {tag: place for place, tag in enumerate((*range(objects), *constants))}
        self._plays: list[tuple[Any, Any, Any, list[int]]] = []

        def placed(template: Any) -> Any:
            return mapped(template, lambda x: Tag(places[x.number]) if type(x) is Tag else x)

        for piece, tags in zip(self.pieces, reversed(dying), strict=True):
            freed = [places[tag] for tag in tags]
            if isinstance(piece, Subgraph):
                arrays, *scalars = (getter([places[tag] for tag in x]) for x in piece.inputs)
                self._plays.append((piece, arrays, scalars, freed))
            else:
                self._plays.append((piece, placed(piece.arguments), placed(piece.options), freed))
            for tag in piece.outputs if isinstance(piece, Subgraph) else piece.tags:
                places[tag] = len(places)
        self._result = placed(result)
        self.shortcut = self._shortcut(result)

    def _shortcut(self, result: Any) -> Shortcut | None:
        types, subgraph = self.guards.types, self.pieces[0] if self.pieces else None
        if not types or len(self.pieces) > 1 or type(subgraph) is not Subgraph or self._constants:
            return None
        if (
            any(subgraph.inputs[1:])
            or type(result) is not Tag
            or subgraph.outputs != [result.number]
        ):
            return None
        arrays = getter([tag - 1 for tag in subgraph.inputs.arrays])
        return Shortcut(self.guards.bindings.read, types, arrays, subgraph.graph)

    def play(self, values: list[Any]) -> Any:
        values += self._constants
        for piece, first, second, freed in self._plays:
            if type(piece) is Subgraph:
                values += piece.run(first(values), second[0](values), second[1](values))
            else:
                values += _call(piece, filled(first, values), second and filled(second, values))
            for place in freed:
                values[place] = None
        result = self._result
        if type(result) is Tag:
            return values[result.number]
        return mapped(result, lambda x: _returned(x, values))

    def reports(self, values: list[Any]) -> list[Report]:
        """Describe each piece. Only what graph breaks need is run, which writes no argument."""
        values += self._constants
        reports = []
        for number, (piece, first, second, _) in enumerate(self._plays, start=1):
            if type(piece) is Subgraph:
                given = [pick(values) for pick in (first, *second)]
                reports.append(piece.report(*given))
                if number < len(self._plays):
                    values += piece.run(*given)
            else:
                arguments, options = filled(first, values), filled(second, values)
                values += _call(piece, arguments, options)
                reports += [python_report(piece, arguments, options)] * bool(piece.name)
        return reports


def python_report(entry: PythonCall, arguments: Arguments, options: Options) -> Report:
    def measure() -> list[float]:
        start = time.perf_counter()
        entry.function(*arguments, **options)
        return [time.perf_counter() - start]

    return Report([f"{entry.name}, unfused"], measure)


def _call(entry: PythonCall, arguments: Arguments, options: Options) -> list[Any]:
    try:
        result = entry.function(*arguments, **options)
    except Exception:  # Tracing again will raise it where the body can catch it.
        raise Stale from None
    if entry.judge(result) != entry.expected:
        raise Stale
    return leaves(result) if entry.tags else []


def _returned(leaf: Any, values: list[Any]) -> Any:
    """An array that the body made is the caller's to change."""
    if type(leaf) is Tag:
        return values[leaf.number]
    return leaf.copy("K") if type(leaf) is np.ndarray else leaf
