"""The chart: a dot for each case, at its speed over that of its fastest peer."""

import statistics
from pathlib import Path

from matplotlib import pyplot, ticker

_COLOURS = ("#0072b2", "#d55e00", "#009e73")


def draw(ratios: dict[tuple[str, int], list[float]], title: str, path: Path) -> None:
    """`ratios` is by suite and number of threads."""
    suites = list(dict.fromkeys(suite for suite, _ in ratios))
    counts = sorted({threads for _, threads in ratios})
    figure, axes = pyplot.subplots(figsize=(8, 1.4 + 0.4 * len(suites)), layout="constrained")
    for (suite, threads), cases in ratios.items():
        place = counts.index(threads)
        y = suites.index(suite) + 0.64 * ((place + 0.5) / len(counts) - 0.5)
        label = f"{threads} thread{'s' * (threads > 1)}" if suite == suites[0] else None
        colour = _COLOURS[place % len(_COLOURS)]
        axes.scatter(cases, [y] * len(cases), 16, colour, alpha=0.6, linewidths=0, label=label)
        axes.scatter(statistics.geometric_mean(cases), y, 110, "black", marker="|")
    axes.axvline(1, color="grey", linewidth=1, zorder=0)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}x"))
    axes.set_xlabel("speed over the fastest peer: a dot for each case, a stroke for the mean")
    axes.set_yticks(range(len(suites)), suites)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(title, loc="left")
    figure.legend(frameon=False, loc="outside lower center", ncols=len(counts))
    with pyplot.rc_context({"svg.fonttype": "none", "svg.hashsalt": "matmill"}):
        figure.savefig(path, metadata={"Date": None})
