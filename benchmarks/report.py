"""Measure some tables of docs/benchmarks.md, and write them there.

python -m benchmarks.report [TABLE ...]

Each is a process of its own, of under ten minutes, and names its commit and CPU. A suite is a table
too. The chart is drawn again once build/report has the results of every suite.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

import matmill as mm
from benchmarks import suites
from benchmarks.tables import head, line, machine, number_in, rows_in, tables_in
from matmill.targets import host

ROOT = Path(__file__).parent.parent
PAGE, README, RESULTS = (
    ROOT / "docs" / "benchmarks.md",
    ROOT / "README.md",
    ROOT / "build" / "report",
)
MEASURED = ("src", "examples")
#: The module that prints each, and its arguments.
TABLES = {
    "onnx": "onnx_models",
    "vision": "vision",
    "vision-avx2": "vision 1$",
    "1B": "decoders 1B",
    "135M": "decoders 135M",
    "experts": "decoders experts",
    "generation": "generation",
    "context": "generation context",
    "compiled-encoders": "models encoders",
    "compiled-others": "models others",
    "compiled-decoder": "models decoder",
    **{name: name for name in "lengths exported jobs startup torch_costs beside_numpy".split()},
    **{
        name: name
        for name in "ordinary recurrent layers costs programs growth planner cores".split()
    },
}
_ONE_STREAM = r", \d+ tokens after"
#: The rows of the README: the way in, the work, and the table and the jobs that show it.
HEADLINES = [
    ("ONNX", "MiniLM: queries, and batches", "onnx", "^MiniLM,"),
    ("ONNX", "the same, quantized", "onnx", "^MiniLM quantized"),
    ("ONNX", "text in images, and speech", "onnx", "PP-OCR|Silero|Piper"),
    ("ONNX", "ResNet-50 and ViT", "onnx", "ResNet|ViT"),
    ("PyTorch, exported", "MiniLM", "lengths", "`export`"),
    ("`torch.compile`", "MiniLM", "lengths", "`torch.compile`"),
    ("`torch.compile`", "SmolLM2: decoding", "compiled-decoder", "after"),
    ("`matmill.llm`", "SmolLM2: prompts", "135M", "prompts"),
    ("`matmill.llm`", "SmolLM2: decoding", "135M", _ONE_STREAM),
    ("`matmill.llm`", "SmolLM2: 8 streams", "135M", "streams"),
    ("`matmill.llm`", "1B parameters: prompts", "1B", "prompts"),
    ("`matmill.llm`", "1B parameters: decoding", "1B", _ONE_STREAM),
    ("`matmill.llm`", "1B parameters: 8 streams", "1B", "streams"),
    ("`matmill.llm`", "a mixture of experts: 1 and 8 streams", "experts", "after"),
    ("NumPy under `fuse`", "MiniLM", "lengths", "`fuse`"),
]


def git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()


def output_of(*arguments: object, **variables: str) -> str:
    command = [sys.executable, "-X", "utf8", "-m", *map(str, arguments)]
    return subprocess.check_output(command, cwd=ROOT, encoding="utf-8", env=os.environ | variables)


def section(name: str) -> re.Pattern:
    return re.compile(rf"(?<=<!-- {name} -->\n).*?(?=\n<!-- end -->)", re.DOTALL)


def read(name: str) -> str:
    return section(name).search(PAGE.read_text("utf-8"))[0]


def write(path: Path, name: str, text: str) -> None:
    path.write_text(section(name).sub(lambda _: text, path.read_text("utf-8"), 1), "utf-8")


def measure_table(name: str, commit: str) -> None:
    module, *arguments = TABLES[name].split()
    hiding = {"LD_PRELOAD": str(ROOT / "build" / "avx2_only.so")} if name.endswith("avx2") else {}
    output = output_of(f"benchmarks.{module}", *arguments, **hiding)
    tables = tables_in(output)[-1:] if name == "cores" else tables_in(output)
    lacks = "".join(re.findall(r"^###.*?(, without [^,]*)", output, re.MULTILINE))
    cpu = f"{host.name()}, held to avx2" if hiding else machine()
    caption = f"Commit {commit}, {mm.get_num_threads()} threads, {cpu}{lacks}."
    write(PAGE, name, "\n\n".join([*tables, caption]))


def measure_suite(name: str, commit: str) -> None:
    RESULTS.mkdir(parents=True, exist_ok=True)
    output_of("benchmarks", name, "--save", RESULTS / f"{name}.json")
    new = suites.summary(suites.load(RESULTS / f"{name}.json"), ranked=False).splitlines()[2:]
    rows, order = read("suites").splitlines(), list(suites.SUITES)

    def suite_of(row: str) -> int:
        return order.index(re.search(r"[\w-]+", row)[0])

    kept = [row for row in rows[2:] if suite_of(row) != order.index(name)]
    kept += [f"{row} {commit}, {machine()} |" for row in new]
    write(PAGE, "suites", "\n".join([*rows[:2], *sorted(kept, key=suite_of)]))
    if all((RESULTS / f"{suite}.json").exists() for suite in order):
        results = {
            key: x for suite in order for key, x in suites.load(RESULTS / f"{suite}.json").items()
        }
        suites.draw(results, PAGE.with_name("speed.svg"))


def headlines() -> str:
    lines = [head("way in", "work", "fastest peers", "matmill's speed over theirs:")]
    for way, work, table, jobs in HEADLINES:
        rows = [x for x in rows_in(tables_in(read(table))[0]) if re.search(jobs, x["job"])]
        peers = sorted({row["peer"].partition(",")[0] for row in rows})
        ratios = sorted(number_in(row["ratio"]) for row in rows)
        span = " to ".join(dict.fromkeys(f"{x:.2f}" for x in (ratios[0], ratios[-1])))
        lines.append(line(way, work, ", ".join(peers), span))
    return "\n".join(lines)


def main() -> None:
    names = [*TABLES, *suites.SUITES]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "tables", nargs="*", metavar="TABLE", help=f"{', '.join(names)}; default: all"
    )
    wanted = parser.parse_args().tables or names
    if unknown := set(wanted) - set(names):
        parser.error(f"no table is called {unknown.pop()}")
    if changed := git("status", "--porcelain", *MEASURED):
        raise SystemExit(f"The figures name their commit, so commit these first:\n{changed}")
    commit = git("log", "-1", "--format=%h", "--", *MEASURED)
    for name in wanted:
        print(f"Measuring {name}", flush=True)
        (measure_table if name in TABLES else measure_suite)(name, commit)
    write(README, "headlines", headlines())


if __name__ == "__main__":
    main()
