"""Other people's arrays as ndarrays on the same memory, and checks on arguments."""

import functools
import sys
from collections.abc import Callable, Collection
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np

from matmill.formats.elements import BFLOAT16, Array
from matmill.layout.overlap import overlaps_itself

P = ParamSpec("P")
T = TypeVar("T")


class Deferred:
    """Stands in for an array that is not there yet."""

    __slots__ = ()

    def __matmill_defer__(
        self, function: Callable[..., Any], /, *arguments: Any, **options: Any
    ) -> Any:
        """A stand-in for the result of a call, which has this one among its arguments."""
        raise NotImplementedError


class NotYet(Exception):
    """Raised for an attempt to get at the memory of a `Deferred`."""

    def __init__(self, value: Deferred) -> None:
        super().__init__("the values of a traced array are not known")
        self.value = value


def deferrable(function: Callable[P, T]) -> Callable[P, T]:
    """Let `function` be called inside `fuse`."""

    @functools.wraps(function)
    def wrapper(*arguments: P.args, **options: P.kwargs) -> T:
        try:
            return function(*arguments, **options)
        except NotYet as signal:
            return cast(T, signal.value.__matmill_defer__(wrapper, *arguments, **options))

    return wrapper


def as_array(value: Any) -> Array:
    """`value` as an ndarray, without a copy if it has DLPack or the buffer protocol."""
    array: Array = value
    if type(value) is np.ndarray:
        return array
    if issubclass(type(value), Deferred):
        raise NotYet(value)
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        if not value.is_cpu:
            raise TypeError(f"a tensor is on {value.device}, but must be on the CPU")
        if value.dtype is torch.bfloat16:  # NumPy's DLPack does not know it.
            array = value.resolve_neg().view(torch.int16).numpy().view(BFLOAT16)
        else:
            array = value.numpy(force=True)
    elif hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        array = np.from_dlpack(value)
    else:
        array = np.asarray(value)
    return array


def is_lazy(value: Any) -> bool:
    """Whether `value` is a Dask array."""
    dask = sys.modules.get("dask.array")
    return dask is not None and isinstance(value, dask.Array)


def as_output(function: str, value: Any, name: str = "out") -> Array:
    """`value` as an ndarray that a result can be written into."""
    if type(value) is not np.ndarray:
        protocols = ("__dlpack__", "__array_interface__", "__array__")
        if not any(hasattr(value, protocol) for protocol in protocols):
            try:
                value = memoryview(value)
            except TypeError:
                raise TypeError(
                    f"{function}: {name} must be an array, not {type(value).__name__}"
                ) from None
        value = as_array(value)
    array: Array = value
    flags = array.flags
    if not flags.writeable:
        raise ValueError(f"{function}: {name} is read-only")
    if not flags.forc and overlaps_itself(array):
        raise ValueError(
            f"{function}: {name} overlaps itself (shape {array.shape}, strides {array.strides})"
        )
    return array


def as_bytes(function: str, buffer: Any) -> Array:
    """The memory of `buffer` as a flat array of bytes."""
    array = np.asarray(buffer if isinstance(buffer, np.ndarray) else memoryview(buffer))
    if not array.flags.c_contiguous or array.dtype.hasobject:
        raise ValueError(f"{function}: the buffer must be contiguous bytes")
    return array.reshape(-1).view(np.uint8)


def check_choice(function: str, name: str, value: object, choices: Collection[object]) -> None:
    if not any(
        value is choice or (isinstance(value, str) and value == choice) for choice in choices
    ):
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{function}: {name} is {value!r}, but must be one of {listed}")
