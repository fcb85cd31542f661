"""Lowerings of reductions, of running totals and of selections."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from matmill.expr.reductions import Ranking, neutral
from matmill.formats.elements import element_of, is_real
from matmill.frontends.onnx.lowerings.indexing import gather_elements
from matmill.frontends.onnx.site import Site, axis_of, working_type
from matmill.frontends.onnx.tensors import Tensor
from matmill.ir import operators as op
from matmill.ir.promotion import BOOL, INDEX
from matmill.layout.sizes import hint, maximum

#: A selection of more takes longer than a sort.
_MOST_SELECTED = 1024


def _total(function: str) -> Callable[..., Tensor]:
    return lambda site, x, *how: site.reduce(function, x, *how)


def _extreme(function: str) -> Callable[..., Tensor]:
    def reduced(site: Site, x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
        if x.dtype == BOOL:
            return site.reduce("any" if function == "max" else "all", x, axes, keepdims)
        if all(x.shape[axis] > 0 for axis in axes):
            return site.reduce(function, x, axes, keepdims)
        shape = site.reduce("sum", x, axes, keepdims).shape
        return site.full(shape, neutral(function, element_of(x.dtype)), x.dtype)

    return reduced


def _mean(site: Site, x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    if is_real(x.dtype):
        return site.reduce("mean", x, axes, keepdims)
    count = maximum(math.prod(x.shape[axis] for axis in axes), 1)
    total = site.reduce("sum", site.cast(x, INDEX), axes, keepdims)
    return site.cast(site.math(INDEX).truncated_quotient(total, count), x.dtype)


def _around_sum(before: str | None, after: str | None) -> Callable[..., Tensor]:
    def reduced(site: Site, x: Tensor, *how: Any) -> Tensor:
        dtype = np.dtype(np.float64) if after and not is_real(x.dtype) else working_type(x.dtype)
        terms = site.step(before, dtype, x) if before else site.cast(x, dtype)
        total = site.reduce("sum", terms, *how)
        return site.cast(site.step(after, dtype, total) if after else total, x.dtype)

    return reduced


def _log_sum_exp(site: Site, x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    if not all(x.shape[axis] > 0 for axis in axes):
        return _around_sum(None, "log")(site, x, axes, keepdims)
    floats = x if is_real(x.dtype) else site.cast(x, np.float64)
    return site.cast(site.reduce("logsumexp", floats, axes, keepdims), x.dtype)


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    **{"Sum": _total("sum"), "Prod": _total("prod"), "Mean": _mean},
    **{"Max": _extreme("max"), "Min": _extreme("min"), "LogSumExp": _log_sum_exp},
    **{"L1": _around_sum("absolute", None), "L2": _around_sum("square", "sqrt")},
    **{"SumSquare": _around_sum("square", None), "LogSum": _around_sum(None, "log")},
}


def _reduction(reduced: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def lower(
        site: Site, x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        (given,) = site.constants(axes)
        chosen = {
            axis_of(x, axis) for axis in given or range(0 if noop_with_empty_axes else x.ndim)
        }
        return reduced(site, x, sorted(chosen), bool(keepdims))

    return lower


def best(site: Site, x: Tensor, axis: int, count: int, largest: bool) -> list[Tensor]:
    """The values and their places. NaN counts as the largest."""
    shape = [count if i == axis else n for i, n in enumerate(x.shape)]
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"it takes {hint(count)} of {hint(x.shape[axis])} values")
    if type(count) is int and 0 < count <= _MOST_SELECTED:
        made = site.ir.add_any(op.TopK(axis, count, Ranking(largest, largest)), site.value(x))
        return [site.shaped(y, shape) for y in made]
    places = site.along(site.add(op.ArgSort(axis, largest), x, shape=x.shape), axis, slice(count))
    return [gather_elements(site, x, places, axis=axis), places]


def _top_k(
    site: Site, x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> Any:
    return tuple(best(site, x, axis_of(x, axis), site.size(k), bool(largest)))


def _best_place(largest: bool) -> Callable[..., Tensor]:
    def lower(
        site: Site, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        axis = axis_of(x, axis)
        _, place = best(site, site.flip(x, axis) if select_last_index else x, axis, 1, largest)
        place = site.math(INDEX).subtract(x.shape[axis] - 1, place) if select_last_index else place
        return place if keepdims else site.along(place, axis, 0)

    return lower


def _cumulative(function: Any, start: int) -> Callable[..., Tensor]:
    def lower(site: Site, x: Tensor, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        axis = axis_of(x, site.constant(axis))
        x = site.flip(x, axis) if reverse else x
        if exclusive:
            widths = [(1, 0), *[(0, 0)] * (x.ndim - 1 - axis)]
            x = site.along(site.pad(x, widths, start), axis, slice(x.shape[axis]))
        running = op.Cumulative(function, axis, x.dtype, working_type(x.dtype))
        totals = site.add(running, x, shape=x.shape)
        return site.flip(totals, axis) if reverse else totals

    return lower


def _log_cumulative(site: Site, x: Tensor, *, axis: int = 0) -> Tensor:
    return _cumulative("logaddexp", 0)(site, x, axis)


LOWERINGS: dict[str, Callable[..., Any]] = {
    **{f"Reduce{name}": _reduction(x) for name, x in _REDUCTIONS.items()},
    "TopK": _top_k,
    "ArgMax": _best_place(True),
    "ArgMin": _best_place(False),
    "CumSum": _cumulative("add", 0),
    "CumProd": _cumulative("multiply", 1),
    "LogCumSumExp": _log_cumulative,
}
