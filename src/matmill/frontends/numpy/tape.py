"""A trace, and how it is played: segments that are one program each, and steps in Python between.

A trace knows no sizes. Playing a segment's entries at new ones makes a new graph.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from matmill.api.prepared import Report, Request, prepared
from matmill.formats.elements import has_element
from matmill.frontends.numpy.pattern import Pattern, getter
from matmill.frontends.numpy.trees import leaves, mapped
from matmill.graph.nodes import Graph, Number, Tensor, Unsupported
from matmill.weights.packed import Packed

#: What an operation raises for arguments that do not suit it.
ERRORS = (ValueError, TypeError, IndexError, ArithmeticError)


class Stale(Exception):
    """The trace does not hold for this call. Nothing that the caller can see has changed yet."""


class Slot:
    """Where a traced value goes among a call's arguments."""

    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        self.number = number


def filled(template: Any, values: Any) -> Any:
    return mapped(template, lambda x: values[x.number] if type(x) is Slot else x)


def slots_in(template: Any) -> list[int]:
    return [x.number for x in leaves(template) if type(x) is Slot]


class Entry(NamedTuple):
    """A call that the body made. In a segment, `function` takes the graph first."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    #: For the leaves of its result.
    slots: Sequence[int]
    #: What the rest of the trace assumes of its result, and how to tell that.
    expected: Any
    judge: Callable[[Any], Any]
    #: For `explain`. Empty if it only works on numbers and sizes.
    name: str = ""


def type_of(x: Any) -> type:
    """That of the value which a tensor stands for."""
    if type(x) is not Tensor:
        return type(x)
    return Packed if x.header else x.dtype.type if x.scalar else np.ndarray


def types_of(result: Any) -> Any:
    return type_of(result) if type(result) is Tensor else mapped(result, type_of)


def dtypes_of(result: Any) -> Any:
    return mapped(result, lambda x: (type(x), getattr(x, "dtype", None)))


def value_of(result: Any) -> Any:
    """A float as text, which tells -0.0 from 0.0 and equals itself if it is NaN."""
    return type(result), repr(result) if isinstance(
        result, float | complex | np.generic
    ) else result


class Recorded(NamedTuple):
    """All is by slots."""

    entries: Sequence[Entry]
    inputs: dict[int, type]
    #: The scalars that shape the graph. The others are only operands.
    pinned: set[int]
    #: The inputs that it may store into, and the outputs that may be views of an input. Other
    #: layouts could change these, since a `reshape` is a view or a copy.
    written: set[int]
    viewing: set[int]


class Segment:
    """Entries that make one graph. It takes arrays and scalars, and gives its `outputs`."""

    def __init__(self, recorded: Recorded, outputs: Sequence[int]) -> None:
        self.recorded, self.inputs, self.outputs = recorded, recorded.inputs, outputs
        inputs, pinned = recorded.inputs, recorded.pinned
        self.arrays = [slot for slot, kind in inputs.items() if kind in (np.ndarray, Packed)]
        self.scalars = [slot for slot, kind in inputs.items() if kind not in (np.ndarray, Packed)]
        self._pins = [number for number, slot in enumerate(self.scalars) if slot in pinned]
        self._build = self._graph

    def giving(self, outputs: Sequence[int]) -> "Segment":
        return self if outputs == self.outputs else Segment(self.recorded, outputs)

    def run(self, arrays: Sequence[Any], scalars: Sequence[Any]) -> list[Any]:
        call = prepared(self._build, self._options(scalars) if self._pins else (), arrays)
        if call is None:
            raise Stale
        try:
            bound = call.bind(arrays, scalars)
        except (OverflowError, ValueError):
            raise Stale from None
        return call.run(bound)

    def report(self, arrays: Sequence[Any], scalars: Sequence[Any]) -> Report:
        try:
            return Request(self._build, self._options(scalars), arrays, scalars).report()
        except Unsupported:
            raise Stale from None

    def _options(self, scalars: Sequence[Any]) -> tuple[Any, ...]:
        pins = [scalars[number] for number in self._pins]
        return (*pins, *[np.signbit(x) for x in pins if type(x) is not int and not x])

    def _graph(self, graph: Graph, tensors: list[Tensor], *pins: Any) -> list[Any]:
        if not all(has_element(x.dtype) for x in tensors):
            raise Unsupported
        values: dict[int, Any] = dict(zip(self.arrays, tensors, strict=True))
        values |= {
            slot: Number(name, self.inputs[slot](0)) for name, slot in enumerate(self.scalars)
        }
        values |= {self.scalars[number]: pin for number, pin in zip(self._pins, pins, strict=False)}

        def fill(x: Any) -> Any:
            return values[x.number] if type(x) is Slot else x

        for function, arguments, options, slots, expected, judge, _ in self.recorded.entries:
            try:
                result = function(
                    graph, *mapped(arguments, fill), **(options and mapped(options, fill))
                )
            except ERRORS:  # Tracing again will raise it where the body can catch it.
                raise Unsupported from None
            if type(expected) is Slot:
                if result is not values[expected.number]:
                    raise Unsupported
            elif judge(result) != expected:
                raise Unsupported
            elif len(slots) == 1 and type(result) is Tensor:
                values[slots[0]] = result
            elif slots:
                values.update(zip(slots, leaves(result), strict=True))
        written = {self.arrays[node.detail] for node in graph.written_inputs()}
        viewing = {slot for slot in self.outputs if is_view_of_input(values[slot])}
        if not (written <= self.recorded.written and viewing <= self.recorded.viewing):
            raise Unsupported
        return [values[slot] for slot in self.outputs]


def is_view_of_input(x: Any) -> bool:
    return type(x) is Tensor and x.node.is_given


Stage = Entry | Segment


class Trace:
    """A call's values are its pattern's objects, the constants, and then what each stage gives."""

    def __init__(
        self,
        pattern: Pattern,
        objects: int,
        constants: dict[int, Any],
        stages: Sequence[Stage],
        result: Any,
    ) -> None:
        """The slots of the objects are their places. `result` is a template."""
        self.pattern, self._constants = pattern, list(constants.values())
        wanted, dying = set(slots_in(result)), []
        self.stages: list[Stage] = []
        for stage in reversed(stages):
            if isinstance(stage, Segment):
                stage = stage.giving([slot for slot in stage.outputs if slot in wanted])
            inputs = stage.inputs if isinstance(stage, Segment) else slots_in(stage[1:3])
            dying.append(
                [
                    slot
                    for slot in inputs
                    if slot not in wanted and slot >= objects and slot not in constants
                ]
            )
            wanted.update(inputs)
            self.stages.append(stage)
        self.stages.reverse()

        places = {slot: place for place, slot in enumerate((*range(objects), *constants))}
        self._plays: list[tuple[Any, Any, Any, list[int]]] = []

        def placed(template: Any) -> Any:
            return mapped(template, lambda x: Slot(places[x.number]) if type(x) is Slot else x)

        for stage, slots in zip(self.stages, reversed(dying), strict=True):
            freed = [places[slot] for slot in slots]
            if isinstance(stage, Segment):
                arrays, scalars = (
                    getter([places[slot] for slot in x]) for x in (stage.arrays, stage.scalars)
                )
                self._plays.append((stage, arrays, scalars, freed))
            else:
                self._plays.append((stage, placed(stage.arguments), placed(stage.options), freed))
            for slot in stage.outputs if isinstance(stage, Segment) else stage.slots:
                places[slot] = len(places)
        self._result = placed(result)

    def play(self, values: list[Any]) -> Any:
        values += self._constants
        for stage, first, second, freed in self._plays:
            if type(stage) is Segment:
                values += stage.run(first(values), second(values))
            else:
                values += _call(stage, filled(first, values), second and filled(second, values))
            for place in freed:
                values[place] = None
        result = self._result
        return (
            values[result.number]
            if type(result) is Slot
            else mapped(result, lambda x: _returned(x, values))
        )

    def reports(self, values: list[Any]) -> list[Report]:
        """Only what steps in Python need is run. No store into an argument comes before those."""
        values += self._constants
        reports = []
        for number, (stage, first, second, _) in enumerate(self._plays, start=1):
            if type(stage) is Segment:
                reports.append(stage.report(first(values), second(values)))
                if number < len(self._plays):
                    values += stage.run(first(values), second(values))
            else:
                arguments, options = filled(first, values), filled(second, values)
                values += _call(stage, arguments, options)
                reports += [python_report(stage, arguments, options)] * bool(stage.name)
        return reports


def python_report(entry: Entry, arguments: tuple[Any, ...], options: dict[str, Any]) -> Report:
    def measure() -> list[float]:
        start = time.perf_counter()
        entry.function(*arguments, **options)
        return [time.perf_counter() - start]

    return Report([f"{entry.name}, unfused"], measure)


def _call(entry: Entry, arguments: tuple[Any, ...], options: dict[str, Any]) -> list[Any]:
    try:
        result = entry.function(*arguments, **options)
    except Exception:  # Tracing again will raise it where the body can catch it.
        raise Stale from None
    if entry.judge(result) != entry.expected:
        raise Stale
    return leaves(result) if entry.slots else []


def _returned(leaf: Any, values: list[Any]) -> Any:
    """An array that the body made is the caller's to change."""
    return (
        values[leaf.number]
        if type(leaf) is Slot
        else leaf.copy("K")
        if type(leaf) is np.ndarray
        else leaf
    )
