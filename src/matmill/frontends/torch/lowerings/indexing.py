"""Rows for the operators that take indices in tensors."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from matmill.compiler.buffers import Tensor, Unsupported
from matmill.compiler.ops import indexing
from matmill.compiler.ops.views import transposed
from matmill.frontends.torch.site import INDEX, Row, Site, axis_of


class OutOfRange(IndexError, RuntimeError):
    """PyTorch raises the one or the other, by the operator."""


def _checked(site: Site, indices: Tensor, length: int, wraps: bool = False) -> Tensor:
    if indices.dtype.kind != "i":  # Bytes and booleans are masks.
        raise Unsupported
    message = f"index {{}} is out of range for a dimension of size {length}"
    bounds = indexing.Bounds(length, message, IndexError if wraps else OutOfRange)
    return indexing.checked(site.graph, indices, bounds)


def _index_select(site: Site, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    axis = axis_of(x, dim)
    safe = _checked(site, indices, x.shape[axis])
    return site.result(indexing.take(site.graph, x, axis, safe, axis))


def _look_up(site: Site, indices: Tensor, packed: Tensor, depth: int, dtype: Any) -> Tensor:
    safe = _checked(site, indices, packed.shape[1])
    return indexing.channels(site.graph, packed, safe, site.dtype)


def _picked(site: Site, x: Tensor, first: int, indices: Sequence[Tensor]) -> Tensor:
    """With checked indices for some neighbouring axes, which are taken as one."""
    end = first + len(indices)
    lengths, flat = x.shape[first:end], indices[0]
    for length, index in zip(lengths[1:], indices[1:], strict=True):
        flat = site.step(
            "add", site.step("multiply", flat, length, dtype=INDEX), index, dtype=INDEX
        )
    table = site.reshape(x, (*x.shape[:first], math.prod(lengths), *x.shape[end:]))
    return indexing.take(site.graph, table, first, flat, first)


def _index(site: Site, x: Tensor, entries: Sequence[Tensor | None]) -> Tensor:
    given = {axis: entry for axis, entry in enumerate(entries) if entry is not None}
    indices = [_checked(site, entry, x.shape[axis], wraps=True) for axis, entry in given.items()]
    first = min(given)
    if max(given) - first >= len(given):  # Axes that are not neighbours come first.
        x, first = transposed(x, (*given, *[i for i in range(x.ndim) if i not in given])), 0
    return _picked(site, x, first, indices)


def _gather(site: Site, x: Tensor, dim: int, indices: Tensor, sparse_grad: bool = False) -> Tensor:
    axis = axis_of(x, dim)
    if indices.ndim != x.ndim:
        raise Unsupported
    places = [site.positions(n, x.ndim - 1 - i) for i, n in enumerate(indices.shape)]
    places[axis] = _checked(site, indices, x.shape[axis])
    return _picked(site, x, 0, places)


def _index_copy(site: Site, x: Tensor, dim: int, indices: Tensor, source: Tensor) -> Tensor:
    axis = axis_of(x, dim)
    safe = _checked(site, site.reshape(indices, (indices.size,)), x.shape[axis])
    indexing.set_item(site.graph, x, (*[slice(None)] * axis, safe), source)
    return x


def _index_put(
    site: Site, x: Tensor, entries: Sequence[Any], source: Tensor, accumulate: bool = False
) -> Tensor:
    if accumulate or any(entry is not None and entry.dtype.kind != "i" for entry in entries):
        raise Unsupported
    index = tuple(slice(None) if entry is None else entry for entry in entries)
    indexing.set_item(site.graph, x, index, source)
    return x


def _nearest(site: Site, x: Tensor, sizes: Any, *scales: Any) -> Tensor:
    """`scales` has a factor or None for each axis, perhaps in a list."""
    factors = [x for each in scales for x in (each if isinstance(each, list | tuple) else [each])]
    for axis, factor in zip_longest(range(2, x.ndim), factors[: x.ndim - 2]):
        sources = site.graph.literal(_nearest_sources(x.shape[axis], site.shape[axis], factor))
        x = indexing.take(site.graph, x, axis, sources, axis)
    return x


def _nearest_sources(length: int, count: int, factor: float | None) -> Any:
    """PyTorch's kernels have several formulas. It takes over where those disagree."""
    found = []
    real: Any
    for real in (np.float32, np.float64):
        step = real(1 / factor) if factor else real(length) / real(count)
        found.append(np.minimum(np.arange(count, dtype=real) * step, length - 1).astype(INDEX))
    if count in (length, 2 * length):
        found.append(np.arange(count) * length // count)
    if not all(np.array_equal(found[0], other) for other in found):
        raise Unsupported
    return found[0]


ROWS = {
    **{f"upsample_nearest{rank}d": Row(_nearest) for rank in (1, 2, 3)},
    "embedding": Row(lambda site, x, indices, *rest: _index_select(site, x, 0, indices)),
    "matmill::look_up": Row(_look_up),
    "index_select.default": Row(_index_select),
    "index.Tensor": Row(_index),
    "_unsafe_index.Tensor": Row(_index),
    "gather.default": Row(_gather),
    "index_copy_.default": Row(_index_copy),
    "index_put_.default": Row(_index_put),
}
