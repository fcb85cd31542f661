"""Fits a traced graph to a program: computes what is constant, and packs the constant factors."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from matmill.compiler.buffers import owner_of
from matmill.compiler.builder import Builder
from matmill.formats.elements import is_real
from matmill.frontends.exporting.weights import WeightPool, memory_order
from matmill.ir import formulas
from matmill.ir import operators as op
from matmill.ir.effects import destination_of, without_dead
from matmill.ir.graph import (
    Formula,
    Graph,
    Number,
    Operand,
    Operation,
    Region,
    Unsupported,
    Value,
    leaves_of,
    new_value,
    with_nested,
)
from matmill.ir.rewrites.layers import rewritten
from matmill.layout.sizes import UNBOUNDED, Dim
from matmill.program import calls
from matmill.program.interface import Interface, Nesting
from matmill.weights import policy
from matmill.weights.packed import Packed

#: A constant of more elements is computed in each call, if it is larger than what it is made of.
_LARGEST_GROWN = 1 << 16
#: Up to so many bytes are part of the graph. Below so many elements, packing gains nothing.
_LONGEST_LITERAL, _FEWEST_PACKED = 64, 256


class TracedGraph(NamedTuple):
    """What a front end has made of one call of a model."""

    ir: Builder
    inputs: Sequence[Value]
    #: The arrays and `Packed` operands that the graph's other inputs are, by the values' numbers.
    held: Mapping[int, Any]
    outputs: Mapping[str, Operand]
    nesting: Nesting
    #: The values of the graph's `Number`s.
    numbers: Sequence[Any] = ()


class Folded(NamedTuple):
    inputs: Sequence[Value]
    operations: Sequence[Operation]
    outputs: Sequence[Operand]


def folded(
    traced: TracedGraph, interface: Interface, fixed: Mapping[int, int], pool: WeightPool
) -> Folded:
    """`fixed` has the symbols that this graph is for just one value of."""
    splitter = _Splitter(traced, interface, fixed)
    operations = splitter.operations(traced.ir.graph.operations)
    outputs = splitter.operand(tuple(traced.outputs.values()))
    operations = without_dead(operations, outputs)
    used = (x for x in leaves_of((operations, outputs)) if type(x) is Value)
    constants = splitter.computed([x for x in used if x.number in splitter.constant])
    operations = without_dead(rewritten(operations, outputs, constants), outputs)
    body = _Placer(constants, pool).region(Region((), (*splitter.conditions, *operations), outputs))
    return Folded(traced.inputs, body.operations, body.results)


def _sized(name: str, a: Any, b: Any) -> Any:
    function = formulas.OF_SIZES[name]
    if type(a) is type(b) is int:
        return a * b if name == "mul" else function(a, b)
    return b if (name, a) in (("add", 0), ("mul", 1)) else Formula(function, (a, b))


class _Splitter:
    """Takes the constant operations out, and puts in the sizes and numbers that are constant."""

    def __init__(self, traced: TracedGraph, interface: Interface, fixed: Mapping[int, int]) -> None:
        self._traced, self._example = traced, traced.ir.example
        self.constant, self._folded = set(traced.held), list[Operation]()
        self._values = {x.number: x for x in (*traced.ir.graph.inputs, *traced.inputs) if x}
        self._written = self._written_nodes(interface)
        #: What the lengths of the inputs are, and the conditions for those that are fixed.
        self._lengths: dict[tuple[int, int], Any] = {}
        self.conditions: list[Operation] = []
        first: dict[Any, Formula] = {}
        for value, x in zip(traced.inputs, interface.inputs, strict=True):
            for number, axis in enumerate(x.axes):
                length: Any = axis
                if not isinstance(axis, int):
                    length = first.setdefault(axis, Formula(formulas.length, (value, number)))
                    if axis.symbol in fixed:
                        given, length = length, axis.scale * fixed[axis.symbol] + axis.shift
                        self.conditions.append(Operation(op.Require(length, length), (given,), ()))
                self._lengths[value.number, number] = length

    def _written_nodes(self, interface: Interface) -> set[Any]:
        tensors, operations = self._example.tensors, self._traced.ir.graph.operations
        destinations = filter(None, map(destination_of, with_nested(operations)))
        written = {owner_of(tensors[x.number].node) for x in destinations}
        names = dict.fromkeys(self._traced.held, "an array that it holds")
        pairs = enumerate(zip(self._traced.inputs, interface.inputs, strict=True))
        names |= {x.number: y.name for place, (x, y) in pairs if place != interface.state}
        for number, name in names.items():
            if number in tensors and tensors[number].node in written:
                raise Unsupported(f"it stores into {name}, but a program only gives new arrays")
        return written

    def operations(self, operations: Sequence[Operation]) -> tuple[Operation, ...]:
        return tuple(y for x in operations for y in self._operation(x))

    def _operation(self, traced: Operation) -> Iterator[Operation]:
        operation = traced._replace(inputs=self.operand(traced.inputs))
        self._values.update({x.number: x for x in operation.outputs})
        match operation.operator:
            case op.Require(low, high) if type(operation.inputs[0]) is Formula:
                limits = op.Require(max(low, -UNBOUNDED), min(high, UNBOUNDED))
                yield operation._replace(operator=limits)
            case op.Require() | op.RequireTrait():  # It held for the example, and so always does.
                pass
            case _ if self._is_constant(operation):
                self._folded.append(operation)
                self.constant.update(x.number for x in operation.outputs)
            case _:
                yield operation

    def _is_constant(self, operation: Operation) -> bool:
        operator, inputs, outputs = operation
        stays = type(operator) in (op.Broadcast, op.FreeLayouts)
        if stays or destination_of(operation) or Region in map(type, inputs):
            return False
        given = [x.number for x in leaves_of(inputs) if type(x) is Value]
        if not self.constant.issuperset(given):
            return False
        tensors = self._example.tensors
        made, room = [tensors[x.number] for x in outputs], sum(tensors[x].size for x in given)
        is_small = all(x.size <= max(room, _LARGEST_GROWN) for x in made)
        return is_small and self._written.isdisjoint(owner_of(x.node) for x in made)

    def operand(self, x: Operand) -> Any:
        match x:
            case Dim():
                return self._size(x)
            case Number(Formula(function, operands), example):
                operands = self.operand(operands)
                if {Formula, Number}.isdisjoint(map(type, operands)):
                    return function(*operands)
                return Number(Formula(function, operands), example)
            case Number(int(name), _):
                return self._traced.numbers[name]
            case Region(parameters, operations, results):
                self._values.update({y.number: y for y in parameters})
                return Region(parameters, self.operations(operations), results)
            case tuple():
                return tuple(map(self.operand, x))
            case slice():
                return slice(*self.operand((x.start, x.stop, x.step)))
        return x

    def _size(self, x: Any) -> Any:
        if type(x) is not Dim:
            return x
        if x.kind == "polynomial":
            terms = (
                reduce(
                    partial(_sized, "mul"),
                    (self._size(x.scope.dims[atom]) for atom in atoms),
                    factor,
                )
                for atoms, factor in x.terms.items()
            )
            return reduce(partial(_sized, "add"), terms, 0)
        if x.kind != "symbol":
            return _sized(x.kind, *map(self._size, x.operands))
        ((number, axis),) = x.operands
        if number is None or number in self.constant:
            return x.hint
        own = Formula(formulas.length, (self._values[number], axis))
        return self._lengths.get((number, axis), own)

    def computed(self, wanted: Sequence[Value]) -> dict[int, Any]:
        """The arrays and `Packed` operands that some constant values are, by their numbers."""
        held, graph = self._traced.held, Graph()
        made = {x.number: x for x in wanted if x.number not in held}
        read = {x.number: x for x in leaves_of(tuple(self._folded)) if type(x) is Value}
        given = [number for number in read if number in held]
        graph.inputs += (read[number] for number in given)
        graph.operations, graph.outputs = self._folded, tuple(made.values())
        results = calls.run(graph, (), [held[number] for number in given])
        if results is None:
            raise Unsupported("its constants cannot be computed")
        arrays = (np.asarray(x) if isinstance(x, np.generic) else x for x in results)
        return {**held, **dict(zip(made, arrays, strict=True))}


class _Placer:
    """Puts weights in the place of constants, each in the form that its user wants."""

    def __init__(self, constants: Mapping[int, Any], pool: WeightPool) -> None:
        self._constants, self._pool = constants, pool
        self._operations: list[Operation] = []
        headers = (x._header for x in constants.values() if type(x) is Packed)
        self._narrows = pool.is_for_a_model and policy.narrows_attention(headers)

    def region(self, region: Region) -> Region:
        outer, self._operations = self._operations, []
        for operator, inputs, outputs in region.operations:
            operator, given = self._with_packed_factors(_portable(operator), list(inputs))
            operands = self._operand(_filled(operator, given))
            self._operations.append(Operation(operator, operands, outputs))
        results = self._operand(region.results)
        own, self._operations = self._operations, outer
        return Region(region.parameters, tuple(own), results)

    def _with_packed_factors(self, operator: Any, inputs: list[Any]) -> tuple[Any, list[Any]]:
        match operator, inputs:
            case op.MatMul() | op.MatMulOperator(), [a, b, *_]:
                inputs[:2] = self._factor(a, b, "lhs"), self._factor(b, a, "rhs")
            case op.Attention(), _ if self._narrows:
                operator = operator._replace(narrows=True)
            case op.Recurrent(), [x, _, weights, _]:
                inputs[2] = tuple(self._factor(w, x, "rhs") for w in weights)
            case op.Conv(packing), [_, [w, *_] as weights, _] if w.number in self._constants:
                given = [y and self._constants[y.number] for y in weights]
                if packing or is_real(w.dtype):
                    groups = given[0].shape[0] if packing else operator.groups
                    packing, inputs[1] = self._pool.convolution(given, packing, groups)
                    operator = operator._replace(packing=packing)
        return operator, inputs

    def _factor(self, x: Value, other: Value, side: Any) -> Any:
        """Integers, and mixed types, have other rules once one is packed."""
        array = self._constants.get(x.number)
        is_alike = is_real(x.dtype) and x.dtype == other.dtype and not other.header
        if type(array) is np.ndarray and is_alike and x.ndim > 1 and array.size >= _FEWEST_PACKED:
            return self._pool.packed(array, side)
        return x

    def _operand(self, x: Operand) -> Any:
        if type(x) is Value and x.number in self._constants:
            constant = self._constants[x.number]
            return self._pool.copied(constant) if x.header else self._array(constant)
        if type(x) is Region:
            return self.region(x)
        return tuple(map(self._operand, x)) if type(x) is tuple else x

    def _array(self, array: Any) -> Any:
        """Its axes keep their order in memory, since that decides what is a view."""
        order = memory_order(array)
        dense = array.transpose(order)
        if array.nbytes > _LONGEST_LITERAL:
            value = self._pool.copied(dense)
        else:
            dtype = dense.dtype.newbyteorder("=")
            literal = op.Constant(dense.astype(dtype).tobytes(), dtype, dense.shape)
            value = self._new(literal, (), dtype, dense.shape)
        if order == tuple(range(array.ndim)):
            return value
        back = op.Transpose(tuple(np.argsort(order).tolist()))
        return self._new(back, (value,), value.dtype, array.shape)

    def _new(self, operator: Any, inputs: tuple[Any, ...], dtype: Any, shape: Any) -> Value:
        value = new_value(dtype, shape)
        self._operations.append(Operation(operator, inputs, (value,)))
        return value


def _portable(operator: Any) -> Any:
    """A search for an `einsum`'s path might need another package, or take without end."""
    if type(operator) is op.Einsum and operator.optimize:
        is_path = type(operator.optimize) is tuple and operator.optimize[0] == "einsum_path"
        return operator if is_path else operator._replace(optimize=True)
    return operator


def _filled(operator: Any, inputs: list[Any]) -> tuple[Any, ...]:
    """An empty array gets zeros, so that no program shows what the memory held before."""
    is_empty = type(operator) in (op.Full, op.FullLike) and inputs[1] is None
    return (inputs[0], 0) if is_empty else tuple(inputs)
