"""Copies of the captured state, with tracers in place of arrays. A traced body runs on these.

The caller's objects are only read. What the body does to the copies is done to them at its end.
"""

import enum
import functools
import sys
import types
from abc import ABCMeta
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from matmill.frontends.numpy import containers, trust
from matmill.frontends.numpy.captured import Captured, Holding
from matmill.frontends.numpy.containers import MISSING, Access, Items, are_identical
from matmill.frontends.numpy.guards import Global
from matmill.frontends.numpy.interception import replacement_for
from matmill.frontends.numpy.naming import DESCRIPTORS, Opaque, Wrapping
from matmill.frontends.numpy.redirects import redirected

#: The attribute by which the copy of a class knows its original.
_ORIGINAL = "__matmill_original__"


def needing_copies(captured: Captured, redirecting: Iterable[Any]) -> dict[int, Any]:
    """The code that leads to a live or assigned variable or to a redirected call, by address."""
    assigned = _assigned(captured)
    users: defaultdict[int, list[Any]] = defaultdict(list)
    pending: list[Any] = []
    for user, variable, _, is_followed in captured.uses:
        key: Hashable = variable.key
        if key in captured.variables or key in assigned:
            pending.append(user)
        elif is_followed:
            users[id(variable.read())].append(user)
    for kind in captured.names.classes.values():
        for base in kind.__bases__:
            users[id(base)].append(kind)
        if "__del__" in vars(kind):
            pending.append(kind)
    found: dict[int, Any] = {}
    for others, are_needed in ((pending, True), (list(redirecting), False)):
        while others:
            if isinstance(user := others.pop(), enum.EnumType):
                if are_needed:
                    raise Opaque(f"the methods of {user.__name__} use something that can change")
            elif id(user) not in found:
                found[id(user)] = user
                others += users[id(user)]
    if captured.names.sets_attributes:
        others = [use.user for use in captured.uses if use.is_followed]
        others += captured.names.classes.values()
        found |= {id(x): x for x in others if not isinstance(x, enum.EnumType)}
    return found


def _assigned(captured: Captured) -> set[Hashable]:
    return {use.variable.key for use in captured.uses if use.is_assigned}


def function_like(function: Any, namespace: dict[str, Any], closure: Any) -> Any:
    """Copy a function with other globals and cells. It shares its defaults and attributes."""
    new = types.FunctionType(function.__code__, namespace, function.__name__, None, closure)
    for name in ("__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__"):
        setattr(new, name, getattr(function, name))
    vars(new).update(vars(function))
    return new


def module_like(namespace: dict[str, Any]) -> types.ModuleType:
    module = types.ModuleType("")
    vars(module).clear()
    vars(module).update({"super": _super, **namespace})
    return module


def subclass_of(kind: type, bases: list[type], copied_instances: set[int]) -> type:
    """The copy of a class, made without running any of its code. `bases` are those of its bases.

    It lies just before its original in every order of resolution, so `isinstance` and `super` work.
    """
    members: dict[str, Any] = {"__slots__": (), _ORIGINAL: kind, "__qualname__": kind.__qualname__}
    members |= {"__module__": kind.__module__, "__doc__": kind.__doc__}
    if finalize := vars(kind).get("__del__"):
        members["__del__"] = lambda self: id(self) in copied_instances or finalize(self)
    hush = type("Hush", (), {"__slots__": (), "__init_subclass__": lambda cls: None})
    make: Any = ABCMeta.__new__ if isinstance(kind, ABCMeta) else type.__new__
    try:
        new: type = make(type(kind), kind.__name__, (hush, kind, *bases), members)
    except TypeError:
        raise Opaque(f"the class {kind.__name__} cannot be copied") from None
    return new


def original_of(kind: type) -> type:
    original: type = vars(kind).get(_ORIGINAL, kind)
    return original


def _super(*given: Any) -> Any:
    """In `super(Layer, self)`, the name is that of the copy, which the original would follow."""
    if not given:
        frame = sys._getframe(1)
        given = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
    return super(original_of(given[0]), *given[1:])


class Watched(NamedTuple):
    """A copy that the body can change, and what it held at first."""

    original: Any
    copy: Any
    access: Access
    items: Items

    @property
    def has_changed(self) -> bool:
        return not are_identical(self.access.read(self.copy), self.items)


class Copies:
    def __init__(self, captured: Captured, tracers: dict[int, Any]) -> None:
        """`tracers` are for the arrays, numbers and opaque objects, by their places."""
        self._captured, self._tracers = captured, tracers
        functions = {id(x): x for x, *_ in captured.uses if type(x) is types.FunctionType}
        assigned = _assigned(captured)
        self._redirected = {
            x: redirected(y, replacement_for, assigned) for x, y in functions.items()
        }
        changed = (x for x in functions.values() if self._redirected[id(x)] is not x.__code__)
        self._code = needing_copies(captured, changed)
        self._named = {use.variable.key for use in captured.uses}
        self._holdings: dict[int, list[Holding]] = {}
        for holding in captured.holdings:
            self._holdings.setdefault(id(holding.container), []).append(holding)
        #: By the address of the original.
        self._copies: dict[int, Any] = {}
        self._modules: dict[int, types.ModuleType] = {}
        self._instances: set[int] = set()
        #: By the address of a copy or a tracer.
        self.originals = {id(x): captured.objects[place] for place, x in tracers.items()}
        self._unwatched: list[tuple[Any, Any, Access]] = []
        for container, access, places in captured.holdings:
            if access.change:
                access.change(copy := self.of(container), (), [*map(self.at, places)])
                self._unwatched.append((container, copy, access))
            else:
                self.of(container)
        for code in self._code.values():
            self.of(code)
        for use in captured.uses:
            if id(use.user) in self._code and use.is_followed:
                self._bind(use.user, use.variable)
        self.watched = [Watched(*x, x[2].read(x[1])) for x in self._unwatched]

    def at(self, place: int) -> Any:
        """What the body sees there."""
        place = self._captured.repeats.get(place, place)
        is_traced = place in self._tracers
        return self._tracers[place] if is_traced else self.of(self._captured.objects[place])

    def of(self, value: Any) -> Any:
        """The copy of a value, which may still be empty, or the value if it needs no copy."""
        if id(value) not in self._copies:
            if id(value) in self._holdings:
                self._note(value, self._container_like(value))
            elif id(value) in self._code:
                self._note(value, self._code_like(value))
        return self._copies.get(id(value), value)

    def places(self) -> dict[int, int]:
        """The place of each container that the body sees, by its address."""
        return {id(self.at(place)): place for place in self._captured.places.values()}

    def knows(self, kind: type) -> bool:
        """Whether the class is one whose changes are seen, or a library's."""
        return id(kind) in self._captured.names.classes or trust.is_library(trust.module_of(kind))

    def changes(self) -> Iterator[Watched]:
        return (x for x in self.watched if x.has_changed)

    def retire(self) -> None:
        """Code that outlives the call, as a generator may, then finds the real variables."""
        for original, copy, access, _ in self.watched:
            if isinstance(copy, types.CellType) or self._modules.get(id(original)):
                assert access.change
                access.change(copy, access.read(copy), access.read(original))

    def _note(self, original: Any, copy: Any, *accesses: Access) -> Any:
        self._copies[id(original)], self.originals[id(copy)] = copy, original
        self._unwatched += [(original, copy, access) for access in accesses]
        return copy

    def _container_like(self, container: Any) -> Any:
        (_, access, places), *others = self._holdings[id(container)]
        kind = self.of(type(container))
        if not access.make:
            self._instances.add(id(new := containers.blank(container, kind)))
            return new
        items = [*map(self.at, places)]
        is_same = kind is type(container) and are_identical(items, access.read(container))
        return container if is_same and not others else access.make(kind, items)

    def _code_like(self, code: Any) -> Any:
        if isinstance(code, types.ModuleType):
            self._namespace(vars(code))
            return self._modules[id(vars(code))]
        if isinstance(code, type):
            bases = [self.of(base) for base in code.__bases__ if id(base) in self._code]
            new = subclass_of(code, bases, self._instances)
            return self._note(code, new, containers.CLASS_ATTRIBUTES)
        if isinstance(code, Wrapping):
            return self._note(code, code.inlined(), containers.ATTRIBUTES)
        if type(code) in DESCRIPTORS:
            new = type(code)(*(self._value_of(Global(code, x)) for x in DESCRIPTORS[type(code)]))
            if isinstance(new, functools.cached_property):  # noqa: TID251
                new.attrname = code.attrname
            return new
        closure = code.__closure__ and tuple(map(self._cell, code.__closure__))
        new = function_like(code, self._namespace(code.__globals__), closure)
        new.__code__ = self._redirected.get(id(code), code.__code__)
        return self._note(code, new, containers.ATTRIBUTES, containers.DEFAULTS)

    def _namespace(self, original: dict[str, Any]) -> dict[str, Any]:
        """The copy of a function's globals. It is a module's dict, in case the body names that."""
        if id(original) not in self._modules:
            module = self._modules[id(original)] = module_like(original)
            self.originals[id(vars(module))] = original
            self._unwatched.append((original, vars(module), containers.CONTAINERS[dict]))
        return vars(self._modules[id(original)])

    def _cell(self, original: types.CellType) -> Any:
        if Global(original, "cell_contents").key not in self._named:
            return original
        if id(original) not in self._copies:
            self._note(original, types.CellType(), containers.CELL)
        return self._copies[id(original)]

    def _value_of(self, variable: Global) -> Any:
        place = self._captured.variables.get(variable.key)
        return self.of(variable.read()) if place is None else self.at(place)

    def _bind(self, user: Any, variable: Global) -> None:
        """Give the copy of a variable its value."""
        container, name, owner = variable
        if type(user) in DESCRIPTORS or (value := self._value_of(variable)) is MISSING:
            return
        if owner is not None:
            type.__setattr__(self.of(owner), name, value)
        elif variable.is_slot:
            setattr(self._copies[id(container)], name, value)
        else:
            is_global = id(container) in self._modules
            vars(self._modules[id(container)] if is_global else self.of(user))[name] = value
