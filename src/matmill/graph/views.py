"""Views, which are only other strides. Where it can, NumPy itself works them out."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from matmill.graph.nodes import Tensor, Unsupported, squeezed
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
    return _as_tensors(check_plain(x), function(phantom(x.shape, x.strides), *arguments, **options))


def _as_tensors(x: Tensor, result: Any) -> Any:
    if type(result) is not np.ndarray:
        return type(result)([_as_tensors(x, item) for item in result])
    shape, offset = result.shape, x.offset + phantom_offset(result)
    writeable = x.writeable and result.flags.writeable
    return Tensor(x.node, shape, squeezed(shape, result.strides), x.dtype, offset, writeable)


def indexed(x: Tensor, index: tuple[Any, ...]) -> Tensor:
    """`x[index]` for integers, slices, None and an ellipsis, as an array even if it has no axes."""
    result: Tensor = _as_tensors(
        x, phantom(x.shape, x.strides)[index if has_ellipsis(index) else (*index, ...)]
    )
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
