"""Element-wise functions of sizes, as formulas. A truth is 0 or 1, so that it needs no guard."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from matmill.formats.elements import Array
from matmill.layout.axes import Shape
from matmill.layout.sizes import Dim, bounds_of, hint, maximum, minimum


class NoFormula(Exception):
    """The result is no whole number, or has no formula."""


def _less(a: int, b: int) -> int:
    return minimum(maximum(b - a, 0), 1)


def _differ(a: int, b: int) -> int:
    return _less(a, b) + _less(b, a)


def _magnitude(a: int) -> int:
    return maximum(a, -a)


def _truncated_quotient(a: int, b: int) -> int:
    if not b > 0:
        raise NoFormula
    return a // b if a >= 0 else -(-a // b)


def _exact_quotient(a: int, b: int) -> int:
    if bounds_of(b)[0] <= 0 or bounds_of(a % b) != (0, 0):
        raise NoFormula
    return a // b


def _remainder(a: int, b: int) -> int:
    if not b > 0:
        raise NoFormula
    return a % b


FORMULAS: dict[str, Callable[..., int]] = {
    **{"add": operator.add, "subtract": operator.sub, "multiply": operator.mul},
    **{"negative": operator.neg, "absolute": _magnitude, "maximum": maximum, "minimum": minimum},
    **dict.fromkeys(("floor", "ceil", "rint", "trunc"), lambda a: a),
    **{"truncated_quotient": _truncated_quotient, "divide": _exact_quotient},
    **{"remainder": _remainder, "less": _less, "not_equal": _differ},
    "fmod": lambda a, b: a - _truncated_quotient(a, b) * b,
    "greater": lambda a, b: _less(b, a),
    "less_equal": lambda a, b: 1 - _less(b, a),
    "greater_equal": lambda a, b: 1 - _less(a, b),
    "equal": lambda a, b: 1 - _differ(a, b),
    **{"logical_and": minimum, "logical_or": maximum, "logical_xor": _differ},
    "logical_not": lambda a: 1 - a,
    "where": lambda truth, a, b: truth * a + (1 - truth) * b,
}


def applied(function: str, arrays: Sequence[Array]) -> Array:
    """It raises `NoFormula` where the program has to compute it."""
    if function not in FORMULAS:
        raise NoFormula
    whole = [np.frompyfunc(_as_size, 1, 1)(x) for x in arrays]
    result = np.frompyfunc(FORMULAS[function], len(arrays), 1)(
        *(np.array(x, object) for x in whole)
    )
    return np.array(result, object)


def _as_size(x: Any) -> Any:
    if type(x) is Dim:
        return x
    if not (math.isfinite(x) and x == int(x)):
        raise NoFormula
    return int(x)


def broadcast_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(x)) + tuple(x) for x in shapes), strict=True)
    try:
        return tuple(map(_common_length, columns))
    except ValueError:
        listed = " and ".join(str(tuple(map(hint, x))) for x in shapes)
        raise ValueError(f"the shapes {listed} do not broadcast") from None


def _common_length(lengths: Sequence[int]) -> int:
    """Of two formulas, a guard keeps which one it is. A constant needs none."""
    result = 1
    for length in lengths:
        if hint(length) != hint(result) and 1 not in (hint(length), hint(result)):
            raise ValueError
        if length is result or (type(length) is int and length == 1):
            continue
        if type(result) is int:
            result = length if result == 1 else result
        elif type(length) is int or (not length == result and result == 1):  # noqa: SIM201
            result = length
        else:
            bool(length == result or length == 1)
    return result
