"""The order in which a new array's axes lie in memory.

It must be NumPy's, since it decides whether a later `reshape` is a view. So NumPy is asked, with
miniatures of the operands.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from matmill.compiler.buffers import BufferGraph, Tensor
from matmill.layout.axes import Shape, Strides, dense_strides
from matmill.layout.sizes import same_shapes
from matmill.lazy import remembered


class Layout(NamedTuple):
    shape: Shape
    strides: Strides


_Operands = Sequence[Tensor | Layout]
#: A NumPy function of a list of arrays, whose result's layout is imitated.
_Model = Callable[..., Any]


@remembered
def is_c_ordered(strides: Strides) -> bool:
    """Whether no axis takes longer steps than one before it."""
    steps = [abs(stride) for stride in strides if stride]
    return steps == sorted(steps, reverse=True)


def strides_like(shape: Shape, model: Strides, itemsize: int) -> Strides:
    """Dense strides whose axes lie in the order of `model`'s."""
    order = sorted(range(len(shape)), key=lambda axis: -abs(model[axis]))
    strides = dense_strides(tuple(shape[axis] for axis in order), itemsize)
    return tuple(strides[order.index(axis)] for axis in range(len(shape)))


def channels_last_strides(shape: Shape, itemsize: int, axis: int = 1) -> Strides:
    model = tuple(0 if i == axis else len(shape) - i for i in range(len(shape)))
    return strides_like(shape, model, itemsize)


def like_images(graph: BufferGraph, x: Tensor, shape: Shape) -> Strides | None:
    """For a padded or resized `x`: its channels stay last, if they are and the layout is free."""
    size = x.dtype.itemsize
    stays = graph.has_free_layouts and len(shape) == x.ndim > 2 and x.strides[1] == size
    return channels_last_strides(shape, size) if stays else None


def strides_in_order_a(x: Tensor, shape: Shape) -> Strides | None:
    """NumPy's order "A", for a new array: F if `x` lies so without gaps, and else None for C."""
    size, axes = x.dtype.itemsize, tuple(range(x.ndim))
    in_c, in_f = dense_strides(x.shape, size), strides_like(x.shape, axes, size)
    is_f = same_shapes(x.strides, in_f) and not same_shapes(in_f, in_c)
    return strides_like(shape, axes, size) if is_f and x.size else None


def numpys_strides(
    shape: Shape, itemsize: int, operands: _Operands, function: _Model, *options: Hashable
) -> Strides | None:
    """The strides that NumPy gives `function(operands, *options)`, or None for C order."""
    if len(shape) < 2 or 0 in shape:
        return None
    layouts = tuple([_in_miniature(x.shape, x.strides) for x in operands])
    return strides_like(shape, _miniature_strides(layouts, function, options), itemsize)


def following_strides(
    shape: Shape, itemsize: int, operands: _Operands, function: _Model, *options: Hashable
) -> Strides | None:
    """`numpys_strides`, for a function that keeps to C order if its operands do."""
    for x in operands:
        if not is_c_ordered(x.strides):
            return numpys_strides(shape, itemsize, operands, function, *options)
    return None


def ufunc_result(arrays: Sequence[Any]) -> Any:
    flags: Any = [["readonly"]] * len(arrays) + [["writeonly", "allocate"]]
    return np.nditer([*arrays, None], ["zerosize_ok"], flags).operands[-1]


def innermost(x: Tensor) -> int:
    """The axis with the shortest steps."""
    moving = [axis for axis, stride in enumerate(x.strides) if stride]
    return min(moving, key=lambda axis: abs(x.strides[axis]), default=x.ndim - 1)


@remembered
def _in_miniature(shape: Shape, strides: Strides) -> tuple[Shape, Strides]:
    small = tuple(2 if length > 1 else int(length) for length in shape)
    dense = strides_like(small, strides, 1)
    return small, tuple(new * bool(old) for new, old in zip(dense, strides, strict=True))


@remembered
def _miniature_strides(layouts: Any, function: _Model, options: tuple[Hashable, ...]) -> Strides:
    arrays = [
        as_strided(np.zeros(sum(steps) + 1, np.uint8), shape, steps) for shape, steps in layouts
    ]
    strides: Strides = function(arrays, *options).strides
    return strides
