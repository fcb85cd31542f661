"""The objects that hold others, and how to read and replace what they hold."""

import functools
import types
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

#: What is read from a variable or a slot that has no value.
MISSING: Any = object()


class Access(NamedTuple):
    read: Callable[[Any], Sequence[Any]]
    #: Gives the holder those items. If it is immutable, this returns another that has them.
    write: Callable[[Any, Sequence[Any]], Any]
    #: What the items are: "items" or "variables"; "attributes" or "entries", as all keys and then
    #: all values; or only "keys".
    holds: str = "items"
    mutable: bool = True


def _entries(mapping: dict[Any, Any]) -> Sequence[Any]:
    return (*mapping, *mapping.values())


def _write_entries(mapping: dict[Any, Any], items: Sequence[Any]) -> None:
    keys, values = items[: len(items) // 2], items[len(items) // 2 :]
    same_keys = are_identical(list(mapping), keys)
    if not same_keys:
        mapping.clear()
    store = dict.__setitem__ if same_keys else type(mapping).__setitem__
    for key, value in zip(keys, values, strict=True):
        store(mapping, key, value)


def _refill(holder: Any, items: Sequence[Any]) -> None:
    if isinstance(holder, list):
        list.__setitem__(holder, slice(None), items)
    elif isinstance(holder, deque) and len(holder) == len(items):
        for index, item in enumerate(items):  # The body may be going through it.
            deque.__setitem__(holder, index, item)
    else:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(items)


def _fields(*names: str, make: Callable[..., Any]) -> Access:
    return Access(
        lambda x: [getattr(x, name) for name in names], lambda _, items: make(*items), mutable=False
    )


_ATTRIBUTES = Access(
    lambda x: (*(own := x.__dict__), *own.values()),
    lambda x, items: _write_entries(x.__dict__, items),
    "attributes",
)

#: By a type or one of its bases.
CONTAINERS: dict[type, Access] = {
    tuple: Access(tuple, lambda old, items: tuple.__new__(type(old), items), mutable=False),
    list: Access(tuple, _refill),
    deque: Access(tuple, _refill),
    set: Access(tuple, _refill, "keys"),
    dict: Access(_entries, _write_entries, "entries"),
    slice: _fields("start", "stop", "step", make=slice),
    types.MethodType: _fields("__func__", "__self__", make=types.MethodType),
    functools.partial: _fields(
        "func",
        "args",
        "keywords",
        make=lambda function, given, named: functools.partial(function, *given, **named),
    ),
}


def variables(
    names: Sequence[str], get: Callable[[Any, str], Any], put: Callable[[Any, str, Any], None]
) -> Access:
    """For some names in a namespace. `get` gives `MISSING` for one without a value."""

    def write(holder: Any, items: Sequence[Any]) -> None:
        for name, item in zip(names, items, strict=True):
            if item is not MISSING and get(holder, name) is not item:
                put(holder, name, item)

    return Access(lambda holder: [get(holder, name) for name in names], write, "variables")


def in_mapping(names: Sequence[str]) -> Access:
    return variables(names, lambda mapping, name: mapping.get(name, MISSING), dict.__setitem__)


def in_class(names: Sequence[str]) -> Access:
    return variables(names, lambda owner, name: owner.__dict__.get(name, MISSING), type.__setattr__)


def in_slots(names: Sequence[str]) -> Access:
    def get(holder: Any, name: str) -> Any:
        try:
            return object.__getattribute__(holder, name)
        except AttributeError:
            return MISSING

    return variables(names, get, object.__setattr__)


def slot_names(kind: type) -> list[str]:
    declaring = (base for base in kind.__mro__ if "__slots__" in vars(base))
    return [
        name
        for base in declaring
        for name, x in vars(base).items()
        if type(x) is types.MemberDescriptorType
    ]


def _contents(cell: types.CellType, name: str) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


CELL = variables(["cell_contents"], _contents, setattr)


def accesses(value: Any) -> Iterator[Access]:
    """The ways in which an object holds others. There may be none."""
    kind = type(value)
    container = next((CONTAINERS[base] for base in kind.__mro__ if base in CONTAINERS), None)
    if container:
        yield container
    if kind not in CONTAINERS and not issubclass(
        kind, type | types.ModuleType | types.FunctionType
    ):
        if kind.__dictoffset__:
            yield _ATTRIBUTES
        if names := slot_names(kind):
            yield in_slots(names)


def are_identical(items: Sequence[Any], others: Sequence[Any]) -> bool:
    return len(items) == len(others) and all(a is b for a, b in zip(items, others, strict=True))
