"""The suites conv, conv-direct and geometries."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from onnx.helper import make_node

import matmill as mm
from benchmarks import peers
from benchmarks.floats import random
from benchmarks.harness import OURS, Case, Contestant
from matmill.jit.types import f32
from matmill.targets.target import MULTIPLY_ADD

#: Of the largest result. Winograd's method needs a quarter of this.
_TOLERANCE = 2e-5
#: The multiply-adds of a random geometry lie between these.
_LEAST_WORK, _MOST_WORK = 1e5, 1e9
_MOST_VALUES = 1 << 23


class Layer(NamedTuple):
    """x has its channels first here, whichever order it is given in."""

    x: tuple[int, ...]
    outputs: int
    taps: int
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    channels_last: bool = False

    @property
    def rank(self) -> int:
        return len(self.x) - 2

    @property
    def w(self) -> tuple[int, ...]:
        return self.outputs, self.x[1] // self.groups, *[self.taps] * self.rank

    @property
    def padding(self) -> int:
        return self.taps // 2 * self.dilation

    @property
    def options(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups")}

    def __str__(self) -> str:
        steps = [f", {k} {v}" for k, v in self.options.items() if v > 1 and k != "padding"]
        return f"{self.x} by {self.w}{''.join(steps)}" + ", channels last" * self.channels_last


def _resnet_18(images: int) -> Iterator[Layer]:
    yield Layer((images, 3, 224, 224), 64, 7, 2)
    yield Layer((images, 64, 56, 56), 64, 3)
    for channels, size in ((64, 56), (128, 28), (256, 14)):
        yield from (Layer((images, channels, size, size), 2 * channels, k, 2) for k in (3, 1))
        yield Layer((images, 2 * channels, size // 2, size // 2), 2 * channels, 3)


def _depthwise(channels: int, size: int, taps: int, stride: int = 1) -> Layer:
    return Layer((1, channels, size, size), channels, taps, stride, groups=channels)


#: These run in both orders. The depthwise ones are MobileNetV2's and ConvNeXt's.
_IN_BOTH_ORDERS = [
    *_resnet_18(1),
    *(_depthwise(*x) for x in ((32, 112, 3), (144, 56, 3, 2), (384, 14, 3))),
    *(_depthwise(*x) for x in ((96, 56, 7), (384, 14, 7))),
    Layer((1, 256, 33, 33), 256, 3, dilation=6),
    Layer((1, 128, 8000), 128, 3, dilation=2048),
]
_WHISPER = [Layer((1, 80, 3000), 384, 3), Layer((1, 384, 3000), 384, 3, 2)]
LAYERS = [
    *_IN_BOTH_ORDERS,
    *_resnet_18(8),
    *_WHISPER,
    *(layer._replace(channels_last=True) for layer in _IN_BOTH_ORDERS),
]


def conv(threads: int, algorithm: str = "auto") -> Iterator[Case]:
    for layer in LAYERS:
        arrays = _arrays(layer)
        packed = mm.pack_conv(arrays[1], groups=layer.groups, algorithm=algorithm)
        others = {"oneDNN": _onednn(layer, *arrays), **_onnx_runtime(layer, *arrays, threads)}
        yield _case(layer, arrays, packed, others)


def conv_direct(threads: int) -> Iterator[Case]:
    return conv(threads, "direct")


def geometries(threads: int, count: int = 100, seed: int = 0) -> Iterator[Case]:
    rng = np.random.default_rng(seed)
    for layer in (random_layer(rng) for _ in range(count)):
        arrays = _arrays(layer)
        yield _case(layer, arrays, mm.pack_conv(arrays[1], groups=layer.groups), {})


def random_layer(rng: np.random.Generator) -> Layer:
    def up_to(most: int, least: int = 1) -> int:
        return round(math.exp(rng.uniform(math.log(least), math.log(most))))

    def one_of(*choices: int) -> int:
        return int(rng.choice(choices))

    while True:
        rank, groups = one_of(1, 1, 2, 2, 2, 3), one_of(1, 1, up_to(64), up_to(512))
        channels, outputs = (up_to(max(512 // groups, 2)) for _ in range(2))
        if groups > 1 and one_of(0, 1):
            channels, outputs = 1, one_of(1, 1, 2)
        longest = (50_000, 256, 32)[rank - 1]
        x = (one_of(1, 1, up_to(16)), groups * channels, *(up_to(longest, 4) for _ in range(rank)))
        taps, stride = one_of(1, 2, 3, 3, 5, 7, up_to(32 // rank)), one_of(1, 1, 2, up_to(5))
        dilation = one_of(1, 1, up_to(8), up_to(min(4096, max(x[2:]))))
        layer = Layer(x, groups * outputs, taps, stride, dilation, groups, bool(one_of(0, 0, 1)))
        results = x[0] * layer.outputs * math.prod(n // stride + 1 for n in x[2:])
        work = results * math.prod(layer.w[1:])
        if _LEAST_WORK < work < _MOST_WORK and max(results, math.prod(x)) < _MOST_VALUES:
            return layer


def _arrays(layer: Layer) -> tuple[np.ndarray, ...]:
    x = random(layer.x)
    return _in_channels_last(x) if layer.channels_last else x, random(layer.w), random(layer.w[:1])


def _in_channels_last(x: np.ndarray) -> np.ndarray:
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)


def _case(layer: Layer, arrays: tuple, packed: mm.PackedConv, others: dict) -> Case:
    (x, w, bias), last, options = arrays, layer.channels_last, layer.options
    function, tensors = getattr(torch, f"conv{layer.rank}d"), list(map(peers.tensor, arrays))
    expected = function(*(tensor.double() for tensor in tensors), **options).numpy()
    given = np.moveaxis(x, 1, -1) if last else x
    contestants = {
        OURS: lambda: mm.conv(given, packed, bias, channels_last=last, **options),
        "PyTorch": lambda: function(*tensors, **options),
        **others,
    }

    def read(result: np.ndarray) -> np.ndarray:
        """Only ours may have its channels last in shape as well as in memory."""
        is_ours = last and result.shape[1:] == (*expected.shape[2:], layer.outputs)
        is_ours &= result.flags.c_contiguous
        return np.moveaxis(result, -1, 1) if is_ours else result.reshape(expected.shape)

    work, nbytes = expected.size * w[0].size, x.nbytes + w.nbytes + 4 * expected.size
    dot = MULTIPLY_ADD[f32]
    return Case(str(layer), contestants, expected, _TOLERANCE, dot, work, nbytes, read=read)


def _onednn(layer: Layer, x: np.ndarray, w: np.ndarray, bias: np.ndarray) -> Contestant:
    """It has its channels last in every case, and takes one dimension as two."""
    x, w = (a[:, :, None] if layer.rank == 1 else a for a in (x, w))
    steps = [
        [value if layer.rank > 1 else neutral, value]
        for value, neutral in ((layer.padding, 0), (layer.stride, 1), (layer.dilation, 1))
    ]
    tx, tb, ops = peers.tensor(_in_channels_last(x)), peers.tensor(bias), torch.ops.mkldnn
    tw = ops._reorder_convolution_weight(peers.tensor(w), *steps, layer.groups, list(x.shape))
    run = ops._convolution_pointwise.default
    return lambda: run(tx, tw, tb, *steps, layer.groups, "none", [], "")


def _onnx_runtime(
    layer: Layer, x: np.ndarray, w: np.ndarray, bias: np.ndarray, threads: int
) -> dict[str, Contestant]:
    """It has its channels first in every case."""
    x, rank = np.ascontiguousarray(x), layer.rank
    steps = {"strides": [layer.stride] * rank, "dilations": [layer.dilation] * rank}
    pads = [layer.padding] * 2 * rank
    node = make_node("Conv", ["x", "w", "b"], ["y"], pads=pads, group=layer.groups, **steps)
    return peers.onnx_runtime(peers.graph([node], x, {"w": w, "b": bias}), x, threads)
