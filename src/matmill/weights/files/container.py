"""The safetensors container, mapped for reading and streamed for writing.

The library of that name cannot map a tensor for NumPy, nor align one. It also refuses a whole file
for one type that it does not know, or for a header above 100 MB, which version 1 could write.
"""

import json
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from matmill.formats.elements import Array
from matmill.layout.axes import Shape, round_up

METADATA = "__metadata__"
#: NumPy's names for the types that a file may hold.
TYPES = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"},
    **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
}
_CODES = {name: code for code, name in TYPES.items()}
_ALIGNMENT = 64
#: More than a tensor's entries in the header take, its name apart.
_ROOM_PER_TENSOR = 512
_WRITTEN_AT_ONCE = 1 << 22
#: The longest header that other programs read, and that we do.
_LONGEST_WRITTEN, _LONGEST_READ = 100_000_000, 1 << 30
#: Their entries take most of the longest header.
MOST_TENSORS = 500_000
_MOST_AXES = 64


class Member(NamedTuple):
    type: str
    shape: Shape
    memory: Array


def read(path: Path, memory: Array) -> tuple[dict[str, Member], dict[str, str]]:
    """The tensors and the metadata of the file that `memory` maps."""
    try:
        length = int(memory[:8].view("<u8")[0])
        if length > min(memory.size - 8, _LONGEST_READ):
            raise ValueError(f"it claims a header of {length} bytes")
        return _parse(json.loads(str(memory[8 : 8 + length].data, "utf-8")), memory[8 + length :])
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a whole safetensors or GGUF file: {error}") from None


def _parse(header: Any, data: Array) -> tuple[dict[str, Member], dict[str, str]]:
    if not isinstance(header, dict):
        raise ValueError("its header is no JSON object")
    metadata = header.pop(METADATA, None) or {}
    if not (isinstance(metadata, dict) and all(type(x) is str for x in metadata.values())):
        raise ValueError("its metadata is not all strings")
    members = {name: _member(name, entry, data) for name, entry in header.items()}
    spans = sorted(entry["data_offsets"] for entry in header.values())
    if [*(start for start, _ in spans), data.size] != [0, *(end for _, end in spans)]:
        raise ValueError("its tensors overlap, or leave gaps")
    return members, metadata


def _member(name: str, entry: Any, data: Array) -> Member:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(start), int(end)]} if (
            len(shape) <= _MOST_AXES and all(type(x) is int and x >= 0 for x in shape)
        ):
            if not 0 <= start <= end <= data.size:
                raise ValueError(f"it ends before tensor {name!r} does")
            if code in TYPES and math.prod(shape) * np.dtype(TYPES[code]).itemsize != end - start:
                raise ValueError(f"the shape of tensor {name!r} does not fit its bytes")
            return Member(code, tuple(shape), data[start:end])
    raise ValueError(f"the entry of tensor {name!r} is damaged")


def can_hold(array: Array) -> bool:
    return array.dtype.name in _CODES


class Writer:
    """Writes tensors one after another, and then the header into the room left for it."""

    def __init__(self, file: BinaryIO, names: Collection[str], metadata: dict[str, str]) -> None:
        self._file = file
        self._header: dict[str, Any] = {}
        texts = json.dumps([metadata, *names, json.dumps([*names])])
        room = round_up(len(texts) + _ROOM_PER_TENSOR * (len(names) + 1), _ALIGNMENT)
        self._start = min(room, _LONGEST_WRITTEN)
        file.seek(self._start)

    def add(self, name: str, shape: Shape, *parts: Array, type: str | None = None) -> None:
        """A tensor whose elements are those of `parts` in turn, or else the bytes of a `type`."""
        first, dtype = self._file.tell() - self._start, parts[0].dtype.newbyteorder("<")
        for part in parts:
            flags: Any = ["external_loop", "buffered", "zerosize_ok"]
            for run in np.nditer(part, flags, buffersize=_WRITTEN_AT_ONCE, order="C"):
                self._file.write(np.ascontiguousarray(run, dtype).view(np.uint8).data)
        offsets = [first, self._file.tell() - self._start]
        code = type or _CODES[dtype.name]
        self._header[name] = {"dtype": code, "shape": shape, "data_offsets": offsets}

    def finish(self, metadata: dict[str, str]) -> None:
        text = json.dumps({METADATA: metadata, **self._header}).encode().ljust(self._start - 8)
        if len(text) > self._start - 8:
            raise ValueError(
                f"save: the names, shapes and metadata take {len(text)} bytes, "
                f"but the header has room for {self._start - 8}"
            )
        self._file.seek(0)
        self._file.write(len(text).to_bytes(8, "little") + text)
