"""Rows for views, and for the operators that only move values."""

from collections.abc import Callable, Sequence
from typing import Any

from matmill.compiler.buffers import Tensor
from matmill.compiler.ops import stores
from matmill.compiler.ops.stores import narrowed
from matmill.compiler.ops.views import indexed, transposed
from matmill.frontends.torch.site import Row, Site, axis_of


def _reshaped(site: Site, x: Tensor, *arguments: Any) -> Tensor:
    return site.reshape(x, site.shape)


def _transpose(site: Site, x: Tensor, one: int = 0, other: int = -1) -> Tensor:
    axes = list(range(x.ndim))
    if axes:
        axes[one], axes[other] = axes[other], axes[one]
    return transposed(x, tuple(axes))


def _along(x: Tensor, dim: int, entry: int | slice) -> Tensor:
    return indexed(x, (*[slice(None)] * axis_of(x, dim), entry))


def _slice(
    site: Site, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    return _along(x, dim, slice(start, end, step))


def _split(site: Site, x: Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
    axis, start, pieces = axis_of(x, dim), 0, []
    for shape in site.shapes:
        pieces.append(narrowed(x, axis, start, shape[axis]))
        start += shape[axis]
    return pieces


def _unbind(site: Site, x: Tensor, dim: int = 0) -> list[Tensor]:
    return [_along(x, dim, number) for number in range(len(site.shapes))]


def _unfold(site: Site, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    axis, strides = axis_of(x, dim), list(x.strides)
    strides[axis] *= step
    return x.view(site.shape, (*strides, x.strides[axis]))._replace(writeable=size <= step)


def _cat(site: Site, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = [site.cast(x) for x in tensors if x.size]
    if not parts:
        return site.graph.add("empty", (), site.shape, site.dtype)
    return parts[0] if len(parts) == 1 else stores.concatenate(site.graph, parts, dim)


def _flip(site: Site, x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims:
        x = _along(x, dim, slice(None, None, -1))
    return x


def _repeat(site: Site, x: Tensor, repeats: Sequence[int]) -> Tensor:
    extra = len(repeats) - x.ndim
    axes = zip(repeats, (1,) * extra + x.shape, (0,) * extra + x.strides, strict=True)
    pairs = [pair for count, length, stride in axes for pair in ((count, 0), (length, stride))]
    tiles = x.view(tuple(n for n, _ in pairs), tuple(stride for _, stride in pairs))
    return site.reshape(tiles._replace(writeable=False), site.shape)


def _pad(site: Site, x: Tensor, amounts: Sequence[int], value: Any = 0) -> Tensor:
    """The amounts start with the last axis, and one that is negative cuts."""
    widths = [(0, 0)] * x.ndim
    for number in range(len(amounts) // 2):
        axis, (before, after) = x.ndim - 1 - number, amounts[2 * number : 2 * number + 2]
        x = _along(x, axis, slice(max(-before, 0), max(x.shape[axis] + min(after, 0), 0)))
        widths[axis] = max(before, 0), max(after, 0)
    return stores.pad(site.graph, x, widths, value) if any(map(any, widths)) else x


def _triangle(comparison: str) -> Callable[..., Tensor]:
    def build(site: Site, x: Tensor, diagonal: int = 0) -> Tensor:
        rows, columns = site.positions(x.shape[-2], 1), site.positions(x.shape[-1])
        shifted = site.step("add", rows, diagonal, dtype=rows.dtype)
        return site.step("where", site.test(comparison, columns, shifted), x, 0)

    return build


def _copy_into(site: Site, x: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    stores.check_writeable(x)
    stores.store(site.graph, x, stores.assigned(site.graph, source, x.shape, x.dtype))
    return x


_VIEWS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        "view.default _unsafe_view _reshape_alias squeeze unsqueeze".split(), _reshaped
    ),
    **dict.fromkeys(("alias", "detach"), lambda site, x: x),
    "expand": lambda site, x, *rest, **named: stores.assigned(site.graph, x, site.shape, x.dtype),
    "permute": lambda site, x, dims: transposed(x, tuple(axis_of(x, dim) for dim in dims)),
    "transpose.int": _transpose,
    "t": _transpose,
    "slice.Tensor": _slice,
    "select.int": lambda site, x, dim, index: _along(x, dim, index),
    **dict.fromkeys(("split.Tensor", "split_with_sizes"), _split),
    **dict.fromkeys(("unsafe_split.Tensor", "unsafe_split_with_sizes"), _split),
    "unbind.int": _unbind,
    "unfold": _unfold,
}
ROWS = {
    **{name: Row(build, "view") for name, build in _VIEWS.items()},
    "cat.default": Row(_cat),
    "flip": Row(_flip),
    "repeat": Row(_repeat),
    "constant_pad_nd": Row(_pad),
    "tril": Row(_triangle("less_equal")),
    "triu": Row(_triangle("greater_equal")),
    "copy_.default": Row(_copy_into, "elementwise"),
}
