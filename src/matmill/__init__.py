"""Fast matrix multiplication for NumPy: packed weights, mixed precision and fusion."""

from importlib import import_module
from typing import TYPE_CHECKING

import ml_dtypes  # noqa: F401  # It teaches NumPy the name "bfloat16".

from matmill import released
from matmill.cpu.runtime.threads import get_num_threads, num_threads, set_num_threads
from matmill.lazy import on_demand

__version__ = "0.1.0"

__all__ = [
    "Packed", "PackedConv", "Program", "attention", "concatenate", "conv", "copyto", "einsum",
    "explain", "export", "fixed_point", "from_blocks", "from_buffer", "from_quantized", "fuse",
    "gelu", "get_num_threads", "layer_norm", "leaky_relu", "load", "matmul", "num_threads", "pack",
    "pack_conv", "packed_nbytes", "patch_numpy", "permute", "qmatmul", "relu", "rescale",
    "rms_norm", "saturate", "save", "scan", "set_num_threads", "sigmoid", "silu", "softmax",
    "tensordot", "topk", "unpatch_numpy", "while_loop",
]  # fmt: skip

if TYPE_CHECKING:  # With a `__getattr__`, a checker would take any misspelt name for valid.
    from matmill import gpu as gpu
    from matmill import llm as llm
    from matmill import onnx as onnx
    from matmill import torch as torch
    from matmill.api.activations import gelu, leaky_relu, relu, sigmoid, silu
    from matmill.api.channels import concatenate
    from matmill.api.conv import conv, pack_conv
    from matmill.api.einsum import einsum, tensordot
    from matmill.api.explain import explain
    from matmill.api.matmul import matmul
    from matmill.api.permute import copyto, permute
    from matmill.api.quantized import fixed_point, qmatmul, rescale, saturate
    from matmill.api.rows import attention, layer_norm, rms_norm, softmax, topk
    from matmill.frontends.numpy.export import export
    from matmill.frontends.numpy.fuse import fuse
    from matmill.frontends.numpy.loops import scan, while_loop
    from matmill.frontends.ufunc_patch import patch_numpy, unpatch_numpy
    from matmill.program.program import Program
    from matmill.weights.files.load import load
    from matmill.weights.files.native import save
    from matmill.weights.importers import from_blocks, from_quantized
    from matmill.weights.pack import pack, packed_nbytes
    from matmill.weights.packed import Packed, from_buffer
    from matmill.weights.packed_conv import PackedConv
else:
    # A program pays for importing only the parts that it uses.
    _NAMES = {
        "matmill.api.activations": "gelu leaky_relu relu sigmoid silu",
        "matmill.api.conv": "conv pack_conv",
        "matmill.api.einsum": "einsum tensordot",
        "matmill.api.explain": "explain",
        "matmill.api.channels": "concatenate",
        "matmill.api.matmul": "matmul",
        "matmill.api.permute": "copyto permute",
        "matmill.api.quantized": "fixed_point qmatmul rescale saturate",
        "matmill.api.rows": "attention layer_norm rms_norm softmax topk",
        "matmill.frontends.numpy.export": "export",
        "matmill.frontends.numpy.fuse": "fuse",
        "matmill.frontends.numpy.loops": "scan while_loop",
        "matmill.frontends.ufunc_patch": "patch_numpy unpatch_numpy",
        "matmill.program.program": "Program",
        "matmill.weights.files.load": "load",
        "matmill.weights.files.native": "save",
        "matmill.weights.importers": "from_blocks from_quantized",
        "matmill.weights.pack": "pack packed_nbytes",
        "matmill.weights.packed": "Packed from_buffer",
        "matmill.weights.packed_conv": "PackedConv",
    }
    _find = on_demand(globals(), {name: x for x in _NAMES for name in _NAMES[x].split()})

    def __getattr__(name: str) -> object:
        if name in ("gpu", "llm", "onnx", "torch"):
            return import_module(f"matmill.{name}")
        value = _find(name)
        value.__module__ = __name__  # A pickle then has the public name, which never moves.
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


get_num_threads.__module__ = num_threads.__module__ = set_num_threads.__module__ = __name__
released.restore_paths()
