"""SciPy's functions. They are looked for only once it has been imported."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from matmill.frontends.numpy.decompositions.primitives import is_array
from matmill.frontends.numpy.tracers import apply


def _standardized(x: Any, loc: Any, scale: Any) -> Any:
    """For `scipy.stats`, which gives NaN for a scale that is not positive."""
    x, loc, scale = (apply(np.asarray, y) for y in (x, loc, scale))
    if any(y.dtype not in (np.float64, np.int64) for y in (x, loc, scale)):
        return None
    return (x - loc) / np.where(scale > 0, scale, np.nan), scale


def _of_the_normal(name: str, x: Any, loc: Any = 0, scale: Any = 1) -> Any:
    if (pair := _standardized(x, loc, scale)) is None:
        return NotImplemented
    z, scale = pair
    if name in ("cdf", "sf"):
        return sys.modules["scipy.special"].ndtr(z if name == "cdf" else -z)
    if name == "pdf":
        return np.exp(-(z * z) / 2) / math.sqrt(math.tau) / scale
    return -(z * z) / 2 - math.log(math.tau) / 2 - np.log(scale)


def _xlogy(x: Any, y: Any, /) -> Any:
    if not (
        is_array(x) and is_array(y) and x.ndim and x.dtype == y.dtype in (np.float32, np.float64)
    ):
        return NotImplemented
    return np.where((x == 0) & ~np.isnan(y), 0, x * np.log(y))


def _logit(p: Any, /) -> Any:
    if not (is_array(p) and p.ndim and p.dtype in (np.float32, np.float64)):
        return NotImplemented
    return np.where(abs(p - 0.5) < 0.2, 2 * np.arctanh(2 * p - 1), np.log(p / (1 - p)))


def decomposition_for(function: Any) -> Callable[..., Any] | None:
    special, stats = map(sys.modules.get, ("scipy.special", "scipy.stats"))
    if stats and getattr(function, "__self__", None) is stats.norm:
        is_known = function.__name__ in ("cdf", "sf", "pdf", "logpdf")
        return functools.partial(_of_the_normal, function.__name__) if is_known else None
    known: dict[Any, Any] = {special.xlogy: _xlogy, special.logit: _logit} if special else {}
    return known.get(function)
