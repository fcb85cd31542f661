"""Lowerings of random operators. A number is a hash of a seed and of its place."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from matmill.formats.elements import DType
from matmill.frontends.onnx.site import Math, Site, working_type
from matmill.frontends.onnx.tensors import Known, Tensor
from matmill.ir import operators as op
from matmill.ir.promotion import INDEX
from matmill.layout.axes import Shape
from matmill.weights.files.onnx import dtype_of

_WORD = np.dtype(np.uint64)
#: SplitMix64's: the step between counters, and the shifts and factors that mix one.
_GOLDEN = 0x9E3779B97F4A7C15
_ROUNDS, _LAST_SHIFT = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)), 31


def _mixed(m: Math, key: Tensor, counter: Any) -> Tensor:
    x = m.add(m.multiply(m.add(counter, 1), _GOLDEN), key)
    for shift, factor in _ROUNDS:
        x = m.multiply(m.bitwise_xor(x, m.right_shift(x, shift)), factor)
    return m.bitwise_xor(x, m.right_shift(x, _LAST_SHIFT))


def _key(site: Site, seed: float | None) -> Tensor:
    """With a seed, the numbers follow from that and from how many calls there have been."""
    m, stage = site.math(_WORD), site.stage
    if seed is None:
        key = _mixed(
            m, site.index(stage.seeds(), 0), stage.draws.setdefault(site.identity, len(stage.draws))
        )
    else:
        key = _mixed(m, Known(np.array(seed).view(_WORD)), site.index(stage.seeds(), 1))
    return reduce(partial(_mixed, m), stage.turns, key)


def _fractions(site: Site, key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    """From 0 up to but not 1, with all the bits that the type has."""
    m, real = site.math(_WORD), site.math(dtype)
    bits = np.finfo(dtype).nmant + 1
    words = m.right_shift(
        _mixed(m, key, site.reshape(site.iota(math.prod(shape)), *shape)), 64 - bits
    )
    return real.multiply(site.cast(words, INDEX), 2.0**-bits)


def _uniform(
    site: Site,
    *,
    shape: Shape,
    dtype: Any = 1,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    dtype = dtype_of(dtype) if type(dtype) is int else dtype
    m = site.math(working_type(dtype))
    return site.cast(
        m.add(m.multiply(_fractions(site, _key(site, seed), shape, m.dtype), high - low), low),
        dtype,
    )


def _normal(
    site: Site,
    *,
    shape: Shape,
    dtype: Any = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    """By the transform of Box and Muller."""
    dtype = dtype_of(dtype) if type(dtype) is int else dtype
    m, key = site.math(working_type(dtype)), _key(site, seed)
    first, second = (
        _fractions(site, _mixed(site.math(_WORD), key, n), shape, m.dtype) for n in range(2)
    )
    radius = m.sqrt(m.multiply(m.log(m.subtract(1, first)), -2))
    normal = m.multiply(radius, m.cos(m.multiply(second, 2 * math.pi)))
    return site.cast(m.add(m.multiply(normal, scale), mean), dtype)


def _like(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda site, x, *, dtype=0, **rest: draw(
        site, shape=x.shape, dtype=dtype or x.dtype, **rest
    )


def _bernoulli(site: Site, p: Tensor, *, dtype: int = 0, seed: float | None = None) -> Tensor:
    m = site.wide_math(p)
    is_drawn = m.less(_fractions(site, _key(site, seed), p.shape, m.dtype), p)
    return site.cast(is_drawn, dtype_of(dtype) if dtype else p.dtype)


def _multinomial(
    site: Site, logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    m, (batch, _) = site.math(np.float64), logits.shape
    weights = m.exp(m.subtract(logits, site.reduce("max", logits, [1])))
    totals = site.add(op.Cumulative("add", 1, m.dtype, m.dtype), weights, shape=weights.shape)
    drawn = m.multiply(
        _fractions(site, _key(site, seed), (sample_size, batch, 1), m.dtype),
        site.along(totals, 1, slice(totals.shape[1] - 1, None)),
    )
    passed = site.cast(m.less_equal(totals, drawn), dtype_of(dtype))
    return site.transpose(site.reduce("sum", passed, [2], False), 1, 0)


LOWERINGS: dict[str, Callable[..., Any]] = {
    "RandomUniform": _uniform,
    "RandomUniformLike": _like(_uniform),
    "RandomNormal": _normal,
    "RandomNormalLike": _like(_normal),
    "Bernoulli": _bernoulli,
    "Multinomial": _multinomial,
}
