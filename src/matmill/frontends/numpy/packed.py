"""The rule for the parts of a `Packed`."""

from typing import Any

import numpy as np

from matmill.compiler import operands
from matmill.compiler.buffers import Graph, Number, Tensor, Unsupported
from matmill.compiler.ops import indexing, packed_joins
from matmill.compiler.ops.packed_parts import as_tensor, part_of, pick
from matmill.formats.parts import OUT_OF_RANGE, matrix_number, parse_index
from matmill.frontends.numpy.trees import leaves


def get_item(graph: Graph, x: Tensor, index: Any) -> Tensor:
    entries = index if type(index) is tuple else (index,)
    if Tensor in map(type, leaves([entry for entry in entries if type(entry) is slice])):
        raise Unsupported  # The result's shape would depend on a value.
    picks, stack, channels = parse_index(part_of(x).header, index)
    for entry in picks:
        x = _entry(graph, x, entry)
    return packed_joins.channels_of(graph, as_tensor(x.node, part_of(x).entries(stack)), channels)


def _entry(graph: Graph, stack: Tensor, entry: Any) -> Tensor:
    length = stack.shape[0]
    if type(entry) is not Tensor:
        number = matrix_number(operands.value_of(entry), length)
        if type(entry) is not Number:
            return as_tensor(stack.node, part_of(stack).entry(number))
        entry = operands.as_tensor(graph, entry, np.dtype(np.int64))
    if entry.shape:
        raise IndexError("a matrix of a packed stack is picked by one integer, not by ndarray")
    index = indexing.as_signed_indices(graph, entry._replace(scalar=False))
    bounds = indexing.Bounds(length, OUT_OF_RANGE.format(index="{}", length=length))
    return pick(graph, stack, indexing.checked(graph, index, bounds))
