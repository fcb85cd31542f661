"""A run of entries that is one program. Playing its entries at new sizes makes a new graph."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from matmill.compiler.buffers import Graph, Number, Tensor, Unsupported
from matmill.formats.elements import has_element
from matmill.frontends.numpy.entries import ERRORS, Entry, Stale, Tag, filled
from matmill.frontends.numpy.trees import is_branch, leaves, mapped
from matmill.program.calls import Report, Request, prepared
from matmill.weights.packed import Packed

ARRAYS = (np.ndarray, Packed)


class Recorded(NamedTuple):
    """All is by tags."""

    entries: Sequence[Entry]
    inputs: dict[int, type]
    #: The scalars that shape the graph. The others are only operands.
    pinned: set[int]
    #: The inputs that it may store into, and the outputs that may be views of an input. Other
    #: layouts could change these, since a `reshape` is a view or a copy.
    written: set[int]
    viewing: set[int]


class Stretch:
    """It takes arrays and scalars, and gives its `outputs`."""

    def __init__(self, recorded: Recorded, outputs: Sequence[int]) -> None:
        self.recorded, self.outputs = recorded, outputs
        self.arrays = [tag for tag, kind in recorded.inputs.items() if kind in ARRAYS]
        self.scalars = [tag for tag, kind in recorded.inputs.items() if kind not in ARRAYS]
        self._pins = [number for number, tag in enumerate(self.scalars) if tag in recorded.pinned]
        self._replay: Replay | None = None

    def giving(self, outputs: Sequence[int]) -> "Stretch":
        return self if outputs == self.outputs else Stretch(self.recorded, outputs)

    def run(self, arrays: Sequence[Any], scalars: Sequence[Any]) -> list[Any]:
        call = prepared(
            self._replay or self.find_replay(),
            self._options(scalars) if self._pins else (),
            arrays,
        )
        if call is None:
            raise Stale
        try:
            bound = call.bind(arrays, scalars)
        except (OverflowError, ValueError):
            raise Stale from None
        return call.run(bound)

    def report(self, arrays: Sequence[Any], scalars: Sequence[Any]) -> Report:
        try:
            return Request(self.find_replay(), self._options(scalars), arrays, scalars).report()
        except Unsupported:
            raise Stale from None

    def _options(self, scalars: Sequence[Any]) -> tuple[Any, ...]:
        pins = [scalars[number] for number in self._pins]
        return (*pins, *[np.signbit(x) for x in pins if type(x) is not int and not x])

    def find_replay(self) -> "Replay":
        replay = Replay(self, self._pins)
        self._replay = _replays.setdefault(replay.key, replay)
        return self._replay


class Replay:
    """What builds a stretch's graph. Stretches that are alike share it, and so their programs."""

    def __init__(self, stretch: Stretch, pins: list[int]) -> None:
        recorded = stretch.recorded
        made = (tag for entry in recorded.entries for tag in entry.tags)
        places = {
            tag: place for place, tag in enumerate((*stretch.arrays, *stretch.scalars, *made))
        }

        def placed(template: Any) -> Any:
            return mapped(template, lambda x: Tag(places[x.number]) if type(x) is Tag else x)

        self._entries = [
            (
                x.function,
                placed(x.arguments),
                placed(x.options),
                len(x.tags),
                placed(x.expected),
                x.judge,
            )
            for x in recorded.entries
        ]
        self._are_flat = [not any(map(is_branch, x.arguments)) for x in recorded.entries]
        self._kinds, self._pins = [recorded.inputs[tag] for tag in stretch.scalars], pins
        self._outputs = [places[tag] for tag in stretch.outputs]
        self._written = {places[tag] for tag in recorded.written}
        self._viewing = {places[tag] for tag in recorded.viewing.intersection(stretch.outputs)}
        # As text, 1 differs from 1.0 and True, and 0.0 from -0.0.
        details = (
            [entry[1:] for entry in self._entries],
            self._kinds,
            pins,
            self._outputs,
            self._written,
            self._viewing,
        )
        self.key = len(stretch.arrays), repr(details), *[x.function for x in recorded.entries]

    def __call__(self, graph: Graph, tensors: list[Tensor], *pins: Any) -> list[Any]:
        if not all(map(has_element, {x.dtype for x in tensors})):
            raise Unsupported
        values: list[Any] = [
            *tensors,
            *[Number(name, kind(0)) for name, kind in enumerate(self._kinds)],
        ]
        for number, pin in zip(self._pins, pins, strict=False):
            values[len(tensors) + number] = pin
        try:
            self._play(graph, values)
        except ERRORS:  # Tracing again will raise it where the body can catch it.
            raise Unsupported from None
        written = {node.detail for node in graph.written_inputs()}
        viewing = {place for place in self._outputs if is_view_of_input(values[place])}
        if not (written <= self._written and viewing <= self._viewing):
            raise Unsupported
        return [values[place] for place in self._outputs]

    def _play(self, graph: Graph, values: list[Any]) -> None:
        for (function, arguments, options, results, expected, judge), is_flat in zip(
            self._entries, self._are_flat, strict=True
        ):
            given = (
                [values[x.number] if type(x) is Tag else x for x in arguments]
                if is_flat
                else filled(arguments, values)
            )
            result = (
                function(graph, *given, **filled(options, values))
                if options
                else function(graph, *given)
            )
            if type(expected) is Tag:
                if result is not values[expected.number]:
                    raise Unsupported
            elif judge(result) != expected:
                raise Unsupported
            elif type(result) is Tensor:
                values.append(result)
            elif results:
                values += leaves(result)


_replays: weakref.WeakValueDictionary[Hashable, Replay] = weakref.WeakValueDictionary()


def is_view_of_input(x: Any) -> bool:
    return type(x) is Tensor and x.node.is_given
