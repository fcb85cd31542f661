"""CuPy arrays and PyTorch tensors, through NVIDIA's driver API. This has not run on hardware."""

import math
import sys
from abc import abstractmethod
from collections.abc import Hashable
from functools import cache
from typing import Any, Self

import numpy as np

from matmill.arguments import announce_write
from matmill.extras import imported
from matmill.formats.elements import DType
from matmill.gpu.generator import GpuKernel
from matmill.gpu.launch import Launch, Limits, plan_launch
from matmill.gpu.ptx import ptx
from matmill.gpu.resident import Resident
from matmill.jit.function import SYMBOL
from matmill.layout.axes import Shape, Strides
from matmill.layout.permutation import Permutation

#: The same for every CUDA device.
LIMITS = Limits(((1 << 31) - 1, 65535, 65535), threads=1024, shared_bytes=48 << 10)
#: The kinds of memory that CuPy allocates. The `size` of one that it only borrows is no extent.
_CUPYS_OWN = ("Memory", "PooledMemory", "ManagedMemory", "MemoryAsync", "SystemMemory")


class _CudaArray(Resident):
    def __init__(self, array: Any) -> None:
        self._array = array

    @property
    def native(self) -> Any:
        return self._array

    @property
    @abstractmethod
    def address(self) -> int: ...

    @property
    @abstractmethod
    def stream(self) -> int:
        """The library's current stream on this array's device."""

    def may_overlap(self, other: Self) -> bool:
        """Compare addresses, since DLPack gives the same memory a new owner."""
        (low, high), (other_low, other_high) = (x.bounds(x.address) for x in (self, other))
        return low < other_high and other_low < high

    def plan(self, permutation: Permutation, destination: Self) -> Launch:
        return plan_launch(permutation, (0, 0), math.gcd(self.address, destination.address), LIMITS)

    def run(self, launch: Launch, destination: Self) -> None:
        values = np.array([self.address, destination.address, *launch.parameters], np.int64)
        pointers = values.ctypes.data + values.itemsize * np.arange(len(values), dtype=np.int64)
        _call("cuCtxPushCurrent", _context(self.device))
        try:
            function, threads = _function(self.device, launch.kernel), (*launch.kernel.threads, 1)
            arguments = (*launch.grid, *threads, 0, self.stream, pointers.ctypes.data, 0)
            _call("cuLaunchKernel", function, *arguments)
        finally:
            _call("cuCtxPopCurrent")


class TorchArray(_CudaArray):
    def __init__(self, array: Any) -> None:
        super().__init__(array)
        self.shape, self.itemsize = tuple(array.shape), array.element_size()
        self.strides = tuple(stride * self.itemsize for stride in array.stride())
        self.dtype, self.device = array.dtype, array.device.index

    @property
    def address(self) -> int:
        return int(self._array.data_ptr())

    @property
    def stream(self) -> int:
        return int(sys.modules["torch"].cuda.current_stream(self.device).cuda_stream)

    @property
    def allocation(self) -> tuple[Hashable, int, int]:
        storage = self._array.untyped_storage()
        return storage.data_ptr(), storage.nbytes(), self.address - storage.data_ptr()

    @property
    def numpy_dtype(self) -> DType:
        return np.dtype(str(self.dtype).removeprefix("torch."))

    def announce_write(self, function: str, name: str) -> None:
        announce_write(function, self._array, name)

    def empty(self, shape: Shape, strides: Strides) -> Self:
        steps = [stride // self.itemsize for stride in strides]
        return type(self)(self._array.new_empty_strided(shape, steps))

    def converted(self, dtype: Any) -> Self:
        torch = sys.modules["torch"]
        dtype = dtype if isinstance(dtype, torch.dtype) else getattr(torch, np.dtype(dtype).name)
        return type(self)(self._array.detach().resolve_conj().resolve_neg().to(dtype))


class CupyArray(_CudaArray):
    def __init__(self, array: Any) -> None:
        super().__init__(array)
        self.shape, self.strides, self.itemsize = array.shape, array.strides, array.itemsize
        self.dtype, self.device = array.dtype, array.device.id

    @property
    def address(self) -> int:
        return int(self._array.data.ptr)

    @property
    def stream(self) -> int:
        with self._array.device:
            return int(sys.modules["cupy"].cuda.get_current_stream().ptr)

    @property
    def allocation(self) -> tuple[Hashable, int, int]:
        memory = self._array.data.mem
        if type(memory).__name__ not in _CUPYS_OWN:
            low, high = self.bounds(self.address)
            return low, high - low, self.address - low
        return memory.ptr, memory.size, self.address - memory.ptr

    def empty(self, shape: Shape, strides: Strides) -> Self:
        cupy = sys.modules["cupy"]
        with self._array.device:
            memory = cupy.empty(shape, self.dtype).data
            return type(self)(cupy.ndarray(shape, self.dtype, memory, strides))

    def converted(self, dtype: Any) -> Self:
        with self._array.device:
            return type(self)(self._array.astype(dtype, copy=False))


@cache
def _driver() -> Any:
    return imported("cuda.bindings.driver", "cuda")


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_driver(), name)(*arguments)
    if status != _driver().CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{name} failed with {status.name}")
    return results[0] if results else None


@cache
def _context(device: int) -> Any:
    """The primary context, which CuPy and PyTorch use too."""
    _call("cuInit", 0)
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", device))


@cache
def _function(device: int, kernel: GpuKernel) -> Any:
    module = _call("cuModuleLoadData", ptx(kernel).encode() + b"\0")
    return _call("cuModuleGetFunction", module, SYMBOL.encode())
