"""Permutation on GPUs. This is the interface for `wgpu` buffers: see `matmill.gpu.webgpu`.

CuPy arrays and PyTorch tensors go straight to `matmill.permute` and `matmill.copyto`.
"""

from matmill.gpu.arrays import copyto, permute
from matmill.gpu.webgpu import Array, upload

__all__ = ["Array", "copyto", "permute", "upload"]
