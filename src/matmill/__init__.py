"""Fast matrix multiplication for NumPy: packed weights, mixed precision and fusion."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from matmill import hooks, released
from matmill.api.activations import gelu, leaky_relu, relu, sigmoid, silu
from matmill.api.channels import channels as _channels
from matmill.api.conv import conv, pack_conv
from matmill.api.einsum import einsum, tensordot
from matmill.api.explain import explain
from matmill.api.joins import concatenate
from matmill.api.joins import copy_channels as _copy_channels
from matmill.api.matmul import matmul
from matmill.api.permute import copyto, permute
from matmill.api.quantized import fixed_point, qmatmul, rescale, saturate
from matmill.api.rows import attention, layer_norm, rms_norm, softmax, topk
from matmill.cpu.runtime.threads import get_num_threads, num_threads, set_num_threads
from matmill.frontends.numpy.fuse import fuse
from matmill.frontends.ufunc_patch import patch_numpy, unpatch_numpy
from matmill.weights.files.load import load
from matmill.weights.files.native import save
from matmill.weights.importers import from_blocks, from_quantized
from matmill.weights.pack import pack, packed_nbytes
from matmill.weights.packed import Packed, from_buffer
from matmill.weights.packed_conv import PackedConv

__version__ = "0.1.0"

__all__ = [
    "Packed",
    "PackedConv",
    "attention",
    "concatenate",
    "conv",
    "copyto",
    "einsum",
    "explain",
    "fixed_point",
    "from_blocks",
    "from_buffer",
    "from_quantized",
    "fuse",
    "gelu",
    "get_num_threads",
    "layer_norm",
    "leaky_relu",
    "load",
    "matmul",
    "num_threads",
    "pack",
    "pack_conv",
    "packed_nbytes",
    "patch_numpy",
    "permute",
    "qmatmul",
    "relu",
    "rescale",
    "rms_norm",
    "saturate",
    "save",
    "set_num_threads",
    "sigmoid",
    "silu",
    "softmax",
    "tensordot",
    "topk",
    "unpatch_numpy",
]


def _lazy_matmul(*arguments: object) -> object:
    return import_module("matmill.frontends.dask").lazy_matmul(*arguments)


hooks.matmul, hooks.channels, hooks.lazy_matmul = matmul, _channels, _lazy_matmul
hooks.copy_channels = _copy_channels
released.restore_paths(globals())


if TYPE_CHECKING:  # With a `__getattr__`, a checker would take any misspelt name for valid.
    from matmill import torch as torch
else:

    def __getattr__(name: str) -> ModuleType:
        """`matmill.torch` imports PyTorch, so it is loaded only when it is asked for."""
        if name == "torch":
            return import_module("matmill.torch")
        raise AttributeError(f"module 'matmill' has no attribute {name!r}")
