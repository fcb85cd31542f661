"""Lowerings of the operators that take indices in tensors."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

from matmill.formats.elements import element_of, is_real
from matmill.frontends.torch.site import AtenLowering, Site, axis_of
from matmill.ir import operators as op
from matmill.ir.errors import OutOfRange
from matmill.ir.graph import Number, Unsupported, Value
from matmill.ir.promotion import BOOL, INDEX
from matmill.layout.sizes import hint

_COMBINING = {None: None, "amax": "maximum", "amin": "minimum"}
_COMBINING |= {"add": "add", "sum": "add", "multiply": "multiply", "prod": "multiply"}
_LINEAR = ("linear1d", "bilinear2d", "trilinear3d")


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


def _entries(given: Sequence[Value | None]) -> tuple[Any, ...]:
    if any(x is not None and x.dtype.kind not in "ib" for x in given):  # Bytes are masks too.
        raise Unsupported
    return tuple(slice(None) if x is None else x for x in given)


def _index(site: Site, x: Value, entries: Sequence[Value | None]) -> Value:
    if any(entry and entry.dtype == BOOL for entry in entries):
        raise Unsupported
    return site.ir.index(x, *_entries(entries))


def _lines(site: Site, x: Value, dim: int, indices: Value) -> tuple[int, Value, Value]:
    """For `gather` and `scatter`: the axis, the part of `x` that has indices, and those checked."""
    axis = axis_of(x, dim)
    if indices.ndim != x.ndim:
        raise Unsupported
    cuts = (slice(None if i == axis else length) for i, length in enumerate(indices.shape))
    return axis, site.ir.index(x, *cuts), _checked(site, indices, x.shape[axis])


def _gather(site: Site, x: Value, dim: int, indices: Value, sparse_grad: bool = False) -> Value:
    axis, lines, safe = _lines(site, x, dim, indices)
    return site.ir.add(op.TakeAlong(axis), lines, safe)


def _scatter(
    site: Site,
    x: Value,
    dim: int,
    indices: Value,
    source: Any,
    reduce: Any = None,
    include_self: bool = True,
) -> Value:
    if reduce not in _COMBINING or not include_self:
        raise Unsupported
    axis, lines, safe = _lines(site, x, dim, indices)
    source = site.ir.index(source, *map(slice, indices.shape)) if type(source) is Value else source
    site.ir.add_any(op.PutAlong(axis, _combining(x, reduce)), lines, safe, source)
    return x


def _combining(x: Value, reduce: str | None) -> str | None:
    if reduce and element_of(x.dtype).is_half:
        raise Unsupported  # PyTorch may add those in float32.
    return _COMBINING[reduce]


def _index_add(
    site: Site, x: Value, dim: int, indices: Value, source: Value, alpha: Any = 1
) -> Value:
    axis = axis_of(x, dim)
    safe = _checked(site, site.ir.reshape(indices, indices.size), x.shape[axis])
    source = source if alpha == 1 else site.step("multiply", source, alpha)
    site.ir.add_any(
        op.Assign(function=_combining(x, "add")), x, (*[slice(None)] * axis, safe), source
    )
    return x


def _nonzero_static(site: Site, x: Value, size: int, fill_value: int = -1) -> Value:
    if not x.ndim or not x.size:
        raise Unsupported
    mask, columns = site.cast(x, BOOL), []
    rest = site.ir.add(op.Select(), None, mask, size)
    for length in reversed(x.shape):
        columns.append(site.ir.index(site.step("remainder", rest, length), ..., None))
        rest = site.step("floor_divide", rest, length)
    count = site.ir.add(op.Reduce("sum", tuple(range(x.ndim)), INDEX, False), mask)
    is_found = site.test("less", site.positions(size, 1), count)
    return site.step("where", is_found, site.ir.add(op.Concatenate(1), *columns[::-1]), fill_value)


def _index_copy(site: Site, x: Value, dim: int, indices: Value, source: Value) -> Value:
    axis = axis_of(x, dim)
    safe = _checked(site, site.ir.reshape(indices, indices.size), x.shape[axis])
    site.ir.assign(x, source, *[slice(None)] * axis, safe)
    return x


def _index_put(
    site: Site, x: Value, entries: Sequence[Any], source: Value, accumulate: bool = False
) -> Value:
    function = _combining(x, "add" if accumulate else None)
    site.ir.add_any(op.Assign(function=function), x, _entries(entries), source)
    return x


def _factors(x: Value, scales: Sequence[Any]) -> Iterable[tuple[int, Any]]:
    """`scales` has a factor or None for each axis, perhaps in a list. Give them with their axes."""
    factors = [y for each in scales for y in (each if isinstance(each, list | tuple) else [each])]
    if Number in map(type, factors):
        raise Unsupported
    return zip_longest(range(2, x.ndim), factors[: x.ndim - 2])


def _nearest(site: Site, x: Value, sizes: Any, *scales: Any) -> Value:
    for axis, factor in reversed(list(_factors(x, scales))):
        x = site.ir.add(op.ResizeNearest(axis, factor), x, site.shape[axis])
    return x


def _interpolation(method: Any) -> Callable[..., Value]:
    def build(site: Site, x: Value, sizes: Any, aligns_corners: bool, *scales: Any) -> Value:
        """The last axis is the slow one to resize, and so goes where the array is smallest."""
        if not is_real(x.dtype) or not x.size:
            raise Unsupported
        order = -1 if hint(site.shape[-1]) >= hint(x.shape[-1]) else 1  # Either is right.
        x = site.cast(x, site.working)
        for axis, factor in list(_factors(x, scales))[::order]:
            x = site.ir.add(
                op.Interpolate(axis, factor, method, aligns_corners), x, site.shape[axis]
            )
        return site.cast(x)

    return build


ATEN_LOWERINGS = {
    **{f"upsample_nearest{rank}d": AtenLowering(_nearest) for rank in (1, 2, 3)},
    **{f"upsample_{name}": AtenLowering(_interpolation("linear")) for name in _LINEAR},
    "upsample_bicubic2d": AtenLowering(_interpolation("cubic")),
    "embedding": AtenLowering(lambda site, x, indices, *rest: _index_select(site, x, 0, indices)),
    "matmill::look_up": AtenLowering(_look_up),
    "index_select.default": AtenLowering(_index_select),
    "index.Tensor": AtenLowering(_index),
    "_unsafe_index.Tensor": AtenLowering(_index),
    "gather.default": AtenLowering(_gather),
    **dict.fromkeys(("scatter_", "scatter_reduce_"), AtenLowering(_scatter)),
    "scatter_add_": AtenLowering(partial(_scatter, reduce="add")),
    "index_add_": AtenLowering(_index_add),
    "nonzero_static": AtenLowering(_nonzero_static),
    "index_copy_.default": AtenLowering(_index_copy),
    "index_put_.default": AtenLowering(_index_put),
}
