"""Pooling: a total over a few short axes of a view."""

import itertools
import math
from collections.abc import Sequence

from matmill.compiler.buffers import Graph, Tensor
from matmill.compiler.ops import elementwise
from matmill.compiler.ops.reductions import folded_shape
from matmill.expr.folds import TOTALS
from matmill.formats.elements import DTYPES
from matmill.jit.types import Type

#: A longer window fills vectors by itself, and one with more values would take many jobs.
_WIDEST_WINDOW, _LARGEST_WINDOW = 16, 128


def are_windows(x: Tensor, axes: Sequence[int]) -> bool:
    """Whether they are a pooling's: short, and made by `sliding_window_view` or a reshape."""
    lengths = [x.shape[axis] for axis in axes if x.shape[axis] > 1]
    if not (x.size and lengths and x.ndim > len(x.node.shape)):
        return False
    is_small = max(lengths) <= _WIDEST_WINDOW and math.prod(lengths) <= _LARGEST_WINDOW
    return is_small and (len(lengths) > 1 or not x.writeable)


def pooled(graph: Graph, name: str, x: Tensor, axes: Sequence[int], working: Type) -> Tensor:
    """As element-wise work on shifted views, whose lanes run across the windows."""
    shape, dtype = folded_shape(x.shape, axes), DTYPES[working]
    types = elementwise.Typing(dtype, working, dtype)
    offsets = itertools.product(*([i * x.strides[a] for i in range(x.shape[a])] for a in axes))
    result, *others = (x.view(shape, x.strides, sum(offset)) for offset in offsets)
    if name == "sum":  # As in NumPy, a sum starts from zero, and so is never -0.
        result = elementwise.apply(graph, "add", types, (result, 0))
    for other in others:
        result = elementwise.apply(graph, TOTALS[name], types, (result, other))
    return result
