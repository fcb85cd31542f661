"""NumPy as people write it. Each program must fuse wholly, and give what NumPy gives."""

import math
import textwrap
import warnings

import numpy as np
import pytest
import scipy.special
import scipy.stats
from support import assert_alike, laid_out, strictly

import matmill as mm

#: x and y are matrices, v is a vector as long as a row, and i has some numbers of columns.
ANY_TYPE = """
np.cumsum(x), np.cumsum(x, 0), x.cumsum(-1), np.cumprod(x % 3, 1), np.cumsum(x, 1, dtype=float)
np.maximum.accumulate(x), np.minimum.accumulate(x, 1), np.add.accumulate(v[::-1])
np.sort(x), np.sort(x, 0), np.sort(x, None), np.sort(v, kind="stable")
np.argsort(x, kind="stable"), x.argsort(0, "stable"), np.argsort(x, None, stable=True)
z = x.copy(); z.sort(0); return z
np.searchsorted(np.sort(v), x), np.sort(v).searchsorted(x, "right"), np.searchsorted(np.sort(v), 2)
np.median(x), np.median(x, 0), np.median(x, axis=1, keepdims=True), np.median(v)
x[i % len(x), i], x[:, i], x[i[:, None] % len(x), i], x[-1, i], x[::-1][i % len(x), -1 - i]
z = np.stack([x, y]); return z[i % 2, :, i], z[:, i % len(x), i], z[i % 2, i % len(x)], z[0, :, i]
z = x.copy(); z[i % len(x), i] = v[i]; return z
z = x.copy(); np.add.at(z, (i % len(x), i), 1); np.add.at(z, i % len(x), v); return z
z = v.copy(); np.maximum.at(z, i, x[0, i]); np.subtract.at(z, i, v[i]); return z
np.take_along_axis(x, np.argsort(y, 1, "stable"), 1), np.take_along_axis(x, i[None] % len(x), 1)
z = x.copy(); np.put_along_axis(z, y.argmax(1)[:, None], 0, 1); return z
np.nonzero(x > y), np.where(v > 1), np.flatnonzero(x), np.argwhere(x > 2), np.count_nonzero(x)
x[x > y], x[y[:, 0] > 1], x[:, v > 1], x[x != x], x[x > 1].sum()
z = x.copy(); z[z < 2] = 0; z[y[:, 0] > 1] = v; z[:, v > 1] = 7; return z
z = x.copy(); m = y > 1; z[m] = y[m] * 2; z[~m] += 1; z[y[:, 0] > 1] = y[y[:, 0] > 1]; return z
np.bincount(i), np.bincount(i, v[i], 40), np.bincount(i, minlength=len(v))
x[np.argmax(y[:, 0])], v[v.argmin()], x[y[:, 0].argmin(), v.argmax()], v[: v.argmax()]
z = x.copy(); row = z[y[:, 0].argmax()]; row += 1; z[:, v.argmin()] = 0; return z, row
np.prod(x % 3, 0), (x % 2 + 1).prod(1), np.multiply.reduce(v[:3]), np.prod(x[:0], 0), np.ptp(x, 1)
np.sign(x), x % 3, x // 2, divmod(x, 3), np.fmax(x, v), np.isfinite(x), np.signbit(x)
np.roll(x, 1), np.roll(x, -2, 1), np.roll(x, (1, 20), (0, 1)), np.roll(v, len(x))
np.diff(x), np.diff(x, 2, 0), np.diff(v, prepend=v[0]), np.append(v, v[:2]), np.append(x, y, 0)
np.tile(v, 3), np.tile(x, (2, 1, 2)), np.tile(v, (len(x), 1)), np.repeat(x, 2), x.repeat(3, 0)
np.triu(x), np.tril(x, -1), np.triu(v, 1), np.tri(len(x), len(v)), np.trace(x), x.diagonal(1)
np.diag(v), np.diag(v, -1), np.diag(x), np.diag(x, 2)
z = x.copy(); np.fill_diagonal(z, 0); return z
[np.pad(x, ((1, 2), (20, 3)), mode) for mode in ("edge", "reflect", "symmetric", "wrap")]
np.arange(len(x)), np.arange(1, x.size, 3), np.arange(len(v), 0, -1, dtype=float) * v
np.eye(len(v)), np.eye(*x.shape, k=1, dtype=x.dtype), np.identity(len(x)) @ x
np.linspace(0, 1, len(v)) + v, np.linspace(-1.0, len(x), 5, endpoint=False)
(x > 1) @ (y > 1).T, np.dot(x > 2, v > 2)
out = np.zeros(x.shape); out[1:] = x[:-1]; return out
out = np.zeros_like(x); out[1:] += x[:-1]; out[0] = 5; return out
out = np.eye(3); row = out[1]; out[0, 1] = v[0]; row += v[:3]; out.T[2] *= 2; return out, row
out = np.array([1.0, 2.0]); out += v[:2]; out[0] = 3; return out
out = np.full((2, len(v)), 7); out[1] = np.ones(len(v), int); return out, np.empty((0, len(x)))
np.asarray(x), np.array(x, float), np.ascontiguousarray(x.T), np.array(v, ndmin=3), np.array(v[0])
np.array([v, x[0]]), np.array([[v[0], 1], [len(v), x.max()]]), np.float32(v[0]), v[0].astype(float)
np.concatenate([[0], v]), np.stack([v[0], v[1]]), np.column_stack([v, v]), np.hstack([v[0], v])
x / len(x), x[: len(x) // 2], x[: min(len(x), 3)], x * max(len(v), 4), max(v[0], v[1])
np.subtract.outer(v, v), np.meshgrid(v, x[:, 0]), np.meshgrid(v, i, v, indexing="ij")
np.select([x > 2, y > 1], [x, y], 1)
np.atleast_1d(v[0]), np.atleast_2d(v), np.atleast_3d(x), np.dstack([x, y]), v[:3] + [1, 2, 3]
np.fliplr(x), np.flipud(x), np.rot90(x)
np.r_[v, 0, v[:2]], np.c_[v, v * 2], np.c_[np.ones(len(x)), x], np.unique(i), x[:, :2] @ [1, 2]
np.average(x, 1, v + 1), np.average(x, weights=y * y + 1), max(v[0], v[1], v[2])
np.polyval(v[:2], x), np.inner(x, v), x.max(1, initial=3), x[:0].min(0, initial=3)
"""
FLOATS = """
np.round(x), np.round(x, 2), x.round(-1), np.round(v[0], 1), np.trunc(x), np.copysign(x, y)
z = np.where(y > 1, np.nan, x); return [f(z, 1) for f in NAN_REDUCTIONS]
z = np.where(y > 0, np.nan, x); return [f(z) for f in NAN_REDUCTIONS], np.nanvar(z, 0, ddof=1)
z = np.where(y > 1, np.nan, x); return np.sort(z), np.argsort(z, kind="stable"), np.median(z, 1)
np.nan_to_num(x / np.floor(y)), np.isclose(x, y), np.isposinf(1 / np.floor(y)), np.isneginf(x)
np.divide(x, y, out=np.zeros_like(x), where=y > 1), np.exp(x, dtype=float), np.sinc(x)
np.cov(x), np.cov(x, rowvar=False), np.corrcoef(x), np.corrcoef(v, v * v), np.average(x, 0)
np.gradient(x), np.gradient(v, 0.5), np.trapezoid(x), np.trapezoid(v, v * v), np.angle(x + 1j * y)
np.linalg.norm(x, 1, axis=1), np.linalg.norm(v, np.inf), np.linalg.norm(v, 3), np.linalg.norm(x, 1)
z = x.astype(float); return np.percentile(z, [0, 30, 100], axis=1), np.quantile(z, 0.77)
z = x.astype(float); return np.histogram(z), np.histogram(z * 0, 3), np.cross(x[:, :3], v[:3])
z = x.astype(float); return np.interp(z, np.sort(z[0]), np.where(z[1] > 3, np.inf, z[1]))
[np.convolve(v, x[0, :n], mode) for n in (3, 4) for mode in ("full", "same", "valid")]
scipy.special.xlogy(np.floor(x), y), scipy.special.logit(x / 4)
np.logaddexp(x, y), np.logaddexp.reduce(x), np.logaddexp.accumulate(x, 1)
scipy.special.expit(x), scipy.special.erf(x), scipy.special.ndtr(x), scipy.special.erfc(x)
scipy.special.softmax(x), scipy.special.softmax(x, 1), scipy.special.log_softmax(x, axis=0)
scipy.special.logsumexp(x), scipy.special.logsumexp(np.log(0 * x * x), axis=1, keepdims=True)
z = x.astype(float); return scipy.stats.norm.cdf(z), scipy.stats.norm.pdf(z, 1, 2)
x * math.exp(-len(x)), x * math.sqrt(len(v)), np.arange(0.5, len(v), 0.25), x * float(len(x))
"""
NAN_REDUCTIONS = np.nansum, np.nanprod, np.nanmean, np.nanmax, np.nanmin, np.nanvar, np.nanstd
NAMES = {"np": np, "math": math, "scipy": scipy, "NAN_REDUCTIONS": NAN_REDUCTIONS}


def program(text):
    body = text if "return" in text else f"return {text}"
    names = {**NAMES, "__name__": "program"}
    exec(f"def function(x, y, v, i):\n{textwrap.indent(body, '    ')}", names)
    return names["function"]


def arguments(rng, rows, columns, dtype, layout):
    x, y = (rng.uniform(-2 * (dtype != "u1"), 5, (2, rows, columns))).astype(dtype)
    v, i = rng.uniform(0, 4, columns).astype(dtype), rng.integers(0, columns, 6)
    return laid_out(x, layout), y, laid_out(v, layout), i


def check(rng, text, dtype, layout):
    function = program(text)
    fused = strictly(function)
    for shape in ((5, 7), (6, 19), (7, 21)):
        given = arguments(rng, *shape, dtype, layout)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert_alike(fused(*given), function(*given), 1e-4 if dtype == "f4" else 1e-10)


@pytest.mark.parametrize("text", ANY_TYPE.strip().splitlines())
@pytest.mark.parametrize(
    ("dtype", "layout"), [("f8", "C"), ("f4", "F"), ("i8", "reversed"), ("u1", "gapped")]
)
def test_of_any_type(rng, text, dtype, layout):
    check(rng, text, dtype, layout)


@pytest.mark.parametrize("text", FLOATS.strip().splitlines())
@pytest.mark.parametrize(("dtype", "layout"), [("f8", "C"), ("f4", "gapped F")])
def test_of_floats(rng, text, dtype, layout):
    check(rng, text, dtype, layout)


ERRORS = """
x[i + 99, i]
x[i, i[:2]]
x[x.argmax() + 99]
x[v > 0]
x[x > 99].max()
np.bincount(i - 99)
np.take_along_axis(x, i[None] + 99, 1)
np.take_along_axis(x, i, 1)
np.add.at(v, i + 99, 1)
np.array([v, v[1:]])
np.zeros(-len(v))
np.repeat(v, -1)
np.pad(v[:0], 1, "edge")
np.sort(x, 2)
z = v.copy(); z[v > -9] = v[:2]; return z
z = x.copy(); z[v > 0] = 1; return z
out = np.zeros(3, int); out += v[:3]; return out
math.sqrt(-v.sum())
np.average(v, weights=v * 0)
np.histogram(v / 0)
"""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("text", ERRORS.strip().splitlines())
def test_errors_are_numpys(rng, text):
    function, given = program(text), arguments(rng, 5, 7, "f8", "C")
    with pytest.raises((ValueError, IndexError, TypeError, ZeroDivisionError)) as expected:
        function(*given)
    fused = mm.fuse(function)
    for _ in range(2):
        with pytest.raises(next(x for x in expected.type.__mro__ if x.__module__ == "builtins")):
            fused(*given)
