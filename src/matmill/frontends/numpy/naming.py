"""Following code: from a function, class or module to the variables that it can read."""

import builtins
import functools
import types
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from matmill.frontends.numpy import holders, trust
from matmill.frontends.numpy.holders import Access
from matmill.frontends.numpy.mentions import Use, mentions
from matmill.frontends.numpy.tripwires import is_tripwire

_MAKING = ("__init__", "__new__", "__post_init__")
#: Special methods that only making, showing or saving an object calls.
_CEREMONIAL = frozenset(
    "__init__ __new__ __post_init__ __repr__ __del__ __getstate__ __setstate__ __reduce__ "
    "__reduce_ex__ __init_subclass__ __class_getitem__ __subclasshook__ __annotate_func__".split()
)
_DESCRIPTORS = {
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    functools.cached_property: ("func",),  # noqa: TID251
}
_COMPILED = (types.BuiltinFunctionType, type(np.sum))


class Opaque(Exception):
    """Nobody can tell what an object would do in another call."""


class Leftover(Exception):
    """A stand-in has been found that a body still holds after it has given up tracing."""


class Wrapping:
    """A callable that does what its `__wrapped__` does."""

    __wrapped__: Any


class OuterName(NamedTuple):
    """It is looked up only when the function is traced."""

    key: Hashable
    holder: Any
    access: Access
    use: Use = "read"

    @classmethod
    def of(cls, namespace: dict[str, Any], name: str, use: Use = "read") -> "OuterName":
        return cls((id(namespace), name), namespace, holders.in_mapping([name]), use)


class ClassAttributes(NamedTuple):
    """They are read in every call, like those of an instance."""

    owner: type
    names: list[str]


def is_code(value: Any) -> bool:
    kind = type(value)
    if kind is types.BuiltinFunctionType:  # It may be a method, of something with a state.
        return value.__self__ is None or isinstance(
            value.__self__, types.ModuleType | type | np.ufunc
        )
    return kind in _DESCRIPTORS or issubclass(
        kind, (types.FunctionType, type, types.ModuleType, Wrapping, *_COMPILED)
    )


class Names:
    """What all the code that has been followed mentions."""

    def __init__(self, home: str) -> None:
        """Installed packages other than `home` are not followed."""
        self.home = home
        self.attributes: set[str] = set()
        self.catches = self.compares_identity = False
        self.followed: set[Hashable] = set()

    def has(self, attribute: str) -> bool:
        return attribute in self.attributes or not self.attributes.isdisjoint(trust.REFLECTING)

    def is_closed(self, module: str | None) -> bool:
        return trust.is_installed(module) and (module or "").partition(".")[0] != self.home

    def follow(self, value: Any) -> Iterator[OuterName | ClassAttributes]:
        if value is None or id(value) in self.followed:
            return
        self.followed.add(id(value))
        if is_tripwire(value):
            raise Leftover
        if not is_code(value):
            raise Opaque(f"it may call a {type(value).__name__}")
        if type(value) in _DESCRIPTORS:
            for name in _DESCRIPTORS[type(value)]:
                yield from self.follow(getattr(value, name))
        elif isinstance(value, Wrapping):
            for name in ("__wrapped__", *self.attributes.intersection(vars(value))):
                yield OuterName.of(vars(value), name)
        elif isinstance(value, types.ModuleType):
            yield from self._follow_module(value)
        elif trust.is_library(module := trust.module_of(value)) and not _wraps_own_code(value):
            self._use(value.__name__, value.__name__)
        elif isinstance(value, type) and issubclass(value, BaseException):
            return
        elif self.is_closed(module) or type(value) in _COMPILED:
            raise Opaque(f"it may call {module}.{value.__name__}")
        elif isinstance(value, type):
            yield from self.follow_methods(value)
            for method in (getattr(value, name, None) for name in _MAKING):
                yield from self.follow(method if type(method) is types.FunctionType else None)
        else:
            yield from self._follow_function(value)

    def follow_methods(self, kind: type) -> Iterator[OuterName | ClassAttributes]:
        """All that an instance can use."""
        if trust.hides_state(kind):
            raise Opaque(f"it may use a {kind.__name__}, whose state is hidden")
        for base in kind.__mro__:
            if (base, "methods") in self.followed or trust.is_library(trust.module_of(base)):
                continue
            if self.is_closed(trust.module_of(base)):
                raise Opaque(f"it may use a {kind.__name__}")
            self.followed.add((base, "methods"))
            names = []
            for name, member in vars(base).items():
                if name.startswith("__") and name.endswith("__"):
                    yield from self.follow(
                        member if is_code(member) and name not in _CEREMONIAL else None
                    )
                elif self.has(name) and not trust.is_bookkeeping(member):
                    names.append(name)
            if names:
                yield ClassAttributes(base, names)

    def _follow_module(self, module: types.ModuleType) -> Iterator[OuterName]:
        name, namespace = module.__name__, vars(module)
        if trust.is_library(name):
            for attribute in sorted(self.attributes.intersection([*namespace, *dir(module)])):
                self._use(attribute, f"{name}.{attribute}")
            return
        is_closed = self.is_closed(name)
        for attribute in sorted(self.attributes):
            if attribute not in namespace:
                if "__getattr__" in namespace and attribute in dir(module):
                    raise Opaque(f"it may use {name}.{attribute}")
            elif not is_closed or isinstance(namespace[attribute], types.ModuleType):
                yield OuterName.of(namespace, attribute)
            elif not trust.is_frozen(namespace[attribute]) and not _is_exception(
                namespace[attribute]
            ):
                raise Opaque(f"it may use {name}.{attribute}")
        if not self.attributes.isdisjoint(trust.REFLECTING):
            raise Opaque(f"it may use anything in {name}")

    def _follow_function(
        self, function: types.FunctionType
    ) -> Iterator[OuterName | ClassAttributes]:
        code, namespace = function.__code__, function.__globals__
        if _is_generated(code):
            return
        named = mentions(code)
        if revealing := named.attributes & trust.REVEALING:
            raise Opaque(f"it uses {min(revealing)}")
        self.attributes |= named.attributes
        self.catches |= named.catches
        self.compares_identity |= named.compares_identity
        for module in named.imports:
            if not trust.is_library(module):
                raise Opaque(f"it imports {module}")
            yield from self.follow(__import__(module))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for name, is_global, use in named.variables:
            if not is_global:
                yield from (
                    [OuterName(id(cells[name]), cells[name], holders.CELL, use)]
                    if name in cells
                    else []
                )
            elif name in namespace or use == "assigned":
                yield OuterName.of(namespace, name, use)
            elif name in vars(builtins):
                self._use(name, name)
        for name in ("__defaults__", "__kwdefaults__"):
            yield OuterName((id(function), name), function, holders.in_slots([name]))
        for name in self.attributes.intersection(vars(function)):
            yield OuterName.of(vars(function), name)

    def _use(self, name: str, shown: str) -> None:
        if name in trust.IMPURE:
            raise Opaque(f"it may use {shown}")
        if name in trust.REFLECTING:
            self.attributes.add(name)


def _wraps_own_code(value: Any) -> bool:
    wrapped = getattr(value, "__wrapped__", None) if type(value) is types.FunctionType else None
    return wrapped is not None and not trust.is_library(getattr(wrapped, "__module__", None))


def _is_generated(code: types.CodeType) -> bool:
    """Whether `dataclass` wrote it. Those methods use all fields, and nothing else."""
    return (
        code.co_filename == "<string>"
        and "__create_fn__" in code.co_qualname
        and code.co_name != "__init__"
    )


def _is_exception(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)
