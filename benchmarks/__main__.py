"""Run suites beside the peers, print Markdown tables and draw a chart."""

import argparse
import re
import statistics
from collections.abc import Iterable
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

import matmill as mm
from benchmarks import (
    ceilings,
    chart,
    floats,
    fused,
    permutations,
    quantized,
    rows,
    search,
    tensors,
)
from benchmarks.harness import OURS, Case, race, wrong_results
from matmill.targets import host, selection

#: Each suite's cases, and its bars for the geometric mean and for the worst case.
SUITES = {
    "plain": (floats.plain, 1.3, 0.9),
    "f32": (floats.f32, 1.1, 0.9),
    "half": (floats.half, 1.25, 0.95),
    "fused": (fused.fused, 1.2, 0.95),
    "int8": (quantized.int8, 1.2, 0.9),
    "blocks": (quantized.blocks, 1.8, 1.0),
    "permute": (permutations.permute, 3.5, 1.0),
    "contract": (tensors.contract, 1.3, 0.9),
    "conv": (tensors.conv, 1.0, 0.7),
    "rows": (rows.rows, 1.3, 1.0),
    "attention": (rows.attention, 1.3, 1.0),
    "search": (search.search, 1.7, 1.0),
}


def report(cases: Iterable[Case], threads: int, rounds: int) -> list[tuple[float, float]]:
    """Print a row for each case. Give its ratio to the fastest peer and share of the ceiling."""
    print("| case | matmill, us | fastest peer | its us | ratio | share of ceiling |")
    print("| --- | ---: | --- | ---: | ---: | ---: |")
    results = []
    for case in cases:
        wrong = wrong_results(case)
        if OURS in wrong:
            raise SystemExit(f"{case.name}: matmill's error is {wrong[OURS]:.2g}")
        times = race(case.contestants, rounds)
        ours = times.pop(OURS)
        peer = min(times, key=times.__getitem__)
        floor, ceiling = least_seconds(case, threads, rounds)
        results.append((times[peer] / ours, floor / ours))
        caveat = f" (wrong by {wrong[peer]:.0e})" if peer in wrong else ""
        print(
            f"| {case.name} | {ours * 1e6:.1f} | {peer}{caveat} | {times[peer] * 1e6:.1f} "
            f"| {times[peer] / ours:.2f} | {floor / ours:.0%} of {ceiling} |",
            flush=True,
        )
    return results


def least_seconds(case: Case, threads: int, rounds: int) -> tuple[float, str]:
    """The time that the hardware allows, and what sets it."""
    if case.copies:
        return min(race(case.copies, rounds).values()), "a copy"
    peak = case.multiply_adds / ceilings.multiply_adds_per_second(case.dot, threads)
    return max((peak, "peak"), (ceilings.seconds_to_read(case.nbytes, threads), "memory"))


def summarize(results: dict[tuple[str, int], list[tuple[float, float]]]) -> None:
    """A figure that misses its bar is in italics."""
    print("\n| suite | threads | geometric mean | bar | worst | bar | share of ceiling |")
    print("| --- | ---: | ---: | ---: | ---: | ---: | ---: |")
    for (name, threads), cases in results.items():
        ratios, shares = zip(*cases, strict=True)
        figures = zip(
            (statistics.geometric_mean(ratios), min(ratios)), SUITES[name][1:], strict=True
        )
        cells = [(f"{x:.2f}" if x >= bar else f"*{x:.2f}*") + f" | {bar}" for x, bar in figures]
        share = statistics.geometric_mean(shares)
        print(f"| {name} | {threads} | {' | '.join(cells)} | {share:.0%} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; default: all"
    )
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, mm.get_num_threads()}))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", metavar="REGEX", help="just the cases that match")
    parser.add_argument("--chart", type=Path, default="speed.svg", help="default: %(default)s")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite is called {unknown.pop()}")

    torch.set_grad_enabled(False)
    machine, results = f"{selection.current()}, {host.name()}", {}
    for name in arguments.suites or SUITES:
        for threads in arguments.threads:
            print(f"\n### {name}, {threads} thread(s), {machine}\n")
            torch.set_num_threads(threads)
            with threadpool_limits(threads), mm.num_threads(threads):
                suite = SUITES[name][0](threads)
                cases = (case for case in suite if re.search(arguments.only, case.name))
                if figures := report(cases, threads, arguments.rounds):
                    results[name, threads] = figures
    if not results:
        parser.error(f"no case matches {arguments.only}")
    summarize(results)
    ratios = {key: [ratio for ratio, _ in cases] for key, cases in results.items()}
    chart.draw(ratios, f"matmill on {machine}", arguments.chart)


main()
