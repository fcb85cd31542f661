"""Order statistics, averages, histograms and interpolation."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from matmill.frontends.numpy.decompositions.primitives import is_array, refuse_if
from matmill.frontends.numpy.tracers import apply


def _median(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    if not (is_array(a) and a.size and a.dtype.kind in "fiu") or type(axis) in (tuple, list):
        return NotImplemented
    rows = _sorted_rows(a, axis)
    length = rows.shape[-1]
    low, high = (rows[..., x] for x in ((length - 1) // 2, length // 2))
    middle = np.stack([low, high]).mean(0)
    middle = np.where(low == high, low, middle).astype(middle.dtype)  # Their sum may overflow.
    result = np.where(np.isnan(rows[..., -1]), np.nan, middle)
    if keepdims:
        return result.reshape((1,) * a.ndim) if axis is None else np.expand_dims(result, axis)
    return result[()] if not result.ndim else result


def _sorted_rows(a: Any, axis: Any) -> Any:
    return np.sort(a.ravel() if axis is None else np.moveaxis(a, axis, -1))


def _quantile(whole: int, a: Any, q: Any, axis: Any = None) -> Any:
    """By NumPy's default method. `whole` is the `q` of the largest value."""
    shares = q if type(q) in (list, tuple) else [q]
    if not (is_array(a) and a.size and a.dtype == np.float64) or type(axis) in (tuple, list):
        return NotImplemented
    if not (shares and all(isinstance(x, int | float) and 0 <= x <= whole for x in shares)):
        return NotImplemented
    rows, results = _sorted_rows(a, axis), []
    last = rows.shape[-1] - 1
    for share in shares:
        place = apply(np.asarray, share / whole * last)[()]
        below = np.floor(place)
        low, high = (rows[..., np.minimum(x, last).astype(np.intp)] for x in (below, below + 1))
        gap, part = high - low, place - below
        between = np.where(part < 0.5, low + gap * part, high - gap * (1 - part))
        results.append(np.where(np.isnan(rows[..., -1]), np.nan, between))
    return np.stack(results) if shares is q else results[0][()]


def _average(a: Any, axis: Any = None, weights: Any = None, returned: Any = False) -> Any:
    if not (is_array(a) and a.size and a.dtype.kind in "fiub") or type(axis) in (tuple, list):
        return NotImplemented
    if weights is None:
        mean = a.mean(axis)
        return (
            (mean, apply(np.full, mean.shape, a.size / mean.size, mean.dtype)[()])
            if returned
            else mean
        )
    if returned or not (is_array(weights) and weights.dtype.kind in "fiub"):
        return NotImplemented
    if weights.shape != a.shape:
        if axis is None or weights.shape != (a.shape[axis],):
            return NotImplemented
        weights = np.moveaxis(weights.reshape(-1, *[1] * (a.ndim - 1)), 0, axis)
    dtype = np.result_type(a.dtype, weights.dtype, *[np.float64] * (a.dtype.kind != "f"))
    total, message = weights.sum(axis, dtype), "Weights sum to zero, can't be normalized"
    apply(refuse_if, (total == 0).any(), ZeroDivisionError, message)
    return np.multiply(a.astype(dtype), weights.astype(dtype)).sum(axis) / total


def _ptp(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.subtract(np.max(a, axis, keepdims=keepdims), np.min(a, axis, keepdims=keepdims))


def _histogram(a: Any, bins: Any = 10) -> Any:
    """Of so many equal bins, from the least value to the largest."""
    if not (
        is_array(a) and a.size and a.dtype == np.float64 and isinstance(bins, int) and bins > 0
    ):
        return NotImplemented
    values, low, high = a.ravel(), a.min(), a.max()
    is_finite = np.isfinite(low) & np.isfinite(high)
    apply(refuse_if, ~is_finite, ValueError, "the autodetected range is not finite")
    margin = (low == high) * 0.5
    edges = apply(np.linspace, low - margin, high + margin, bins + 1)
    apply(refuse_if, (edges[:-1] >= edges[1:]).any(), ValueError, "Too many bins for data range")
    counts = apply(np.zeros, bins, np.intp)
    np.add.at(counts, np.searchsorted(edges[1:-1], values, "right"), 1)
    return counts, edges


def _interp(x: Any, xp: Any, fp: Any) -> Any:
    """The points must ascend, as NumPy asks too."""
    if not all(is_array(y) and y.ndim and y.dtype in (np.float64, np.int64) for y in (x, xp, fp)):
        return NotImplemented
    if xp.ndim != 1 or xp.shape != fp.shape or xp.size < 2:
        return NotImplemented
    x, xp, fp = (y.astype(np.float64, copy=False) for y in (x, xp, fp))
    left = np.searchsorted(xp[1:-1], x, "right")
    slope, start, end = ((fp[1:] - fp[:-1]) / (xp[1:] - xp[:-1]))[left], fp[left], fp[1:][left]
    distance = x - xp[left]
    between = slope * distance + start
    # An infinity is approached from the other side, or else stays if it is on both.
    between = np.where(np.isnan(between), slope * (x - xp[1:][left]) + end, between)
    between = np.where(
        (distance == 0) | (np.isnan(between) & (start == end) & (x == x)), start, between
    )
    return np.where(x < xp[0], fp[0], np.where(x >= xp[-1], fp[-1], between))


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    np.median: _median,
    np.quantile: functools.partial(_quantile, 1),
    np.percentile: functools.partial(_quantile, 100),
    np.average: _average,
    np.ptp: _ptp,
    np.histogram: _histogram,
    np.interp: _interp,
}
