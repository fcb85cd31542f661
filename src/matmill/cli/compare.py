"""`matmill bench WEIGHTS`: speed, size and error of each format on the user's own matrices."""

import contextlib
import math
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.filesize import decimal

import matmill as mm
from matmill.cli import display
from matmill.formats.catalog import FORMATS
from matmill.formats.elements import Array
from matmill.weights.files.mapping import Weights

_MOST_SHAPES = 4
_MOST_ROWS = 1 << 14
#: The error is measured on this many output channels, so that no float64 copy is large.
_CHECKED_CHANNELS = 2048


def compare_formats(console: Console, path: Path, rows: int) -> None:
    if not 1 <= rows <= _MOST_ROWS:
        raise ValueError(f"--rows is {rows}, but must be from 1 to {_MOST_ROWS}")
    tensors = mm.load(path)
    groups = _matrices_by_shape(tensors)
    table = display.table_of(
        ["matrix", "format"], ["time", "speed-up", "size", "error"], display.machine()
    )
    for names in display.with_progress(console, groups[:_MOST_SHAPES], "Timing"):
        weight = tensors[names[0]]
        if isinstance(weight, mm.Packed):
            weight = (weight.T if weight.side == "rhs" else weight).unpack()
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        labels = [display.printable(names[0]), f"{weight.shape}{others}"]
        for figures in _measure(weight, rows):
            table.add_row(labels.pop(0) if labels else "", *figures)
        table.add_section()
    table.caption = (
        f"{rows} random float32 rows times each (n, k) matrix. "
        "The error is relative to the float64 product."
    )
    if groups[_MOST_SHAPES:]:
        table.caption += f" These are the largest {_MOST_SHAPES} of {len(groups)} shapes."
    console.print(table)


def _matrices_by_shape(tensors: Weights) -> list[list[str]]:
    """The names of the float matrices, grouped by shape, the group with the most weights first."""
    groups = defaultdict(list)
    for name in sorted(tensors):
        with contextlib.suppress(ValueError):  # A type that is not supported.
            if display.is_matrix(tensor := tensors[name]):
                groups[tensor.shape].append(name)
    if not groups:
        raise ValueError(f"{tensors.path} holds no matrix of floats")
    return [groups[shape] for shape in sorted(groups, key=lambda s: -math.prod(s) * len(groups[s]))]


def _measure(weight: Array, rows: int) -> list[list[str]]:
    """A row of the table for NumPy in float32, and one for each format."""
    x = np.random.default_rng(0).standard_normal((rows, weight.shape[1]), np.float32)
    exact = x.astype(np.float64) @ weight[:_CHECKED_CHANNELS].T.astype(np.float64)
    operands: dict[str, Any] = {"NumPy": weight.astype(np.float32).T}
    operands |= {name: mm.pack(weight.T, name) for name in FORMATS}
    times = display.race([partial(np.matmul, x, w) for w in operands.values()], rounds=2)
    table = []
    for (name, w), seconds in zip(operands.items(), times, strict=True):
        error = display.relative_error((x @ w)[:, :_CHECKED_CHANNELS], exact)
        speed = display.duration(seconds), f"{times[0] / seconds:.1f}x"
        table.append([name, *speed, decimal(w.nbytes), f"{error:.0e}"])
    return table
