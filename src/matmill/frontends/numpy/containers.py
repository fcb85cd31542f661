"""The objects that hold others: how to read them, to make one like them, and to change them."""

import functools
import operator
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

#: What is read from a variable or a slot that has no value.
MISSING: Any = object()
#: The bases that are written in C, and whose state can be read. A subclass comes before its base.
PLAIN_BASES = (OrderedDict, defaultdict, dict, list, set, deque, tuple, SimpleNamespace, object)

Items = Sequence[Any]


class Access(NamedTuple):
    """How to read and change one kind of container, past any method that a subclass overrides."""

    read: Callable[[Any], Items]
    #: What the items are: "items"; "attributes" or "entries", as all keys and then all values; or
    #: only "keys".
    holds: str = "items"
    #: change(container, old, new) makes only those changes that lead from the old items to the new,
    #: so that what another thread has done meanwhile stays.
    change: Callable[[Any, Items, Items], None] | None = None
    #: For a container that cannot change: make(its type, items).
    make: Callable[[type, Items], Any] | None = None


def are_identical(items: Items, others: Items) -> bool:
    return len(items) == len(others) and all(map(operator.is_, items, others))


def _entries(mapping: dict[Any, Any]) -> Items:
    """Read keys and values from a copy, which no other thread can change in between."""
    own = mapping.copy() if type(mapping) is dict else dict(_base_of(mapping).items(mapping))
    return (*own, *own.values())


def _base_of(mapping: dict[Any, Any]) -> Any:
    return OrderedDict if isinstance(mapping, OrderedDict) else dict


def _as_dict(items: Items) -> dict[Any, Any]:
    return dict(zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True))


def _change_entries(mapping: dict[Any, Any], old: Items, new: Items) -> None:
    base, before, after = _base_of(mapping), _as_dict(old), _as_dict(new)
    staying = [key for key in before if key in after]
    moved = list(after)[_common_start(staying, list(after), operator.eq) :]
    for key in (*before.keys() - after.keys(), *filter(before.__contains__, moved)):
        if base.__contains__(mapping, key):
            base.__delitem__(mapping, key)
            del before[key]
    for key, value in after.items():
        if before.get(key, MISSING) is not value:
            base.__setitem__(mapping, key, value)


def _common_start(a: Items, b: Items, are_alike: Callable[[Any, Any], bool] = operator.is_) -> int:
    differing = (i for i, pair in enumerate(zip(a, b, strict=False)) if not are_alike(*pair))
    return next(differing, min(len(a), len(b)))


def _change_list(container: list[Any], old: Items, new: Items) -> None:
    start = _common_start(old, new)
    end = _common_start(old[start:][::-1], new[start:][::-1])
    if start == len(old):
        list.extend(container, new[start:])
    else:
        list.__setitem__(container, slice(start, len(old) - end), new[start : len(new) - end])


def _change_deque(container: deque[Any], old: Items, new: Items) -> None:
    if not are_identical(old, new[: len(old)]):
        later = list(deque.__iter__(container))[len(old) :]
        deque.clear(container)
        old, new = (), [*new, *later]
    deque.extend(container, new[len(old) :])


def _change_set(container: set[Any], old: Items, new: Items) -> None:
    set.difference_update(container, set(old).difference(new))
    set.update(container, set(new).difference(old))


def _fields(*names: str, make: Callable[..., Any]) -> Access:
    return Access(operator.attrgetter(*names), make=lambda kind, items: make(*items))


_DICT = Access(_entries, "entries", _change_entries)
#: By a type or one of its bases.
CONTAINERS: dict[type, Access] = {
    tuple: Access(lambda x: x if type(x) is tuple else (*tuple.__iter__(x),), make=tuple.__new__),
    list: Access(list.copy, change=_change_list),
    deque: Access(lambda x: (*deque.__iter__(x),), change=_change_deque),
    set: Access(lambda x: (*set.__iter__(x),), "keys", _change_set),
    dict: _DICT,
    slice: _fields("start", "stop", "step", make=slice),
    types.MethodType: _fields("__func__", "__self__", make=types.MethodType),
    functools.partial: _fields(
        "func",
        "args",
        "keywords",
        make=lambda function, given, named: functools.partial(function, *given, **named),
    ),
}
ATTRIBUTES = Access(
    lambda x: (*(own := x.__dict__.copy()), *own.values()),
    "attributes",
    lambda x, old, new: _change_entries(x.__dict__, old, new),
)


def _change_class(owner: type, old: Items, new: Items) -> None:
    before, after = _as_dict(old), _as_dict(new)
    for name in (before.keys() - after.keys()) & vars(owner).keys():
        type.__delattr__(owner, name)
    for name, value in after.items():
        if before.get(name, MISSING) is not value:
            type.__setattr__(owner, name, value)


CLASS_ATTRIBUTES = ATTRIBUTES._replace(change=_change_class)


def in_slots(*names: str) -> Access:
    def get(container: Any, name: str) -> Any:
        try:
            return object.__getattribute__(container, name)
        except (AttributeError, ValueError):  # The latter is for an empty cell.
            return MISSING

    def change(container: Any, old: Items, new: Items) -> None:
        for name, before, after in zip(names, old or [MISSING] * len(new), new, strict=True):
            if after is not before and after is MISSING:
                object.__delattr__(container, name)
            elif after is not before:
                object.__setattr__(container, name, after)

    return Access(lambda container: [get(container, name) for name in names], change=change)


CELL = in_slots("cell_contents")
DEFAULTS = in_slots("__defaults__", "__kwdefaults__")
_FACTORY = in_slots("default_factory")


def _slot_names(kind: type) -> list[str]:
    declaring = (base for base in kind.__mro__ if "__slots__" in vars(base))
    members = (member for base in declaring for member in vars(base).items())
    return [name for name, x in members if type(x) is types.MemberDescriptorType]


def accesses(value: Any) -> Iterator[Access]:
    """The ways in which an object holds others. There may be none."""
    kind = type(value)
    container = next((CONTAINERS[base] for base in kind.__mro__ if base in CONTAINERS), None)
    if container:
        yield container
    is_code = issubclass(kind, type | types.ModuleType | types.FunctionType)
    if kind not in CONTAINERS and not is_code:
        if kind.__dictoffset__:
            yield ATTRIBUTES
        if names := _slot_names(kind):
            yield in_slots(*names)
        if issubclass(kind, defaultdict):
            yield _FACTORY


def blank(model: Any, kind: type) -> Any:
    """An instance of `kind` that holds nothing, made without running any of its class's code."""
    base: Any = next(base for base in PLAIN_BASES if issubclass(kind, base))
    new = base.__new__(kind)
    if base is deque:
        deque.__init__(new, (), model.maxlen)
    return new
