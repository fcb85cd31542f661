"""Reductions: the terms of an expression that make a few values of all those along one axis."""

import math
from typing import Literal, NamedTuple

from matmill.expr.functions import FUNCTIONS
from matmill.jit.types import Type
from matmill.jit.values import Value

#: The reductions that give one value, each with the function that joins two.
TOTALS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
#: The places of the best values, and those values. The second takes the first as its argument.
BEST_INDEX, BEST_VALUE = "best_index", "best_value"
REDUCTIONS = (*TOTALS, BEST_INDEX, BEST_VALUE)


class Ranking(NamedTuple):
    """Of two equal values, the earlier is the better."""

    largest: bool
    #: Whether NaN is better than any number, or else worse.
    nan_wins: bool


class Reduction(NamedTuple):
    """What all the reductions of one job have in common.

    | kind | along an axis that is | gives |
    | "rows" | the innermost | a total, which the same job may use |
    | "segments" | the innermost | a total for each `size` values |
    | "columns" | another | a total for each `size` values |
    | "best" | any | the `size` best, in order |
    """

    kind: Literal["rows", "segments", "columns", "best"]
    axis: int
    size: int
    ranking: Ranking | None = None


def join(total: str, a: Value, b: Value) -> Value:
    if total in ("sum", "prod") or not a.type.is_float:
        combined: Value = FUNCTIONS[TOTALS[total]].emit(a, b)
        return combined
    # Were the NaN that of `b`, LLVM would merge the two choices, and lose the one-step maximum.
    return (b != b).select(math.nan, a.at_least(b) if total == "max" else a.at_most(b))


def neutral(total: str, type: Type) -> float:
    """The number that changes no total."""
    least, greatest = type.bounds if type.is_integer else (-math.inf, math.inf)
    return {"sum": 0, "prod": 1, "max": least, "min": greatest}[total]
