"""Run every suite and model, and write docs/benchmarks.md, its chart and the README's table.

Each part runs in its own process. What it prints is kept under build/report, by commit and CPU,
so a run that was interrupted goes on where it was, and never takes figures from other code.
"""

import re
import string
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import matmill as mm
from benchmarks import suites
from benchmarks.tables import head, line, machine, number_in, rows_in, tables_in
from matmill.targets import host, selection

ROOT = Path(__file__).parent.parent
MEASURED = ("src", "examples")
PEERS = ("numpy", "torch", "onnxruntime", "llama-cpp-python", "faiss-cpu", "llvmlite")
PARTS = ("jobs", "models", "torch_costs", "beside_numpy", "costs", "programs", "growth")
PLANS = ("planner", "cores")
#: The rows of the README: a name, the peer, and the jobs under `fuse` and through `torch.compile`.
HEADLINES = [
    ("MiniLM, float32", "ONNX Runtime, float32", "MiniLM f32", "MiniLM, float32"),
    ("MiniLM, int8", "ONNX Runtime, int8", "MiniLM int8", "MiniLM, int8"),
    ("DistilBERT, float32", "ONNX Runtime, float32", None, "DistilBERT, float32"),
    ("DistilBERT, int8", "ONNX Runtime, int8", None, "DistilBERT, int8"),
    ("ResNet-18; ResNet-50", "ONNX Runtime, float32", "ResNet-18 auto", "ResNet-50"),
    ("ViT and Whisper's encoder", "ONNX Runtime, float32", None, "ViT|Whisper"),
    ("SmolLM2, reading a prompt", "llama.cpp, the same format", "prompt", "prompt"),
    ("SmolLM2, decoding", "llama.cpp, the same format", "after", "static cache"),
    ("the same with a growing cache", "llama.cpp, the same format", None, "growing cache"),
]
_IN_README = re.compile(r"(?<=<!-- make report -->\n).*(?=\n<!-- end -->)", re.DOTALL)


def git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()


def output_of(path: Path, module: str, *arguments: object) -> str:
    """What the module prints, which is kept at `path`."""
    if not path.exists():
        print(f"Measuring {path.stem}", flush=True)
        command = [sys.executable, "-X", "utf8", "-m", module, *map(str, arguments)]
        with (draft := path.with_suffix(".part")).open("wb") as file:
            subprocess.run(command, cwd=ROOT, stdout=file, check=True)
        draft.replace(path)
    return path.read_text("utf-8")


def measure_suites(folder: Path) -> suites.Results:
    results: suites.Results = {}
    for name in suites.SUITES:
        output_of(folder / f"{name}.md", "benchmarks", name, "--save", folder / f"{name}.json")
        results |= suites.load(folder / f"{name}.json")
    return results


def measure_parts(folder: Path) -> dict[str, list[str]]:
    """The tables that each one prints."""
    output_of(folder / "warming.md", "benchmarks.torch_costs")  # It fills the kernel cache.
    return {
        name: tables_in(output_of(folder / f"{name}.md", f"benchmarks.{name}"))
        for name in (*PARTS, *PLANS)
    }


def span(table: str, jobs: str | None) -> str:
    """From the least ratio of the jobs that match to the greatest."""
    if jobs is None:
        return ""
    ratios = [number_in(row["ratio"]) for row in rows_in(table) if re.search(jobs, row["job"])]
    return f"{min(ratios):.2f} to {max(ratios):.2f}"


def headlines(fused: str, compiled: str) -> str:
    lines = [
        f"Whole models, as matmill's speed over the peer's, on {mm.get_num_threads()} threads of "
        f"an {host.name()} with the target `{selection.current()}`:\n",
        head("model", "peer", "NumPy under `fuse`:", "`torch.compile`:"),
    ]
    lines += [line(a, b, span(fused, c), span(compiled, d)) for a, b, c, d in HEADLINES]
    return "\n".join(lines)


def main() -> None:
    if changed := git("status", "--porcelain", *MEASURED):
        raise SystemExit(f"The figures name their commit, so commit these first:\n{changed}")
    commit = git("log", "-1", "--format=%h", "--", *MEASURED)
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in PEERS)
    folder = ROOT / "build" / "report" / re.sub(r"\W+", "-", f"{commit} {machine()}")
    folder.mkdir(parents=True, exist_ok=True)
    tables, results = measure_parts(folder), measure_suites(folder)

    template = string.Template(Path(__file__).with_suffix(".md").read_text("utf-8"))
    page = template.substitute(
        {name: "\n\n".join(each) for name, each in tables.items()},
        commit=commit,
        cpu=host.name(),
        target=selection.current(),
        threads=mm.get_num_threads(),
        versions=versions,
        jobs=tables["jobs"][-1],
        jobs_on_one_thread=tables["jobs"][0],
        cores=tables["cores"][-1],
        suites=suites.summary(results, ranked=False),
    )
    (ROOT / "docs" / "benchmarks.md").write_text(page, "utf-8")
    suites.draw(results, ROOT / "docs" / "speed.svg")
    readme, table = ROOT / "README.md", headlines(tables["jobs"][-1], tables["models"][-1])
    readme.write_text(_IN_README.sub(lambda _: table, readme.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    main()
