"""Finding all that a call can reach: its arguments, what they hold, and what its code names."""

import builtins
import dataclasses
import functools
import types
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from matmill.frontends.numpy import holders, trust
from matmill.frontends.numpy.holders import MISSING, Access
from matmill.frontends.numpy.mentions import mentions
from matmill.frontends.numpy.pattern import Opening, Pattern
from matmill.frontends.numpy.trees import leaves
from matmill.weights.packed import Packed

#: Each costs every call some 50 ns.
MOST_OBJECTS = 200_000
#: Special methods that only making, showing or saving an object calls.
_CEREMONIAL = frozenset(
    [
        "__init__",
        "__new__",
        "__post_init__",
        "__repr__",
        "__del__",
        "__getstate__",
        "__setstate__",
        "__reduce__",
        "__reduce_ex__",
        "__init_subclass__",
        "__class_getitem__",
        "__subclasshook__",
        "__annotate_func__",
    ]
)
_MAKING = ("__init__", "__new__", "__post_init__")
_WRAPPERS = {
    property: "fget fset",
    staticmethod: "__func__",
    classmethod: "__func__",
    functools.cached_property: "func",
}
_LIBRARY_FUNCTIONS = (types.BuiltinFunctionType, type(np.sum))


class Wrapping:
    """A callable that does what its `__wrapped__` does."""

    __wrapped__: Any


class _Opaque(Exception):
    pass


class Holding(NamedTuple):
    """A holder as it was found."""

    holder: Any
    access: Access
    items: Sequence[Any]
    #: Of its first item. None for variables that are only watched.
    first: int | None
    #: Whether the body may add to it, as long as it adds no array.
    is_tally: bool = False


class Reach:
    """Objects are numbered as `Pattern` does. The walk ends at the first that hides its state."""

    def __init__(
        self,
        function: Any,
        arguments: tuple[Any, ...],
        options: dict[str, Any],
        free_integers: bool,
    ) -> None:
        """Integers among attributes are taken as fixed, unless `free_integers`."""
        self.attributes: set[str] = set()
        self.catches = self._compares_identity = False
        #: Why the call cannot be traced, if so.
        self.obstacle: str | None = None
        self._arity, self._free_integers = len(arguments), free_integers
        known = None
        while not self.obstacle and known != (
            known := (len(self.attributes), self._compares_identity)
        ):
            try:  # Code that is found names more attributes, which may hold more code.
                self._walk(function, arguments, options)
            except _Opaque as error:
                self.obstacle = str(error)
            except RecursionError:
                self.obstacle = "its arguments are nested too deeply"

    def pattern(self) -> Pattern:
        distinct = [
            x
            for x in self.leaves
            if self._compares_identity and not trust.is_scalar(self.objects[x])
        ]
        return Pattern(
            self.objects,
            self._arity,
            self._openings,
            self._fixed,
            self.repeats,
            distinct,
            self.foreign,
        )

    def _walk(self, function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.objects = [options, *arguments]
        self.holdings: list[Holding] = []
        #: The places of arrays and numbers, and of those among them that are other libraries'.
        self.leaves: list[int] = []
        self.foreign: list[int] = []
        #: For each place of an object that was met before, where that was.
        self.repeats: dict[int, int] = {}
        self.places: dict[int, int] = {}
        self._openings: list[Opening] = []
        self._fixed: list[int] = []
        self._seen: set[Any] = set()
        for place in range(not options, len(self.objects)):
            self._visit(place, free_integers=True)
        self._visit_frozen(function)
        if revealing := self.attributes & trust.REVEALING:
            raise _Opaque(f"it uses {min(revealing)}")
        for kind in {type(self.objects[place]) for place in self.foreign}:
            own = {
                x
                for x in self.attributes
                if hasattr(kind, x) and not (hasattr(np.ndarray, x) or x in vars(np))
            }
            if own := own | (self.attributes & {"dim=", "keepdim="}):
                raise _Opaque(f"it may use {min(own)} of a {kind.__name__}")

    # Objects that are read again in every call

    def _visit(self, place: int, free_integers: bool) -> None:
        value = self.objects[place]
        kind, is_foreign = type(value), trust.is_foreign_array(value)
        is_array = kind is np.ndarray or kind is Packed or is_foreign
        if trust.is_scalar(value):
            (self._fixed if kind is int and not free_integers else self.leaves).append(place)
        elif trust.is_constant(value):
            self._fixed += [place] * (value is not None)
        elif _is_code(value):
            self._fixed.append(place)
            self._visit_code(value)
        elif (self._compares_identity or not is_array) and self.places.setdefault(
            id(value), place
        ) != place:
            self.repeats[place] = self.places[id(value)]
        elif is_array:
            self.leaves.append(place)
            self.foreign += [place] * is_foreign
        else:
            self._visit_holder(place, free_integers)

    def _visit_holder(self, place: int, free_integers: bool) -> None:
        value = self.objects[place]
        kind = type(value)
        if kind not in holders.CONTAINERS:
            if trust.hides_state(kind):
                raise _Opaque(f"it may use a {kind.__name__}, whose state is hidden")
            self._visit_class(kind)
            self._visit_frozen(
                getattr(value, "default_factory", None) if isinstance(value, dict) else None
            )
        # Code that we do not read may use any attribute.
        reads_all = any(
            trust.is_library(base.__module__) and base.__dictoffset__
            for base in kind.__mro__
            if base.__module__ not in ("abc", "typing")
        )
        for access in holders.accesses(value):
            items = access.read(value)
            first = self._open(place, Holding(value, access, items, len(self.objects)))
            keys = {"items": 0, "keys": len(items)}.get(access.holds, len(items) // 2)
            for number, key in enumerate(items[:keys], first):
                if not (trust.is_frozen(key) or isinstance(key, type)):
                    raise _Opaque(f"a {kind.__name__} has a {type(key).__name__} as a key")
                self._fixed.append(number)
            free = (
                self._free_integers
                or (free_integers and access is holders.CONTAINERS.get(kind))
                or (free_integers and isinstance(value, tuple))
            )
            for number in range(keys, len(items)):
                if (
                    access.holds != "attributes"
                    or reads_all
                    or self._is_named(items[number - keys])
                ):
                    self._visit(first + number, free)
                elif dataclasses.is_dataclass(kind) and trust.is_frozen(items[number]):
                    self._visit(first + number, free)  # It is compared and shown with the others.

    def _is_named(self, attribute: str) -> bool:
        return attribute in self.attributes or not self.attributes.isdisjoint(trust.REFLECTING)

    def _open(self, place: int, holding: Holding, read: Any = None) -> int:
        first = len(self.objects)
        if first + len(holding.items) > MOST_OBJECTS:
            raise _Opaque(f"its arguments hold more than {MOST_OBJECTS} objects")
        self.holdings.append(holding)
        self._openings.append(
            Opening(
                place, type(self.objects[place]), read or holding.access.read, len(holding.items)
            )
        )
        self.objects += holding.items
        return first

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base in self._seen or trust.is_library(base.__module__):
                continue
            self._seen.add(base)
            special = [name for name in vars(base) if name.startswith("__") and name.endswith("__")]
            for name in special:
                if name not in _CEREMONIAL and _is_code(member := vars(base)[name]):
                    self._visit_code(member)
            if names := [
                x for x in vars(base) if x not in special and x != "_abc_impl" and self._is_named(x)
            ]:
                names = [x for x in names if type(vars(base)[x]).__module__ != "collections"]
                access = holders.in_class(names)
                holding = Holding(base, access, access.read(base), len(self.objects))
                first = self._open(0, holding, functools.partial(_read_own, access, base))
                for place in range(first, first + len(names)):
                    self._visit(place, self._free_integers)

    # Objects that are looked up only now

    def _visit_frozen(self, value: Any, variable: tuple[Any, Access] | None = None) -> None:
        if trust.is_frozen(value):
            return
        if _is_code(value):
            self._visit_code(value)
            return
        holder, access = variable or ([value], holders.CONTAINERS[list])
        place = self._open(
            0, Holding(holder, access, (value,), len(self.objects)), lambda _: (value,)
        )
        self._visit(place, self._free_integers)

    def _visit_variable(self, key: Any, holder: Any, access: Access, use: str) -> None:
        """`use` is a field of `Mentions`."""
        if (key, use) not in self._seen:
            self._seen.add((key, use))
            (value,) = access.read(holder)
            if use == "tallied" and _holds_only_constants(value):
                self.holdings.append(Holding(holder, access, (value,), None, is_tally=True))
            elif use == "assigned" and (trust.is_frozen(value) or _is_code(value)):
                self.holdings.append(Holding(holder, access, (value,), None))
            elif key not in self._seen:
                self._seen.add(key)
                self._visit_frozen(value, (holder, access))

    def _visit_code(self, value: Any) -> None:
        if (id(value), "code") in self._seen:
            return
        self._seen.add((id(value), "code"))
        if type(value) in _WRAPPERS:
            for name in _WRAPPERS[type(value)].split():
                self._visit_frozen(getattr(value, name))
        elif isinstance(value, Wrapping):
            self._visit_frozen(value.__wrapped__)
        elif isinstance(value, types.ModuleType):
            self._visit_module(value)
        elif trust.is_library(module := _module_of(value)) and not _wraps_own_code(value):
            self._use_name(value.__name__, value.__name__)
        elif (
            trust.is_standard(module)
            or type(value) in _LIBRARY_FUNCTIONS
            or (
                isinstance(value, type)
                and trust.hides_state(value)
                and not issubclass(value, Exception)
            )
        ):
            raise _Opaque(f"it may call {module}.{value.__name__}")
        elif isinstance(value, type):
            self._visit_class(value)
            for name in _MAKING:
                if type(method := getattr(value, name, None)) is types.FunctionType:
                    self._visit_code(method)
        else:
            self._visit_function(value)

    def _use_name(self, name: str, shown: str) -> None:
        if name in trust.IMPURE:
            raise _Opaque(f"it may use {shown}")
        if name in trust.REFLECTING:
            self.attributes.add(name)

    def _visit_module(self, module: types.ModuleType) -> None:
        name, namespace = module.__name__, vars(module)
        if name.startswith("numpy.random") or (
            "__getattr__" in namespace and not trust.is_library(name)
        ):
            raise _Opaque(f"it may use {name}")
        for attribute in sorted(self.attributes):
            if not trust.is_library(name):
                if attribute in namespace and not attribute.startswith("__"):
                    self._visit_variable(
                        (id(namespace), attribute),
                        namespace,
                        holders.in_mapping([attribute]),
                        "read",
                    )
            elif attribute in namespace or (name, attribute) == ("numpy", "random"):
                self._use_name(attribute, f"{name}.{attribute}")

    def _visit_function(self, function: types.FunctionType) -> None:
        code, namespace = function.__code__, function.__globals__
        if (
            code.co_filename == "<string>"
            and code.co_name.startswith("__")
            and code.co_name not in ("__init__", "__call__")
        ):
            return  # A method that `dataclass` or `namedtuple` has written.
        named = mentions(code)
        self.attributes |= named.attributes
        self.catches |= named.catches
        self._compares_identity |= named.compares_identity
        for module in named.imports:
            if not trust.is_library(module):
                raise _Opaque(f"it imports {module}")
            self._visit_code(__import__(module))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for use in ("read", "assigned", "tallied"):
            for name in sorted(getattr(named, use)):
                if name in cells:
                    self._visit_variable(id(cells[name]), cells[name], holders.CELL, use)
                elif name in namespace or use == "assigned":
                    self._visit_variable(
                        (id(namespace), name), namespace, holders.in_mapping([name]), use
                    )
                elif name in vars(builtins):
                    self._use_name(name, name)
        for name in ("__defaults__", "__kwdefaults__"):
            self._visit_frozen(getattr(function, name), (function, holders.in_slots([name])))
        for name in self.attributes.intersection(vars(function)):
            self._visit_variable(
                (id(function), name), vars(function), holders.in_mapping([name]), "read"
            )


def _is_code(value: Any) -> bool:
    kind = type(value)
    if kind is types.BuiltinFunctionType:  # It may be a method, of something with a state.
        return value.__self__ is None or isinstance(
            value.__self__, types.ModuleType | type | np.ufunc
        )
    return kind in _WRAPPERS or issubclass(
        kind, (types.FunctionType, type, types.ModuleType, Wrapping, *_LIBRARY_FUNCTIONS)
    )


def _module_of(value: Any) -> str | None:
    """A function's own `__module__` may have been copied from another."""
    if type(value) is types.FunctionType:
        return value.__globals__.get("__name__")
    module: str | None = value.__module__ or type(value.__self__).__module__
    return module


def _wraps_own_code(value: Any) -> bool:
    wrapped = getattr(value, "__wrapped__", None) if type(value) is types.FunctionType else None
    return wrapped is not None and not trust.is_library(getattr(wrapped, "__module__", None))


def _read_own(access: Access, holder: Any, _: Any) -> Sequence[Any]:
    return access.read(holder)


def _holds_only_constants(value: Any) -> bool:
    inside: Iterable[Any] = leaves(vars(value) if type(value) is types.SimpleNamespace else value)
    return value is not MISSING and all(trust.is_frozen(x) or isinstance(x, type) for x in inside)
