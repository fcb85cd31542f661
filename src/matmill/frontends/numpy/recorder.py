"""The recorder, to which tracers report. It decides how each call of the body is recorded."""

import itertools
import math
import operator
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from matmill.arguments import as_array
from matmill.frontends.numpy import decompositions, graph_breaks, lowerings, scalars, trust
from matmill.frontends.numpy.arithmetic import is_general_exponent
from matmill.frontends.numpy.captured import Captured
from matmill.frontends.numpy.copies import Copies
from matmill.frontends.numpy.guards import as_target
from matmill.frontends.numpy.interception import CREATORS
from matmill.frontends.numpy.lowerings import Lowering
from matmill.frontends.numpy.made import MadeArrays, is_made
from matmill.frontends.numpy.naming import Opaque
from matmill.frontends.numpy.pytrees import Arguments, Options, leaves, mapped
from matmill.frontends.numpy.recording import Recording, Unrecordable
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
#: A larger array of one value is quicker to fill in each call than to read from the trace.
_LARGEST_PLAIN_CONSTANT = 1024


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
        self.made, self._catches = MadeArrays(self.recording), catches
        #: What the body runs on.
        self.copies: Copies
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
            self.recording.costs.operations += 1
            if self.recording.costs.operations > MOST_OPERATIONS:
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
        cell, reason = cell_of(x), f"{name} takes the values out of an array"
        if is_made(cell):
            result = function(self.made.settled(x))
            if not trust.is_frozen(result):
                self.made.escape(x)
            return result
        if cell.is_static:
            if function in (bool, int) and cell.kind is not function and not cell.is_pinned:
                return scalars.guard(self.recording, function, x)
            return function(scalars.pinned(self.recording, x))
        try:
            if function is bool:
                return graph_breaks.branch(self.recording, x)
        except Unrecordable as error:
            reason = str(error)
        self.give_up(reason)
        return function(cell.value)

    def describe(self, x: Tracer, name: str, is_size: bool) -> Any:
        if is_size:
            self.build(x)
        if is_made(cell_of(x)):
            return getattr(real(x), name)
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
        if self.recording.is_sealed and not graph_breaks.is_infallible(function, arguments):
            raise Unrecordable("it goes on after it has needed a value and stored into an argument")
        if cells and not options and self._is_work_on_numbers(function, arguments):
            return scalars.compute(self.recording, function, arguments)
        lowering = lowerings.find(function, arguments, options)
        has_data = not all(cell.is_static or is_made(cell) for cell in cells)
        if not has_data:
            if (
                function in CREATORS
                and lowering
                and _is_worth_deferring(function, arguments, cells)
            ):
                return self.made.deferred(function, arguments, options)
            can_join = lowering or decompositions.has(function)
            if not (can_join and _varies(function, arguments, given, cells)):
                return self.made.fold(function, arguments, options)
        self._prepare(function, arguments, options, given)
        if lowering:
            with suppress(Unsupported):
                return self.put_off(lowering, arguments, options)
        result = decompositions.attempt(self.recording, function, arguments, options)
        if result is not NotImplemented:
            return result
        if all(cell.is_static or is_made(cell) for cell in cells):
            return self.made.fold(function, arguments, options)
        return graph_breaks.run(self.recording, function, arguments, options)

    def _is_work_on_numbers(self, function: Callable[..., Any], arguments: Arguments) -> bool:
        cells = [cell_of(x) for x in arguments if is_tracer(x)]
        if any(cell.kind in ARRAYS or cell.value is UNKNOWN for cell in cells):
            return False
        if not all(is_tracer(x) or trust.is_scalar(x) or type(x) is bool for x in arguments):
            return False
        return lowerings.gives_numbers(function)

    def _prepare(
        self, function: Callable[..., Any], arguments: Arguments, options: Options, given: list[Any]
    ) -> None:
        """Check what a call is given, and bring the body's arrays into the graph as it needs."""
        name = lowerings.name_of(function)
        for x in given:
            kind = cell_of(x).kind if is_tracer(x) else type(x)
            is_usual = issubclass(kind, (*ARRAYS, int, float, type))
            if not (is_usual or trust.is_scalar_type(kind) or trust.is_frozen(x)):
                raise Unrecordable(f"{name} is given a {kind.__name__}")
            self.build(x)
        for x in lowerings.destinations(function, arguments, options):
            if type(x) is np.ndarray:
                raise Unrecordable(f"{name} stores into an array that was made without a tracer")
            if is_tracer(x) and cell_of(x).is_constant:
                self.made.promote(x)
            if _is_array(x) and x.itemsize == 1:  # It may be a mask.
                self.recording.counts.clear()
        is_view = function is operator.getitem and not any(map(_is_array, leaves(arguments[1])))
        if is_view and is_tracer(x := arguments[0]) and cell_of(x).is_constant:
            self.made.promote(x)

    def build(self, x: Any) -> None:
        """Make a deferred array in the graph, or else make it a constant."""
        if not (is_tracer(x) and (recipe := cell_of(x).recipe)):
            return
        cell, lowering = cell_of(x), lowerings.find(*recipe)
        assert lowering
        try:
            made = self.put_off(lowering, *mapped(recipe[1:], self._own))
        except Unsupported:
            self.made.settled(x)
        else:
            cell.recipe, cell.value = None, UNKNOWN
            self.recording.open.add(cell, cell_of(made).operand)

    def put_off(self, lowering: Lowering, arguments: Arguments, options: Options) -> Any:
        """Add a call to the open subgraph. If it needs a size that is computed there, that ends."""
        try:
            return self._put_off(lowering, arguments, options)
        except Unsupported:
            named: list[Any] = [*enumerate(arguments), *options.items()]
            sizes = leaves([x for key, x in named if lowering.use_of(key, True) == "size"])
            unknown = (cell_of(x) for x in sizes if is_tracer(x) and cell_of(x).value is UNKNOWN)
            if not any(issubclass(cell.kind, np.integer) for cell in unknown):
                raise
        self.recording.pause("it needs a size that depends on values")
        return self._put_off(lowering, arguments, options)

    def _put_off(self, lowering: Lowering, arguments: Arguments, options: Options) -> Any:
        recording, subgraph = self.recording, self.recording.open
        if lowering.takes_lists:
            arguments, options = (
                (*arguments[:1], *mapped(arguments[1:], _listed)),
                mapped(options, _listed),
            )
        arguments, options = mapped((arguments, options), recording.snapshot)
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
            if self._catches and any(node.may_raise for node in added):
                raise Unrecordable("it may catch the IndexError of a look-up")
        recording.costs.add_call(added, is_scalar=type(value) is Value and value.scalar)
        if written := subgraph.newly_written():
            self._note_stores(written)
        if value is None:
            return None
        tracers = filter(is_tracer, leaves((arguments, options)))
        result = next((x for x in tracers if subgraph.value_of(cell_of(x)) is value), None)
        return mapped(value, self.promised) if result is None else result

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
        del self.copies
        self.recording.let_go()

    def promised(self, value: Value | None) -> Tracer | None:
        if value is None:
            return None
        kind = Packed if value.header else value.dtype.type if value.scalar else np.ndarray
        x = self.recording.new(kind, UNKNOWN)
        self.recording.open.add(cell_of(x), value)
        return x


def _is_array(x: Any) -> bool:
    return (cell_of(x).kind if is_tracer(x) else type(x)) is np.ndarray


def _is_worth_deferring(function: Any, arguments: Arguments, cells: list[Cell]) -> bool:
    if cells:
        return all(cell.is_static for cell in cells)
    lengths = leaves(arguments[:1]) if function in (np.zeros, np.ones, np.empty, np.full) else ()
    return all(type(x) is int for x in lengths) and math.prod(lengths) > _LARGEST_PLAIN_CONSTANT


def _varies(function: Any, arguments: Arguments, given: list[Any], cells: list[Cell]) -> bool:
    """Whether a call on numbers and made arrays is better part of the graph than done now."""
    if any(cell.recipe or (cell.is_static and cell.kind is not int) for cell in cells):
        return True
    takes_numbers = lowerings.is_arithmetic(function) and any(map(_is_array, given))
    return takes_numbers and any(cell.is_static for cell in cells)


def _listed(x: Any) -> Any:
    is_constant = type(x) is np.ndarray or (is_tracer(x) and cell_of(x).is_constant)
    return real(x).tolist() if is_constant else x
