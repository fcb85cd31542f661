"""The safetensors container, mapped for reading and streamed for writing.

The library of that name checks what we read. It cannot map a tensor for NumPy, nor align one.
"""

import json
import os
import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from matmill.formats.elements import Array
from matmill.layout.axes import Shape, round_up

METADATA = "__metadata__"
#: NumPy's names for the types that a file may hold.
TYPES = {
    **{
        f"{kind[0].upper()}{bits}": f"{kind}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"},
}
_CODES = {name: code for code, name in TYPES.items()}
_ALIGNMENT = 64
#: More than a tensor's entries in the header take, its name apart.
_ROOM_PER_TENSOR = 512
_WRITTEN_AT_ONCE = 1 << 22


class Member(NamedTuple):
    type: str
    shape: Shape
    memory: Array


def read(path: Path, memory: Array) -> tuple[dict[str, Member], dict[str, str]]:
    """The tensors and the metadata of the file that `memory` maps."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
    except SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors or GGUF file: {error}") from None
    start = 8 + int(memory[:8].view("<u8")[0])
    header = json.loads(memory[8:start].tobytes())
    entries = {
        name: Member(
            entry["dtype"], tuple(entry["shape"]), memory[start:][slice(*entry["data_offsets"])]
        )
        for name, entry in header.items()
        if name != METADATA
    }
    return entries, metadata


def can_hold(array: Array) -> bool:
    return array.dtype.name in _CODES


class Writer:
    """Writes tensors one after another, and then the header into the room left for it."""

    def __init__(self, file: BinaryIO, names: Collection[str], metadata: dict[str, str]) -> None:
        self._file = file
        self._header: dict[str, Any] = {}
        texts = json.dumps([metadata, *names, json.dumps([*names])])
        self._start = round_up(len(texts) + _ROOM_PER_TENSOR * (len(names) + 1), _ALIGNMENT)
        file.seek(self._start)

    def add(self, name: str, shape: Shape, *parts: Array) -> None:
        """A tensor whose elements are those of `parts` in turn."""
        first, dtype = self._file.tell() - self._start, parts[0].dtype.newbyteorder("<")
        for part in parts:
            flags: Any = ["external_loop", "buffered", "zerosize_ok"]
            for run in np.nditer(part, flags, buffersize=_WRITTEN_AT_ONCE, order="C"):
                self._file.write(np.ascontiguousarray(run, dtype).view(np.uint8).data)
        offsets = [first, self._file.tell() - self._start]
        self._header[name] = {"dtype": _CODES[dtype.name], "shape": shape, "data_offsets": offsets}

    def finish(self, metadata: dict[str, str]) -> None:
        text = json.dumps({METADATA: metadata, **self._header}).encode().ljust(self._start - 8)
        assert len(text) == self._start - 8
        self._file.seek(0)
        self._file.write(len(text).to_bytes(8, "little") + text)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that replaces `path` once it is whole. Maps of the old one stay valid."""
    path = path.resolve()
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {path.parent} to write {path.name} in")
    draft = path.with_name(f".matmill-{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
