"""The layers of image and sound models beside PyTorch: transposed convolution, resizing, norms."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional as F

import matmill as mm
from benchmarks.harness import OURS, race
from benchmarks.tables import head, line, print_title

ROUNDS = 5
#: The channels in and out, the taps, the stride, the padding, and the input's lengths.
TRANSPOSED = [
    (256, 128, 2, 2, 0, (32, 32)),
    (128, 64, 4, 2, 1, (64, 64)),
    (128, 64, 3, 2, 1, (64, 64)),
    (512, 256, 4, 2, 1, (8, 8)),
    (64, 3, 4, 2, 1, (128, 128)),
    (256, 128, 16, 8, 4, (300,)),
]
#: Each on (1, 64, 128, 128).
OTHERS = {
    "bilinear, by 2": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "bicubic, to 200 x 200": lambda x: F.interpolate(x, (200, 200), mode="bicubic"),
    "nearest, by 2": lambda x: F.interpolate(x, scale_factor=2),
    "padding by reflection": lambda x: F.pad(x, (3, 3, 3, 3), "reflect"),
    "group norm": nn.GroupNorm(32, 64),
    "instance norm": nn.InstanceNorm2d(64, affine=True),
}


def timed(layer: Callable, x: torch.Tensor, **others: Callable) -> dict[str, float]:
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="matmill", fullgraph=True)
    torch.testing.assert_close(compiled(x), layer(x), atol=1e-4, rtol=1e-4)
    assert not mm.torch.explain(compiled, x).in_pytorch
    return race({OURS: lambda: compiled(x), "PyTorch": lambda: layer(x), **others}, ROUNDS, others)


def transposed_line(
    inputs: int, outputs: int, taps: int, stride: int, padding: int, lengths: tuple
) -> str:
    """The direct one is its mirror image, with the same multiply-adds."""
    rank = len(lengths)
    layer = getattr(nn, f"ConvTranspose{rank}d")(inputs, outputs, taps, stride, padding)
    mirror = getattr(nn, f"Conv{rank}d")(outputs, inputs, taps, stride, padding)
    x, direct = torch.randn(1, inputs, *lengths), torch.compile(mirror, backend="matmill")
    y = layer(x)
    times = timed(layer, x, direct=lambda: direct(y))
    size = " x ".join(map(str, lengths))
    name = f"transposed, {inputs} to {outputs}, {taps} taps by {stride}, {size}"
    return row(name, times)


def row(name: str, times: dict[str, float]) -> str:
    ratios = (f"{times[x] / times[OURS]:.2f}" if x in times else "" for x in ("PyTorch", "direct"))
    return line(name, f"{times[OURS] * 1e3:.2f}", *ratios)


def main() -> None:
    torch.set_num_threads(mm.get_num_threads())
    print_title("layers")
    print(head("layer", "compiled, ms:", "over PyTorch:", "over the direct one:"))
    with torch.no_grad():
        for sizes in TRANSPOSED:
            print(transposed_line(*sizes), flush=True)
        for name, layer in OTHERS.items():
            print(row(name, timed(layer, torch.randn(1, 64, 128, 128))), flush=True)


if __name__ == "__main__":
    main()
