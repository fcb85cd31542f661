"""PyTorch's symbolic numbers, which are SymPy's expressions, as sizes and numbers of the IR."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import Any

from matmill.frontends.torch.calls import Symbolic, TensorMeta
from matmill.ir.graph import Formula, Number
from matmill.ir.promotion import value_of
from matmill.layout.axes import Shape, ceil_div
from matmill.layout.sizes import Dim, is_symbolic, maximum, minimum

#: The SymPy functions of sizes that a `Dim` has too, by their names.
_ON_SIZES: dict[str, Callable[..., int]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    "Max": maximum,
    "Min": minimum,
}
#: The same for the functions of numbers, and for the relations.
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{"Add": operator.add, "Mul": operator.mul, "Max": max, "Min": min, "ToFloat": float},
    **dict.fromkeys(("Pow", "FloatPow"), math.pow),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **{f"OpaqueUnaryFn_{x}": getattr(math, x) for x in "sqrt exp log log2 sin cos tanh".split()},
}
_RELATIONS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le}
_RELATIONS |= {">": operator.gt, ">=": operator.ge}
_ROUNDINGS = ("FloorToInt", "CeilToInt", "TruncToInt", "floor", "ceiling")
#: A float times a size is exact if the float is a fraction of smaller numbers than this.
_SHORT_FRACTION = 1 << 20


class Lengths:
    """What PyTorch's symbolic numbers stand for, given an integer or a `Dim` for each symbol."""

    def __init__(self, symbols: Mapping[Any, int]) -> None:
        self.symbols = symbols
        self._known: dict[Symbolic, Any] = {}

    def of(self, x: Any) -> Any:
        if type(x) is not Symbolic:
            return x
        if x not in self._known:
            self._known[x] = self.size(x.expression) if x.type is int else self._number(x)
        return self._known[x]

    def shape(self, spec: TensorMeta) -> Shape:
        return tuple(map(self.of, spec.shape))

    def size(self, expression: Any) -> int:
        if expression.is_Symbol:
            return self.symbols[expression]
        if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            return math.prod([self.size(expression.base)] * int(expression.exp))
        function = _ON_SIZES.get(name := type(expression).__name__)
        if function and all(x.is_integer for x in expression.args):
            return reduce(function, map(self.size, expression.args))
        if name in _ROUNDINGS and (ratio := self._ratio(*expression.args)):
            top, bottom = ratio
            rounds_up = name in ("CeilToInt", "ceiling") or (name == "TruncToInt" and top < 0)
            return ceil_div(top, bottom) if rounds_up else top // bottom
        return int(Symbolic(expression, int).at(*self._values(expression.free_symbols)))

    def _ratio(self, expression: Any, may_divide: bool = True) -> tuple[int, int] | None:
        """A float as a fraction, if rounding either to an integer must give the same."""
        name, parts = type(expression).__name__, expression.args
        if expression.is_number:
            top, bottom = float(expression).as_integer_ratio()
            return (top, bottom) if max(abs(top), bottom) < _SHORT_FRACTION else None
        if expression.is_integer or name == "ToFloat":
            return self.size(expression if expression.is_integer else parts[0]), 1
        ratios: list[Any] = [self._ratio(x, may_divide=False) for x in parts]
        if None in ratios:
            return None
        if name == "Mul":
            return math.prod(x for x, _ in ratios), math.prod(y for _, y in ratios)
        if name == "Add":
            bottom = math.prod(y for _, y in ratios)
            return sum(x * (bottom // y) for x, y in ratios), bottom
        if name in ("IntTrueDiv", "FloatTrueDiv") and may_divide and ratios[1][0] > 0:
            return ratios[0][0] * ratios[1][1], ratios[0][1] * ratios[1][0]
        return None

    def _number(self, x: Symbolic) -> Any:
        sizes = self._values(x.symbols)
        if not is_symbolic(sizes):
            return x.at(*sizes)
        return self.holds(x.expression) if x.type is bool else self._float(x.expression)

    def _float(self, expression: Any) -> Any:
        if expression.is_number:
            return float(expression)
        if expression.is_integer:
            return _applied(float, self.size(expression))
        if (function := _ON_NUMBERS.get(type(expression).__name__)) is None:
            return _applied(Symbolic(expression, float).at, *self._values(expression.free_symbols))
        first, *others = map(self._float, expression.args)
        if not others:
            return _applied(function, first)
        return reduce(lambda a, b: _applied(function, a, b), others, first)

    def holds(self, condition: Any) -> bool:
        """Whether it does for the example. The graph is then only for sizes where that is so."""
        if condition.is_Relational and all(x.is_integer for x in condition.args):
            compare: Callable[[int, int], bool] = _RELATIONS[condition.rel_op]
            return compare(self.size(condition.lhs) - self.size(condition.rhs), 0)
        return self._truth(condition) > 0

    def _truth(self, condition: Any) -> int:
        """1 or 0, as a size. Python's `or` would guard on the branch that the example takes."""
        name = type(condition).__name__
        if name in ("And", "Or"):
            return reduce(minimum if name == "And" else maximum, map(self._truth, condition.args))
        if name == "Not":
            return 1 - self._truth(*condition.args)
        ratios = [self._ratio(x, False) for x in condition.args if condition.is_Relational]
        if not (ratios and ratios[0] and ratios[1]):
            return int(Symbolic(condition, bool).at(*self._values(condition.free_symbols)))
        excess = ratios[0][0] * ratios[1][1] - ratios[1][0] * ratios[0][1]
        above, below = (minimum(maximum(x, 0), 1) for x in (excess, -excess))
        cases = {1: above, -1: below, 0: 1 - above - below}
        return sum(x for sign, x in cases.items() if _RELATIONS[condition.rel_op](sign, 0))

    def _values(self, symbols: Iterable[Any]) -> tuple[int, ...]:
        return tuple(self.symbols[symbol] for symbol in sorted(symbols, key=str))


def _applied(function: Callable[..., Any], *operands: Any) -> Any:
    value = function(*map(value_of, operands))
    is_constant = {Dim, Number}.isdisjoint(map(type, operands))
    return value if is_constant else Number(Formula(function, operands), value)
