"""Operations on whole rows. They work on arrays, and inside `fuse`.

Half types are computed in float32 and rounded once. A row's result depends neither on the other
rows nor on the number of threads.
"""

import operator
from collections.abc import Sequence
from typing import Any, cast

from matmill.arguments import as_array, as_output, check_choice, deferrable
from matmill.compiler.builder import Builder
from matmill.expr.reductions import Ranking
from matmill.formats.catalog import ACTIVATIONS
from matmill.formats.elements import Array
from matmill.ir import operators as op
from matmill.ir.graph import Number, Value
from matmill.program.calls import run
from matmill.program.drafts import Build
from matmill.typing import ArrayLike, Narrowing

#: A request's one float, whose value the graph does not depend on.
_FACTOR = Number(0, 0.0)


@deferrable
def softmax(x: ArrayLike, axis: int = -1) -> Array:
    """exp(x), scaled so that it sums to 1 along `axis`."""
    return _results("softmax", _softmax, (operator.index(axis),), [as_array(x)])[0]


@deferrable
def layer_norm(
    x: ArrayLike, weight: ArrayLike | None = None, bias: ArrayLike | None = None, eps: float = 1e-5
) -> Array:
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the last axis."""
    arrays = as_array(x), _optional(weight), _optional(bias)
    return _results("layer_norm", _layer_norm, (), arrays, float(eps))[0]


@deferrable
def rms_norm(x: ArrayLike, weight: ArrayLike | None = None, eps: float = 1e-6) -> Array:
    """x / sqrt(mean(x**2) + eps) * weight, over the last axis."""
    return _results("rms_norm", _rms_norm, (), (as_array(x), _optional(weight)), float(eps))[0]


@deferrable
def topk(x: ArrayLike, k: int, *, largest: bool = True) -> tuple[Array, Array]:
    """The `k` largest or smallest values along the last axis, and their int64 indices.

    The best comes first. A tie goes to the lower index, and NaN counts as the largest. Under
    `fuse`, `topk(q @ w, k)` never stores the scores.
    """
    values, indices = _results("topk", _topk, (operator.index(k), bool(largest)), [as_array(x)])
    return values, indices


@deferrable
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    causal: bool = False,
    scale: float | None = None,
    lengths: ArrayLike | None = None,
    ragged: bool = False,
    activations: Narrowing = "exact",
    out: ArrayLike | None = None,
) -> Array:
    """softmax(q @ k.mT * scale) @ v, without storing the scores. A row with no key gives zeros.

    Args:
        q: (..., heads, queries, d).
        k, v: (..., groups, keys, d) and (..., groups, keys, dv). Each group serves heads / groups
            neighbouring heads.
        mask: Broadcasts against (..., heads, queries, keys). A bool keeps the keys where it is
            true, and a float is added to the scores.
        causal: A query sees no later key. The last query is aligned with the last key that counts.
        scale: By default d ** -0.5.
        lengths: Integers that broadcast against `...`. Only so many keys count, and the rest are
            not read. They are read at run time, so new ones need no new plan.
        ragged: The tokens are sequences of those `lengths`, one after another, and a query sees
            only the keys of its own. Then q, k and v have three axes, and there is no mask.
        activations: With "bf16" or "int8", the two products may round their factors to bfloat16.
        out: Where to store the result. It may overlap the inputs.
    """
    arrays = as_array(q), as_array(k), as_array(v), _optional(mask), _optional(lengths)
    target = None if out is None else as_output("attention", out)
    numbers = () if scale is None else (float(scale),)
    options = attention_operator(causal, ragged, activations), bool(numbers)
    (result,) = _results("attention", _attention, options, (*arrays, target), *numbers)
    return result if out is None else cast(Array, out)


def attention_operator(causal: Any, ragged: Any, activations: Any) -> op.Attention:
    check_choice("attention", "activations", activations, ACTIVATIONS)
    return op.Attention(bool(causal), bool(ragged), narrows=activations != "exact")


def _optional(x: Any) -> Array | None:
    return None if x is None else as_array(x)


def _results(
    function: str, build: Build, options: Any, arrays: Any, *numbers: float
) -> list[Array]:
    results: list[Array] | None = run(build, options, arrays, numbers)
    if results is None:
        types = ", ".join(str(x.dtype) for x in arrays if x is not None)
        raise TypeError(f"{function}: it has no kernel for {types}")
    return results


def _softmax(ir: Builder, values: list[Any], axis: int) -> list[Value]:
    return [ir.add(op.Softmax(axis), *values)]


def _layer_norm(ir: Builder, values: list[Any]) -> list[Value]:
    return [ir.add(op.LayerNorm(), *values, _FACTOR)]


def _rms_norm(ir: Builder, values: list[Any]) -> list[Value]:
    return [ir.add(op.RmsNorm(), *values, _FACTOR)]


def _topk(ir: Builder, values: list[Any], k: int, largest: bool) -> Sequence[Value]:
    return add_topk(ir, values[0], k, largest)


def add_topk(ir: Builder, x: Value, k: int, largest: bool) -> tuple[Value, ...]:
    """`topk` in the IR."""
    if not x.ndim:
        raise ValueError("topk: x is a scalar, but must have at least one axis")
    return ir.add_any(op.TopK(x.ndim - 1, k, Ranking(largest, nan_wins=largest)), x)


def _attention(ir: Builder, values: list[Any], how: op.Attention, is_scaled: bool) -> list[Value]:
    q, k, v, mask, lengths, out = values
    scale = _FACTOR if is_scaled else None
    result = ir.add(how, q, k, v, mask, scale, lengths, out)
    return [out or result]
