"""Arrays that are put together from others, and small products."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from matmill.api.conv import conv
from matmill.frontends.numpy.decompositions.primitives import is_array, is_mask, writeable_diagonal
from matmill.frontends.numpy.tracers import apply


def _nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if not (is_array(x) and x.ndim and x.dtype.kind == "f"):
        return NotImplemented
    result, info = x.copy("K"), np.finfo(x.dtype)
    result[np.isnan(x)] = nan
    result[x == np.inf] = info.max if posinf is None else posinf
    result[x == -np.inf] = info.min if neginf is None else neginf
    return result


def _choose_by_conditions(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    are_lists = {type(condlist), type(choicelist)} <= {list, tuple}
    if not (are_lists and 0 < len(condlist) == len(choicelist) and all(map(is_mask, condlist))):
        return NotImplemented
    if not all(is_array(x) or np.isscalar(x) for x in (*choicelist, default)):
        return NotImplemented
    result = apply(np.asarray, default, np.result_type(*choicelist, default))
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        result = np.where(condition, apply(np.asarray, choice, result.dtype), result)
    return result


def _diag(v: Any, k: Any = 0) -> Any:
    if not is_array(v) or v.ndim not in (1, 2):
        return NotImplemented
    if v.ndim == 2:
        return v.diagonal(k)
    result = apply(np.zeros, (v.shape[0] + abs(k),) * 2, v.dtype)
    apply(writeable_diagonal, result[max(-k, 0) :, max(k, 0) :])[...] = v
    return result


def _fill_diagonal(a: Any, val: Any) -> Any:
    if a.ndim != 2 or np.shape(val) not in ((), (min(a.shape),)):
        return NotImplemented
    apply(writeable_diagonal, a)[...] = val
    return None


def _append(arr: Any, values: Any, axis: Any = None) -> Any:
    """Versions of NumPy differ on the type that a Python number brings."""
    if not is_array(arr):
        return NotImplemented
    other = apply(np.asarray, values)
    if values.__class__ in (int, float) and np.result_type(arr.dtype, other.dtype) != arr.dtype:
        return NotImplemented
    return np.concatenate((arr.ravel(), other.ravel()) if axis is None else (arr, other), axis or 0)


def _trace(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Any:
    return np.diagonal(a, offset, axis1, axis2).sum(-1)


def _meshgrid(*vectors: Any, indexing: Any = "xy") -> Any:
    if indexing not in ("xy", "ij") or not all(map(is_array, vectors)):
        return NotImplemented
    axes = list(range(len(vectors)))
    axes[:2] = axes[1::-1] if indexing == "xy" else axes[:2]
    shape = tuple(vectors[axis].size for axis in axes)
    lines = (
        x.reshape(-1, *[1] * (len(axes) - 1 - axis)) for x, axis in zip(vectors, axes, strict=True)
    )
    return tuple(np.broadcast_to(x, shape).copy() for x in lines)


def _inner(a: Any, b: Any, /) -> Any:
    if not (is_array(a) and is_array(b) and a.ndim and 1 <= b.ndim <= 2):
        return NotImplemented
    return np.dot(a, b.T)


def _float_range(start: Any, stop: Any = None, step: Any = 1) -> Any:
    start, stop = (0, start) if stop is None else (start, stop)
    kinds = [x.__class__ for x in (start, stop, step)]
    if not set(kinds) <= {int, float, np.float64} or set(kinds) == {int} or not step:
        return NotImplemented
    count = apply(max, math.ceil((stop - start) / step), 0)
    return apply(np.arange, count, dtype=np.float64) * (start + step - start) + start


def _divmod(a: Any, b: Any, /) -> Any:
    return (np.floor_divide(a, b), np.remainder(a, b)) if is_array(a) else NotImplemented


def _cross(a: Any, b: Any) -> Any:
    if not all(is_array(x) and x.shape[-1:] == (3,) and x.dtype.kind in "fi" for x in (a, b)):
        return NotImplemented
    pairs = (1, 2), (2, 0), (0, 1)
    return np.stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in pairs], -1)


def _convolve(a: Any, v: Any, mode: Any = "full") -> Any:
    """Of a signal with a kernel that is no longer."""
    if not all(is_array(x) and x.ndim == 1 and x.dtype in (np.float32, np.float64) for x in (a, v)):
        return NotImplemented
    if mode not in ("full", "same", "valid") or not 0 < v.size <= a.size:
        return NotImplemented
    padding = {"full": v.size - 1, "same": v.size // 2, "valid": 0}[mode]
    result = conv(a[None], v[None, None, ::-1], padding=padding)[0]
    return result[: a.size] if mode == "same" else result


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((np.trace, np.ndarray.trace), _trace),
    **dict.fromkeys((divmod, np.divmod), _divmod),
    np.nan_to_num: _nan_to_num,
    np.select: _choose_by_conditions,
    np.append: _append,
    np.diag: _diag,
    np.fill_diagonal: _fill_diagonal,
    np.meshgrid: _meshgrid,
    np.inner: _inner,
    np.cross: _cross,
    np.convolve: _convolve,
    np.arange: _float_range,
}
