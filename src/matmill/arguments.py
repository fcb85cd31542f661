"""Views of other libraries' arrays as ndarrays, and checks on arguments."""

import functools
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn, ParamSpec, TypeVar, cast

import numpy as np

from matmill.formats.elements import BFLOAT16, DTYPES, Array, DType, is_number, is_real
from matmill.layout.overlap import overlaps_itself

P = ParamSpec("P")
T = TypeVar("T")

_is_rehearsal = ContextVar("matmill_is_rehearsal", default=False)


class Deferred:
    """The base class of tracers: an array whose values are not known yet."""

    __slots__ = ()

    def __matmill_defer__(self, function: Any, /, *arguments: Any, **options: Any) -> Any:
        """A tracer for the result of a call, which has this one among its arguments."""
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
    if is_tensor(value):
        array = tensor_as_array(value)
    elif hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        array = np.from_dlpack(value)
    else:
        _check_is_plain(value)
        array = np.asarray(value)
    return array


class _Loan:
    """Makes NumPy lay an array over a tensor, and keeps that alive."""

    __slots__ = ("__array_interface__", "tensor")
    __array_interface__: dict[str, Any]
    tensor: Any


@functools.cache
def _type_codes() -> dict[Any, str]:
    """The `__array_interface__` code of each PyTorch type. bfloat16 has none, and goes as int16."""
    torch, names = sys.modules["torch"], {dtype.name: dtype.str for dtype in DTYPES.values()}
    return {getattr(torch, name): code for name, code in names.items()} | {torch.bfloat16: "<i2"}


def tensor_as_array(tensor: Any) -> Array:
    """An array that is valid for one call. `tensor.numpy()` would forbid resizing for ever."""
    try:
        address, code = tensor.data_ptr(), _type_codes()[tensor.dtype]
    except (RuntimeError, KeyError):  # Its values are not in memory, or not of a type of ours.
        return _pinned(tensor)
    if not (address and tensor.is_cpu) or tensor.is_neg() or _is_rehearsal.get():
        return _pinned(tensor)
    if code[1] == "c" and tensor.is_conj():
        return _pinned(tensor)
    size, loan = tensor.itemsize, _Loan()
    strides = None if tensor.is_contiguous() else tuple([x * size for x in tensor.stride()])
    layout = {"shape": tensor.shape, "strides": strides, "typestr": code}
    loan.tensor = tensor
    loan.__array_interface__ = {"data": (address, False), "version": 3, **layout}
    array = np.asarray(loan)
    return array.view(BFLOAT16) if code == "<i2" and tensor.is_floating_point() else array


def _pinned(tensor: Any) -> Array:
    """An array that may outlive the call."""
    if not tensor.is_cpu:
        raise TypeError(f"a tensor is on {tensor.device}, but must be on the CPU")
    torch = sys.modules["torch"]
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    if is_plain and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError(f"a tensor of shape {tuple(tensor.shape)} has had its memory freed")
    if tensor.dtype is torch.bfloat16:  # NumPy does not know it.
        array: Array = tensor.resolve_neg().view(torch.int16).numpy().view(BFLOAT16)
    else:
        array = tensor.numpy(force=True)
    return array


def _check_is_plain(value: Any) -> None:
    """`np.asarray` would drop a mask, and take a sparse matrix for one object."""
    masked, sparse = sys.modules.get("numpy.ma"), sys.modules.get("scipy.sparse")
    if masked and isinstance(value, masked.MaskedArray) and masked.is_masked(value):
        raise ValueError("an array has masked items, which would count: pass its filled(0)")
    if sparse and sparse.issparse(value):
        raise TypeError(
            f"a {type(value).__name__} is sparse, but must be dense: pass its toarray()"
        )


def is_tensor(value: Any) -> bool:
    """Whether `value` is PyTorch's."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_lazy(value: Any) -> bool:
    """Whether `value` is a Dask array."""
    dask = sys.modules.get("dask.array")
    return dask is not None and isinstance(value, dask.Array)


def as_output(function: str, value: Any, name: str = "out") -> Array:
    """`value` as an ndarray that a result is about to be written into."""
    array: Array = value if type(value) is np.ndarray else _own_memory(function, value, name)
    flags = array.flags
    if not flags.writeable:
        raise ValueError(f"{function}: {name} is read-only")
    if not flags.forc and overlaps_itself(array):
        raise ValueError(
            f"{function}: {name} overlaps itself (shape {array.shape}, strides {array.strides})"
        )
    return array


def _own_memory(function: str, value: Any, name: str) -> Array:
    if is_tensor(value):
        announce_write(function, value, name)
        return as_array(value)
    if not any(hasattr(value, x) for x in ("__dlpack__", "__array_interface__", "__array__")):
        try:
            value = memoryview(value)
        except TypeError:
            raise TypeError(
                f"{function}: {name} must be an array, not {type(value).__name__}"
            ) from None
    # `copy=False` would not do: some `__array__` methods ignore it, and older ones refuse it.
    array, again = as_array(value), as_array(value)
    if array.size and array.ctypes.data != again.ctypes.data:
        raise TypeError(
            f"{function}: {name} is a {type(value).__name__}, which gives only copies of its "
            "memory. Assign the result to it instead"
        )
    return array


def announce_write(function: str, tensor: Any, name: str) -> None:
    """Tell autograd, so that a backward pass raises if the write would make it wrong."""
    if tensor.is_conj() or tensor.is_neg():
        cure = "resolve_conj()" if tensor.is_conj() else "resolve_neg()"
        raise ValueError(
            f"{function}: {name} is a tensor whose memory holds other values than it shows. "
            f"Store into its {cure}"
        )
    if tensor.is_inference() or _is_rehearsal.get():
        return
    sys.modules["torch"].autograd.graph.increment_version(tensor)
    whole = tensor if tensor._base is None else tensor._base
    if whole.grad_fn is not None and sys.modules["torch"].is_grad_enabled():
        whole.register_hook(functools.partial(_refuse_gradient, function))


def _refuse_gradient(function: str, gradient: Any) -> NoReturn:
    raise RuntimeError(
        f"a tensor has been modified by an inplace operation with no gradient: matmill's {function}"
    )


@contextmanager
def rehearsal() -> Iterator[None]:
    """In this block outputs are checked, but will not be written."""
    token = _is_rehearsal.set(True)
    try:
        yield
    finally:
        _is_rehearsal.reset(token)


def as_bytes(function: str, buffer: Any) -> Array:
    """The memory of `buffer` as a flat array of bytes."""
    array = np.asarray(buffer if isinstance(buffer, np.ndarray) else memoryview(buffer))
    if not array.flags.c_contiguous or array.dtype.hasobject:
        raise ValueError(f"{function}: the buffer must be contiguous bytes")
    return array.reshape(-1).view(np.uint8)


def check_cast(function: str, source: DType, target: DType) -> None:
    """Raise if a copy from `source` to `target` is not allowed."""
    is_to_float = is_number(source) and is_real(target)
    if source != target and not (is_to_float or np.can_cast(source, target, "same_kind")):
        raise TypeError(f"{function}: cannot copy {source} into {target}, which is of another kind")


def check_choice(function: str, name: str, value: object, choices: Collection[object]) -> None:
    if not any(value is x or (isinstance(value, str) and value == x) for x in choices):
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{function}: {name} is {value!r}, but must be one of {listed}")
