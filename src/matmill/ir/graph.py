"""A computation as operations on values, in static single assignment.

It has types and ranks, but no sizes, no strides and nothing about the CPU. A length is a symbol,
which stands for an axis of an earlier value or for an integer argument. So one graph serves every
size, up to the `Require` operations that its front end has left in it.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from matmill.formats.elements import DType
from matmill.formats.header import Header
from matmill.ir import operators as op
from matmill.layout.axes import Shape
from matmill.layout.sizes import UNBOUNDED, Dim, Scope

#: A `Value`, number, `Dim`, `Number`, `Region`, None or ellipsis, or a tuple or slice of operands.
#: A program's graph has a `Formula` of `ir.formulas.OF_SIZES` in the place of each `Dim`.
Operand: TypeAlias = Any


class Unsupported(Exception):
    """The call is valid, or not known to be wrong, but no program can make it."""


class Value:
    """An array. Stores change its elements, and take effect in the order of the operations."""

    __slots__ = ("_example", "_graph", "_shape", "dtype", "header", "ndim", "number", "scalar")

    def __init__(
        self, graph: "Graph", number: int, dtype: DType, example: Shape, header: Header | None
    ) -> None:
        """`example` is its shape in the call that is being translated."""
        self._graph, self.number, self.dtype, self.ndim = graph, number, dtype, len(example)
        self._example, self._shape = example, None if example else example
        #: If it is packed. Other calls may bring another shape or format.
        self.header = header
        #: Whether NumPy would have a scalar here, and not an array of no axes.
        self.scalar = False

    @property
    def shape(self) -> Shape:
        if self._shape is None:
            axes = enumerate(self._example)
            self._shape = tuple(self._graph.length(self, *axis) for axis in axes)
        return self._shape

    @property
    def example(self) -> Shape:
        """Its shape in the call that was translated."""
        return self._example

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def type(self) -> "ValueType":
        return self.dtype, self.ndim, self.header is not None

    def assume_shape(self, shape: Shape) -> None:
        """Use a front end's own formulas for the lengths."""
        self._shape = shape

    def as_returned(self) -> "Value":
        """NumPy gives a scalar where a new result has no axes."""
        if self.ndim:
            return self
        other = Value(self._graph, self.number, self.dtype, (), None)
        other.scalar = True
        return other


#: The type of the elements, the rank, and whether it is packed.
ValueType: TypeAlias = tuple[DType, int, bool]


class Number(NamedTuple):
    """A scalar that may differ from call to call. Its value here serves only to check it."""

    #: Its place among the call's numbers, or how to compute it.
    name: "int | Formula"
    value: Any


class Formula(NamedTuple):
    """A Python function of sizes and numbers, such as `n ** -0.5`."""

    function: Callable[..., Any]
    operands: tuple[Operand, ...]


class Operation(NamedTuple):
    operator: op.Operator
    inputs: tuple[Operand, ...]
    outputs: tuple[Value, ...]


class Region(NamedTuple):
    """The body of a loop or a branch. It may use any value that was made before it."""

    parameters: tuple[Value, ...]
    operations: tuple[Operation, ...]
    results: tuple[Value, ...]


class Graph:
    """A function of arrays, of integers that sizes may depend on, and of other numbers.

    The source of a symbol is (a value's number, an axis), or (None, an integer's place).
    """

    def __init__(self) -> None:
        self.inputs: list[Value | None] = []
        self.operations: list[Operation] = []
        self.outputs: tuple[Operand, ...] = ()
        #: The inputs that it may store into, and the outputs that may be views of an input. None
        #: for any. Layouts can change these, since they decide whether a reshape copies.
        self.may_write: frozenset[int] | None = None
        self.may_alias: frozenset[int] | None = None
        self._scope, self._symbols = Scope(self._require), dict[Hashable, Dim]()

    def length(self, value: Value, axis: int, example: int) -> Dim:
        return self._symbol((value.number, axis), example, 0)

    def integer(self, place: int, example: int) -> Dim:
        return self._symbol((None, place), example, -UNBOUNDED)

    def structure(self) -> tuple[Any, ...]:
        """Equal for graphs that compute the same."""
        operations = map(_spelt_operation, self.operations)
        types = tuple(x and (x.number, *x.type) for x in self.inputs)
        return types, *operations, _spelt(self.outputs), self.may_write, self.may_alias

    def _symbol(self, source: Hashable, example: int, least: int) -> Dim:
        if source not in self._symbols:
            self._symbols[source] = self._scope.symbol(source, example, (least, UNBOUNDED))
        return self._symbols[source]

    def _require(self, size: Dim, low: int, high: int) -> None:
        self.operations.append(Operation(op.Require(low, high), (size,), ()))


_own_numbers = itertools.count(-1, -1)


def new_value(dtype: DType, shape: Shape, header: Header | None = None) -> Value:
    """One whose number no builder gives out."""
    return Value(Graph(), next(_own_numbers), dtype, shape, header)


def leaves_of(x: Operand) -> Iterator[Any]:
    """The values and constants in an operand, with those that its sizes and regions use."""
    if type(x) in (tuple, Number, Formula, Operation, Region):
        for part in x[1:] if type(x) in (Formula, Operation) else x:
            yield from leaves_of(part)
    elif type(x) is slice:
        yield from leaves_of((x.start, x.stop, x.step))
    else:
        yield x


def with_nested(operations: Sequence[Operation]) -> Iterator[Operation]:
    """Each comes after those of its regions."""
    for operation in operations:
        for region in (x for x in operation.inputs if type(x) is Region):
            yield from with_nested(region.operations)
        yield operation


def _spelt_operation(operation: Operation) -> Any:
    operator, inputs, outputs = operation
    return type(operator), operator, _spelt(inputs), len(outputs) and outputs[0].number


def _spelt(x: Operand) -> Any:
    """A hashable form of an operand, in which 1 differs from 1.0 and True, and 0.0 from -0.0."""
    if type(x) is Value:
        return x.number, x.scalar
    if type(x) is Dim:
        return x.structure()
    if type(x) is Number:
        return Number, _spelt(x.name), type(x.value)
    if type(x) is Formula:
        return x.function, _spelt(x.operands)
    if type(x) is Region:
        return _spelt(x.parameters), *map(_spelt_operation, x.operations), _spelt(x.results)
    if type(x) is slice:
        return slice, _spelt((x.start, x.stop, x.step))
    return (tuple, *map(_spelt, x)) if type(x) is tuple else (type(x), repr(x))
