"""Lowerings of element-wise operators and of tensor factories."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from matmill.formats.elements import is_real
from matmill.frontends.torch.site import AtenLowering, Site
from matmill.ir import operators as op
from matmill.ir.graph import Number, Unsupported, Value
from matmill.ir.promotion import BOOL, INDEX, value_of
from matmill.layout.sizes import Dim
from matmill.torch.arrays import NUMPY_TYPES, TORCH_TYPES

_FLOAT64 = np.dtype(np.float64)
_OF_BOOLEANS = {"add": "bitwise_or", "multiply": "bitwise_and"}

#: ATen's names, and ours.
_FUNCTIONS = {
    **{name: name for name in "sqrt reciprocal exp log log1p sin cos tanh sigmoid silu".split()},
    **{name: name for name in "relu floor ceil maximum minimum".split()},
    **{name: name for name in "bitwise_and bitwise_or bitwise_xor".split()},
    **{name: name for name in "exp2 expm1 log2 log10 tan sinh cosh erf erfc trunc hypot".split()},
    **{name: name for name in "copysign fmax fmin logaddexp logaddexp2".split()},
    **{f"a{name}": f"arc{name}" for name in "sin cos tan tan2 sinh cosh tanh".split()},
    **{"special_ndtr": "ndtr", "bitwise_left_shift": "left_shift", "__lshift__": "left_shift"},
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), "right_shift"),
    **{"abs": "absolute", "neg": "negative", "mul": "multiply", "round.default": "rint"},
    **{"bitwise_not": "invert", "where.self": "where"},
    **dict.fromkeys(("div.Tensor", "div.Scalar"), "divide"),
}
_COMPARISONS = {
    **{"eq": "equal", "lt": "less", "le": "less_equal"},
    **{"ne": "not_equal", "gt": "greater", "ge": "greater_equal"},
    **{name: name for name in "logical_and logical_or logical_xor logical_not".split()},
    **{name: name for name in "isnan isinf signbit".split()},
}


def _function(name: str) -> Callable[..., Value]:
    def build(site: Site, *operands: Any) -> Value:
        return site.step(_OF_BOOLEANS.get(name, name) if site.dtype == BOOL else name, *operands)

    return build


def _comparison(name: str) -> Callable[..., Value]:
    def build(site: Site, *operands: Any) -> Value:
        samples = [
            torch.empty((1,) * bool(x.ndim), dtype=TORCH_TYPES[x.dtype], device="meta")
            if type(x) is Value
            else value_of(x)
            for x in operands
        ]
        dtype = NUMPY_TYPES[torch.result_type(samples[0], samples[-1])]
        operands = tuple(site.cast(x, dtype) if type(x) is Value else x for x in operands)
        return site.test(name, *operands, dtype=dtype)

    return build


def _sum(name: str, reverse: bool = False) -> Callable[..., Value]:
    def build(site: Site, x: Any, y: Any, alpha: Any = 1) -> Value:
        x, y = (y, x) if reverse else (x, y)
        if alpha != 1:
            y = site.inner("bitwise_and" if site.dtype == BOOL else "multiply", y, alpha)
        return _function(name)(site, x, y)

    return build


def _sign(site: Site, x: Value) -> Value:
    """That of NaN is 0."""
    numbers = site.step("where", site.test("isnan", x, dtype=x.dtype), 0, x)
    return x if x.dtype == BOOL else site.step("sign", numbers)


def _division(name: str) -> Callable[..., Value]:
    def build(site: Site, x: Any, y: Any) -> Value:
        if is_real(site.dtype) or (type(y) in (int, Dim) and y != 0):
            return site.step(name, x, y)
        if type(y) is not Value or not site.ir.example.operand(y).size or 0 in site.shape:
            raise Unsupported
        is_zero = site.test("equal", site.cast(y), 0, dtype=site.dtype)
        site.ir.add(op.CheckIndices("ZeroDivisionError", RuntimeError), is_zero, 1)
        return site.step(name, x, y)

    return build


def _divide(site: Site, x: Any, y: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor" or (rounding_mode and not is_real(site.dtype)):
        name = "floor_divide" if rounding_mode == "floor" else "truncated_quotient"
        return _division(name)(site, x, y)
    quotient = site.step("divide", x, y)
    return site.step("trunc", quotient) if rounding_mode else quotient


def _round(site: Site, x: Value, decimals: int) -> Value:
    if not is_real(x.dtype):
        raise Unsupported
    return site.cast(site.ir.add(op.Round(int(decimals)), site.cast(x, site.working)))


def _power(site: Site, x: Any, exponent: Any) -> Value:
    if not is_real(site.dtype) and not (type(exponent) is int and exponent > 0):
        raise Unsupported
    if type(x) is Value and type(exponent) in (int, float):
        return site.ir.add(op.Power(site.dtype), site.cast(x), exponent)
    return site.step("power", x, exponent)


def _clamp(site: Site, x: Value, min: Any = None, max: Any = None) -> Value:
    for operation, bound in (("maximum", min), ("minimum", max)):
        x = x if bound is None else site.step(operation, x, bound)
    return x


def _gelu(site: Site, x: Value, approximate: str = "none") -> Value:
    return site.step("gelu" if approximate == "none" else "gelu_tanh", x)


def _masked_fill(site: Site, x: Value, mask: Value, value: Any) -> Value:
    return site.step("where", mask, value, x)


def _same(site: Site, x: Value, *rest: Any, **options: Any) -> Value:
    """Whether it needs memory of its own is decided elsewhere, and so is the order there."""
    return site.cast(x)


def filled(site: Site, value: Any) -> Value:
    scalar = site.cast(site.ir.add(op.FromNumber(site.dtype), value))
    return site.ir.add(op.Broadcast(), scalar, site.shape)


def _filled_with(value: int) -> Callable[..., Value]:
    return lambda site, *arguments, **options: filled(site, value)


def _filled_with_last(site: Site, *arguments: Any, **options: Any) -> Value:
    return filled(site, arguments[-1])


def _arange(site: Site, *bounds: Any, **options: Any) -> Value:
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    dtype, numbers = _FLOAT64 if is_real(site.dtype) else INDEX, site.positions(site.shape[0])
    if dtype is INDEX and float in (type(value_of(x)) for x in bounds):
        raise Unsupported
    if step != 1:
        numbers = site.step("multiply", numbers, step, dtype=dtype)
    if type(start) in (Number, Dim) or start:
        numbers = site.step("add", numbers, start, dtype=dtype)
    return site.cast(numbers)


def _constant(site: Site, values: Value | np.ndarray[Any, Any]) -> Value:
    return values if isinstance(values, Value) else site.ir.constant(values)


_BUILDERS: dict[str, Callable[..., Value]] = {
    **{name: _function(own) for name, own in _FUNCTIONS.items()},
    **{name: _comparison(own) for name, own in _COMPARISONS.items()},
    "add": _sum("add"),
    "sub": _sum("subtract"),
    "rsub": _sum("subtract", reverse=True),
    **{name: _division(name) for name in ("remainder", "fmod", "floor_divide")},
    **dict.fromkeys(("div.Tensor_mode", "div.Scalar_mode"), _divide),
    "sign": _sign,
    "round.decimals": _round,
    "pow": _power,
    "rsqrt": lambda site, x: site.step("reciprocal", site.inner("sqrt", x)),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda site, x, max: _clamp(site, x, None, max),
    "hardtanh": lambda site, x, low=-1, high=1: _clamp(site, x, low, high),
    "leaky_relu": lambda site, x, slope=0.01: site.step("leaky_relu", x, slope),
    "gelu": _gelu,
    "masked_fill": _masked_fill,
    **dict.fromkeys(("clone", "_to_copy", "prims::convert_element_type"), _same),
    **dict.fromkeys("empty empty_like new_empty".split(), _filled_with(0)),
    **dict.fromkeys("zeros zeros_like new_zeros zero".split(), _filled_with(0)),
    **dict.fromkeys("ones ones_like new_ones".split(), _filled_with(1)),
    **dict.fromkeys("full full_like new_full fill scalar_tensor".split(), _filled_with_last),
    "arange": _arange,
    "lift_fresh_copy": _constant,
}
ATEN_LOWERINGS = {name: AtenLowering(build) for name, build in _BUILDERS.items()}
