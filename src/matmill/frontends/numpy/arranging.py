"""Rules for views, copies, joins and look-ups."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from matmill.compiler.buffers import Graph, Tensor, Unsupported, current
from matmill.compiler.operands import kind_of, result_type
from matmill.compiler.ops import indexing, stores, views
from matmill.compiler.ops.views import check_plain
from matmill.compiler.orders import strides_like
from matmill.formats.elements import has_element
from matmill.frontends.numpy.arithmetic import as_returned
from matmill.frontends.numpy.trees import leaves
from matmill.layout.permutation import checked_axes


def view(
    function: Callable[..., Any], graph: Graph, x: Any, /, *arguments: Any, **options: Any
) -> Any:
    if options or not set(map(type, arguments)) <= {int}:
        _check_no_tensor(arguments, options)
    return views.viewed(function, x, *arguments, **options)


def reversed_axes(graph: Graph, x: Any) -> Tensor:
    if type(x) is Tensor and x.header:
        return views.transposed_packed(x)
    return views.transposed(check_plain(x), tuple(reversed(range(x.ndim))))


def flip(graph: Graph, m: Any, axis: Any = None) -> Any:
    if not check_plain(m).shape:
        raise Unsupported
    return view(np.flip, graph, m, axis)


def windows(
    graph: Graph, x: Any, window_shape: Any, axis: Any = None, *, writeable: Any = False
) -> Any:
    if writeable is not False:  # A graph's stores take it that no element of a view repeats.
        raise Unsupported
    return view(sliding_window_view, graph, x, window_shape, axis)


def reshape(graph: Graph, x: Any, /, *lengths: Any, order: Any = "C") -> Tensor:
    if not lengths or order != "C":
        raise Unsupported
    shape = lengths[0] if len(lengths) == 1 and type(lengths[0]) in (tuple, list) else lengths
    return stores.reshape(graph, x, _integers(shape))


def reshape_function(graph: Graph, a: Any, /, shape: Any, order: Any = "C") -> Tensor:
    return reshape(graph, a, shape, order=order)


def ravel(graph: Graph, a: Any, /) -> Tensor:
    return stores.ravel(graph, a)


def flatten(graph: Graph, a: Any, /) -> Tensor:
    return stores.reshape(graph, stores.ordered_copy(graph, check_plain(a), "C"), [a.size])


def copy(default: str, graph: Graph, a: Any, /, order: Any = None) -> Tensor:
    return stores.ordered_copy(graph, check_plain(a), order or default)


def permute(
    graph: Graph, x: Any, axes: Any = None, *, out: Any = None, dtype: Any = None, order: Any = "C"
) -> Tensor:
    _check_no_tensor(axes)
    source = views.transposed(check_plain(x), checked_axes(axes, x.ndim))
    if order not in ("C", "F"):
        raise Unsupported
    if out is None:
        return stores.ordered_copy(graph, source, order, None if dtype is None else np.dtype(dtype))
    if check_plain(out).shape != source.shape or dtype is not None:
        raise Unsupported
    copyto(graph, out, source)
    return check_plain(out)


def copyto(graph: Graph, dst: Any, src: Any) -> None:
    if not np.can_cast(check_plain(src).dtype, check_plain(dst).dtype, "same_kind"):
        raise Unsupported
    indexing.set_item(graph, dst, ..., src)


def numpy_copyto(graph: Graph, dst: Any, src: Any) -> None:
    _check_order_is_moot(graph, check_plain(dst), src)
    copyto(graph, dst, src)


def set_item(graph: Graph, x: Any, index: Any, value: Any) -> None:
    if type(value) is Tensor and (destination := indexing.viewed_by(graph, x, index)):
        _check_order_is_moot(graph, destination, value)
    indexing.set_item(graph, x, index, value)


def _check_order_is_moot(graph: Graph, destination: Tensor, source: Any) -> None:
    """We read a source first. Between vectors, NumPy may read what it has just written."""
    if destination.ndim != 1 or type(source) is not Tensor or source.header or not source.shape:
        return
    written, read = current(destination), current(source)
    (length,), (step,), other_step = written.shape, written.strides, read.strides[-1]
    if length < 2 or step == other_step or step * other_step <= 0:
        return
    if not graph.may_overlap(written, read):
        return
    if written.node is not read.node or written.dtype != read.dtype:
        raise Unsupported
    places = np.arange(length)
    _, writes, reads = np.intersect1d(
        written.offset + step * places, read.offset + other_step * places, return_indices=True
    )
    goes_forwards = step > 0 and written.offset <= read.offset
    if (writes < reads if goes_forwards else writes != reads).any():
        raise Unsupported


def fill(graph: Graph, x: Any, value: Any, /) -> None:
    if type(value) is Tensor and value.shape:
        raise Unsupported
    indexing.set_item(graph, x, ..., value)


def filled_with(value: Any, graph: Graph, a: Any, /, dtype: Any = None) -> Tensor:
    dtype = check_plain(a).dtype if dtype is None else np.dtype(dtype)
    if not has_element(dtype):
        raise Unsupported
    result = graph.add(
        "empty", (), a.shape, dtype, strides_like(a.shape, a.strides, dtype.itemsize)
    )
    if value is not None:
        indexing.set_item(graph, result, ..., value)
    return result


def full_like(graph: Graph, a: Any, fill_value: Any, /, dtype: Any = None) -> Tensor:
    """Releases of NumPy differ on a number that an integer type cannot hold."""
    if (
        fill_value is None
        or np.dtype(check_plain(a).dtype if dtype is None else dtype).kind in "iu"
    ):
        raise Unsupported
    return filled_with(fill_value, graph, a, dtype)


def concatenate(graph: Graph, arrays: Any, /, axis: Any = 0) -> Tensor:
    return stores.concatenate(graph, _tensors(arrays), *_integers([axis]))


def stack(graph: Graph, arrays: Any, axis: Any = 0) -> Tensor:
    return stores.stack(graph, _tensors(arrays), *_integers([axis]))


def hstack(graph: Graph, arrays: Any, /) -> Tensor:
    layers = [x if x.shape else views.indexed(x, (None,)) for x in _tensors(arrays)]
    return stores.concatenate(graph, layers, int(layers[0].ndim > 1))


def vstack(graph: Graph, arrays: Any, /) -> Tensor:
    return stores.concatenate(
        graph, [views.indexed(x, (None,) * (2 - x.ndim)) for x in _tensors(arrays)], 0
    )


def pad(
    graph: Graph, array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0
) -> Tensor:
    _check_no_tensor(pad_width, constant_values)
    if mode != "constant" or not check_plain(array).shape or type(pad_width) is dict:
        raise Unsupported
    widths = np.asarray(pad_width)
    if widths.dtype.kind != "i" or (widths < 0).any():
        raise Unsupported
    if (
        array.dtype.kind in "iub"
        and result_type(np.add, array.dtype, kind_of(constant_values)).kind == "f"
    ):
        raise Unsupported
    try:
        return stores.pad(
            graph, array, np.broadcast_to(widths, (array.ndim, 2)).tolist(), constant_values
        )
    except OverflowError:
        raise Unsupported from None


def take(graph: Graph, a: Any, indices: Any, axis: Any = None) -> Tensor:
    table = stores.reshape(graph, a, [-1]) if axis is None else check_plain(a)
    (number,) = _integers([axis or 0])
    if not -table.ndim <= number < table.ndim or not table.size:
        raise Unsupported
    number %= table.ndim
    return as_returned(
        indexing.take(graph, table, number, indexing.as_indices(graph, indices), number)
    )


def channels(graph: Graph, packed: Any, indices: Any, dtype: Any = None) -> Tensor:
    return indexing.channels(
        graph, packed, indices, packed.dtype if dtype is None else np.dtype(dtype)
    )


def _integers(values: Sequence[Any]) -> list[int]:
    if not all(type(x) is int or isinstance(x, np.integer) for x in values):
        raise Unsupported
    return list(map(operator.index, values))


def _tensors(arrays: Any) -> list[Tensor]:
    if type(arrays) not in (list, tuple) or not arrays:
        raise Unsupported
    return list(map(check_plain, arrays))


def _check_no_tensor(*trees: Any) -> None:
    if Tensor in map(type, leaves(trees)):
        raise Unsupported
