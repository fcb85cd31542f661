"""Two changes to a model that save work and leave its logits alone."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from matmill.api.channels import concatenate
from matmill.torch.layers import PackedLinear
from matmill.torch.tensors import PackedTensor, as_parameter
from matmill.torch.weights import Form, Weight

_PROJECTIONS = ("q_proj", "k_proj", "v_proj")


class _Joint(nn.Module):
    """Some linear layers as one product, which is computed once for all of them."""

    def __init__(self, layers: list[Any]) -> None:
        super().__init__()
        packed = concatenate([x.packed for x in layers])
        weight = Weight(Form("nk", packed.shape[::-1]), packed)
        self.weight = as_parameter(PackedTensor(weight, torch.float32), requires_grad=False)
        self.bias = (
            None if layers[0].bias is None else nn.Parameter(torch.cat([x.bias for x in layers]))
        )
        # In an object of its own, since PyTorch warns of tensors that a trace leaves in a module.
        self._latest = SimpleNamespace(x=None)

    def forward(self, x: Tensor, columns: slice) -> Any:
        if self._latest.x is not x:
            self._latest.x, self._latest.y = x, nn.functional.linear(x, self.weight, self.bias)
        return self._latest.y[..., columns]


class _Columns(nn.Module):
    def __init__(self, joint: _Joint, columns: slice) -> None:
        super().__init__()
        self.joint, self.columns = joint, columns

    def forward(self, x: Tensor) -> Any:
        return self.joint(x, self.columns)


def join_projections(model: nn.Module) -> None:
    """Those of k and v are too small to share among threads by themselves."""
    for module in list(model.modules()):
        layers: dict[str, Any] = {name: getattr(module, name, None) for name in _PROJECTIONS}
        if any(type(x) is not PackedLinear for x in layers.values()):
            continue
        names = [name for name, x in layers.items() if _traits(x) == _traits(layers["k_proj"])]
        if len(names) > 1:
            joint = _Joint([layers[name] for name in names])
            ends = itertools.accumulate((layers[name].out_features for name in names), initial=0)
            for name, bounds in zip(names, itertools.pairwise(ends), strict=True):
                setattr(module, name, _Columns(joint, slice(*bounds)))


def _traits(layer: Any) -> tuple[Any, ...]:
    packed, header = layer.packed, layer.packed._header
    kind = packed.format, packed.dtype, packed.activations, header.layout.step_depth
    return *kind, packed.shape[0], layer.bias is None


@contextmanager
def only_kept_rows(model: Any, kept: Tensor) -> Iterator[None]:
    """The last layer's MLP works row by row, and only the rows that are scored need it."""
    last = [x for name, x in model.get_decoder().named_modules() if name.endswith(".mlp")][-1:]
    lengths = []

    def narrow(module: nn.Module, given: tuple[Any, ...]) -> Any:
        if len(given) == 1 and given[0].ndim == 3:
            lengths.append(given[0].shape[1])
            return given[0][:, kept]
        return given

    def widen(module: nn.Module, given: Any, result: Any) -> Any:
        if not lengths:
            return result
        rows, *others = result if isinstance(result, tuple) else [result]
        is_kept = torch.arange(lengths.pop())[:, None] == kept
        rows = rows[:, (is_kept * torch.arange(kept.shape[0])).amax(1)]
        return (rows, *others) if isinstance(result, tuple) else rows

    with ExitStack() as hooks:
        for module in last:
            hooks.enter_context(module.register_forward_pre_hook(narrow))
            hooks.enter_context(module.register_forward_hook(widen))
        yield
