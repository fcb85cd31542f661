"""`matmill pack`: a file of weights in, a file of packed weights out."""

import json
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console
from rich.filesize import decimal

import matmill as mm
from matmill.cli.display import is_matrix, printable, relative_error, table_of, with_progress
from matmill.weights.files.native import save_each

#: The error is measured on this many output channels, evenly spread.
_CHECKED_CHANNELS = 512


class Choice(NamedTuple):
    """Which tensors to pack, and how."""

    format: str
    activations: str | None
    include: Sequence[str]
    exclude: Sequence[str]
    #: Whether plain matrices are stored (n, k), as PyTorch's Linear has them, or else (k, n).
    transposed: bool

    def covers(self, name: str) -> bool:
        def matches(patterns: Sequence[str]) -> bool:
            return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)

        return matches(self.include or ["*"]) and not matches(self.exclude)


def convert(console: Console, source: Path, destination: Path, choice: Choice) -> None:
    tensors = mm.load(source)
    table = table_of(["tensor", "k x n"], ["before", "after", "error"])

    def items() -> Iterator[tuple[str, Any]]:
        for name in with_progress(console, list(tensors), "Packing"):
            tensor = tensors[name]
            if choice.covers(name) and is_matrix(tensor):
                try:
                    packed, error = _packed(tensor, choice)
                except ValueError as cause:
                    raise ValueError(f"tensor {name!r}: {cause}") from None
                sizes = decimal(tensor.nbytes), decimal(packed.nbytes)
                shape = " x ".join(map(str, packed.shape))
                table.add_row(printable(name), shape, *sizes, f"{error:.1e}")
                tensor = packed
            yield name, tensor
        if not table.row_count:
            raise ValueError(f"no matrix of floats in {source} is chosen, so nothing was written")

    metadata = {k: v if isinstance(v, str) else json.dumps(v) for k, v in tensors.metadata.items()}
    before = decimal(source.stat().st_size)
    save_each(destination, tensors.keys(), items(), metadata)
    console.print(table)
    console.print(
        f"Packed {table.row_count} of {len(tensors)} tensors as {choice.format}: "
        f"{before} became {decimal(destination.stat().st_size)} in {printable(str(destination))}."
    )


def _packed(tensor: Any, choice: Choice) -> tuple[mm.Packed, float]:
    """The matrix in the chosen format, and the relative error of its values."""
    side = "rhs"
    if not isinstance(tensor, mm.Packed):
        values = tensor.T if choice.transposed else tensor
    elif tensor.format == choice.format:
        return tensor.with_activations(choice.activations or tensor.activations), 0.0
    else:
        values, side = tensor.unpack(), tensor.side
    packed = mm.pack(values, choice.format, side=side, activations=choice.activations)
    lines = values.T if side == "rhs" else values
    checked = np.arange(0, len(lines), 1 + len(lines) // _CHECKED_CHANNELS)
    return packed, relative_error(packed.channels(checked), lines[checked].astype(np.float64))
