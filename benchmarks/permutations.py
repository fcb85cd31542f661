"""The suite permute. Every contestant gets `out=`."""

from collections.abc import Iterator

import numpy as np
import torch

import matmill as mm
from benchmarks.harness import OURS, Case

_TWOS = tuple(np.random.default_rng(0).permutation(20).tolist())
_RANK_6 = (12, 14, 10, 16, 11, 13)
#: A name, the item type, the shape and the axes.
CASES = [
    *(
        ("in cache", dtype, (side, side), (1, 0))
        for dtype, side in (("u1", 512), ("f4", 256), ("c16", 128))
    ),
    ("2-D", "u1", (8192, 8192), (1, 0)),
    ("2-D", "i2", (8192, 4096), (1, 0)),
    ("2-D", "f4", (4096, 4096), (1, 0)),
    ("2-D", "f8", (2048, 4096), (1, 0)),
    ("2-D", "c16", (2048, 2048), (1, 0)),
    ("odd", "f4", (1003, 997), (1, 0)),
    ("odd", "f4", (4099, 3001), (1, 0)),
    ("odd", "i2", (5001, 3003), (1, 0)),
    ("odd", "u1", (1003, 997), (1, 0)),
    ("odd", "u1", (61, 127, 509), (2, 0, 1)),
    ("odd", "u1", (7001, 5003), (1, 0)),
    ("NCHW to NHWC", "f4", (32, 64, 56, 56), (0, 2, 3, 1)),
    ("NHWC to NCHW", "f4", (32, 56, 56, 64), (0, 3, 1, 2)),
    ("HWC to CHW", "u1", (1080, 1920, 3), (2, 0, 1)),
    ("CHW to HWC", "u1", (3, 1080, 1920), (1, 2, 0)),
    ("HWC to CHW", "f4", (1080, 1920, 3), (2, 0, 1)),
    ("HWC to WHC", "u1", (1080, 1920, 3), (1, 0, 2)),
    ("head split", "f4", (16, 512, 12, 64), (0, 2, 1, 3)),
    ("head split, keys", "i2", (16, 512, 12, 64), (0, 2, 3, 1)),
    ("rank 6", "f4", _RANK_6, (5, 4, 3, 2, 1, 0)),
    ("rank 6", "f8", _RANK_6, (3, 0, 5, 1, 4, 2)),
    ("rank 8", "u1", (7, 5, 9, 6, 3, 11, 5, 7), (6, 2, 7, 0, 4, 1, 5, 3)),
    ("rank 20", "f4", (2,) * 20, _TWOS),
    ("rank 20", "c16", (2,) * 20, _TWOS),
]


def permute(threads: int) -> Iterator[Case]:
    for case in CASES:
        yield _case(*case)


def _case(name: str, dtype: str, shape: tuple[int, ...], axes: tuple[int, ...]) -> Case:
    x = np.random.default_rng(0).integers(0, 250, shape).astype(dtype)
    view = x.transpose(axes)
    out, flat = np.empty(view.shape, dtype), x.reshape(view.shape)
    torch_out, torch_view = torch.from_numpy(out), torch.from_numpy(view)
    contestants = {
        OURS: lambda: mm.permute(x, axes, out=out),
        "NumPy": lambda: np.copyto(out, view) or out,
        "PyTorch": lambda: torch_out.copy_(torch_view),
    }
    torch_flat = torch.from_numpy(flat)
    copies = {"copyto": lambda: np.copyto(out, flat), "copy_": lambda: torch_out.copy_(torch_flat)}
    title = f"{name}, {x.dtype} {shape if len(shape) < 20 else 'of twos'}"
    return Case(title, contestants, view, 0, None, 0, 0, copies)
