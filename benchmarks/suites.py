"""The suites of single operations, their bars, and how their results stand."""

import argparse
import json
import re
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from benchmarks import (
    ceilings,
    chart,
    convolutions,
    floats,
    fused,
    ik_peer,
    permutations,
    quantized,
    rows,
    search,
    sweep,
    tensors,
)
from benchmarks.harness import OURS, Case, race, wrong_results
from benchmarks.tables import head, line, machine, marked


class Suite(NamedTuple):
    #: From the number of threads.
    cases: Callable[[int], Iterable[Case]] | None
    #: The bars: for the geometric mean, the worst case, and the least share of a ceiling.
    mean: float
    worst: float
    share: float = 0


SUITES = {
    "plain": Suite(floats.plain, 1.5, 0.95),
    "f32": Suite(floats.f32, 1.1, 0.95),
    "half": Suite(floats.half, 1.3, 1.0),
    "fused": Suite(fused.fused, 1.25, 1.0),
    "int8": Suite(quantized.int8, 1.25, 0.95),
    "blocks": Suite(quantized.blocks, 1.15, 0.95),
    "permute": Suite(permutations.permute, 4.5, 1.0, share=0.3),
    "sweep": Suite(None, 1.4, 0.9),
    "contract": Suite(tensors.contract, 1.2, 0.95),
    "conv": Suite(convolutions.conv, 1.25, 0.9),
    "conv-direct": Suite(convolutions.conv_direct, 1.0, 0.85),
    "geometries": Suite(convolutions.geometries, 0, 0.7),
    "rows": Suite(rows.rows, 1.3, 1.0),
    "attention": Suite(rows.attention, 1.3, 1.0),
    "search": Suite(search.search, 1.7, 1.0),
}


class Result(NamedTuple):
    case: str
    #: The time of the fastest right peer, over ours.
    ratio: float
    #: Of the ceiling, if the suite measures one.
    share: float | None = None


#: By suite and number of threads.
Results = dict[tuple[str, int], list[Result]]


def report(cases: Iterable[Case], threads: int, rounds: int) -> list[Result]:
    """Print a row for each case. A peer that is wrong is shown, but sets no bar."""
    print("| case | matmill, us | fastest peer | its us | ratio | share of ceiling |")
    print("| --- | ---: | --- | ---: | ---: | ---: |")
    results = []
    for case in cases:
        wrong = wrong_results(case)
        if OURS in wrong:
            raise SystemExit(f"{case.name}: matmill's error is {wrong[OURS]:.2g}")
        if case.contestants.keys() == {OURS, *wrong}:
            print(f"| {case.name} | | none is right or has it | | | |")
            continue
        times = race(case.contestants | case.copies, rounds, {*wrong, *case.copies})
        ours, copies = times.pop(OURS), [times.pop(name) for name in case.copies]
        peer = min(times.keys() - wrong.keys(), key=times.__getitem__)
        floor, ceiling = (min(copies), "a copy") if copies else least_seconds(case, threads)
        results.append(Result(case.name, times[peer] / ours, floor / ours))
        others = "".join(
            f"; {name} is wrong by {error:.0e} in {times[name] * 1e6:.1f} us"
            for name, error in wrong.items()
        )
        print(
            f"| {case.name} | {ours * 1e6:.1f} | {peer}{others} | {times[peer] * 1e6:.1f} "
            f"| {times[peer] / ours:.2f} | {floor / ours:.0%} of {ceiling} |",
            flush=True,
        )
    return results


def least_seconds(case: Case, threads: int) -> tuple[float, str]:
    """The time that the hardware allows, and what sets it."""
    peak = case.multiply_adds / ceilings.multiply_adds_per_second(case.dot, threads)
    return max((peak, "peak"), (ceilings.seconds_to_read(case.nbytes, threads), "memory"))


def standing(suite: Suite, results: list[Result]) -> tuple[float, list[str]]:
    """The least of a suite's figures over its bar, and its cells."""

    def cell(figure: float, bar: float, style: str = ".2f") -> str:
        return marked(f"{figure:{style}}", round(figure, 2) < bar) + f" ({bar:{style}})" * bool(bar)

    mean = statistics.geometric_mean(result.ratio for result in results)
    worst = min(results, key=lambda result: result.ratio)
    least = min((result.share for result in results if result.share), default=0)
    figures = [(mean, suite.mean), (worst.ratio, suite.worst), (least, suite.share)]
    below = f"{sum(round(result.ratio, 2) < suite.worst for result in results)} of {len(results)}"
    cells = [cell(*figures[0]), cell(*figures[1]), worst.case, below]
    cells.append(cell(*figures[2], ".0%") if least else "")
    return min(figure / bar for figure, bar in figures if bar), cells


def summary(results: Results, ranked: bool) -> str:
    """Every suite against its bars. If it is `ranked`, the furthest behind comes first."""
    figures = "mean (bar):", "worst (bar):", "which", "below it:", "least of ceiling:"
    lines = [head("suite", "threads:", *figures)]
    standings = {key: standing(SUITES[key[0]], cases) for key, cases in results.items()}
    for name, threads in sorted(standings, key=standings.__getitem__) if ranked else standings:
        lacks = f", without {ik_peer.NAME}" if name == "blocks" and not ik_peer.library() else ""
        lines.append(line(name + lacks, threads, *standings[name, threads][1]))
    return "\n".join(lines)


def draw(results: Results, path: Path) -> None:
    ratios = {key: [result.ratio for result in cases] for key, cases in results.items()}
    chart.draw(ratios, f"matmill on {machine()}", path)


def save(results: Results, path: Path) -> None:
    path.write_text(json.dumps([*results.items()]), "utf-8")


def load(path: Path) -> Results:
    pairs = json.loads(path.read_text("utf-8"))
    return {tuple(key): [Result(*case) for case in cases] for key, cases in pairs}


def run(suite: Suite, threads: int, arguments: argparse.Namespace) -> list[Result]:
    if suite.cases is None:
        shapes = sweep.report(arguments.only, arguments.shapes, arguments.rounds, arguments.seed)
        return [Result(*pair) for pair in shapes.items()]
    cases = (case for case in suite.cases(threads) if re.search(arguments.only, case.name))
    return report(cases, threads, arguments.rounds)
