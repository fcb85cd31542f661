"""Commits a traced call: it returns the body's result, and repeats its changes on the originals."""

import types
from typing import Any

from matmill.frontends.numpy import containers, copies, trust
from matmill.frontends.numpy.containers import Access, are_identical
from matmill.frontends.numpy.copies import Copies, Watched
from matmill.frontends.numpy.tracers import is_tracer, real

_ARGUMENTS = containers.in_slots("args")


def described(change: Watched) -> str:
    original = change.original
    is_global = type(original) is dict and "__builtins__" in original
    if is_global or isinstance(original, types.CellType):
        return "it assigns a variable outside"
    return f"it changes a {'class' if isinstance(original, type) else type(original).__name__}"


def commit(copies: Copies, result: Any) -> Any:
    """Make the body's changes, and give its result. All tracers must have their values."""
    unwrap = _Unwrapper(copies.originals).real
    changes = [
        (original, access, [*map(unwrap, items)], [*map(unwrap, access.read(copy))])
        for original, copy, access, items in copies.changes()
    ]
    result = unwrap(result)
    for original, access, old, new in changes:
        assert access.change
        access.change(original, old, new)
    return result


def with_its_real_class(made: Any) -> Any:
    """An instance that the body has made, perhaps of the copy of a class."""
    if (kind := copies.original_of(type(made))) is type(made):
        return made
    accesses = list(containers.accesses(made))
    first = accesses[0] if accesses else None
    make = first and first.make
    new = make(kind, first.read(made)) if first and make else containers.blank(made, kind)
    for access in accesses:
        if access.change:
            access.change(new, (), access.read(made))
    return new


class _Unwrapper:
    """Maps copies and tracers to real objects, also inside the objects that the body has made."""

    def __init__(self, originals: dict[int, Any]) -> None:
        self._done = dict(originals)
        self._visited: list[Any] = []  # Kept alive, so that no address is used twice.

    def real(self, value: Any) -> Any:
        if is_tracer(value):
            return self._done[id(value)] if id(value) in self._done else real(value)
        if id(value) not in self._done:
            self._visited.append(value)
            if type(value) is types.FunctionType:
                return self._function(value)
            is_closed = trust.is_constant(value) or trust.is_scalar(value)
            self._done[id(value)] = new = value if is_closed else with_its_real_class(value)
            for access in () if is_closed else _accesses(value):
                self._done[id(value)] = new = self._refilled(new, access)
        return self._done[id(value)]

    def _refilled(self, container: Any, access: Access) -> Any:
        old = access.read(container)
        new = [*map(self.real, old)]
        if are_identical(old, new):
            return container
        if access.make:
            return access.make(type(container), new)
        assert access.change
        if access.holds != "items":  # A key and its tracer are equal, and so would stay.
            access.change(container, old, ())
            old = ()
        access.change(container, old, new)
        return container

    def _function(self, function: types.FunctionType) -> Any:
        """Give a function that the body has defined the real globals and cells."""
        if id(function.__globals__) not in self._done and not function.__closure__:
            self._done[id(function)] = function
        else:
            namespace = self._done.get(id(function.__globals__), function.__globals__)
            own = function.__closure__ or ()
            closure = tuple(self._done.get(id(cell), cell) for cell in own)
            is_same = namespace is function.__globals__ and are_identical(own, closure)
            new = function if is_same else copies.function_like(function, namespace, closure)
            self._done[id(function)] = new
            for cell in own:
                if id(cell) not in self._done:
                    self._done[id(cell)] = cell
                    self._refilled(cell, containers.CELL)
        for access in (containers.DEFAULTS, containers.ATTRIBUTES):
            self._refilled(self._done[id(function)], access)
        return self._done[id(function)]


def _accesses(value: Any) -> list[Access]:
    return [*containers.accesses(value), *[_ARGUMENTS] * isinstance(value, BaseException)]
