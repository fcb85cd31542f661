"""The order in which a new array's axes lie in memory. As in NumPy, it follows the operands'."""

from collections.abc import Sequence
from functools import lru_cache

from matmill.graph.nodes import Graph, Tensor
from matmill.layout.axes import Shape, Strides, dense_strides

_MOST_REMEMBERED = 1024


@lru_cache(_MOST_REMEMBERED)
def is_c_ordered(strides: Strides) -> bool:
    """Whether no axis takes longer steps than one before it."""
    steps = [abs(stride) for stride in strides if stride]
    return steps == sorted(steps, reverse=True)


def strides_like(shape: Shape, model: Strides, itemsize: int) -> Strides:
    """For a new array whose axes lie in the order of `model`'s."""
    order = sorted(range(len(shape)), key=lambda axis: -abs(model[axis]))
    strides = dense_strides(tuple(shape[axis] for axis in order), itemsize)
    return tuple(strides[order.index(axis)] for axis in range(len(shape)))


def result_strides(operands: Sequence[Tensor], shape: Shape, itemsize: int) -> Strides | None:
    """Those of an element-wise result, or None for C order."""
    if all(is_c_ordered(x.strides) for x in operands):
        return None
    models = [x for x in operands if _fills(x, shape)]
    if not models or any(is_c_ordered(x.strides) for x in models):
        return None
    return strides_like(shape, models[0].strides, itemsize)


def note_order(graph: Graph, result: Tensor, operands: Sequence[Tensor]) -> Tensor:
    """Mark `result` as doubtful, unless all that could sway NumPy's order for it is in C order."""
    if result.ndim > 1:
        for x in operands:
            if x.node in graph.doubtful or not is_c_ordered(x.strides):
                graph.doubtful.add(result.node)
    return result


def innermost(x: Tensor) -> int:
    """The axis with the shortest steps."""
    moving = [axis for axis, stride in enumerate(x.strides) if stride]
    return min(moving, key=lambda axis: abs(x.strides[axis]), default=x.ndim - 1)


def _fills(x: Tensor, shape: Shape) -> bool:
    return x.shape == shape and all(s or n == 1 for s, n in zip(x.strides, shape, strict=True))
