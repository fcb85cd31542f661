"""Finds a call's captured state: its arguments, what they hold, and what its code names."""

import dataclasses
import enum
import inspect
import types
from collections.abc import Container, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from matmill.frontends.numpy import containers, trust
from matmill.frontends.numpy.containers import MISSING, Access
from matmill.frontends.numpy.guards import Bindings, Global, Guards, Opening
from matmill.frontends.numpy.naming import Leftover, Names, Opaque, Use, Wrapping, is_code
from matmill.frontends.numpy.pytrees import Arguments, Options, leaves
from matmill.frontends.numpy.tracers import is_tracer
from matmill.weights.packed import Packed

#: Each costs every call some 50 ns.
MOST_OBJECTS = 200_000
_CALLABLES = (types.FunctionType, types.BuiltinFunctionType, types.MethodType, partial)
_RESUMABLE = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)


class Holding(NamedTuple):
    """A container as it was found."""

    container: Any
    access: Access
    #: The places of its items.
    places: range


class Changing(NamedTuple):
    """The numbers that get tracers, besides those in the arguments and floats in containers."""

    #: The keys of the variables that earlier calls have seen bound again.
    variables: Container[Hashable]
    #: Whether the integers among attributes do.
    integers: bool


class _Again(Exception):
    """A function has turned out to be opaque, so what was found through it does not count."""


class Captured:
    """All that a call can reach. Its objects are numbered as in `Guards`.

    An opaque object is an `obstacle` to tracing, unless it can be replaced by a tripwire. Then it
    matters only if the body uses it.
    """

    def __init__(
        self,
        fused: Wrapping,
        arguments: Arguments,
        options: Options,
        changing: Changing,
        strict: bool,
    ) -> None:
        self.obstacle: str | None = None
        self.fused, self._root, self._arity = fused, fused.__wrapped__, len(arguments)
        self._changing = changing
        self._opaque: dict[int, str] = {}
        self.names = Names((getattr(self._root, "__module__", None) or "").partition(".")[0])
        #: The variables that are read in each call. The others hold code or constants.
        self._live: dict[Hashable, Global] = {}
        while not self.obstacle:  # Code that is found names more attributes, which may hold more.
            known = self._progress()
            try:
                self._walk(arguments, options)
                if known == self._progress():
                    self._check_is_closed(strict)
                    break
            except _Again:
                self.names, self._live = Names(self.names.home), {}
            except Opaque as error:
                self.obstacle = self.names.located(str(error))
            except RecursionError:
                self.obstacle = "its arguments are nested too deeply"

    def guards(self) -> Guards:
        bindings = Bindings(list(self._bound.values()), [self._live[x] for x in self.variables])
        distinct = self.leaves if self.names.compares_identity else []
        places = self._openings, self._fixed, self.repeats, distinct, self.foreign
        return Guards(self.objects, self._arity, bindings, *places)

    def _progress(self) -> tuple[int, ...]:
        return *self.names.progress, len(self._live)

    def _check_is_closed(self, strict: bool) -> None:
        """The body runs on copies, so nothing that it calls may find a way to the originals.

        A strict function never gets so far: its tripwires raise.
        """
        if any(test(self._root) for test in _RESUMABLE):
            raise Opaque("it is a generator or a coroutine")
        for place, reason in self.tripwires.items():
            is_safe = strict or place in self.foreign
            if not (is_safe or trust.is_self_contained(self.objects[place])):
                raise Opaque(reason)

    def _walk(self, arguments: Arguments, options: Options) -> None:
        self.objects = [options, *arguments]
        #: By their keys, the places of the live variables.
        self.variables = {key: place for place, key in enumerate(self._live, len(self.objects))}
        self.objects += [variable.read() for variable in self._live.values()]
        self.uses: list[Use] = []
        self.holdings: list[Holding] = []
        #: The places of arrays and numbers, and of opaque objects with what is wrong with them.
        self.leaves: list[int] = []
        self.tripwires: dict[int, str] = {}
        #: Those of the tripwires that are other libraries' arrays, and those of memory maps.
        self.foreign: list[int] = []
        #: By an object's address, its first place; and by each later place, that first one.
        self.places: dict[int, int] = {}
        self.repeats: dict[int, int] = {}
        self._openings: list[Opening] = []
        self._fixed: list[int] = []
        self._bound: dict[Hashable, tuple[Global, Any]] = {}
        self._seen: set[Hashable] = set()
        self.names.followed.clear()
        self.names.classes.clear()
        for place in range(not options, 1 + self._arity):
            self._visit(place, free_integers=True)
        self._take(self.names.follow(self.fused))

    def _visit(self, place: int, free_integers: bool) -> None:
        value = self.objects[place]
        if is_tracer(value):
            raise Leftover
        kind, by_identity = type(value), self.names.compares_identity
        is_array = kind in (np.ndarray, Packed, np.memmap) or trust.is_foreign_array(value)
        if kind is np.bool_:  # There are only two, which `is` tells apart.
            self._fixed.append(place)
        elif trust.is_scalar(value) and not by_identity:
            (self._fixed if kind is int and not free_integers else self.leaves).append(place)
        elif trust.is_constant(value):
            self._fixed += [place] * (value is not None)
            self._follow_enum(value)
        elif id(value) in self._opaque:
            self._fixed += [place] * is_code(value)
            self.tripwires[place] = self._opaque[id(value)]
        elif is_code(value):
            self._fixed.append(place)
            self._enter(value, lambda: self._take(self.names.follow(value)))
        elif (by_identity or not is_array) and self.places.setdefault(id(value), place) != place:
            self.repeats[place] = self.places[id(value)]
        elif trust.is_foreign_array(value):
            self.foreign.append(place)
            self.tripwires[place] = f"it uses a {kind.__name__} outside matmill's own functions"
        elif is_array or trust.is_scalar(value):
            (self.foreign if kind is np.memmap else self.leaves).append(place)
        elif self._is_closed(kind) and trust.can_be_wired(value):
            self.tripwires[place] = f"it may use a {kind.__name__}, whose state is hidden"
        else:
            self._enter(value, partial(self._visit_container, place, free_integers))

    def _follow_enum(self, value: Any) -> None:
        if isinstance(value, enum.Enum) and not self.names.is_closed(trust.module_of(type(value))):
            self._take(self.names.follow_methods(type(value)))
            inside = leaves([x for name, x in vars(value).items() if name != "__objclass__"])
            if not all(trust.is_frozen(x) or _is_trusted_code(x) for x in inside):
                raise Opaque(f"{type(value).__name__} has a member that can change")

    def _is_closed(self, kind: type) -> bool:
        if kind in containers.CONTAINERS:
            return False
        modules = (x for x in map(trust.module_of, kind.__mro__) if not trust.is_library(x))
        return trust.hides_state(kind) or any(map(self.names.is_closed, modules))

    def _enter(self, value: Any, visit: Any) -> None:
        try:
            visit()
        except Opaque as error:
            if value is self._root or type(value) not in _CALLABLES:
                raise
            self._opaque[id(value)] = self.names.located(str(error))
            raise _Again from None

    def _visit_container(self, place: int, free_integers: bool) -> None:
        value: Any = self.objects[place]
        kind = type(value)
        if kind not in containers.CONTAINERS:
            self._take(self.names.follow_methods(kind))
        reads_all = trust.has_unread_methods(kind)
        is_plain = isinstance(value, tuple | list | dict | slice)
        free = self._changing.integers or (free_integers and is_plain)
        for access in containers.accesses(value):
            items = access.read(value)
            first = self._open(place, access, items)
            keys = {"items": 0, "keys": len(items)}.get(access.holds, len(items) // 2)
            for key in items[:keys]:
                if not (trust.is_frozen(key) or isinstance(key, type)):
                    raise Opaque(f"a {kind.__name__} has a {type(key).__name__} as a key")
            self._fixed += range(first, first + keys)
            for number in range(keys, len(items)):
                is_compared = dataclasses.is_dataclass(kind) and trust.is_frozen(items[number])
                is_read = access.holds != "attributes" or reads_all or is_compared
                if is_read or self.names.has(items[number - keys]):
                    self._visit(first + number, free)

    def _open(self, place: int, access: Access, items: Sequence[Any]) -> int:
        container, first, count = self.objects[place], len(self.objects), len(items)
        if first + count > MOST_OBJECTS:
            raise Opaque(f"its arguments hold more than {MOST_OBJECTS} objects")
        self.holdings.append(Holding(container, access, range(first, first + count)))
        self._openings.append(Opening(place, type(container), access.read, count))
        self.objects += items
        return first

    def _take(self, uses: Iterable[Use]) -> None:
        for use in uses:
            self.uses.append(use)
            variable, key = use.variable, use.variable.key
            if key in self._seen:
                continue
            self._seen.add(key)
            value = variable.read()
            if key in self.variables:
                self._visit(self.variables[key], self._has_tracers(key))
            elif use.is_followed and not self._is_fixed(key, value):
                self._live[key] = variable  # The next walk gives it a place.
            else:
                self._bound[key] = variable, value
                if use.is_followed and is_code(value):
                    self._enter(value, partial(self._take, self.names.follow(value)))
                elif use.is_followed:
                    self._follow_enum(value)

    def _has_tracers(self, key: Hashable) -> bool:
        return key in self._changing.variables or self._changing.integers

    def _is_fixed(self, key: Hashable, value: Any) -> bool:
        """Whether the trace may be tied to the variable's present value."""
        if is_tracer(value):
            raise Leftover
        if is_code(value):
            return id(value) not in self._opaque
        is_free = key in self._changing.variables or self.names.compares_identity
        if is_free and (trust.is_scalar(value) or type(value) is tuple):
            return False
        return value is MISSING or trust.is_frozen(value)


def _is_trusted_code(value: Any) -> bool:
    return is_code(value) and hasattr(value, "__module__") and trust.is_library(value.__module__)
