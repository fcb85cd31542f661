"""A finished trace, which later calls replay. It has no sizes.

Its pieces become the lines of one Python function, so a step in Python costs what it did before.
"""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from matmill.frontends.numpy import trace
from matmill.frontends.numpy.costs import Costs
from matmill.frontends.numpy.guards import Getter, Guards, getter
from matmill.frontends.numpy.pytrees import is_branch, leaves, mapped
from matmill.frontends.numpy.trace import Piece, PythonCall, Stale, Subgraph, Tag, filled, tags_in
from matmill.ir.graph import Graph
from matmill.program.calls import Report


class Shortcut(NamedTuple):
    """The fast path of a trace that is one program from arguments and variables to one result."""

    read_variables: Callable[[], tuple[Any, ...] | None]
    types: list[type]
    arrays: Getter
    graph: Graph


class Trace:
    def __init__(
        self,
        guards: Guards,
        objects: int,
        constants: dict[int, Any],
        pieces: list[Piece],
        result: Any,
        costs: Costs,
    ) -> None:
        """The tags of the guarded objects are their places. `result` is a template."""
        self.guards, self.costs, self._constants = guards, costs, constants
        self.result = result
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
        #: play(the guarded objects) gives the call's result, or raises `Stale`.
        self.play = _Writer(objects, constants).function(self.pieces, dying[::-1], result)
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

    def before_subgraphs(self, objects: list[Any]) -> dict[int, Any]:
        """By their tags: the objects, the constants, and the numbers that follow from those."""
        values = dict(enumerate(objects)) | self._constants
        for piece in self.pieces:
            if isinstance(piece, PythonCall) and values.keys() >= set(tags_in(piece[1:3])):
                made = _call(piece, *filled(piece[1:3], values))
                values.update(zip(piece.tags, made, strict=False))
        return values

    def reports(self, objects: list[Any]) -> list[Report]:
        """Describe each piece. Only what later ones need is run, which writes no argument."""
        values, reports = dict(enumerate(objects)) | self._constants, []
        for number, piece in enumerate(self.pieces, start=1):
            if isinstance(piece, Subgraph):
                given = [[values[tag] for tag in tags] for tags in piece.inputs]
                reports.append(piece.report(*given))
                if piece.stores_outside:
                    rest = (x for x in self.pieces[number:] if isinstance(x, PythonCall))
                    return reports + [Report([x.name]) for x in rest if x.name]
                if number < len(self.pieces):
                    values.update(zip(piece.outputs, piece.run(*given), strict=True))
            else:
                arguments, options = filled(piece[1:3], values)
                values.update(zip(piece.tags, _call(piece, arguments, options), strict=False))
                reports += [trace.python_report(piece, arguments, options)] * bool(piece.name)
        return reports


def _call(entry: PythonCall, arguments: Any, options: Any) -> list[Any]:
    try:
        result = entry.function(*arguments, **options)
    except Exception:
        raise Stale from None
    if entry.judge(result) != entry.expected:
        raise Stale
    return leaves(result)


class _Writer:
    """Writes the source of `Trace.play`. Every object in it goes by a name that is made up."""

    def __init__(self, objects: int, constants: dict[int, Any]) -> None:
        self._objects = objects
        self._names: dict[str, Any] = {f"t{tag}": x for tag, x in constants.items()}
        self._names.update(Stale=Stale, leaves=leaves)

    def function(
        self, pieces: list[Piece], dying: list[list[int]], result: Any
    ) -> Callable[[list[Any]], Any]:
        lines: list[str] = []
        for piece, tags in zip(pieces, dying, strict=True):
            lines += self._subgraph(piece) if isinstance(piece, Subgraph) else self._call(piece)
            lines += [f"del t{tag}" for tag in tags]
            lines += ["is_late = True"] * (isinstance(piece, Subgraph) or bool(piece.name))
        lines.append(f"return {self._text(result, is_result=True)}")
        exec(_SOURCE.format("\n        ".join(lines)), self._names)
        play: Callable[[list[Any]], Any] = self._names.pop("play")
        return play

    def _subgraph(self, piece: Subgraph) -> Iterator[str]:
        inputs = ", ".join(self._text(tuple(map(Tag, tags))) for tags in piece.inputs)
        yield f"{self._targets(piece.outputs)} = {self._named(piece.run)}({inputs})"

    def _call(self, piece: PythonCall) -> Iterator[str]:
        """If it raises, tracing again will raise that where the body can catch it."""
        given = [
            *map(self._text, piece.arguments),
            *[f"**{self._text(piece.options)}"] * bool(piece.options),
        ]
        yield f"try: r = {self._named(piece.function)}({', '.join(given)})"
        yield "except Exception: raise Stale from None"
        expected = piece.expected
        if type(expected) is type:
            yield f"if type(t{piece.tags[0]} := r) is not {self._named(expected)}: raise Stale"
        elif type(expected) is trace.Kind:
            found = f"(type(t{piece.tags[0]} := r), getattr(r, 'dtype', None))"
            yield f"if {found} != {self._named(expected)}: raise Stale"
        else:
            yield f"if {self._named(piece.judge)}(r) != {self._named(expected)}: raise Stale"
            yield from [f"{self._targets(piece.tags)} = leaves(r)"] * bool(piece.tags)

    def _targets(self, tags: Any) -> str:
        return f"[{', '.join(f't{tag}' for tag in tags)}]"

    def _text(self, template: Any, is_result: bool = False) -> str:
        kind = type(template)
        if kind is Tag:
            return (
                f"v[{template.number}]"
                if template.number < self._objects
                else f"t{template.number}"
            )
        if kind is tuple or kind is list:
            items = "".join(f"{self._text(x, is_result)}, " for x in template)
            return f"({items})" if kind is tuple else f"[{items}]"
        if is_branch(template):
            items = self._text(leaves(template), is_result)
            return f"{self._named(_rebuilt)}({self._named(template)}, {items})"
        # An array that the body made is the caller's to change.
        return self._named(template) + ".copy('K')" * (is_result and kind is np.ndarray)

    def _named(self, value: Any) -> str:
        self._names[name := f"x{len(self._names)}"] = value
        return name


_SOURCE = """
def play(v):
    is_late = False
    try:
        {}
    except Stale as error:
        error.is_late = is_late
        raise
"""


def _rebuilt(template: Any, items: list[Any]) -> Any:
    remaining = iter(items)
    return mapped(template, lambda _: next(remaining))
