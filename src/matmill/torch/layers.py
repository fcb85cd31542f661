"""What `optimize` turns layers into. Each stays an instance of the class that it was.

The work is `PackedTensor`'s. These classes add a quicker way to it, and keep it out of state dicts.
"""

import importlib
from abc import ABCMeta
from collections.abc import Callable
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch import get_num_threads as get_torch_threads
from torch._C import (
    _are_functorch_transforms_active,
    _get_tracing_state,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _len_torch_dispatch_stack,
    is_grad_enabled,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from matmill.api.matmul import matmul
from matmill.arguments import tensor_as_array
from matmill.cpu.runtime.threads import get_num_threads
from matmill.torch.arrays import as_tensor
from matmill.torch.operators import convolved, multiplied
from matmill.torch.pickles import unpickle, unpickles
from matmill.torch.recurrence import recurred
from matmill.torch.tensors import PackedTensor, as_parameter
from matmill.torch.weights import Weight

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
RECURRENT = (nn.LSTM, nn.GRU, nn.RNN)
_PLAIN = (nn.Parameter, Tensor, type(None))


class PackedLayer(nn.Module, metaclass=ABCMeta):
    """A module with packed parameters of its own."""

    _parameters: dict[str, Any]

    @property
    def packed(self) -> Any:
        """The weight as matmill has it, or would have it if it has been replaced."""
        weight: Any = self.weight
        if type(weight) is PackedTensor:
            return weight._weight.packed
        recipe: Any = self._weight_recipe
        return recipe.follow(weight).packed

    def extra_repr(self) -> str:
        formats = {x._weight.packed.format: None for x in self._packed_parameters().values()}
        listed = [f"format={format!r}" for format in formats]
        return ", ".join(filter(None, [super().extra_repr(), *listed]))

    def _packed_parameters(self) -> dict[str, PackedTensor]:
        return {name: x for name, x in self._parameters.items() if type(x) is PackedTensor}

    def __setattr__(self, name: str, value: Any) -> None:
        """A tensor is packed as the old one was, which any tied layers keep.

        Whoever else has a `Parameter` may write to it, so the layer takes that very one.
        """
        old = vars(self).get("_parameters", {}).get(name)
        if type(old) is PackedTensor and type(old._weight) is Weight:
            vars(self)[f"_{name}_recipe"] = old._weight.recipe
        recipe = vars(self).get(f"_{name}_recipe")
        if recipe and isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            if type(value) is not PackedTensor:
                value = PackedTensor(recipe.follow(value), value.dtype)
            value = as_parameter(value, old is not None and old.requires_grad)
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to` and its like change only the type that a weight reads as, unless it must move."""
        staying = {}
        for name, parameter in self._packed_parameters().items():
            sample = fn(torch.empty(0, dtype=parameter.dtype, device="cpu"))
            if sample.is_cpu and sample.is_floating_point():
                if sample.dtype != parameter.dtype:
                    parameter.data = parameter.retyped(sample.dtype)
                staying[name] = parameter
        self._parameters.update(dict.fromkeys(staying))
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._parameters.update(staying)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Whatever saves a state dict wants values. Whatever traces a model wants parameters."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, parameter in self._packed_parameters().items():
            if not keep_vars and type(parameter._weight) is Weight:
                destination[prefix + name] = parameter.snapshot()

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        """The values are packed, even with `assign=True`."""
        errors = rest[-1]
        for name, parameter in self._packed_parameters().items():
            if not isinstance(values := state.get(key := prefix + name), Tensor):
                continue
            try:
                if values.shape != parameter.shape:
                    raise ValueError(
                        f"the new weight has shape {values.shape}, not {parameter.shape}"
                    )
                parameter.detach().copy_(values.detach())
            except ValueError as error:
                errors.append(f"{key}: {error}")
            state = {**state, key: parameter}
        super()._load_from_state_dict(state, prefix, *rest)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The classes that `packed_class` makes have no names to be found by."""
        return unpickle, ("layer", original_class(self)), self.__getstate__()  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "_handle" in state:
            _upgrade(self)


def _is_unobserved(x: Tensor, weight: Any, bias: Any) -> bool:
    """Whether a call can go past PyTorch's dispatcher, and nobody would know."""
    if type(x) is not Tensor or type(weight) is not PackedTensor or type(bias) not in _PLAIN:
        return False
    if is_grad_enabled() and any(y is not None and y.requires_grad for y in (x, weight, bias)):
        return False
    return not (
        _get_tracing_state()
        or _is_any_autocast_enabled()
        or _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


class _Multiplying(PackedLayer):
    """Its `forward` is the whole cost of a small layer, and so calls few functions."""

    _layout = "kn"

    def forward(self, input: Tensor) -> Any:
        if is_dynamo_compiling():
            return super().forward(input)
        weight: Any = self._parameters.get("weight")
        bias = self._parameters.get("bias")
        if not _is_unobserved(input, weight, bias) or weight._whole_as != self._layout:
            return super().forward(input)
        packed = weight._weight.packed
        if get_torch_threads() < get_num_threads():
            return multiplied(input, packed, bias)
        x = tensor_as_array(input)
        addend = None if bias is None else weight._weight.bias_array(bias)
        return as_tensor(matmul(x, packed, dtype=x.dtype, bias=addend))


class PackedLinear(_Multiplying, nn.Linear):
    """An `nn.Linear`. A packed `Conv1D` of `transformers` counts as an instance too."""

    _layout, _original = "nk", nn.Linear


class PackedEmbedding(PackedLayer, nn.Embedding):
    """An `nn.Embedding` that shares its weight with an output layer."""

    _original = nn.Embedding


class PackedConv(PackedLayer):
    """An `nn.Conv1d`, `nn.Conv2d` or `nn.Conv3d`."""

    stride: Any
    padding: Any
    dilation: Any

    def forward(self, input: Tensor) -> Any:
        if not is_dynamo_compiling() and self.padding_mode == "zeros":
            weight: Any = self._parameters.get("weight")
            bias = self._parameters.get("bias")
            if _is_unobserved(input, weight, bias) and weight._whole_as == "conv":
                steps = self.stride, self.padding, self.dilation
                return convolved(input, weight._weight.packed, bias, *steps)
        return super().forward(input)


class PackedRecurrent(PackedLayer):
    """An `nn.LSTM`, `nn.GRU` or `nn.RNN`. All its layers are one operator.

    For anything unusual PyTorch's own code runs, or tells what is wrong.
    """

    mode: str
    num_layers: int
    bidirectional: bool
    _flat_weights_names: list[str]
    _init_flat_weights: Callable[[], None]

    def forward(self, input: Any, hx: Any = None) -> Any:
        names, is_lstm = self._flat_weights_names, self.mode == "LSTM"
        parameters: Any = self._parameters
        weights, biases = ([parameters.get(x) for x in names if x[0] == y] for y in "wb")
        state = [] if hx is None else list(hx) if is_lstm else [hx]
        if not self._takes([input, *state], weights, biases):
            return super().forward(input, hx)
        is_batched, is_turned = input.ndim == 3, input.ndim == 3 and self.batch_first
        x, *state = (y if is_batched else y[:, None] for y in (input, *state))
        x, count = x.transpose(0, 1) if is_turned else x, self.num_layers * (1 + self.bidirectional)
        widths = (self.proj_size or self.hidden_size, self.hidden_size)[: 1 + is_lstm]
        shapes = [(count, x.shape[1], width) for width in widths]
        if hx is not None and [y.shape for y in state] != shapes:
            return super().forward(input, hx)
        options = self.mode.lower().removeprefix("rnn_"), self.num_layers, self.bidirectional
        is_plain = all(type(y) in _PLAIN for y in (*state, *biases))
        if not is_dynamo_compiling() and is_plain and _is_unobserved(x, weights[0], None):
            packed = [w._weight.packed for w in weights]
            hs, *last = recurred(x, state or shapes, packed, biases, *options)
        else:
            state = state or [x.new_zeros(shape) for shape in shapes]
            hs, *last = torch.ops.matmill.recur(x, state, weights, biases, *options)
        hs, *last = (y if is_batched else y[:, 0] for y in (hs, *last))
        return hs.transpose(0, 1) if is_turned else hs, tuple(last) if is_lstm else last[0]

    def _takes(self, given: list[Any], weights: list[Any], biases: list[Any]) -> bool:
        x, plain = given[0], [*given, *biases]
        is_packed = all(type(w) is PackedTensor for w in weights)
        if not (is_packed and all(isinstance(y, Tensor) for y in plain)):
            return False
        if is_grad_enabled() and any(y.requires_grad for y in (*plain, *weights)):
            return False
        dtype = weights[0].dtype if is_dynamo_compiling() else weights[0]._context[1]
        is_alike = all(y.dtype == dtype for y in plain) and x.device.type == "cpu"
        fits = x.ndim in (2, 3) and x.shape[-1] == self.input_size and x.numel() > 0
        is_exact = not (self.training and self.dropout) and not torch.is_autocast_enabled("cpu")
        return is_alike and fits and is_exact and all(y.ndim == x.ndim for y in given)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._init_flat_weights()
        return self


def is_conv1d_of_transformers(kind: type) -> bool:
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def original_class(module: nn.Module) -> Any:
    """What it was before it was packed. Anybody else's subclass stands for itself."""
    return vars(type(module)).get("_original", type(module))


@cache
def packed_class(original: Any) -> Any:
    if issubclass(original, PackedLayer):
        return original
    if known := {nn.Linear: PackedLinear, nn.Embedding: PackedEmbedding}.get(original):
        return known
    members = {"__module__": __name__, "_original": original}
    if is_conv1d_of_transformers(original):
        return PackedLinear.register(ABCMeta("PackedLinear", (_Multiplying, original), members))
    if original in RECURRENT:  # Dynamo would refuse it for its class, without a look at `forward`.
        importlib.import_module("torch._dynamo").config.allow_rnn = True
    base = PackedConv if original in CONVOLUTIONS else PackedLayer
    base = PackedRecurrent if original in RECURRENT else base
    return ABCMeta(f"Packed{original.__name__}", (base, original), members)


def install(module: nn.Module, name: str, parameter: PackedTensor) -> None:
    """Give a module a packed parameter in place of its own."""
    module.__class__ = packed_class(original_class(module))
    module._parameters[name] = parameter  # type: ignore[assignment]
    if isinstance(module, nn.RNNBase):  # Or it would keep the old one alive.
        module._init_flat_weights()


@unpickles("layer")
def _new_layer(original: Any) -> Any:
    """Released pickles name it."""
    kind = packed_class(original)
    return kind.__new__(kind)


def _upgrade(layer: Any) -> None:
    """A layer of version 1 had its weight beside its parameters, and none of PyTorch's classes."""
    weight, handle = vars(layer).pop("_weight"), vars(layer).pop("_handle")
    dtype, (layout, shape, _) = layer._buffers.pop("_type").dtype, weight.form
    layer._non_persistent_buffers_set.discard("_type")
    if "tied" not in vars(weight):
        weight.tied = as_parameter(PackedTensor(weight, dtype), handle.requires_grad)
    layer._parameters = {"weight": weight.tied, **layer._parameters}
    if layout == "conv":
        layer.__class__ = packed_class(CONVOLUTIONS[len(shape) - 3])
    elif layout == "kn":
        from transformers.pytorch_utils import Conv1D

        layer.__class__ = packed_class(Conv1D)
