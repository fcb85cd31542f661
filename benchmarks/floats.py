"""The suites plain, f32 and half."""

from collections.abc import Iterator

import numpy as np
import torch

import matmill as mm
from benchmarks import peers
from benchmarks.harness import OURS, Case, Contestant, cold_bytes
from matmill.formats.elements import BFLOAT16, arithmetic, element_of
from matmill.targets import selection

#: (m, k, n)
LAYERS = [
    *(
        (m, k, n)
        for k, n in ((384, 1536), (768, 3072), (4096, 4096))
        for m in (1, 4, 16, 128, 1024)
    ),
    (37, 1000, 1003),
]
#: The stack, m, k, n, and which operand is a transposed view.
PLAIN = [
    *(((), s, s, s, "") for s in (64, 100, 256, 1000, 2048)),
    ((), 8, 4096, 4096, ""),
    ((), 50000, 32, 32, ""),
    ((), 32, 50000, 32, ""),
    ((4096,), 4, 4, 4, ""),
    ((12,), 128, 64, 128, ""),
    ((), 1000, 1000, 1000, "a.T"),
    ((), 300, 20000, 64, "a.T"),
    ((), 256, 256, 256, "b.T"),
    ((), 8, 4096, 4096, "b.T"),
]
TOLERANCES = {"float64": 1e-13, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2}
TOLERANCES |= {"complex128": 1e-13, "complex64": 1e-5}


def random(shape: tuple[int, ...], dtype=np.float32, seed: int = 0) -> np.ndarray:
    rng = np.random.default_rng([seed, *shape])
    values = rng.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return values.astype(dtype)


def product_case(
    name: str, a: np.ndarray, b: np.ndarray, contestants: dict[str, Contestant]
) -> Case:
    expected = a.astype(np.float64) @ b.astype(np.float64)
    element = element_of(a.dtype)
    dot = selection.current().dot(element, element, arithmetic(element))
    nbytes = a.nbytes + b.nbytes + expected.size * a.itemsize
    tolerance = TOLERANCES[a.dtype.name]
    return Case(name, contestants, expected, tolerance, dot, expected.size * a.shape[-1], nbytes)


def plain(threads: int) -> Iterator[Case]:
    for dtype in (np.float32, np.float64):
        for case in PLAIN:
            yield _plain_case(*plain_operands(dtype, *case))


def plain_operands(
    dtype, batch: tuple[int, ...], m: int, k: int, n: int, views: str
) -> tuple[str, np.ndarray, np.ndarray]:
    """With the case's name first."""
    a = random((*batch, k, m), dtype).mT if views == "a.T" else random((*batch, m, k), dtype)
    b = random((*batch, n, k), dtype, 1).mT if views == "b.T" else random((*batch, k, n), dtype, 1)
    stack = f"{batch[0]} x " if batch else ""
    return f"{a.dtype} {stack}{m, k, n} {views}".strip(), a, b


def _plain_case(name: str, a: np.ndarray, b: np.ndarray) -> Case:
    ta, tb = peers.tensor(a), peers.tensor(b)
    contestants = {
        OURS: lambda: mm.matmul(a, b),
        "NumPy": lambda: np.matmul(a, b),
        "PyTorch": lambda: torch.matmul(ta, tb),
    }
    return product_case(name, a, b, contestants)


def f32(threads: int) -> Iterator[Case]:
    cold = (1, 4096, cold_bytes() // (4096 * 4))
    for shape in (*LAYERS, cold):
        yield _layer_case(shape, np.dtype(np.float32), threads)


def half(threads: int) -> Iterator[Case]:
    for dtype in (np.dtype(np.float16), BFLOAT16):
        for shape in LAYERS:
            yield _layer_case(shape, dtype, threads)


def _layer_case(shape: tuple[int, int, int], dtype: np.dtype, threads: int) -> Case:
    m, k, n = shape
    x, w = random((m, k), dtype), random((k, n), dtype, 1)
    packed = mm.pack(w)
    contestants = {
        OURS: lambda: mm.matmul(x, packed),
        **peers.torch_linear(x, w),
        **peers.onednn(x, w),
    }
    if dtype != BFLOAT16:  # ONNX Runtime has no bfloat16 MatMul for CPUs.
        contestants |= peers.onnx_runtime(peers.matmul_graph(x, w), x, threads)
    if dtype == np.float32:
        contestants |= {
            "NumPy": lambda: x @ w,
            **peers.tract_runtime(peers.matmul_graph(x, w), x, threads),
        }
    elif dtype == np.float16 and "oneDNN" not in contestants and m * k * n > 1 << 30:
        del contestants["PyTorch"]  # Takes minutes here, and `linear` wins at every smaller size.
    return product_case(f"{dtype} {shape}", x, w, contestants)
