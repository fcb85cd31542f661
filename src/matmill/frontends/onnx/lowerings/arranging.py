"""Lowerings of the operators that make, view or rearrange tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from matmill.formats.elements import Array, is_real
from matmill.frontends.onnx.lowerings.quantizing import moved_codes
from matmill.frontends.onnx.site import (
    Site,
    axes_of,
    axis_of,
    check_shape,
    common_type,
    working_type,
)
from matmill.frontends.onnx.sizes import broadcast_shape
from matmill.frontends.onnx.tensors import Known, Tensor
from matmill.ir.promotion import INDEX
from matmill.layout.axes import ceil_div
from matmill.layout.sizes import Dim, hint, maximum, minimum
from matmill.weights.files.onnx import dtype_of

#: Exporters write a number from here up for the end of an axis.
_FAR = 10**9


def _shape(site: Site, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return Known.of_sizes(x.shape[start:end])


def _reshape(site: Site, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    (given,) = site.sizes(shape)
    lengths = list(given)
    for axis, own in enumerate(() if allowzero else x.shape[: len(lengths)]):
        if _means_to_copy(lengths[axis], own):
            lengths[axis] = own
    unknown = [axis for axis, length in enumerate(lengths) if length < 0]
    size, others = math.prod(x.shape), math.prod(n for n in lengths if n >= 0)
    is_one_unknown = len(unknown) == 1 and lengths[unknown[0]] == -1
    if is_one_unknown and others > 0:
        lengths[unknown[0]] = size // others
    if min(map(hint, lengths), default=0) < 0 or math.prod(map(hint, lengths)) != hint(size):
        old, new = tuple(map(hint, x.shape)), list(map(hint, given))
        raise ValueError(f"a tensor of {old} cannot have the shape {new}")
    return site.reshape(x, *lengths)


def _means_to_copy(length: int, own: int) -> bool:
    """A length of 0 does. Its guard holds also where both are 0, so that one graph serves."""
    if type(length) is not Dim:
        return length == 0
    return length >= 0 and minimum(own, 1) > minimum(length, 1)


def flattened(site: Site, x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.ndim else axis_of(x, axis)
    return site.reshape(x, math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _squeeze(site: Site, x: Tensor, axes: Any = None) -> Tensor:
    (given,) = site.constants(axes)
    dropped = (
        {axis_of(x, axis) for axis in given}
        if given
        else {i for i, n in enumerate(x.shape) if n == 1}
    )
    if any(x.shape[axis] != 1 for axis in dropped):
        raise ValueError(
            f"the axes {given} of the shape {tuple(map(hint, x.shape))} are not of length 1"
        )
    return site.index(x, *(0 if axis in dropped else slice(None) for axis in range(x.ndim)))


def _unsqueeze(site: Site, x: Tensor, axes: Any) -> Tensor:
    (given,) = site.constants(axes)
    new = axes_of(x, given, len(given))
    return site.index(
        x, *(None if axis in new else slice(None) for axis in range(x.ndim + len(new)))
    )


def _transpose(site: Site, x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return site.transpose(x, *(reversed(range(x.ndim)) if perm is None else perm))


def _concatenate(site: Site, *parts: Tensor, axis: int) -> Tensor:
    """ONNX Runtime ignores the other lengths of a part without elements."""
    kept = [x for x in parts if not any(type(n) is int and not n for n in x.shape)]
    return site.concatenate(kept or parts, axis)


def _split(
    site: Site, x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int | None = None
) -> Any:
    (lengths,), length = site.sizes(split), x.shape[axis_of(x, axis)]
    if not lengths:
        count = num_outputs or len(site.node.outputs)
        each = ceil_div(length, count) if num_outputs else length // count
        check_shape((count,))
        lengths = [each] * (len(site.node.outputs) - 1)
        lengths.append(
            length - each * len(lengths) if count == len(lengths) + 1 and num_outputs else each
        )
    return tuple(checked_split(site, x, axis, lengths))


def checked_split(site: Site, x: Tensor, axis: int, lengths: Sequence[int]) -> list[Tensor]:
    length = x.shape[axis_of(x, axis)]
    if any(n < 0 for n in lengths) or sum(lengths) != length:
        raise ValueError(f"an axis of {hint(length)} has no parts of {list(map(hint, lengths))}")
    return site.split(x, axis, lengths)


def _slice(
    site: Site, x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Tensor:
    axes, steps = site.constants(axes, steps)
    starts, ends = site.sizes(starts, ends)
    axes, entries = axes_of(x, axes or range(len(starts))), [slice(None)] * x.ndim
    for axis, *bounds in zip(axes, starts, ends, steps or [1] * len(axes), strict=True):
        entries[axis] = _clamped(x.shape[axis], *bounds)
    return site.index(x, *entries)


def _clamped(length: int, start: int, stop: int, step: int) -> slice:
    def place(given: int, lowest: int, highest: int) -> int:
        if type(given) is int and abs(given) >= _FAR and length < _FAR:
            return highest if given > 0 else lowest
        return minimum(maximum(given + length if given < 0 else given, lowest), highest)

    if not step:
        raise ValueError("its step is 0")
    step = max(-_FAR, min(step, _FAR)) if abs(step) > _FAR and length < _FAR else step
    if step > 0:
        first = place(start, 0, length)
        return slice(first, maximum(place(stop, 0, length), first), step)
    if not length > 0:
        return slice(None)
    first = place(start, 0, length - 1)
    last = minimum(place(stop, -1, length - 1), first)
    return slice(first, None if last < 0 else last, step)


def _expand(site: Site, x: Tensor, shape: Tensor) -> Tensor:
    return site.broadcast(x, broadcast_shape(x.shape, *site.sizes(shape)))


def _tile(site: Site, x: Tensor, repeats: Tensor) -> Tensor:
    (counts,) = site.sizes(repeats)
    pairs = list(zip(counts, x.shape, strict=True))
    spread = site.broadcast(
        site.index(x, *(None, slice(None)) * x.ndim), tuple(n for pair in pairs for n in pair)
    )
    return site.reshape(spread, *(a * b for a, b in pairs))


def _pad(
    site: Site, x: Tensor, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant"
) -> Tensor:
    (given,), (amounts,) = site.constants(axes), site.sizes(pads)
    chosen = axes_of(x, range(x.ndim) if given is None else given)
    if mode not in ("constant", "edge", "reflect", "wrap") or len(amounts) != 2 * len(chosen):
        raise ValueError(
            f"it has the mode {mode!a:.20}, and {len(amounts)} pads for {len(chosen)} axes"
        )
    widths, cuts = [(0, 0)] * x.ndim, [slice(None)] * x.ndim
    for axis, before, after in zip(chosen, amounts, amounts[len(chosen) :], strict=False):
        length = x.shape[axis]
        first = minimum(maximum(-before, 0), length)
        last = maximum(length + minimum(after, 0), first)
        whole = length + before + after
        ahead = minimum(maximum(before, 0), whole) if before + after < 0 else maximum(before, 0)
        cuts[axis], widths[axis] = slice(first, last), (ahead, whole - ahead - (last - first))
    filling = site.reshape(value) if hasattr(value, "ndim") else site.full((), value or 0, x.dtype)

    def padded(y: Tensor, value: Tensor) -> Tensor:
        return site.pad(site.index(y, *cuts), widths, value, mode)

    return (_is(filling, 0) and moved_codes(site, x, padded)) or padded(x, filling)


def _constant_of_shape(site: Site, shape: Tensor, *, value: Array | None = None) -> Tensor:
    filling = np.zeros((), np.float32) if value is None else value.reshape(())
    return site.broadcast(Known(filling), *site.sizes(shape))


def _range(
    site: Site, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1
) -> Tensor:
    dtype = common_type(start, limit, delta)
    start, limit, delta = (site.reshape(x) for x in (start, limit, delta))
    if is_real(dtype):
        m, wide = site.math(working_type(dtype)), site.math(np.float64)
        count = site.size(site.cast(wide.ceil(wide.divide(m.subtract(limit, start), delta)), INDEX))
    else:
        m, step = site.math(INDEX), site.constant(delta)
        span = site.size(m.subtract(limit, start))
        count = ceil_div(span if step > 0 else -span, abs(step))
    numbers = site.iota(maximum(count, 0))
    numbers = numbers if _is(delta, 1) else m.multiply(numbers, delta)
    return site.cast(numbers if _is(start, 0) else m.add(numbers, start), dtype)


def _is(x: Tensor, number: int) -> bool:
    return type(x) is Known and not x.is_symbolic and x.array.item() == number


def _diagonals(site: Site, x: Tensor) -> Tensor:
    rows, columns = x.shape[-2:]
    return site.math(INDEX).subtract(site.iota(columns), site.iota(rows, 1))


def _eye_like(site: Site, x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    return site.cast(
        site.math(INDEX).equal(_diagonals(site, x), k), dtype_of(dtype) if dtype else x.dtype
    )


def _triangle(site: Site, x: Tensor, k: Tensor = None, *, upper: int = 1) -> Tensor:
    test, last = "greater_equal" if upper else "less_equal", 0 if k is None else site.reshape(k)
    return site.math(x.dtype).where(site.step(test, INDEX, _diagonals(site, x), last), x, 0)


def _depth_to_space(site: Site, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), n = x.shape, blocksize
    depth = channels // (n * n)
    blocks, order = {
        "DCR": ((n, n, depth), (3, 4, 1, 5, 2)),
        "CRD": ((depth, n, n), (1, 4, 2, 5, 3)),
    }[mode]
    spread = site.transpose(site.reshape(x, batch, *blocks, height, width), 0, *order)
    return site.reshape(spread, batch, depth, height * n, width * n)


def _space_to_depth(site: Site, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), n = x.shape, blocksize
    blocks = site.reshape(x, batch, channels, height // n, n, width // n, n)
    order = {"DCR": (3, 5, 1), "CRD": (1, 3, 5)}[mode]
    return site.reshape(
        site.transpose(blocks, 0, *order, 2, 4), batch, channels * n * n, height // n, width // n
    )


LOWERINGS: dict[str, Callable[..., Any]] = {
    "Shape": _shape,
    "Size": lambda site, x: Known.of_sizes(math.prod(x.shape)),
    "Reshape": _reshape,
    "Flatten": flattened,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": _transpose,
    "Concat": _concatenate,
    "Split": _split,
    "Slice": _slice,
    "Expand": _expand,
    "Tile": _tile,
    "Pad": _pad,
    "ConstantOfShape": _constant_of_shape,
    "Range": _range,
    "EyeLike": _eye_like,
    "Trilu": _triangle,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
}
