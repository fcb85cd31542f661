"""Finding all that a call can reach: its arguments, what they hold, and what its code names."""

import dataclasses
import types
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from matmill.frontends.numpy import holders, trust
from matmill.frontends.numpy.holders import Access
from matmill.frontends.numpy.naming import (
    ClassAttributes,
    Leftover,
    Names,
    Opaque,
    OuterName,
    Wrapping,
    is_code,
)
from matmill.frontends.numpy.pattern import Opening, Pattern
from matmill.frontends.numpy.stand_ins import is_stand_in
from matmill.frontends.numpy.trees import leaves
from matmill.weights.packed import Packed

#: Each costs every call some 50 ns.
MOST_OBJECTS = 200_000
_CALLABLES = (types.FunctionType, types.BuiltinFunctionType, types.MethodType, partial)


class Holding(NamedTuple):
    """A holder as it was found."""

    holder: Any
    access: Access
    items: Sequence[Any]
    #: The place of its first item. None for a variable that is only watched.
    first: int | None
    #: Whether the body may add to it, as long as it adds no array.
    is_tally: bool = False


class _Again(Exception):
    """A function has turned out to be opaque, so what was found through it does not count."""


class Reach:
    """Objects are numbered as `Pattern` does.

    An opaque object is an `obstacle` to tracing, unless it can be replaced by a tripwire. Then it
    matters only if the body uses it.
    """

    def __init__(
        self,
        fused: Wrapping,
        arguments: tuple[Any, ...],
        options: dict[str, Any],
        free_integers: bool,
    ) -> None:
        """Integers among attributes are taken as fixed, unless `free_integers`."""
        self.obstacle: str | None = None
        self._root, self._arity, self._free_integers = (
            fused.__wrapped__,
            len(arguments),
            free_integers,
        )
        self._opaque: dict[int, str] = {}
        self.names = Names((getattr(self._root, "__module__", None) or "").partition(".")[0])
        while not self.obstacle:  # Code that is found names more attributes, which may hold more.
            known = len(self.names.attributes), self.names.compares_identity
            try:
                self._walk(fused, arguments, options)
                if known == (len(self.names.attributes), self.names.compares_identity):
                    break
            except _Again:
                self.names = Names(self.names.home)
            except Opaque as error:
                self.obstacle = str(error)
            except RecursionError:
                self.obstacle = "its arguments are nested too deeply"

    def pattern(self) -> Pattern:
        arrays = [x for x in self.leaves if not trust.is_scalar(self.objects[x])]
        distinct = arrays if self.names.compares_identity else []
        return Pattern(
            self.objects,
            self._arity,
            self._openings,
            self._fixed,
            self.repeats,
            distinct,
            self._foreign,
        )

    def _walk(self, fused: Wrapping, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.objects = [options, *arguments]
        self.holdings: list[Holding] = []
        #: The places of arrays and numbers, and of opaque objects with what is wrong with them.
        self.leaves: list[int] = []
        self.tripwires: dict[int, str] = {}
        #: By an object's address, its first place; and by each later place, that first one.
        self.places: dict[int, int] = {}
        self.repeats: dict[int, int] = {}
        self._openings: list[Opening] = []
        self._fixed: list[int] = []
        self._foreign: list[int] = []
        self.names.followed.clear()
        for place in range(not options, len(self.objects)):
            self._visit(place, free_integers=True)
        self._take(self.names.follow(fused))
        for kind in {type(self.objects[place]) for place in self._foreign}:
            if own := [x for x in self.names.attributes if trust.is_peculiar_to(kind, x)]:
                raise Opaque(f"it may use {min(own)} of a {kind.__name__}")

    def _visit(self, place: int, free_integers: bool) -> None:
        value = self.objects[place]
        if is_stand_in(value):
            raise Leftover
        kind, is_foreign = type(value), trust.is_foreign_array(value)
        is_array = kind is np.ndarray or kind is Packed or is_foreign
        has_identity = self.names.compares_identity or not is_array
        if kind is np.bool_:  # There are only two, which `is` tells apart.
            self._fixed.append(place)
        elif trust.is_scalar(value):
            (self._fixed if kind is int and not free_integers else self.leaves).append(place)
        elif trust.is_constant(value):
            self._fixed += [place] * (value is not None)
        elif id(value) in self._opaque:
            self._fixed += [place] * is_code(value)
            self.tripwires[place] = self._opaque[id(value)]
        elif is_code(value):
            self._fixed.append(place)
            self._enter(value, lambda: self._take(self.names.follow(value)))
        elif has_identity and self.places.setdefault(id(value), place) != place:
            self.repeats[place] = self.places[id(value)]
        elif is_array:
            self.leaves.append(place)
            self._foreign += [place] * is_foreign
        elif self._is_closed(kind) and trust.can_be_wired(value):
            self.tripwires[place] = f"it uses a {kind.__name__}, whose state is hidden"
        else:
            self._enter(value, partial(self._visit_holder, place, free_integers))

    def _is_closed(self, kind: type) -> bool:
        if kind in holders.CONTAINERS:
            return False
        return trust.hides_state(kind) or any(
            self.names.is_closed(trust.module_of(x)) and not trust.is_library(trust.module_of(x))
            for x in kind.__mro__
        )

    def _enter(self, value: Any, visit: Any) -> None:
        try:
            visit()
        except Opaque as error:
            if value is self._root or type(value) not in _CALLABLES:
                raise
            self._opaque[id(value)] = str(error)
            raise _Again from None

    def _visit_holder(self, place: int, free_integers: bool) -> None:
        value: Any = self.objects[place]
        kind = type(value)
        if kind not in holders.CONTAINERS:
            self._take(self.names.follow_methods(kind))
            self._take(
                self.names.follow(vars(kind).get("default_factory") and value.default_factory)
            )
        reads_all = trust.has_unread_methods(kind)
        free = self._free_integers or (
            free_integers and isinstance(value, tuple | list | dict | slice)
        )
        for access in holders.accesses(value):
            items = access.read(value)
            first = self._open(place, Holding(value, access, items, len(self.objects)), access.read)
            keys = {"items": 0, "variables": 0, "keys": len(items)}.get(
                access.holds, len(items) // 2
            )
            for key in items[:keys]:
                if not (trust.is_frozen(key) or isinstance(key, type)):
                    raise Opaque(f"a {kind.__name__} has a {type(key).__name__} as a key")
            self._fixed += range(first, first + keys)
            for number in range(keys, len(items)):
                is_compared = dataclasses.is_dataclass(kind) and trust.is_frozen(items[number])
                if (
                    access.holds != "attributes"
                    or reads_all
                    or is_compared
                    or self.names.has(items[number - keys])
                ):
                    self._visit(first + number, free)

    def _open(self, place: int, holding: Holding, read: Any) -> int:
        first, count = len(self.objects), len(holding.items)
        if first + count > MOST_OBJECTS:
            raise Opaque(f"its arguments hold more than {MOST_OBJECTS} objects")
        self.holdings.append(holding)
        self._openings.append(Opening(place, type(self.objects[place]), read, count))
        self.objects += holding.items
        return first

    def _open_outside(self, holder: Any, access: Access, read: Any) -> None:
        """For a holder that is not among the objects. `read` ignores its argument."""
        first = self._open(0, Holding(holder, access, read(None), len(self.objects)), read)
        for place in range(first, len(self.objects)):
            self._visit(place, self._free_integers)

    def _take(self, found: Iterable[OuterName | ClassAttributes]) -> None:
        for each in found:
            if isinstance(each, OuterName):
                self._visit_variable(*each)
            else:
                access = holders.in_class(each.names)
                self._open_outside(each.owner, access, partial(_read_own, access, each.owner))

    def _visit_variable(self, key: Any, holder: Any, access: Access, use: str) -> None:
        seen, (value,) = self.names.followed, access.read(holder)
        is_inert = trust.is_frozen(value) or (is_code(value) and id(value) not in self._opaque)
        is_tally = use == "tallied" and _holds_only_constants(value)
        if is_tally or (is_inert and use != "read"):
            self.holdings.append(Holding(holder, access, (value,), None, is_tally))
        if is_tally or (key, "variable") in seen:
            return
        seen.add((key, "variable"))
        if not is_inert:
            self._open_outside(holder, access, lambda _: (value,))
        elif is_code(value):
            self._enter(value, lambda: self._take(self.names.follow(value)))


def _read_own(access: Access, holder: Any, _: Any) -> Sequence[Any]:
    return access.read(holder)


def _holds_only_constants(value: Any) -> bool:
    inside = leaves(vars(value) if type(value) is types.SimpleNamespace else value)
    return all(trust.is_frozen(x) or isinstance(x, type) for x in inside)
