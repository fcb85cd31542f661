"""Classifiers of images in PyTorch, on timm's weights. timm itself would need torchvision."""

import itertools
from collections.abc import Iterator

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional as f


class Network(torch.nn.Module):
    """Its layers go by their names in the file, and their sizes follow from the weights'."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.file = load_file(hf_hub_download(name, "model.safetensors"))
        self.eval()

    def has(self, name: str) -> bool:
        return any(key.startswith(f"{name}.") for key in self.file)

    def blocks(self, stage: str) -> Iterator[str]:
        return itertools.takewhile(self.has, (f"{stage}.{n}" for n in itertools.count()))

    def weights(self, name: str) -> tuple[Tensor, Tensor | None]:
        return self.file[f"{name}.weight"], self.file.get(f"{name}.bias")

    def conv(self, x: Tensor, name: str, stride: int = 1) -> Tensor:
        weight, bias = self.weights(name)
        _, channels, taps, _ = weight.shape
        return f.conv2d(x, weight, bias, stride, taps // 2 * (taps % 2), 1, x.shape[1] // channels)

    def normed_conv(self, x: Tensor, name: str, norm: str, stride: int = 1) -> Tensor:
        statistics = (self.file[f"{norm}.running_{which}"] for which in ("mean", "var"))
        return f.batch_norm(self.conv(x, name, stride), *statistics, *self.weights(norm))


class ResNet(Network):
    def forward(self, x: Tensor) -> Tensor:
        x = f.max_pool2d(self.normed_conv(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
        for stage in (1, 2, 3, 4):
            for number, block in enumerate(self.blocks(f"layer{stage}")):
                x = self.block(x, block, 2 if stage > 1 and not number else 1)
        return f.linear(x.mean((2, 3)), *self.weights("fc"))

    def block(self, x: Tensor, name: str, stride: int) -> Tensor:
        y, strides = x, (1, stride, 1) if self.has(f"{name}.conv3") else (stride, 1)
        for n, step in enumerate(strides, start=1):
            y = self.normed_conv(
                y if n == 1 else y.relu(), f"{name}.conv{n}", f"{name}.bn{n}", step
            )
        if self.has(shortcut := f"{name}.downsample"):
            x = self.normed_conv(x, f"{shortcut}.0", f"{shortcut}.1", stride)
        return (y + x).relu()


class EfficientNet(Network):
    def forward(self, x: Tensor) -> Tensor:
        x = f.silu(self.normed_conv(x, "conv_stem", "bn1", 2))
        for stage, stride in enumerate((1, 2, 2, 2, 1, 2, 1)):
            first, *others = self.blocks(f"blocks.{stage}")
            x = self.block(x, first, stride)
            for block in others:
                x = self.block(x, block, 1) + x
        x = f.silu(self.normed_conv(x, "conv_head", "bn2"))
        return f.linear(x.mean((2, 3)), *self.weights("classifier"))

    def block(self, x: Tensor, name: str, stride: int) -> Tensor:
        expands, norms = self.has(f"{name}.conv_pwl"), (f"{name}.bn{n}" for n in (1, 2, 3))
        if expands:
            x = f.silu(self.normed_conv(x, f"{name}.conv_pw", next(norms)))
        x = f.silu(self.normed_conv(x, f"{name}.conv_dw", next(norms), stride))
        squeezed = f.silu(self.conv(x.mean((2, 3), keepdim=True), f"{name}.se.conv_reduce"))
        x = x * self.conv(squeezed, f"{name}.se.conv_expand").sigmoid()
        return self.normed_conv(
            x, f"{name}.conv_pwl" if expands else f"{name}.conv_pw", next(norms)
        )


class ConvNeXt(Network):
    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(self.conv(x, "stem.0", 4), "stem.1").permute(0, 3, 1, 2)
        for stage in self.blocks("stages"):
            if self.has(shrink := f"{stage}.downsample"):
                x = self.conv(self.norm(x, f"{shrink}.0").permute(0, 3, 1, 2), f"{shrink}.1", 2)
            for block in self.blocks(f"{stage}.blocks"):
                y = self.norm(self.conv(x, f"{block}.conv_dw"), f"{block}.norm")
                y = f.gelu(f.linear(y, *self.weights(f"{block}.mlp.fc1")))
                y = f.linear(y, *self.weights(f"{block}.mlp.fc2")).permute(0, 3, 1, 2)
                x = y * self.file[f"{block}.gamma"][:, None, None] + x
        x = self.norm(x.mean((2, 3), keepdim=True), "head.norm")
        return f.linear(x.flatten(1), *self.weights("head.fc"))

    def norm(self, x: Tensor, name: str) -> Tensor:
        """The result has its channels last."""
        return f.layer_norm(x.permute(0, 2, 3, 1), x.shape[1:2], *self.weights(name), 1e-6)
