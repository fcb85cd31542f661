"""Arrays in `wgpu` buffers."""

import math
import operator
from collections.abc import Hashable, Iterable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from matmill.extras import imported
from matmill.gpu.generator import GpuKernel
from matmill.gpu.launch import Launch, Limits, plan_launch
from matmill.gpu.resident import Resident
from matmill.gpu.wgsl import wgsl
from matmill.layout.axes import Shape, Strides, compact_strides, round_up
from matmill.layout.permutation import Permutation

_USAGE = "STORAGE|COPY_SRC|COPY_DST"
_WIDEST_ITEM = 16


class Array(Resident):
    """A view of a `wgpu` buffer with STORAGE usage. `strides` and `offset` are in bytes."""

    def __init__(
        self,
        device: Any,
        buffer: Any,
        shape: Iterable[int],
        dtype: DTypeLike,
        strides: Iterable[int] | None = None,
        offset: int = 0,
    ) -> None:
        self.device, self.buffer, self.offset = device, buffer, operator.index(offset)
        self.shape, self.dtype = tuple(map(operator.index, shape)), np.dtype(dtype)
        self.itemsize = self.dtype.itemsize
        self.strides = compact_strides(self.shape, self.itemsize)
        if strides is not None:
            self.strides = tuple(map(operator.index, strides))
        if len(self.strides) != len(self.shape) or self.dtype.hasobject:
            raise ValueError(
                f"gpu.Array: {self.dtype}, {self.shape} and {self.strides} do not go together"
            )
        if not buffer.usage & imported("wgpu", "webgpu").BufferUsage.STORAGE:
            raise ValueError("gpu.Array: the buffer lacks STORAGE usage")
        self.check_extent("gpu.Array: the array")

    def numpy(self) -> NDArray[Any]:
        """A copy on the host. It waits for the work that is queued."""
        content = self.device.queue.read_buffer(self.buffer)
        return np.ndarray(self.shape, self.dtype, content, self.offset, self.strides)

    def __repr__(self) -> str:
        return f"gpu.Array(shape={self.shape}, dtype={self.dtype})"

    @property
    def native(self) -> "Array":
        return self

    @property
    def allocation(self) -> tuple[Hashable, int, int]:
        return id(self.buffer), self.buffer.size, self.offset

    def empty(self, shape: Shape, strides: Strides) -> "Array":
        buffer = _new_buffer(self.device, math.prod(shape) * self.itemsize)
        return Array(self.device, buffer, shape, self.dtype, strides)

    def converted(self, dtype: Any) -> "Array":
        if np.dtype(dtype) != self.dtype:
            raise TypeError(f"WebGPU cannot convert {self.dtype} to {np.dtype(dtype)} on the way")
        return self

    def plan(self, permutation: Permutation, destination: "Array") -> Launch:
        most = self.device.limits
        limits = Limits(
            (most["max-compute-workgroups-per-dimension"],) * 3,
            most["max-compute-invocations-per-workgroup"],
            most["max-compute-workgroup-storage-size"],
            shared_item=4,
        )
        sizes = self.buffer.size, destination.buffer.size
        offsets = self.offset, destination.offset
        launch = plan_launch(permutation, offsets, math.gcd(*sizes), limits)
        if launch.kernel.wide or max(sizes) > most["max-storage-buffer-binding-size"]:
            raise ValueError(
                f"permute: a buffer of {max(sizes)} bytes is too large for this device"
            )
        if math.gcd(*sizes) % 4:
            raise ValueError(f"permute: the buffers have {sizes} bytes, but need multiples of 4")
        return launch

    def run(self, launch: Launch, destination: "Array") -> None:
        device, pipeline = self.device, _pipeline(self.device, launch.kernel)
        numbers = np.array(launch.parameters, np.int32)
        parameters = device.create_buffer_with_data(data=numbers, usage="STORAGE")
        buffers = (self.buffer, destination.buffer, parameters)
        entries = [{"binding": i, "resource": {"buffer": b}} for i, b in enumerate(buffers)]
        group = device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
        encoder = device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, group)
        compute.dispatch_workgroups(*launch.grid)
        compute.end()
        device.queue.submit([encoder.finish()])


def upload(array: ArrayLike, device: Any = None) -> Array:
    """A copy of `array` on `device`, by default `wgpu`'s own."""
    if device is None:
        device = imported("wgpu.utils", "webgpu").get_default_device()
    values = np.asarray(array, order="C")
    result = Array(device, _new_buffer(device, values.nbytes), values.shape, values.dtype)
    content = values.reshape(-1).view(np.uint8)
    padded = np.pad(content, (0, result.buffer.size - content.size))
    device.queue.write_buffer(result.buffer, 0, padded)
    return result


def _new_buffer(device: Any, size: int) -> Any:
    if size > device.limits["max-buffer-size"]:
        raise MemoryError(f"a buffer of {size} bytes is too large for this device")
    return device.create_buffer(size=round_up(max(size, 1), _WIDEST_ITEM), usage=_USAGE)


@lru_cache(maxsize=256)
def _pipeline(device: Any, kernel: GpuKernel) -> Any:
    module = device.create_shader_module(code=wgsl(kernel))
    compute = {"module": module, "entry_point": "main"}
    return device.create_compute_pipeline(layout="auto", compute=compute)
