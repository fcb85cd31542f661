"""The builder with which front ends make the IR.

Each operation is lowered at once, for the call at hand. That gives its types and its errors, so no
operator needs a second function for those.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from matmill.compiler.buffers import ArgumentType, BufferGraph, Tensor
from matmill.compiler.lowering import Environment
from matmill.formats.elements import DType
from matmill.ir import operators as op
from matmill.ir.graph import Graph, Operand, Operation, Region, Value, with_nested
from matmill.ir.promotion import cast_operator, kind_of, ufunc_operator
from matmill.typing import Array


class Builder:
    def __init__(self, buffers: BufferGraph) -> None:
        self.graph, self.buffers = Graph(), buffers
        self._integers: list[int] = []
        #: The graph so far, for the sizes and layouts of the call at hand.
        self.example = Environment(buffers, self._integers)
        self._values = 0

    def input(self, argument: ArgumentType | None) -> Any:
        """The next array argument. None stays None."""
        inputs = self.graph.inputs
        inputs.append(argument and self._value(self.buffers.input(len(inputs), argument)))
        return inputs[-1]

    def integer(self, example: int) -> int:
        """The next integer argument, as a size."""
        self._integers.append(example)
        return self.graph.integer(len(self._integers) - 1, example)

    def add(self, operator: op.Operator, *inputs: Operand) -> Value:
        (result,) = self.add_any(operator, *inputs)
        return result

    def add_any(self, operator: op.Operator, *inputs: Operand) -> tuple[Value, ...]:
        """Add an operator that has no result, or several."""
        outputs = tuple(map(self._value, self.example.apply(operator, inputs)))
        self.graph.operations.append(Operation(operator, inputs, outputs))
        return outputs

    def constant(self, array: Array) -> Value:
        return self.add(op.Constant(array.tobytes(), array.dtype, array.shape))

    def ufunc(self, function: np.ufunc, *operands: Operand) -> Value:
        return self.add(ufunc_operator(function, *map(kind_of, operands)), *operands)

    def cast(self, x: Value, dtype: DType) -> Value:
        """A new array, even of the same type."""
        kind_of(x)
        return self.add(cast_operator(dtype), x)

    def index(self, x: Value, *entries: Operand) -> Value:
        return self.add(op.Index(), x, entries)

    def along(self, x: Value, axis: int, entry: Operand) -> Value:
        return self.index(x, *[slice(None)] * axis, entry)

    def reshape(self, x: Value, *lengths: int) -> Value:
        return self.add(op.Reshape(), x, lengths)

    def assign(self, x: Value, source: Operand, *entries: Operand) -> None:
        self.add_any(op.Assign(), x, entries, source)

    def region(self, body: Callable[..., Sequence[Value]], *like: Value) -> Region:
        """The operations that `body` adds, given parameters with these types and shapes."""
        operations, start = self.graph.operations, len(self.graph.operations)
        examples = (
            self.buffers.add("empty", (), x.shape, x.dtype) for x in self.example.operand(like)
        )
        parameters = tuple(map(self._value, examples))
        results = tuple(body(*parameters))
        own, operations[start:] = tuple(operations[start:]), []
        return Region(parameters, own, results)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """If the block raises, its operations are taken back. Guards on older values stay."""
        operations, start, first = self.graph.operations, len(self.graph.operations), self._values
        try:
            yield
        except BaseException:
            dropped, operations[start:] = list(with_nested(operations[start:])), []
            inputs = {x.number for x in self.graph.inputs if x}
            for number in set(range(first, self._values)) - inputs:
                self.example.tensors.pop(number, None)
            for guard in (x for x in dropped if type(x.operator) is op.Require):
                with suppress(KeyError):
                    self.example.operand(guard.inputs)
                    operations.append(guard)
            raise

    def _value(self, x: Tensor) -> Value:
        value = Value(self.graph, self._values, x.dtype, x.shape, x.header)
        self._values += 1
        self.example.tensors[value.number] = x
        return value
