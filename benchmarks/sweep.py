"""The suite sweep: random shapes, of which the worst are listed."""

import re
import statistics

import numpy as np
import torch

import matmill as mm
from benchmarks import peers
from benchmarks.harness import OURS, paired, pause, sample

TYPES = ("float32", "float64", "bfloat16", "float16", "int8")
#: Shapes that take turns with each contestant between two long pauses.
_TOGETHER = 20
_LISTED = 5


def contestants_for(rng: np.random.Generator, values: np.ndarray) -> tuple[str, dict]:
    m, k, n = np.rint(4096 ** rng.random(3)).astype(int).tolist()
    orders = rng.choice(["C", "F"], 2).tolist()
    a = values[: m * k].reshape((m, k), order=orders[0]).copy("K")
    b = values[-k * n :].reshape((k, n), order=orders[1]).copy("K")
    ta, tb = peers.tensor(a), peers.tensor(b)
    if values.dtype == np.int8:
        contestants = {
            OURS: lambda: mm.matmul(a, b, dtype=np.int32),
            "PyTorch": lambda: torch._int_mm(ta, tb),
        }
    else:
        contestants = {OURS: lambda: mm.matmul(a, b), "PyTorch": lambda: torch.mm(ta, tb)}
        if values.itemsize >= 4 or m * k * n < 1 << 14:  # NumPy has only plain loops for halves.
            contestants["NumPy"] = lambda: np.matmul(a, b)
    exact = a[-9:].astype(float) @ b.astype(float)
    if np.abs(contestants[OURS]()[-9:].astype(float) - exact).max() > 0.01 * np.abs(exact).max():
        raise SystemExit(f"{values.dtype} {m, k, n} is wrong")
    return f"{m, k, n} {''.join(orders)}", contestants


def ratios_for(dtype: str, shapes: int, rounds: int, seed: int) -> dict[str, tuple[float, float]]:
    """For each shape, the fastest peer's time over ours, and ours."""
    rng = np.random.default_rng(seed)
    values = (rng.standard_normal(4096 * 4096, np.float32) * 3).astype(dtype)
    results, together = {}, _TOGETHER if mm.get_num_threads() > 1 else 1
    for first in range(0, shapes, together):
        cases = dict(contestants_for(rng, values) for _ in range(min(together, shapes - first)))
        times = {name: {who: [] for who in contestants} for name, contestants in cases.items()}
        for _ in range(rounds):
            for who in (OURS, "PyTorch", "NumPy"):
                pause()
                for name, contestants in cases.items():
                    hopeless = who != OURS and min(times[name].get(who, []), default=0) > 3 * min(
                        times[name][OURS]
                    )
                    if who in contestants and not hopeless:
                        times[name][who].append(sample(contestants[who], seconds=0.002))
        for name, samples in times.items():
            ours, *others = paired(samples).values()
            results[name] = min(others) / ours, ours
    return results


def report(only: str, shapes: int, rounds: int, seed: int) -> dict[str, float]:
    """Print a row for each type that matches `only`, and give every shape's ratio."""
    print("| type | geometric mean | the worst: (m, k, n), orders, ratio, us |")
    print("| --- | ---: | --- |")
    ratios = {}
    for dtype in (dtype for dtype in TYPES if re.search(only, dtype)):
        results = ratios_for(dtype, shapes, rounds, seed)
        listed = "; ".join(
            f"{name} {results[name][0]:.2f}, {results[name][1] * 1e6:.1f}"
            for name in sorted(results, key=results.__getitem__)[:_LISTED]
        )
        mean = statistics.geometric_mean(ratio for ratio, _ in results.values())
        print(f"| {dtype} | {mean:.2f} | {listed} |", flush=True)
        ratios |= {f"{dtype} {name}": ratio for name, (ratio, _) in results.items()}
    return ratios
