"""Lowers the IR to a buffer graph. Each operator has one function, which also infers its shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from matmill.compiler.buffers import BufferGraph, Tensor
from matmill.compiler.ops import (
    attention,
    complex_numbers,
    contraction,
    convolution,
    elementwise,
    indexing,
    normalization,
    packed_joins,
    packed_parts,
    pooling,
    powers,
    products,
    reductions,
    statistics,
    stores,
    views,
)
from matmill.compiler.ops.elementwise import as_tensor
from matmill.formats.elements import DType
from matmill.ir import operators as op
from matmill.ir.graph import Formula, Graph, Number, Operand, Unsupported, Value
from matmill.layout.axes import Shape
from matmill.layout.sizes import Dim


class OtherSizes(Unsupported):
    """The graph is not for this call's sizes or types, nor for any that pass the guards so far."""


def _require(graph: BufferGraph, size: int, low: int, high: int) -> None:
    if not low <= size <= high:
        raise OtherSizes


def _constant(graph: BufferGraph, content: bytes, dtype: DType, shape: Shape) -> Tensor:
    return graph.literal(np.frombuffer(content, dtype).reshape(shape))


#: Each takes the buffer graph, the inputs, and the attributes by their names.
LOWERINGS: dict[type, Callable[..., Any]] = {
    op.Require: _require,
    op.RequireTrait: packed_parts.require_trait,
    op.Constant: _constant,
    op.FromNumber: as_tensor,
    op.Iota: elementwise.iota,
    op.FullLike: stores.full_like,
    op.Elementwise: elementwise.elementwise,
    op.AsType: stores.astype,
    op.Clip: elementwise.clip,
    op.Power: powers.power,
    op.ComplexPart: complex_numbers.part,
    op.Reduce: statistics.reduce,
    op.TopK: reductions.top_k,
    op.FlatArgMax: reductions.flat_best_index,
    op.CumSum: reductions.cumsum,
    op.Softmax: normalization.softmax,
    op.LayerNorm: normalization.layer_norm,
    op.RmsNorm: normalization.rms_norm,
    op.Pool: pooling.pool,
    op.ResizeNearest: pooling.nearest,
    op.MatMul: products.matmul,
    op.MatMulOperator: products.operator_product,
    op.Einsum: contraction.einsum,
    op.Conv: convolution.convolve,
    op.Attention: attention.attention,
    op.Transpose: views.transpose,
    op.Reshape: stores.reshape,
    op.Broadcast: views.broadcast_to,
    op.Windows: views.windows,
    op.Diagonal: views.diagonal,
    op.Index: indexing.get_item,
    op.Assign: indexing.set_item,
    op.Store: stores.store,
    op.CheckIndices: indexing.check_indices,
    op.Take: indexing.take,
    op.Copy: stores.ordered_copy,
    op.Ravel: stores.ravel,
    op.Materialize: stores.materialize,
    op.Concatenate: stores.concatenate,
    op.Pad: stores.pad,
    op.Channels: indexing.channels,
    op.PackedIndex: packed_joins.get_item,
    op.PackedConcatenate: packed_joins.concatenate,
    op.PackedReorder: packed_joins.reordered,
}


class Environment:
    """Maps the values and symbols of the IR to the tensors and sizes of one buffer graph."""

    def __init__(self, buffers: BufferGraph, integers: Sequence[int]) -> None:
        self.buffers, self.integers = buffers, integers
        #: By the values' numbers.
        self.tensors: dict[int, Tensor] = {}

    def apply(self, operator: op.Operator, inputs: tuple[Operand, ...]) -> tuple[Tensor, ...]:
        tensors = self.tensors
        given = [tensors[x.number] if type(x) is Value else self.operand(x) for x in inputs]
        attributes = dict(zip(operator._fields, operator, strict=True))
        result = LOWERINGS[type(operator)](self.buffers, *given, **attributes)
        return (result,) if type(result) is Tensor else result or ()

    def operand(self, x: Operand) -> Any:
        kind = type(x)
        if kind is tuple:
            return tuple(map(self.operand, x))
        if kind is Value:
            return self.tensors[x.number]
        if kind is Dim:
            return x.substituted(self._size)
        if kind is slice:
            return slice(*self.operand((x.start, x.stop, x.step)))
        if kind is Number and type(x.name) is Formula:
            return self._computed(x)
        return x

    def _size(self, source: tuple[int | None, int]) -> int:
        value, place = source
        return self.integers[place] if value is None else self.tensors[value].shape[place]

    def _computed(self, number: Any) -> Any:
        """A constant, unless it follows from something that changes from call to call."""
        function, operands = number.name.function, self.operand(number.name.operands)
        if not {Dim, Number}.isdisjoint(map(type, operands)):
            return Number(Formula(function, operands), number.value)
        if type(value := function(*operands)) is not type(number.value):
            raise Unsupported
        return value


def lower(
    graph: Graph, buffers: BufferGraph, arguments: Any, integers: Sequence[int]
) -> Environment:
    """Lower a graph for arguments of these types, or raise `Unsupported`."""
    environment = Environment(buffers, integers)
    tensors = environment.tensors
    for number, (value, argument) in enumerate(zip(graph.inputs, arguments, strict=True)):
        if (value is None) != (argument is None):
            raise Unsupported
        if value and argument:
            tensors[value.number] = _of_type(value, buffers.input(number, argument))
    for operator, inputs, outputs in graph.operations:
        for value, tensor in zip(outputs, environment.apply(operator, inputs), strict=True):
            tensors[value.number] = _of_type(value, tensor)
    if graph.may_write is not None and graph.may_alias is not None:
        written = {node.detail for node in buffers.written_inputs()}
        aliases = aliasing(environment.operand(graph.outputs))
        if not (written <= graph.may_write and aliases <= graph.may_alias):
            raise Unsupported
    return environment


def aliasing(outputs: Sequence[Any]) -> frozenset[int]:
    """The places of those that are views of an input."""
    return frozenset(i for i, x in enumerate(outputs) if type(x) is Tensor and x.node.is_given)


def _of_type(value: Value, x: Tensor) -> Tensor:
    if (x.dtype, len(x.shape), x.header is not None) != value.type:
        raise OtherSizes
    return x
