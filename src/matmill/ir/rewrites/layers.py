"""Recognizes activations, norms and attention in the pieces that they are written in."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from matmill.formats.elements import is_real
from matmill.ir import operators as op
from matmill.ir.effects import destination_of
from matmill.ir.graph import Operand, Operation, Region, Value, new_value, with_nested
from matmill.ir.promotion import BOOL, typing
from matmill.ir.rewrites.patterns import (
    Bound,
    Pattern,
    View,
    anything,
    call,
    either,
    matches,
    named,
    number,
    operation,
    product,
)
from matmill.ir.rewrites.rotations import with_rotations

#: A score that is replaced by less than this might as well have it added.
_SWALLOWS = -1e12
#: The attention kernels gain little on longer heads, and take none beyond 8192.
_LONGEST_HEAD = 1024


class _Replacement:
    """The operations that take the place of one."""

    def __init__(self, result: Value, uses: Mapping[int, int]) -> None:
        self.result, self.uses, self.operations = result, uses, list[Operation]()

    def add(self, operator: op.Operator, *inputs: Operand, like: Value | None = None) -> Value:
        value = new_value(self.result.dtype, (like or self.result).example)
        self.operations.append(Operation(operator, inputs, (value,)))
        return value

    def step(self, function: str, *operands: Operand, like: Value | None = None) -> Value:
        dtype = self.result.dtype
        return self.add(
            op.Elementwise(function, typing(function, dtype, dtype)), *operands, like=like
        )


def _total(function: str, x: Pattern) -> Pattern:
    """Along one axis, which is bound as "axis"."""

    def match(view: View, total: Operand, bound: Bound) -> Any:
        if not (found := view.maker(total, op.Reduce)):
            return
        reduce = found.operator
        is_plain = reduce.function == function and reduce.keepdims and not reduce.skips_nan
        if is_plain and len(reduce.axes) == 1 and bound.get("axis") in (None, *reduce.axes):
            yield from matches(x, view, found.inputs[0], {**bound, "axis": reduce.axes[0]})

    return match


def _normalized(x: Pattern) -> Pattern:
    """`x` over the root of its rows' mean square, plus "eps"."""
    root = call("sqrt", call("add", _total("mean", product(1, x, x)), number("eps")))
    inverse = either(call("reciprocal", root), call("divide", 1, root))
    return either(call("divide", x, root), product(1, x, inverse))


def _matmul(a: Pattern, b: Pattern) -> Pattern:
    def is_bare(found: Operation) -> bool:
        return not any(found.inputs[2:]) and not getattr(found.operator, "activation", None)

    return operation((op.MatMul, op.MatMulOperator), is_bare, a, b)


def _is_along_rows(found: Operation) -> bool:
    return found.operator.axis in (-1, found.inputs[0].ndim - 1) and not found.operator.is_log


def _is_nan(view: View, x: Operand, bound: Bound) -> Any:
    """PyTorch's exporters put zeros in the place of the NaN in "shares"."""
    function, operands = view._replace(dtype=BOOL).function(x)
    return matches("shares", view, operands[0], bound) if function == "isnan" else iter(())


_GELU = product(0.5, "x", call("add", call("erf", product(0.5**0.5, "x")), 1))
_CUBIC = call("add", "x", product(0.044715, "x", "x", "x"))
_TANH_GELU = product(0.5, "x", call("add", call("tanh", product((2 / math.pi) ** 0.5, _CUBIC)), 1))
_SILU = product(1, "x", call("sigmoid", "x"))
_RELU6 = named("clipped", call("minimum", call("maximum", call("add", "x", 3), 0), 6))
_HARD_SWISH = product(1 / 6, "x", _RELU6)
_LAYER_NORM = _normalized(call("subtract", "x", _total("mean", "x")))
_RMS_NORM = _normalized("x")
_SHIFTED = call("subtract", "x", _total("max", "x"))
_SUM_OF_POWERS = _total("sum", call("exp", _SHIFTED))
_SOFTMAX = call("divide", call("exp", _SHIFTED), _SUM_OF_POWERS)
_LOG_SOFTMAX = call("subtract", _SHIFTED, call("log", _SUM_OF_POWERS))
_SCORES = named("scores", product(number("scale"), _matmul("q", "kT")))
_MASKED = either(
    _SCORES,
    call("add", _SCORES, "mask"),
    call("where", anything("drops"), number("fill"), _SCORES),
    call("where", anything("keeps"), _SCORES, number("fill")),
)
_SHARES = named("shares", operation((op.Softmax,), _is_along_rows, _MASKED))
_ATTENTION = _matmul(either(_SHARES, named("safe", call("where", _is_nan, 0, _SHARES))), "v")


def _function(name: str) -> Callable[[_Replacement, Bound], Any]:
    return lambda new, found: new.step(name, found["x"])


def _softmax(is_log: bool) -> Callable[[_Replacement, Bound], Any]:
    return lambda new, found: new.add(op.Softmax(found["axis"], is_log), found["x"])


def _norm(operator: op.Operator, *factors: None) -> Callable[[_Replacement, Bound], Any]:
    def build(new: _Replacement, found: Bound) -> Value | None:
        is_of_rows = found["axis"] == found["x"].ndim - 1
        return new.add(operator, found["x"], *factors, found["eps"]) if is_of_rows else None

    return build


def _hard_swish(new: _Replacement, found: Bound) -> Value:
    """Without its division."""
    return new.step("multiply", new.step("multiply", found["x"], found["clipped"]), 1 / 6)


def _attention(new: _Replacement, found: Bound) -> Value | None:
    """A row whose keys are all ruled out gives zeros, where the pieces may give NaN."""
    q, transposed, v, scores, shares = (found[x] for x in ("q", "kT", "v", "scores", "shares"))
    is_alike = q.ndim >= 3 and q.example[:-2] == transposed.example[:-2] == v.example[:-2]
    fits = (
        is_alike
        and scores.example == shares.example
        and max(q.example[-1], v.example[-1]) <= _LONGEST_HEAD
    )
    if (
        not fits
        or new.uses[shares.number] > 1 + ("safe" in found)
        or found.get("fill", -math.inf) > _SWALLOWS
    ):
        return None
    mask = found.get("mask")
    if condition := found.get("keeps") or found.get("drops"):
        sides = (0, found["fill"]) if "keeps" in found else (found["fill"], 0)
        mask = new.step("where", condition, *sides, like=condition)
    k = new.add(op.Transpose((*range(q.ndim - 2), q.ndim - 1, q.ndim - 2)), transposed)
    return new.add(op.Attention(False), q, k, v, mask, found["scale"], None, None)


_Rule = tuple[Pattern, Callable[[_Replacement, Bound], Any]]
_OF_PRODUCTS: Sequence[_Rule] = (
    (_GELU, _function("gelu")),
    (_TANH_GELU, _function("gelu_tanh")),
    (_SILU, _function("silu")),
    (_HARD_SWISH, _hard_swish),
    (_LAYER_NORM, _norm(op.LayerNorm(), None, None)),
    (_RMS_NORM, _norm(op.RmsNorm(), None)),
    (_SOFTMAX, _softmax(is_log=False)),
)
#: By the operator, or the element-wise function, that a pattern ends in.
_RULES: dict[Any, Sequence[_Rule]] = {
    **dict.fromkeys(("multiply", "divide"), _OF_PRODUCTS),
    "subtract": ((_LOG_SOFTMAX, _softmax(is_log=True)),),
    **dict.fromkeys((op.MatMul, op.MatMulOperator), ((_ATTENTION, _attention),)),
}


def rewritten(
    operations: Sequence[Operation], results: Sequence[Operand], constants: Mapping[int, Any]
) -> tuple[Operation, ...]:
    """The pieces stay, for any other users. `constants` has arrays by their values' numbers."""
    operands = (*results, *(y for x in with_nested(operations) for y in x.inputs))
    uses = Counter(x.number for x in operands if type(x) is Value)
    makers: dict[int, Operation] = {}
    new: list[Operation] = []
    for found in operations:
        if type(found.operator) is op.PagedAttention:  # No other operator reads what it stores.
            new.append(with_rotations(found, View(makers, constants, found.outputs[0].dtype)))
        elif destination_of(found) or Region in map(type, found.inputs):
            makers.clear()
            inner = (
                x._replace(operations=rewritten(x.operations, x.results, constants))
                if type(x) is Region
                else x
                for x in found.inputs
            )
            new.append(found._replace(inputs=tuple(inner)))
        else:
            makers.update((x.number, found) for x in found.outputs)
            new += _replaced(found, makers, constants, uses) or [found]
            makers.update((x.number, new[-1]) for x in found.outputs)
    return tuple(new)


def _replaced(
    found: Operation,
    makers: Mapping[int, Operation],
    constants: Mapping[int, Any],
    uses: Mapping[int, int],
) -> list[Operation]:
    kind = (
        found.operator.function if type(found.operator) is op.Elementwise else type(found.operator)
    )
    for pattern, build in _RULES.get(kind, ()):
        (result,) = found.outputs
        for bound in (
            matches(pattern, View(makers, constants, result.dtype), result, {})
            if is_real(result.dtype)
            else ()
        ):
            if build(new := _Replacement(result, uses), bound):
                return [*new.operations[:-1], new.operations[-1]._replace(outputs=found.outputs)]
    return []
