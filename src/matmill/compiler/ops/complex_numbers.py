"""The parts of complex arrays, and conjugates that a product reads without their being made."""

import numpy as np

from matmill.compiler.buffers import Graph, Tensor, current
from matmill.compiler.ops.stores import axes_of_node
from matmill.formats.elements import DType, element_of
from matmill.layout.axes import Gather


def part_dtype(dtype: DType) -> DType:
    """In the same byte order. A real type is its own."""
    return np.empty(0, dtype).real.dtype


def part(graph: Graph, name: str, z: Tensor) -> Tensor:
    """`z.real` or `z.imag`: a view, unless `z` is a scalar."""
    dtype = part_dtype(z.dtype)
    if z.scalar:
        return graph.add(name, (z,), (), dtype, working=element_of(z.dtype))._replace(scalar=True)
    return z._replace(dtype=dtype, offset=z.offset + dtype.itemsize * (name == "imag"))


def unconjugated(graph: Graph, x: Tensor, gather: Gather | None) -> Tensor | None:
    """If `x` is a view of a conjugate: the same view of its source, which still has its values."""
    x = current(x)
    node = x.node
    if node.operation != "conjugate" or x.dtype.kind != "c":
        return None
    (source,) = node.inputs
    written = {
        graph.memory_of(current(later.inputs[0]).node)
        for later in graph.nodes[node.number :]
        if later.operation in ("store", "put")
    }
    if source.node.successor or not written.isdisjoint((node, graph.memory_of(source.node))):
        return None
    if source.strides == node.strides:
        return source.view(x.shape, x.strides, x.offset)
    if gather or (axes := axes_of_node(x)) is None:  # A gather has strides of its own.
        return None
    strides = dict(zip(axes, source.strides, strict=True))
    return source.view(x.shape, tuple(strides.get(axis, 0) for axis in range(x.ndim)))
