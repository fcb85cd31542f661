"""Lowerings of pooling."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from matmill.formats.elements import is_real
from matmill.frontends.onnx.lowerings.arithmetic import power
from matmill.frontends.onnx.lowerings.quantizing import moved_codes
from matmill.frontends.onnx.lowerings.windows import extents
from matmill.frontends.onnx.site import Site
from matmill.frontends.onnx.tensors import Known, Tensor
from matmill.ir import operators as op
from matmill.ir.promotion import INDEX
from matmill.layout.axes import Shape, ceil_div
from matmill.layout.extent import Extent
from matmill.layout.sizes import hint, minimum

#: The indices of a maximum take a step for each tap.
_MOST_TAPS = 1024


def _outputs(axis: Extent, ceil_mode: int) -> int:
    """No window starts in the padding at the end."""
    if not ceil_mode:
        return axis.outputs
    count = ceil_div(axis.length + axis.before + axis.after - axis.reach, axis.stride) + 1
    return minimum(count, ceil_div(axis.length + axis.before, axis.stride))


def _padded(site: Site, x: Tensor, axes: Sequence[Extent], ceil_mode: int, beyond: Any) -> Tensor:
    return site.pad(
        x, [(y.before, y.after + bool(ceil_mode) * (y.stride - 1)) for y in axes], beyond
    )


def _pooled(
    site: Site,
    function: Any,
    x: Tensor,
    axes: Sequence[Extent],
    ceil_mode: int,
    outputs: Shape,
    divisor: int = 1,
) -> Tensor:
    """The greatest value of each window, or its sum over the divisor."""
    if any(count < 1 for count in outputs):
        raise ValueError(f"its windows are larger than its input of {tuple(map(hint, x.shape))}")
    _, kernel, strides, dilations, *_ = zip(*axes, strict=True)
    least = -math.inf if is_real(x.dtype) else np.iinfo(x.dtype).min
    padded = _padded(site, x, axes, ceil_mode, least if function == "max" else 0)
    pool = op.Pool(function, kernel, strides, (0,) * len(axes), dilations, divisor=divisor)
    return site.add(pool, padded, outputs, shape=(*x.shape[: -len(axes)], *outputs))


def _max_pool(
    site: Site, x: Tensor, *, ceil_mode: int = 0, storage_order: int = 0, **windows: Any
) -> Any:
    axes = extents(x, **windows)
    outputs = tuple(_outputs(y, ceil_mode) for y in axes)

    def pooled(y: Tensor, zero: Tensor = None) -> Tensor:
        return _pooled(site, "max", y, axes, ceil_mode, outputs)

    greatest = moved_codes(site, x, pooled) or pooled(x)
    if not site.wants(1):
        return greatest
    return greatest, _places_of(site, greatest, x, axes, ceil_mode, storage_order)


def _places_of(
    site: Site, greatest: Tensor, x: Tensor, axes: Sequence[Extent], ceil_mode: int, is_turned: int
) -> Tensor:
    """The first place in each window that has its greatest value."""
    if math.prod(y.taps for y in axes) > _MOST_TAPS:
        raise NotImplementedError(f"it gives indices in windows of more than {_MOST_TAPS} values")
    order = (0, 1, *(range(x.ndim - 1, 1, -1) if is_turned else range(2, x.ndim)))
    places = site.reshape(site.iota(math.prod(x.shape)), *(x.shape[i] for i in order))
    places = _padded(site, site.transpose(places, *order), axes, ceil_mode, -1)
    m = site.math(x.dtype if is_real(x.dtype) else np.float32)
    values = _padded(site, site.cast(x, m.dtype), axes, ceil_mode, math.nan)
    found: Any = -1
    for taps in itertools.product(*(reversed(range(y.taps)) for y in axes)):
        own = [
            slice(tap * y.dilation, tap * y.dilation + (n - 1) * y.stride + 1, y.stride)
            for tap, n, y in zip(taps, greatest.shape[2:], axes, strict=True)
        ]
        is_it = m.equal(site.index(values, ..., *own), greatest)
        found = site.math(INDEX).where(is_it, site.index(places, ..., *own), found)
    return found


def average_pool(
    site: Site, x: Tensor, *, ceil_mode: int = 0, count_include_pad: int = 0, **windows: Any
) -> Tensor:
    axes, m = extents(x, **windows), site.wide_math(x)
    outputs = tuple(_outputs(y, ceil_mode) for y in axes)
    counted = (
        [y._replace(length=y.length + y.before + y.after, before=0, after=0) for y in axes]
        if count_include_pad
        else axes
    )
    if not any(y.before or y.after or (ceil_mode and y.stride > 1) for y in counted):
        return _pooled(site, "mean", x, axes, ceil_mode, outputs, math.prod(y.taps for y in axes))
    if count_include_pad and ceil_mode and any(y.dilation > 1 and y.stride > 1 for y in axes):
        raise NotImplementedError("ONNX and ONNX Runtime differ on what its last windows count")
    ones = site.full(tuple(y.length for y in counted), 1, m.dtype)
    counts = _pooled(site, "mean", ones, counted, ceil_mode, outputs)
    return site.cast(
        m.divide(_pooled(site, "mean", site.cast(x, m.dtype), axes, ceil_mode, outputs), counts),
        x.dtype,
    )


def _norm(site: Site, x: Tensor, p: int, total: Callable[[Tensor], Tensor]) -> Tensor:
    powers = power(site, site.wide_math(x).absolute(x), Known(p))
    return site.cast(power(site, total(powers), Known(1 / p)), x.dtype)


def _lp_pool(site: Site, x: Tensor, *, p: int = 2, ceil_mode: int = 0, **windows: Any) -> Tensor:
    axes = extents(x, **windows)
    outputs = tuple(_outputs(y, ceil_mode) for y in axes)
    return _norm(site, x, p, lambda y: _pooled(site, "mean", y, axes, ceil_mode, outputs))


def global_pool(function: str, site: Site, x: Tensor) -> Tensor:
    return site.reduce(function, x, range(2, x.ndim))


LOWERINGS: dict[str, Callable[..., Any]] = {
    "MaxPool": _max_pool,
    "AveragePool": average_pool,
    "LpPool": _lp_pool,
    "GlobalAveragePool": partial(global_pool, "mean"),
    "GlobalMaxPool": partial(global_pool, "max"),
    "GlobalLpPool": lambda site, x, *, p=2: _norm(site, x, p, partial(global_pool, "sum", site)),
}
