"""Opening a model's weights, however they were downloaded."""

import os
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from matmill.arguments import check_choice
from matmill.formats.catalog import ACTIVATIONS
from matmill.typing import Narrowing
from matmill.weights.files import gguf_header, shards
from matmill.weights.files.ggml import Gguf
from matmill.weights.files.mapping import Weights
from matmill.weights.files.native import Safetensors
from matmill.weights.mapped import map_file

#: What a folder is searched for, in turn. The first that matches must match just one model.
_IN_FOLDER = (
    ("model.safetensors",),
    ("model.safetensors.index.json",),
    ("*.safetensors.index.json",),
    ("*.safetensors", "*.gguf"),
    ("*.packed",),
    ("model.onnx",),
    ("*.onnx",),
)


def load(path: str | os.PathLike[str], *, activations: Narrowing | None = None) -> Weights:
    """A lazy mapping of a model's tensors, with its `.metadata`.

    `path` is a file from `save`, a safetensors file or index, a GGUF file or any of its shards, an
    ONNX file, or a folder with one of those. Safetensors are mapped without a copy. The matrices
    of a GGUF file are repacked on access, as (k, n) `Packed`. `activations` applies to every
    `Packed`.
    """
    check_choice("load", "activations", activations, (None, *ACTIVATIONS))
    path, open_file = Path(path), partial(_open_file, activations=activations)
    if path.is_dir():
        folder, path = path, _model_in(path)
        if path.suffix.lower() == ".safetensors" and (paths := shards.numbered_like(path))[1:]:
            return shards.Sharded(folder, shards.open_all(folder, paths, open_file))
    if _is_index(path):
        return shards.from_index(path, open_file)
    weights = open_file(path)
    if isinstance(weights, Gguf) and weights.split.files > 1:
        return shards.from_split(weights, open_file)
    return weights


def _model_in(folder: Path) -> Path:
    """The model's file in a folder, or the first of its shards that is there."""
    files = sorted(x for x in folder.iterdir() if not (x.name.startswith(".") or x.is_dir()))
    for patterns in _IN_FOLDER:
        found = [x for x in files if any(fnmatchcase(x.name.lower(), p) for p in patterns)]
        models = sorted({shards.without_number(x): x for x in reversed(found)}.values())
        if len(models) > 1:
            names = shards.some_of([x.name for x in models])
            raise ValueError(f"{folder} holds several models, so name one of them: {names}")
        if models:
            return models[0]
    raise ValueError(f"{folder} holds no safetensors, GGUF or ONNX file")


def _is_index(path: Path) -> bool:
    """Whether it is named like an index, and does not start as a safetensors file does."""
    if ".json" not in path.name.lower() or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(8)
    return start[4:] != bytes(4) and not start.startswith(gguf_header.MAGIC)


def _open_file(path: Path, activations: Narrowing | None) -> Weights:
    if path.suffix.lower() == ".onnx":
        from matmill.weights.files.onnx import Onnx

        return Onnx(path, activations)
    memory = map_file(path)
    kind = Gguf if memory[: len(gguf_header.MAGIC)].tobytes() == gguf_header.MAGIC else Safetensors
    return kind(path, memory, activations)
