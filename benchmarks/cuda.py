"""Large transposes on a CUDA device, beside PyTorch, CuPy and a plain copy. Not yet run on one."""

import cupy
import torch

import matmill as mm
from benchmarks.harness import OURS, race

CASES = [
    *((dtype, (16384, 8192), (1, 0)) for dtype in ("uint8", "float16", "float32", "float64")),
    ("float32", (10007, 9001), (1, 0)),
    ("float32", (256, 64, 112, 112), (0, 2, 3, 1)),
    ("float16", (64, 2048, 16, 64), (0, 2, 1, 3)),
]
_QUEUED = 20


def queued(run):
    def several():
        for _ in range(_QUEUED):
            run()
        torch.cuda.synchronize()

    return several


def row(dtype: str, shape: tuple[int, ...], axes: tuple[int, ...]) -> str:
    x = torch.randint(0, 250, shape, device="cuda").to(getattr(torch, dtype))
    view = x.permute(axes)
    out = torch.empty(view.shape, dtype=x.dtype, device="cuda")
    if not torch.equal(mm.permute(x, axes, out=out), view):
        raise SystemExit(f"{dtype} {shape}: matmill's result is wrong")
    cupy_out, cupy_view = cupy.from_dlpack(out), cupy.from_dlpack(view)
    contestants = {
        OURS: lambda: mm.permute(x, axes, out=out),
        "PyTorch": lambda: out.copy_(view),
        "CuPy": lambda: cupy.copyto(cupy_out, cupy_view),
        "copy": lambda: out.view(-1).copy_(x.view(-1)),
    }
    times = race({name: queued(run) for name, run in contestants.items()}, rounds=3)
    rates = " | ".join(f"{2 * x.nbytes * _QUEUED / t / 1e9:.0f}" for t in times.values())
    return f"| {dtype} {shape} by {axes} | {rates} | {times['copy'] / times[OURS]:.0%} |"


print(f"### {torch.cuda.get_device_name()}, GB/s read and written\n")
print("| case | matmill | PyTorch | CuPy | copy | share of the copy (bar 90%) |")
print("| --- | ---: | ---: | ---: | ---: | ---: |")
for case in CASES:
    print(row(*case), flush=True)
