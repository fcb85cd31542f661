"""Transposed convolution, without multiplying any zeros.

With a stride of s, an output sees every s-th tap, from the one that its *phase* names. The sums are
made phase by phase, as (batch, channels, *phases, *pixels), and are then interleaved.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from matmill.compiler.buffers import BufferGraph, Tensor
from matmill.compiler.ops import elementwise, products, stores
from matmill.compiler.ops.convolution import FEWEST_LAST, convolve
from matmill.compiler.ops.views import broadcast, indexed, moved_to_the_end, transposed
from matmill.compiler.orders import channels_last_strides
from matmill.formats.elements import DTYPES, DType, arithmetic, element_of
from matmill.ir.operators import Conv, ConvTranspose
from matmill.layout.axes import Shape, ceil_div
from matmill.layout.sizes import typical

#: Adding up a few shifted products beats rearranging the weight, up to so many pixels for each
#: input channel. It also beats a convolution whose outputs would not fill its vectors.
_FEW_SHIFTS, _FEW_PIXELS, _FEW_OUTPUTS = 9, 12, 32
_ALL = slice(None)


class _Axis(NamedTuple):
    length: int
    taps: int
    stride: int
    dilation: int
    #: The outputs that are left out at the start, and those that are kept.
    cut: int
    outputs: int

    @property
    def first(self) -> int:
        """The first pixel of the sums that has an output."""
        return self.cut // self.stride

    @property
    def pixels(self) -> int:
        return ceil_div(self.cut + self.outputs, self.stride) - self.first

    def phases(self) -> list["_Phases"]:
        """Those with one more tap come first."""
        each, more = divmod(self.taps, self.stride)
        both = _Phases(0, more, each + 1), _Phases(more, self.stride - more, each)
        return [x for x in both if x.phases]


class _Phases(NamedTuple):
    """Some neighbouring phases of one axis, which have equally many taps."""

    first: int
    phases: int
    taps: int


def convolve_transposed(
    graph: BufferGraph, x: Tensor, w: Tensor, bias: Tensor | None, **attributes: Any
) -> Tensor:
    *steps, groups = ConvTranspose(**attributes)
    w, axes = w._replace(shape=tuple(map(int, w.shape))), []
    for length, taps, stride, cut, gap, more in zip(x.shape[2:], w.shape[2:], *steps, strict=True):
        outputs = (length - 1) * stride + (taps - 1) * gap + 1 - 2 * cut + more
        if outputs < 1:
            raise ValueError(f"a transposed convolution would give a length of {outputs}")
        axes.append(_Axis(length, taps, stride, gap, cut, outputs))
    if any(axis.stride > 1 and axis.dilation > 1 for axis in axes):
        x = _with_zeros_between(graph, x, [axis.stride for axis in axes])
        axes = [y._replace(length=n, stride=1) for y, n in zip(axes, x.shape[2:], strict=True)]
    shape = (x.shape[0], groups * w.shape[1], *(axis.outputs for axis in axes))
    shifts = math.prod(ceil_div(axis.taps, axis.stride) for axis in axes)
    is_small = typical(x.size) < _FEW_PIXELS * x.shape[1] * w.shape[0] // groups
    is_narrow = w.shape[1] * math.prod(axis.stride for axis in axes) < _FEW_OUTPUTS
    if 1 < shifts <= _FEW_SHIFTS and (is_small or is_narrow):
        sums = _by_products(graph, x, w, bias, axes, groups)
    else:
        # With the input channels innermost, the taps of each phase are quick to gather.
        w = moved_to_the_end(w, 0)
        w = stores.copy(graph, w) if shifts > 1 else w
        sums = _by_convolutions(graph, x, w, bias, axes, groups)
    return _interleaved(graph, sums, axes, shape, x.dtype)


def _by_convolutions(
    graph: BufferGraph, x: Tensor, w: Tensor, bias: Tensor | None, axes: list[_Axis], groups: int
) -> Tensor:
    """One for each kind of phase."""
    kinds = list(itertools.product(*(axis.phases() for axis in axes)))
    if len(kinds) == 1:
        return _by_convolution(graph, x, w, bias, axes, kinds[0], groups)
    lengths = *(axis.stride for axis in axes), *(axis.pixels for axis in axes)
    sums = graph.add("empty", (), (x.shape[0], groups * w.shape[0], *lengths), x.dtype)
    for phases in kinds:
        own = indexed(sums, (_ALL, _ALL, *(slice(y.first, y.first + y.phases) for y in phases)))
        stores.store(graph, own, _by_convolution(graph, x, w, bias, axes, phases, groups))
    return sums


def _by_convolution(
    graph: BufferGraph,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    axes: list[_Axis],
    phases: Any,
    groups: int,
) -> Tensor:
    """The phases become further output channels of a direct convolution. Its taps run backwards."""
    counts, taps = [y.phases for y in phases], [y.taps for y in phases]
    shape = (x.shape[0], groups * w.shape[0], *counts, *(axis.pixels for axis in axes))
    if not all(taps):
        return stores.assigned(graph, _per_channel(bias, len(shape)), shape, x.dtype)
    (along_out, *steps, along_in), inputs = w.strides, w.shape[-1] // groups
    backwards = [-axis.stride * step for axis, step in zip(axes, steps, strict=True)]
    last = sum(
        y.first * step - (y.taps - 1) * back
        for y, step, back in zip(phases, steps, backwards, strict=True)
    )
    strides = (inputs * along_in, along_out, *steps, *backwards, along_in)
    view = w.view((groups, w.shape[0], *counts, *taps, inputs), strides, last)
    # With its channels last, an output then lies beside those of the next phase.
    place = len(axes) + 1 if groups == 1 and graph.has_free_layouts else 1
    view = _moved(view, 1, place)
    weight = transposed(
        stores.reshape(graph, view, (-1, *taps, inputs)), (0, -1, *range(1, len(taps) + 1))
    )
    pads = tuple(
        ((count - 1) * axis.dilation - axis.first, axis.first + axis.pixels - axis.length)
        for axis, count in zip(axes, taps, strict=True)
    )
    options = Conv(None, 1, pads, tuple(axis.dilation for axis in axes), groups, dtype=x.dtype)
    lengths = [shape[0], *shape[2:]]
    lengths.insert(place, shape[1])
    if bias is not None:
        bias = broadcast(
            indexed(bias, (..., *[None] * (len(axes) + 1 - place))),
            tuple(lengths[1 : len(axes) + 2]),
        )
        bias = stores.reshape(graph, bias, [-1])
    sums = convolve(graph, x, (weight,), bias, **options._asdict())
    return _moved(stores.reshape(graph, sums, lengths), place, 1)


def _moved(x: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(destination, source)
    return transposed(x, tuple(order))


def _by_products(
    graph: BufferGraph, x: Tensor, w: Tensor, bias: Tensor | None, axes: list[_Axis], groups: int
) -> Tensor:
    """One product of all taps with all pixels reads the weight as it lies. Its parts are added."""
    working, batch = DTYPES[arithmetic(element_of(x.dtype))], x.shape[0]
    inputs, channels = w.shape[0] // groups, groups * w.shape[1]
    matrices = transposed(stores.reshape(graph, w, (groups, inputs, -1)), (0, 2, 1))
    pixels = stores.reshape(graph, x, (batch, groups, inputs, math.prod(x.shape[2:])))
    terms = products.matmul(graph, matrices, pixels, dtype=working)
    terms = stores.reshape(graph, terms, (batch, channels, *w.shape[2:], *x.shape[2:]))
    shifts = [ceil_div(axis.taps, axis.stride) for axis in axes]
    reaches = (y.length + (count - 1) * y.dilation for y, count in zip(axes, shifts, strict=True))
    spans = (max(y.first + y.pixels, reach) for y, reach in zip(axes, reaches, strict=True))
    shape = (batch, channels, *(axis.stride for axis in axes), *spans)
    sums = stores.full(graph, shape, _per_channel(bias, len(shape)), working)
    for shift in itertools.product(*map(range, shifts)):
        pairs = list(zip(axes, shift, strict=True))
        part = indexed(
            terms, (_ALL, _ALL, *(slice(n * y.stride, (n + 1) * y.stride) for y, n in pairs))
        )
        places = (slice(n * y.dilation, n * y.dilation + y.length) for y, n in pairs)
        total = indexed(sums, (*map(slice, part.shape[: -len(axes)]), *places))
        stores.store(graph, total, elementwise.step(graph, "add", working, total, part))
    return indexed(sums, (..., *(slice(y.first, y.first + y.pixels) for y in axes)))


def _per_channel(bias: Tensor | None, rank: int) -> Any:
    return 0 if bias is None else indexed(bias, (..., *[None] * (rank - 2)))


def _interleaved(
    graph: BufferGraph, sums: Tensor, axes: list[_Axis], shape: Shape, dtype: DType
) -> Tensor:
    is_last = graph.has_free_layouts and shape[1] >= FEWEST_LAST
    if is_last and len(axes) == 1 and (sums.dtype, sums.strides[1]) == (dtype, dtype.itemsize):
        samples = stores.reshape(
            graph, transposed(sums, (0, 1, 3, 2)), (*shape[:2], math.prod(sums.shape[2:]))
        )
        return stores.narrowed(samples, 2, axes[0].cut % axes[0].stride, axes[0].outputs)
    strides = channels_last_strides(shape, dtype.itemsize) if is_last else None
    result = graph.add("empty", (), shape, dtype, strides)
    steps = result.strides[2:]
    pitches = [axis.stride * step for axis, step in zip(axes, steps, strict=True)]
    for blocks in itertools.product(*map(_kept_blocks, axes)):
        phases, pixels, starts = zip(*blocks, strict=True)
        source = indexed(sums, (_ALL, _ALL, *phases, *pixels))
        offset = sum(start * step for start, step in zip(starts, steps, strict=True))
        destination = result.view(source.shape, (*result.strides[:2], *steps, *pitches), offset)
        stores.store(graph, destination, source)
    return result


def _kept_blocks(axis: _Axis) -> Iterator[tuple[slice, slice, int]]:
    """Some phases, some pixels, and their first output. The outer pixels lack some."""
    skipped = axis.cut % axis.stride
    whole, rest = divmod(skipped + axis.outputs, axis.stride)
    inner = min(int(skipped > 0), whole)
    blocks = (0, inner, skipped, axis.stride), (inner, whole, 0, axis.stride)
    for start, stop, low, high in (*blocks, (whole, whole + 1, 0 if whole else skipped, int(rest))):
        if low < high and start < stop:
            yield slice(low, high), slice(start, stop), start * axis.stride + low - skipped


def _with_zeros_between(graph: BufferGraph, x: Tensor, strides: list[int]) -> Tensor:
    lengths = [(n - 1) * stride + 1 for n, stride in zip(x.shape[2:], strides, strict=True)]
    result = stores.full(graph, (*x.shape[:2], *lengths), 0, x.dtype)
    stores.store(graph, indexed(result, (..., *(slice(None, None, s) for s in strides))), x)
    return result
