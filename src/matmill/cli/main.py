"""The command line, with its two short commands: `info` and `run`."""

import argparse
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import llvmlite
import llvmlite.binding as llvm
import numpy as np
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

import matmill
from matmill.cli import bench, bench_onnx, chat, compare, convert, programs
from matmill.cli.convert import Choice, format_rule
from matmill.cli.display import printable
from matmill.formats.catalog import ACTIVATIONS, FORMATS
from matmill.frontends.ufunc_patch import patch_numpy
from matmill.jit import disk_cache
from matmill.program import converted
from matmill.targets import host, selection
from matmill.typing import CacheFormat


def show(console: Console) -> None:
    caches, kernels, plans = host.caches(), disk_cache.files(), disk_cache.files("plan")
    llvm_version = ".".join(map(str, llvm.llvm_version_info))
    size = decimal(sum(path.stat().st_size for path in (*kernels, *plans)))
    cached = f"{len(kernels)} kernels, {len(plans)} files of plans, {size}"
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    table.add_row("matmill", matmill.__version__)
    libraries = f"NumPy {np.__version__}, llvmlite {llvmlite.__version__}, LLVM {llvm_version}"
    table.add_row("built on", libraries)
    table.add_row("CPU", host.name())
    table.add_row("caches", f"L1 {caches.l1 >> 10} KiB, L2 {caches.l2 >> 10} KiB")
    table.add_row("target", selection.current().name)
    table.add_row("can run", ", ".join(target.name for target in selection.runnable()))
    table.add_row("threads", str(matmill.get_num_threads()))
    table.add_row("kernel cache", f"{disk_cache.directory()} ({cached})")
    models = disk_cache.files("model")
    taken = (
        f"{decimal(sum(path.stat().st_size for path in models))} of {decimal(converted.MOST_BYTES)}"
    )
    table.add_row("converted models", f"{len(models)} in that cache, {taken}")
    console.print(table)


def run_patched(program: Sequence[str], onnx: bool) -> None:
    """The patch stays to the end, for the program's other threads and its exit handlers."""
    script = Path(program[0])
    sys.argv = list(program)
    if not sys.flags.safe_path:  # In place of our own folder. `runpy` adds a folder or an archive.
        sys.path[0] = str(script.resolve().parent)
    patch_numpy()
    if onnx:
        matmill.onnx.patch()
    runpy.run_path(program[0], run_name="__main__")


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    given = parser.parse_args(argv)
    if given.command == "run":  # The program's errors are its own to show.
        if not given.program:
            parser.error("run: name a script")
        if not Path(given.program[0]).exists():
            parser.exit(1, f"matmill: there is no {printable(given.program[0])}\n")
        run_patched(given.program, given.onnx)
        return
    console = Console(markup=False, emoji=False, highlight=False)
    try:
        if given.command == "info" and given.file:
            programs.show_file(console, given.file)
        elif given.command == "info":
            show(console)
        elif given.command == "export":
            programs.export(console, given.source, given.destination, given.format)
        elif given.command == "chat":
            chat.chat(given)
        elif given.command == "prepare":
            programs.prepare(console, given.file, given.bounds)
        elif given.command == "pack":
            patterns = given.include, given.exclude
            choice = Choice(given.format, given.activations, *patterns, given.layout == "nk")
            convert.convert(console, given.source, given.destination, choice)
        elif given.weights:
            compare.compare_formats(console, given.weights, given.rows)
        else:
            bench.compare_with_numpy(console)
            bench_onnx.compare_with_onnx_runtime(console)
    except (
        OSError,
        ValueError,
        ArithmeticError,
        MemoryError,
        NotImplementedError,
        ImportError,
    ) as error:
        parser.exit(1, f"matmill: {printable(str(error))}\n")
    except KeyboardInterrupt:
        parser.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="matmill", description=matmill.__doc__)
    parser.add_argument("--version", action="version", version=matmill.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    about = "show the CPU, the target, the threads and the kernel cache, or else a file"
    add = commands.add_parser("info", help=about).add_argument
    add("file", nargs="?", type=Path, metavar="FILE", help="a program, or weights as for pack")

    add = commands.add_parser("export", help="make a program of a model").add_argument
    add(
        "source",
        metavar="SOURCE",
        help="an .onnx or GGUF file, or the folder or the name of a model of transformers",
    )
    add("destination", metavar="OUT", type=Path, help="for Program.load or matmill.llm.load")
    add("--format", type=str.lower, choices=FORMATS, help="for its weights")

    add = commands.add_parser("chat", help="talk to a language model").add_argument
    about = "a saved or GGUF file, or the folder or the name of a model of transformers"
    add("source", metavar="SOURCE", help=about)
    add("--format", type=str.lower, choices=FORMATS, help="for its weights (default: as they are)")
    add("--context", type=int, help="the most tokens to remember (default: up to 4096)")
    add("--cache", choices=get_args(CacheFormat), default="f16", help="for keys and values")
    add("--system", help="the system's message")
    add("--max-tokens", type=int, default=1024, help="of an answer (default: 1024)")
    add("--temperature", type=float, help="0 is greedy (default: the model's own)")
    add("--seed", type=int, help="to get the same answers again")

    about = "compile a program for this CPU and number of threads, into the kernel cache"
    add = commands.add_parser("prepare", help=about).add_argument
    add("file", type=Path, metavar="FILE", help="a program, or a saved language model")
    about = "the most that each size will be, such as batch=32 length=512"
    add("bounds", nargs="*", type=programs.bound, metavar="NAME=MAX", help=about)

    add = commands.add_parser("bench", help="race NumPy, and any ONNX Runtime").add_argument
    add("weights", nargs="?", type=Path, help="a model, as for pack: time its matrices")
    add("--rows", type=int, default=16, help="rows to multiply the weights by (default: 16)")

    about = "run a Python program, with NumPy's float16 and integer products on matmill"
    add = commands.add_parser(
        "run", help=about, usage="%(prog)s [--onnx] SCRIPT [ARGS ...]"
    ).add_argument
    add("--onnx", action="store_true", help="also run its ONNX Runtime sessions on matmill")
    add("program", nargs=argparse.REMAINDER, metavar="SCRIPT", help="and then its own arguments")

    add = commands.add_parser("pack", help="pack the matrices of a model").add_argument
    about = "a safetensors file or index, a GGUF file or shard, or a folder"
    add("source", metavar="IN", type=Path, help=about)
    add("destination", metavar="OUT", type=Path, help="the file to write, for matmill.load")
    about = f"one of {', '.join(FORMATS)}; may be repeated with patterns, such as '*embed*=q8_0'. "
    about += "Without one, a matrix keeps its values"
    usage = "[PATTERN=]FORMAT"
    add("--format", action="append", default=[], type=format_rule, metavar=usage, help=about)
    add("--activations", choices=ACTIVATIONS, help="how far inputs may be narrowed")
    for option, meaning in (("--include", "pack only"), ("--exclude", "copy as they are")):
        text = f"{meaning} the tensors whose names match, such as '*.mlp.*'; may be repeated"
        add(option, action="append", default=[], metavar="PATTERN", help=text)
    about = "how plain matrices are stored: (n, k) as in PyTorch's Linear (default), or (k, n)"
    add("--layout", choices=("nk", "kn"), default="nk", help=about)
    return parser
