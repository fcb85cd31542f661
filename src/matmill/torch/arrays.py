"""Shares memory and threads between PyTorch and matmill."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch

from matmill.cpu.runtime.pool import share_openmp
from matmill.cpu.runtime.threads import get_num_threads, local_limit
from matmill.formats.elements import BFLOAT16, Array, DType
from matmill.layout.overlap import at_address

T = TypeVar("T")

_NAMES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
#: The types that both have kernels for.
NUMPY_TYPES: dict[torch.dtype, DType] = {getattr(torch, x): np.dtype(x) for x in _NAMES.split()}
TORCH_TYPES = {dtype: own for own, dtype in NUMPY_TYPES.items()}

_from_numpy, _bfloat16, _get_torch_threads = torch.from_numpy, torch.bfloat16, torch.get_num_threads


class Borrower:
    """Arrays on tensors that always have one layout, and mostly stay where they are.

    An array does not keep its tensor alive, and must not be used after the call that it is for.
    """

    def __init__(self) -> None:
        self._last: tuple[int | None, Any] = None, None

    def __call__(self, tensor: torch.Tensor) -> Any:
        address, array = self._last
        if address != tensor.data_ptr():
            address, dtype = tensor.data_ptr(), NUMPY_TYPES[tensor.dtype]
            strides = tuple([stride * dtype.itemsize for stride in tensor.stride()])
            array = at_address(address, tuple(tensor.shape), strides, dtype)
            self._last = address, array
        return array


def as_tensor(array: Array) -> torch.Tensor:
    if array.dtype == BFLOAT16:
        return _from_numpy(array.view("i2")).view(_bfloat16)
    return _from_numpy(array)


@cache
def share_threads() -> None:
    share_openmp(torch._C.__file__)


def on_torch_threads(function: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """The call, on no more threads than PyTorch may use."""
    token = local_limit.set(min(get_num_threads(), _get_torch_threads()))
    try:
        return function(*arguments, **options)
    finally:
        local_limit.reset(token)
