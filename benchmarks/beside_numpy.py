"""Programs that alternate matmill with NumPy's BLAS, and products while NumPy is patched."""

import time
from collections.abc import Callable

import numpy as np

import matmill as mm
from benchmarks.floats import random
from benchmarks.harness import OURS, paired, race, sample
from benchmarks.tables import print_title

ROUNDS = 9
#: The type, the matrix's size, the subspace's, and the steps.
ITERATIONS = [
    ("f8", 2000, 32, 20),
    ("f8", 500, 64, 50),
    ("f8", 300, 20, 300),
    ("f4", 3000, 128, 5),
    ("f8", 1500, 500, 2),
    ("c16", 1000, 16, 30),
]
#: The type and the size of two squares.
PATCHED = [(dtype, size) for dtype in ("f2", "i1", "i4", "i8") for size in (2, 16, 48, 500)]


def subspace_iteration(multiply: Callable, a: np.ndarray, q: np.ndarray, steps: int) -> np.ndarray:
    for _ in range(steps):
        q = np.linalg.qr(multiply(a, q))[0]
    return q


def alternating(dtype: str, n: int, width: int, steps: int) -> dict[str, float]:
    a, q = random((n, n), dtype), random((n, width), dtype)
    contestants = {
        OURS: lambda: subspace_iteration(mm.matmul, a, q, steps),
        "NumPy": lambda: subspace_iteration(np.matmul, a, q, steps),
    }
    np.testing.assert_allclose(*(run() for run in contestants.values()), atol=1e-3)
    return race(contestants, ROUNDS)


def patched(dtype: str, size: int) -> dict[str, float]:
    a, b = (random((size, size), "f4", seed).astype(dtype) for seed in range(2))
    expected, times = a @ b, {OURS: [], "NumPy": []}
    time.sleep(0.2)  # Until the threads of the BLAS sleep.
    for _ in range(ROUNDS):
        times["NumPy"].append(sample(lambda: a @ b))
        with mm.patch_numpy():
            np.testing.assert_allclose(a @ b, expected, rtol=2e-3, atol=1e-3)
            times[OURS].append(sample(lambda: a @ b))
    return paired(times)


def main() -> None:
    print_title("beside NumPy")
    print("| subspace iteration | with matmill, ms | NumPy alone | ratio |")
    print("| --- | ---: | ---: | ---: |")
    for dtype, n, width, steps in ITERATIONS:
        ours, theirs = alternating(dtype, n, width, steps).values()
        name = f"{np.dtype(dtype)}, {n} x {width}, {steps} steps"
        print(f"| {name} | {ours * 1e3:.0f} | {theirs * 1e3:.0f} | {theirs / ours:.2f} |")
    print("\n| `a @ b` | patched, us | unpatched | ratio |")
    print("| --- | ---: | ---: | ---: |")
    for dtype, size in PATCHED:
        ours, theirs = patched(dtype, size).values()
        name = f"{np.dtype(dtype)}, {size} x {size}"
        print(f"| {name} | {ours * 1e6:.2f} | {theirs * 1e6:.2f} | {theirs / ours:.2f} |")


if __name__ == "__main__":
    main()
