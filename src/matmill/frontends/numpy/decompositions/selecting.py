"""Selections by masks and other results whose sizes depend on values."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from matmill.frontends.numpy.decompositions.primitives import is_array, is_mask, refuse_if, select
from matmill.frontends.numpy.tracers import apply, cell_of, current_recorder, is_tracer


def _count(mask: Any) -> Any:
    """It takes a program of its own, so it is kept for as long as no mask is written."""
    recorder: Any = current_recorder()
    if (
        not (is_tracer(mask) and recorder)
        or recorder.recording.is_on_trial
        or cell_of(mask).is_constant
    ):
        return mask.sum()
    known, tag = recorder.recording.counts, cell_of(mask).tag
    if tag not in known:
        known[tag] = mask.sum()
    return known[tag]


def _count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    is_scalar_an_int = not isinstance(np.count_nonzero([1]), np.generic)  # Before NumPy 2.3.
    if not is_array(a):
        return NotImplemented
    count = (a != 0 if a.dtype != np.bool_ else a).sum(axis, np.intp, keepdims=keepdims)
    return apply(int, count) if is_scalar_an_int and axis is None and not keepdims else count


def _flatnonzero(a: Any) -> Any:
    if not (is_array(a) and a.ndim):
        return NotImplemented
    mask = a if a.dtype == np.bool_ else a != 0
    return apply(select, None, mask, _count(mask))


def _nonzero(a: Any) -> Any:
    if (rest := _flatnonzero(a)) is NotImplemented:
        return rest
    indices: list[Any] = []
    for length in a.shape[:0:-1]:
        outer = rest // length
        rest, indices = outer, [rest - outer * length, *indices]
    return rest, *indices


def _argwhere(a: Any) -> Any:
    indices = _nonzero(a)
    return indices if indices is NotImplemented else np.stack(indices).T


def _get_item(x: Any, index: Any) -> Any:
    if is_array(x) and is_mask(index) and index.shape == x.shape:
        return apply(select, x, index, _count(index))
    entries = _without_masks(x, index)
    return NotImplemented if entries is None else apply(operator.getitem, x, entries)


def _set_item(x: Any, index: Any, value: Any) -> Any:
    if not (is_array(x) and is_mask(index) and index.shape == x.shape):
        entries = _without_masks(x, index)
        is_whole = is_mask(index) and index.ndim == x.ndim
        return (
            NotImplemented
            if entries is None or is_whole
            else apply(operator.setitem, x, entries, value)
        )
    if not is_array(value) or value.ndim != 1:
        return NotImplemented
    if value.size == 1:
        return apply(operator.setitem, x, index, value[0])
    message = "NumPy boolean array indexing assignment needs a value for each true of the mask"
    apply(refuse_if, _count(index) != value.size, ValueError, message)
    result = x.flatten()
    result[apply(select, None, index, value.size)] = value
    x[...] = result.reshape(x.shape)
    return None


def _without_masks(x: Any, index: Any) -> tuple[Any, ...] | None:
    """The same index with arrays of positions, if it has masks and they fit."""
    entries = index if type(index) is tuple else (index,)
    if not (is_array(x) and any(map(is_mask, entries))):
        return None
    ranks = [y.ndim if is_mask(y) else y is not None and y is not ... for y in entries]
    plain: list[Any] = []
    axis = 0
    for entry, rank in zip(entries, ranks, strict=True):
        if is_mask(entry) and entry.shape != x.shape[axis : axis + rank]:
            return None
        plain += np.nonzero(entry) if is_mask(entry) else [entry]
        axis += x.ndim - sum(ranks) if entry is ... else rank
    return tuple(plain)


def _bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    if not (is_array(x) and x.ndim == 1 and x.dtype.kind in "iu" and x.dtype != np.uint64):
        return NotImplemented
    is_weighted = is_array(weights) and weights.shape == x.shape
    if not (weights is None or (is_weighted and np.can_cast(weights.dtype, np.float64))):
        return NotImplemented
    if not x.size or minlength < 0:
        return NotImplemented
    # A negative length raises the ValueError that a negative number should.
    length = np.where(x.min() < 0, -1, np.maximum(x.max().astype(np.intp) + 1, minlength))[()]
    counts = apply(np.zeros, length, np.float64 if is_weighted else np.intp)
    np.add.at(counts, x, weights if is_weighted else 1)
    return counts


def _unique(ar: Any) -> Any:
    if not (is_array(ar) and ar.size and ar.dtype.kind in "iub"):
        return NotImplemented
    ordered = np.sort(ar, None)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    operator.getitem: _get_item,
    operator.setitem: _set_item,
    **dict.fromkeys((np.nonzero, np.ndarray.nonzero, np.where), _nonzero),
    np.flatnonzero: _flatnonzero,
    np.argwhere: _argwhere,
    np.count_nonzero: _count_nonzero,
    np.bincount: _bincount,
    np.unique: _unique,
}
