"""Lowerings of reductions, of sorting and of pooling."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from matmill.expr.reductions import Ranking
from matmill.formats.elements import DType, is_real
from matmill.frontends.torch.site import AtenLowering, Site, axis_of
from matmill.ir import operators as op
from matmill.ir.graph import Number, Unsupported, Value
from matmill.ir.promotion import BOOL

_WIDER = {np.dtype(np.float32): np.dtype(np.float64), np.dtype(np.complex64): np.dtype(complex)}


def _reduced(
    site: Site, function: op.Reducer, x: Value, dims: Any, dtype: DType, **options: Any
) -> Value:
    """Reduce along `dims`, or along every axis if there are none."""
    dims = [dims] if type(dims) is int else dims
    axes = tuple(axis_of(x, dim) for dim in dims) if dims else tuple(range(x.ndim))
    keepdims = len(site.shape) == x.ndim
    return site.ir.add(op.Reduce(function, axes, dtype, keepdims, **options), x)


def _reduction(function: op.Reducer) -> Callable[..., Value]:
    def build(site: Site, x: Value, dim: Any = None, keep: Any = False, dtype: Any = None) -> Value:
        x = x if dtype is None else site.cast(x)
        dtype = BOOL if function in ("any", "all") else site.dtype
        return site.cast(_reduced(site, function, x, dim, dtype))

    return build


def _var_std(function: op.Reducer, with_mean: bool) -> Callable[..., Any]:
    def build(
        site: Site, x: Value, dim: Any = None, *, correction: Any = None, keepdim: bool = False
    ) -> Any:
        if type(correction) is Number:
            raise Unsupported
        correction = 1.0 if correction is None else float(correction)
        options = {"correction": correction, "is_compensated": True}
        result = _reduced(site, function, x, dim, site.dtype, **options)
        return [result, _reduced(site, "mean", x, dim, site.dtype)] if with_mean else result

    return build


def _best(site: Site, x: Value, dim: int, count: int, ranking: Ranking) -> list[Value]:
    if x.dtype == BOOL or not x.size:
        raise Unsupported
    found = site.ir.add_any(op.TopK(axis_of(x, dim), int(count), ranking), x)
    return [site.ir.reshape(each, *site.shape) for each in found]


def _max_min(largest: bool) -> Callable[..., list[Value]]:
    return lambda site, x, dim, keep=False: _best(site, x, dim, 1, Ranking(largest, nan_wins=True))


def _argmax_argmin(largest: bool) -> Callable[..., Value]:
    def build(site: Site, x: Value, dim: int | None = None, keep: bool = False) -> Value:
        x, dim = (site.ir.reshape(x, x.size), 0) if dim is None else (x, dim)
        return _max_min(largest)(site, x, dim)[1]

    return build


def _topk(
    site: Site, x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value]:
    return _best(site, x, dim, k, Ranking(largest, nan_wins=largest))


def _cumulative(function: Any) -> Callable[..., Value]:
    def build(site: Site, x: Value, dim: int, dtype: Any = None) -> Value:
        """PyTorch's totals are wider than its floats."""
        total = _WIDER.get(site.dtype, site.working)
        return site.ir.add(
            op.Cumulative(function, axis_of(x, dim), site.dtype, total), site.cast(x)
        )

    return build


def _sort(
    site: Site, x: Value, dim: int = -1, descending: bool = False, stable: Any = None
) -> list[Value]:
    """Whichever of the two results is not used costs nothing."""
    axis = axis_of(x, dim)
    values = site.ir.along(
        site.ir.add(op.Sort(axis), x), axis, slice(None, None, -1 if descending else 1)
    )
    return [values, site.ir.add(op.ArgSort(axis, descending), x)]


def _search(
    site: Site, entries: Value, x: Any, *, right: bool = False, side: Any = None, **rest: Any
) -> Value:
    if entries.ndim != 1 or type(x) is not Value or x.dtype != entries.dtype or rest.get("sorter"):
        raise Unsupported
    return site.cast(site.ir.add(op.SearchSorted(right or side == "right"), entries, x))


def _logsumexp(site: Site, x: Value, dim: Any, keepdim: bool = False) -> Value:
    return _reduced(site, "logsumexp", x, dim, site.dtype)


def _nansum(
    site: Site, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    if is_real(x.dtype) and not is_real(site.dtype):
        raise Unsupported
    return _reduced(site, "sum", site.cast(x), dim, site.dtype, skips_nan=is_real(site.dtype))


def _pooled(site: Site, x: Value, rank: int, pool: op.Pool) -> Value:
    """Add a pooling whose kernel, stride, padding and dilation may be single numbers."""
    if not is_real(site.dtype):
        raise Unsupported
    if pool.kernel is not None:
        steps = pool.kernel, pool.stride or pool.kernel, pool.padding, pool.dilation
        per_axis = (tuple(map(int, np.broadcast_to(x, rank))) for x in steps)
        kernel, stride, padding, dilation = per_axis
        pool = pool._replace(kernel=kernel, stride=stride, padding=padding, dilation=dilation)
    return site.ir.add(pool, x, site.shape[-rank:])


def _filled(given: tuple[Any, ...], *defaults: Any) -> tuple[Any, ...]:
    """ATen leaves out the trailing arguments that have their defaults."""
    return *given, *defaults[len(given) :]


def _max_pool(rank: int) -> Callable[..., Value]:
    def build(site: Site, x: Value, *given: Any) -> Value:
        return _pooled(site, x, rank, op.Pool("max", *_filled(given, None, (), 0, 1, False)))

    return build


def _average_pool(site: Site, x: Value, *given: Any) -> Value:
    kernel, stride, padding, *options, divisor = _filled(given, None, (), 0, False, True, None)
    options.append(divisor and int(divisor))
    return _pooled(site, x, 2, op.Pool("mean", kernel, stride, padding, (1,), *options))


def _adaptive_average_pool(site: Site, x: Value, outputs: Sequence[int]) -> Value:
    return _pooled(site, x, 2, op.Pool("mean", None))


_BUILDERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("sum.default", "sum.dim_IntList"), _reduction("sum")),
    **dict.fromkeys(("mean.default", "mean.dim"), _reduction("mean")),
    **dict.fromkeys(("amax", "max.default"), _reduction("max")),
    **dict.fromkeys(("amin", "min.default"), _reduction("min")),
    **dict.fromkeys(("any.default", "any.dim"), _reduction("any")),
    **dict.fromkeys(("all.default", "all.dim"), _reduction("all")),
    "var.correction": _var_std("var", with_mean=False),
    "std.correction": _var_std("std", with_mean=False),
    "var_mean.correction": _var_std("var", with_mean=True),
    "std_mean.correction": _var_std("std", with_mean=True),
    "max.dim": _max_min(True),
    "min.dim": _max_min(False),
    "argmax": _argmax_argmin(True),
    "argmin": _argmax_argmin(False),
    "topk": _topk,
    **dict.fromkeys(("prod.default", "prod.dim_int"), _reduction("prod")),
    "nansum": _nansum,
    "logsumexp.default": _logsumexp,
    "cumsum.default": _cumulative("add"),
    "cumprod.default": _cumulative("multiply"),
    "logcumsumexp.default": _cumulative("logaddexp"),
    **dict.fromkeys(("sort.default", "sort.stable"), _sort),
    "searchsorted.Tensor": _search,
    "bucketize.Tensor": lambda site, x, entries, **options: _search(site, entries, x, **options),
    "max_pool1d": _max_pool(1),
    "max_pool2d": _max_pool(2),
    "max_pool3d": _max_pool(3),
    "avg_pool2d": _average_pool,
    **dict.fromkeys(("adaptive_avg_pool2d", "_adaptive_avg_pool2d"), _adaptive_average_pool),
}
ATEN_LOWERINGS = {name: AtenLowering(build) for name, build in _BUILDERS.items()}
