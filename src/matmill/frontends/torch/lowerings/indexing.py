"""Lowerings of the operators that take indices in tensors."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from matmill.frontends.torch.site import AtenLowering, Site, axis_of
from matmill.ir import operators as op
from matmill.ir.graph import Number, Unsupported, Value
from matmill.ir.promotion import INDEX


class OutOfRange(IndexError, RuntimeError):
    """PyTorch raises the one or the other, by the operator."""


def _checked(site: Site, indices: Value, length: int, wraps: bool = False) -> Value:
    if indices.dtype.kind != "i":  # Bytes and booleans are masks.
        raise Unsupported
    message = "index {index} is out of range for a dimension of size {length}"
    check = op.CheckIndices(message, IndexError if wraps else OutOfRange)
    return site.ir.add(check, indices, length)


def _index_select(site: Site, x: Value, dim: int, indices: Value) -> Value:
    axis = axis_of(x, dim)
    safe = _checked(site, indices, x.shape[axis])
    return site.result(site.ir.add(op.Take(axis), x, safe))


def _look_up(site: Site, indices: Value, packed: Value, depth: int, dtype: Any) -> Value:
    safe = _checked(site, indices, packed.shape[1])
    return site.ir.add(op.Channels(site.dtype), packed, safe)


def _picked(site: Site, x: Value, first: int, indices: Sequence[Value]) -> Value:
    """Gather with checked indices for some neighbouring axes, which are flattened into one."""
    end = first + len(indices)
    lengths, flat = x.shape[first:end], indices[0]
    for length, index in zip(lengths[1:], indices[1:], strict=True):
        start = site.step("multiply", flat, length, dtype=INDEX)
        flat = site.step("add", start, index, dtype=INDEX)
    table = site.ir.reshape(x, *x.shape[:first], math.prod(lengths), *x.shape[end:])
    return site.ir.add(op.Take(first), table, flat)


def _index(site: Site, x: Value, entries: Sequence[Value | None]) -> Value:
    given = {axis: entry for axis, entry in enumerate(entries) if entry is not None}
    indices = [_checked(site, entry, x.shape[axis], wraps=True) for axis, entry in given.items()]
    first = min(given)
    if max(given) - first >= len(given):  # Axes that are not neighbours come first.
        axes = *given, *[i for i in range(x.ndim) if i not in given]
        x, first = site.ir.add(op.Transpose(axes), x), 0
    return _picked(site, x, first, indices)


def _gather(site: Site, x: Value, dim: int, indices: Value, sparse_grad: bool = False) -> Value:
    axis = axis_of(x, dim)
    if indices.ndim != x.ndim:
        raise Unsupported
    places = [site.positions(n, x.ndim - 1 - i) for i, n in enumerate(indices.shape)]
    places[axis] = _checked(site, indices, x.shape[axis])
    return _picked(site, x, 0, places)


def _index_copy(site: Site, x: Value, dim: int, indices: Value, source: Value) -> Value:
    axis = axis_of(x, dim)
    safe = _checked(site, site.ir.reshape(indices, indices.size), x.shape[axis])
    site.ir.assign(x, source, *[slice(None)] * axis, safe)
    return x


def _index_put(
    site: Site, x: Value, entries: Sequence[Any], source: Value, accumulate: bool = False
) -> Value:
    if accumulate or any(entry is not None and entry.dtype.kind != "i" for entry in entries):
        raise Unsupported
    site.ir.assign(x, source, *(slice(None) if entry is None else entry for entry in entries))
    return x


def _nearest(site: Site, x: Value, sizes: Any, *scales: Any) -> Value:
    """`scales` has a factor or None for each axis, perhaps in a list."""
    factors = [x for each in scales for x in (each if isinstance(each, list | tuple) else [each])]
    if Number in map(type, factors):
        raise Unsupported
    for axis, factor in zip_longest(range(2, x.ndim), factors[: x.ndim - 2]):
        x = site.ir.add(op.ResizeNearest(axis, factor), x, site.shape[axis])
    return x


ATEN_LOWERINGS = {
    **{f"upsample_nearest{rank}d": AtenLowering(_nearest) for rank in (1, 2, 3)},
    "embedding": AtenLowering(lambda site, x, indices, *rest: _index_select(site, x, 0, indices)),
    "matmill::look_up": AtenLowering(_look_up),
    "index_select.default": AtenLowering(_index_select),
    "index.Tensor": AtenLowering(_index),
    "_unsafe_index.Tensor": AtenLowering(_index),
    "gather.default": AtenLowering(_gather),
    "index_copy_.default": AtenLowering(_index_copy),
    "index_put_.default": AtenLowering(_index_put),
}
