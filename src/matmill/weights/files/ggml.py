"""GGUF files. Importing this module imports the `gguf` package."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np

from matmill.formats.elements import BFLOAT16, Array, is_real
from matmill.formats.interchange import GGML
from matmill.lazy import lazy
from matmill.weights.files.mapping import Weights
from matmill.weights.importers import from_blocks
from matmill.weights.pack import pack
from matmill.weights.packed import Packed


class _Reader(gguf.GGUFReader):
    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Array:
        # The package reads on past the end, for as long as a damaged count tells it to.
        if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise ValueError("it ends too early")
        return super()._get(offset, dtype, count, override_order)


class Gguf(Weights):
    def __init__(self, path: Path, activations: str | None) -> None:
        try:
            with np.errstate(over="raise"):
                self._reader = _Reader(path)
        except (ValueError, LookupError, ArithmeticError, RecursionError) as error:
            raise ValueError(f"{path} is not a whole GGUF file: {error}") from None
        if self._reader.byte_order != "I":
            raise ValueError(f"{path} is a GGUF file for the other byte order")
        self._tensors = {tensor.name: tensor for tensor in self._reader.tensors}
        super().__init__(path, self._tensors, activations)

    @lazy
    def metadata(self) -> dict[str, Any]:
        fields = self._reader.fields.items()
        return {key: field.contents() for key, field in fields if not key.startswith("GGUF.")}

    def _make(self, name: str) -> Array | Packed:
        tensor = self._tensors[name]
        data, type = np.asarray(tensor.data), tensor.tensor_type.name
        if type.lower() in GGML:
            packed = from_blocks(np.atleast_2d(data), type.lower())
            return packed if data.ndim > 1 else packed.channels(0)
        if type == "BF16":
            data = data.view(BFLOAT16)
        elif data.dtype == np.uint8:
            raise self._unsupported(name, type)
        return pack(data.T) if data.ndim == 2 and is_real(data.dtype) else data
