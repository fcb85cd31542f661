"""The functions that an expression may call, one row each."""

import operator
from collections.abc import Callable
from typing import NamedTuple

from matmill.jit.values import Value


class Elementwise(NamedTuple):
    emit: Callable[..., Value]
    #: Roughly how many instructions, for the planner.
    cost: int = 1


FUNCTIONS = {
    "add": Elementwise(operator.add),
}
