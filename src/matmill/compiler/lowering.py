"""Lowers the IR to a buffer graph. Each operator has one function, which also infers its shapes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from matmill.compiler.buffers import BufferGraph, Tensor, owner_of
from matmill.compiler.ops import (
    attention,
    complex_numbers,
    contraction,
    control,
    convolution,
    elementwise,
    gathering,
    grouped,
    indexing,
    normalization,
    ordered,
    packed_joins,
    packed_parts,
    paged,
    pooling,
    powers,
    products,
    recurrent,
    reductions,
    repeating,
    resizing,
    statistics,
    stores,
    transposed_convolution,
    views,
)
from matmill.compiler.ops.elementwise import as_tensor
from matmill.formats.elements import DType
from matmill.ir import operators as op
from matmill.ir.graph import Formula, Graph, Number, Operand, Operation, Region, Unsupported, Value
from matmill.layout.axes import Shape
from matmill.layout.sizes import Dim


class OtherSizes(Unsupported):
    """The graph is not for this call's sizes or types, nor for any that pass the guards so far."""


def _require(graph: BufferGraph, size: int, low: int, high: int) -> None:
    if not low <= size <= high:
        raise OtherSizes


def _free_layouts(graph: BufferGraph) -> None:
    graph.has_free_layouts = True


def _constant(graph: BufferGraph, content: bytes, dtype: DType, shape: Shape) -> Tensor:
    return graph.literal(np.frombuffer(content, dtype).reshape(shape))


#: Each takes the buffer graph, the inputs, and the attributes by their names.
LOWERINGS: dict[type, Callable[..., Any]] = {
    op.Require: _require,
    op.RequireTrait: packed_parts.require_trait,
    op.FreeLayouts: _free_layouts,
    op.Constant: _constant,
    op.FromNumber: as_tensor,
    op.Iota: elementwise.iota,
    op.Full: stores.full,
    op.FullLike: stores.full_like,
    op.Elementwise: elementwise.elementwise,
    op.AsType: stores.astype,
    op.Clip: elementwise.clip,
    op.Power: powers.power,
    op.Round: elementwise.round_to,
    op.Triangle: elementwise.triangle,
    op.ComplexPart: complex_numbers.part,
    op.Reduce: statistics.reduce,
    op.TopK: reductions.top_k,
    op.FlatArgMax: reductions.flat_best_index,
    op.Cumulative: ordered.cumulative,
    op.Sort: ordered.sort,
    op.ArgSort: ordered.argsort,
    op.SearchSorted: ordered.search_sorted,
    op.Softmax: normalization.softmax,
    op.LayerNorm: normalization.layer_norm,
    op.RmsNorm: normalization.rms_norm,
    op.GroupNorm: normalization.group_norm,
    op.Pool: pooling.pool,
    op.ResizeNearest: resizing.nearest,
    op.Interpolate: resizing.interpolate,
    op.Blend: resizing.blend,
    op.MatMul: products.matmul,
    op.MatMulOperator: products.operator_product,
    op.Einsum: contraction.einsum,
    op.Conv: convolution.convolve,
    op.ConvTranspose: transposed_convolution.convolve_transposed,
    op.Attention: attention.attention,
    op.PagedAttention: paged.paged_attention,
    op.GroupedMatMul: grouped.grouped_matmul,
    op.Transpose: views.transpose,
    op.Reshape: stores.reshape,
    op.Broadcast: views.broadcast_to,
    op.Windows: views.windows,
    op.StridedView: views.strided_view,
    op.Reinterpret: stores.reinterpret,
    op.Pick: gathering.pick,
    op.Diagonal: views.diagonal,
    op.Index: indexing.get_item,
    op.Assign: indexing.set_item,
    op.Store: stores.store,
    op.CheckIndices: gathering.check_indices,
    op.Take: gathering.take,
    op.TakeAlong: gathering.take_along,
    op.PutAlong: gathering.put_along,
    op.Select: gathering.select,
    op.Repeat: repeating.repeat,
    op.Tile: repeating.tile,
    op.Roll: repeating.roll,
    op.Copy: stores.ordered_copy,
    op.Contiguous: stores.dense,
    op.Ravel: stores.ravel,
    op.Materialize: stores.materialize,
    op.Concatenate: stores.concatenate,
    op.Pad: repeating.pad,
    op.Scan: control.scan,
    op.While: control.while_loop,
    op.If: control.branch,
    op.Recurrent: recurrent.recurrent,
    op.Channels: gathering.channels,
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

    def run(self, operations: Sequence[Operation]) -> None:
        for operator, inputs, outputs in operations:
            self._bind(outputs, self.apply(operator, inputs))

    def operand(self, x: Operand) -> Any:
        kind = type(x)
        if kind is tuple:
            return tuple(map(self.operand, x))
        if kind is Value:
            return self.tensors[x.number]
        if kind is Dim:
            return x.substituted(self._size)
        if kind is Formula:
            return x.function(*self.operand(x.operands))
        if kind is slice:
            return slice(*self.operand((x.start, x.stop, x.step)))
        if kind is Number and type(x.name) is Formula:
            return self._computed(x)
        return partial(self._call, x) if kind is Region else x

    def _call(self, region: Region, *arguments: Tensor) -> Any:
        self._bind(region.parameters, arguments)
        self.run(region.operations)
        return self.operand(region.results)

    def _bind(self, values: Sequence[Value], tensors: Sequence[Tensor]) -> None:
        for value, tensor in zip(values, tensors, strict=True):
            self.tensors[value.number] = _of_type(value, tensor)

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
    environment.run(graph.operations)
    if graph.may_write is not None and graph.may_alias is not None:
        written = {node.detail for node in buffers.written_inputs()}
        aliases = aliasing(environment.operand(graph.outputs))
        if not (written <= graph.may_write and aliases <= graph.may_alias):
            raise Unsupported
    return environment


def aliasing(outputs: Sequence[Any]) -> frozenset[int]:
    """The places of those that are views of an input."""
    return frozenset(
        i for i, x in enumerate(outputs) if type(x) is Tensor and owner_of(x.node).is_given
    )


def _of_type(value: Value, x: Tensor) -> Tensor:
    if (x.dtype, len(x.shape), x.header is not None) != value.type:
        raise OtherSizes
    return x
