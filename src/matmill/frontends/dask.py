"""`matmul` on Dask arrays. Importing this module imports Dask."""

import math
from typing import Any

import dask
import dask.array as da
import numpy as np

from matmill.api.activations import activate
from matmill.api.matmul import checked_result, matmul, matmul_request
from matmill.arguments import as_array, is_lazy, is_tensor
from matmill.cpu.runtime.threads import num_threads
from matmill.formats.elements import DTYPES, Array, DType, arithmetic, element_of, is_real
from matmill.weights.packed import Packed, as_operand

_ROWS, _COLUMNS, _DEPTH = "mnk"


def lazy_matmul(
    a: Any, b: Any, out: Any, dtype: Any, activation: str | None, bias: Any, *zero_points: Any
) -> Any:
    """One task for each pair of blocks. Their sums are added before the result is rounded."""
    if out is not None:
        raise TypeError("matmul: a product of Dask arrays is lazy, and so cannot have an out")
    a, b, bias, zero_points = _kept(a), _kept(b), _kept(bias), tuple(map(_kept, zero_points))
    a, b = (x if is_lazy(x) else as_operand(x) for x in (a, b))
    a_like, b_like, bias_like = map(_stand_in, (a, b, bias))
    request = matmul_request(a_like, b_like, None, dtype, bias_like, activation, *zero_points)
    result, (*_, plain_bias, a_points, b_points) = checked_result(request)[1], request.arguments
    if a_points is not None and a_points.ndim == 1:
        a_points = a_points[:, None]
    wide = DTYPES[arithmetic(element_of(result))] if is_real(result) else result

    batch = [f"batch {axis}" for axis in range(max(a.ndim, b.ndim) - 2)]
    a_axes = _last([*batch, _ROWS, _DEPTH], a.ndim)
    b_axes = _last([*batch, _DEPTH, _COLUMNS], b.ndim) if b.ndim > 1 else [_DEPTH]
    axes = [*batch, *[_ROWS] * (a.ndim > 1), *[_COLUMNS] * (b.ndim > 1)]
    operands = [(a, a_axes), (b, b_axes)]
    for name, points, own in (("a", a_points, [_ROWS, "one"]), ("b", b_points, ["one", _COLUMNS])):
        labels = [] if points is None else _last([*batch, *own], points.ndim)
        operands.append((points, [x if x in axes else f"{x} of {name}" for x in labels]))

    # A Packed is one block, which is one key of the graph and so goes to each worker once.
    packed = [zip(labels, x.shape, strict=True) for x, labels in operands if isinstance(x, Packed)]
    whole = {label: length for axes_of_one in packed for label, length in axes_of_one}
    arguments, chunked = [], set[str]()
    for x, labels in operands:
        if x is None or isinstance(x, Packed):
            arguments += [x and dask.delayed(x, traverse=False), None]
            continue
        x = da.asarray(x)
        cut = [i for i, label in enumerate(labels) if whole.get(label, 1) > 1 < x.numblocks[i]]
        if joined := dict.fromkeys(cut, -1):
            x = x.rechunk({**dict.fromkeys(range(x.ndim), "auto"), **joined})
        arguments += [x, labels]
        lengths = zip(labels, x.shape, strict=True)
        chunked.update(label for label, n in lengths if n != 1 or whole.get(label, 1) == 1)
    parts = da.blockwise(
        _multiply,
        [*axes, _DEPTH],
        *arguments,
        wide,
        None,
        adjust_chunks={_DEPTH: 1},
        new_axes={label: length for label, length in whole.items() if label not in chunked},
        concatenate=True,
        meta=np.empty((0,) * (len(axes) + 1), wide),
    )
    sums = parts[..., 0] if parts.shape[-1] == 1 else parts.sum(-1, dtype=wide)
    if bias is not None:
        sums = sums + da.asarray(bias if is_lazy(bias) else plain_bias).astype(wide)
    return sums.map_blocks(_finish, activation, result, meta=np.empty((0,) * sums.ndim, result))


# Dask runs a task on every core already, so each keeps to one thread.


def _multiply(a: Any, b: Any, a_points: Any, b_points: Any, dtype: DType) -> Array:
    with num_threads(1):
        product = matmul(a, b, dtype=dtype, a_zero_point=a_points, b_zero_point=b_points)
    return np.asarray(product)[..., None]


def _finish(sums: Array, activation: str | None, dtype: DType) -> Array:
    with num_threads(1):
        return np.asarray(activate(activation, sums)).astype(dtype, copy=False)


def _stand_in(x: Any) -> Any:
    if not is_lazy(x):
        return x
    if math.isnan(x.size):
        raise ValueError("matmul: a Dask array's shape is unknown. Call its compute_chunk_sizes()")
    return np.broadcast_to(np.zeros((), x.dtype), x.shape)


def _last(labels: list[Any], count: int) -> list[Any]:
    return labels[len(labels) - count :]


def _kept(x: Any) -> Any:
    """A copy for later, when a tensor's memory may have moved. Older Dasks make none."""
    return as_array(x).copy("K") if is_tensor(x) else x
