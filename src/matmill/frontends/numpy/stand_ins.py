"""What a function is given while it is traced: objects that report all that is asked of them."""

import copy
import math
import operator
import os
import threading
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, Protocol

import numpy as np

from matmill.arguments import Deferred
from matmill.frontends.numpy.trees import mapped
from matmill.ir.graph import Operand

#: The value of an array that the open subgraph has yet to compute.
UNKNOWN: Any = None

_BINARY = "add sub mul truediv floordiv mod pow matmul lshift rshift and or xor"
_OTHERS = "neg pos abs invert lt le gt ge eq ne getitem setitem delitem"
#: They need the value, and give something for which there is no stand-in.
_CONVERSIONS: dict[str, Callable[..., Any]] = {
    **{
        f.__name__: f
        for f in (
            bool,
            int,
            float,
            complex,
            hash,
            repr,
            str,
            format,
            dir,
            operator.index,
            operator.contains,
        )
    },
    **{
        name: lambda x, *given, name=name, **named: getattr(x, f"__{name}__")(*given, **named)
        for name in ("reduce_ex", "sizeof", "dlpack", "dlpack_device")
    },
    **{"setattr": setattr, "delattr": delattr},
}
_ROUNDINGS = (round, math.floor, math.ceil, math.trunc)
#: What the layout of an array or a `Packed` tells, and a scalar's type.
_FACTS = ("dtype", "ndim", "itemsize", "format", "side", "activations")
_SIZES = ("shape", "size", "nbytes")
_VIEWS = {name: operator.attrgetter(name) for name in ("T", "mT", "real", "imag")}
TRANSPOSED, MATRICES_TRANSPOSED = _VIEWS["T"], _VIEWS["mT"]
REAL, IMAG = _VIEWS["real"], _VIEWS["imag"]


class Cell:
    """What is known of one traced value. Only its stand-in keeps it alive."""

    __slots__ = (
        "__weakref__",
        "is_fresh",
        "is_pinned",
        "is_static",
        "kind",
        "operand",
        "sources",
        "tag",
        "tracer",
        "value",
    )

    def __init__(self, tracer: "Tracer", tag: int, kind: type, value: Any, is_static: bool) -> None:
        self.tracer, self.tag, self.kind, self.value = tracer, tag, kind, value
        #: Whether it is a number that no array's elements decide, and if the trace is tied to it.
        self.is_static, self.is_pinned = is_static, False
        #: Whether its memory is the call's own, which nobody else sees until the call returns.
        self.is_fresh = False
        #: While the open subgraph computes it: what it is there, and for a formula its operands.
        self.operand: Operand = None
        self.sources: tuple[Any, ...] = ()


class Tracer(Protocol):
    def apply(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any: ...

    def convert(self, function: Callable[..., Any], x: "StandIn", name: str) -> Any: ...

    def give_up(self, reason: str) -> None: ...

    def describe(self, x: "StandIn", name: str, is_size: bool) -> Any: ...


#: By thread, the one whose body is being recorded.
tracers: dict[int, Tracer] = {}
if hasattr(os, "register_at_fork"):  # A child's new thread may get the number of one that is gone.
    os.register_at_fork(after_in_child=tracers.clear)


def current_tracer() -> Tracer | None:
    return tracers.get(threading.get_ident())


def is_stand_in(value: Any) -> bool:
    return issubclass(type(value), StandIn)


def cell_of(x: "StandIn") -> Cell:
    return x._matmill_cell


def real(x: Any) -> Any:
    if not is_stand_in(x):
        return x
    cell = cell_of(x)
    if cell.value is UNKNOWN:
        raise RuntimeError("fuse: an array has outlived the call in which it was traced")
    return cell.value


def call_directly(
    function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    result = function(*mapped(arguments, real), **mapped(options, real))
    is_first = arguments and is_stand_in(arguments[0]) and result is real(arguments[0])
    return arguments[0] if is_first and type(result) is np.ndarray else result


def apply(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    tracer = current_tracer()
    return (
        tracer.apply(function, arguments, options)
        if tracer
        else call_directly(function, arguments, options)
    )


def _convert(x: "StandIn", function: Callable[..., Any], name: str) -> Any:
    tracer = cell_of(x).tracer
    return tracer.convert(function, x, name) if tracer is current_tracer() else function(real(x))


class StandIn(Deferred):
    """There is a subclass for each real type, with just the special methods that that one has."""

    __slots__ = ("__weakref__", "_matmill_cell")
    _matmill_cell: Cell

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return cell_of(self).kind  # For `isinstance`.

    def __getattr__(self, name: str) -> Any:
        cell = cell_of(self)
        if not hasattr(cell.kind, name) or name in ("__array_interface__", "__array_struct__"):
            raise AttributeError(f"{cell.kind.__name__!r} object has no attribute {name!r}")
        if cell.tracer is not current_tracer():
            return getattr(real(self), name)
        if name in _FACTS or name in _SIZES:
            if issubclass(cell.kind, np.generic):
                return getattr(cell.kind(0), name)
            return cell.tracer.describe(self, name, name in _SIZES)
        if name in _VIEWS:
            return apply(_VIEWS[name], self)
        if callable(method := getattr(cell.kind, name)) and not name.startswith("_"):
            is_of_the_class = getattr(method, "__self__", None) is cell.kind
            return method if is_of_the_class else partial(apply, method, self)
        return _convert(self, operator.attrgetter(name), f".{name}")

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return _convert(self, partial(np.array, dtype=dtype, copy=copy), "np.asarray")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return apply(ufunc if method == "__call__" else getattr(ufunc, method), *inputs, **options)

    def __array_function__(
        self, function: Any, types: Any, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        if (
            function in (np.shape, np.ndim, np.size)
            and len(arguments) == 1
            and not options
            and hasattr(self, "size")
        ):
            return getattr(self, function.__name__)
        if function in (np.result_type, np.iscomplexobj, np.isrealobj, np.can_cast, np.common_type):
            return function(*mapped(arguments, _of_the_same_type), **options)
        return apply(function, *arguments, **options)

    def __matmill_defer__(
        self, function: Callable[..., Any], /, *arguments: Any, **options: Any
    ) -> Any:
        return apply(function, *arguments, **options)


def _of_the_same_type(x: Any) -> Any:
    if not is_stand_in(x):
        return x
    kind = cell_of(x).kind
    return kind(0) if issubclass(kind, int | float | complex | np.generic) else np.zeros(1, x.dtype)


def _length(x: Any) -> int:
    if not (shape := x.shape):
        raise TypeError("len() of unsized object")
    return operator.index(shape[0])


def _items(x: Any) -> Iterator[Any]:
    if not x.ndim:
        raise TypeError("iteration over a 0-d array")
    if x.ndim < 3 and not hasattr(x, "__len__"):
        raise TypeError(f"a Packed of shape {x.shape} is no stack, so it is not iterable")
    return (x[index] for index in range(_length(x)))


def _special_methods() -> dict[str, Callable[..., Any]]:
    def forward(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, *others: apply(function, self, *others)

    def reflected(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, other: apply(function, other, self)

    def converting(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def method(self: StandIn, *given: Any, **named: Any) -> Any:
            bound = (
                (lambda x: function(x, *mapped(given, real), **named))
                if given or named
                else function
            )
            return _convert(self, bound, name)

        return method

    methods: dict[str, Callable[..., Any]] = {"len": _length, "iter": _items}
    for name in f"{_BINARY} {_OTHERS}".split():
        methods[name] = forward(getattr(operator, f"__{name}__"))
    for name in _BINARY.split():
        methods[f"r{name}"] = reflected(getattr(operator, f"__{name}__"))
        methods[f"i{name}"] = forward(getattr(operator, f"__i{name}__"))
    methods["pow"] = lambda self, other, *modulus: apply(
        pow if modulus else operator.pow, self, other, *modulus
    )
    methods |= {"divmod": forward(divmod), "rdivmod": reflected(divmod), "copy": forward(copy.copy)}
    methods["deepcopy"] = lambda self, memo: apply(copy.deepcopy, self)
    methods |= {function.__name__: forward(function) for function in _ROUNDINGS}
    methods |= {name: converting(name, function) for name, function in _CONVERSIONS.items()}
    return {f"__{name}__": method for name, method in methods.items()}


@cache
def _class_for(kind: type) -> type[StandIn]:
    methods: dict[str, Any] = {
        name: method for name, method in _special_methods().items() if hasattr(kind, name)
    }
    if kind.__hash__ is None:
        methods["__hash__"] = None
    if issubclass(kind, np.ndarray | np.generic):
        methods["__bytes__"] = lambda self: _convert(self, bytes, "bytes")
    if issubclass(kind, np.generic):  # Its `__getitem__` would make it iterable.
        methods["__iter__"] = None
    return type(kind.__name__, (StandIn,), {"__slots__": (), "__doc__": kind.__doc__, **methods})


def stand_in_for(cell: Cell) -> StandIn:
    return attached(_class_for(cell.kind), cell)


def attached(kind: type[StandIn], cell: Cell) -> StandIn:
    x = object.__new__(kind)
    object.__setattr__(x, "_matmill_cell", cell)
    return x
