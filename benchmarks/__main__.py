"""Run suites beside the peers, print Markdown tables and draw a chart."""

import argparse
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

import matmill as mm
from benchmarks import suites
from benchmarks.suites import SUITES
from benchmarks.tables import print_title


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; default: all"
    )
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, mm.get_num_threads()}))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", metavar="REGEX", help="just the cases that match")
    parser.add_argument("--shapes", type=int, default=100, help="of each type, in the sweep")
    parser.add_argument("--seed", type=int, default=0, help="of the sweep's shapes")
    parser.add_argument("--chart", type=Path, default="speed.svg", help="default: %(default)s")
    parser.add_argument("--save", type=Path, metavar="FILE", help="the results, and draw no chart")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite is called {unknown.pop()}")

    torch.set_grad_enabled(False)
    results = {}
    for name in arguments.suites or SUITES:
        for threads in arguments.threads:
            torch.set_num_threads(threads)
            with threadpool_limits(threads), mm.num_threads(threads):
                print_title(name)
                if figures := suites.run(SUITES[name], threads, arguments):
                    results[name, threads] = figures
    if not results:
        parser.error(f"no case matches {arguments.only}")
    print("\n" + suites.summary(results, ranked=True))
    if arguments.save:
        suites.save(results, arguments.save)
    else:
        suites.draw(results, arguments.chart)


main()
