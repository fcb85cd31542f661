"""Lowerings of the operators that take or give indices."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from matmill.formats.elements import has_element, is_real
from matmill.frontends.onnx.lowerings.arithmetic import refuse_any
from matmill.frontends.onnx.lowerings.quantizing import dequantized
from matmill.frontends.onnx.site import Site, axis_of, common_type
from matmill.frontends.onnx.sizes import broadcast_shape
from matmill.frontends.onnx.tensors import Dequantized, Known, Tensor
from matmill.ir import operators as op
from matmill.ir.promotion import BOOL, INDEX
from matmill.layout.axes import Shape
from matmill.layout.sizes import maximum, minimum

_COMBINING = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
_COMBINING |= {"mean": "add"}


def gather(site: Site, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    if isinstance(x, Known) and x.ndim == 2 and not isinstance(indices, Known):
        site.stage.packer.vocabulary = max(site.stage.packer.vocabulary, x.shape[0])
    if type(x) is Dequantized and x.parts.scale.size == 1 and has_element(x.parts.codes.dtype):
        codes = site.take(x.parts.codes, indices, axis)  # The table stays a quarter as large.
        return dequantized(site, x.parts._replace(codes=codes), x.dtype)
    return site.take(x, indices, axis)


def _lines(site: Site, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """The part of `x` that has indices."""
    pairs = list(enumerate(zip(x.shape, indices.shape, strict=True)))
    if indices.dtype.kind != "i" or any(i != axis and n > length for i, (length, n) in pairs):
        raise ValueError("its indices do not suit its data")
    return site.index(x, *(slice(None if i == axis else n) for i, (_, n) in pairs))


def gather_elements(site: Site, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(x, axis)
    return site.add(
        op.TakeAlong(axis), _lines(site, x, indices, axis), indices, shape=indices.shape
    )


def _scattered(
    site: Site, x: Tensor, updates: Tensor, reduction: str, store: Callable[..., None]
) -> Tensor:
    """store(array, source, function) does it in place."""
    function, m = _COMBINING[reduction], site.math(common_type(x, updates))
    if function and x.dtype == BOOL:
        x, updates = site.cast(x, np.uint8), site.cast(updates, np.uint8)
        reduction = "max" if function in ("add", "maximum") else "min"
        return site.cast(_scattered(site, x, updates, reduction, store), BOOL)
    result = site.add(op.Copy(x.dtype, "C"), x, shape=x.shape)
    store(result, updates, function)
    if reduction != "mean":
        return result
    counts = _scattered(
        site, site.full(x.shape, 1, INDEX), site.full(updates.shape, 1, INDEX), "add", store
    )
    return m.divide(result, counts) if is_real(x.dtype) else m.floor_divide(result, counts)


def _scatter_elements(
    site: Site,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Tensor:
    axis = axis_of(x, axis)

    def store(array: Tensor, source: Tensor, function: str | None) -> None:
        operands = _lines(site, array, indices, axis), indices, source
        site.ir.add_any(op.PutAlong(axis, function), *site.operand(operands))

    return _scattered(site, x, updates, reduction, store)


def _flat_indices(site: Site, indices: Tensor, lengths: Shape, flat: Any = None) -> Tensor:
    """Of the tuples along the last axis, as places in axes of these lengths."""
    m = site.math(INDEX)
    for number, length in enumerate(lengths):
        message = f"the {site.node} has the index {{index}} for an axis of {{length}}"
        column = site.index(indices, ..., number)
        own = site.add(op.CheckIndices(message, IndexError), column, length, shape=column.shape)
        flat = own if flat is None else m.add(m.multiply(flat, length), own)
    return site.full(indices.shape[:-1], 0, INDEX) if flat is None else flat


def _tuple_length(x: Tensor, indices: Tensor, batch_dims: int = 0) -> int:
    if (
        not 0 <= batch_dims < indices.ndim
        or (count := int(indices.shape[-1])) + batch_dims > x.ndim
    ):
        raise ValueError("its indices do not suit its data")
    return count


def _gather_nd(site: Site, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    end = batch_dims + _tuple_length(x, indices, batch_dims)
    batch, first = x.shape[:batch_dims], None
    if batch:
        first = site.reshape(
            site.iota(math.prod(batch)), *batch, *[1] * (indices.ndim - 1 - batch_dims)
        )
    rows = site.reshape(x, math.prod(x.shape[:end]), *x.shape[end:])
    flat = _flat_indices(site, indices, x.shape[batch_dims:end], first)
    return site.take(rows, site.broadcast(flat, broadcast_shape(flat.shape, indices.shape[:-1])), 0)


def _scatter_nd(
    site: Site, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    end = _tuple_length(x, indices)
    flat = _flat_indices(site, indices, x.shape[:end])

    def store(array: Tensor, source: Tensor, function: str | None) -> None:
        rows = site.reshape(array, math.prod(x.shape[:end]), *x.shape[end:])
        site.ir.add_any(op.Assign(function=function), *site.operand((rows, (flat,), source)))

    return _scattered(site, x, updates, reduction, store)


def _true_places(site: Site, x: Tensor) -> Tensor:
    """Those of `x.ravel()`."""
    if type(x) is Known and not x.is_symbolic:
        return Known(np.flatnonzero(x.array).astype(INDEX))
    mask = site.reshape(site.cast(x, BOOL), math.prod(x.shape))
    # PyTorch writes a node for each use of a mask. They share one count, and so one formula.
    made = site.stage.of_masks.setdefault(id(x), [x])
    if len(made) == 1:
        made.append(site.reduce("sum", site.cast(mask, INDEX), [0]))
    count = site.size(made[1])
    if len(made) == 2:
        made.append(site.add(op.Select(), None, mask, count, shape=[count]))
    return made[2]


def _nonzero(site: Site, x: Tensor) -> Tensor:
    m, rest, rows = site.math(INDEX), _true_places(site, x), []
    for length in reversed(x.shape[1:]):
        whole = m.floor_divide(rest, maximum(length, 1))
        rows.append(m.subtract(rest, m.multiply(whole, length)))
        rest = whole
    return site.stack([rest, *reversed(rows)], 0)


def _compress(site: Site, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x, axis = (site.reshape(x, math.prod(x.shape)), 0) if axis is None else (x, axis)
    within = slice(minimum(condition.shape[0], x.shape[axis_of(x, axis)]))
    return site.take(x, _true_places(site, site.index(condition, within)), axis)


def one_hot(site: Site, indices: Tensor, length: int, axis: int) -> Tensor:
    """Booleans. The indices have an axis of 1 there."""
    return site.math(INDEX).equal(indices, site.iota(length, indices.ndim - 1 - axis))


def _one_hot(
    site: Site, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1
) -> Tensor:
    m, length, axis = site.math(INDEX), site.size(depth), axis_of(indices, axis, 1)
    whole = site.index(site.cast(indices, INDEX), *[slice(None)] * axis, None)
    is_hot = one_hot(site, m.where(m.less(whole, 0), m.add(whole, length), whole), length, axis)
    return site.math(values.dtype).where(is_hot, site.index(values, 1), site.index(values, 0))


def reversed_within(site: Site, x: Tensor, lengths: Tensor) -> Tensor:
    """`x` is (time, batch, ...). Each sequence is reversed up to its length."""
    m, steps = site.math(INDEX), site.iota(x.shape[0], 1)
    sources = m.where(m.less(steps, lengths), m.subtract(m.subtract(lengths, 1), steps), steps)
    return site.add(
        op.TakeAlong(0), x, site.index(sources, ..., *[None] * (x.ndim - 2)), shape=x.shape
    )


def _reverse_sequence(
    site: Site, x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    order = time_axis, batch_axis, *range(2, x.ndim)
    refuse_any(site, site.math(INDEX).less(lengths, 0), "a length is negative")
    return site.transpose(reversed_within(site, site.transpose(x, *order), lengths), *order)


def _tensor_scatter(
    site: Site,
    cache: Tensor,
    update: Tensor,
    starts: Tensor = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    m, axis = site.math(INDEX), axis_of(cache, axis)
    places = site.iota(update.shape[axis], cache.ndim - 1 - axis)
    places = m.add(
        places, 0 if starts is None else site.index(starts, ..., *[None] * (cache.ndim - 1))
    )
    places = m.remainder(places, cache.shape[axis]) if mode == "circular" else places
    return _scatter_elements(site, cache, site.broadcast(places, update.shape), update, axis=axis)


def _max_unpool(
    site: Site, x: Tensor, indices: Tensor, output_shape: Tensor = None, *,
    kernel_shape: Sequence[int], pads: Sequence[int] = (), strides: Sequence[int] = (),
) -> Tensor:  # fmt: skip
    (shape,), rank = site.sizes(output_shape), len(kernel_shape)
    pads = pads or [0] * 2 * rank
    axes = zip(x.shape[2:], kernel_shape, strides or [1] * rank, pads, pads[rank:], strict=False)
    shape = shape or [*x.shape[:2], *((n - 1) * s + k - a - b for n, k, s, a, b in axes)]
    flat = (site.reshape(y, math.prod(x.shape)) for y in (indices, x))
    return site.reshape(
        _scatter_elements(site, site.full((math.prod(shape),), 0, x.dtype), *flat), *shape
    )


LOWERINGS: dict[str, Callable[..., Any]] = {
    "Gather": gather,
    "GatherElements": gather_elements,
    "GatherND": _gather_nd,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "TensorScatter": _tensor_scatter,
    "MaxUnpool": _max_unpool,
    "NonZero": _nonzero,
    "Compress": _compress,
    "OneHot": _one_hot,
    "ReverseSequence": _reverse_sequence,
}
