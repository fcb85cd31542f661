"""What a traced function computes, whatever the sizes."""

import itertools
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from matmill.formats.elements import DType
from matmill.jit.types import Type

_serial = itertools.count()
#: Operations whose value comes from Python. All others are computed by kernels.
_IN_PYTHON = ("argument", "constant", "call")


@dataclass(eq=False, repr=False)
class Node:
    """One value.

    | operation | detail |
    | "argument" | |
    | "constant", "literal" | the value; a literal is a number that is compiled in |
    | "call" | a `Call` |
    | "matmul" | its activation, and the names of the inputs after the first two |
    | an operation of `Expression` | that step's detail |
    """

    operation: str
    inputs: tuple["Node", ...] = ()
    detail: Any = ""
    #: Of a value that kernels compute: its type as NumPy has it, and the type that they work in.
    dtype: DType = field(default=np.dtype(object))
    working: Type | None = None
    ndim: int = 0
    #: Inputs come before their users.
    order: int = field(default_factory=lambda: next(_serial))

    @property
    def fusable(self) -> bool:
        return self.operation not in _IN_PYTHON


def in_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: node.order)


def ancestry(roots: Iterable[Node]) -> list[Node]:
    """`roots` and all that they depend on."""
    seen, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += node.inputs
    return in_order(seen)


def cone(roots: Iterable[Node], known: Container[Node]) -> list[Node]:
    """`roots`, and the fusable nodes that must be computed for them when `known` are there."""
    seen, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [x for x in node.inputs if x.fusable and x not in known]
    return in_order(seen)


def inputs_of(nodes: list[Node]) -> list[Node]:
    """What `nodes` read from elsewhere."""
    return in_order({x for node in nodes for x in node.inputs}.difference(nodes))


def worth_keeping(nodes: list[Node], remaining: Iterable[Node]) -> set[Node]:
    """Those of `nodes` that depend on one of their products, and that `remaining` need too."""
    heavy: set[Node] = set()
    for node in nodes:
        if node.operation == "matmul" or not heavy.isdisjoint(node.inputs):
            heavy.add(node)
    inside = set(nodes)
    return {x for node in remaining if node not in inside for x in node.inputs if x in heavy}
