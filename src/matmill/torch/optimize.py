"""Choosing the layers of a model, and packing them."""

import sys
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from torch import nn

from matmill.arguments import check_choice
from matmill.formats.catalog import ACTIVATIONS, ELEMENT_FORMATS, FORMATS
from matmill.torch.layers import PackedConv, PackedEmbedding, PackedLayer, PackedLinear
from matmill.torch.weights import Weight

Model = TypeVar("Model", bound=nn.Module)
Chooser = Callable[[str, nn.Module], str | Literal[False] | None]

#: With fewer weights to an output, or fewer outputs, PyTorch's convolution is as fast as ours.
_SHORTEST_PATCH, _FEWEST_OUTPUTS = 128, 32


def optimize(
    model: Model, format: str | Chooser | None = None, *, activations: str | None = None
) -> Model:
    """Pack the model's layers in place, for inference on the CPU, and return it.

    Args:
        model: Its `nn.Linear` layers are packed, with the `Conv1D` of `transformers`, embeddings
            that are tied to one of them, and the convolutions that gain. If one of them cannot
            be, the model stays as it was.
        format: As for `matmill.pack`. Or a function of (name, module) that gives a format, or
            False to skip that layer. Convolutions keep their own type in place of a block format.
        activations: As for `matmill.pack`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"optimize: model is a {type(model).__name__}, but must be an nn.Module")
    if not callable(format):
        check_choice("optimize", "format", format, (None, *FORMATS))
    check_choice("optimize", "activations", activations, (None, *ACTIVATIONS))

    weights: dict[tuple[int, str], Weight] = {}
    changes: list[tuple[type[PackedLayer], nn.Module, Weight]] = []
    modules: list[tuple[str, Any]] = [
        (name, module)
        for name, module in model.named_modules()
        if type(module._parameters.get("weight")) is nn.Parameter
    ]
    for name, module in modules:
        layout = _layout(module)
        chosen = layout and (format(name, module) if callable(format) else format)
        if not layout or chosen is False:
            continue
        key = id(module.weight), layout
        try:
            check_choice("optimize", "format", chosen, (None, *FORMATS))
            chosen = None if layout == "conv" and chosen not in ELEMENT_FORMATS else chosen
            weights[key] = weights.get(key) or Weight(module.weight, chosen, activations, layout)
        except (TypeError, ValueError) as error:
            raise type(error)(f"layer {name!r}: {error}") from None
        changes.append((PackedConv if layout == "conv" else PackedLinear, module, weights[key]))
    for _, module in modules:
        tied = weights.get((id(module.weight), "nk"))
        if tied and type(module) is nn.Embedding and module.max_norm is None:
            changes.append((PackedEmbedding, module, tied))

    for kind, module, weight in changes:
        kind.adopt(module, weight)
    return model


def _layout(module: Any) -> str | None:
    """How a layer that we pack stores its weight. A subclass may compute anything, so it stays."""
    kind, weight = type(module), module.weight
    if not weight.is_floating_point() or "forward" in vars(module):
        return None
    if kind is nn.Linear:
        return "nk"
    if kind is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None):
        return "kn"
    if kind in (nn.Conv1d, nn.Conv2d) and module.groups == 1 and module.padding_mode == "zeros":
        gains = len(weight) >= _FEWEST_OUTPUTS and weight[0].numel() >= _SHORTEST_PATCH
        return "conv" if gains else None
    return None
