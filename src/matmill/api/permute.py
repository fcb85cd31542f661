"""`permute` and `copyto`."""

from collections.abc import Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import DTypeLike

from matmill import arguments, gpu
from matmill.arguments import Deferred, NotYet
from matmill.compiler.builder import Builder
from matmill.compiler.fusion import FEW_ITEMS
from matmill.compiler.jobs.moves import moves_in_tiles
from matmill.cpu.runtime.memory import this_thread
from matmill.formats.elements import Array, DType, has_element
from matmill.gpu.arrays import plan_copyto, plan_permute, resident
from matmill.ir import operators as op
from matmill.ir.graph import Unsupported, Value
from matmill.layout.permutation import checked_axes, plan_permutation, source_strides
from matmill.program.calls import Report, prepared, report
from matmill.program.drafts import Request
from matmill.program.results import new_array
from matmill.typing import Order


@overload
def permute(
    x: Array,
    axes: Sequence[int] | None = None,
    *,
    out: Array | None = None,
    dtype: DTypeLike | None = None,
    order: Order = "C",
) -> Array: ...
@overload
def permute(
    x: object,
    axes: Sequence[int] | None = None,
    *,
    out: object = None,
    dtype: DTypeLike | None = None,
    order: Order = "C",
) -> Any: ...
def permute(
    x: Any, axes: Any = None, *, out: Any = None, dtype: DTypeLike | None = None, order: Order = "C"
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
        return signal.value.__matmill_defer__(permute, x, axes, out=out, dtype=dtype, order=order)
    copy(result, source)
    return result if out is None else out


@arguments.deferrable
def copyto(dst: Any, src: Any) -> None:
    """`np.copyto(dst, src)`, at the speed of memory between any two layouts."""
    if not type(dst) is type(src) is np.ndarray:
        if traced := [x for x in (dst, src) if issubclass(type(x), Deferred)]:
            raise NotYet(traced[0])
        if resident(dst) or resident(src):
            return gpu.copyto(dst, src)
        if isinstance(src, int | float | complex) and not isinstance(src, np.generic):
            return np.copyto(arguments.as_output("copyto", dst, "dst"), src)
    return copy(*copied_pair(dst, src))


def permuted_pair(x: Any, axes: Any, out: Any, dtype: Any, order: str) -> tuple[Array, Array]:
    """A checked `permute`, as the source and the destination of a copy."""
    if order != "C":
        arguments.check_choice("permute", "order", order, ("C", "F"))
    source = arguments.as_array(x)
    try:
        source = source.transpose(axes)
    except ValueError:
        checked_axes(axes, source.ndim)  # Says more than NumPy does.
        raise
    if dtype is not None and np.dtype(dtype) != source.dtype and not has_element(np.dtype(dtype)):
        # Only this finds the length of a text, or the unit of a time.
        source = source.astype(dtype)
        dtype = source.dtype
    if out is None:
        dtype = source.dtype if dtype is None else np.dtype(dtype)
        return source, new_array(source.shape, dtype, order)
    result = arguments.as_output("permute", out)
    if result.shape != source.shape:
        raise ValueError(f"permute: out has shape {result.shape}, but the result {source.shape}")
    if dtype is None:
        arguments.check_cast("permute", source.dtype, result.dtype)
    elif np.dtype(dtype) != result.dtype:
        raise TypeError(f"permute: dtype is {np.dtype(dtype)}, but out is of {result.dtype}")
    return source, result


def copied_pair(dst: Any, src: Any) -> tuple[Array, Array]:
    """A checked `copyto`: the destination, and the source in the same shape."""
    destination, source = arguments.as_output("copyto", dst, "dst"), arguments.as_array(src)
    arguments.check_cast("copyto", source.dtype, destination.dtype)
    if source.shape != destination.shape:
        source_strides(source.shape, source.strides, destination.shape)
        extra = max(source.ndim - destination.ndim, 0)
        source = np.broadcast_to(source[(0,) * extra + (...,)], destination.shape)
    return destination, source


def copy(destination: Array, source: Array) -> None:
    """Copy between checked arrays of one shape. NumPy is faster for a few items."""
    types = source.dtype, destination.dtype
    call = source.size > FEW_ITEMS and prepared(_build, types, (destination, source))
    if not call:
        np.copyto(destination, source, "unsafe")
    elif call.executable.allocations:
        call.run(call.bind((destination, source)))
    else:
        call.executable.execute(call.code, this_thread.scratch, destination, source)


def describe_permute(
    x: Any, axes: Any = None, *, out: Any = None, dtype: Any = None, order: str = "C"
) -> tuple[str, list[Report]]:
    if resident(x):
        copies = plan_permute(x, axes, out=out, dtype=dtype, order=order)[1]
        return "permute, on the GPU", [Report([str(launch) for _, launch, _ in copies])]
    return _describe("permute", *permuted_pair(x, axes, out, dtype, order)[::-1])


def describe_copyto(dst: Any, src: Any) -> tuple[str, list[Report]]:
    if resident(dst):
        return "copyto, on the GPU", [Report([str(x) for _, x, _ in plan_copyto(dst, src)])]
    return _describe("copyto", *copied_pair(dst, src))


def _describe(function: str, destination: Array, source: Array) -> tuple[str, list[Report]]:
    title = f"{function}: {source.dtype} -> {destination.dtype} {destination.shape}"
    if source.size <= FEW_ITEMS or not moves_in_tiles(destination.dtype, source.dtype):
        sizes = source.itemsize, destination.itemsize
        merged = plan_permutation(source.shape, source.strides, destination.strides, sizes)
        return title, [Report([f"{merged}, handed to NumPy"])]
    steps = report(Request(_build, (source.dtype, destination.dtype), (destination, source)))
    if len(steps.steps) > 1:
        title += ", through a temporary, since the arrays overlap"
    return title, [steps]


def _build(ir: Builder, values: list[Any], read: DType, written: DType) -> list[Value]:
    """The types are in the key because a fingerprint tells only NumPy's numbers apart."""
    if not moves_in_tiles(written, read):
        raise Unsupported(f"a copy from {read} to {written}")
    ir.add_any(op.Store(), *values)
    return []
