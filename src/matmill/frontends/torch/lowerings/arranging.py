"""Lowerings of views and of the operators that only move values."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from matmill.frontends.torch.lowerings.arithmetic import filled
from matmill.frontends.torch.site import AtenLowering, Site, axis_of
from matmill.ir import operators as op
from matmill.ir.graph import Unsupported, Value


def _reshaped(site: Site, x: Value, *arguments: Any) -> Value:
    return site.ir.reshape(x, *site.shape)


def _squeeze(site: Site, x: Value, dims: int | Sequence[int] | None = None) -> Value:
    """It drops other axes when one that varies has a length of 1, so that needs a guard."""
    for dim in range(x.ndim) if dims is None else np.atleast_1d(dims)[: x.ndim]:
        bool(x.shape[dim] == 1)
    return _reshaped(site, x)


def _expand(site: Site, x: Value, *rest: Any, **options: Any) -> Value:
    is_the_same = site.call.arguments[0].spec.shape == site.call.result.spec.shape
    return x if is_the_same else site.ir.add(op.Broadcast(), x, site.shape)


def _permute(site: Site, x: Value, dims: Sequence[int]) -> Value:
    return site.ir.add(op.Transpose(tuple(axis_of(x, dim) for dim in dims)), x)


def _transpose(site: Site, x: Value, one: int = 0, other: int = -1) -> Value:
    axes = list(range(x.ndim))
    if axes:
        axes[one], axes[other] = axes[other], axes[one]
    return _permute(site, x, axes)


def _along(site: Site, x: Value, dim: int, entry: int | slice) -> Value:
    return site.ir.along(x, axis_of(x, dim), entry)


def _slice(
    site: Site, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Value:
    return _along(site, x, dim, slice(start, end, step))


def _split(site: Site, x: Value, sizes: Any, dim: int = 0) -> list[Value]:
    ends = itertools.accumulate((shape[dim] for shape in site.shapes), initial=0)
    return [_along(site, x, dim, slice(*pair)) for pair in itertools.pairwise(ends)]


def _unbind(site: Site, x: Value, dim: int = 0) -> list[Value]:
    return [_along(site, x, dim, number) for number in range(len(site.shapes))]


def _unfold(site: Site, x: Value, dim: int, size: int, step: int) -> Value:
    return site.ir.add(op.Windows(axis_of(x, dim), int(step)), x, size)


def _cat(site: Site, tensors: Sequence[Value], dim: int = 0) -> Value:
    specs = (x.spec for x in site.call.arguments[0])
    parts = [site.cast(x) for x, spec in zip(tensors, specs, strict=True) if 0 not in spec.shape]
    if not parts:
        return filled(site, 0)
    return parts[0] if len(parts) == 1 else site.ir.add(op.Concatenate(int(dim)), *parts)


def _flip(site: Site, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims:
        x = _along(site, x, dim, slice(None, None, -1))
    return x


def _roll(site: Site, x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    if not dims:
        return _reshaped(site, _roll(site, site.ir.reshape(x, x.size), shifts, [0]))
    for shift, dim in zip(shifts, dims, strict=True):
        x = site.ir.add(op.Roll(axis_of(x, dim)), x, shift)
    return x


def _pad(mode: Any) -> Callable[..., Value]:
    def build(site: Site, x: Value, amounts: Sequence[int], value: Any = 0) -> Value:
        """The amounts start with the last axis, and one that is negative cuts."""
        widths, cuts = [(0, 0)] * x.ndim, [slice(None)] * x.ndim
        for number in range(len(amounts) // 2):
            axis, (before, after) = x.ndim - 1 - number, amounts[2 * number : 2 * number + 2]
            cuts[axis] = slice(max(-before, 0), after if after < 0 else None)
            widths[axis] = max(before, 0), max(after, 0)
        if mode == "wrap" and any(amount < 0 for amount in amounts):
            raise Unsupported  # It cuts first.
        return site.ir.index(site.ir.add(op.Pad(mode), x, tuple(widths), value), *cuts)

    return build


def _triangle(is_lower: bool) -> Callable[..., Value]:
    return lambda site, x, diagonal=0: site.ir.add(op.Triangle(is_lower), x, diagonal)


def _copy_into(site: Site, x: Value, source: Any, non_blocking: bool = False) -> Value:
    site.ir.assign(x, source)
    return x


_VIEWS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("view.default", "_unsafe_view", "_reshape_alias"), _reshaped),
    "squeeze": _squeeze,
    "unsqueeze": _reshaped,
    **dict.fromkeys(("alias", "detach"), lambda site, x: x),
    "expand": _expand,
    "permute": _permute,
    "transpose.int": _transpose,
    "t": _transpose,
    "slice.Tensor": _slice,
    "select.int": _along,
    **dict.fromkeys(("split.Tensor", "split_with_sizes"), _split),
    **dict.fromkeys(("unsafe_split.Tensor", "unsafe_split_with_sizes"), _split),
    "unbind.int": _unbind,
    "unfold": _unfold,
}
ATEN_LOWERINGS = {
    **{name: AtenLowering(build, is_view=True) for name, build in _VIEWS.items()},
    "cat.default": AtenLowering(_cat),
    "flip": AtenLowering(_flip),
    "repeat": AtenLowering(lambda site, x, counts: site.ir.add(op.Tile(), x, tuple(counts))),
    "roll": AtenLowering(_roll),
    "constant_pad_nd": AtenLowering(_pad("constant")),
    **{f"reflection_pad{rank}d": AtenLowering(_pad("reflect")) for rank in (1, 2, 3)},
    **{f"replication_pad{rank}d": AtenLowering(_pad("edge")) for rank in (1, 2, 3)},
    "_pad_circular": AtenLowering(_pad("wrap")),
    "tril": AtenLowering(_triangle(is_lower=True)),
    "triu": AtenLowering(_triangle(is_lower=False)),
    "copy_.default": AtenLowering(_copy_into),
}
