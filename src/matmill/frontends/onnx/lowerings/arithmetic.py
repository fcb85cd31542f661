"""Lowerings of element-wise operators, and of activations."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from matmill.formats.elements import is_real
from matmill.frontends.onnx.site import Math, Site, common_type, working_type
from matmill.frontends.onnx.tensors import Known, Tensor
from matmill.ir import operators as op
from matmill.ir.promotion import BOOL, INDEX

#: ONNX's names, and ours.
_UNARY = {
    **{x: x.lower() for x in "Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p Reciprocal Relu".split()},
    **{x: x.lower() for x in "Sigmoid Sign Sin Sinh Sqrt Tan Tanh IsNaN".split()},
    **{f"A{x}": f"arc{x}" for x in "cos cosh sin sinh tan tanh".split()},
    **{"Abs": "absolute", "Neg": "negative", "Round": "rint"},
    **{"Not": "logical_not", "BitwiseNot": "invert"},
}
_BINARY = {
    **{"Add": "add", "Sub": "subtract", "Mul": "multiply"},
    **{"Equal": "equal", "Less": "less", "Greater": "greater"},
    **{"LessOrEqual": "less_equal", "GreaterOrEqual": "greater_equal"},
    **{x: f"logical_{x.lower()}" for x in ("And", "Or", "Xor")},
    **{f"Bitwise{x}": f"bitwise_{x.lower()}" for x in ("And", "Or", "Xor")},
}


def _unary(function: str) -> Callable[..., Tensor]:
    return lambda site, x: site.step(function, x.dtype, x)


def _binary(function: str) -> Callable[..., Tensor]:
    return lambda site, a, b: site.step(function, common_type(a, b), a, b)


def _variadic(function: str) -> Callable[..., Tensor]:
    return lambda site, *xs: reduce(partial(site.step, function, common_type(*xs)), xs)


def _mean(site: Site, *xs: Tensor) -> Tensor:
    m = site.math(working_type(dtype := common_type(*xs)))
    return site.cast(m.divide(reduce(m.add, xs), len(xs)), dtype)


def refuse_any(site: Site, is_bad: Tensor, reason: str) -> None:
    """Raise ValueError, now or in the call."""
    message = f"the {site.node} fails: {reason}"
    if not isinstance(is_bad, Known):
        found = site.reduce("any", is_bad, range(is_bad.ndim))
        site.add(op.CheckIndices(message, ValueError), found, 1, shape=None)
    elif any(map(bool, is_bad.array.flat) if is_bad.is_symbolic else [is_bad.array.any()]):
        raise ValueError(reason)


def _integer_division(site: Site, function: str, a: Tensor, b: Tensor) -> Tensor:
    m = site.math(common_type(a, b))
    refuse_any(site, m.equal(b, 0), "it divides integers by zero")
    return site.step(function, m.dtype, a, b)


def _divide(site: Site, a: Tensor, b: Tensor) -> Tensor:
    if is_real(a.dtype):
        return site.math(common_type(a, b)).divide(a, b)
    return _integer_division(site, "truncated_quotient", a, b)


def _modulo(site: Site, a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    function = "fmod" if fmod else "remainder"
    if is_real(a.dtype):
        return site.step(function, common_type(a, b), a, b)
    return _integer_division(site, function, a, b)


def power(site: Site, x: Tensor, y: Tensor) -> Tensor:
    if is_real(x.dtype):
        if type(y) is Known and y.size == 1 and y.ndim <= x.ndim and not y.is_symbolic:
            return site.add(op.Power(x.dtype), x, float(y.array.item()), shape=x.shape)
        m = site.math(y.dtype if y.dtype == np.float64 else working_type(x.dtype))
        return site.cast(m.power(x, y), x.dtype)
    if is_real(y.dtype):
        return site.cast(site.math(np.float64).power(x, y), x.dtype)
    m = site.math(INDEX)  # A negative power is a fraction, unless it is of 1 or -1.
    is_fraction = site.math(BOOL).logical_and(m.less(y, 0), m.not_equal(m.absolute(x), 1))
    return site.cast(m.where(is_fraction, 0, m.power(x, m.absolute(y))), x.dtype)


def _shift(site: Site, x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    return site.step(
        {"LEFT": "left_shift", "RIGHT": "right_shift"}[direction], common_type(x, y), x, y
    )


def _where(site: Site, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if condition.dtype != BOOL:
        raise TypeError(f"its condition is of {condition.dtype}")
    return site.math(common_type(a, b)).where(condition, a, b)


def _clip(site: Site, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    for function, bound in (("maximum", min), ("minimum", max)):
        if bound is not None:
            x = site.step(
                function, x.dtype, x, site.reshape(bound) if hasattr(bound, "ndim") else bound
            )
    return x


def _is_infinite(
    site: Site, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1
) -> Tensor:
    m = site.wide_math(x)
    if detect_negative and detect_positive:
        return m.isinf(x)
    return m.equal(x, -math.inf if detect_negative else math.inf if detect_positive else math.nan)


def _softplus(m: Math, x: Tensor) -> Tensor:
    return m.add(m.relu(x), m.log1p(m.exp(m.negative(m.absolute(x)))))


def _elu(m: Math, x: Tensor, alpha: float = 1.0) -> Tensor:
    return m.where(m.less(x, 0), m.multiply(m.expm1(x), alpha), x)


def _celu(m: Math, x: Tensor, alpha: float = 1.0) -> Tensor:
    return m.where(m.less(x, 0), m.multiply(m.expm1(m.divide(x, alpha)), alpha), x)


def _leaky_relu(m: Math, x: Tensor, alpha: float = 0.01) -> Tensor:
    return m.leaky_relu(x, alpha)


def _thresholded_relu(m: Math, x: Tensor, alpha: float = 1.0) -> Tensor:
    return m.where(m.greater(x, alpha), x, 0)


def _selu(
    m: Math, x: Tensor, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Tensor:
    return m.multiply(_elu(m, x, alpha), gamma)


def _hard_sigmoid(m: Math, x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return m.clip(m.add(m.multiply(x, alpha), beta), 0, 1)


def _gelu(m: Math, x: Tensor, approximate: str = "none") -> Tensor:
    return {"none": m.gelu, "tanh": m.gelu_tanh}[approximate](x)


def swish(m: Math, x: Tensor, alpha: float = 1.0) -> Tensor:
    return m.silu(x) if alpha == 1 else m.multiply(x, m.sigmoid(m.multiply(x, alpha)))


#: Each takes the functions in the working type, `x` in that type, and the attributes.
ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "Celu": _celu,
    "Elu": _elu,
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda m, x: m.multiply(x, _hard_sigmoid(m, x, 1 / 6)),
    "LeakyRelu": _leaky_relu,
    "Mish": lambda m, x: m.multiply(x, m.tanh(_softplus(m, x))),
    "Selu": _selu,
    "Softplus": _softplus,
    "Softsign": lambda m, x: m.divide(x, m.add(m.absolute(x), 1)),
    "Swish": swish,
    "ThresholdedRelu": _thresholded_relu,
}


def _activation(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def lower(site: Site, x: Tensor, **attributes: Any) -> Tensor:
        m = site.wide_math(x)
        return site.cast(function(m, site.cast(x, m.dtype), **attributes), x.dtype)

    return lower


def _dropout(
    site: Site, x: Tensor, ratio: Any = 0.5, is_training: Any = False, *, seed: int = 0
) -> Any:
    if site.constant(False if is_training is None else is_training) and (
        ratio is None or site.constant(ratio)
    ):
        raise NotImplementedError("it is in training mode")
    return x, site.wants(1) and site.full(x.shape, 1, BOOL if site.opset >= 10 else x.dtype)


LOWERINGS: dict[str, Callable[..., Any]] = {
    **{name: _unary(own) for name, own in _UNARY.items()},
    **{name: _binary(own) for name, own in _BINARY.items()},
    **{name: _activation(function) for name, function in ACTIVATIONS.items()},
    "Sum": _variadic("add"),
    "Max": _variadic("maximum"),
    "Min": _variadic("minimum"),
    "Mean": _mean,
    "Div": _divide,
    "Mod": _modulo,
    "Pow": power,
    "BitShift": _shift,
    "Where": _where,
    "Clip": _clip,
    "IsInf": _is_infinite,
    "Dropout": _dropout,
    "PRelu": _binary("leaky_relu"),
    "Identity": lambda site, x: x,
}
