"""A layer's packed weight, and the tensor that stands for it."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from matmill.api.conv import pack_conv
from matmill.api.permute import permute
from matmill.arguments import as_array
from matmill.formats.elements import BFLOAT16, Array
from matmill.weights.pack import pack
from matmill.weights.packed import Packed
from matmill.weights.packed_conv import PackedConv

#: What a stand-in answers without its values.
_ABOUT = {
    "shape",
    "dtype",
    "device",
    "ndim",
    "layout",
    "requires_grad",
    "is_cuda",
    "is_cpu",
    "is_meta",
}
_ABOUT |= {
    "is_nested",
    "size",
    "dim",
    "numel",
    "element_size",
    "is_floating_point",
    "__len__",
    "__hash__",
}


def as_tensor(array: Array) -> torch.Tensor:
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view("i2")).view(torch.bfloat16)
    return torch.from_numpy(array)


class Weight:
    """Layers whose weights were tied share one of these."""

    packed: Packed | PackedConv

    def __init__(
        self, values: torch.Tensor, format: str | None, activations: str | None, layout: str
    ) -> None:
        """`layout` is how the layer has it: "nk", "kn" or "conv"."""
        self._format, self._activations, self._layout = format, activations, layout
        self.shape, self.outputs = values.shape, values.shape[layout == "kn"]
        self.set(values)

    def set(self, values: torch.Tensor) -> None:
        array = as_array(values)
        if self._layout == "conv":
            self.packed = pack_conv(array, self._format)
        else:
            matrix = array.T if self._layout == "nk" else array
            self.packed = pack(matrix, self._format, activations=self._activations)
        self._dense: Callable[[], torch.Tensor | None] | None = None

    def dense(self, dtype: torch.dtype) -> torch.Tensor:
        """The values that the kernels multiply by."""
        values = self.packed.unpack()
        return as_tensor(
            permute(values.T if self._layout == "nk" else values, tuple(range(values.ndim)))
        ).to(dtype)

    def for_state_dict(self, dtype: torch.dtype) -> torch.Tensor:
        """`dense`, as one tensor for all tied layers for as long as somebody holds it."""
        tensor = self._dense and self._dense()
        if tensor is None or tensor.dtype != dtype or tensor._version:
            with torch.inference_mode(False):
                tensor = self.dense(dtype)
            self._dense = weakref.ref(tensor)
        return tensor

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_dense": None}


class StandIn(torch.Tensor):
    """What `.weight` gives. Models often ask it for its type alone, so it unpacks only on use."""

    weight: Weight

    @staticmethod
    def __new__(cls, weight: Weight, dtype: torch.dtype) -> "StandIn":
        tensor: StandIn = torch.Tensor._make_wrapper_subclass(
            cls, weight.shape, dtype=dtype, device=torch.device("cpu")
        )
        tensor.weight = weight
        return tensor

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name == "data":
            return arguments[0]
        if name in _ABOUT:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **options or {})
        written = (options or {}).get("out")
        if name in ("__set__", "__setitem__") or (name.endswith("_") and not name.endswith("__")):
            written = arguments[0] if arguments else options.get("tensor")
        if isinstance(written, StandIn):
            raise RuntimeError(
                "a packed weight cannot change in place: assign to the layer's weight"
            )
        return cls.__torch_dispatch__(function, types, arguments, options)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        arguments, options = tree_map_only(
            StandIn, lambda x: x.weight.dense(x.dtype), (arguments, options or {})
        )
        return function(*arguments, **options)
