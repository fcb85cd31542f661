"""A convolution as nodes: bands of the input are padded, and their patches multiplied in place."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from matmill.cpu.schedule.transfer import choose_panels
from matmill.formats.elements import DTYPES, arithmetic, element_of, is_number
from matmill.formats.header import Header
from matmill.graph import elementwise, stores
from matmill.graph.nodes import Graph, Tensor
from matmill.graph.product_types import result_dtype
from matmill.graph.products import Frame, ProductOptions, product
from matmill.graph.views import broadcast, indexed, transposed
from matmill.layout.axes import Axis, Gather, Shape, merge_axes
from matmill.lower.geometry import bands, check_weight, extents
from matmill.targets import selection

#: A depthwise convolution with more taps is taken as products.
_MOST_TAPS = 128
_ALL = slice(None)
_FLOAT32 = np.dtype(np.float32)


def convolve(
    graph: Graph,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    packed_shape: Shape | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    activation: str | None,
    channels_last: bool,
) -> Tensor:
    """`matmill.conv`. A packed `w` is the matrix of a `PackedConv` of `packed_shape`."""
    if packed_shape is None:
        check_weight(w.shape, groups)
        if not is_number(w.dtype):
            raise TypeError(f"conv: w is of {w.dtype}, but must be of real numbers")
    elif groups not in (1, w.shape[0]):
        raise ValueError(f"conv: groups is {groups}, but w was packed with {w.shape[0]}")
    shape, groups = (w.shape, groups) if packed_shape is None else (packed_shape, w.shape[0])
    call = _Convolution(graph, x, shape, groups, (stride, padding, dilation), channels_last)
    if bias is not None and bias.shape != shape[:1]:
        raise ValueError(f"conv: bias has shape {bias.shape}, but must have {shape[:1]}")
    result = graph.add(
        "empty", (), call.result_shape, result_dtype(x, w, None, bias, activation, False)
    )

    weights = call.taps(w) if call.depthwise else w if w.header else call.packed(w)
    compute = call.weighted_sum if call.depthwise else call.multiply
    for band, out in call.bands(result):
        compute(band, weights, bias, activation, out)
    return result


class _Convolution:
    """Inside, every array is (images, height, width, channels)."""

    def __init__(
        self,
        graph: Graph,
        x: Tensor,
        shape: Shape,
        groups: int,
        steps: tuple[Any, Any, Any],
        channels_last: bool,
    ) -> None:
        outputs, self.channels, *kernel = shape
        if x.ndim - len(kernel) not in (1, 2):
            raise ValueError(f"conv: x has shape {x.shape}, which does not suit a w of {shape}")
        if not is_number(x.dtype):
            raise TypeError(f"conv: x is of {x.dtype}, but must be of real numbers")
        self.graph, self.groups, self.rank, self.channels_last = (
            graph,
            groups,
            len(kernel),
            channels_last,
        )
        batch, x = x.shape[: x.ndim - self.rank - 1], self._inside(x)
        if x.shape[-1] != self.channels * groups:
            raise ValueError(
                f"conv: x has {x.shape[-1]} channels, but w is for {self.channels * groups}"
            )
        height, width = extents(x.shape[1 : 1 + self.rank], tuple(kernel), *steps)
        (down, self.height), (across, self.width) = height.thinned(), width.thinned()
        self.x = indexed(x, (_ALL, slice(None, None, down), slice(None, None, across)))
        size = (height.outputs, width.outputs)[: self.rank]
        self.result_shape = (*batch, *size, outputs) if channels_last else (*batch, outputs, *size)
        self.depthwise = (
            self.channels == 1 and outputs == groups > 1 and math.prod(kernel) <= _MOST_TAPS
        )

    def packed(self, w: Tensor) -> Tensor:
        """As `pack_conv` would have it."""
        lines, depth = w.shape[0] // self.groups, math.prod(w.shape[1:])
        rows = stores.reshape(
            self.graph, transposed(w, (0, *range(2, w.ndim), 1)), (self.groups, lines, depth)
        )
        matrices = transposed(rows, (0, 2, 1))
        panels = choose_panels(element_of(w.dtype), lines, depth, selection.current())
        header = Header(matrices.shape, panels, None, "rhs", "exact")
        memory = self.graph.add(
            "pack", (matrices,), (header.nbytes,), np.dtype(np.uint8), detail=header
        )
        return Tensor(memory.node, header.shape, (), header.dtype, 0, False, header)

    def taps(self, w: Tensor) -> Tensor:
        """A depthwise weight as (taps, channels)."""
        graph, header = self.graph, w.header
        if header is None:
            values = transposed(stores.reshape(graph, w, (self.groups, -1)), (1, 0))
        else:  # A panel of one line is that line.
            groups, taps, _ = header.shape
            element = header.layout.element
            strides = (element.size * (taps > 1), header.layout.matrix_bytes(1, taps))
            values = Tensor(w.node, (taps, groups), strides, DTYPES[element], header.data_offset)
        result = stores.copy(graph, values, dtype=DTYPES[arithmetic(element_of(w.dtype))])
        if header and header.format == "int8":
            scales = Tensor(
                w.node, (self.groups,), (_FLOAT32.itemsize,), _FLOAT32, header.scales_offset
            )
            result = elementwise.ufunc(graph, np.multiply, result, scales)
        return result

    def bands(self, result: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each band of padded input, with its part of the result."""
        x, out, copies = self.x, self._inside(result), self._copies()
        if not (copies or self.depthwise):
            yield x, out
            return
        columns, buffer = self.width.needed(self.width.outputs), None
        inner, taken = self.width.overlap(0, columns)
        row_bytes = columns * x.shape[-1] * x.dtype.itemsize
        for images, rows, count, within, source in bands(x.shape[0], self.height, row_bytes):
            if not copies:
                yield indexed(x, (images, source)), indexed(out, (images, rows))
                continue
            if buffer is None:  # The first band is the largest.
                buffer = self.graph.add(
                    "empty", (), (images.stop, count, columns, x.shape[-1]), x.dtype
                )
                self._clear_around(buffer, 2, inner)
            band = indexed(buffer, (slice(images.stop - images.start), slice(count)))
            self._clear_around(band, 1, within)
            stores.store(
                self.graph,
                indexed(band, (_ALL, within, inner)),
                indexed(x, (images, source, taken)),
            )
            yield band, indexed(out, (images, rows))

    def multiply(
        self, band: Tensor, matrix: Tensor, bias: Tensor | None, activation: str | None, out: Tensor
    ) -> None:
        """(images, groups, pixels, taps x channels) @ (groups, taps x channels, outputs)"""
        groups, depth, outputs = matrix.shape
        images, rows, columns, _ = out.shape
        image, down, across, channel = band.strides
        height, width = self.height, self.width
        *taps, (run, k_stride) = _merged(
            (height.taps, down * height.dilation),
            (width.taps, across * width.dilation),
            (self.channels, channel),
        )
        *lines, (line_run, line_stride) = _merged(
            (rows, down * height.stride), (columns, across * width.stride)
        )
        gather = Gather(run, tuple(taps), *((line_run, lines[0][1]) if lines else ()))
        shape = (images, groups, rows * columns)
        inputs = [
            band.view((*shape, depth), (image, self.channels * channel, line_stride, k_stride)),
            matrix,
        ]
        if bias is not None:
            inputs.append(
                bias.view((groups, 1, outputs), (outputs * bias.strides[0], 0, bias.strides[0]))
            )

        extras, gathers = (
            () if bias is None else ("bias",),
            (gather if taps or lines else None, None),
        )
        options = ProductOptions(Frame((*shape, outputs)), activation, extras, gathers)
        sums = product(self.graph, tuple(inputs), out.dtype, options)
        pixel = out.strides[2 if columns > 1 else 1]
        strides = (out.strides[0], outputs * out.strides[3], pixel, out.strides[3])
        stores.store(self.graph, out.view(sums.shape, strides), sums)

    def weighted_sum(
        self, band: Tensor, taps: Tensor, bias: Tensor | None, activation: str | None, out: Tensor
    ) -> None:
        """With one channel to a group there is no product: lanes run across the channels."""
        graph, height, width = self.graph, self.height, self.width
        image, down, across, channel = band.strides
        strides = (image, down * height.stride, across * width.stride, channel)

        def apply(operation: str, *operands: Tensor) -> Tensor:
            return elementwise.apply(
                graph, operation, elementwise.typing(operation, out.dtype, out.dtype), operands
            )

        total = bias
        for tap, (row, column) in enumerate(np.ndindex(height.taps, width.taps)):
            shifted = band.view(
                out.shape, strides, row * height.dilation * down + column * width.dilation * across
            )
            term = apply(
                "multiply",
                shifted,
                taps.view(taps.shape[1:], taps.strides[1:], tap * taps.strides[0]),
            )
            total = term if total is None else apply("add", term, total)
        assert total is not None
        stores.store(graph, out, apply(activation, total) if activation else total)

    def _inside(self, array: Tensor) -> Tensor:
        array = array if array.ndim == self.rank + 2 else indexed(array, (None,))
        array = array if self.channels_last else transposed(array, (0, *range(2, array.ndim), 1))
        return array if self.rank == 2 else indexed(array, (_ALL, _ALL, None))

    def _copies(self) -> bool:
        """Copying a band once costs less than padding or transposing every patch."""
        height, width, size, strides = (
            self.height,
            self.width,
            self.x.dtype.itemsize,
            self.x.strides,
        )
        pointwise = height.taps == width.taps == 1 and size in strides[1:3]
        innermost = next((stride for stride in reversed(strides) if stride), size)
        dense = innermost == size or (pointwise and not self.depthwise)
        return not dense or any((height.before, height.after, width.before, width.after))

    def _clear_around(self, band: Tensor, axis: int, kept: slice) -> None:
        zero = self.graph.literal(np.zeros((), band.dtype))
        for start, stop in ((0, kept.start), (kept.stop, band.shape[axis])):
            border = stores.narrowed(band, axis, start, stop - start)
            stores.store(self.graph, border, broadcast(zero, border.shape))


def _merged(*axes: tuple[int, int]) -> list[tuple[int, int]]:
    runs = merge_axes(Axis(length, (stride,)) for length, stride in axes)
    return [(length, stride) for length, (stride,) in runs] or [(1, 0)]
