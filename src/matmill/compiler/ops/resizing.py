"""Resizing an axis, as a look-up of its nearest items."""

from typing import Any

import numpy as np

from matmill.compiler.buffers import BufferGraph, Tensor
from matmill.compiler.ops import elementwise, indexing
from matmill.ir.graph import Unsupported
from matmill.ir.promotion import INDEX
from matmill.layout.sizes import Dim

#: By these, all of PyTorch's formulas agree at every length.
_EXACT_FACTORS = (1, 2, 4, 8)


def nearest(graph: BufferGraph, x: Tensor, count: int, axis: int, factor: float | None) -> Tensor:
    length = x.shape[axis]
    times = next((n for n in _EXACT_FACTORS if count == n * length and factor in (None, n)), None)
    if times and type(length) is Dim:
        places = elementwise.iota(graph, count)
        sources = elementwise.step(graph, "right_shift", INDEX, places, times.bit_length() - 1)
    else:
        sources = graph.literal(_nearest_sources(int(length), int(count), factor))
    return indexing.take(graph, x, sources, axis)


def _nearest_sources(length: int, count: int, factor: float | None) -> Any:
    """PyTorch's kernels have several formulas. It takes over where those disagree."""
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
