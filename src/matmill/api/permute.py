"""`permute` and `copyto`."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from matmill import gpu
from matmill.arguments import NotYet, as_array, as_output, check_choice
from matmill.cpu.runtime.memory import aligned_bytes, this_thread
from matmill.cpu.runtime.threads import get_num_threads
from matmill.cpu.schedule.tiling import Tiling, plan_tiling
from matmill.formats.elements import Array, DType, element_of, is_number, is_real
from matmill.gpu.arrays import resident
from matmill.gpu.tile_shapes import chosen_tiles
from matmill.layout.permutation import checked_axes, plan_permutation, source_strides
from matmill.ops.launch import Launch, prepared_calls
from matmill.targets import host, selection

#: NumPy has copied this many items before we have looked up a plan.
FEW_ITEMS = 1024
#: From this size on, a new result starts at a cache line, so that all of it can be streamed.
_WORTH_ALIGNING = 1 << 18


def permute(
    x: Any, axes: Any = None, *, out: Any = None, dtype: DTypeLike | None = None, order: str = "C"
) -> Any:
    """A compact copy of `x.transpose(axes)`. An array on a GPU is permuted there.

    Args:
        x: An array of any strides.
        axes: Where each axis of the result comes from. By default they are reversed.
        out: Where to store the result, in any layout. It may overlap `x`.
        dtype: The result's type, to which items are converted as by `astype`.
        order: "C" or "F", for a new result.
    """
    if type(x) is np.ndarray:
        if x.size <= FEW_ITEMS and out is None and dtype is None and order == "C":
            return x.transpose(axes).copy()
    elif resident(x):
        return gpu.permute(x, axes, out=out, dtype=dtype, order=order)
    try:
        source, result = permuted_pair(x, axes, out, dtype, order)
    except NotYet as signal:
        return signal.value.defer(permute, x, axes, out=out, dtype=dtype, order=order)
    copy(result, source)
    return result if out is None else out


def copyto(dst: Any, src: Any) -> None:
    """`np.copyto(dst, src)`, at the speed of memory between any two layouts."""
    if not type(dst) is type(src) is np.ndarray:
        if resident(dst) or resident(src):
            return gpu.copyto(dst, src)
        if type(src) in (bool, int, float, complex):
            return np.copyto(as_output("copyto", dst, "dst"), src)
    return copy(*copied_pair(dst, src))


def permuted_pair(x: Any, axes: Any, out: Any, dtype: Any, order: str) -> tuple[Array, Array]:
    """A checked `permute`, as the source and the destination of a copy."""
    if order != "C":
        check_choice("permute", "order", order, ("C", "F"))
    source = as_array(x)
    try:
        source = source.transpose(axes)
    except ValueError:
        checked_axes(axes, source.ndim)  # Says more than NumPy does.
        raise
    if out is None:
        return source, new_array(
            source.shape, source.dtype if dtype is None else np.dtype(dtype), order
        )
    result = as_output("permute", out)
    if result.shape != source.shape:
        raise ValueError(f"permute: out has shape {result.shape}, but the result {source.shape}")
    if dtype is None:
        _check_cast("permute", source.dtype, result.dtype)
    elif np.dtype(dtype) != result.dtype:
        raise TypeError(f"permute: dtype is {np.dtype(dtype)}, but out is of {result.dtype}")
    return source, result


def copied_pair(dst: Any, src: Any) -> tuple[Array, Array]:
    """A checked `copyto`: the destination, and the source in the same shape."""
    destination, source = as_output("copyto", dst, "dst"), as_array(src)
    _check_cast("copyto", source.dtype, destination.dtype)
    if source.shape != destination.shape:
        source_strides(source.shape, source.strides, destination.shape)
        extra = max(source.ndim - destination.ndim, 0)
        source = np.broadcast_to(source[(0,) * extra + (...,)], destination.shape)
    return destination, source


def new_array(shape: tuple[int, ...], dtype: DType, order: Any = "C") -> Array:
    array = np.empty(shape, dtype, order)
    if array.nbytes < _WORTH_ALIGNING or dtype.hasobject:
        return array
    size, dtype, strides = array.nbytes, array.dtype, array.strides
    del array
    return np.ndarray(shape, dtype, aligned_bytes(size), 0, strides)


def copy(destination: Array, source: Array) -> None:
    """Between checked arrays of one shape."""
    key = (
        source.shape,
        source.strides,
        destination.strides,
        source.dtype,
        destination.dtype,
        get_num_threads(),
    )
    prepared = prepared_calls.get(key)
    if prepared is None:
        tiling = tiling_for(destination, source)
        prepared = prepared_calls.remember(key, [tiling and Launch(tiling, 2)])
    (launch,) = prepared
    if launch is None:
        np.copyto(destination, source, "unsafe")
    elif np.may_share_memory(destination, source):
        copy(destination, permute(source, tuple(range(source.ndim))))
    else:
        launch.run(launch.job, this_thread.scratch, source, destination)


def tiling_for(destination: Array, source: Array) -> Tiling | None:
    """The plan, unless the copy is left to NumPy."""
    chosen_tiles()  # A wrong value should not wait for a GPU to be noticed.
    read, written, conversion = source.dtype, destination.dtype, None
    if read != written:
        if not (
            is_real(written)
            and (is_real(read) or read.char in "bB")
            and read.isnative
            and written.isnative
        ):
            return None
        conversion = element_of(read), element_of(written)
    if source.size <= FEW_ITEMS or read.hasobject or read.itemsize not in (1, 2, 4, 8, 16):
        return None
    sizes = read.itemsize, written.itemsize
    permutation = plan_permutation(source.shape, source.strides, destination.strides, sizes)
    return plan_tiling(
        permutation, conversion, selection.current(), host.caches(), get_num_threads()
    )


def _check_cast(function: str, source: DType, target: DType) -> None:
    if source != target and not (
        np.can_cast(source, target, "same_kind") or (is_number(source) and is_real(target))
    ):
        raise TypeError(f"{function}: cannot copy {source} into {target}, which is of another kind")
