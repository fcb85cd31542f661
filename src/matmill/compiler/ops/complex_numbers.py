"""Real and imaginary parts as views, and conjugates that a product applies as it reads."""

import numpy as np

from matmill.compiler.buffers import BufferGraph, Tensor, current
from matmill.compiler.ops.stores import axes_of_node
from matmill.formats.elements import DType
from matmill.layout.axes import Gather


def part_dtype(dtype: DType) -> DType:
    """The type of the real part, in the same byte order."""
    return np.empty(0, dtype).real.dtype


def part(graph: BufferGraph, z: Tensor, name: str) -> Tensor:
    """`z.real` or `z.imag`, as a view."""
    dtype = part_dtype(z.dtype)
    return z._replace(dtype=dtype, offset=z.offset + dtype.itemsize * (name == "imag"))


def unconjugated(graph: BufferGraph, x: Tensor, gather: Gather | None) -> Tensor | None:
    """If `x` is a view of a conjugate: the same view of its source, which still has its values."""
    x = current(x)
    node = x.node
    if node.operation != "conjugate" or x.dtype.kind != "c":
        return None
    (source,) = node.inputs
    if graph.is_written_after(node, node, source.node):
        return None
    if source.strides == node.strides:
        return source.view(x.shape, x.strides, x.offset)
    if gather or (axes := axes_of_node(x)) is None:  # A gather has strides of its own.
        return None
    strides = dict(zip(axes, source.strides, strict=True))
    return source.view(x.shape, tuple(strides.get(axis, 0) for axis in range(x.ndim)))
