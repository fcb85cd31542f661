"""One GGUF file. The `gguf` package is imported only for the types that have no kernels."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from matmill.formats.catalog import GGML
from matmill.formats.elements import Array, is_real
from matmill.layout.axes import Shape
from matmill.lazy import lazy
from matmill.typing import BlockFormat, Narrowing
from matmill.weights.files.gguf_header import GgufHeader, Stored
from matmill.weights.files.mapping import Weights
from matmill.weights.importers import from_blocks
from matmill.weights.mapped import file_of, release
from matmill.weights.pack import pack
from matmill.weights.packed import Packed

#: NumPy's names for the types of plain numbers.
_PLAIN = {0: "float32", 1: "float16", 28: "float64", 30: "bfloat16"}
_PLAIN |= {24: "int8", 25: "int16", 26: "int32", 27: "int64"}
_IN_BLOCKS = {kind.type_number: kind for kind in GGML.values()}
#: Weights that are decoded in one lot, few enough for the temporaries to stay in cache.
_DECODED_AT_ONCE = 1 << 16
#: A matrix's k must be a multiple of this for ggml to quantize it.
_QUANTIZABLE_K = 32


class Split(NamedTuple):
    """A file's place among the shards of a model. A whole file counts 0 or 1 `files`."""

    number: int
    files: int
    tensors: int


class _Type(NamedTuple):
    name: str
    #: Of a block.
    weights: int
    size: int


class Gguf(Weights):
    is_converted = True

    def __init__(self, path: Path, memory: Array, activations: Narrowing | None) -> None:
        self._memory = memory
        try:
            self._header = header = GgufHeader(memory)
            for name, tensor in header.tensors.items():
                if type := _type_of(tensor):
                    self._bytes(name, type)
            keys = ("split.no", "split.count", "split.tensors.count")
            self.split = Split(*(header.integer(key, 0) for key in keys))
        except ValueError as error:
            raise ValueError(f"{path} is not a whole GGUF file: {error}") from None
        super().__init__(path, header.tensors, activations, memory)

    @lazy
    def metadata(self) -> dict[str, Any]:
        self._check_unchanged()
        return self._header.metadata()

    def _make(self, name: str) -> Array | Packed:
        stored = self._header.tensors[name]
        if not (type := _type_of(stored)):
            raise self._unsupported(name, str(stored.type))
        tensor = self._converted(name, type, rows := self._bytes(name, type))
        if isinstance(tensor, Packed) or not file_of(tensor):
            release(rows)
        return tensor

    def _converted(self, name: str, type: _Type, rows: Array) -> Array | Packed:
        number, shape, _ = self._header.tensors[name]
        are_matrices = _are_matrices(name, shape, is_quantized=number not in _PLAIN)
        if number in _IN_BLOCKS:
            packed = from_blocks(np.atleast_2d(rows), cast(BlockFormat, _IN_BLOCKS[number].name))
            return packed if are_matrices else packed.unpack().mT.reshape(shape)
        if number in _PLAIN:
            values = rows.view(_PLAIN[number]).reshape(shape)
            return pack(values.mT) if are_matrices and is_real(values.dtype) else values
        values = self._decoded(name, type, rows, np.float16 if are_matrices else np.float32)
        return pack(values.mT, "f16") if are_matrices else values

    def _bytes(self, name: str, type: _Type) -> Array:
        """The bytes of each row."""
        _, shape, offset = self._header.tensors[name]
        blocks, rest = divmod(shape[-1] if shape else 1, type.weights)
        if rest:
            raise ValueError(f"tensor {name!r} of shape {shape} is not whole {type.name} blocks")
        size = math.prod(shape[:-1]) * blocks * type.size
        if size and offset + size > self._memory.size:
            raise ValueError(f"it ends before tensor {name!r} does")
        return self._memory[offset : offset + size].reshape(*shape[:-1], blocks * type.size)

    def _decoded(self, name: str, type: _Type, rows: Array, dtype: type[np.floating]) -> Array:
        import gguf

        blocks, at_once = rows.reshape(-1, type.size), _DECODED_AT_ONCE // type.weights
        values = np.empty((len(blocks), type.weights), dtype)
        try:
            for first in range(0, len(blocks), at_once):
                some = slice(first, first + at_once)
                with np.errstate(all="ignore"):
                    exact = gguf.dequantize(blocks[some], gguf.GGMLQuantizationType[type.name])
                with np.errstate(all="ignore", over="raise"):
                    values[some] = exact
        except NotImplementedError:
            raise self._unsupported(name, type.name) from None
        except FloatingPointError:
            raise ValueError(f"{self.path}: tensor {name!r} is too large for float16") from None
        return values.reshape(self._header.tensors[name].shape)


def _type_of(tensor: Stored) -> _Type | None:
    if name := _PLAIN.get(tensor.type):
        return _Type(name, 1, np.dtype(name).itemsize)
    if kind := _IN_BLOCKS.get(tensor.type):
        return _Type(kind.name, kind.blocks.step_depth, kind.block_bytes)
    import gguf

    sizes = {int(type): _Type(type.name, *pair) for type, pair in gguf.GGML_QUANT_SIZES.items()}
    return sizes.get(tensor.type)


def _are_matrices(name: str, shape: Shape, is_quantized: bool) -> bool:
    """A file does not say which tensors are stacks of matrices, but names and shapes tell."""
    if len(shape) < 3:
        return len(shape) == 2
    if re.search("exps|expert", name):
        return True
    if re.search("conv|patch", name):
        return False
    is_square_kernel = len(shape) > 3 and shape[-1] == shape[-2]
    return is_quantized or not (shape[-1] % _QUANTIZABLE_K or 1 in shape or is_square_kernel)
