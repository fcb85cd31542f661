"""The modules in which version 1 kept its names. Its pickles still look for them there."""

import sys
from types import ModuleType

from matmill.lazy import on_demand

#: Today's modules of the names that are not public.
_HOMES = {"Fused": "matmill.frontends.numpy.fuse", "_restore": "matmill.weights.packed"}
_MODULES = {
    "files": (),
    "files.load": ("load",),
    "files.native": ("save",),
    "ops": (),
    "ops.activations": ("gelu", "leaky_relu", "relu", "sigmoid", "silu"),
    "ops.contraction": (),
    "ops.contraction.einsum": ("einsum", "tensordot"),
    "ops.convolution": (),
    "ops.convolution.conv": ("conv",),
    "ops.convolution.weights": ("PackedConv", "pack_conv"),
    "ops.explain": ("explain",),
    "ops.fusion": (),
    "ops.fusion.fuse": ("Fused", "fuse"),
    "ops.importers": ("from_blocks", "from_quantized"),
    "ops.matmul": ("matmul",),
    "ops.pack": ("pack", "packed_nbytes"),
    "ops.packed": ("Packed", "_restore", "from_buffer"),
    "ops.permute": ("copyto", "permute"),
    "ops.quantized": ("fixed_point", "qmatmul", "rescale", "saturate"),
    "runtime": (),
    "runtime.threads": ("get_num_threads", "num_threads", "set_num_threads"),
}


def restore_paths() -> None:
    for path, names in _MODULES.items():
        module = sys.modules[f"matmill.{path}"] = ModuleType(f"matmill.{path}")
        homes = {name: _HOMES.get(name, "matmill") for name in names}
        vars(module).update(__getattr__=on_demand(vars(module), homes), __all__=[*names])
