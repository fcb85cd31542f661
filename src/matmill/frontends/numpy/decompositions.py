"""Functions without a lowering, in terms of others. They run on tracers, as a body does.

Ours give NotImplemented for arguments that they are not for. Some of NumPy's are Python that can be
traced as it is.
"""

import functools
import inspect
import math
import operator
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from matmill.frontends.numpy.copies import function_like
from matmill.frontends.numpy.interception import replacement_for
from matmill.frontends.numpy.pytrees import Arguments, Options
from matmill.frontends.numpy.recording import Abandoned, Recording
from matmill.frontends.numpy.redirects import redirected
from matmill.frontends.numpy.tracers import apply
from matmill.lazy import remembered

#: `tests/frontends/numpy/test_everyday.py` tries each.
_TRACED = """angle append atleast_1d atleast_2d atleast_3d column_stack corrcoef cov
diff dstack fliplr flipud gradient isclose isneginf isposinf linalg.norm
polyval rot90 sinc trapezoid tri""".split()


def select(x: Any, mask: Any, count: Any) -> Any:
    """The values where a mask of the same shape is true, or with None their flat positions."""
    return np.flatnonzero(mask) if x is None else x[mask]


def writeable_diagonal(a: Any) -> Any:
    return np.einsum("ii->i", a[: a.shape[1], : a.shape[0]])


def _is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray)


def _is_mask(x: Any) -> bool:
    return _is_array(x) and x.dtype == np.bool_ and x.ndim > 0


def _count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    is_scalar_an_int = type(np.count_nonzero([1])) is int  # Before NumPy 2.3.
    if not _is_array(a):
        return NotImplemented
    count = (a != 0 if a.dtype != np.bool_ else a).sum(axis, np.intp, keepdims=keepdims)
    return apply(int, count) if is_scalar_an_int and axis is None and not keepdims else count


def _flatnonzero(a: Any) -> Any:
    if not (_is_array(a) and a.ndim):
        return NotImplemented
    mask = a if a.dtype == np.bool_ else a != 0
    return apply(select, None, mask, mask.sum())


def _nonzero(a: Any) -> Any:
    if (rest := _flatnonzero(a)) is NotImplemented:
        return rest
    indices = []
    for length in a.shape[:0:-1]:
        outer = rest // length
        rest, indices = outer, [rest - outer * length, *indices]
    return rest, *indices


def _argwhere(a: Any) -> Any:
    indices = _nonzero(a)
    return indices if indices is NotImplemented else np.stack(indices).T


def _get_item(x: Any, index: Any) -> Any:
    if _is_array(x) and _is_mask(index) and index.shape == x.shape:
        return apply(select, x, index, index.sum())
    entries = _without_masks(x, index)
    return NotImplemented if entries is None else apply(operator.getitem, x, entries)


def _set_item(x: Any, index: Any, value: Any) -> Any:
    is_whole = _is_mask(index) and index.ndim == x.ndim
    entries = None if is_whole and np.ndim(value) > 1 else _without_masks(x, index)
    if entries is None or (
        is_whole and np.ndim(value) and np.size(value) not in (1, np.size(entries[0]))
    ):
        return NotImplemented
    return apply(operator.setitem, x, entries, value)


def _without_masks(x: Any, index: Any) -> tuple[Any, ...] | None:
    """The same index with arrays of positions, if it has masks and they fit."""
    entries = index if type(index) is tuple else (index,)
    if not (_is_array(x) and any(map(_is_mask, entries))):
        return None
    ranks = [y.ndim if _is_mask(y) else y is not None and y is not ... for y in entries]
    axis, plain = 0, []
    for entry, rank in zip(entries, ranks, strict=True):
        if _is_mask(entry) and entry.shape != x.shape[axis : axis + rank]:
            return None
        plain += np.nonzero(entry) if _is_mask(entry) else [entry]
        axis += x.ndim - sum(ranks) if entry is ... else rank
    return tuple(plain)


def _bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    if not (_is_array(x) and x.ndim == 1 and x.dtype.kind in "iu" and x.dtype != np.uint64):
        return NotImplemented
    is_weighted = _is_array(weights) and weights.shape == x.shape
    if not (weights is None or (is_weighted and np.can_cast(weights.dtype, np.float64))):
        return NotImplemented
    if not x.size or minlength < 0:
        return NotImplemented
    # A negative length raises the ValueError that a negative number should.
    length = np.where(x.min() < 0, -1, np.maximum(x.max().astype(np.intp) + 1, minlength))[()]
    counts = apply(np.zeros, length, np.float64 if is_weighted else np.intp)
    np.add.at(counts, x, weights if is_weighted else 1)
    return counts


def _median(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    if not (_is_array(a) and a.size and a.dtype.kind in "fiu") or type(axis) in (tuple, list):
        return NotImplemented
    rows = np.sort(a.ravel() if axis is None else np.moveaxis(a, axis, -1))
    length = rows.shape[-1]
    low, high = (rows[..., x] for x in ((length - 1) // 2, length // 2))
    middle = np.stack([low, high]).mean(0)
    middle = np.where(low == high, low, middle).astype(middle.dtype)  # Their sum may overflow.
    result = np.where(np.isnan(rows[..., -1]), np.nan, middle)
    if keepdims:
        return result.reshape((1,) * a.ndim) if axis is None else np.expand_dims(result, axis)
    return result[()] if not result.ndim else result


def _average(a: Any, axis: Any = None, weights: Any = None, returned: Any = False) -> Any:
    """Without weights. Their sum would have to be looked at, since zero raises."""
    if weights is not None or not (_is_array(a) and a.size):
        return NotImplemented
    mean = a.mean(axis)
    return (
        (mean, apply(np.full, mean.shape, a.size / mean.size, mean.dtype)[()]) if returned else mean
    )


def _ptp(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.subtract(np.max(a, axis, keepdims=keepdims), np.min(a, axis, keepdims=keepdims))


def _nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if not (_is_array(x) and x.ndim and x.dtype.kind == "f"):
        return NotImplemented
    result, info = x.copy("K"), np.finfo(x.dtype)
    result[np.isnan(x)] = nan
    result[x == np.inf] = info.max if posinf is None else posinf
    result[x == -np.inf] = info.min if neginf is None else neginf
    return result


def _choose_by_conditions(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    are_lists = {type(condlist), type(choicelist)} <= {list, tuple}
    if not (are_lists and 0 < len(condlist) == len(choicelist) and all(map(_is_mask, condlist))):
        return NotImplemented
    if not all(_is_array(x) or np.isscalar(x) for x in (*choicelist, default)):
        return NotImplemented
    result = apply(np.asarray, default, np.result_type(*choicelist, default))
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        result = np.where(condition, apply(np.asarray, choice, result.dtype), result)
    return result


def _diag(v: Any, k: Any = 0) -> Any:
    if not _is_array(v) or v.ndim not in (1, 2):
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


def _trace(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Any:
    return np.diagonal(a, offset, axis1, axis2).sum(-1)


def _meshgrid(*vectors: Any, indexing: Any = "xy") -> Any:
    if indexing not in ("xy", "ij") or not all(map(_is_array, vectors)):
        return NotImplemented
    axes = list(range(len(vectors)))
    axes[:2] = axes[1::-1] if indexing == "xy" else axes[:2]
    shape = tuple(vectors[axis].size for axis in axes)
    lines = (
        x.reshape(-1, *[1] * (len(axes) - 1 - axis)) for x, axis in zip(vectors, axes, strict=True)
    )
    return tuple(np.broadcast_to(x, shape).copy() for x in lines)


def _inner(a: Any, b: Any, /) -> Any:
    if not (_is_array(a) and _is_array(b) and a.ndim and 1 <= b.ndim <= 2):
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
    return (np.floor_divide(a, b), np.remainder(a, b)) if _is_array(a) else NotImplemented


def _standardized(x: Any, loc: Any, scale: Any) -> Any:
    """For `scipy.stats`, which gives NaN for a scale that is not positive."""
    x, loc, scale = (apply(np.asarray, y) for y in (x, loc, scale))
    if any(y.dtype not in (np.float64, np.int64) for y in (x, loc, scale)):
        return None
    return (x - loc) / np.where(scale > 0, scale, np.nan), scale


def _of_the_normal(name: str, x: Any, loc: Any = 0, scale: Any = 1) -> Any:
    if (pair := _standardized(x, loc, scale)) is None:
        return NotImplemented
    z, scale = pair
    if name in ("cdf", "sf"):
        return sys.modules["scipy.special"].ndtr(z if name == "cdf" else -z)
    if name == "pdf":
        return np.exp(-(z * z) / 2) / math.sqrt(math.tau) / scale
    return -(z * z) / 2 - math.log(math.tau) / 2 - np.log(scale)


_OURS: dict[Any, Callable[..., Any]] = {
    operator.getitem: _get_item,
    operator.setitem: _set_item,
    **dict.fromkeys((np.nonzero, np.ndarray.nonzero, np.where), _nonzero),
    **dict.fromkeys((np.trace, np.ndarray.trace), _trace),
    **dict.fromkeys((divmod, np.divmod), _divmod),
    np.flatnonzero: _flatnonzero,
    np.argwhere: _argwhere,
    np.count_nonzero: _count_nonzero,
    np.bincount: _bincount,
    np.median: _median,
    np.average: _average,
    np.ptp: _ptp,
    np.nan_to_num: _nan_to_num,
    np.select: _choose_by_conditions,
    np.diag: _diag,
    np.fill_diagonal: _fill_diagonal,
    np.meshgrid: _meshgrid,
    np.inner: _inner,
    np.arange: _float_range,
}


@functools.cache
def _numpys() -> dict[Any, Callable[..., Any]]:
    """Copies of NumPy's functions, with their calls redirected."""
    table = {}
    for function in (operator.attrgetter(name)(np) for name in _TRACED):
        own = inspect.unwrap(function)
        table[function] = function_like(own, own.__globals__, own.__closure__)
        table[function].__code__ = redirected(own, replacement_for)
    return table


def _ours(function: Callable[..., Any]) -> Callable[..., Any] | None:
    stats, owner = sys.modules.get("scipy.stats"), getattr(function, "__self__", None)
    if stats and owner is stats.norm and function.__name__ in ("cdf", "sf", "pdf", "logpdf"):
        return functools.partial(_of_the_normal, function.__name__)
    return _OURS.get(function)


def has(function: Callable[..., Any]) -> bool:
    return function in _numpys() or _ours(function) is not None


def attempt(
    recording: Recording, function: Callable[..., Any], arguments: Arguments, options: Options
) -> Any:
    """The call's result, or NotImplemented."""
    if (ours := _ours(function)) and accepts(ours, len(arguments), *options):
        return ours(*arguments, **options)
    if theirs := _numpys().get(function):
        with suppress(Abandoned), recording.trial():
            return theirs(*arguments, **options)
    return NotImplemented


@remembered
def accepts(function: Callable[..., Any], count: int, *keywords: str) -> bool:
    try:
        inspect.signature(function).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True
