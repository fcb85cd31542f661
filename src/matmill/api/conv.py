"""`conv`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from matmill.api.activations import activate
from matmill.api.permute import copy
from matmill.arguments import as_array, deferrable
from matmill.cpu.abi.job import FIRST_SLOT
from matmill.cpu.runtime.threads import get_num_threads
from matmill.cpu.schedule.problem import Gather, Problem
from matmill.formats.elements import Array, DType, is_number
from matmill.frontends.numpy.fuse import fuse
from matmill.graph.products import Frame, check_activation, result_dtype
from matmill.layout.axes import Axis, merge_axes
from matmill.layout.overlap import stand_in
from matmill.lower.geometry import bands, extents
from matmill.lower.product import Argument, Lowering
from matmill.ops.launch import Launch, prepared_calls
from matmill.weights.packed_conv import PackedConv, pack_conv

_BAND, _WEIGHTS, _OUT, _BIAS = range(FIRST_SLOT, FIRST_SLOT + 4)
#: A depthwise convolution with more taps is taken as products.
_MOST_TAPS = 128


@deferrable
def conv(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    activation: str | None = None,
    channels_last: bool = False,
) -> Any:
    """PyTorch's `conv1d` or `conv2d`, by the weight's rank, and then an activation.

    Args:
        x: (batch, channels, *size), or (batch, *size, channels) if `channels_last`. The result
            has the same order. The batch may be left out.
        w: (out, channels / groups, *kernel), or what `pack_conv` returns, which knows its groups.
        bias: One value for each output channel.
        stride, padding, dilation: A number, or one for each axis. Padding is with zeros, and may
            also be "same" or "valid".
        activation: As for `matmul`.
    """
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return Convolution(
        x, w, bias, activation=activation, channels_last=channels_last, **options
    ).run()


class Convolution:
    """A checked call. Inside, every array is (images, height, width, channels)."""

    def __init__(
        self,
        x: Any,
        w: Any,
        bias: Any = None,
        *,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        activation: str | None = None,
        channels_last: bool = False,
    ) -> None:
        x, self.bias = as_array(x), None if bias is None else as_array(bias)
        plain = None if isinstance(w, PackedConv) else as_array(w)
        self.w: PackedConv = w if plain is None else pack_conv(plain, groups=groups)
        outputs, depth, *kernel = self.w.shape
        if groups not in (1, self.w.groups):
            raise ValueError(f"conv: groups is {groups}, but w was packed with {self.w.groups}")
        if x.ndim - len(kernel) not in (1, 2):
            raise ValueError(
                f"conv: x has shape {x.shape}, which does not suit a w of {self.w.shape}"
            )
        if not is_number(x.dtype):
            raise TypeError(f"conv: x is of {x.dtype}, but must be of real numbers")
        self._rank, self._last, self._batched = (
            len(kernel),
            channels_last,
            x.ndim == len(kernel) + 2,
        )
        self.x, self.activation = self._inside(x), activation
        if self.x.shape[-1] != depth * self.w.groups:
            raise ValueError(
                f"conv: x has {self.x.shape[-1]} channels, but w is for {depth * self.w.groups}"
            )
        if self.bias is not None and self.bias.shape != (outputs,):
            raise ValueError(f"conv: bias has shape {self.bias.shape}, but must have {(outputs,)}")
        lengths = self.x.shape[1 : 1 + len(kernel)]
        self.height, self.width = extents(lengths, tuple(kernel), stride, padding, dilation)
        (down, self.height), (across, self.width) = self.height.thinned(), self.width.thinned()
        self.x = self.x[:, ::down, ::across]
        dtype = self._result_dtype(plain)
        size = (self.height.outputs, self.width.outputs)[: len(kernel)]
        shape = (*size, outputs) if channels_last else (outputs, *size)
        self.result = np.empty((len(x), *shape) if self._batched else shape, dtype)
        taps = self.height.taps * self.width.taps
        self.depthwise = depth == 1 and outputs == self.w.groups > 1 and taps <= _MOST_TAPS

    def run(self) -> Array:
        for band, out in self._bands():
            if not self.depthwise:
                self._multiply(band, out)
            elif self._last:
                _weighted_sum(*self._depthwise_arguments(band), out=out)
            else:
                copy(out, _weighted_sum(*self._depthwise_arguments(band)))
        return self.result

    def steps(self) -> list[Problem | str]:
        """For the first band."""
        for band, out in self._bands():
            copied = [f"bands of {band.shape} are padded, with the channels last"] * self._copies
            if self.depthwise:
                return [*copied, *_weighted_sum.steps(*self._depthwise_arguments(band))]
            return [*copied, self._problem(band, out)]
        return ["nothing to compute"]

    def _result_dtype(self, plain: Array | None) -> DType:
        check_activation("conv", self.activation)
        w, bias = self.w.matrix if plain is None else plain, self.bias
        types = self.x.dtype, w.dtype, () if bias is None else (bias.dtype,)
        key = ("conv", *types, plain is None, self.w.format, self.activation)
        dtype: DType | None = prepared_calls.get(key)
        if dtype is None:
            dtype = result_dtype(self.x, w, None, bias, self.activation, zero_points=False)
            prepared_calls.remember(key, dtype)
        return dtype

    def _inside(self, array: Array) -> Array:
        array = array if self._batched else array[None]
        array = array if self._last else array.transpose(0, *range(2, array.ndim), 1)
        return array if self._rank == 2 else array[:, :, None]

    @property
    def _copies(self) -> bool:
        """Copying a band once costs less than padding or transposing every patch."""
        height, width = self.height, self.width
        pointwise = height.taps == width.taps == 1 and self.x.itemsize in self.x.strides[1:3]
        dense = self.x.strides[-1] == self.x.itemsize or (pointwise and not self.depthwise)
        return not dense or any((height.before, height.after, width.before, width.after))

    def _bands(self) -> Iterator[tuple[Array, Array]]:
        """Each band of padded input, with its part of the result."""
        x, out, copies = self.x, self._inside(self.result), self._copies
        if not (copies or self.depthwise):
            yield from [(x, out)] if len(x) else []
            return
        columns, buffer = self.width.needed(self.width.outputs), None
        inner, taken = self.width.overlap(0, columns)
        row_bytes = columns * x.shape[-1] * x.itemsize
        for images, rows, count, within, source in bands(len(x), self.height, row_bytes):
            if not copies:
                yield x[images, source], out[images, rows]
                continue
            if buffer is None:  # The first band is the largest.
                buffer = np.empty((images.stop, count, columns, x.shape[-1]), x.dtype)
                if inner != slice(0, columns):
                    buffer[:, :, : inner.start] = buffer[:, :, inner.stop :] = 0
            band = buffer[: images.stop - images.start, :count]
            if within != slice(0, count):
                band[:, : within.start] = band[:, within.stop :] = 0
            copy(band[:, within, inner], x[images, source, taken])
            yield band, out[images, rows]

    def _multiply(self, band: Array, out: Array) -> None:
        matrix, extras = self.w.matrix, () if self.bias is None else (self.bias,)
        layouts = [(x.shape, x.strides, x.dtype) for x in (band, out, *extras)]
        key = (matrix._key, self.height, self.width, self.activation, *layouts, get_num_threads())
        launch = prepared_calls.get(key) or prepared_calls.remember(
            key, Launch(self._problem(band, out), 3 + len(extras))
        )
        launch(band, matrix._bytes, out, *extras)

    def _problem(self, band: Array, out: Array) -> Problem:
        """(images, groups, pixels, taps x channels) @ (groups, taps x channels, outputs)"""
        groups, depth, outputs = self.w.matrix.shape
        images, rows, columns, _ = out.shape
        image, down, across, channel = band.strides
        height, width, channels = self.height, self.width, self.w.shape[1]

        def merged(*axes: tuple[int, int]) -> list[tuple[int, int]]:
            runs = merge_axes(Axis(length, (stride,)) for length, stride in axes)
            return [(length, stride) for length, (stride,) in runs] or [(1, 0)]

        *taps, (run, k_stride) = merged(
            (height.taps, down * height.dilation),
            (width.taps, across * width.dilation),
            (channels, channel),
        )
        *lines, (line_run, line_stride) = merged(
            (rows, down * height.stride), (columns, across * width.stride)
        )
        gather = Gather(run, tuple(taps), *((line_run, lines[0][1]) if lines else ()))
        shape = (images, groups, rows * columns)
        patches = stand_in(
            (*shape, depth), (image, channels * channel, line_stride, k_stride), band.dtype
        )

        lowering, extras = Lowering(Frame((*shape, outputs))), {}
        if self.bias is not None:
            (step,) = self.bias.strides
            extras["bias"] = Argument(
                stand_in((groups, 1, outputs), (outputs * step, 0, step), self.bias.dtype), _BIAS
            )
        factors = (
            Argument(patches, _BAND, gather if taps or lines else None),
            Argument(self.w.matrix, _WEIGHTS),
        )
        value = lowering.matmul(*factors, out.dtype, self.activation, extras)
        pixel = out.strides[2 if columns > 1 else 1]
        strides = (out.strides[0], outputs * out.strides[3], pixel, out.strides[3])
        return lowering.problem([value], [lowering.frame.strided(out.dtype, strides, _OUT)])

    def _depthwise_arguments(self, band: Array) -> tuple[Any, ...]:
        """With one channel to a group there is no product: lanes run across the channels."""
        rows, columns = (
            [
                slice(start, length - extent.reach + start + 1, extent.stride)
                for start in range(0, extent.reach, extent.dilation)
            ]
            for extent, length in zip((self.height, self.width), band.shape[1:3], strict=True)
        )
        shifted = [band[:, row, column] for row in rows for column in columns]
        return self.activation, self.result.dtype, self.bias, *shifted, *self.w._taps


@fuse
def _weighted_sum(activation: str | None, dtype: DType, bias: Any, *arrays: Any) -> Any:
    count = len(arrays) // 2
    first, *rest = (
        x.astype(np.promote_types(x.dtype, dtype)) * w
        for x, w in zip(arrays[:count], arrays[count:], strict=True)
    )
    total = sum(rest, first if bias is None else first + bias)
    return activate(activation, total).astype(dtype)
