"""Pooling as a reduction of windows."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from matmill.compiler.buffers import BufferGraph, Tensor
from matmill.compiler.ops import elementwise, reductions, repeating
from matmill.compiler.ops.reductions import reduced_shape
from matmill.compiler.ops.views import broadcast, transposed
from matmill.expr.reductions import TOTALS
from matmill.formats.elements import DTYPES, arithmetic, element_of
from matmill.ir.graph import Unsupported
from matmill.ir.operators import Pool, Typing
from matmill.jit.types import Type
from matmill.layout.axes import Shape
from matmill.layout.extent import Extent
from matmill.layout.sizes import Dim, is_symbolic

#: A longer window fills vectors by itself, and one with more values would take many jobs.
_WIDEST_WINDOW, _LARGEST_WINDOW = 16, 128


def pool(graph: BufferGraph, x: Tensor, outputs: Shape, **attributes: Any) -> Tensor:
    function, kernel, stride, padding, dilation, ceil_mode, counts_padding, divisor = Pool(
        **attributes
    )
    rank, working = len(outputs), arithmetic(element_of(x.dtype))
    if kernel is None:
        pairs = zip(x.shape[-rank:], outputs, strict=True)
        if not all(n and not length % n for length, n in pairs):
            raise Unsupported
        kernel = stride = tuple(map(operator.floordiv, x.shape[-rank:], outputs))
        padding, dilation = (0,) * rank, (1,) * rank

    def pooled(name: str, x: Tensor, beyond: float, before: Shape) -> Tensor:
        """Reduce each window. `beyond` is the value of the padding."""
        extents = list(map(Extent, x.shape[-rank:], kernel, stride, dilation, before, padding))
        windows = _windows(graph, x, extents, outputs, beyond, ceil_mode)
        totals = total(graph, name, windows, range(x.ndim, windows.ndim), working)
        return transposed(totals, tuple(range(x.ndim)))

    if function == "max":
        result = pooled("max", x, -np.inf, padding)
        return result if result.dtype == x.dtype else elementwise.cast(graph, result, x.dtype)
    sums = pooled("sum", x, 0, padding)
    if divisor is None and not ceil_mode and (counts_padding or not any(padding)):
        divisor = math.prod(kernel)
    if divisor is None:
        counted = [amount * counts_padding for amount in padding]
        plane = tuple(n + 2 * amount for n, amount in zip(x.shape[-rank:], counted, strict=True))
        ones = broadcast(graph.literal(np.ones((), sums.dtype)), plane)
        counts = pooled("sum", ones, 0, (0,) * rank if counts_padding else padding)
        return elementwise.step(graph, "divide", x.dtype, sums, counts)
    return elementwise.step(graph, "divide", x.dtype, sums, divisor)


def _windows(
    graph: BufferGraph, x: Tensor, extents: list[Extent], outputs: Shape, beyond: float, ceil: bool
) -> Tensor:
    """A view with one more axis for each extent, of a padded copy if need be."""
    rank = len(extents)
    widths = [(0, 0)] * (x.ndim - rank)
    for extent, count in zip(extents, outputs, strict=True):
        after = (count - 1) * extent.stride + extent.reach - extent.before - extent.length
        most = extent.after + ceil * (extent.stride - 1)
        widths.append((extent.before, most if type(after) is Dim else max(after, 0)))
    x = repeating.pad(graph, x, widths, beyond, "constant") if any(map(any, widths)) else x
    axes = list(zip(x.strides[-rank:], extents, strict=True))
    starts = [stride * extent.stride for stride, extent in axes]
    taps = [stride * extent.dilation for stride, extent in axes]
    shape = (*x.shape[:-rank], *outputs, *(extent.taps for extent in extents))
    return x.view(shape, (*x.strides[:-rank], *starts, *taps))._replace(writeable=False)


def total(graph: BufferGraph, name: str, x: Tensor, axes: Sequence[int], working: Type) -> Tensor:
    """`reductions.total`, unless the axes are a pooling's."""
    if _are_windows(x, axes):
        return _of_shifted_views(graph, name, x, axes, working)
    return reductions.total(graph, name, x, axes, working)


def _are_windows(x: Tensor, axes: Sequence[int]) -> bool:
    """Whether they are a pooling's: short, and made by `sliding_window_view` or a reshape."""
    lengths = [x.shape[axis] for axis in axes if x.shape[axis] > 1]
    if not (x.size and lengths and x.ndim > len(x.node.shape)) or is_symbolic(lengths):
        return False
    is_small = max(lengths) <= _WIDEST_WINDOW and math.prod(lengths) <= _LARGEST_WINDOW
    return is_small and (len(lengths) > 1 or not x.writeable)


def _of_shifted_views(
    graph: BufferGraph, name: str, x: Tensor, axes: Sequence[int], working: Type
) -> Tensor:
    """Reduce windows as element-wise work on shifted views, with lanes across the windows."""
    shape, dtype = reduced_shape(x.shape, axes), DTYPES[working]
    types = Typing(dtype, working, dtype)
    offsets = itertools.product(*([i * x.strides[a] for i in range(x.shape[a])] for a in axes))
    result, *others = (x.view(shape, x.strides, sum(offset)) for offset in offsets)
    if name == "sum":  # As in NumPy, a sum starts from zero, and so is never -0.
        result = elementwise.apply(graph, "add", types, (result, 0))
    for other in others:
        result = elementwise.apply(graph, TOTALS[name], types, (result, other))
    return result
