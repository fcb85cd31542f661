"""The programs of `science.py` under `fuse`, unchanged, beside NumPy and `jax.jit`.

    python -m benchmarks.ordinary [PATTERN]

Calls take turns among a few sets of data. JAX gets the same source with its own `np` and `scipy`,
and its arrays are made beforehand. It refuses stores, masks and branches on values.
"""

import itertools
import re
import statistics
import sys
import time
import types
from collections.abc import Callable

import jax
import jax.scipy.stats
import numpy as np

import matmill as mm
from benchmarks.harness import OURS, Contestant, race
from benchmarks.science import PROGRAMS
from benchmarks.tables import head, line, marked, print_title, ratio_cell

ROUNDS, DATASETS = 5, 3
SHARE_BAR, MEAN_BAR, WORST_BAR = 0.7, 4, 0.85
#: A function that does not gain has found that out after so many calls.
WARM_UP = 30


def in_turns(function: Callable, datasets: list[tuple]) -> Contestant:
    turns = itertools.cycle(datasets)
    return lambda: function(*next(turns))


def check(result: object, expected: object) -> None:
    for ours, theirs in zip(*map(jax.tree.leaves, (result, expected)), strict=True):
        tolerance = 1e-4 if np.asarray(theirs).dtype == np.float32 else 1e-8
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def with_jax(function: Callable, datasets: list[tuple]) -> Contestant | None:
    """Numbers are static there, which only helps it."""
    names = {**function.__globals__, "np": jax.numpy, "scipy": jax.scipy}
    static = [i for i, x in enumerate(datasets[0]) if not isinstance(x, np.ndarray)]
    compiled = jax.jit(types.FunctionType(function.__code__, names), static_argnums=static)
    given = [
        [x if i in static else jax.numpy.asarray(x) for i, x in enumerate(xs)] for xs in datasets
    ]
    try:
        results = [compiled(*xs) for xs in given]
    except (TypeError, IndexError, NotImplementedError):
        return None
    check(results[0], function(*datasets[0]))
    return in_turns(lambda *xs: jax.block_until_ready(compiled(*xs)), given)


def extent(fused: Callable, arguments: tuple) -> str:
    explanation = mm.explain(fused, *arguments)
    if not explanation.plans:
        return "no"
    return "wholly" if len(explanation.plans) == len(explanation.steps) else "partly"


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    print_title("ordinary NumPy programs")
    print(head("program", "fused", "first call, s:", "NumPy, ms:", "`fuse`:", "`jax.jit`:"))
    ratios, extents, of_jax = [], [], {}
    for function, make in PROGRAMS.items():
        if not re.search("".join(sys.argv[1:]), function.__name__):
            continue
        datasets = [make(np.random.default_rng(seed)) for seed in range(DATASETS)]
        fused, start = mm.fuse(function), time.perf_counter()
        fused(*datasets[0])
        first = time.perf_counter() - start
        for arguments in datasets:
            check(fused(*arguments), function(*arguments))
        for arguments in itertools.islice(itertools.cycle(datasets), WARM_UP):
            fused(*arguments)
        contestants = {OURS: in_turns(fused, datasets), "NumPy": in_turns(function, datasets)}
        if peer := with_jax(function, datasets):
            contestants["JAX"] = peer
        times = race(contestants, ROUNDS, repeats=False)
        ratios.append(times["NumPy"] / times[OURS])
        extents.append(extent(fused, datasets[0]))
        if peer:
            of_jax[len(ratios) - 1] = times["NumPy"] / times["JAX"]
        name, theirs = function.__name__.replace("_", " "), of_jax.get(len(ratios) - 1)
        figures = f"{first:.2f}", f"{times['NumPy'] * 1e3:.2f}", ratio_cell(ratios[-1], WORST_BAR)
        print(
            line(name, extents[-1], *figures, f"{theirs:.2f}" if theirs else "refused"), flush=True
        )

    share, mean = extents.count("wholly") / len(extents), statistics.geometric_mean
    whole = marked(f"{share:.0%} wholly", share < SHARE_BAR)
    print(line("geometric mean", whole, "", "", ratio_cell(mean(ratios), MEAN_BAR), ""))
    if of_jax:
        both = (f"{mean(x):.2f}" for x in ([ratios[i] for i in of_jax], of_jax.values()))
        print(line(f"of the {len(of_jax)} that JAX runs", "", "", "", *both))


if __name__ == "__main__":
    main()
