"""Printing figures as Markdown tables, and reading those again."""

import re
from collections.abc import Callable, Iterable

import matmill as mm
from benchmarks.harness import OURS
from matmill.targets import host, selection

#: What was measured, the figure, and its bar, such as "≤ 3 us" or "≥ 20", if it has one.
Row = tuple[str, str, str]


def machine() -> str:
    return f"{host.name()}, {selection.current()}"


def print_title(title: str) -> None:
    print(f"\n### {title}, {mm.get_num_threads()} thread(s), {machine()}\n")


def line(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def head(*columns: str) -> str:
    """A column whose name ends in a colon is aligned to the right."""
    rules = ["---:" if name.endswith(":") else "---" for name in columns]
    return line(*(name.removesuffix(":") for name in columns)) + "\n" + line(*rules)


def marked(text: str, is_miss: bool) -> str:
    return f"*{text}*" if is_miss else text


def ratio_cell(ratio: float, bar: float | None) -> str:
    return marked(f"{ratio:.2f}", round(ratio, 2) < (bar or 0))


def number_in(text: str) -> float:
    return float(re.search(r"-?[\d.]+", text)[0])


def print_figures(title: str, *parts: Callable[[], Iterable[Row]]) -> None:
    print_title(title)
    print(head("what", "figure:", "bar:"))
    for rows in parts:
        for what, figure, bar in rows():
            excess = number_in(figure) - number_in(bar) if bar else 0
            is_miss = excess < 0 if "≥" in bar else excess > 0
            print(line(what, marked(figure, is_miss), bar), flush=True)


def tables_in(text: str) -> list[str]:
    return [table.strip() for table in re.findall(r"(?:^\|.*\n?)+", text, re.MULTILINE)]


def rows_in(table: str) -> list[dict[str, str]]:
    names, _, *rows = ([x.strip() for x in row[1:-1].split("|")] for row in table.splitlines())
    return [dict(zip(names, row, strict=True)) for row in rows]


#: The head of a table whose rows come from `race_line`.
RACE_COLUMNS = "job", "matmill, ms:", "peer", "its ms:", "ratio:", "bar:", "results"


def race_line(name: str, times: dict[str, float], bar: float | None, quality: str) -> str:
    """`times` has matmill's seconds, and each peer's."""
    peer = min(times.keys() - {OURS}, key=times.__getitem__)
    digits = 1 if times[OURS] >= 1e-3 else 2
    figures = f"{times[OURS] * 1e3:.{digits}f}", peer, f"{times[peer] * 1e3:.{digits}f}"
    return line(name, *figures, ratio_cell(times[peer] / times[OURS], bar), bar or "", quality)
