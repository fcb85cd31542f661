"""Which calls become fusable nodes. A rule gives None for a form that it does not know."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from matmill.api.matmul import matmul
from matmill.expr.functions import FUNCTIONS
from matmill.formats.elements import DType
from matmill.frontends.numpy.trees import flatten
from matmill.ops.fusion.graph import Node
from matmill.ops.fusion.recorder import PYTHON_NUMBERS, Recorder

OPERATORS = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide},
    **{"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal, "lshift": np.left_shift, "rshift": np.right_shift},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
}
_UFUNCS = {getattr(operator, f"__{name}__"): ufunc for name, ufunc in OPERATORS.items()}
_LARGEST_POWER = 8


def primitive(operation: str, like: Any, *operands: Any, detail: str = "") -> Any:
    """One of our own functions, whose result has the type `like`, or that of that ufunc's."""
    types = ", ".join(str(np.result_type(operand)) for operand in operands)
    raise TypeError(f"{operation}: it has no kernel for {types}")


class _Rules:
    def __init__(self, recorder: Recorder, node_of: Callable[[Any], Node]) -> None:
        self.recorder, self.node_of = recorder, node_of

    def ufunc(self, ufunc: np.ufunc, *operands: Any) -> Node | None:
        nodes = [self.node_of(operand) for operand in operands]
        common = dtype = self._dtype(ufunc, *nodes)
        if FUNCTIONS[ufunc.__name__].tests:
            common = self._dtype(np.maximum, nodes[0], nodes[-1])
            kinds = {np.result_type(self.recorder.sample(node)).kind for node in nodes}
            if kinds <= {"i", "u"} and int in map(self.recorder.type_of, nodes):
                common = np.promote_types(common, np.int64)  # It may lie outside the array's range.
            if kinds <= {"i", "u"} and common.kind == "f":
                return None
        return self.recorder.elementwise(ufunc.__name__, nodes, dtype, common)

    def primitive(self, operation: str, like: Any, *operands: Any, detail: str = "") -> Node | None:
        nodes = [self.node_of(operand) for operand in operands]
        if self.recorder.type_of(nodes[0]) in PYTHON_NUMBERS:
            nodes[0] = self.recorder.call(np.asarray, nodes[:1])
        dtype = self._dtype(like, *nodes) if isinstance(like, np.ufunc) else like
        return self.recorder.elementwise(operation, nodes, dtype, dtype, detail)

    def where(self, condition: Any, x: Any, y: Any, /) -> Node | None:
        nodes = [self.node_of(operand) for operand in (condition, x, y)]
        dtype = self._dtype(np.where, *nodes)
        return self.recorder.elementwise("where", nodes, dtype, dtype)

    def clip(
        self, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
    ) -> Node | None:
        pairs = (
            ("maximum", min if a_min is None else a_min),
            ("minimum", max if a_max is None else a_max),
        )
        bounds = {name: self.node_of(bound) for name, bound in pairs if bound is not None}
        node: Node | None = self.node_of(a)
        if node is None or not bounds:
            return None
        low, high = bounds.get("maximum", node), bounds.get("minimum", node)
        dtype = self._dtype(np.clip, node, low, high)
        for name, bound in bounds.items():
            if dtype.kind in "iu" and self.recorder.type_of(bound) is int:
                bound = self.recorder.call(_clamped_to(dtype), [bound])
            node = node and self.recorder.elementwise(name, [node, bound], dtype, dtype)
        return node

    def astype(self, x: Any, /, dtype: Any, *, copy: bool = True) -> Node | None:
        dtype = np.dtype(dtype)
        return self.recorder.elementwise("cast", [self.node_of(x)], dtype, dtype)

    def round(self, a: Any) -> Node | None:
        node = self.node_of(a)
        return self.recorder.elementwise("rint", [node], node.dtype, node.dtype)

    def outer(self, a: Any, b: Any) -> Node | None:
        nodes = [
            self.recorder.call(operator.methodcaller("reshape", shape), [self.node_of(x)])
            for x, shape in ((a, (-1, 1)), (b, (1, -1)))
        ]
        dtype = self._dtype(np.multiply, *nodes)
        return self.recorder.elementwise("multiply", nodes, dtype, dtype)

    def power(self, x: Any, exponent: Any, /, *, like: Any = np.power) -> Node | None:
        if type(exponent) not in (int, float) or not 0 < abs(exponent) <= _LARGEST_POWER:
            return None
        base = self.node_of(x)
        with np.errstate(all="ignore"):
            dtype = like(self.recorder.sample(base), exponent).dtype

        def apply(name: str, *nodes: Node | None) -> Node | None:
            present = [node for node in nodes if node]
            return self.recorder.elementwise(name, present, dtype, dtype) if all(nodes) else None

        if abs(exponent) == 0.5:
            result = apply("sqrt", base)
        elif exponent % 1:
            return None
        else:
            result = apply("positive", base)
            for bit in f"{int(abs(exponent)):b}"[1:]:
                result = apply("square", result)
                result = apply("multiply", result, base) if bit == "1" else result
        return apply("reciprocal", result) if exponent < 0 else result

    def pow(self, x: Any, exponent: Any, /) -> Node | None:
        return self.power(x, exponent, like=operator.pow)

    def dot(self, a: Any, b: Any, /) -> Node | None:
        return self.matmul(a, b) if self.node_of(b).ndim <= 2 else None

    def matmul(
        self, a: Any, b: Any, /, *, dtype: Any = None, activation: str | None = None, **extras: Any
    ) -> Node | None:
        nodes = {name: self.node_of(value) for name, value in extras.items() if value is not None}
        dtype = None if dtype is None else np.dtype(dtype)
        return self.recorder.matmul(self.node_of(a), self.node_of(b), dtype, activation, nodes)

    def _dtype(self, function: Callable[..., Any], *nodes: Node) -> DType:
        with np.errstate(all="ignore"):
            return np.asarray(function(*map(self.recorder.sample, nodes))).dtype


_RULES: dict[Any, Callable[..., Node | None]] = {
    primitive: _Rules.primitive,
    matmul: _Rules.matmul,
    operator.pow: _Rules.pow,
    np.power: _Rules.power,
    np.where: _Rules.where,
    np.outer: _Rules.outer,
    np.around: _Rules.round,
    np.astype: _Rules.astype,
    np.ndarray.astype: _Rules.astype,
    **{
        getattr(owner, name): getattr(_Rules, name)
        for owner in (np, np.ndarray)
        for name in ("clip", "dot", "round")
    },
}


def fused(
    recorder: Recorder,
    node_of: Callable[[Any], Node],
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    options: dict[str, Any],
) -> Node | None:
    """The call as a fusable node, if there is a rule for it in this form."""
    if any(flatten(value)[1] for value in (*arguments, *options.values())):
        return None
    function = _UFUNCS.get(function, function)
    rule = _RULES.get(function)
    name = function.__name__ if isinstance(function, np.ufunc) else ""
    if name in FUNCTIONS and getattr(np, name, None) is function:
        rule, arguments = _Rules.ufunc, (function, *arguments)
    if rule is None:
        return None
    rules = _Rules(recorder, node_of)
    try:
        inspect.signature(rule).bind(rules, *arguments, **options)
    except TypeError:
        return None
    return rule(rules, *arguments, **options)


def _clamped_to(dtype: DType) -> Callable[[int], int]:
    limits = np.iinfo(dtype)
    return lambda bound: min(max(bound, limits.min), limits.max)
