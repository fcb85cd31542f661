"""What `optimize` turns layers into. They keep their attributes, hooks and state-dict keys."""

from typing import Any

import torch
from torch import nn

from matmill.api.conv import conv
from matmill.api.matmul import matmul
from matmill.arguments import as_array
from matmill.cpu.runtime.pool import share_openmp
from matmill.cpu.runtime.threads import get_num_threads, local_limit
from matmill.formats.elements import Array
from matmill.lower.geometry import extents
from matmill.torch import operator
from matmill.torch.weights import StandIn, Weight, as_tensor
from matmill.weights.packed import Packed


class PackedLayer(nn.Module):
    _weight: Weight
    _handle: torch.Tensor
    #: Empty. It follows the model's type through `to` and its like.
    _type: torch.Tensor

    @classmethod
    def adopt(cls, module: Any, weight: Weight) -> None:
        """Turn `module` into this class, and let go of its own weight."""
        original = module._parameters.pop("weight")
        module.__class__, module._weight = cls, weight
        module.register_buffer("_type", torch.empty(0, dtype=original.dtype), persistent=False)
        module._connect(original.requires_grad)

    @property
    def packed(self) -> Any:
        """The weight as matmill has it."""
        return self._weight.packed

    @property
    def weight(self) -> torch.Tensor:
        dtype = self._type.dtype
        if torch.compiler.is_compiling():
            dense: torch.Tensor = operator.call(
                self._handle.detach(), None, None, self._weight.shape, dtype
            )
            return dense
        return StandIn(self._weight, dtype)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        bias = self._parameters.get("bias")
        if not (torch.is_grad_enabled() or torch.compiler.is_compiling()):
            return self.compute(input, bias)
        dtype = input.dtype if input.is_floating_point() else self._type.dtype
        result: torch.Tensor = operator.call(
            self._handle, input, bias, self._shape(input.shape), dtype
        )
        return result

    def compute(self, x: torch.Tensor | None, bias: torch.Tensor | None) -> torch.Tensor:
        """The layer's output, on no more threads than PyTorch may use. Without `x`, its weight."""
        if x is None:
            return self._weight.dense(self._type.dtype)
        token = local_limit.set(min(get_num_threads(), torch.get_num_threads()))
        try:
            return self._compute(as_array(x), None if bias is None else as_array(bias))
        finally:
            local_limit.reset(token)

    def _compute(self, x: Array, bias: Array | None) -> torch.Tensor:
        raise NotImplementedError

    def _shape(self, input: torch.Size) -> list[int]:
        raise NotImplementedError

    def _connect(self, requires_grad: bool) -> None:
        self._handle = operator.new_handle(self, requires_grad)
        share_openmp(torch._C.__file__)

    def extra_repr(self) -> str:
        return f"{tuple(self._weight.shape)}, format={self.packed.format!r}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif value.shape != self._weight.shape:
            raise ValueError(f"the new weight has shape {value.shape}, not {self._weight.shape}")
        elif not (isinstance(value, StandIn) and value.weight is self._weight):
            self._weight.set(value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._connect(self._handle.requires_grad)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self._weight.for_state_dict(self._type.dtype)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        *_, missing, _, errors = rest
        key = f"{prefix}weight"
        try:
            self.__setattr__("weight", state[key])
        except KeyError:
            missing.append(key)
        except ValueError as error:
            errors.append(f"{key}: {error}")
        others = {name: value for name, value in state.items() if name != key}
        super()._load_from_state_dict(others, prefix, *rest)


class PackedLinear(PackedLayer):
    """`nn.Linear`, or the `Conv1D` of `transformers`."""

    def _compute(self, x: Array, bias: Array | None) -> torch.Tensor:
        return as_tensor(matmul(x, self._weight.packed, dtype=x.dtype, bias=bias))

    def _shape(self, input: torch.Size) -> list[int]:
        return [*input[:-1], self._weight.outputs]


class PackedEmbedding(PackedLayer):
    """An `nn.Embedding` that shares its weight with an output layer."""

    def _compute(self, x: Array, bias: Array | None) -> torch.Tensor:
        assert isinstance(self._weight.packed, Packed)
        if x.size and x.min() < 0:
            raise IndexError(f"an embedding's index is {x.min()}, but must not be negative")
        return as_tensor(self._weight.packed.channels(x)).to(self._type.dtype)

    def _shape(self, input: torch.Size) -> list[int]:
        return [*input, self._weight.shape[1]]


class PackedConv(PackedLayer):
    """`nn.Conv1d` or `nn.Conv2d`."""

    stride: Any
    padding: Any
    dilation: Any

    def _compute(self, x: Array, bias: Array | None) -> torch.Tensor:
        options = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        return as_tensor(conv(x, self._weight.packed, bias, **options).astype(x.dtype, copy=False))

    def _shape(self, input: torch.Size) -> list[int]:
        outputs, _, *kernel = self._weight.shape
        sizes = input[-len(kernel) :]
        axes = extents(tuple(sizes), tuple(kernel), self.stride, self.padding, self.dilation)
        return [
            *input[: -1 - len(kernel)],
            outputs,
            *[axis.outputs for axis in axes],
        ]
