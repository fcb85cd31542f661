"""Reads a graph that anybody may have written. It builds nothing but the records listed here.

What it gives is well formed: see `signatures`. Whether the shapes agree shows when it is lowered.
"""

import base64
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from matmill.expr.reductions import Ranking
from matmill.formats.elements import DType, dtype_named
from matmill.formats.header import Header
from matmill.ir import errors, formulas
from matmill.ir import operators as op
from matmill.ir.graph import Formula, Graph, Number, Operation, Region, Value
from matmill.ir.stored import signatures
from matmill.ir.stored.signatures import Operand, Scalar, Size, conforms
from matmill.ir.subscripts import Equation
from matmill.jit.types import Type
from matmill.layout.axes import MOST_AXES

MOST_OPERATIONS = 100_000
_OPERATORS = {x.__name__: x for x in signatures.OPERANDS}
_BOUNDS = dict.fromkeys(op.Require._fields, signatures.Integer)
_RECORDS = {x.__name__: x for x in (op.Typing, Type, Equation, Ranking)}
#: A constant is at most a uint64, or else a Python integer that stands for a float64.
_LONGEST_INTEGER = 1024

#: The type and the rank of an input, or its header, or None if there is none in that place.
InputType = tuple[DType, int] | Header | None


def read(text: bytes, inputs: Sequence[InputType], filters: Mapping[int, Any]) -> Graph:
    """`filters` has the `Conv.packing` of each `PackedConv`, by the place of its first input."""
    reader = _Reader(inputs, filters)
    match json.loads(text):
        case {"operations": operations, "results": results}:
            graph = reader.graph
            graph.operations += reader.operations(operations)
            graph.outputs = reader.checked(results, tuple[Operand, ...])
            return graph
    raise ValueError("it lacks operations or results")


class _Reader:
    def __init__(self, inputs: Sequence[InputType], filters: Mapping[int, Any]) -> None:
        self.graph, self._operations = Graph(), 0
        #: By their numbers. Those of a region are taken out when it ends.
        self._values: dict[int, Value | None] = {}
        self._count = len(inputs)
        for number, x in enumerate(inputs):
            if isinstance(x, Header):
                self._values[number] = Value(self.graph, number, x.dtype, x.shape, x)
            else:
                self._values[number] = x and Value(self.graph, number, x[0], (0,) * x[1], None)
        self.graph.inputs += self._values.values()
        self._filters = [(x, tuple(self.graph.inputs[i : i + 3])) for i, x in filters.items()]

    def operations(self, entries: Any) -> tuple[Operation, ...]:
        self._operations += len(entries)
        if self._operations > MOST_OPERATIONS:
            raise ValueError(f"it has more than {MOST_OPERATIONS} operations")
        return tuple(map(self._operation, entries))

    def checked(self, entry: Any, annotation: Any) -> Any:
        if not conforms(x := self._item(entry), annotation):
            raise ValueError(f"{_shown(entry)} does not belong where it is")
        return x

    def _operation(self, entry: Any) -> Operation:
        name, attributes, operands, types = entry
        if name not in _OPERATORS:
            raise ValueError(f"it has the unknown operator {_shown(name)}")
        operator, inputs = self._record(_OPERATORS[name], attributes), self._item(operands)
        is_packed = type(operator) is op.Conv and operator.packing is not None
        if not signatures.is_valid(operator, inputs):
            raise ValueError(f"a {name} has operands or attributes that do not suit it")
        if is_packed:
            inputs = inputs[0], self._filter(operator.packing, inputs[1]), *inputs[2:]
        return Operation(operator, inputs, self._new_values(types))

    def _filter(self, packing: Any, weights: tuple[Any, ...]) -> tuple[Any, ...]:
        """This machine may derive a matrix from the first that the writer's did not need."""
        for known, parts in self._filters:
            if known == packing and weights[:1] == parts[:1]:
                return parts
        raise ValueError("a Conv does not suit its packed weight")

    def _record(self, kind: Any, fields: Any) -> Any:
        if not fields.keys() <= set(kind._fields):
            raise ValueError(f"a {kind.__name__} has no attributes {_shown(list(fields))}")
        types = _BOUNDS if kind is op.Require else kind.__annotations__
        return kind(**{key: self.checked(x, types[key]) for key, x in fields.items()})

    def _new_values(self, types: Any) -> tuple[Value, ...]:
        values = []
        for name, rank, is_packed in types:
            if type(rank) is not int or not 0 <= rank <= MOST_AXES:
                raise ValueError(f"an array has {_shown(rank)} axes")
            header: Any = True if is_packed else None  # Lowering finds the real one.
            values.append(Value(self.graph, self._count, dtype_named(name), (0,) * rank, header))
            self._values[self._count], self._count = values[-1], self._count + 1
        return tuple(values)

    def _region(self, types: Any, operations: Any, results: Any) -> Region:
        """Its values exist only if it runs, so nothing after it may use them."""
        first, parameters = self._count, self._new_values(types)
        body = self.operations(operations)
        region = Region(parameters, body, self.checked(results, tuple[signatures.Plain, ...]))
        for number in range(first, self._count):
            self._values.pop(number, None)
        return region

    def _item(self, entry: Any) -> Any:
        if type(entry) is list:
            return tuple(map(self._item, entry))
        if type(entry) is int and entry.bit_length() > _LONGEST_INTEGER:
            raise ValueError(f"an integer has more than {_LONGEST_INTEGER} bits")
        if type(entry) is not dict:
            return entry
        ((tag, content),) = entry.items()
        match tag, content:
            case "value", int() if content in self._values:
                return self._values[content]
            case "size", ["length", *operands]:
                x, axis = self.checked(operands, tuple[signatures.Either, int])
                return Formula(formulas.length, (x, range(x.ndim)[axis]))
            case "size", [str(name), *operands] if name in formulas.OF_SIZES:
                pair = self.checked(operands, tuple[Size | signatures.Integer, ...])
                return Formula(formulas.OF_SIZES[name], pair)
            case "number", [str(name), *numbers] if name in formulas.OF_NUMBERS:
                example, *given = self.checked(numbers, tuple[Scalar, ...])
                if type(example) not in (Formula, Number):
                    return Number(Formula(formulas.OF_NUMBERS[name], tuple(given)), example)
            case "region", list():
                return self._region(*content)
            case "slice", [_, _, _]:
                return slice(*self.checked(content, tuple[Size | signatures.Integer | None, ...]))
            case "scalar", [name, data]:
                return np.frombuffer(self.checked(data, bytes), dtype_named(name)).reshape(())[()]
            case "complex", [_, _]:
                return complex(*self.checked(content, tuple[float, float]))
            case "float", "inf" | "-inf" | "nan":
                return float(content)
            case "bytes", str():
                return base64.b64decode(content)
            case "dtype", _:
                return dtype_named(content)
            case "error", str() if content in errors.ERRORS:
                return errors.ERRORS[content]
            case "ellipsis", None:
                return ...
            case _ if tag in _RECORDS:
                return self._record(_RECORDS[tag], content)
        raise ValueError(f"{_shown(entry)} stands for nothing")


def _shown(entry: Any) -> str:
    """Short, and with nothing that a terminal would act on."""
    return json.dumps(entry)[:60]
