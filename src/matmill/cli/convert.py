"""`matmill pack`: choose a model's tensors, pack them, and write them to a file."""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from rich.console import Console
from rich.filesize import decimal

import matmill as mm
from matmill.cli.display import printable, relative_error, table_of
from matmill.formats.catalog import FORMATS
from matmill.formats.elements import is_real
from matmill.progress import shown
from matmill.typing import Format, Narrowing, Side
from matmill.weights.files import settings
from matmill.weights.files.checkpoints import Checkpoint, Layer, Reader, naming
from matmill.weights.files.container import Member
from matmill.weights.files.mapping import Weights
from matmill.weights.files.native import save_each
from matmill.weights.files.shards import numbered_like
from matmill.weights.mapped import release

#: The error is measured on this many output channels, evenly spread.
_CHECKED_CHANNELS = 512
_FLOAT8 = "float8, which is packed only as a matrix of E4M3 or E5M2 with its scales"


class FormatRule(NamedTuple):
    #: None for all the tensors that no pattern matches.
    pattern: str | None
    format: Format


def format_rule(text: str) -> FormatRule:
    """Parse "FORMAT" or "PATTERN=FORMAT"."""
    pattern, equals, format = text.rpartition("=")
    if format.lower() not in FORMATS:
        listed = ", ".join(FORMATS)
        raise argparse.ArgumentTypeError(f"invalid choice: {format!r} (choose from {listed})")
    return FormatRule(pattern if equals else None, cast(Format, format.lower()))


def matches(names: Sequence[str], pattern: str) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


class Choice(NamedTuple):
    """A matrix that is made of several stored tensors goes by its own name and by its codes'."""

    formats: Sequence[FormatRule]
    activations: Narrowing | None
    include: Sequence[str]
    exclude: Sequence[str]
    #: Whether plain matrices are stored (n, k), as PyTorch's Linear has them, or else (k, n).
    transposed: bool

    def why_not(self, names: Sequence[str]) -> str | None:
        if any(matches(names, pattern) for pattern in self.exclude):
            return "excluded by --exclude"
        if not any(matches(names, pattern) for pattern in self.include or ["*"]):
            return "not matched by --include"
        return None

    def format_by_pattern(self, names: Sequence[str]) -> Format | None:
        found = [x.format for x in self.formats if x.pattern and matches(names, x.pattern)]
        return found[-1] if found else None

    @property
    def default_format(self) -> Format | None:
        return next((x.format for x in reversed(self.formats) if x.pattern is None), None)


class _Task(NamedTuple):
    """A tensor of the new file."""

    #: The stored tensors that it is made of.
    members: list[str]
    #: Why it is copied, if that is known before it is read.
    reason: str | None = None
    #: For a quantized layer.
    read: Reader | None = None


def convert(console: Console, source: Path, destination: Path, choice: Choice) -> None:
    tensors = mm.load(source)
    checkpoint = Checkpoint(tensors, int(not choice.transposed))
    layers = list(checkpoint.layers())
    tasks = _tasks(tensors, checkpoint, layers, choice)
    table = table_of(["tensor", "k x n", "format"], ["before", "after", "error"])
    left: dict[str, list[str]] = defaultdict(list)

    def items() -> Iterator[tuple[str, Any]]:
        for name, task in shown(tasks.items(), "Packing", in_logs=True):
            stored = list(map(tensors.stored, task.members))
            if reason := None if task.read else task.reason or _why_unsuitable(stored[0]):
                left[reason].append(name)
                yield name, stored[0]
                continue
            with naming(name):
                tensor = task.read() if task.read else stored[0]
                packed, error = _packed(tensor, _format(name, task, tensor, choice), choice)
            labels = " x ".join(map(str, packed.shape)), packed.format or packed.dtype.name
            sizes = decimal(sum(x.nbytes for x in stored)), decimal(packed.nbytes)
            table.add_row(printable(name), *labels, *sizes, f"{error:.1e}")
            release(stored[0])
            yield name, packed
        if not table.row_count:
            raise ValueError(f"no matrix of floats in {source} is chosen, so nothing was written")

    metadata = {k: v if isinstance(v, str) else json.dumps(v) for k, v in tensors.metadata.items()}
    is_copied = any(x.prepare and choice.why_not([x.name, x.members[0]]) for x in layers)
    if is_copied and checkpoint.settings.values:  # Whoever imports those codes will need them.
        metadata[settings.KEY] = json.dumps(checkpoint.settings.values)
    before = decimal(sum(file.stat().st_size for file in tensors.files))
    save_each(destination, tasks.keys(), items(), metadata)
    console.print(table)
    for reason, names in left.items():
        console.print(f"Left unpacked, {reason}:", *map(printable, names), sep="\n  ", end="\n\n")
    if len(shards := numbered_like(source)) > len(tensors.files):
        console.print(f"This is one of {len(shards)} shards. To pack all, name their folder.")
    console.print(
        f"Packed {table.row_count} of {len(tasks)} tensors: "
        f"{before} became {decimal(destination.stat().st_size)} in {printable(str(destination))}."
    )


def _tasks(
    tensors: Weights, checkpoint: Checkpoint, layers: list[Layer], choice: Choice
) -> dict[str, _Task]:
    """The tensors to write, by name. Bad options are refused here, before any work."""
    tasks = {name: _Task([name], choice.why_not([name])) for name in tensors}
    for layer in layers:
        name, members, prepare = layer
        reason = choice.why_not([name, members[0]])
        if reason or not prepare:
            tasks |= {member: _Task([member], reason or _FLOAT8) for member in members}
            continue
        with naming(name):
            task = _Task(members, read=checkpoint.reader(layer))
        for member in members:
            tasks.pop(member, None)
        tasks[name] = task
    names = [*tasks, *tensors]
    for pattern, _ in choice.formats:
        if pattern is not None and not matches(names, pattern):
            raise ValueError(f"the pattern {pattern!r} of --format matches no tensor")
    return tasks


def _why_unsuitable(tensor: Any) -> str | None:
    if isinstance(tensor, Member):
        return f"of type {tensor.type}"
    if tensor.ndim < 2 or min(tensor.shape[-2:]) < 2 or not all(tensor.shape):
        return "not a matrix"
    if not is_real(tensor.dtype):
        return _FLOAT8 if tensor.dtype.name.startswith("float8") else f"of type {tensor.dtype}"
    if tensor.ndim > 2 and not isinstance(tensor, mm.Packed):
        return "more than two axes, of which the file does not say which is k"
    return None


def _format(name: str, task: _Task, tensor: Any, choice: Choice) -> Format | None:
    """The format of a tensor, or None to keep its values. Only a pattern changes imported codes."""
    is_imported = task.read and isinstance(tensor, mm.Packed)
    default = None if is_imported else choice.default_format
    return choice.format_by_pattern([name, task.members[0]]) or default


def _packed(tensor: Any, format: Format | None, choice: Choice) -> tuple[mm.Packed, float]:
    """The matrices in that format, and the relative error of the first one's values."""
    side: Side = "rhs"
    if not isinstance(tensor, mm.Packed):
        values = tensor.T if choice.transposed else tensor
    elif format in (None, tensor.format):
        return tensor.with_activations(choice.activations or tensor.activations), 0.0
    else:
        values, side = tensor.unpack(), tensor.side
    packed = mm.pack(values, format, side=side, activations=choice.activations)
    first = (0,) * (values.ndim - 2)
    lines = values[first].T if side == "rhs" else values[first]
    checked = np.arange(0, len(lines), 1 + len(lines) // _CHECKED_CHANNELS)
    exact = lines[checked].astype(np.float64)
    return packed, relative_error(packed[first].channels(checked), exact)
