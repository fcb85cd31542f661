"""Run suites beside the peers, and print a Markdown table for each."""

import argparse
import re
import statistics
from collections.abc import Iterable

import torch
from threadpoolctl import threadpool_limits

import matmill as mm
from benchmarks import ceilings, floats, fused, quantized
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
}


def report(cases: Iterable[Case], threads: int, rounds: int) -> list[float]:
    """Print a row for each case, and give the ratios to the fastest peers."""
    print("| case | matmill, us | fastest peer | its us | ratio | share of ceiling |")
    print("| --- | ---: | --- | ---: | ---: | ---: |")
    ratios = []
    for case in cases:
        wrong = wrong_results(case)
        if OURS in wrong:
            raise SystemExit(f"{case.name}: matmill's error is {wrong[OURS]:.2g}")
        times = race(case.contestants, rounds)
        ours = times.pop(OURS)
        peer = min(times, key=times.__getitem__)
        ratios.append(times[peer] / ours)
        floors = {"memory": ceilings.seconds_to_read(case.nbytes, threads)}
        if case.dot:
            floors["peak"] = case.multiply_adds / ceilings.multiply_adds_per_second(
                case.dot, threads
            )
        ceiling = max(floors, key=floors.__getitem__)
        caveat = f" (wrong by {wrong[peer]:.0e})" if peer in wrong else ""
        print(
            f"| {case.name} | {ours * 1e6:.1f} | {peer}{caveat} | {times[peer] * 1e6:.1f} "
            f"| {ratios[-1]:.2f} | {floors[ceiling] / ours:.0%} of {ceiling} |",
            flush=True,
        )
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; default: all"
    )
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, mm.get_num_threads()}))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", metavar="REGEX", help="just the cases that match")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite is called {unknown.pop()}")

    torch.set_grad_enabled(False)
    for name in arguments.suites or SUITES:
        suite, mean_bar, worst_bar = SUITES[name]
        for threads in arguments.threads:
            print(f"\n### {name}, {threads} thread(s), {selection.current()}, {host.name()}\n")
            torch.set_num_threads(threads)
            with threadpool_limits(threads), mm.num_threads(threads):
                cases = (case for case in suite(threads) if re.search(arguments.only, case.name))
                ratios = report(cases, threads, arguments.rounds)
            if ratios:
                mean, worst = statistics.geometric_mean(ratios), min(ratios)
                print(
                    f"\nGeometric mean {mean:.2f} (bar {mean_bar}), "
                    f"worst {worst:.2f} (bar {worst_bar})."
                )


main()
