"""Resizing along one axis: the nearest entry, or a weighted sum of a few."""

from functools import partial
from typing import Any

import numpy as np

from matmill.compiler.buffers import BufferGraph, Tensor
from matmill.compiler.ops import elementwise, gathering, repeating, stores
from matmill.compiler.ops.views import broadcast, indexed
from matmill.compiler.orders import strides_like
from matmill.formats.elements import BFLOAT16, DTYPES, arithmetic, element_of
from matmill.ir.graph import Unsupported
from matmill.ir.operators import Interpolate
from matmill.ir.promotion import INDEX
from matmill.layout.sizes import same, same_shapes

#: By these, all of PyTorch's formulas agree at every length.
_EXACT_FACTORS = (1, 2, 4, 8)
#: The entries that a result is made of, counted from the one before it.
_TAPS = {"linear": (0, 1), "cubic": (-1, 0, 1, 2)}
#: Keys' cubic with a = -0.75, highest power first: within a distance of 1, and beyond.
_NEAR, _FAR = (1.25, -2.25, 0.0, 1.0), (-0.75, 3.75, -6.0, 3.0)
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
#: For these types they also agree on a given size, which they divide in float32.
_BY_FLOAT32 = _FLOAT32, np.dtype(np.float16), BFLOAT16
#: The longest table of sources. A program holds it in its own bytes.
_MOST_SOURCES = 1 << 20


def nearest(graph: BufferGraph, x: Tensor, count: int, axis: int, factor: float | None) -> Tensor:
    length = x.shape[axis]
    times = next((n for n in _EXACT_FACTORS if count == n * length and factor in (None, n)), None)
    if times:
        return x if times == 1 else repeating.repeat(graph, x, times, axis)
    if factor is None and x.dtype in _BY_FLOAT32 and length:
        step = partial(elementwise.step, graph)
        places = step(
            "multiply",
            _FLOAT32,
            elementwise.iota(graph, count),
            step("divide", _FLOAT32, length, count),
        )
        sources = step("minimum", INDEX, elementwise.cast(graph, places, INDEX), length - 1)
        return gathering.take(graph, x, sources, axis)
    return gathering.take(
        graph, x, graph.literal(_nearest_sources(int(length), int(count), factor)), axis
    )


def _nearest_sources(length: int, count: int, factor: float | None) -> Any:
    """PyTorch's kernels have several formulas. It takes over where those disagree."""
    if count > _MOST_SOURCES:
        raise Unsupported
    found = []
    real: Any
    for real in (np.float32, np.float64):
        step = real(1 / factor) if factor else real(length) / real(count)
        found.append(np.minimum(np.arange(count, dtype=real) * step, length - 1).astype(INDEX))
    if count in (length, 2 * length):
        found.append(np.arange(count) * length // count)
    if not all(np.array_equal(found[0], other) for other in found):
        raise Unsupported
    return found[0]


def interpolate(graph: BufferGraph, x: Tensor, count: int, **attributes: Any) -> Tensor:
    axis, factor, method, aligns_corners = Interpolate(**attributes)
    length, working = x.shape[axis], DTYPES[arithmetic(element_of(x.dtype))]
    if same(count, length):  # PyTorch then copies the axis, at least if the method is linear.
        if method == "cubic" and factor not in (None, 1) and not aligns_corners:
            raise Unsupported
        return x

    def step(function: str, *operands: Any) -> Tensor:
        return elementwise.step(graph, function, working, *operands)

    places = indexed(elementwise.iota(graph, count), (..., None))
    if aligns_corners:
        sources = step("multiply", places, step("divide", length - 1, max(count - 1, 1)))
    else:
        scale = 1 / factor if factor else step("divide", length, count)
        sources = step("subtract", step("multiply", step("add", places, 0.5), scale), 0.5)
        sources = step("maximum", sources, 0) if method == "linear" else sources
    taps = step("add", step("floor", sources), graph.literal(np.array(_TAPS[method], working)))
    distances = step("absolute", step("subtract", sources, taps))

    def cubic(terms: tuple[float, ...]) -> Any:
        total: Any = terms[0]
        for term in terms[1:]:
            total = step("add", step("multiply", total, distances), term)
        return total

    if method == "linear":
        weights = step("subtract", 1, distances)
    else:
        is_near = elementwise.ufunc(graph, np.less, distances, 1)
        weights = step("where", is_near, cubic(_NEAR), cubic(_FAR))
    inside = elementwise.clip(graph, elementwise.cast(graph, taps, INDEX), 0, length - 1, INDEX)
    return blend(graph, x, inside, elementwise.cast(graph, weights, _FLOAT64), axis)


def blend(graph: BufferGraph, x: Tensor, indices: Tensor, weights: Tensor, axis: int) -> Tensor:
    """The indices and their weights are (results, taps)."""
    if not (same_shapes(indices.shape, weights.shape) and indices.shape[1]):
        raise ValueError(f"indices of shape {indices.shape} have weights of {weights.shape}")
    weights = stores.dense(graph, weights)
    x = x if x.dtype.isnative else stores.copy(graph, x, dtype=x.dtype.newbyteorder("="))
    bounds = gathering.Bounds.of(axis, x.shape[axis])
    indices = gathering.checked(graph, indices, bounds)
    table, *_ = gathering.Lookup.along(x, axis, indexed(indices, (..., 0)), bounds)
    shape, spread = table.shape[:-1], (slice(None), *[None] * (x.ndim - 1 - axis))
    taps = (broadcast(indexed(y, spread), (*shape, y.shape[-1])) for y in (indices, weights))
    strides = strides_like(shape, x.strides, x.dtype.itemsize)
    return graph.add("blend", (table, *taps), shape, x.dtype, strides)
