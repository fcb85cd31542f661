"""Views, which are only other strides. Where it can, NumPy itself works them out."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from matmill.compiler.buffers import Tensor, Unsupported, squeezed
from matmill.layout.axes import Shape, Strides, broadcast_strides, reshaped_strides
from matmill.layout.overlap import phantom, phantom_offset

_MOST_REMEMBERED = 1024


def check_plain(x: Any) -> Tensor:
    """`x`, if it stands for an ndarray."""
    if type(x) is not Tensor or x.header or x.scalar:
        raise Unsupported
    return x


def viewed(function: Callable[..., Any], x: Any, /, *arguments: Any, **options: Any) -> Any:
    """A NumPy function that gives a view of `x`, or a list of them, and reads no element."""
    shape, strides = check_plain(x)[1:3]
    if options or not set(map(type, arguments)) <= {int}:
        return _as_tensors(x, _layouts(function(phantom(shape, strides), *arguments, **options)))
    return _as_tensors(x, _remembered_layouts(function, shape, strides, *arguments))


class _Layout(NamedTuple):
    shape: Shape
    strides: Strides
    offset: int
    writeable: bool


def _layouts(view: Any) -> Any:
    if type(view) is not np.ndarray:
        return type(view)(map(_layouts, view))
    return _Layout(
        view.shape, squeezed(view.shape, view.strides), phantom_offset(view), view.flags.writeable
    )


@lru_cache(_MOST_REMEMBERED)
def _remembered_layouts(
    function: Callable[..., Any], shape: Shape, strides: Strides, *numbers: int
) -> Any:
    return _layouts(function(phantom(shape, strides), *numbers))


def _as_tensors(x: Tensor, layouts: Any) -> Any:
    if type(layouts) is not _Layout:
        return type(layouts)([_as_tensors(x, item) for item in layouts])
    shape, strides, offset, writeable = layouts
    return Tensor(x.node, shape, strides, x.dtype, x.offset + offset, x.writeable and writeable)


def indexed(x: Tensor, index: tuple[Any, ...]) -> Tensor:
    """`x[index]` for integers, slices, None and an ellipsis, as an array even if it has no axes."""
    view = phantom(x.shape, x.strides)[index if has_ellipsis(index) else (*index, ...)]
    result: Tensor = _as_tensors(x, _layouts(view))
    return result


def has_ellipsis(index: tuple[Any, ...]) -> bool:
    return type(...) in map(type, index)


def transposed(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """With checked axes."""
    shape, strides = tuple([x.shape[i] for i in axes]), tuple([x.strides[i] for i in axes])
    return Tensor(x.node, shape, strides, x.dtype, x.offset, x.writeable)


def broadcast(x: Tensor, shape: Shape) -> Tensor:
    """To a checked shape."""
    if x.shape == shape:
        return x
    strides = broadcast_strides(x.shape, x.strides, len(shape))
    return Tensor(x.node, shape, strides, x.dtype, x.offset, False)


@lru_cache(_MOST_REMEMBERED, typed=True)
def reshaping(shape: Shape, strides: Strides, *lengths: int) -> tuple[Shape, Strides | None]:
    """The shape that `lengths` ask for, and its strides if it can be a view."""
    new = phantom(shape, (0,) * len(shape)).reshape(lengths).shape
    return new, reshaped_strides(shape, strides, new)


def transposed_packed(x: Tensor) -> Tensor:
    assert x.header
    header = x.header.transposed()
    return x._replace(shape=header.shape, header=header)
