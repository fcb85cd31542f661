"""Transposed convolution as direct ones, which multiply no zeros.

With a stride of s, an output sees every s-th tap, from the one that its *phase* names. Phases with
equally many taps become further output channels of one convolution, and are then interleaved.
"""

import itertools
import math
from typing import Any, NamedTuple

from matmill.compiler.buffers import BufferGraph, Tensor
from matmill.compiler.ops import repeating, stores
from matmill.compiler.ops.convolution import convolve
from matmill.compiler.ops.views import indexed, transposed
from matmill.ir.operators import Conv, ConvTranspose
from matmill.layout.axes import Shape, ceil_div


class _Phases(NamedTuple):
    """Some neighbouring phases of one axis."""

    first: int
    phases: int
    taps: int


def convolve_transposed(
    graph: BufferGraph, x: Tensor, w: Tensor, bias: Tensor | None, **attributes: Any
) -> Tensor:
    strides, padding, dilations, extra, groups = ConvTranspose(**attributes)
    w = w._replace(shape=tuple(map(int, w.shape)))
    reaches = [(taps - 1) * gap + 1 for taps, gap in zip(w.shape[2:], dilations, strict=True)]
    axes = zip(x.shape[2:], strides, reaches, padding, extra, strict=True)
    lengths = [(n - 1) * stride + reach - 2 * cut + more for n, stride, reach, cut, more in axes]
    if any(length < 1 for length in lengths):
        raise ValueError(f"a transposed convolution would give lengths of {lengths}")
    if any(stride > 1 and gap > 1 for stride, gap in zip(strides, dilations, strict=True)):
        x, strides = _with_zeros_between(graph, x, strides), (1,) * len(strides)
    firsts = [cut // stride for cut, stride in zip(padding, strides, strict=True)]
    starts = [cut % stride for cut, stride in zip(padding, strides, strict=True)]
    counts = [ceil_div(a + n, s) for a, n, s in zip(starts, lengths, strides, strict=True)]

    batch, channels = x.shape[0], groups * w.shape[1]
    spans = [count * stride for count, stride in zip(counts, strides, strict=True)]
    whole = graph.add("empty", (), (batch, channels, *spans), x.dtype)
    for phases in itertools.product(*map(_phases_of, w.shape[2:], strides)):
        destination = _outputs_of(whole, phases, strides, counts)
        if not all(each.taps for each in phases):
            value = 0 if bias is None else indexed(bias, (..., *[None] * (2 * len(phases))))
            stores.store(
                graph, destination, stores.assigned(graph, value, destination.shape, x.dtype)
            )
            continue
        pads = tuple(
            ((each.taps - 1) * gap - first, first + count - n)
            for each, gap, first, count, n in zip(
                phases, dilations, firsts, counts, x.shape[2:], strict=True
            )
        )
        biases = bias and repeating.repeat(graph, bias, math.prod(y.phases for y in phases), 0)
        options = Conv(None, 1, pads, dilations, groups, dtype=x.dtype)._asdict()
        sums = convolve(
            graph, x, (_weight_of(graph, w, phases, strides, groups),), biases, **options
        )
        stores.store(graph, destination, stores.reshape(graph, sums, destination.shape))
    cuts = (slice(start, start + n) for start, n in zip(starts, lengths, strict=True))
    return indexed(whole, (..., *cuts))


def _phases_of(taps: int, stride: int) -> list[_Phases]:
    each, more = divmod(taps, stride)
    return [x for x in (_Phases(0, more, each + 1), _Phases(more, stride - more, each)) if x.phases]


def _outputs_of(
    whole: Tensor, phases: tuple[_Phases, ...], strides: Shape, counts: list[int]
) -> Tensor:
    """As (batch, channels, *phases, *pixels)."""
    steps = whole.strides[2:]
    shape = (*whole.shape[:2], *(x.phases for x in phases), *counts)
    pitches = [step * stride for step, stride in zip(steps, strides, strict=True)]
    offset = sum(x.first * step for x, step in zip(phases, steps, strict=True))
    return whole.view(shape, (*whole.strides[:2], *steps, *pitches), offset)


def _weight_of(
    graph: BufferGraph, w: Tensor, phases: tuple[_Phases, ...], strides: Shape, groups: int
) -> Tensor:
    """The weight of the direct convolution. Its taps run backwards."""
    inputs, (along_in, along_out, *steps) = w.shape[0] // groups, w.strides
    taps, axes = [x.taps for x in phases], list(zip(phases, strides, steps, strict=True))
    shape = (groups, w.shape[1], *(x.phases for x in phases), *taps, inputs)
    backwards = [-stride * step for _, stride, step in axes]
    last = sum((x.first + (x.taps - 1) * stride) * step for x, stride, step in axes)
    view = w.view(shape, (inputs * along_in, along_out, *steps, *backwards, along_in), last)
    taps_first = stores.reshape(graph, view, (-1, *taps, inputs))
    return transposed(taps_first, (0, len(taps) + 1, *range(1, len(taps) + 1)))


def _with_zeros_between(graph: BufferGraph, x: Tensor, strides: Shape) -> Tensor:
    lengths = [(n - 1) * stride + 1 for n, stride in zip(x.shape[2:], strides, strict=True)]
    result = stores.full(graph, (*x.shape[:2], *lengths), 0, x.dtype)
    stores.store(graph, indexed(result, (..., *(slice(None, None, s) for s in strides))), x)
    return result
