"""Opening a file of weights, whichever kind it is."""

import os
from pathlib import Path

import numpy as np

from matmill.arguments import check_choice
from matmill.formats.catalog import ACTIVATIONS
from matmill.weights.files.mapping import Weights
from matmill.weights.files.native import Safetensors


def load(path: str | os.PathLike[str], *, activations: str | None = None) -> Weights:
    """A lazy mapping of a file's tensors, with its `.metadata`.

    Files from `save` and plain safetensors are mapped without a copy. The matrices of a GGUF file
    are repacked on access, as (k, n) `Packed`. `activations` applies to every `Packed`.
    """
    check_choice("load", "activations", activations, (None, *ACTIVATIONS))
    path = Path(path)
    if path.stat().st_size < 8 or not path.is_file():
        raise ValueError(f"{path} is not a whole safetensors or GGUF file: it is empty or no file")
    memory = np.asarray(np.memmap(path, np.uint8, "r"))
    if memory[:4].tobytes() == b"GGUF":
        from matmill.weights.files.ggml import Gguf

        return Gguf(path, activations)
    return Safetensors(path, memory, activations)
