"""Writes a graph whose sizes are `Formula`s."""

import base64
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from matmill.ir import formulas
from matmill.ir.graph import Formula, Number, Operand, Operation, Region, Unsupported, Value

_SIZE_NAMES = {function: name for name, function in formulas.OF_SIZES.items()}


def write(
    inputs: Sequence[Value | None], operations: Sequence[Operation], outputs: Sequence[Operand]
) -> bytes:
    """An input is None where the graph does not use it."""
    writer = _Writer(inputs)
    graph = {"operations": writer.operations(operations), "results": writer.item(tuple(outputs))}
    return json.dumps(graph, separators=(",", ":"), allow_nan=False).encode()


class _Writer:
    """It numbers the values anew: the inputs, and then the others in the order of the text."""

    def __init__(self, inputs: Sequence[Value | None]) -> None:
        self._numbers = {x.number: place for place, x in enumerate(inputs) if x}
        self._count = len(inputs)

    def operations(self, operations: Sequence[Operation]) -> list[Any]:
        return [
            [type(operator).__name__, self._fields(operator), self.item(given), self._types(made)]
            for operator, given, made in operations
        ]

    def item(self, x: Any) -> Any:
        """An operand or an attribute."""
        match x:
            case Value():
                return {"value": self._numbers[x.number]}
            case Formula(function, operands):
                return {"size": [_SIZE_NAMES[function], *self.item(operands)]}
            case Number(Formula(function, operands), example):
                if function not in formulas.NAMES:
                    raise Unsupported(f"it computes {function.__name__} of a size in Python")
                return {"number": self.item((formulas.NAMES[function], example, *operands))}
            case Region(parameters, operations, results):
                types, body = self._types(parameters), self.operations(operations)
                return {"region": [types, body, self.item(results)]}
            case tuple() if hasattr(x, "_fields"):
                return {type(x).__name__: self._fields(x)}
            case tuple() | list():
                return [self.item(y) for y in x]
            case slice():
                return {"slice": self.item((x.start, x.stop, x.step))}
        return _constant(x)

    def _fields(self, record: Any) -> dict[str, Any]:
        return {name: self.item(x) for name, x in record._asdict().items()}

    def _types(self, values: Sequence[Value]) -> list[Any]:
        for value in values:
            self._numbers[value.number], self._count = self._count, self._count + 1
        return [[x.dtype.name, x.ndim, x.header is not None] for x in values]


def _constant(x: Any) -> Any:
    match x:
        case np.generic():
            return {"scalar": [x.dtype.name, _constant(x.tobytes())]}
        case np.dtype() if x.isnative:
            return {"dtype": x.name}
        case float() if not math.isfinite(x):
            return {"float": repr(x)}
        case None | int() | float() | str():
            return x
        case complex():
            return {"complex": [_constant(x.real), _constant(x.imag)]}
        case bytes():
            return {"bytes": base64.b64encode(x).decode()}
        case type():
            return {"error": x.__name__}
    if x is ...:
        return {"ellipsis": None}
    raise Unsupported(f"a program cannot hold {x!r}")
