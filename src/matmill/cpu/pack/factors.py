"""Describes an array or a packed operand as one side of a product."""

from typing import Protocol

from matmill.cpu.gemm.problem import Factor, View
from matmill.cpu.pack.plan import SOURCE_SLOT
from matmill.formats.elements import DType, element_of
from matmill.formats.header import Header, lines_first
from matmill.layout.axes import Shape, Strides, compact_strides


class ArrayLayout(Protocol):
    @property
    def shape(self) -> Shape: ...
    @property
    def strides(self) -> Strides: ...
    @property
    def dtype(self) -> DType: ...


def plain_factor(array: ArrayLayout, side: str, slot: int = SOURCE_SLOT) -> Factor:
    """One side of a product, with strides for (*batch, lines)."""
    *lines, depth_stride = lines_first(array.strides, side, 0)
    if lines_first(array.shape, side)[-1] <= 1:
        depth_stride = array.dtype.itemsize
    view = View(slot, element_of(array.dtype), tuple(lines), not array.dtype.isnative)
    return Factor(view, depth_stride)


def prepacked_factor(header: Header, slot: int = SOURCE_SLOT) -> Factor:
    *batch, lines, depth = header.stored_shape
    layout = header.layout
    matrices = compact_strides(tuple(batch), layout.matrix_bytes(lines, depth))
    strides = (*matrices, layout.line_bytes(depth))
    view = View(slot, layout.element, strides, offset=header.data_offset)
    return Factor(view, layout.element.size, layout)
