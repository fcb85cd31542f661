"""Tracers report each operation on them to the recorder. A tripwire replaces an opaque object."""

import copy
import functools
import math
import operator
import threading
import types
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, Protocol

import numpy as np

from matmill.arguments import Deferred
from matmill.frontends.numpy.pytrees import Arguments, Options, mapped
from matmill.ir.graph import Operand
from matmill.lazy import on_fork
from matmill.weights.packed import Packed

#: The value of an array that the open subgraph has yet to compute.
UNKNOWN: Any = None

BINARY = "add sub mul truediv floordiv mod pow matmul lshift rshift and or xor"
_OTHERS = "neg pos abs invert lt le gt ge eq ne getitem setitem delitem"
#: They need the value, and give something for which there is no tracer.
_CONVERSIONS: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (bool, int, float, complex, hash, repr, str, format, dir)},
    **{f.__name__: f for f in (operator.index, operator.contains, setattr, delattr)},
    **{
        name: lambda x, *given, name=name, **named: getattr(x, f"__{name}__")(*given, **named)
        for name in ("reduce_ex", "sizeof", "dlpack", "dlpack_device")
    },
}
_ROUNDINGS = (round, math.floor, math.ceil, math.trunc)
#: What the layout of an array or a `Packed` tells, and a scalar's type.
_FACTS = ("dtype", "ndim", "itemsize", "format", "side", "activations")
_SIZES = ("shape", "size", "nbytes")
_VIEWS = {name: operator.attrgetter(name) for name in ("T", "mT", "real", "imag")}
TRANSPOSED, MATRICES_TRANSPOSED = _VIEWS["T"], _VIEWS["mT"]
REAL, IMAG = _VIEWS["real"], _VIEWS["imag"]
_OWN = frozenset(
    "__class__ __new__ __init__ __del__ __getattribute__ __getattr__ __init_subclass__ "
    "__subclasshook__ __class_getitem__ __get__ __set__ __delete__ __set_name__ "
    "__torch_function__ __torch_dispatch__".split()
)


class Cell:
    """What is known of one traced value. Only its tracer keeps it alive."""

    __slots__ = (
        "__weakref__", "is_constant", "is_fresh", "is_pinned", "is_static", "kind", "operand",
        "recipe", "recorder", "sources", "tag", "value",
    )  # fmt: skip

    def __init__(
        self, recorder: "Listener", tag: int, kind: type, value: Any, is_static: bool
    ) -> None:
        self.recorder, self.tag, self.kind, self.value = recorder, tag, kind, value
        #: Whether it is a number that no array's elements decide, and if the trace is tied to it.
        self.is_static, self.is_pinned = is_static, False
        #: Whether its memory is the call's own, which nobody else sees until the call returns.
        self.is_fresh = False
        #: While the open subgraph computes it: what it is there, and for a formula its operands.
        self.operand: Operand = None
        self.sources: tuple[Any, ...] = ()
        #: For an array that the body has made and no graph has yet: whether it is the same in every
        #: call, or else the function, arguments and options that made it.
        self.is_constant = False
        self.recipe: tuple[Any, Arguments, Options] | None = None


class Listener(Protocol):
    def apply(
        self, function: Callable[..., Any], arguments: Arguments, options: Options
    ) -> Any: ...

    def convert(self, function: Callable[..., Any], x: "Tracer", name: str) -> Any: ...

    def give_up(self, reason: str) -> None: ...

    def describe(self, x: "Tracer", name: str, is_size: bool) -> Any: ...


#: By thread, the one whose body is being recorded.
recorders: dict[int, Listener] = {}
on_fork(after_in_child=recorders.clear)  # A new thread may get the number of one that is gone.


def current_recorder() -> Listener | None:
    return recorders.get(threading.get_ident())


def is_tracer(value: Any) -> bool:
    return issubclass(type(value), Tracer)


def cell_of(x: "Tracer") -> Cell:
    return x._matmill_cell


def real(x: Any) -> Any:
    if not is_tracer(x):
        return x
    cell = cell_of(x)
    if cell.value is UNKNOWN:
        raise RuntimeError("fuse: an array has outlived the call in which it was traced")
    return cell.value


def call_directly(function: Callable[..., Any], arguments: Arguments, options: Options) -> Any:
    result = function(*mapped(arguments, real), **mapped(options, real))
    is_first = arguments and is_tracer(arguments[0]) and result is real(arguments[0])
    return arguments[0] if is_first and type(result) is np.ndarray else result


def apply(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    recorder = current_recorder()
    call = recorder.apply if recorder else call_directly
    return call(function, arguments, options)


def _convert(x: "Tracer", function: Callable[..., Any], name: str) -> Any:
    recorder = cell_of(x).recorder
    is_recorded = recorder is current_recorder()
    return recorder.convert(function, x, name) if is_recorded else function(real(x))


class Tracer(Deferred):
    """Takes a value's place in a trace. Each real type has a subclass with its special methods."""

    __slots__ = ("__weakref__", "_matmill_cell")
    _matmill_cell: Cell

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return cell_of(self).kind  # For `isinstance`.

    def __getattr__(self, name: str) -> Any:
        cell = cell_of(self)
        if not hasattr(cell.kind, name) or name in ("__array_interface__", "__array_struct__"):
            raise AttributeError(f"{cell.kind.__name__!r} object has no attribute {name!r}")
        if cell.recorder is not current_recorder():
            return getattr(real(self), name)
        if name in _FACTS or name in _SIZES:
            if issubclass(cell.kind, np.generic):
                return getattr(cell.kind(0), name)
            return cell.recorder.describe(self, name, name in _SIZES)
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
        self, function: Any, types: Any, arguments: Arguments, options: Options
    ) -> Any:
        is_question = function in (np.shape, np.ndim, np.size) and hasattr(self, "size")
        if is_question and len(arguments) == 1 and not options:
            return getattr(self, function.__name__)
        if function in (np.result_type, np.iscomplexobj, np.isrealobj, np.can_cast, np.common_type):
            return function(*mapped(arguments, _of_the_same_type), **options)
        return apply(function, *arguments, **options)

    def __matmill_defer__(self, function: Any, /, *arguments: Any, **options: Any) -> Any:
        return apply(function, *arguments, **options)


def _of_the_same_type(x: Any) -> Any:
    if not is_tracer(x):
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
    length = _convert(x, len, "len") if cell_of(x).recipe else _length(x)
    return (x[index] for index in range(length))


def _special_methods() -> dict[str, Callable[..., Any]]:
    def forward(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, *others: apply(function, self, *others)

    def reflected(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, other: apply(function, other, self)

    def converting(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def method(self: Tracer, *given: Any, **named: Any) -> Any:
            with_arguments = lambda x: function(x, *mapped(given, real), **named)  # noqa: E731
            bound = with_arguments if given or named else function
            return _convert(self, bound, name)

        return method

    methods: dict[str, Callable[..., Any]] = {"len": _length, "iter": _items}
    for name in f"{BINARY} {_OTHERS}".split():
        methods[name] = forward(getattr(operator, f"__{name}__"))
    for name in BINARY.split():
        methods[f"r{name}"] = reflected(getattr(operator, f"__{name}__"))
        methods[f"i{name}"] = forward(getattr(operator, f"__i{name}__"))
    methods["pow"] = lambda x, y, *modulus: apply(pow if modulus else operator.pow, x, y, *modulus)
    methods |= {"divmod": forward(divmod), "rdivmod": reflected(divmod), "copy": forward(copy.copy)}
    methods["deepcopy"] = lambda self, memo: apply(copy.deepcopy, self)
    methods |= {function.__name__: forward(function) for function in _ROUNDINGS}
    methods |= {name: converting(name, function) for name, function in _CONVERSIONS.items()}
    return {f"__{name}__": method for name, method in methods.items()}


@cache
def _class_for(kind: type) -> type[Tracer]:
    methods: dict[str, Any] = {
        name: x for name, x in _special_methods().items() if hasattr(kind, name)
    }
    if kind.__hash__ is None:
        methods["__hash__"] = None
    if issubclass(kind, np.ndarray | np.generic):
        methods["__bytes__"] = lambda self: _convert(self, bytes, "bytes")
    if issubclass(kind, np.generic):  # Its `__getitem__` would make it iterable.
        methods["__iter__"] = None
    return type(kind.__name__, (Tracer,), {"__slots__": (), "__doc__": kind.__doc__, **methods})


def tracer_for(cell: Cell) -> Tracer:
    return attached(_class_for(cell.kind), cell)


def attached(kind: type[Tracer], cell: Cell) -> Tracer:
    x = object.__new__(kind)
    object.__setattr__(x, "_matmill_cell", cell)
    return x


def tripwire(cell: Cell, reason: str) -> Any:
    def trip() -> None:
        if (recorder := current_recorder()) is cell.recorder:
            recorder.give_up(reason)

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
    members = {name: getattr(cell.kind, name, None) for name in special}
    methods: dict[str, Any] = {name: forwarding(x) for name, x in members.items() if callable(x)}
    for name in ("__matmul__", "__rmatmul__"):
        if name in methods:
            methods[name] = _leaving_packed(methods[name])
    methods |= {"__getattr__": forwarding(getattr), "__torch_function__": _in_pytorch}
    return attached(type(cell.kind.__name__, (Tracer,), {"__slots__": (), **methods}), cell)


def _leaving_packed(multiply: Callable[..., Any]) -> Callable[..., Any]:
    """No other library knows a `Packed`, so its product with any array is ours."""

    def method(self: Any, other: Any) -> Any:
        return NotImplemented if isinstance(other, Packed) else multiply(self, other)

    return method


@classmethod  # type: ignore[misc]
def _in_pytorch(cls: type, function: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
    """Handle a method of a real tensor that gets a tripwire as an argument."""
    return apply(function, *arguments, **options or {})
