"""timm's ResNet-18 as a PyTorch model. `transformers` has the same layers under other names."""

import re

import torch
from safetensors.torch import load_file
from transformers import ResNetConfig, ResNetForImageClassification

_NAMES = [
    (r"^conv1", "resnet.embedder.embedder.convolution"),
    (r"^bn1", "resnet.embedder.embedder.normalization"),
    (r"^fc", "classifier.1"),
    (r"^layer(\d)", lambda match: f"resnet.encoder.stages.{int(match[1]) - 1}.layers"),
    (r"conv(\d)", lambda match: f"layer.{int(match[1]) - 1}.convolution"),
    (r"bn(\d)", lambda match: f"layer.{int(match[1]) - 1}.normalization"),
    (r"downsample.0", "shortcut.convolution"),
    (r"downsample.1", "shortcut.normalization"),
]


class ResNet18(torch.nn.Module):
    def __init__(self, path: str) -> None:
        super().__init__()
        sizes = {"hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4, "num_labels": 1000}
        self.model = ResNetForImageClassification(ResNetConfig(layer_type="basic", **sizes))
        self.model.load_state_dict({_renamed(k): v for k, v in load_file(path).items()})
        self.eval().requires_grad_(False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(images).logits


def _renamed(name: str) -> str:
    for pattern, replacement in _NAMES:
        name = re.sub(pattern, replacement, name)
    return name
