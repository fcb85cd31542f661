"""Lowerings of resizing, one axis at a time, and of sampling on a grid."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from matmill.formats.elements import is_real
from matmill.frontends.onnx.lowerings.quantizing import saturated
from matmill.frontends.onnx.site import Math, Site, axes_of, check_shape
from matmill.frontends.onnx.tensors import Tensor
from matmill.ir import operators as op
from matmill.ir.promotion import INDEX
from matmill.layout.sizes import bounds_of, hint, maximum

_FLOAT, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
#: A length times a scale with such a denominator is exact, and so has a formula.
_FINEST_SCALE = 64
#: How far a filter reaches on each side.
_SUPPORTS = {"linear": 1, "cubic": 2}
#: With these, a whole scale takes each entry so many times.
_REPEATING = {
    ("asymmetric", "floor"),
    *itertools.product(
        ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric"),
        ("round_prefer_floor", "round_prefer_ceil"),
    ),
}


class _Axis(NamedTuple):
    axis: int
    length: int
    outputs: int
    #: None if the count was given. Then the arithmetic is exact, and so are its ties.
    scale: float | None
    region: tuple[float, float] = (0.0, 1.0)


class _Method(NamedTuple):
    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    antialias: int = 0
    extrapolation_value: float = 0.0


def _sources(site: Site, axis: _Axis, transformation: str) -> Tensor:
    """Where in the input each result lies."""
    _, length, count, scale, (start, end) = axis
    m, places = site.math(_DOUBLE if scale is None else _FLOAT), site.iota(count)

    def unscaled(x: Tensor) -> Tensor:
        return m.divide(m.multiply(x, length), count) if scale is None else m.divide(x, scale)

    exact = count if scale is None else m.multiply(length, scale)
    is_single = site.math(INDEX).less_equal(count, 1)
    match transformation:
        case "asymmetric":
            return unscaled(places)
        case "tf_half_pixel_for_nn":
            return unscaled(m.add(places, 0.5))
        case "align_corners" | "tf_crop_and_resize":
            spread = m.divide(m.multiply(places, length - 1), maximum(count - 1, 1))
            if transformation == "align_corners":
                return spread
            first = m.multiply(m.where(is_single, (start + end) / 2, start), length - 1)
            return m.add(m.multiply(spread, end - start), first)
    centred = m.subtract(unscaled(m.add(places, 0.5)), 0.5)
    if transformation == "half_pixel_symmetric":
        return m.add(
            centred, m.multiply(m.subtract(1, m.divide(count, exact)), m.multiply(length, 0.5))
        )
    return {
        "half_pixel": lambda: centred,
        "pytorch_half_pixel": lambda: m.where(is_single, 0, centred),
    }[transformation]()


def _rounded(m: Math, x: Tensor, nearest_mode: str) -> Tensor:
    if nearest_mode == "round_prefer_floor":
        return m.ceil(m.subtract(x, 0.5))
    if nearest_mode == "round_prefer_ceil":
        return m.floor(m.add(x, 0.5))
    return {"floor": m.floor, "ceil": m.ceil}[nearest_mode](x)


def _filter(m: Math, distance: Tensor, mode: str, a: float) -> Tensor:
    """The weight of an entry that lies so far away. The cubic is Keys'."""
    if mode == "linear":
        return m.maximum(m.subtract(1, distance), 0)
    near, far = (
        reduce(lambda total, term: m.add(m.multiply(total, distance), term), terms)
        for terms in ((a + 2, -a - 3, 0, 1), (a, -5 * a, 8 * a, -4 * a))
    )
    return m.where(m.less(distance, 1), near, m.where(m.less(distance, 2), far, 0))


def _blended(site: Site, x: Tensor, axis: _Axis, sources: Tensor, how: _Method) -> Tensor:
    m, shrink = site.math(_DOUBLE), 1.0
    if how.antialias:
        shrink = min(axis.scale or int(axis.outputs) / int(axis.length), 1.0)
    reach, column = math.ceil(_SUPPORTS[how.mode] / shrink), site.index(sources, ..., None)
    taps = m.add(m.floor(column), m.subtract(site.iota(2 * reach), reach - 1))
    weights = _filter(
        m, m.multiply(m.absolute(m.subtract(taps, column)), shrink), how.mode, how.cubic_coeff_a
    )
    inside = m.clip(taps, 0, axis.length - 1)
    if how.exclude_outside:
        weights = m.where(m.equal(taps, inside), weights, 0)
    if how.exclude_outside or how.antialias:
        weights = m.divide(weights, site.reduce("sum", weights, [1]))
    shape = [axis.outputs if i == axis.axis else n for i, n in enumerate(x.shape)]
    return site.add(op.Blend(axis.axis), x, site.cast(inside, INDEX), weights, shape=shape)


def _resized(site: Site, x: Tensor, axis: _Axis, how: _Method) -> Tensor:
    transformation = how.coordinate_transformation_mode
    times = axis.scale or (hint(axis.length) and hint(axis.outputs) / hint(axis.length))
    repeats = how.mode == "nearest" and (transformation, how.nearest_mode) in _REPEATING
    excess = axis.outputs - int(times) * axis.length
    is_whole = times == int(times) > 0 and bounds_of(excess) == (0, 0)
    if is_whole and times == 1 and not transformation.startswith("tf_"):
        return x
    if is_whole and repeats:
        shape = [axis.outputs if i == axis.axis else n for i, n in enumerate(x.shape)]
        return site.add(op.Repeat(axis.axis), x, int(times), shape=shape)
    sources = _sources(site, axis, transformation)
    m = site.math(sources.dtype)
    if how.mode == "nearest":
        nearest = m.clip(_rounded(m, sources, how.nearest_mode), 0, axis.length - 1)
        x = site.take(x, site.cast(nearest, INDEX), axis.axis)
    else:
        x = _blended(site, x, axis, sources, how)
    return x


def _extrapolated(site: Site, x: Tensor, axis: _Axis, how: _Method) -> Tensor:
    sources = _sources(site, axis, how.coordinate_transformation_mode)
    m = site.math(sources.dtype)
    is_inside = m.equal(m.clip(sources, 0, axis.length - 1), sources)
    is_inside = site.index(is_inside, ..., *[None] * (x.ndim - 1 - axis.axis))
    return site.math(x.dtype).where(is_inside, x, how.extrapolation_value)


def _scaled(site: Site, length: int, scale: float) -> int:
    top, bottom = scale.as_integer_ratio()
    if scale <= 0:
        raise ValueError(f"it has a scale of {scale}")
    if bottom <= _FINEST_SCALE:
        return length * top // bottom
    return site.size(site.cast(site.math(_FLOAT).multiply(length, scale), INDEX))


def _resize_axes(site: Site, x: Tensor, axes: Sequence[_Axis], how: _Method) -> Tensor:
    """The last axis is the slow one, and so goes where the tensor is smallest."""
    if how.mode != "nearest" and how.mode not in _SUPPORTS:
        raise ValueError(f"it has the mode {how.mode!a:.20}")
    check_shape(tuple(y.outputs for y in axes))
    dtype, ordered = x.dtype, sorted(axes, key=lambda y: y.axis)
    if how.mode != "nearest":
        x = site.cast(x, _DOUBLE if dtype == _DOUBLE else _FLOAT)
    last_grows = ordered and hint(ordered[-1].outputs) >= hint(ordered[-1].length)
    for axis in reversed(ordered) if last_grows else ordered:
        x = _resized(site, x, axis, how)
    for axis in axes if how.coordinate_transformation_mode == "tf_crop_and_resize" else ():
        x = _extrapolated(site, x, axis, how)
    if dtype.kind in "iu" and x.dtype != dtype:
        return saturated(site, x, None, dtype)
    return site.cast(x, dtype)


def _upsample(site: Site, x: Tensor, scales: Any, *, mode: str = "nearest") -> Tensor:
    """Where this shrinks, ONNX Runtime rounds up."""
    (factors,) = site.constants(scales)
    for number, (length, scale) in reversed(list(enumerate(zip(x.shape, factors, strict=True)))):
        if scale != 1:
            how = _Method(mode.removeprefix("bi"), "asymmetric", "ceil" if scale < 1 else "floor")
            axis = _Axis(number, length, _scaled(site, length, scale), scale)
            x = _resize_axes(site, x, [axis], how)
    return x


def _resize(
    site: Site, x: Tensor, roi: Tensor = None, scales: Tensor = None, sizes: Tensor = None, *,
    axes: Sequence[int] = (), keep_aspect_ratio_policy: str = "stretch", **method: Any,
) -> Tensor:  # fmt: skip
    if site.opset < 11:
        return _upsample(site, x, roi, **method)
    how, chosen = _Method(**method), axes_of(x, axes or range(x.ndim))
    crops = how.coordinate_transformation_mode == "tf_crop_and_resize"
    (factors, region), (counts,) = site.constants(scales, roi if crops else None), site.sizes(sizes)
    lengths = [x.shape[axis] for axis in chosen]
    if bool(factors) == bool(counts):
        raise ValueError("it must have either scales or sizes")
    if counts and keep_aspect_ratio_policy != "stretch":
        choose = {"not_larger": min, "not_smaller": max}[keep_aspect_ratio_policy]
        ratios = (int(count) / int(length) for count, length in zip(counts, lengths, strict=True))
        factors = [choose(ratios)] * len(chosen)
        counts = [int(factors[0] * int(length) + 0.5) for length in lengths]
    counts = counts or [_scaled(site, *pair) for pair in zip(lengths, factors, strict=True)]
    region = region or [0.0] * len(chosen) + [1.0] * len(chosen)
    regions = zip(region[: len(chosen)], region[len(chosen) :], strict=True)
    each = zip(chosen, lengths, counts, factors or [None] * len(chosen), regions, strict=True)
    return _resize_axes(site, x, list(map(_Axis._make, each)), how)


def _reflected(m: Math, x: Tensor, length: int, align_corners: int) -> Tensor:
    low, span = (0, maximum(length - 1, 1)) if align_corners else (-0.5, length)
    return m.add(
        m.subtract(span, m.absolute(m.subtract(m.remainder(m.subtract(x, low), 2 * span), span))),
        low,
    )


def _grid_sample(
    site: Site,
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    """Each corner of a cell is one gather, with the channels innermost."""
    m, whole, mode = site.wide_math(grid), site.math(INDEX), mode.removeprefix("bi")
    if (
        padding_mode not in ("zeros", "border", "reflection")
        or not x.ndim == grid.ndim == grid.shape[-1] + 2
        or not is_real(x.dtype)
    ):
        raise ValueError("its grid, type or padding_mode does not suit")

    def taps(coordinate: Tensor, length: int) -> list[tuple[Tensor, Any]]:
        """The places along one axis, with their weights."""
        stretched = m.multiply(m.add(coordinate, 1), length - 1 if align_corners else length)
        source = m.multiply(stretched if align_corners else m.subtract(stretched, 1), 0.5)
        found = []
        for shift in [0] if mode == "nearest" else range(1 - _SUPPORTS[mode], 1 + _SUPPORTS[mode]):
            tap = m.rint(source) if mode == "nearest" else m.add(m.floor(source), shift)
            weight, mirrored = 1, tap
            if mode != "nearest":
                weight = _filter(m, m.absolute(m.subtract(tap, source)), mode, -0.75)
            if padding_mode == "reflection":
                mirrored = _reflected(m, tap, length, align_corners)
            inside = m.fmin(m.fmax(mirrored, 0), length - 1)
            weight = m.where(m.equal(inside, tap), weight, 0) if padding_mode == "zeros" else weight
            found.append((site.cast(inside, INDEX), weight))
        return found

    batch, channels, *lengths = x.shape
    pixels, total = site.reshape(site.moved(x, 1, -1), batch * math.prod(lengths), channels), None
    axes = [
        taps(site.index(grid, ..., len(lengths) - 1 - i), length)
        for i, length in enumerate(lengths)
    ]
    for corner in itertools.product(*axes):
        flat, weight = site.iota(batch, len(lengths)), site.full((), 1, m.dtype)
        for (place, own), length in zip(corner, lengths, strict=True):
            flat, weight = whole.add(whole.multiply(flat, length), place), m.multiply(weight, own)
        term = site.wide_math(x).multiply(site.take(pixels, flat, 0), site.index(weight, ..., None))
        total = term if total is None else site.wide_math(x).add(total, term)
    return site.moved(site.cast(total, x.dtype), -1, 1)


LOWERINGS: dict[str, Callable[..., Any]] = {
    "Resize": _resize,
    "Upsample": _upsample,
    "GridSample": _grid_sample,
}
