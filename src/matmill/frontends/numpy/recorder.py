"""The recorder, to which tracers report. It decides how each call of the body is recorded."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from matmill.arguments import as_array
from matmill.frontends.numpy import graph_breaks, lowerings, scalars, trust
from matmill.frontends.numpy.arithmetic import is_general_exponent
from matmill.frontends.numpy.captured import Captured
from matmill.frontends.numpy.graph_breaks import Unrecordable
from matmill.frontends.numpy.guards import as_target
from matmill.frontends.numpy.naming import Opaque
from matmill.frontends.numpy.pytrees import Arguments, Options, leaves, mapped
from matmill.frontends.numpy.recording import Recording
from matmill.frontends.numpy.trace import ARRAYS, Tag
from matmill.frontends.numpy.tracers import (
    UNKNOWN,
    Cell,
    Tracer,
    call_directly,
    cell_of,
    is_tracer,
    real,
    tracer_for,
    tripwire,
)
from matmill.frontends.numpy.trust import raises_float_errors
from matmill.ir.graph import Unsupported, Value
from matmill.weights.packed import Packed

MOST_OPERATIONS = 100_000
_TOO_LONG = f"the function has more than {MOST_OPERATIONS} operations"
_BRANCHES = "it branches on an array's value. Use np.where, or branch outside it"


class _Foreign(NamedTuple):
    place: int
    original: Any
    #: What the body gets, and the tracer of an ndarray on the same memory.
    given: Tracer
    array: Tracer


class Recorder:
    def __init__(self, objects: int, strict: bool, may_write: bool, catches: bool) -> None:
        """`catches` is as in `Mentions`, and the rest as for `Recording`."""
        self.recording = Recording(self, objects, strict, may_write)
        self._catches, self._operations = catches, itertools.count(1)
        #: By the tags of their ndarrays, the foreign arrays with their places and tracers.
        self._foreign: dict[int, _Foreign] = {}
        #: The tracers of those ndarrays, by the places.
        self._arrays: dict[int, Tracer] = {}
        #: The places of those that are written.
        self.stored: set[int] = set()

    def tracers_for(self, captured: Captured) -> dict[int, Any]:
        """A tracer or a tripwire for each captured object that needs one, by its place."""
        found: dict[int, Any] = {}
        wires: dict[int, Any] = {}
        for place in captured.leaves:
            value = captured.objects[place]
            found[place] = tracer_for(Cell(self, place, type(value), value, trust.is_scalar(value)))
        for place, reason in captured.tripwires.items():
            value = captured.objects[place]
            wire = tripwire(Cell(self, place, type(value), value, False), reason)
            found[place] = wire if place in captured.foreign else wires.setdefault(id(value), wire)
        for tag, place in enumerate(captured.foreign, len(captured.objects)):
            try:
                memory = as_array(captured.objects[place])
                array = tracer_for(Cell(self, tag, np.ndarray, memory, False))
            except (TypeError, ValueError, BufferError, RuntimeError):
                raise Opaque(
                    f"a {type(captured.objects[place]).__name__} is no array on the CPU"
                ) from None
            given = found.setdefault(place, array)  # A memory map means what an ndarray does.
            self._foreign[tag] = _Foreign(place, captured.objects[place], given, array)
        self._arrays = {x.place: x.array for x in self._foreign.values()}
        return found

    def returned(self, tag: Tag) -> Tag:
        """The caller gets a foreign array itself."""
        return Tag(self._foreign[tag.number].place) if tag.number in self._foreign else tag

    def apply(self, function: Callable[..., Any], arguments: Arguments, options: Options) -> Any:
        try:
            if next(self._operations) > MOST_OPERATIONS:
                if self.recording.strict:
                    self.recording.refuse(ValueError(f"fuse: {_TOO_LONG}"))
                raise Unrecordable(_TOO_LONG)
            given, named = mapped((arguments, options), self._own)
            if self._foreign and lowerings.takes_any_array(function, given):
                given, named = mapped((given, named), self._as_array)
                return self._as_given(self._record(function, given, named))
            return self._record(function, given, named)
        except Unrecordable as error:
            reason = str(error)
        self.give_up(reason)
        return call_directly(function, arguments, options)

    def _as_array(self, x: Any) -> Any:
        return self._arrays.get(cell_of(x).tag, x) if is_tracer(x) else x

    def _as_given(self, result: Any) -> Any:
        """A function gives back its `out`."""
        foreign = is_tracer(result) and self._foreign.get(cell_of(result).tag)
        return foreign.given if foreign else result

    def convert(self, function: Callable[..., Any], x: Tracer, name: str) -> Any:
        cell = cell_of(x)
        if not cell.is_static:
            reason = _BRANCHES if function is bool else f"{name} takes the values out of an array"
            self.give_up(reason)
            return function(cell.value)
        if function in (bool, int) and cell.kind is not function and not cell.is_pinned:
            return scalars.guard(self.recording, function, x)
        return function(scalars.pinned(self.recording, x))

    def describe(self, x: Tracer, name: str, is_size: bool) -> Any:
        return scalars.describe(self.recording, x, name, is_size)

    def give_up(self, reason: str) -> None:
        self.recording.give_up(reason)

    def _own(self, x: Any) -> Any:
        """A number to which the trace is tied needs no tracer, nor does another trace's value."""
        is_spent = is_tracer(x) and (cell_of(x).recorder is not self or cell_of(x).is_pinned)
        return real(x) if is_spent else x

    def _record(self, function: Callable[..., Any], arguments: Arguments, options: Options) -> Any:
        if raises_float_errors():
            raise Unrecordable("it asks for floating-point errors")
        given = leaves((arguments, options))
        cells = [cell_of(x) for x in given if is_tracer(x)]
        has_made = any(type(x) in ARRAYS for x in given)
        written = lowerings.destinations(function, arguments, options) if has_made else ()
        writes_made = np.ndarray in map(type, written)
        is_static = all(cell.is_static for cell in cells)
        is_arithmetic = cells and lowerings.is_arithmetic(function) and not writes_made
        if is_static and is_arithmetic and not options and all(map(_is_number, arguments)):
            return scalars.compute(self.recording, function, arguments)

        if not is_static or (is_arithmetic and has_made):
            self._check(lowerings.name_of(function), given, writes_made)
            if lowering := lowerings.find(function, arguments, options):
                try:
                    return self._put_off(lowering, arguments, options)
                except Unsupported:
                    pass
        if not is_static:
            return graph_breaks.run(self.recording, function, arguments, options)
        pin = partial(scalars.pinned, self.recording)  # The result is one that the body has made.
        return function(*mapped(arguments, pin), **mapped(options, pin))

    def _check(self, name: str, given: list[Any], writes_made: bool) -> None:
        if writes_made:
            raise Unrecordable(f"{name} stores into an array that the function made")
        for x in given:
            kind = cell_of(x).kind if is_tracer(x) else type(x)
            is_usual = issubclass(kind, (*ARRAYS, int, float, type))
            if not (is_usual or trust.is_scalar_type(kind) or trust.is_frozen(x)):
                raise Unrecordable(f"{name} is given a {kind.__name__}")

    def _put_off(self, lowering: lowerings.Lowering, arguments: Arguments, options: Options) -> Any:
        recording, subgraph = self.recording, self.recording.open
        frozen = _listed if lowering.takes_lists else recording.snapshot
        arguments, options = mapped((arguments, options), frozen)
        if lowering.has_exponent and self._is_general(arguments[1]):
            lowering = lowering._replace(operands=None)

        def operand(key: int | str, tree: Any) -> Any:
            use = partial(lowering.use_of, key)
            return mapped(tree, lambda x: scalars.operand(recording, x, use(x is not tree)))

        given = list(itertools.starmap(operand, enumerate(arguments)))
        named = {key: operand(key, x) for key, x in options.items()}
        known = len(subgraph.buffers.nodes)
        with subgraph.ir.transaction():
            value = recording.attempt(lowering.build, subgraph.ir, *given, **named)
            added = subgraph.buffers.nodes[known:]
            if self._catches and any(node.operation == "check" for node in added):
                raise Unrecordable("it may catch the IndexError of a look-up")
        if written := subgraph.newly_written():
            self._note_stores(written)
        if value is None:
            return None
        tracers = filter(is_tracer, leaves((arguments, options)))
        result = next((x for x in tracers if subgraph.value_of(cell_of(x)) is value), None)
        return mapped(value, self._promised) if result is None else result

    def _is_general(self, exponent: Any) -> bool:
        if not is_tracer(exponent) or cell_of(exponent).kind in ARRAYS:
            return False
        is_known = not self.recording.open.computes(cell_of(exponent))
        return is_known and scalars.guard(self.recording, is_general_exponent, exponent)

    def _note_stores(self, written: dict[int, Any]) -> None:
        for tag, (place, foreign, _, array) in self._foreign.items():
            if tag in written or any(np.may_share_memory(real(array), x) for x in written.values()):
                self.stored.add(place)
                try:
                    as_target(foreign)
                except (TypeError, ValueError) as error:
                    self.recording.refuse(error)

    def let_go(self) -> None:
        """Drop the call's arrays, which would otherwise live until the next garbage collection."""
        self._foreign, self._arrays = {}, {}
        self.recording.let_go()

    def _promised(self, value: Value) -> Tracer:
        kind = Packed if value.header else value.dtype.type if value.scalar else np.ndarray
        x = self.recording.new(kind, UNKNOWN)
        self.recording.open.add(cell_of(x), value)
        return x


def _is_number(x: Any) -> bool:
    return is_tracer(x) or trust.is_scalar(x) or type(x) is bool


def _listed(x: Any) -> Any:
    return x.tolist() if type(x) is np.ndarray else x
