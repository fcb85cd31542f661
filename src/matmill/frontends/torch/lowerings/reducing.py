"""Rows for reductions, and for pooling."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from matmill.compiler.buffers import Tensor, Unsupported
from matmill.compiler.ops import pooling, reductions, stores
from matmill.compiler.ops.normalization import MOST_SELECTED
from matmill.compiler.ops.views import broadcast
from matmill.expr.folds import Ranking
from matmill.formats.elements import element_of, is_real
from matmill.frontends.torch.site import BOOL, Row, Site, axis_of
from matmill.jit.types import i32


def _axes(x: Tensor, dims: Any) -> list[int]:
    """No `dims` at all stand for every one."""
    dims = [dims] if type(dims) is int else dims
    return [axis_of(x, dim) for dim in dims] if dims else list(range(x.ndim))


def _total(site: Site, name: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """It keeps the axes, and has the type in which the result's is computed."""
    if not x.size and name != "sum":
        raise Unsupported
    working = i32 if site.dtype == BOOL else element_of(site.working)
    fold = pooling.pooled if pooling.are_windows(x, axes) else reductions.total
    return fold(site.graph, name, x, axes, working)


def _mean(site: Site, x: Tensor, axes: Sequence[int], less: float = 0) -> Tensor:
    total, count = _total(site, "sum", x, axes), reductions.count_along(x.shape, axes)
    return site.step("divide", total, float(max(count - less, 0)), dtype=total.dtype)


def _reduction(name: str) -> Callable[..., Tensor]:
    def build(
        site: Site, x: Tensor, dim: Any = None, keep: Any = False, dtype: Any = None
    ) -> Tensor:
        x, axes = x if dtype is None else site.cast(x), _axes(x, dim)
        return site.result(_mean(site, x, axes) if name == "mean" else _total(site, name, x, axes))

    return build


def _logical(name: str) -> Callable[..., Tensor]:
    return lambda site, x, *rest: _reduction(name)(site, site.cast(x, BOOL), *rest)


def _moments(
    site: Site, x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> list[Tensor]:
    """The variance and the mean, before they are rounded."""
    axes = _axes(x, dim)
    mean = _mean(site, x, axes)
    centred = site.inner("subtract", x, mean)
    # What rounding left of the mean. Without it, large equal values would have a variance.
    squares = site.inner("square", site.inner("subtract", centred, _mean(site, centred, axes)))
    variance = _mean(site, squares, axes, 1 if correction is None else correction)
    return [variance, mean]


def _var_std(is_root: bool, with_mean: bool) -> Callable[..., Any]:
    def build(site: Site, *arguments: Any, **options: Any) -> Any:
        variance, mean = _moments(site, *arguments, **options)
        spread = site.result(site.inner("sqrt", variance) if is_root else variance)
        return [spread, site.result(mean)] if with_mean else spread

    return build


def _best(site: Site, x: Tensor, dim: int, count: int, ranking: Ranking) -> list[Tensor]:
    if x.dtype == BOOL or not x.size or count > MOST_SELECTED:
        raise Unsupported
    found = reductions.best(site.graph, x, axis_of(x, dim), count, ranking)
    return [site.reshape(each, site.shape) for each in found]


def _extreme(largest: bool) -> Callable[..., list[Tensor]]:
    return lambda site, x, dim, keep=False: _best(site, x, dim, 1, Ranking(largest, nan_wins=True))


def _position(largest: bool) -> Callable[..., Tensor]:
    def build(site: Site, x: Tensor, dim: int | None = None, keep: bool = False) -> Tensor:
        x, dim = (site.reshape(x, (x.size,)), 0) if dim is None else (x, dim)
        return _extreme(largest)(site, x, dim)[1]

    return build


def _topk(
    site: Site, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Tensor]:
    return _best(site, x, dim, k, Ranking(largest, nan_wins=largest))


def _cumsum(site: Site, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """Each round adds the sums from twice as far back."""
    axis, reach, working = axis_of(x, dim), 1, site.working
    x = site.cast(site.cast(x), working)
    while reach < x.shape[axis]:
        widths = [(reach * (i == axis), 0) for i in range(x.ndim)]
        earlier = stores.narrowed(x, axis, 0, x.shape[axis] - reach)
        x = site.step("add", x, stores.pad(site.graph, earlier, widths, 0), dtype=working)
        reach *= 2
    return site.cast(x)


class _Windows:
    """Those of a pooling over the last `rank` axes."""

    def __init__(self, site: Site, rank: int, *steps: Any) -> None:
        """`steps` are the kernel, the stride, the padding and the dilation."""
        if not is_real(site.dtype):
            raise Unsupported
        kernel, stride, *rest = steps
        self.site, self.outputs = site, site.shape[-rank:]
        self.kernel, self.stride, self.padding, self.dilation = (
            np.broadcast_to(x, rank).tolist() for x in (kernel, stride or kernel, *rest)
        )

    def total(self, name: str, x: Tensor, beyond: float, padding: Sequence[int]) -> Tensor:
        """With `beyond` for what a window has outside of `x`, which starts after `padding`."""
        rank, site = len(self.kernel), self.site
        widths, starts, taps = [(0, 0)] * (x.ndim - rank), [], []
        for axis, before in enumerate(padding, start=-rank):
            reach = (self.outputs[axis] - 1) * self.stride[axis]
            reach += (self.kernel[axis] - 1) * self.dilation[axis] + 1
            widths.append((before, max(reach - before - x.shape[axis], 0)))
        x = stores.pad(site.graph, x, widths, beyond) if any(map(any, widths)) else x
        for axis in range(-rank, 0):
            starts.append(x.strides[axis] * self.stride[axis])
            taps.append(x.strides[axis] * self.dilation[axis])
        shape = (*x.shape[:-rank], *self.outputs, *self.kernel)
        windows = x.view(shape, (*x.strides[:-rank], *starts, *taps))._replace(writeable=False)
        totals = _total(site, name, windows, range(x.ndim, windows.ndim))
        return totals.view(totals.shape[: x.ndim], totals.strides[: x.ndim])


def _max_pool(rank: int) -> Callable[..., Tensor]:
    def build(
        site: Site,
        x: Tensor,
        kernel: Any,
        stride: Any = (),
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
    ) -> Tensor:
        windows = _Windows(site, rank, kernel, stride, padding, dilation)
        return site.cast(windows.total("max", x, -np.inf, windows.padding))

    return build


def _average_pool(
    site: Site,
    x: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: Any = None,
) -> Tensor:
    windows = _Windows(site, 2, kernel, stride, padding, 1)
    sums = windows.total("sum", x, 0, windows.padding)
    if divisor is None and not ceil_mode and (count_include_pad or not any(windows.padding)):
        divisor = windows.kernel[0] * windows.kernel[1]
    if divisor is None:
        counted = [amount * count_include_pad for amount in windows.padding]
        plane = tuple(n + 2 * amount for n, amount in zip(x.shape[-2:], counted, strict=True))
        ones = broadcast(site.graph.literal(np.ones((), sums.dtype)), plane)
        divisor = windows.total("sum", ones, 0, [0, 0] if count_include_pad else windows.padding)
    return site.step("divide", sums, divisor)


def _adaptive_average_pool(site: Site, x: Tensor, outputs: Sequence[int]) -> Tensor:
    if any(not n or length % n for length, n in zip(x.shape[-2:], outputs, strict=True)):
        raise Unsupported
    return _average_pool(site, x, [x.shape[-2] // outputs[0], x.shape[-1] // outputs[1]])


_BUILDERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("sum.default", "sum.dim_IntList"), _reduction("sum")),
    **dict.fromkeys(("mean.default", "mean.dim"), _reduction("mean")),
    **dict.fromkeys(("amax", "max.default"), _reduction("max")),
    **dict.fromkeys(("amin", "min.default"), _reduction("min")),
    **dict.fromkeys(("any.default", "any.dim"), _logical("max")),
    **dict.fromkeys(("all.default", "all.dim"), _logical("min")),
    "var.correction": _var_std(is_root=False, with_mean=False),
    "std.correction": _var_std(is_root=True, with_mean=False),
    "var_mean.correction": _var_std(is_root=False, with_mean=True),
    "std_mean.correction": _var_std(is_root=True, with_mean=True),
    "max.dim": _extreme(True),
    "min.dim": _extreme(False),
    "argmax": _position(True),
    "argmin": _position(False),
    "topk": _topk,
    "cumsum.default": _cumsum,
    "max_pool1d": _max_pool(1),
    "max_pool2d": _max_pool(2),
    "max_pool3d": _max_pool(3),
    "avg_pool2d": _average_pool,
    **dict.fromkeys(("adaptive_avg_pool2d", "_adaptive_avg_pool2d"), _adaptive_average_pool),
}
ROWS = {name: Row(build) for name, build in _BUILDERS.items()}
