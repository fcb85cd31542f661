"""Where in a model a packed weight can stand."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from matmill.torch.layers import CONVOLUTIONS, RECURRENT, is_conv1d_of_transformers, original_class
from matmill.torch.tensors import PackedTensor
from matmill.torch.weights import Form

_PROJECTIONS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
#: In the mixtures of `transformers`, each of these is a stack with a matrix for each expert.
_EXPERTS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")


class WeightPlace(NamedTuple):
    """A module's parameter."""

    path: str
    module: nn.Module
    key: str
    form: Form

    @property
    def parameter(self) -> Tensor:
        parameter: Tensor = getattr(self.module, self.key)
        return parameter

    @property
    def is_table(self) -> bool:
        """Whether it is only looked up."""
        return isinstance(self.module, nn.Embedding)


def places_in(model: nn.Module) -> Iterator[WeightPlace]:
    for path, module in model.named_modules():
        for key, layout in _layouts(module).items():
            values: Any = module._parameters.get(key)
            if type(values) in (nn.Parameter, PackedTensor) and values.is_floating_point():
                groups = getattr(module, "groups", 1) if layout == "conv" else 1
                yield WeightPlace(path, module, key, Form(layout, tuple(values.shape), groups))


def _layouts(module: Any) -> dict[str, str]:
    """The layouts of a module's weights, by name. A subclass may do anything, so it has none."""
    kind = original_class(module)
    if isinstance(module, nn.Embedding):
        return {"weight": "nk"} if module.max_norm is None else {}
    if "forward" in vars(module):
        return {}
    if kind in (nn.Linear, NonDynamicallyQuantizableLinear):
        return {"weight": "nk"}
    if is_conv1d_of_transformers(kind):
        return {"weight": "kn"}
    if kind in CONVOLUTIONS:
        return {"weight": "conv"}
    if kind in RECURRENT:
        return {name: "nk" for name in module._flat_weights_names if name.startswith("weight")}
    if kind is nn.MultiheadAttention:
        return dict.fromkeys(_PROJECTIONS, "nk")
    if kind.__name__.endswith("Experts") and hasattr(module, "is_transposed"):
        stacks = [key for key in _EXPERTS if getattr(module._parameters.get(key), "ndim", 0) == 3]
        return dict.fromkeys(stacks, "kn" if module.is_transposed else "nk")
    return {}
