"""What takes the place of an opaque object: it ends the trace if it is used, and then obeys."""

import functools
import types
from collections.abc import Callable
from typing import Any

from matmill.frontends.numpy.stand_ins import Cell, StandIn, attached, call_directly, current_tracer

_OWN = frozenset(
    "__class__ __new__ __init__ __del__ __getattribute__ __getattr__ __init_subclass__ "
    "__subclasshook__ __class_getitem__ __get__ __set__ __delete__ __set_name__".split()
)


def is_tripwire(function: Any) -> bool:
    return type(function) is types.FunctionType and function.__globals__ is globals()


def tripwire(cell: Cell, reason: str) -> Any:
    def trip() -> None:
        if (tracer := current_tracer()) is cell.tracer:
            tracer.give_up(reason)

    if cell.kind is types.FunctionType:  # It may have to become a method.

        @functools.wraps(cell.value)
        def function(*arguments: Any, **options: Any) -> Any:
            trip()
            return call_directly(cell.value, arguments, options)

        return function

    def forwarding(method: Callable[..., Any]) -> Callable[..., Any]:
        def forward(self: Any, /, *arguments: Any, **options: Any) -> Any:
            trip()
            return call_directly(method, (cell.value, *arguments), options)

        return forward

    special = (name for name in dir(cell.kind) if name.startswith("__") and name not in _OWN)
    methods = {
        name: forwarding(x) for name in special if callable(x := getattr(cell.kind, name, None))
    }
    kind = type(
        cell.kind.__name__,
        (StandIn,),
        {"__slots__": (), "__getattr__": forwarding(getattr), **methods},
    )
    return attached(kind, cell)
