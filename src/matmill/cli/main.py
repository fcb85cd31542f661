"""The command line."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

import matmill
from matmill.cli import bench, info, weights


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="matmill", description=matmill.__doc__)
    parser.add_argument("--version", action="version", version=matmill.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the CPU, the target, the threads and the kernel cache")
    timing = commands.add_parser("bench", help="time checked products against NumPy")
    timing.add_argument(
        "weights", nargs="?", type=Path, help="a safetensors file: use its matrices, in each format"
    )
    timing.add_argument(
        "--rows", type=int, default=16, help="rows to multiply the weights by (default: 16)"
    )
    arguments = parser.parse_args(argv)

    console = Console(markup=False, emoji=False, highlight=False)
    try:
        if arguments.command == "info":
            info.show(console)
        elif arguments.weights:
            weights.compare_formats(console, arguments.weights, arguments.rows)
        else:
            bench.compare_with_numpy(console)
    except (OSError, ValueError, MemoryError) as error:
        parser.exit(1, f"matmill: {weights.printable(str(error))}\n")
    except KeyboardInterrupt:
        parser.exit(130)
