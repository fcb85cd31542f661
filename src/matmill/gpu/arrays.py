"""`permute` and `copyto` for arrays on a GPU."""

import sys
from typing import Any

from matmill.arguments import check_cast, check_choice, is_tensor
from matmill.gpu.cuda import CupyArray, TorchArray
from matmill.gpu.launch import Launch
from matmill.gpu.resident import Resident
from matmill.layout.axes import Strides, ordered_strides
from matmill.layout.overlap import strides_overlap
from matmill.layout.permutation import checked_axes, plan_permutation, source_strides

Copy = tuple[Resident, Launch, Resident]


def resident(value: Any) -> Resident | None:
    """`value` in our terms, if it lies on a GPU."""
    if is_tensor(value):
        return TorchArray(value) if value.is_cuda else None
    cupy = sys.modules.get("cupy")
    if cupy and isinstance(value, cupy.ndarray):
        return CupyArray(value)
    return value if isinstance(value, Resident) else None


def permute(
    x: Any, axes: Any = None, *, out: Any = None, dtype: Any = None, order: str = "C"
) -> Any:
    """`matmill.permute`, on the device."""
    result, copies = plan_permute(x, axes, out=out, dtype=dtype, order=order)
    _run(copies)
    return result


def copyto(dst: Any, src: Any) -> None:
    """`matmill.copyto`, on the device."""
    _run(plan_copyto(dst, src))


def plan_permute(
    x: Any, axes: Any = None, *, out: Any = None, dtype: Any = None, order: str = "C"
) -> tuple[Any, list[Copy]]:
    check_choice("permute", "order", order, ("C", "F"))
    source, given = _on_one_device("permute", x, x if out is None else out)
    if out is None or dtype is not None:
        source = source.converted(source.dtype if dtype is None else dtype)
        if out is not None and source.dtype != given.dtype:
            raise TypeError(f"permute: dtype is {source.dtype}, but out is of {given.dtype}")
    if out is not None:
        source = _fit_for("permute", source, given)
    axes = checked_axes(axes, len(source.shape))
    shape, strides = (tuple(x[axis] for axis in axes) for x in (source.shape, source.strides))
    ordered = ordered_strides(shape, source.itemsize, order)
    result = source.empty(shape, ordered) if out is None else given
    if result.shape != shape:
        raise ValueError(f"permute: out has shape {result.shape}, but the result has shape {shape}")
    return result.native, _copies("permute", source, strides, result)


def plan_copyto(dst: Any, src: Any) -> list[Copy]:
    source, destination = _on_one_device("copyto", src, dst)
    source = _fit_for("copyto", source, destination)
    strides = source_strides(source.shape, source.strides, destination.shape)
    return _copies("copyto", source, strides, destination)


def _on_one_device(function: str, source: Any, destination: Any) -> tuple[Resident, Resident]:
    first, second = resident(source), resident(destination)
    if not (first and second) or (type(first), first.device) != (type(second), second.device):
        kinds = f"{type(source).__name__} and {type(destination).__name__}"
        raise TypeError(f"{function}: the arrays must be of one kind and on one GPU, not {kinds}")
    return first, second


def _fit_for(function: str, source: Resident, destination: Resident) -> Resident:
    """`source` in the type of `destination`, which is about to be written."""
    if source.dtype != destination.dtype:
        check_cast(function, source.numpy_dtype, destination.numpy_dtype)
    destination.announce_write(function, "the destination")
    return source.converted(destination.dtype)


def _copies(function: str, source: Resident, strides: Strides, destination: Resident) -> list[Copy]:
    """One copy, or two by way of a new array if they may overlap."""
    shape, size = destination.shape, destination.itemsize
    source.check_extent(f"{function}: the source")
    destination.check_extent(f"{function}: the destination")
    if not all(shape):
        return []
    if strides_overlap(shape, destination.strides, size):
        raise ValueError(f"{function}: the destination overlaps itself")
    if source.may_overlap(destination):
        between = source.empty(shape, ordered_strides(shape, size, "C"))
        first = _copies(function, source, strides, between)
        return first + _copies(function, between, between.strides, destination)
    permutation = plan_permutation(shape, strides, destination.strides, (size, size))
    return [(source, source.plan(permutation, destination), destination)]


def _run(copies: list[Copy]) -> None:
    for source, launch, destination in copies:
        source.run(launch, destination)
