"""What stand-ins report to. It decides how each call of the body is recorded."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from matmill.arguments import as_array
from matmill.frontends.numpy import python_steps, rules, scalars, trust
from matmill.frontends.numpy.arithmetic import is_general_exponent
from matmill.frontends.numpy.float_errors import raises_float_errors
from matmill.frontends.numpy.graph_breaks import Tag
from matmill.frontends.numpy.naming import Opaque
from matmill.frontends.numpy.pattern import as_target
from matmill.frontends.numpy.python_steps import Unrecordable
from matmill.frontends.numpy.reach import Reach
from matmill.frontends.numpy.recording import Recording
from matmill.frontends.numpy.stand_ins import (
    UNKNOWN,
    Cell,
    StandIn,
    call_directly,
    cell_of,
    is_stand_in,
    real,
    stand_in_for,
)
from matmill.frontends.numpy.subgraphs import ARRAYS
from matmill.frontends.numpy.trees import leaves, mapped
from matmill.frontends.numpy.tripwires import tripwire
from matmill.ir.graph import Unsupported, Value
from matmill.weights.packed import Packed

MOST_OPERATIONS = 100_000
_TOO_LONG = f"the function has more than {MOST_OPERATIONS} operations"
_BRANCHES = "it branches on an array's value. Use np.where, or branch outside it"


class _Foreign(NamedTuple):
    place: int
    original: Any
    #: What the body gets, and the stand-in of an ndarray on the same memory.
    given: StandIn
    array: StandIn


class Recorder:
    def __init__(self, objects: int, strict: bool, may_write: bool, catches: bool) -> None:
        """`catches` is as in `Mentions`, and the rest as for `Recording`."""
        self.recording = Recording(self, objects, strict, may_write)
        self._catches, self._operations = catches, itertools.count(1)
        #: By the tags of their ndarrays, the foreign arrays with their places and stand-ins.
        self._foreign: dict[int, _Foreign] = {}
        #: The stand-ins of those ndarrays, by the places.
        self._arrays: dict[int, StandIn] = {}
        #: The places of those that are written.
        self.stored: set[int] = set()

    def stand_ins_for(self, reach: Reach) -> dict[int, Any]:
        """By their places."""
        found: dict[int, Any] = {}
        wires: dict[int, Any] = {}
        for place in reach.leaves:
            value = reach.objects[place]
            found[place] = stand_in_for(
                Cell(self, place, type(value), value, trust.is_scalar(value))
            )
        for place, reason in reach.tripwires.items():
            value = reach.objects[place]
            wire = tripwire(Cell(self, place, type(value), value, False), reason)
            found[place] = wire if place in reach.foreign else wires.setdefault(id(value), wire)
        for tag, place in enumerate(reach.foreign, len(reach.objects)):
            try:
                array = stand_in_for(
                    Cell(self, tag, np.ndarray, as_array(reach.objects[place]), False)
                )
            except (TypeError, ValueError, BufferError, RuntimeError):
                raise Opaque(
                    f"a {type(reach.objects[place]).__name__} is no array on the CPU"
                ) from None
            given = found.setdefault(place, array)  # A memory map means what an ndarray does.
            self._foreign[tag] = _Foreign(place, reach.objects[place], given, array)
        self._arrays = {x.place: x.array for x in self._foreign.values()}
        return found

    def returned(self, tag: Tag) -> Tag:
        """The caller gets a foreign array itself."""
        return Tag(self._foreign[tag.number].place) if tag.number in self._foreign else tag

    def apply(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        try:
            if next(self._operations) > MOST_OPERATIONS:
                if self.recording.strict:
                    self.recording.refuse(ValueError(f"fuse: {_TOO_LONG}"))
                raise Unrecordable(_TOO_LONG)
            given, named = mapped((arguments, options), self._own)
            if self._foreign and rules.takes_any_array(function, given):
                return self._as_given(
                    self._record(function, *mapped((given, named), self._as_array))
                )
            return self._record(function, given, named)
        except Unrecordable as error:
            reason = str(error)
        self.give_up(reason)
        return call_directly(function, arguments, options)

    def _as_array(self, x: Any) -> Any:
        return self._arrays.get(cell_of(x).tag, x) if is_stand_in(x) else x

    def _as_given(self, result: Any) -> Any:
        """A function gives back its `out`."""
        foreign = is_stand_in(result) and self._foreign.get(cell_of(result).tag)
        return foreign.given if foreign else result

    def convert(self, function: Callable[..., Any], x: StandIn, name: str) -> Any:
        cell = cell_of(x)
        if not cell.is_static:
            self.give_up(
                _BRANCHES if function is bool else f"{name} takes the values out of an array"
            )
            return function(cell.value)
        if function in (bool, int) and cell.kind is not function and not cell.is_pinned:
            return scalars.guard(self.recording, function, x)
        return function(scalars.pinned(self.recording, x))

    def describe(self, x: StandIn, name: str, is_size: bool) -> Any:
        return scalars.describe(self.recording, x, name, is_size)

    def give_up(self, reason: str) -> None:
        self.recording.give_up(reason)

    def _own(self, x: Any) -> Any:
        """A number to which the trace is tied needs no stand-in, nor does another trace's value."""
        is_spent = is_stand_in(x) and (cell_of(x).tracer is not self or cell_of(x).is_pinned)
        return real(x) if is_spent else x

    def _record(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        if raises_float_errors():
            raise Unrecordable("it asks for floating-point errors")
        given = leaves((arguments, options))
        cells = [cell_of(x) for x in given if is_stand_in(x)]
        has_made = any(type(x) in ARRAYS for x in given)
        writes_made = has_made and np.ndarray in map(
            type, rules.destinations(function, arguments, options)
        )
        is_static = all(cell.is_static for cell in cells)
        is_arithmetic = cells and rules.is_arithmetic(function) and not writes_made
        if is_static and is_arithmetic and not options and all(map(_is_number, arguments)):
            return scalars.compute(self.recording, function, arguments)

        if not is_static or (is_arithmetic and has_made):
            self._check(rules.name_of(function), given, writes_made)
            if rule := rules.find(function, arguments, options):
                try:
                    return self._put_off(rule, arguments, options)
                except Unsupported:
                    pass
        if not is_static:
            return python_steps.run(self.recording, function, arguments, options)
        pin = partial(scalars.pinned, self.recording)  # The result is one that the body has made.
        return function(*mapped(arguments, pin), **mapped(options, pin))

    def _check(self, name: str, given: list[Any], writes_made: bool) -> None:
        if writes_made:
            raise Unrecordable(f"{name} stores into an array that the function made")
        for x in given:
            kind = cell_of(x).kind if is_stand_in(x) else type(x)
            if not (
                issubclass(kind, (*ARRAYS, int, float, type))
                or trust.is_scalar_type(kind)
                or trust.is_frozen(x)
            ):
                raise Unrecordable(f"{name} is given a {kind.__name__}")

    def _put_off(
        self, rule: rules.Rule, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        recording, subgraph = self.recording, self.recording.open
        arguments, options = mapped(
            (arguments, options), _listed if rule.takes_lists else recording.snapshot
        )
        if rule.has_exponent and self._is_general(arguments[1]):
            rule = rule._replace(operands=None)

        def operand(key: int | str, tree: Any) -> Any:
            return mapped(
                tree, lambda x: scalars.operand(recording, x, rule.use_of(key, x is not tree))
            )

        given = list(itertools.starmap(operand, enumerate(arguments)))
        named, known = (
            {key: operand(key, x) for key, x in options.items()},
            len(subgraph.buffers.nodes),
        )
        with subgraph.ir.transaction():
            value = recording.attempt(rule.build, subgraph.ir, *given, **named)
            if self._catches and any(
                x.operation == "check" for x in subgraph.buffers.nodes[known:]
            ):
                raise Unrecordable("it may catch the IndexError of a look-up")
        if written := subgraph.newly_written():
            self._note_stores(written)
        if value is None:
            return None
        stand_ins = filter(is_stand_in, leaves((arguments, options)))
        result = next((x for x in stand_ins if subgraph.value_of(cell_of(x)) is value), None)
        return mapped(value, self._promised) if result is None else result

    def _is_general(self, exponent: Any) -> bool:
        if not is_stand_in(exponent) or cell_of(exponent).kind in ARRAYS:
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
        """Of the call's arrays, which would else live until the next garbage collection."""
        self._foreign, self._arrays = {}, {}
        self.recording.let_go()

    def _promised(self, value: Value) -> StandIn:
        kind = Packed if value.header else value.dtype.type if value.scalar else np.ndarray
        x = self.recording.new(kind, UNKNOWN)
        self.recording.open.add(cell_of(x), value)
        return x


def _is_number(x: Any) -> bool:
    return is_stand_in(x) or trust.is_scalar(x) or type(x) is bool


def _listed(x: Any) -> Any:
    return x.tolist() if type(x) is np.ndarray else x
