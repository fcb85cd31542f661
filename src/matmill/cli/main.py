"""The command line."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

import matmill
from matmill.cli import bench, compare, convert, info, run
from matmill.cli.choice import Choice, format_rule
from matmill.cli.display import printable
from matmill.formats.catalog import ACTIVATIONS, FORMATS


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    given = parser.parse_args(argv)
    if given.command == "run":  # The program's errors are its own to show.
        if not given.program:
            parser.error("run: name a script")
        if not Path(given.program[0]).exists():
            parser.exit(1, f"matmill: there is no {printable(given.program[0])}\n")
        run.run_patched(given.program)
        return
    console = Console(markup=False, emoji=False, highlight=False)
    try:
        if given.command == "info":
            info.show(console)
        elif given.command == "pack":
            patterns = given.include, given.exclude
            choice = Choice(given.format, given.activations, *patterns, given.layout == "nk")
            convert.convert(console, given.source, given.destination, choice)
        elif given.weights:
            compare.compare_formats(console, given.weights, given.rows)
        else:
            bench.compare_with_numpy(console)
    except (OSError, ValueError, MemoryError) as error:
        parser.exit(1, f"matmill: {printable(str(error))}\n")
    except KeyboardInterrupt:
        parser.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="matmill", description=matmill.__doc__)
    parser.add_argument("--version", action="version", version=matmill.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the CPU, the target, the threads and the kernel cache")

    add = commands.add_parser("bench", help="time checked products against NumPy").add_argument
    add("weights", nargs="?", type=Path, help="a model, as for pack: time its matrices")
    add("--rows", type=int, default=16, help="rows to multiply the weights by (default: 16)")

    about = "run a Python program, with NumPy's float16 and integer products on matmill"
    add = commands.add_parser("run", help=about, usage="%(prog)s SCRIPT [ARGS ...]").add_argument
    add("program", nargs=argparse.REMAINDER, metavar="SCRIPT", help="and then its own arguments")

    add = commands.add_parser("pack", help="pack the matrices of a model").add_argument
    add(
        "source",
        metavar="IN",
        type=Path,
        help="a safetensors file or index, a GGUF file or shard, or a folder",
    )
    add("destination", metavar="OUT", type=Path, help="the file to write, for matmill.load")
    add(
        "--format",
        action="append",
        default=[],
        type=format_rule,
        metavar="[PATTERN=]FORMAT",
        help=f"one of {', '.join(FORMATS)}; may be repeated with patterns, such as '*embed*=q8_0'. "
        "Without one, a matrix keeps its values",
    )
    add("--activations", choices=ACTIVATIONS, help="how far inputs may be narrowed")
    for option, meaning in (("--include", "pack only"), ("--exclude", "copy as they are")):
        text = f"{meaning} the tensors whose names match, such as '*.mlp.*'; may be repeated"
        add(option, action="append", default=[], metavar="PATTERN", help=text)
    add(
        "--layout",
        choices=("nk", "kn"),
        default="nk",
        help="how plain matrices are stored: (n, k) as in PyTorch's Linear (default), or (k, n)",
    )
    return parser
