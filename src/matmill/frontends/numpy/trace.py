"""A trace, and how it is played: subgraphs, and steps in Python between them. It knows no sizes."""

import time
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from matmill.frontends.numpy.graph_breaks import PythonCall, Stale, Tag, filled, tags_in
from matmill.frontends.numpy.pattern import Getter, Pattern, getter
from matmill.frontends.numpy.subgraphs import Subgraph
from matmill.frontends.numpy.trees import leaves, mapped
from matmill.ir.graph import Graph
from matmill.program.calls import Report

Piece = PythonCall | Subgraph


class Shortcut(NamedTuple):
    """For a trace that is one program from some arguments and variables to one result."""

    read_variables: Callable[[], tuple[Any, ...] | None]
    types: list[type]
    arrays: Getter
    graph: Graph


class Trace:
    """A call's values are its pattern's objects, the constants, and then what each piece gives."""

    def __init__(
        self,
        pattern: Pattern,
        objects: int,
        constants: dict[int, Any],
        pieces: Sequence[Piece],
        result: Any,
    ) -> None:
        """The tags of the objects are their places. `result` is a template."""
        self.pattern, self._constants = pattern, list(constants.values())
        wanted, dying = set(tags_in(result)), []
        self.pieces: list[Piece] = []
        for piece in reversed(pieces):
            if isinstance(piece, Subgraph):
                piece = piece.giving([tag for tag in piece.outputs if tag in wanted])
            inputs = dict.fromkeys(
                chain(*piece.inputs) if isinstance(piece, Subgraph) else tags_in(piece[1:3])
            )
            dying.append(
                [
                    tag
                    for tag in inputs
                    if tag not in wanted and tag >= objects and tag not in constants
                ]
            )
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
        types, subgraph = self.pattern.types, self.pieces[0] if self.pieces else None
        if not types or len(self.pieces) > 1 or type(subgraph) is not Subgraph or self._constants:
            return None
        if (
            any(subgraph.inputs[1:])
            or type(result) is not Tag
            or subgraph.outputs != [result.number]
        ):
            return None
        arrays = getter([tag - 1 for tag in subgraph.inputs.arrays])
        return Shortcut(self.pattern.bindings.read, types, arrays, subgraph.graph)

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
        return (
            values[result.number]
            if type(result) is Tag
            else mapped(result, lambda x: _returned(x, values))
        )

    def reports(self, values: list[Any]) -> list[Report]:
        """Only what steps in Python need is run. No store into an argument comes before those."""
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


def python_report(entry: PythonCall, arguments: tuple[Any, ...], options: dict[str, Any]) -> Report:
    def measure() -> list[float]:
        start = time.perf_counter()
        entry.function(*arguments, **options)
        return [time.perf_counter() - start]

    return Report([f"{entry.name}, unfused"], measure)


def _call(entry: PythonCall, arguments: tuple[Any, ...], options: dict[str, Any]) -> list[Any]:
    try:
        result = entry.function(*arguments, **options)
    except Exception:  # Tracing again will raise it where the body can catch it.
        raise Stale from None
    if entry.judge(result) != entry.expected:
        raise Stale
    return leaves(result) if entry.tags else []


def _returned(leaf: Any, values: list[Any]) -> Any:
    """An array that the body made is the caller's to change."""
    return (
        values[leaf.number]
        if type(leaf) is Tag
        else leaf.copy("K")
        if type(leaf) is np.ndarray
        else leaf
    )
